import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from tests.support.checkpoints import LLAMA, random_ids
from tests.support.edits import Sowing
from tests.support.models import assert_close, load, refused

IDS = random_ids(6, 12)
MASK = np.arange(12) >= np.array([[5], [7], [11], [12], [2], [1]])
ADVANTAGES = np.float32([1, -2, 0.5, 3, -1, 0])
BATCH = {"input_ids": IDS, "loss_mask": MASK, "advantages": ADVANTAGES}
SGD = optax.sgd(1.0)


def coupled(model, batch):
    """No weighting of the parts' losses would give this one: it compares rows, and counts targets."""
    logprobs = training.token_logprobs(model, batch) * batch["loss_mask"]
    totals = logprobs.sum(axis=1)
    value = -(jax.nn.softmax(totals / 10) * batch["advantages"]).sum() - logprobs.sum() / batch["loss_mask"].sum()
    return value, {"totals": totals}


def stepped(lm, batch=BATCH, **options):
    return training.make_step(SGD, **options)(training.init_state(lm, SGD), batch)


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo)


@pytest.fixture(scope="module")
def expected(lm):
    return stepped(lm, loss=coupled, per_layer_norms=True)


def test_token_logprobs_are_the_references_in_each_document(plamo, lm, monkeypatch):
    logits = run_reference(plamo, IDS[:2]).logits[:, :-1]
    totals = np.log(np.exp(logits).sum(axis=-1))
    wanted = np.pad(np.take_along_axis(logits, IDS[:2, 1:, None], 2)[..., 0] - totals, ((0, 0), (1, 0)))
    actual = training.token_logprobs(lm.model, {"input_ids": IDS[:2], "loss_mask": MASK[:2], "note": 3})
    assert actual.dtype == np.float32
    assert_close(actual, wanted)

    monkeypatch.setattr("jaxllm.training.predictions._CHUNK_TOKENS", 5)  # which leaves the last chunk short
    packed = {"input_ids": IDS[:2].reshape(1, -1), "segment_ids": np.repeat([[7, 3]], 12, axis=1)}
    each = training.map_predictions(lambda x: (x.logprobs, jax.nn.logsumexp(x.logits, axis=-1)), lm.model, packed)
    assert_close(each[0].reshape(2, -1), wanted)
    assert_close(each[1].reshape(2, -1), np.pad(totals, ((0, 0), (1, 0))))
    with refused("a value for each token"):
        training.map_predictions(lambda x: x.logprobs.sum(), lm.model, packed)


def test_the_update_is_the_gradient_of_the_loss_on_whole_logits(lm, expected):
    def plainly(model):
        logprobs = -optax.softmax_cross_entropy_with_integer_labels(model(IDS)[:, :-1], IDS[:, 1:]) * MASK[:, 1:]
        return -(jax.nn.softmax(logprobs.sum(axis=1) / 10) * ADVANTAGES).sum() - logprobs.sum() / MASK.sum()

    (state, metrics), (value, gradients) = expected, jax.jit(jax.value_and_grad(plainly))(lm.model)
    assert_close(metrics["loss"], value)
    assert metrics["totals"].shape == (6,)
    for path, gradient in gradients.values().items():
        assert_close(lm.model.values()[path] - state.params[path], gradient, 1e-4 * np.abs(gradient).max())

    layers = [optax.tree.norm(gradients.layer(number).params) for number in range(4)]
    assert_close(metrics["layer_grad_norms"], layers)
    assert_close(metrics["layer_activation_norms"], np.sqrt(np.square(lm.block_outputs(IDS)).mean(axis=(1, 2, 3))))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("mesh", "options"),
    [
        ("tp=1", {"accumulation": 3}),
        ("dp=2,fsdp=2,tp=2", {"accumulation": 3, "remat": True}),
    ],
)
def test_accumulation_remat_and_eight_devices_give_the_same_update(plamo, lm, expected, mesh, options):
    state, metrics = stepped(load(plamo, mesh=mesh), loss=coupled, per_layer_norms=True, **options)
    for name, value in expected[1].items():
        assert_close(metrics[name], np.asarray(value))
    for path, value in expected[0].params.items():
        update = np.abs(value - lm.model.values()[path]).max()
        assert_close(state.params[path], np.asarray(value), 1e-4 * update)


@pytest.mark.slow
def test_the_default_loss_reports_the_same_norms_in_parts(lm, expected):
    batch = {"input_ids": IDS, "loss_mask": MASK}
    _, metrics = stepped(lm, batch, accumulation=2, per_layer_norms=True)
    _, inside = stepped(lm, BATCH, loss=training.loss, per_layer_norms=True)
    for name in ("loss", "layer_grad_norms", "layer_activation_norms"):
        assert_close(metrics[name], inside[name])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*sow:DeprecationWarning")
