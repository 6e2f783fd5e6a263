"""Checkpoints in compressed-tensors. Each is compared with a twin that holds the exact weights in float32."""

import json
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.batch.checksums import checksum_of_weights
from jaxllm.checkpoints.opening import open_source
from jaxllm.devices.costs import Workload, held_bytes
from jaxllm.devices.sharding import on_mesh
from jaxllm.families import describe
from jaxllm.families.presets import config_path
from jaxllm.kernels.matmul import as_array
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.initialisation import fill_randomly
from tests.support import checkpoints, routed
from tests.support.adapters import random_factors, without_adapters, write_lora_run, write_peft
from tests.support.checkpoints import LLAMA, bits, edit_json, random_ids, read_tensors, write_checkpoint
from tests.support.compressed_tensors import FAMILIES, SCHEMES, at_full_size, config_of, write_compressed
from tests.support.engine import check_engine, compilations
from tests.support.models import assert_close, cached_logits, load, refused, shard_bytes
from tests.support.quantized import assert_same_values, stated_quantization, stored_bits, stored_tensors

IDS = random_ids(2, 12)
FIRST_DOWN = "model.layers.layers.0.mlp.down_proj"
MIXED = {r"re:.*layers\.[0-3]\.mlp": "asymmetric W4A16", "re:.*o_proj": "W8A8", "Linear": "FP8 by tensor"}
ONE_EXPERT = r"re:.*experts\.1\."
TINY = {"vocab_size": 8, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
TINY |= {"num_key_value_heads": 1, "head_dim": 8}


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, plamo):
    return {name: write_compressed(tmp_path_factory.mktemp("pair"), plamo, name, shards=2) for name in SCHEMES}


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """Its three periods differ: the first has a matrix that is ignored, and the last another form for its MLPs."""
    folder = tmp_path_factory.mktemp("mixed")
    source = checkpoints.write_plamo(folder / "source", num_hidden_layers=6, tokenizer=True)
    return write_compressed(folder, source, MIXED, [FIRST_DOWN])


def form_names(model, path):
    """By layer."""
    values = (model.values()[f"blocks.{model.spec.place_of(n)[0]}.{path}"] for n in range(len(model.spec.layers)))
    return [value.form.name if isinstance(value, Quantized) else None for value in values]


def check_round_trips(folder, source, twin, mesh="fsdp=4,tp=2"):
    converted = jaxllm.convert(source, folder / "orbax")
    assert json.loads((converted / "jaxllm.json").read_text())["format_version"] == 5
    loaded = load(converted, dtype="bfloat16", mesh=mesh, unstacked=True)
    for name, origin in {"published": source, "converted": converted, "loaded": loaded}.items():
        assert stored_bits(jaxllm.export(origin, folder / name)) == stored_bits(source)
        assert stated_quantization(folder / name) == stated_quantization(source)
        plain = jaxllm.export(origin, folder / f"plain {name}", dtype="float32")
        assert bits(read_tensors(plain)) == bits(read_tensors(twin))
        assert stated_quantization(plain) is None
    assert open_source(converted).fingerprint == open_source(twin).fingerprint


@pytest.mark.parametrize("scheme", SCHEMES)
def test_tensors_come_back_bit_for_bit_or_exactly_dequantized(tmp_path, pairs, scheme):
    check_round_trips(tmp_path, *pairs[scheme])


@pytest.mark.parametrize("scheme", SCHEMES)
def test_devices_hold_the_codes_as_the_plan_counts_them(pairs, scheme):
    model, twin = (load(folder, mesh="fsdp=4,tp=2").model for folder in pairs[scheme])
    assert all(form_names(model, "attention.key") + form_names(model, "mlp.down"))
    # XLA multiplies by the reciprocal of NVFP4's global scale, which may move a weight's last bit.
    assert_same_values(model, twin, 2**-23 if scheme == "NVFP4" else 0)
    assert shard_bytes(model) == held_bytes(
        model.spec, model.backend.mesh.shape, Workload(1, 1, 4, storage=model.storage)
    )


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_reference_reads_the_same_weights(pairs, scheme):
    assert_close(*(run_reference(folder, IDS).logits for folder in pairs[scheme]), 1e-12)


