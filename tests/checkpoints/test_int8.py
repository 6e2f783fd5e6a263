"""An int8 model must be exactly the model of its widened weights, which must be near the originals."""

import json

import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file

import jaxllm
from jaxllm.analysis.reference import run_reference
from jaxllm.devices.costs import Workload, device_memory
from jaxllm.model.cache import cache_shapes
from tests.support import checkpoints
from tests.support.compressed_tensors import FAMILIES
from tests.support.models import assert_close, cached_logits, load, refused, shard_bytes
from tests.support.quantized import assert_same_values, stated_quantization

IDS = checkpoints.random_ids(2, 12)


@pytest.fixture(scope="module")
def stored(plamo, tmp_path_factory):
    return jaxllm.convert(plamo, tmp_path_factory.mktemp("int8") / "model", quantize="int8")


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp=1", "fsdp=2,tp=2"])
def test_experts_equal_the_reference_on_the_widened_weights(tmp_path, mesh):
    source = checkpoints.write_gemma(tmp_path / "source", **checkpoints.EXPERTS)
    widened = jaxllm.export(jaxllm.convert(source, tmp_path / "int8", quantize="int8"), tmp_path / "wide")
    lm, expected = load(source, quantize="int8", mesh=mesh), run_reference(widened, IDS).logits
    assert_close(cached_logits(lm.model, IDS, prefilled=7), expected[:, 6:])
    assert_close(lm.logits(IDS), expected)


def test_each_weight_is_within_half_a_step(plamo, stored, tmp_path):
    folders = (jaxllm.export(x, tmp_path / name, dtype="float32") for name, x in (("a", plamo), ("b", stored)))
    original, widened = (load_file(folder / "model.safetensors") for folder in folders)
    assert original.keys() == widened.keys()
    for name, value in original.items():
        step = np.abs(value).max(axis=-1, keepdims=True) / 127 if value.ndim == 2 else 0
        assert (np.abs(widened[name] - value) <= 0.501 * step).all()


def test_stored_and_fresh_weights_are_the_same_on_any_mesh(plamo, stored, tmp_path):
    fresh, again = load(plamo, quantize="int8", mesh="tp=4"), jaxllm.convert(stored, tmp_path / "again")
    assert json.loads((again / "jaxllm.json").read_text())["format_version"] == 2
    for mesh, source in (("tp=1", stored), ("fsdp=2,tp=2", again)):
        assert all(map(np.array_equal, jax.tree.leaves(load(source, mesh=mesh).model), jax.tree.leaves(fresh.model)))
    apart = load(stored, unstacked=True).model.blocks[2].mlp.up.get_value()
    assert np.array_equal(apart.codes[0], fresh.model.blocks[0].mlp.up.get_value().codes[1])


@pytest.mark.parametrize("family", ["small gemma4", "gpt_oss", "deepseek_v3", "seeing gemma4"])
def test_an_export_has_the_layers_codes_and_the_same_weights(tmp_path, family):
    source = FAMILIES.get(family, checkpoints.write_seeing_gemma)(tmp_path / "source")
    lm, stored = load(source, quantize="int8"), jaxllm.convert(source, tmp_path / "int8", quantize="int8")
    exported, plain = (
        jaxllm.export(stored, tmp_path / "out"),
        jaxllm.export(stored, tmp_path / "plain", dtype="float32"),
    )
    (group,) = stated_quantization(exported)["config_groups"].values()
    assert (group["format"], group["weights"]["num_bits"], group["input_activations"]) == ("pack-quantized", 8, None)
    assert stated_quantization(plain) is None
    for folder in (exported, jaxllm.export(lm, tmp_path / "of model")):
        model = load(folder).model
        assert model.storage.form_names == "INT8"
        assert_same_values(model, lm.model)
    assert_close(*(run_reference(folder, IDS).logits for folder in (exported, plain)), 1e-12)


def test_memory_holds_what_the_planner_says():
    model = jaxllm.random_model(checkpoints.PLAMO, mesh="tp=2", quantize="int8", kv_dtype="int8", dtype="float32").model
    memory = device_memory(model.spec, model.backend.mesh.shape, Workload(2, 64, 4, storage=model.storage))
    assert (memory.weights, memory.cache) == (shard_bytes(model), shard_bytes(cache_shapes(model, 2, 64).rings))
    assert model.blocks[0].mlp.down.get_value().codes.dtype == cache_shapes(model, 2, 64).rings[0].keys.dtype == "int8"


def test_plan_and_a_draft_follow_a_stored_checkpoint(run, plamo, stored):
    planned = (
        json.loads(run("plan", *x, "--json")[1])["device_bytes"] for x in ([stored], [plamo, "--quantize", "int8"])
    )
    assert next(planned) == next(planned)
    assert load(stored, draft=plamo)._engine.placement.models[1].storage.quantize


def test_an_int8_cache_is_near_a_wide_one(plamo):
    expected = run_reference(plamo, IDS).logits[:, 6:]
    error = np.abs(cached_logits(load(plamo, kv_dtype="int8", mesh="tp=2").model, IDS, prefilled=7) - expected)
    assert 1e-4 < error.max() < 0.03 * np.abs(expected).max()


def test_refusals(folder, stored, tmp_path):
    for options in ({"quantize": "int3"}, {"quantize": True}, {"kv_dtype": "fp8"}):
        with refused(f"{next(iter(options))} must be 'int8'"):
            load(folder, **options)
    with refused("not quantized"):
        jaxllm.training.init_state(load(stored), optax.sgd(0.1))
    checkpoints.edit_tensors(folder, {"model.embed_tokens.weight": np.full((304, 32), np.inf, np.float32)})
    with refused("embed_tokens.weight holds NaN or infinity"):
        jaxllm.convert(folder, tmp_path / "target", quantize="int8")
    assert not (tmp_path / "target").exists()
