"""Trained weights reach the engine, a checkpoint and a run's folder, with the model's edits or with a refusal."""

import json
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import training
from tests.support import checkpoints
from tests.support.checkpoints import LLAMA, random_ids, read_tensors
from tests.support.edits import SquaredMLP, counting_compiles, edited
from tests.support.models import assert_close, load, refused

IDS = random_ids(2, 24)
PROMPT = IDS[0].tolist()
ADAM = optax.adam(0.02)


def small(source, **options):
    return load(source, **{"max_batch_size": 1, "max_length": 64} | options)


def trained(lm, lora=None, steps=1):
    state, step = training.init_state(lm, ADAM, lora=lora), training.make_step(ADAM)
    for _ in range(steps):
        state, _ = step(state, IDS)
    return state, step


def reply(lm, prompt=PROMPT):
    return lm.generate(prompt, max_new_tokens=4, temperature=0, ignore_eos=True, logprobs=1)


def assert_same_reply(actual, expected):
    assert actual.token_ids == expected.token_ids
    assert_close(actual.logprobs, expected.logprobs)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lora", "options"),
    [
        (None, {}),
        (training.Lora(2), {}),
        (None, {"unstacked": True, "dtype": "bfloat16"}),
        (training.Lora(2), {"unstacked": True, "mesh": "fsdp=2,tp=4"}),
    ],
)
def test_with_weights_equals_loading_the_run_and_compiles_nothing(plamo, tmp_path, lora, options):
    lm = small(plamo, prefix_cache_gib=0.01, **options)
    before = reply(lm)
    state, step = trained(lm, lora)
    first = lm.with_weights(state)  # which may compile the merge or the cast
    training.save(state, tmp_path / "run")
    state, _ = step(state, IDS)  # which consumes the arrays that `first` was made from
    with counting_compiles() as compiled:
        replies = [reply(first), reply(lm.with_weights(state))]
    assert compiled == []
    assert_same_reply(replies[0], reply(small(tmp_path / "run", prefix_cache_gib=0.01, **options)))
    assert before.logprobs != replies[0].logprobs != replies[1].logprobs
    assert reply(lm).token_ids == before.token_ids


@pytest.mark.slow
def test_weights_go_to_another_mesh_and_to_int8(plamo, tmp_path):
    state, _ = trained(small(plamo, mesh="fsdp=8"))
    training.save(state, tmp_path / "run")
    options = {"mesh": "tp=2", "quantize": "int8"}
    served, loaded = small(plamo, **options).with_weights(state), small(tmp_path / "run", **options)
    assert jax.tree.structure(served.model) == jax.tree.structure(loaded.model)
    assert_close(served.logits(IDS), loaded.logits(IDS))
    assert_close(small(jaxllm.export(served, tmp_path / "out")).logits(IDS), loaded.logits(IDS))


def test_an_update_in_place_drops_cached_prefixes_and_spares_a_running_stream(plamo):
    lm, other = small(plamo, prefix_cache_gib=0.01, max_length=96), small(plamo, max_length=96)
    prompt = (PROMPT * 70)[:70]  # over a block of the prefix cache
    options = {"max_new_tokens": 24, "temperature": 0, "ignore_eos": True}
    expected, pieces = lm.generate(prompt, **options).text, lm.stream(prompt, **options)
    start = next(pieces)
    for model in (lm.model, other.model):
        model.blocks[1].attention.value[...] *= -1
    with counting_compiles() as compiled:
        after = reply(lm, prompt)
    assert compiled == []
    assert_same_reply(after, reply(other, prompt))
    assert start + "".join(pieces) == expected


def test_a_snapshot_of_a_model_outlives_its_arrays(plamo):
    lm = small(plamo)
    snapshot, expected = lm.with_weights(lm.model), np.asarray(lm.logits(IDS))
    for array in jax.tree.leaves(lm.model):
        array.delete()
    assert_close(snapshot.logits(IDS), expected, 0)


def test_a_jit_that_has_seen_two_checkpoints_does_not_mix_up_their_files(plamo, tmp_path):
    first, second = small(plamo), small(checkpoints.write_plamo(tmp_path / "without a tokenizer"))
    doubled = jax.jit(lambda model: jax.tree.map(lambda x: x * 2, model))
    touch = nnx.jit(lambda model: None)
    for lm in (first, second):
        copy = doubled(lm.model)
        touch(lm.model)
    training.save(training.init_state(second.model, ADAM), tmp_path / "own")
    with pytest.warns(UserWarning, match="cannot be traced"):
        training.save(training.init_state(copy, ADAM), tmp_path / "copy")
    with refused("cannot be traced.*adapters need a base"):
        training.init_state(copy, ADAM, lora=training.Lora(2))
    assert [small(tmp_path / name).tokenizer for name in ("own", "copy")] == [None, None]


def test_a_copy_keeps_the_tokenizer_of_the_only_checkpoint_like_it(tmp_path):
    lm = small(checkpoints.write_plamo(tmp_path / "source", tokenizer=True, rms_norm_eps=1.25e-6))
    copy = jax.jit(lambda model: jax.tree.map(lambda x: x * 2, model))(lm.model)
    training.save(training.init_state(copy, ADAM), tmp_path / "run")
    assert jaxllm.load_tokenizer(tmp_path / "run").encode("ab") == lm.tokenizer.encode("ab")