@pytest.mark.parametrize("mesh", ["tp=1", "fsdp=4,tp=2"])
def test_each_layer_has_its_own_forms(mixed, mesh):
    source, twin = mixed
    model, expected = load(source, mesh=mesh).model, run_reference(twin, IDS).logits
    assert form_names(model, "mlp.down") == [None, "INT4", "INT4", "INT4", "FP8", "FP8"]
    assert form_names(model, "attention.output") == ["INT8"] * 6
    assert_close(cached_logits(model, IDS, prefilled=8), expected[:, 7:])


def test_mixed_forms_are_converted_and_planned(tmp_path, run, mixed):
    check_round_trips(tmp_path, *mixed)
    for planned in (mixed[0], mixed[0] / "config.json", tmp_path / "orbax"):
        report = json.loads(run("plan", planned, "--hardware", "h100", "--json")[1])
        assert report["device_bytes"]["weights"] == shard_bytes(load(mixed[0], dtype="bfloat16").model)
        assert report["encoding"] == "FP8 and INT4 and INT8"


def test_a_checkpoint_written_by_format_5_still_opens(tmp_path):
    plain = checkpoints.write_plamo(tmp_path / "source", **TINY)
    source, twin = write_compressed(tmp_path, plain, {"re:.*qkv": "asymmetric W4A16", "Linear": "NVFP4"}, [FIRST_DOWN])
    stored = Path(__file__).parent / "format_5"
    assert stored_bits(jaxllm.export(stored, tmp_path / "exported")) == stored_bits(source)
    assert open_source(stored).fingerprint == open_source(twin).fingerprint


def test_the_files_overrule_the_configs_names(tmp_path, mixed):
    source = write_checkpoint(tmp_path, json.loads((mixed[0] / "config.json").read_text()), stored_tensors(mixed[0]))
    edit_json(source / "config.json", quantization_config=config_of(MIXED, ["re:.*qkv_proj"]))
    assert_same_values(load(source).model, load(mixed[1]).model)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_family(tmp_path, family):
    plain = FAMILIES[family](tmp_path / "source")
    targets = {r"re:.*layers\.0\.": "FP8 by block", r"re:.*up_proj": "FP8 by tensor", "Linear": "unpacked W4AFP8"}
    source, twin = write_compressed(tmp_path, plain, targets, ["lm_head", r"re:.*layers\.1\..*experts"])
    assert_same_values(load(source).model, load(twin).model)
    assert_close(*(run_reference(folder, IDS).logits for folder in (source, twin)), 1e-12)
    check_round_trips(tmp_path, source, twin, mesh="tp=1")


@pytest.mark.exhaustive
@pytest.mark.parametrize("family", ["gemma4 with experts", "small gemma4", "gpt_oss", "deepseek_v3"])
def test_logits_of_the_families_whose_matmuls_differ(tmp_path, family):
    targets = {"re:.*down_proj": "FP8 by row", "re:.*gate_proj": "W8A8", "Linear": "unpacked W4AFP8"}
    source, twin = write_compressed(tmp_path, FAMILIES[family](tmp_path / "source"), targets, [r"re:.*layers\.0\."])
    expected = run_reference(twin, IDS).logits
    assert_close(cached_logits(load(source).model, IDS, prefilled=8), expected[:, 7:])
    assert_close(load(source, mesh="fsdp=2,tp=2").logits(IDS), expected)


@pytest.mark.exhaustive
def test_the_engine_decodes_as_the_reference_does(mixed):
    check_engine(mixed[0])


@pytest.mark.exhaustive
def test_verify_passes(run, mixed):
    code, output, _ = run("verify", mixed[0], "--mesh", "tp=2")
    assert not code, output


