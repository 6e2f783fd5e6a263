"""What is particular to Gemma 4 E2B and E4B. tests/parity compares their logits and gradients with transformers'."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices import costs
from jaxllm.functional import run_chunk
from jaxllm.kernels.ring import Span
from tests.support.adapters import write_lora_run
from tests.support.checkpoints import bits, random_ids, random_image, read_tensors, write_tokenizer
from tests.support.edits import Sowing
from tests.support.engine import check_engine
from tests.support.gpu import gpu_settings
from tests.support.jobs import job_for
from tests.support.models import assert_close, cached_logits, load, refused
from tests.support.small_gemma import ROOT, SHALLOW, SMALL_GEMMA, TOWERS, write_small_gemma

IDS = random_ids(2, 20)
WITH_TOKENIZER = SHALLOW | {"vocab_size": 304, "vocab_size_per_layer_input": 304}


def logits_in_chunks(model, ids, width):
    """At every position. A sharing layer's error reaches no later one, and a chunk's last query loses no key."""

    @jax.jit
    def run(model, rings, tokens, start):
        rows = np.arange(len(ids), dtype=np.int32)
        hidden, rings = run_chunk(model, rings, tokens, Span(rows, start + 0 * rows, width + 0 * rows))
        return model.logits(hidden), rings

    rings, parts = jaxllm.init_cache(model, *ids.shape).rings, []
    for start in range(0, ids.shape[1], width):
        logits, rings = run(model, rings, ids[:, start : start + width], start)
        parts.append(logits)
    return np.concatenate(parts, axis=1)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_small_gemma(tmp_path_factory.mktemp("source"))


@pytest.fixture(scope="module")
def shallow(tmp_path_factory):
    return write_small_gemma(tmp_path_factory.mktemp("shallow"), towers=True, **SHALLOW)


@pytest.mark.parametrize(
    ("preset", "scans", "lenders"),
    [("gemma4-e2b", [(5, 3), (5, 4)], {13, 14}), ("gemma4-e4b", [(6, 4), (6, 3)], {22, 23})],
)
def test_the_published_models_are_two_scans(preset, scans, lenders):
    spec = open_config(preset).spec
    assert [(len(period), repeats) for period, repeats in spec.segments] == scans
    assert {block.attention.shared_with for block in spec.segments[1].period} == lenders


def test_the_plan_holds_a_shared_cache_once_and_reads_only_rows_of_the_table(run):
    arguments = ("plan", "gemma4-e2b", "--hardware", "h100", "--max-length", 4096)
    plan, table = json.loads(run(*arguments, "--json")[1]), 262144 * 35 * 256
    assert plan["kv_cache_bytes"] == plan["device_bytes"]["cache"] == 30 * 2**20
    assert plan["kv_bytes_read_per_token"] == 70 * 2**20
    assert plan["weight_bytes_read_per_step"] == pytest.approx(2 * (plan["parameters"] - table), rel=1e-3)
    assert costs.weights_read(open_config("gemma4-e2b").spec) == plan["weight_bytes_read_per_step"] / 2
    assert "20 layers have none" in run(*arguments)[1]


@pytest.mark.parametrize("released", [True, False], ids=["with unused keys", "without"])
def test_tensors_and_towers_come_back_bit_for_bit(tmp_path, released):
    source = write_small_gemma(tmp_path / "source", released=released, towers=True, shards=2, **SHALLOW)
    tensors = read_tensors(source)
    assert (f"{ROOT}.layers.3.self_attn.k_proj.weight" in tensors) == released
    converted = jaxllm.convert(source, tmp_path / "orbax")
    for name, origin in (("converted", converted), ("loaded", load(converted, dtype="bfloat16", mesh="fsdp=2,tp=4"))):
        assert bits(read_tensors(jaxllm.export(origin, tmp_path / name))) == bits(tensors)
    assert (tmp_path / "converted/config.json").read_text() == (converted / "config.json").read_text()


def test_pictures_and_sound_are_refused(tmp_path):
    lm = load(write_tokenizer(write_small_gemma(tmp_path, towers=True, **WITH_TOKENIZER)))
    with refused("only the text of Gemma 4 E2B and E4B"):
        lm.chat([{"role": "user", "content": "a"}], images=random_image(48, 48))
    with refused("audio"):
        lm.chat([{"role": "user", "content": [{"type": "audio", "audio": "a.wav"}]}])


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"mesh": "dp=2,tp=4"}, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_chunks_that_wrap_the_ring_lose_no_key_that_a_sharing_layer_needs(source, options):
    assert_close(logits_in_chunks(load(source, **options).model, IDS, 5), run_reference(source, IDS).logits)


@pytest.mark.exhaustive
def test_a_long_chunk_that_is_split_by_position(tmp_path):
    source, ids = write_small_gemma(tmp_path, max_position_embeddings=512, **SHALLOW), random_ids(1, 512)
    assert_close(logits_in_chunks(load(source, mesh="tp=2").model, ids, 256), run_reference(source, ids).logits)


@pytest.mark.exhaustive
@pytest.mark.parametrize("unstacked", [True, False], ids=["writing first", "writing last"])
def test_a_gpus_masked_product_reads_the_lenders_ring(source, unstacked):
    model = load(source, unstacked=unstacked).model
    model.backend = gpu_settings(model.backend.mesh)
    assert_close(logits_in_chunks(model, IDS, 1), run_reference(source, IDS).logits)


@pytest.mark.exhaustive
def test_an_int8_cache_gives_the_same_whether_the_write_waits_or_not(shallow):
    model = load(shallow, kv_dtype="int8").model
    in_chunks, by_token = (logits_in_chunks(model, IDS, width) for width in (5, 1))
    assert_close(in_chunks, by_token)
    assert 1e-4 < np.abs(in_chunks - run_reference(shallow, IDS).logits).max() < 0.3


@pytest.mark.exhaustive
def test_the_engine_batches_reuses_and_speculates_as_the_reference_decodes(source):
    check_engine(source)


@pytest.mark.exhaustive
def test_an_int8_model_computes_what_its_export_does(tmp_path, shallow):
    converted = jaxllm.convert(shallow, tmp_path / "orbax", quantize="int8")
    expected = run_reference(jaxllm.export(converted, tmp_path / "exported", dtype="float32"), IDS).logits
    model = load(converted, mesh="fsdp=2,tp=2").model
    assert model.per_layer_embedding.table.get_value().codes.dtype == np.int8
    assert_close(cached_logits(model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.exhaustive
def test_a_step_trains_all_that_is_used_and_the_rest_travels_along(tmp_path, shallow):
    optimizer = optax.sgd(0.3)
    state = training.init_state(load(shallow, mesh="fsdp=2,tp=2"), optimizer)
    state, _ = training.make_step(optimizer, accumulation=2)(state, random_ids(4, 12))
    training.save(state, tmp_path / "run")
    exported = jaxllm.export(tmp_path / "run", tmp_path / "exported")
    assert_close(state.model(IDS), run_reference(exported, IDS).logits)
    before, after = read_tensors(shallow), read_tensors(exported)
    unused = {f"{ROOT}.layers.{n}.self_attn.{name}.weight" for n in (2, 3) for name in ("k_proj", "v_proj", "k_norm")}
    scalars = {f"{ROOT}.layers.{n}.layer_scalar" for n in range(4)}
    assert {name for name in before if (before[name] == after[name]).all()} == {*TOWERS, *unused, *scalars}


def test_lora_adapts_keys_only_where_they_are_made():
    spec = open_config(SMALL_GEMMA).spec
    assert [path for path in training.Lora().adapted(spec) if path.endswith("key")] == [
        "blocks.0.attention.key",
        "blocks.1.attention.key",
    ]
    with refused("'attention.key' matches no matrix"):
        training.Lora(targets="attention.key", layers=[5]).adapted(spec)


@pytest.mark.exhaustive
def test_adapters_merge_into_the_per_layer_matrices_and_table(tmp_path, shallow):
    state = write_lora_run(shallow, tmp_path / "run", rank=2, targets="*", tokens=IDS[0, :3])
    expected = run_reference(jaxllm.export(tmp_path / "run", tmp_path / "merged"), IDS).logits
    assert np.abs(expected - run_reference(shallow, IDS).logits).max() > 0.01
    assert_close(cached_logits(state.model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.exhaustive
def test_a_new_token_gets_a_row_in_the_per_layer_table(tmp_path):
    sizes = {"vocab_size": 262, "vocab_size_per_layer_input": 262}
    base = write_tokenizer(write_small_gemma(tmp_path / "base", **SHALLOW, **sizes), {})
    job = job_for(base, tmp_path, {"text": "a<new>"}, lora_rank=2, mesh="tp=1", add_token=["<new>"])
    state, _ = job.start(*job.placement())
    training.save(state, tmp_path / "run")
    exported, ids = jaxllm.export(tmp_path / "run", tmp_path / "exported"), np.array([[1, 262, 7]])
    assert len(read_tensors(exported)[f"{ROOT}.embed_tokens_per_layer.weight"]) == 263
    assert_close(state.model(ids), run_reference(exported, ids).logits)


def test_a_layer_that_needs_more_than_the_stream_is_read_but_not_called(shallow):
    model, x = load(shallow).model, np.zeros((1, 2, 32), np.float32)
    assert "attention.key" in model.layer(1).params.keys() - model.layer(3).params.keys()
    with refused("has a per-layer input.*cannot be called alone"):
        model.layer(1)(x)
    with refused("shares layer 1's keys and values.*cannot be called alone"):
        model.layer(3)(x)


class NoAttention(nnx.Module):
    needs_no_cache = True

    def __call__(self, x, ring, context):
        return 0 * x, ring


def test_a_lenders_attention_cannot_be_ablated(shallow):
    model = load(shallow).model
    model.blocks[0].attention = NoAttention()
    with refused("blocks.0 must call its attention once, since later layers share"):
        model(IDS)


@pytest.mark.exhaustive
def test_a_borrowers_attention_can_be_ablated_and_its_layers_can_sow(source):
    model = load(source).model
    model.blocks[2].attention = NoAttention()
    model.blocks[3].mlp = Sowing.replacing(model.blocks[3].mlp)
    expected = np.asarray(model(IDS))
    assert [x.shape for x in jax.tree.leaves(nnx.pop(model, nnx.Intermediate))] == [(2, *IDS.shape, 32)]
    assert_close(logits_in_chunks(model, IDS, 5), expected)


@pytest.mark.exhaustive
def test_verify_runs_a_sharing_layer_after_its_lender(run, tmp_path):
    changes = {"num_hidden_layers": 3, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    source = write_small_gemma(tmp_path, num_kv_shared_layers=1, **changes)
    rungs = json.loads(run("verify", source, "--mesh", "tp=1", "--json")[1])["rungs"]
    assert {rung["rung"] for rung in rungs if rung["status"] == "ok"} >= {"float32", "cache", "chunks", "whole"}
    assert not [rung for rung in rungs if rung["status"] == "FAILED"]