def test_a_sown_value_can_be_part_of_the_loss(plamo):
    def auxiliary(model, batch):
        training.token_logprobs(model, batch["first"])
        training.token_logprobs(model, batch["second"])
        first, second = jax.tree.leaves(nnx.pop(model, nnx.Intermediate))
        return jnp.square(first).mean() + jnp.abs(second).mean(), {"of layer 2": jnp.abs(first[1]).mean()}

    lm = load(plamo)
    lm.model.blocks[0].mlp = Sowing.replacing(lm.model.blocks[0].mlp)
    batch = {"first": IDS, "second": {"input_ids": IDS[:2, :5].tolist()}}
    whole, in_parts = (stepped(lm, batch, loss=auxiliary, accumulation=count)[1] for count in (1, 2))
    assert whole["grad_norm"] > 0.01
    for name, value in whole.items():
        assert_close(in_parts[name], value)


def test_a_custom_loss_computes_in_the_steps_dtype_and_consumes_the_state(lm):
    seen = []

    def recording(model, batch):
        seen.append(model.hidden_states(batch["input_ids"]).dtype)
        return training.loss(model, batch) - training.token_logprobs(batch["reference"], batch).mean()

    state = training.init_state(lm, SGD)
    batch = {"input_ids": IDS, "loss_mask": MASK, "segment_ids": IDS * 0, "reference": lm.model}
    lowered = training.make_step(SGD, loss=recording, dtype="bfloat16").lower(state, batch)
    assert seen == [jnp.bfloat16]
    assert all(x.donated for x in jax.tree.leaves(lowered.args_info[0][0]))
    assert not any(x.donated for x in jax.tree.leaves(lowered.args_info[0][2]))


def z_loss(model, batch):
    def of_chunk(predictions):
        return predictions.logprobs, jax.nn.logsumexp(predictions.logits, axis=-1)

    logprobs, log_z = training.map_predictions(of_chunk, model, batch)
    return -logprobs.mean() + 1e-4 * jnp.square(log_z).mean(), {}


def temporary_bytes(config, shape, **options):
    state = training.init_state(jaxllm.random_model(LLAMA | config, mesh="tp=1"), SGD)
    batch = {"input_ids": random_ids(*shape)}
    return (
        training.make_step(SGD, loss=z_loss, **options)
        .lower(state, batch)
        .compile()
        .memory_analysis()
        .temp_size_in_bytes
    )


@pytest.mark.slow
def test_a_z_loss_step_never_holds_all_the_logits():
    config = {"vocab_size": 2**14, "max_position_embeddings": 8192}
    assert temporary_bytes(config, (1, 8192)) < 8192 * 2**14 * 4 / 2


@pytest.mark.slow
def test_remat_and_accumulation_save_memory_under_a_custom_loss():
    config, shape = {"num_hidden_layers": 32}, (32, 256)
    plain, remat = (temporary_bytes(config, shape, remat=flag) for flag in (False, True))
    assert remat < plain / 2
    assert temporary_bytes(config, shape, remat=True, accumulation=8) < remat / 3


def test_weights_in_the_mask_are_never_read_as_booleans(lm):
    weights = jnp.asarray(MASK * ADVANTAGES[:, None])
    with refused("only 0 and 1.*token_logprobs"):
        stepped(lm, {"input_ids": IDS, "loss_mask": weights})
    with refused("only 0 and 1"):
        training.loss(lm.model, {"input_ids": IDS, "loss_mask": jnp.asarray(MASK * 2)})
    inside_jit = jax.jit(lambda model, mask: training.loss(model, {"input_ids": IDS, "loss_mask": mask}))
    assert np.isnan(inside_jit(lm.model, weights))
    assert_close(
        inside_jit(lm.model, jnp.float32(MASK)), training.loss(lm.model, {"input_ids": IDS, "loss_mask": MASK})
    )
    step = training.make_step(SGD, loss=lambda model, batch: batch["loss_mask"].sum())
    metrics = step.evaluate(training.init_state(lm, SGD), {"input_ids": IDS, "loss_mask": weights})
    assert_close(metrics["loss"], weights.sum())


@pytest.mark.parametrize(
    ("options", "batch", "message"),
    [
        ({"loss": "dpo"}, BATCH, "must be a function"),
        ({"loss": lambda model, batch: (batch["advantages"], {})}, BATCH, "must return a scalar"),
        ({"loss": lambda model, batch: (jnp.float32(0), {"loss": 1})}, BATCH, "reports loss itself"),
        ({"loss": coupled}, BATCH | {"prompt": ["a", "b"]}, "prompt must hold numbers"),
        ({"loss": coupled}, BATCH | {"input_ids": IDS + 400}, "out of range"),
        ({"loss": coupled, "accumulation": 4}, BATCH, "must divide"),
        ({"loss": coupled, "teacher": training.Teacher(None)}, BATCH, "teacher is for the default loss"),
        ({"loss": training.loss}, {"input_ids": IDS, "loss_masks": MASK}, "Leave loss_masks out"),
        ({"loss": training.loss}, {"input_ids": IDS, "labels": IDS}, "Leave labels out"),
        ({}, BATCH, r"Other keys need a loss of your own"),
    ],
)
def test_refusals(lm, options, batch, message):
    with refused(message):
        stepped(lm, batch, **options)