@pytest.mark.parametrize("scheme", ["FP8 by block", "NVFP4"])
@pytest.mark.parametrize("saving", ["untied", "differs", "tied"])
def test_a_quantized_head_and_embedding(tmp_path, saving, scheme):
    if saving == "differs":
        plain, *_ = checkpoints.write_tied(checkpoints.write_llama, tmp_path / "source", saving)
    else:
        plain = checkpoints.write_llama(tmp_path / "source", tie_word_embeddings=saving == "tied")
    source, twin = write_compressed(tmp_path, plain, {"Linear": "W4A16", "Embedding": scheme}, ())
    lm = load(source)
    assert isinstance(lm.model.embedding.get_value(), Quantized)
    assert_close(lm.logits(IDS), run_reference(twin, IDS).logits)
    assert stored_bits(jaxllm.export(jaxllm.convert(source, tmp_path / "orbax"), tmp_path / "out")) == stored_bits(
        source
    )


def test_a_quantized_vision_tower_is_read_and_travels_along(tmp_path):
    source, twin = write_compressed(tmp_path, checkpoints.write_seeing_gemma(tmp_path / "source"), "asymmetric W4A16")
    assert any("vision_tower" in name and name.endswith("_packed") for name in stored_bits(source))
    check_round_trips(tmp_path, source, twin, mesh="tp=1")


def test_scales_in_another_float_than_the_config_says_are_not_rounded(tmp_path, plamo):
    source, twin = write_compressed(tmp_path, plamo, "W4A16", scale_dtype=np.float16)
    lm = load(source, dtype="bfloat16")
    assert_same_values(lm.with_weights(lm.model).model, load(twin).model)
    assert stored_bits(jaxllm.export(lm, tmp_path / "exported")) == stored_bits(source)


@pytest.mark.parametrize(("scheme", "size"), [("FP8 by row", 32.31e9), ("W4A16", 17.19e9), ("NVFP4", 18.66e9)])
def test_plan_gives_the_published_sizes_of_the_31b(tmp_path, run, scheme, size):
    config = json.loads(config_path("plamo3-31b").read_text()) | {"quantization_config": at_full_size(scheme)}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = json.loads(run("plan", tmp_path / "config.json", "--hardware", "h100", "--json")[1])
    assert report["device_bytes"]["weights"] == pytest.approx(size, rel=0.05)


def test_adapters_train_on_the_codes_and_move_between_bases(tmp_path, mixed):
    source, twin = mixed
    state = write_lora_run(source, tmp_path / "run", rank=2)
    write_lora_run(twin, tmp_path / "of twin", rank=2)
    assert state.changed == ()
    expected = load(tmp_path / "of twin").model
    peft = jaxllm.export(tmp_path / "run", tmp_path / "peft", adapter=True)
    loaded = [load(tmp_path / "run"), load(tmp_path / "of twin", base=source), load(peft)]
    for lm in (*loaded, load(source, mesh="fsdp=4", unstacked=True).with_weights(state)):
        assert form_names(without_adapters(lm.model), "mlp.down") == form_names(load(source).model, "mlp.down")
        assert_same_values(lm.model, expected, 1e-6)
    merged = jaxllm.export(tmp_path / "run", tmp_path / "merged")
    assert stated_quantization(merged) is None
    assert_same_values(load(merged).model, expected, 1e-6)


def test_an_adapter_of_an_ignored_matrix_is_merged_beside_the_codes(tmp_path, mixed):
    adapter = write_peft(tmp_path / "adapter", mixed[0], random_factors(FIRST_DOWN, 32, 48))
    merged = jaxllm.export(adapter, tmp_path / "merged")
    changed = {name for name, tensor in stored_bits(merged).items() if tensor != stored_bits(mixed[0])[name]}
    assert changed == {f"{FIRST_DOWN}.weight"}
    assert_same_values(load(merged).model, load(adapter, base=mixed[1]).model, 1e-6)


