from dataclasses import replace

import jax
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config
from jaxllm.training.batch import checked_batch
from tests.support.checkpoints import EXPERTS, GEMMA, LLAMA, random_ids, write_gemma, write_plamo
from tests.support.models import assert_close, load, refused

IDS = random_ids(6, 12)
# Dealt out in turn, the three parts have 1, 9 and 0 targets.
MASK = np.array([[5], [7], [0], [0], [2], [0]]) >= np.arange(12)
MASK[0, :5] = False
BATCH = {"input_ids": IDS, "loss_mask": MASK}
SGD = optax.sgd(1.0)


def log_softmax(x):
    return x - np.log(np.exp(x).sum(axis=-1, keepdims=True))


def reference_losses(source, ids):
    return -np.take_along_axis(log_softmax(run_reference(source, ids).logits)[:, :-1], ids[:, 1:, None], 2)[..., 0]


def stepped(lm, batch=BATCH, optimizer=SGD, lora=None, **options):
    return training.make_step(optimizer, **options)(training.init_state(lm, optimizer, lora=lora), batch)


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo)


@pytest.fixture(scope="module")
def expected(lm):
    return stepped(lm)


def test_the_loss_is_the_references_and_the_loaded_model_survives(plamo, lm, expected):
    wanted = reference_losses(plamo, IDS)[MASK[:, 1:]]
    assert (len(wanted), expected[1]["targets"], expected[0].step) == (10, 10, 1)
    assert_close([expected[1]["loss"], training.loss(lm.model, BATCH)], [wanted.mean()] * 2)
    assert training.loss(expected[0].model, BATCH) != expected[1]["loss"]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("mesh", "options"), [("tp=1", {"accumulation": 3}), ("dp=2,fsdp=2,tp=2", {"remat": True})])
def test_accumulation_remat_and_eight_devices_give_the_same_update(plamo, lm, expected, mesh, options):
    state, metrics = stepped(load(plamo, mesh=mesh), **options)
    assert_close(metrics["loss"], expected[1]["loss"])
    for path, value in expected[0].params.items():
        update = np.abs(value - lm.model.values()[path]).max()
        assert_close(state.params[path], value, 1e-4 * update)


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, training.Lora(2)], ids=["all weights", "adapters"])
def test_a_model_loaded_unstacked_trains_and_saves_like_a_stacked_one(tmp_path, lora):
    """That is how a GPU loads it. This model has two periods and a tail."""
    source = write_gemma(tmp_path / "model", num_hidden_layers=5, layer_types=[*GEMMA["layer_types"], "full_attention"])
    stacked, apart = (stepped(load(source, unstacked=flag), lora=lora)[0] for flag in (False, True))
    assert len(stacked.model.blocks) == 3
    assert apart.params.keys() == stacked.params.keys()
    for path, value in stacked.params.items():
        assert_close(apart.params[path], value)
    training.save(apart, tmp_path / "run")
    assert_close(training.loss(load(tmp_path / "run").model, BATCH), training.loss(apart.model, BATCH))


@pytest.mark.exhaustive
def test_packed_equals_unpacked(lm):
    lengths = np.array([[9], [3], [6]])
    apart = stepped(lm, {"input_ids": IDS[:3], "loss_mask": np.arange(12) < lengths})
    row = np.concatenate([ids[:length] for ids, (length,) in zip(IDS, lengths, strict=False)])[None]
    packed = stepped(lm, {"input_ids": row, "segment_ids": np.repeat([1, 2, 1], lengths[:, 0])[None]})
    for actual, wanted in zip(*map(jax.tree.leaves, (packed, apart)), strict=True):
        assert_close(actual, wanted, 1e-5)


def test_small_updates_add_up_in_bfloat16_and_a_state_is_consumed():
    lm = jaxllm.random_model(LLAMA | {"num_hidden_layers": 1}, dtype="bfloat16", mesh="tp=1")
    nudge = optax.stateless_with_tree_map(lambda gradient, _: gradient * 0 + 1e-5)
    first, step = training.init_state(lm, nudge), training.make_step(nudge, dtype="bfloat16")
    state = replace(first, params=first.params | {"final_norm.weight": first.params["final_norm.weight"] * 0 + 1})
    for _ in range(100):
        state, metrics = step(state, {"input_ids": IDS, "loss_mask": MASK * 0})
    assert (metrics["loss"], metrics["grad_norm"], metrics["finite"]) == (0, 0, True)
    assert_close(state.params["final_norm.weight"], 1.001, 1e-5)
    with refused("consumed"):
        step(first, BATCH)


def test_moments_are_sharded_like_their_parameters(plamo):
    muon = optax.contrib.muon(1e-3, muon_weight_dimension_numbers=training.matrix_axes)
    state = training.init_state(load(plamo, mesh="fsdp=2,tp=4", dtype="bfloat16"), muon)
    moments = [(path[-1].key, x) for path, x in jax.tree.leaves_with_path(state.opt_state) if hasattr(path[-1], "key")]
    assert len(moments) > len(state.params)
    for name, moment in moments:
        assert (moment.sharding, moment.dtype) == (state.params[name].sharding, np.float32)
    assert state.params["embedding"].addressable_shards[0].data.size == state.params["embedding"].size // 8


