"""An edit to the model takes effect everywhere, or is refused by name."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import training
from tests.support.checkpoints import EXPERTS, GEMMA, LLAMA, PLAMO, random_ids
from tests.support.edits import Sowing, SquaredMLP, edited, greedy_without_cache
from tests.support.models import assert_close, cached_logits, load, refused

pytestmark = pytest.mark.filterwarnings("ignore:.*sow:DeprecationWarning")
IDS = random_ids(2, 10)
SGD = optax.sgd(0.1)


def small(source, **options):
    return load(source, **{"max_batch_size": 1, "max_length": 32} | options)


def generated(lm, count=4):
    return lm.generate(IDS[0].tolist(), max_new_tokens=count, temperature=0, ignore_eos=True).token_ids


def cross_entropy(model):
    return optax.softmax_cross_entropy_with_integer_labels(model(IDS)[:, :-1], IDS[:, 1:]).mean()


@pytest.mark.slow
def test_a_replaced_mlp_is_what_runs_and_what_trains(plamo):
    lm = small(plamo)
    stock = lm.logits(IDS)
    logits = edited(lm).logits(IDS)
    assert np.abs(logits - stock).max() > 0.1
    assert_close(cached_logits(lm.model, IDS, 6), np.asarray(logits[:, 5:]))
    assert generated(lm) == greedy_without_cache(lm, IDS[0].tolist(), 4)

    value, gradients = jax.jit(jax.value_and_grad(cross_entropy))(lm.model)
    state, metrics = training.make_step(SGD)(training.init_state(lm, SGD), IDS)
    assert_close([metrics["loss"], training.loss(lm.model, IDS)], [value] * 2)
    assert "blocks.0.mlp.gate" not in state.params
    assert state.params.keys() == lm.model.values().keys()
    for path, start in lm.model.values().items():
        assert_close(state.params[path], start - 0.1 * gradients.values()[path])


@pytest.mark.slow
def test_an_edited_model_trains_on_eight_devices_and_decodes_as_it_runs(plamo):
    def with_value_loss(model, batch):
        values = training.map_predictions(lambda chunk: model.value_head(chunk.hidden)[..., 0], model, batch)
        return training.loss(model, batch) + jnp.square(values - batch["returns"]).mean(), {}

    def trained(mesh):
        lm = edited(small(plamo, mesh=mesh, max_batch_size=None))
        state, step = training.init_state(lm.model, SGD), training.make_step(SGD, loss=with_value_loss)
        for _ in range(2):
            state, _ = step(state, {"input_ids": random_ids(4, 10), "returns": np.ones((4, 10))})
        return lm, state

    (lm, state), (_, alone) = trained("dp=2,fsdp=2,tp=2"), trained("tp=1")
    for path, value in alone.params.items():
        assert_close(state.params[path], np.asarray(value))
        assert np.any(np.asarray(value) != np.asarray(lm.model.values()[path])), path
    assert state.params["blocks.0.mlp.first"].sharding.spec == jax.P(None, "tp", "fsdp")
    assert_close(cached_logits(state.model, IDS, 6), np.asarray(state.model(IDS)[:, 5:]))
    served = lm.with_weights(state)
    assert generated(served) == greedy_without_cache(served, IDS[0].tolist(), 4)


class Halved(jaxllm.Decoder):
    def logits(self, hidden, **options):
        return super().logits(hidden, **options) * self.temperature[...]


def untie(model):
    model.head = model.embedding.replace(model.embedding[...][::-1])


def subclass(model):
    model.__class__ = Halved
    model.temperature = nnx.Param(jnp.float32(0.5))


def share(model):
    model.blocks[0].mlp.up = model.blocks[0].mlp.gate


SMALL_EDITS = {
    "an untied head": untie,
    "a subclass of the model": subclass,
    "a shared matrix": share,
    "an activation": lambda model: setattr(model.blocks[0].mlp, "activation", jnp.tanh),
    "a bare array": lambda model: setattr(model.blocks[0].mlp, "up", np.ones((1, 48, 64))),
    "another dtype": lambda model: setattr(model.blocks[0].mlp, "up", nnx.Param(jnp.ones((1, 48, 64), "bfloat16"))),
    "a function for a norm": lambda model: setattr(model, "final_norm", jnp.tanh),
    "a cap": lambda model: setattr(model, "spec", replace(model.spec, logit_cap=0.5)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", SMALL_EDITS)
def test_each_kind_of_edit_reaches_the_cache_and_the_step(name):
    config = LLAMA | {"num_hidden_layers": 1, "tie_word_embeddings": True}
    lm = jaxllm.random_model(config, mesh="tp=1", max_length=32)
    stock = lm.logits(IDS)
    SMALL_EDITS[name](lm.model)
    logits = np.asarray(lm.logits(IDS))
    assert np.abs(logits - stock).max() > 0.01
    assert_close(cached_logits(lm.model, IDS, 8), logits[:, 7:])
    state = training.init_state(lm, SGD)
    value, gradients = nnx.jit(nnx.value_and_grad(cross_entropy))(state.model)
    _, metrics = training.make_step(SGD)(state, IDS)
    assert_close([metrics["loss"], metrics["grad_norm"]], [value, optax.tree.norm(gradients)])


def swap_stacks(model):
    model.blocks[0], model.blocks[1] = model.blocks[1], model.blocks[0]


def change_window(model):
    attention = model.blocks[0].attention
    attention.spec = replace(attention.spec, window=2)


REFUSED_EDITS = {
    "blocks has 1 entries": lambda model: model.blocks.pop(),
    r"blocks\.0\..*spec differs": swap_stacks,
    r"blocks\.0\.attention\.spec differs": change_window,
    r"blocks\.1\.mlp\.first has shape \[3, 16, 32\].*layers \[1, 3\]": lambda model: setattr(
        model.blocks[1], "mlp", SquaredMLP(3, 32)
    ),
    "embedding has 400 rows": lambda model: setattr(model, "embedding", jnp.zeros((400, 32))),
    "extra has kind 'weights'": lambda model: setattr(model, "extra", nnx.Param(jnp.ones(2), kind="weights")),
    "extra has axes": lambda model: setattr(model, "extra", nnx.Param(jnp.ones(2), axes=("model",))),
}


@pytest.mark.parametrize("message", REFUSED_EDITS)
def test_an_edit_that_cannot_take_effect_is_refused(plamo, message):
    lm = small(plamo)
    cache = jaxllm.init_cache(lm.model, 2, 16)
    REFUSED_EDITS[message](lm.model)
    uses = (
        lambda: lm.logits(IDS),
        lambda: generated(lm),
        lambda: jaxllm.prefill(lm.model, cache, IDS),
        lambda: training.init_state(lm, SGD),
        lambda: training.loss(lm.model, IDS),
    )
    for use in uses:
        with refused(message):
            use()


def test_some_edits_are_refused_as_they_are_made(plamo):
    model = small(plamo).model
    with refused("only logit_cap and embedding_scale"):
        model.spec = model.spec.with_window(2)
    with refused("overrides __call__"):
        type("Own", (jaxllm.Decoder,), {"__call__": lambda self, ids: ids})
    with refused("overrides __call__"):
        type("Mixed", (SquaredMLP, jaxllm.Decoder), {})
    block = model.blocks[0]
    fields = {"logit_cap": model, "window": block.attention, "activation": block, "epsilon": model.final_norm}
    for name, part in fields.items():
        with refused(f"reads {name} from its spec"):
            setattr(part, name, 2)
    with refused("no subclass"):
        Sowing.replacing(model.final_norm)
    for part in (model.layer(1), model.layer(1).mlp):
        with refused("gives a copy"):
            part.gate = None


def test_state_that_would_be_lost_is_refused(plamo):
    class Counting(jaxllm.MLP):
        def __call__(self, x, backend):
            self.calls[...] += 1
            return super().__call__(x, backend)

    lm = small(plamo)
    mlp = lm.model.blocks[0].mlp = Counting.replacing(lm.model.blocks[0].mlp)
    mlp.calls = nnx.BatchStat(jnp.zeros(2))
    lm.logits(IDS)
    assert mlp.calls[...].tolist() == [1, 1]
    with refused(r"blocks\.0\.mlp\.calls changes"):
        generated(lm)
    with refused(r"blocks\.0\.mlp\.calls changes"):
        training.make_step(SGD)(training.init_state(lm, SGD), IDS)


def test_dropout_before_the_head_is_refused_until_it_is_switched_off(plamo):
    lm = small(plamo)
    lm.model.final_norm = nnx.Sequential(lm.model.final_norm, nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    for use in (lambda: generated(lm), lambda: training.token_logprobs(lm.model, IDS)):
        with refused("final_norm.*count changes"):
            use()
    lm.model.eval()
    assert_close(training.loss(lm.model, IDS), training.loss(small(plamo).model, IDS))


def test_a_block_that_would_decode_wrongly_is_refused(plamo):
    class Looped(jaxllm.Block):
        def __call__(self, x, ring, context):
            return super().__call__(*super().__call__(x, ring, context), context)

    class Forgetful(jaxllm.Attention):
        def __call__(self, x, ring, context):
            return super().__call__(x, ring, context)[0], ring

    class Ablated(nnx.Module):
        def __call__(self, x, ring, context):
            return x, ring

    model = small(plamo).model
    stock = nnx.clone(model.blocks[0])
    model.blocks[0] = Looped.replacing(stock)
    with refused(r"blocks\.0 must call its attention once"):
        cached_logits(model, IDS, 8)
    model.blocks[0] = stock
    stock.attention = Forgetful.replacing(stock.attention)
    with refused("return the ring that it gets back"):
        cached_logits(model, IDS, 8)
    stock.attention = Ablated()
    with refused("needs_no_cache"):
        cached_logits(model, IDS, 8)
    stock.attention.needs_no_cache = True
    assert_close(cached_logits(model, IDS, 10), model(IDS)[:, 9:])


@pytest.mark.slow
def test_the_research_calls_work_under_a_users_mesh(plamo):
    lm = small(plamo, mesh="tp=8")
    with jax.set_mesh(jax.make_mesh((8,), ("x",))):
        hidden = lm.model.layer(1)(lm.block_outputs(IDS)[0])
        results = (hidden, lm.model(IDS), training.loss(lm.model, IDS), training.token_logprobs(lm.model, IDS))
        assert all(np.isfinite(result + jnp.ones(())).all() for result in results)


def test_sow_works_through_the_scan(plamo):
    lm = small(plamo)
    model = lm.model
    model.blocks[1].mlp = Sowing.replacing(model.blocks[1].mlp)
    assert generated(lm) == generated(small(plamo))
    lm.logits(IDS)
    (sown,) = nnx.pop(model, nnx.Intermediate)["blocks"][1]["mlp"]["inputs"].get_value()
    assert sown.shape == (2, *IDS.shape, 32)
    _, captured = nnx.jit(nnx.capture(lambda model: model(IDS), nnx.Intermediate))(model)
    assert_close(captured["blocks"][1]["mlp"]["inputs"].get_value()[0], sown)

    # The same layers, run alone, sow the same values in the order of their numbers.
    apart = small(plamo, unstacked=True)
    for block in apart.model.blocks:
        block.mlp = Sowing.replacing(block.mlp)
    apart.logits(IDS)
    assert_close(sown, np.concatenate([apart.model.blocks[layer].mlp.inputs.get_value()[0] for layer in (1, 3)]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_nnx_optimizer_trains_in_place_as_our_step_does(name):
    config = GEMMA | {"num_hidden_layers": 2, "layer_types": GEMMA["layer_types"][:2]}
    lm = edited(jaxllm.random_model(config, mesh="tp=1", max_length=32, max_batch_size=1))
    optimizer = {
        "adamw": optax.adamw(0.05, eps=1e-2, weight_decay=1.0, mask=training.decay_mask),
        "muon": optax.contrib.muon(0.05, eps=1e-2, muon_weight_dimension_numbers=training.matrix_axes),
    }[name]
    state, _ = training.make_step(optimizer)(training.init_state(lm, optimizer), IDS)
    before = lm.score(IDS[0]).logprobs

    @nnx.jit
    def update(model, nnx_optimizer):
        nnx_optimizer.update(model, nnx.grad(training.loss)(model, IDS))

    update(lm.model, nnx.Optimizer(lm.model, optimizer, wrt=nnx.Param))
    for path, value in state.model.values().items():
        assert_close(lm.model.values()[path], value)
    assert_close(lm.score(IDS[0]).logprobs, training.token_logprobs(lm.model, IDS)[0, 1:])
    assert sum(lm.score(IDS[0]).logprobs) > sum(before)


def test_masks_follow_what_a_user_declares(plamo):
    lm = edited(small(plamo))
    lm.model.blocks[1].attention.query_offset = nnx.Param(jnp.zeros((2, 8, 16)), kind="bias")
    lm.model.blocks[1].mlp.up = nnx.Param(jnp.zeros((2, 48, 32)))
    params = training.init_state(lm, SGD).params
    decayed, by_muon = training.decay_mask(params), training.matrix_axes(params)
    expected = {"blocks.0.mlp.first": True, "blocks.0.mlp.second": False, "blocks.1.attention.query_offset": False}
    expected |= {"value_head.kernel": False, "blocks.1.mlp.up": True}
    assert {path: decayed[path] for path in expected} == expected
    assert {path: bool(by_muon[path]) for path in expected} == expected
    assert {type(path) for path in params} == {str}
    assert training.decay_mask(dict.fromkeys(expected)) == expected
    assert training.decay_mask(lm.model).blocks[0].mlp.first is True

    arrays = nnx.map_state(lambda _, variable: variable[...], nnx.state(lm.model, nnx.Param))
    training.decay_mask(nnx.state(lm.model, nnx.Param))
    assert training.decay_mask(arrays)["blocks"][0]["mlp"]["first"] is True
    lm.model.blocks[0].mlp.first.set_metadata(kind="gain")
    assert training.decay_mask(nnx.state(lm.model, nnx.Param))["blocks"][0]["mlp"]["first"] is False
    with refused("other kinds"):
        training.decay_mask(arrays)


def test_lora_trains_a_copy_in_full_and_adapts_what_a_wrapper_holds(plamo):
    model = small(plamo).model
    model.value_norm = nnx.clone(model.final_norm)
    model.blocks[0].mlp = nnx.Sequential(model.blocks[0].mlp)
    params = training.init_state(model, SGD, lora=training.Lora(2, targets="mlp.*up")).params
    adapters = {f"blocks.{name}.up.lora_{factor}" for name in ("0.mlp.layers.0", "1.mlp") for factor in "ab"}
    assert params.keys() == {"value_norm.weight", *adapters}


def test_stock_nnx_tools(plamo):
    model = small(plamo, mesh="fsdp=2,tp=4").model
    graph, params = nnx.split(model, nnx.Param)
    assert jax.tree.structure(nnx.merge(graph, params)) == jax.tree.structure(model)
    specs = nnx.get_partition_spec(params)
    assert specs["blocks"][0]["mlp"]["gate"].get_value() == jax.P(None, "tp", "fsdp")
    assert jax.tree.leaves(specs) == [x.sharding.spec for x in jax.tree.leaves(params)]
    assert (model.embedding.kind, model.embedding.axes) == ("embedding", ("vocab", "embed"))
    assert_close(copy.deepcopy(model).embedding[...], np.asarray(model.embedding[...]))
    # Two checkpoints of one architecture can be averaged.
    jax.tree.map(lambda a, b: a, model, small(plamo, mesh="fsdp=2,tp=4").model)


def test_tabulate():
    model = jaxllm.random_model(LLAMA | {"num_hidden_layers": 2}, mesh="tp=1").model
    table = nnx.tabulate(model, IDS, console_kwargs={"width": 400, "force_terminal": False})
    count = sum(value.size for value in model.values().values())
    assert "blocks/0/mlp" in table
    assert f"Total Parameters: {count:,}" in table


@pytest.mark.slow
@pytest.mark.parametrize("config", [PLAMO | {"num_hidden_layers": 5}, GEMMA | EXPERTS], ids=["with a tail", "experts"])
def test_a_layer_alone_gives_what_it_gives_in_the_scan(config):
    lm = jaxllm.random_model(config, mesh="tp=1")
    outputs, count = lm.block_outputs(IDS), config["num_hidden_layers"]
    for number in range(1, count):
        assert_close(lm.model.layer(number)(outputs[number - 1]), outputs[number])
    layer = lm.model.layer(2)
    assert_close(layer.mlp.gate, lm.model.blocks[0].mlp.gate[...][1], 0)
    assert jax.grad(lambda layer: layer(outputs[1]).sum())(layer).params["mlp.gate"].any()
    with refused(f"layers 0 to {count - 1}, and no layer {count}"):
        lm.model.layer(count)


def test_hidden_states_are_what_the_head_reads(plamo):
    lm = small(plamo)
    padded = IDS.copy()
    padded[1, 4:] = -100
    hidden = np.asarray(lm.hidden_states(padded, [10, 4]))
    logits = hidden @ np.asarray(lm.model.embedding[...]).T
    assert_close(logits[0], lm.logits(IDS)[0])
    assert_close(logits[1, :4], lm.logits(IDS)[1, :4])
    assert not hidden[1, 4:].any()
    packed = lm.model.hidden_states(np.concatenate([IDS[1, :4], IDS[0]])[None], np.repeat([0, 1], [4, 10])[None])
    assert_close(packed[0, 4:], hidden[0])
    with refused("lengths must be 2 numbers from 1 to 10"):
        lm.hidden_states(IDS, [10, 11])


def test_gemma_from_scratch_starts_with_neutral_block_scalars():
    state = training.init_state(jaxllm.random_model(GEMMA, mesh="tp=1"), SGD)
    assert state.frozen.keys() == {"blocks.0.scale", "blocks.1.scale"}
    assert all((scale == 1).all() for scale in state.frozen.values())


@dataclass(frozen=True)
class Options:
    signs: list
    function: object = partial(abs)


class Scaled(nnx.Module):
    def __init__(self, inner):
        self.inner, self.scales, self.options = inner, {"all": SimpleNamespace(by=[1.0])}, Options([1.0])

    def __call__(self, x):
        return self.inner(x) * self.scales["all"].by[0] * self.options.signs[0]


def test_a_setting_that_is_changed_in_place_takes_effect():
    config = PLAMO | {"num_hidden_layers": 1, "sliding_window_pattern": 1}
    lm = jaxllm.random_model(config, mesh="tp=1", dtype="float32", max_length=16, max_batch_size=1)
    norm = lm.model.final_norm = Scaled(lm.model.final_norm)

    def results():
        return lm.logits(IDS), cached_logits(lm.model, IDS, 9), training.loss(lm.model, IDS), generated(lm, 1)

    logits, cached, loss, reply = results()
    engine, earlier, state = lm._engine, lm.with_weights(lm.model), training.init_state(lm, SGD)
    assert lm._engine is engine
    step = training.make_step(SGD, loss=lambda _, batch: batch["other"].final_norm(jnp.ones(32)).sum())
    of_other = step.evaluate(state, {"other": lm.model})["loss"]

    for other in (copy.deepcopy(lm.model), state.model):
        other.final_norm.scales["all"].by[0] = 5.0
    assert_close(lm.logits(IDS), logits)

    norm.scales["all"].by[0] = 2.0
    norm.options.signs[0] = -1.0
    now = results()
    assert_close(now[0], -2 * logits)
    assert_close(now[1], -2 * cached)
    assert now[2] != loss
    assert_close(step.evaluate(state, {"other": lm.model})["loss"], -2 * of_other)
    assert now[3] == [int(logits[0, -1].argmin())] != reply
    assert_close(earlier.logits(IDS), logits)
    assert_close(training.loss(state.model, IDS), loss)