def test_a_run_that_adapts_only_ignored_matrices_exports_every_code(tmp_path):
    plain = checkpoints.write_seeing_gemma(tmp_path / "source")
    source, _ = write_compressed(tmp_path, plain, "W4A16", ["re:.*language_model.*self_attn"])
    write_lora_run(source, tmp_path / "run", rank=2, targets=("attention.*",))
    published = stored_bits(source)
    for name, origin in (("of run", tmp_path / "run"), ("of model", load(tmp_path / "run", dtype="bfloat16"))):
        exported = stored_bits(jaxllm.export(origin, tmp_path / name))
        assert {key for key in published if published[key] != exported[key]} == {
            key for key in published if "language_model" in key and "self_attn" in key and "_proj" in key
        }


def test_a_jobs_checksum_does_not_depend_on_how_a_mesh_cuts_the_blocks(pairs):
    models = (load(pairs["FP8 by block"][0], mesh=mesh).model for mesh in ("tp=1", "fsdp=4,tp=2"))
    assert len(set(map(checksum_of_weights, models))) == 1


def test_training_every_weight_starts_from_the_exact_ones(tmp_path, mixed):
    lm = load(mixed[0])
    state = training.init_state(lm, optax.sgd(0.3))
    training.save(state, tmp_path / "run")
    for model in (load(tmp_path / "run").model, lm.with_weights(state).model):
        assert not any(form_names(model, "mlp.up"))
        assert_same_values(model, load(mixed[1]).model)


@pytest.mark.exhaustive
def test_a_lora_step_on_the_codes_is_that_on_the_twin(mixed):
    optimizer, states = optax.sgd(0.3), []
    for folder in mixed:
        state = training.init_state(load(folder, mesh="fsdp=2,tp=2"), optimizer, lora=training.Lora(2))
        states.append(training.make_step(optimizer)(state, IDS)[0])
    assert all(np.any(value) for value in states[0].params.values())
    jax.tree.map(lambda own, plain: assert_close(own, plain, 1e-5), *(state.params for state in states))


def test_only_the_matrix_that_was_edited_loses_its_form(pairs):
    lm = load(pairs["NVFP4"][0])
    edited = lm.model.with_values({"blocks.0.mlp.up": as_array(lm.model.values()["blocks.0.mlp.up"]) * 2})
    model = lm.with_weights(edited).model
    assert (form_names(model, "mlp.up"), form_names(model, "mlp.gate")) == ([None, "NVFP4"] * 2, ["NVFP4"] * 4)
    assert_same_values(model, edited)


def test_a_scale_that_no_longer_suits_all_of_a_fused_matrix_is_not_exported(tmp_path, pairs):
    lm = load(pairs["FP8 by tensor"][0])
    key = lm.model.blocks[0].attention.key
    key.set_value(replace(key.get_value(), scales=2 * key.get_value().scales))
    with refused("scales of .*qkv_proj.weight have changed"):
        jaxllm.export(lm, tmp_path / "exported")


@pytest.mark.parametrize("scheme", ["static W8A8", "asymmetric W4A16", "NVFP4"])
def test_a_random_model_has_the_forms_of_its_config(tmp_path, scheme):
    config = checkpoints.PLAMO | {"num_hidden_layers": 2, "quantization_config": config_of(scheme)}
    lm = jaxllm.random_model(config, mesh="fsdp=4,tp=2", dtype="float32")
    assert np.std(lm.model.layer(1).mlp.down) * 48**0.5 == pytest.approx(1, abs=0.2)
    assert_same_values(load(jaxllm.export(lm, tmp_path / "exported")).model, lm.model)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_random_model_compiles_nothing_for_shapes_that_it_has_drawn(quantize):
    config = checkpoints.PLAMO | TINY | ({} if quantize else {"quantization_config": config_of("W4A16")})
    model = jaxllm.random_model(config, quantize=quantize, mesh="tp=1").model
    empty = Decoder(model.spec, model.backend, model.dtype, model.storage)
    with on_mesh(model.backend.mesh), compilations() as events:
        fill_randomly(empty, seed=1)
    assert events == []


def with_weights(scheme, **changes):
    config = json.loads(json.dumps(config_of(scheme)))
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