def test_a_run_names_the_values_of_its_edits(plamo, tmp_path):
    def state(activation, cap):
        model = small(plamo).model
        model.blocks[0].mlp.activation, model.spec = activation, replace(model.spec, logit_cap=cap)
        return training.init_state(model, ADAM)

    training.save(state(jnp.sin, 30.0), tmp_path / "run")
    with refused("function cos.*function sin"):
        training.restore(state(jnp.cos, 30.0), tmp_path / "run")
    with refused(r"logit_cap is 1\.0"):
        training.restore(state(jnp.sin, 1.0), tmp_path / "run")


def test_with_weights_refuses_what_it_cannot_use(plamo):
    lm = small(plamo)
    state = training.init_state(lm, ADAM)
    model = state.model
    for array in jax.tree.leaves(state):
        array.delete()
    sources = {
        "takes a TrainState or a Decoder, not a dict": {},
        "another architecture": jaxllm.random_model(LLAMA, mesh="tp=1").model,
        "This state was consumed": state,
        r"blocks\.0.* was consumed": model,
    }
    for message, source in sources.items():
        with refused(message):
            lm.with_weights(source)


@pytest.mark.parametrize("write", [jaxllm.export, jaxllm.convert])
@pytest.mark.parametrize("options", [{}, {"unstacked": True, "mesh": "fsdp=2,tp=4"}], ids=["stacked", "apart"])
def test_a_model_in_memory_is_written_bit_for_bit(plamo, tmp_path, write, options):
    lm = small(plamo, dtype="bfloat16", **options)
    lm.model.final_norm.weight[...] += 1
    written = write(lm, tmp_path / "written")
    actual, expected = read_tensors(jaxllm.export(written, tmp_path / "again")), read_tensors(plamo)
    expected["model.norm.weight"] = np.asarray(lm.model.final_norm.weight[...])
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name], tensor, strict=True)
    assert jaxllm.load_tokenizer(written).encode("ab") == lm.tokenizer.encode("ab")
    with refused("would replace the source"):
        write(lm, plamo, overwrite=True)


def test_an_export_from_memory_carries_the_vision_tower(tmp_path):
    source = checkpoints.write_seeing_gemma(tmp_path / "source")
    actual, expected = read_tensors(jaxllm.export(small(source), tmp_path / "out")), read_tensors(source)
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name].astype(np.float32), tensor.astype(np.float32))


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, training.Lora(2)], ids=["all weights", "adapters"])
def test_a_run_of_an_edited_model_restores_and_is_not_exported(plamo, tmp_path, lora):
    def start(seed, **options):
        lm = edited(small(plamo, **options), seed)
        lm.model.noise = nnx.Variable(jax.random.normal(jax.random.key(seed), (3,)))
        lm.model.final_norm.weight[...] += seed
        return lm

    lm, run = start(1), tmp_path / "run"
    state, _ = trained(lm, lora)
    assert {"value_head.kernel", "blocks.0.mlp.first"} <= state.params.keys()
    training.save(state, run)
    assert json.loads((run / "jaxllm.json").read_text())["format_version"] == 3
    restored = training.restore(training.init_state(start(2, mesh="fsdp=2,tp=2"), ADAM, lora=lora), run)
    for actual, expected in zip(*map(jax.tree.leaves, (restored, state)), strict=True):
        np.testing.assert_array_equal(actual, expected)

    named = r"blocks\.0\.mlp is a SquaredMLP.*value_head is added"
    uses = (
        lambda: jaxllm.export(run, tmp_path / "out"),
        lambda: jaxllm.export(lm.with_weights(state), tmp_path / "out"),
        lambda: jaxllm.load(run),
        lambda: training.restore(training.init_state(small(plamo), ADAM, lora=lora), run),
    )
    for use in uses:
        with refused(named):
            use()
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_one_layer_can_be_edited_alone(plamo, tmp_path):
    lm = small(plamo, unstacked=True)
    lm.model.blocks[2].mlp = SquaredMLP(1, 32)
    state, _ = trained(lm)
    assert {"blocks.0.mlp.gate", "blocks.2.mlp.first"} <= state.params.keys()
    assert training.per_layer(lm, range(4))["blocks.2.mlp.first"].item() == 2
    served = small(plamo).with_weights(state)
    assert_close(served.score(PROMPT).logprobs, training.token_logprobs(state.model, IDS)[0, 1:])
    training.save(state, tmp_path / "run")
    assert training.restore(training.init_state(lm, ADAM), tmp_path / "run").step == 1


def test_adapters_are_never_merged_into_other_weights_than_theirs(plamo, tmp_path):
    lm, lora = small(plamo), training.Lora(2)
    lm.model.embedding = jnp.copy(lm.model.embedding[...])  # new arrays with the same values are still the base
    training.save(training.init_state(nnx.clone(lm.model), ADAM, lora=lora), tmp_path / "same")
    assert json.loads((tmp_path / "same" / "jaxllm.json").read_text())["format_version"] == 1
    assert small(tmp_path / "same").tokenizer

    lm.model.embedding[...] *= 2
    training.save(training.init_state(lm, ADAM, lora=lora), tmp_path / "other")
    with refused("embedding is not the checkpoint's"):
        small(tmp_path / "other")


def test_a_run_with_overrides_restores_only_with_them(tmp_path):
    def state(**overrides):
        return training.init_state(jaxllm.random_model(LLAMA, mesh="tp=1", overrides=overrides), ADAM)

    training.save(state(qk_norm=True, logit_cap=5), tmp_path / "run")
    assert training.restore(state(qk_norm=True, logit_cap=5), tmp_path / "run").step == 0
    with refused("logit_cap=5"):
        training.restore(state(qk_norm=True), tmp_path / "run")
