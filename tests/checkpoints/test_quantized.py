"""MXFP4 and block FP8 checkpoints. Each is compared with a twin that holds the widened values in float32."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config, open_source
from jaxllm.checkpoints.source import forms_in
from jaxllm.devices import memory
from jaxllm.devices.costs import Workload, held_bytes
from jaxllm.devices.quantized_shapes import quantized_shapes
from jaxllm.families import describe
from jaxllm.kernels.matmul import as_array
from jaxllm.kernels.quantized import Quantized
from jaxllm.spec.storage import Storage
from tests.support.adapters import random_factors, without_adapters, write_lora_run, write_peft
from tests.support.checkpoints import LLAMA, PLAMO, bits, changed, edit_json, random_ids, read_tensors, write_checkpoint
from tests.support.dense import FAMILIES as DENSE
from tests.support.dense import write_dense
from tests.support.engine import check_engine
from tests.support.models import assert_close, cached_logits, load, refused, shard_bytes
from tests.support.quantized import (
    ENCODED,
    FP8,
    MXFP4,
    NEXT_TOKEN_LAYER,
    assert_same_values,
    stated_quantization,
    stored_bits,
    stored_tensors,
    write_encoded,
)
from tests.support.routed import MIXTRAL

IDS = random_ids(2, 12)
BOTH = ["gpt_oss", "deepseek_v3"]
QUERY = "model.layers.0.self_attn.q_proj.weight"


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    return {name: write_encoded(tmp_path_factory.mktemp(name), config, shards=2) for name, config in ENCODED.items()}


def quantized_paths(model):
    return {path.split(".", 2)[2] for path, value in model.values().items() if isinstance(value, Quantized)}


@pytest.mark.parametrize("family", BOTH)
def test_codes_scales_and_config_come_back_bit_for_bit(tmp_path, pairs, family):
    source, _ = pairs[family]
    converted = jaxllm.convert(source, tmp_path / "orbax")
    assert stored_bits(jaxllm.export(converted, tmp_path / "exported")) == stored_bits(source)
    assert json.loads((tmp_path / "exported/config.json").read_text()) == ENCODED[family]
    assert json.loads((converted / "jaxllm.json").read_text())["format_version"] == 4

    loaded = load(converted, dtype="bfloat16", mesh="fsdp=4,tp=2", unstacked=True)
    assert stored_bits(jaxllm.export(loaded, tmp_path / "loaded")) == stored_bits(source)
    assert stated_quantization(tmp_path / "loaded") == stated_quantization(source)


def test_a_checkpoint_written_by_format_4_still_opens(tmp_path):
    for folder in sorted((Path(__file__).parent / "format_4").iterdir()):
        source, _ = write_encoded(tmp_path / folder.name, json.loads((folder / "config.json").read_text()))
        assert stored_bits(jaxllm.export(folder, tmp_path / folder.name / "exported")) == stored_bits(source)
    assert len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("family", BOTH)
def test_a_dtype_writes_the_exactly_widened_copy(tmp_path, pairs, family):
    source, twin = pairs[family]
    origins = {"published": source, "orbax": jaxllm.convert(source, tmp_path / "converted"), "loaded": load(source)}
    for name, origin in origins.items():
        wide = jaxllm.export(origin, tmp_path / name, dtype="float32")
        assert bits(read_tensors(wide)) == bits(read_tensors(twin))
        assert stated_quantization(wide) is None
    assert open_source(source).fingerprint == open_source(twin).fingerprint


@pytest.mark.parametrize("mesh", ["tp=1", "fsdp=2,tp=4", "fsdp=8"])
@pytest.mark.parametrize("family", BOTH)
def test_devices_hold_the_codes_however_the_mesh_cuts_the_blocks(pairs, family, mesh):
    model, twin = (load(folder, mesh=mesh).model for folder in pairs[family])
    assert {"experts.gate", "experts.up", "experts.down"} <= quantized_paths(model)
    assert ("attention.output" in quantized_paths(model)) == (family == "deepseek_v3")
    assert_same_values(model, twin)
    work = Workload(1, 1, 4, storage=model.storage)
    assert shard_bytes(model) == held_bytes(model.spec, model.backend.mesh.shape, work) < shard_bytes(twin) / 2


def test_a_matrix_whose_bytes_two_devices_would_share_is_held_wide():
    """Each device has 45 of the 2,880 inputs of `gate`."""
    description = open_config("gpt-oss-20b")
    parameters = Storage(forms=forms_in(description)).parameters(description.spec)
    sizes = {"dp": 1, "fsdp": 64, "tp": 1}
    assert not quantized_shapes(parameters["blocks.0.experts.gate"], sizes)
    assert quantized_shapes(parameters["blocks.0.experts.down"], sizes)["codes"][-1] == 1440


@pytest.mark.parametrize("family", BOTH)
def test_logits_with_and_without_the_cache(pairs, family):
    source, twin = pairs[family]
    expected = run_reference(twin, IDS).logits
    assert_close(run_reference(source, IDS).logits, expected, 1e-12)
    model = load(source).model
    assert_close(model(IDS), expected)
    assert_close(cached_logits(model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen2", "qwen3", "mixtral"])
def test_other_families_in_fp8_with_bfloat16_scales(tmp_path, family):
    config = {"llama": LLAMA, "mixtral": MIXTRAL, **DENSE}[family] | FP8
    writer = {} if family == "mixtral" else {"write": write_dense}
    source, twin = write_encoded(tmp_path, config, scale_dtype=ml_dtypes.bfloat16, **writer)
    assert_same_values(load(source).model, load(twin).model)
    assert stored_bits(jaxllm.export(source, tmp_path / "exported")) == stored_bits(source)


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (LLAMA | MXFP4, r"\(mxfp4\), a form that is read only for gpt_oss"),
        (PLAMO | FP8, r"\(fp8\), a form that is read only for deepseek_v3"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8"}}, "only block fp8.*weight_block_size is missing"),
        (LLAMA | {"quantization_config": FP8["quantization_config"] | {"fmt": "e5m2"}}, "fmt is 'e5m2'"),
        (LLAMA | {"quantization_config": FP8["quantization_config"] | {"activation_scheme": "static"}}, "'static'"),
        (LLAMA | {"quantization_config": {"quant_method": "fp8", "weight_block_size": [0, 1]}}, "weight_block_size"),
    ],
)
def test_a_form_that_is_not_read_is_named(config, message):
    with refused(f"config.json.*{message}"):
        describe(config, "config.json")


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("qwen3_moe", {f"{QUERY}_scale_inv": None}, f"{QUERY} is F8_E4M3.*needs its scales"),
        ("qwen3_moe", {f"{QUERY}_scale_inv": np.ones((1, 1), "f")}, r"is \[1, 1\], not \[11, 2\]"),
        ("qwen3_moe", {QUERY: np.ones((128, 32), "f")}, "is F32, and .* makes it F8_E4M3. If the weights were deq"),
        ("qwen3_moe", {"model.norm.weight": np.ones(32, ml_dtypes.float8_e4m3fn)}, "model.norm.weight is F8_E4M3"),
        ("deepseek_v3", {f"{NEXT_TOKEN_LAYER}_scale_inv": None}, "layers.3.*has no scales that fit it"),
        ("gpt_oss", {"model.layers.1.mlp.experts.down_proj_scales": np.ones((8, 96, 2), "f")}, "makes it U8"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, run, pairs, family, changes, message):
    tensors = {name: x for name, x in (stored_tensors(pairs[family][0]) | changes).items() if x is not None}
    source = write_checkpoint(tmp_path, ENCODED[family], tensors)
    with refused(message):
        load(source)
    assert json.loads(run("inspect", source, "--json")[1])["tensors"]


def test_mxfp4_has_no_short_blocks():
    with refused("down_proj has 48 inputs, which do not fill whole words or blocks of MXFP4"):
        jaxllm.random_model(ENCODED["gpt_oss"] | {"intermediate_size": 48})


def test_a_matrix_that_a_copy_left_out_is_not_quantized(tmp_path, pairs):
    source, twin = pairs["qwen3_moe"]
    changes = {QUERY: read_tensors(twin)[QUERY], f"{QUERY}_scale_inv": None}
    partly = write_checkpoint(tmp_path / "partly", ENCODED["qwen3_moe"], changed(stored_tensors(source), changes))
    converted = jaxllm.convert(partly, tmp_path / "converted")
    assert json.loads((converted / "jaxllm.json").read_text())["format_version"] == 5
    assert_same_values(load(converted).model, load(twin).model)


def test_codes_under_a_config_that_does_not_mention_them_are_refused(tmp_path, pairs):
    source = write_checkpoint(tmp_path, ENCODED["qwen3_moe"], stored_tensors(pairs["qwen3_moe"][0]))
    edit_json(source / "config.json", quantization_config=None)
    with refused("is F8_E4M3.*needs the quantization_config"):
        load(source)


def test_int8_is_refused_unless_the_weights_are_widened_first(tmp_path, run, pairs):
    source, _ = pairs["gpt_oss"]
    for attempt in (
        lambda: load(source, quantize="int8"),
        lambda: jaxllm.random_model(ENCODED["gpt_oss"], quantize="int8"),
        lambda: jaxllm.convert(source, tmp_path / "int8", quantize="int8"),
    ):
        with refused("MXFP4 already"):
            attempt()
    assert "FP8 already" in run("plan", "deepseek-v3", "--quantize", "int8")[0]
    assert load(jaxllm.convert(source, tmp_path / "int8", dtype="float32", quantize="int8")).model.storage.quantize


def test_plan_counts_the_published_bytes_and_widens_them_only_to_train_them_all(run):
    def plan(*arguments):
        return json.loads(run("plan", *arguments, "--hardware", "h100", "--json")[1])

    assert plan("gpt-oss-20b")["device_bytes"]["weights"] == 13_761_264_768
    large = plan("gpt-oss-120b")
    assert (large["device_bytes"]["weights"], large["encoding"], large["fits"]) == (65_248_815_744, "MXFP4", True)
    assert plan("gpt-oss-20b", "--lora-rank", 8)["device_bytes"]["weights"] < 14e9
    assert plan("gpt-oss-20b", "--train")["device_bytes"]["weights"] == 4 * 20_914_757_184
    assert "in bfloat16, FP8 weights on" in run("plan", "deepseek-v3")[1]


def test_inspect_gives_the_widened_values_under_the_name_of_their_form(run, pairs):
    rows, wide = (
        {row["name"]: row for row in json.loads(run("inspect", folder, "--json")[1])["tensors"]}
        for folder in pairs["gpt_oss"]
    )
    name = "model.layers.1.mlp.experts.gate_up_proj"
    assert (rows[name]["dtype"], rows[name]["quantiles"]) == ("MXFP4", wide[name]["quantiles"])
    assert rows.keys() == wide.keys()


@pytest.mark.parametrize("family", ["gpt_oss", "qwen3_moe"])
def test_random_codes_do_not_depend_on_the_mesh(tmp_path, family):
    config = ENCODED[family] | {"num_hidden_layers": 1}
    lms = [jaxllm.random_model(config, mesh=mesh, dtype="float32") for mesh in ("tp=1", "fsdp=4,tp=2")]
    exports = [stored_bits(jaxllm.export(lm, tmp_path / str(n))) for n, lm in enumerate(lms)]
    assert exports[0] == exports[1]
    assert np.std(lms[0].model.layer(0).experts.gate) * lms[0].model.spec.dim ** 0.5 == pytest.approx(1, abs=0.3)
    assert not quantized_paths(jaxllm.random_model(config, overrides={"quantization_config": None}).model)


@pytest.mark.parametrize("family", BOTH)
def test_adapters_leave_the_codes_as_they_are_until_they_are_exported(tmp_path, pairs, family):
    source, twin = pairs[family]
    state = write_lora_run(source, tmp_path / "run", rank=2)
    assert state.changed == ()
    expected, loaded = load(tmp_path / "run", base=twin).model, load(tmp_path / "run")
    handed_over = load(source, mesh="fsdp=4", unstacked=True).with_weights(state).model
    for model in (loaded.model, load(source).with_weights(handed_over).model):
        assert quantized_paths(without_adapters(model)) == quantized_paths(load(source).model)
        for path, value in model.values().items():
            assert_close(as_array(value), expected.values()[path], 1e-6)

    for name, written in (("run", tmp_path / "run"), ("model", loaded)):
        exported = jaxllm.export(written, tmp_path / f"merged {name}")
        assert stated_quantization(exported) == (stated_quantization(source) if family == "gpt_oss" else None)
        for path, value in load(exported).model.values().items():
            assert_close(as_array(value), expected.values()[path], 1e-6)


def test_an_adapter_of_an_expert_leaves_its_codes_too(tmp_path, pairs):
    source, twin = pairs["qwen3_moe"]
    adapter = write_peft(tmp_path, source, random_factors("model.layers.1.mlp.experts.3.up_proj", 24, 32))
    assert quantized_paths(without_adapters(load(adapter).model)) == quantized_paths(load(source).model)
    assert_close(load(adapter).logits(IDS), load(adapter, base=twin).logits(IDS))


def test_plan_of_an_adapter_counts_its_base_as_that_is_held(tmp_path, run, pairs):
    write_lora_run(pairs["qwen3_moe"][0], tmp_path / "run", rank=2)
    for source in (tmp_path / "run", jaxllm.export(tmp_path / "run", tmp_path / "peft", adapter=True)):
        plan = json.loads(run("plan", source, "--hardware", "h100", "--json")[1])
        assert plan["device_bytes"]["weights"] == shard_bytes(without_adapters(load(source, dtype="bfloat16").model))


def test_weights_that_no_longer_fit_once_they_are_wide_are_refused(monkeypatch, pairs):
    lm, twin = (load(folder) for folder in pairs["gpt_oss"])
    monkeypatch.setattr(memory, "device_capacity", lambda mesh: shard_bytes(twin.model) / 2)
    with refused("cannot stay MXFP4. The model does not fit"):
        lm.with_weights(twin.model)


@pytest.mark.parametrize(
    "edit",
    [
        lambda weight: weight * 2,
        lambda weight: jax.tree.map(lambda x: x * 0.5, weight),
        lambda weight: jax.tree.map(lambda x: x.astype("bfloat16") if x.dtype == "float32" else x, weight),
    ],
    ids=["the weight", "each of its arrays", "the dtype of its floats"],
)
def test_arithmetic_that_would_spoil_the_codes_is_refused(pairs, edit):
    lm = load(pairs["qwen3_moe"][0])

    def edit_and_generate():
        query = lm.model.blocks[0].attention.query
        query.set_value(edit(query.get_value()))
        lm.generate([1, 2], max_new_tokens=1)

    with refused("codes and scales.*Put an array in its place"):
        edit_and_generate()


def test_edited_weights_are_saved_with_the_adapters(tmp_path, pairs):
    lm, optimizer, lora = load(pairs["qwen3_moe"][0]), optax.sgd(0.1), training.Lora(2)
    gate = lm.model.blocks[0].experts.gate
    gate.set_value(replace(gate.get_value(), scales=2 * gate.get_value().scales))
    lm.model.blocks[0].attention.output = np.ones((2, 32, 128), np.float32)  # which also has an adapter
    state = training.init_state(lm, optimizer, lora=lora)
    assert state.changed == ("blocks.0.attention.output", "blocks.0.experts.gate")
    training.save(state, tmp_path / "run")
    blank = replace(state, frozen=jax.tree.map(jax.numpy.zeros_like, state.frozen))
    restored = training.restore(blank, tmp_path / "run")
    for path in state.changed:
        jax.tree.map(np.testing.assert_array_equal, restored.frozen[path], state.frozen[path])


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", BOTH)
def test_a_lora_step_on_the_codes_is_that_on_the_twin(pairs, family):
    optimizer, states = optax.sgd(0.3), []
    for folder in pairs[family]:
        state = training.init_state(load(folder, mesh="fsdp=2,tp=2"), optimizer, lora=training.Lora(2))
        states.append(training.make_step(optimizer)(state, IDS)[0])
    assert "experts.gate" in quantized_paths(states[0].model)
    assert all(np.any(value) for value in states[0].params.values())
    jax.tree.map(lambda own, wide: assert_close(own, wide, 1e-5), *(state.params for state in states))


@pytest.mark.parametrize("family", BOTH)
def test_training_every_weight_starts_from_the_widened_values_and_stores_them_wide(tmp_path, pairs, family):
    source, twin = pairs[family]
    lm = load(source)
    state = training.init_state(lm, optax.sgd(0.3))
    training.save(state, tmp_path / "run")
    exported = jaxllm.export(tmp_path / "run", tmp_path / "exported")
    assert stated_quantization(exported) is None
    assert stored_tensors(exported).keys() == read_tensors(twin).keys()
    for model in (load(tmp_path / "run").model, lm.with_weights(state).model):
        assert not quantized_paths(model)
        assert_same_values(model, load(twin).model)


@pytest.mark.exhaustive
def test_the_engine_decodes_as_the_reference_does(pairs):
    check_engine(pairs["qwen3_moe"][0])