def with_group(scheme, **changes):
    config = config_of(scheme)
    return config | {"config_groups": {"group_0": config["config_groups"]["group_0"] | changes}}


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (with_weights("W4A16", num_bits=3), r"int3 weights \(W3A16\)"),
        (with_weights("W4A16", num_bits=8), "int8 weights with scales by group"),
        (with_weights("W4A16", actorder="group"), "actorder group"),
        (with_weights("W4A16", group_size=None), "group_size None"),
        (with_weights("NVFP4", group_size=32), "group_size 32"),
        (with_weights("W8A8", symmetric=False), "asymmetric int8"),
        (with_weights("FP8 by row", strategy="group", group_size=32), "scales by group"),
        (with_group("NVFP4", format="mxfp4-pack-quantized"), "mxfp4-pack-quantized"),
        (with_group("FP8 by row", format=None), "the format dense"),
        (with_group("W4A16", input_activations={"type": "int", "dynamic": True}), r"\(W4A8\)"),
        (with_group("W4A16", output_activations={}), "output_activations"),
        (with_group("W4A16", weights=None), "weights is None"),
        (with_group("W4A16", targets=["re:("]), "no regular expression"),
        (config_of("W4A16", ["re:a{99999999999999999999}"]), "no regular expression"),
        (config_of("W4A16") | {"config_groups": {}}, "config_groups"),
        (config_of("W4A16") | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparsity_config"),
        (config_of("W4A16") | {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        (config_of("W4A16") | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        ({"group_size": 64, "bits": 4}, "MLX, 4 bits"),
    ],
)
def test_a_scheme_that_is_not_read_is_named(config, message):
    with refused(f"config.json: quantization_config.*{message}"):
        describe(LLAMA | {"quantization_config": config}, "config.json")


def test_gguf_is_named(tmp_path, run):
    (file := tmp_path / "model-Q4_0.gguf").write_bytes(b"GGUF")
    for source in (tmp_path, file):
        with refused("GGUF is not read"):
            load(source)
        assert "GGUF is not read" in run("plan", source)[0]


@pytest.mark.parametrize(
    ("scheme", "changes", "message"),
    [
        ("W4A16", {"weight_scale": None}, "unexpected tensors: .*weight_packed"),
        ("W4A16", {"weight_shape": None}, "missing tensors: .*weight_shape"),
        ("W4A16", {"weight_scale": np.ones((32, 3), "f")}, r"is \[32, 3\], not \[32, 6\]"),
        ("W4A16", {"weight_g_idx": np.arange(48, dtype=np.int32)}, "unexpected tensors: .*weight_g_idx"),
        ("FP8 by row", {"weight": np.ones((32, 48), np.int8)}, "is I8, and .* makes it F8_E4M3"),
        ("unpacked W4AFP8", {"weight": np.full((32, 48), 8, np.int8)}, "outside -8 to 7"),
    ],
)
def test_tensors_that_contradict_the_config_are_named(tmp_path, run, pairs, scheme, changes, message):
    source, _ = pairs[scheme]
    tensors = checkpoints.changed(stored_tensors(source), {f"{FIRST_DOWN}.{key}": x for key, x in changes.items()})
    damaged = write_checkpoint(tmp_path, json.loads((source / "config.json").read_text()), tensors)
    with refused(message):
        load(damaged)
    assert json.loads(run("inspect", damaged, "--json")[1])["tensors"]


@pytest.mark.parametrize(
    ("targets", "ignore"), [("FP8 by row", [ONE_EXPERT]), ({ONE_EXPERT: "W8A8", "Linear": "FP8 by row"}, [])]
)
def test_a_layer_whose_experts_differ_is_named(tmp_path, targets, ignore):
    source, _ = write_compressed(tmp_path, routed.write_routed(tmp_path / "source", routed.MIXTRAL), targets, ignore)
    with refused(r"experts.0.w\d.weight and .*experts.1.w\d.weight are not quantized alike"):
        load(source)