@pytest.mark.parametrize(
    "optimizer",
    [optax.adafactor(1e-2, min_dim_size_to_factor=8), optax.chain(SGD, optax.scale_by_backtracking_linesearch(5))],
)
@pytest.mark.slow
@pytest.mark.exhaustive
def test_unusual_optimizers_lower_the_loss(optimizer):
    lm = jaxllm.random_model(LLAMA | {"num_hidden_layers": 1}, mesh="tp=2")
    step = training.make_step(optimizer)
    state, before = step(training.init_state(lm, optimizer), IDS)
    assert step(state, IDS)[1]["loss"] < before["loss"]


def test_masks_go_by_kind_and_not_by_rank():
    lm = jaxllm.random_model(GEMMA | EXPERTS | {"tie_word_embeddings": False}, mesh="tp=1")
    params, declared = training.init_state(lm, SGD).params, lm.model.spec.parameters
    assert training.decay_mask(params) == {path: len(declared[path].axes) > 1 for path in params}
    assert training.decay_mask({str(path): None for path in params}) == training.decay_mask(params)
    muon = {path.split(".", 2)[-1] for path, axes in training.matrix_axes(params).items() if axes}
    assert muon == {f"attention.{n}" for n in ("query", "key", "value", "output")} | {"experts.router"} | {
        f"{module}.{n}" for module in ("mlp", "experts") for n in ("gate", "up", "down")
    }


@pytest.mark.slow
def test_lora_starts_unchanged_and_leaves_the_router_frozen(tmp_path):
    source = write_gemma(tmp_path, **EXPERTS)
    lm = load(source, dtype="bfloat16")
    state, metrics = stepped(lm, lora=training.Lora(2), dtype="float32")
    assert_close(metrics["loss"], reference_losses(source, IDS)[MASK[:, 1:]].mean())
    assert {value.dtype.name for value in state.frozen.values()} == {"bfloat16"}
    assert all(np.any(value) for value in state.params.values())
    assert ["blocks.0.attention.value.lora_a" in state.params, "blocks.1.attention.value.lora_a" in state.params] == [
        1,
        0,
    ]
    assert not [path for path in state.params if "experts" in path]
    with refused(r"'q_proj' matches no matrix.*attention\.query"):
        training.init_state(lm, SGD, lora=training.Lora(targets=["mlp.*", "q_proj"]))


def test_distillation_is_the_references_divergence(plamo, lm, tmp_path):
    other = write_plamo(tmp_path, hidden_size=16, num_hidden_layers=2, vocab_size=320)
    wanted, own = (log_softmax(run_reference(source, IDS).logits[:, :-1, :304] / 2) for source in (other, plamo))
    losses = 0.25 * reference_losses(plamo, IDS) + 0.75 * 4 * (np.exp(wanted) * (wanted - own)).sum(axis=-1)
    teacher = load(other).model
    _, metrics = stepped(lm, teacher=training.Teacher(teacher, weight=0.75, temperature=2, spare_rows=True))
    assert_close(metrics["loss"], losses[MASK[:, 1:]].mean())
    with refused("vocabulary has 320.*spare_rows=True"):
        training.loss(lm.model, IDS, teacher=training.Teacher(teacher))
    with refused("vocabulary has 96"):
        training.loss(lm.model, IDS, teacher=training.Teacher(jaxllm.random_model(LLAMA, mesh="tp=1").model))


@pytest.mark.slow
def test_the_step_holds_neither_all_logits_nor_all_activations():
    config = LLAMA | {"vocab_size": 2**14, "max_position_embeddings": 8192, "num_hidden_layers": 32}
    state = training.init_state(jaxllm.random_model(config, mesh="tp=1"), SGD)
    batch = checked_batch(random_ids(1, 8192), open_config(config).spec)
    memory = training.make_step(SGD, remat=True).lower(state, batch).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 8192 * 2**14 * 4 / 2
    assert memory.alias_size_in_bytes >= sum(value.nbytes for value in state.params.values())


@pytest.mark.slow
def test_several_chunks_equal_one(lm, expected, monkeypatch):
    monkeypatch.setattr("jaxllm.training.predictions._CHUNK_TOKENS", 18)  # four chunks, of which the last has no target
    for actual, wanted in zip(*map(jax.tree.leaves, (stepped(lm), expected)), strict=True):
        assert_close(actual, wanted, 1e-5)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ({"input_ids": IDS, "labels": IDS}, "may have loss_mask"),
        ({"input_ids": IDS + 300}, "out of range"),
        ({"input_ids": IDS, "loss_mask": MASK[:, 1:]}, "loss_mask has shape"),
        ({"input_ids": IDS, "loss_mask": MASK * 0.5}, "only 0 and 1"),
        (IDS[:, :1], "from 2 to 1024"),
        (IDS[:5], "must divide"),
    ],
)
def test_bad_batches(expected, batch, message):
    with refused(message):
        training.make_step(SGD, accumulation=2)(expected[0], batch)
