"""`quantize="fp8"`, `"w8a8"` and `"int4"`: each gives the model of a checkpoint in compressed-tensors."""

import json
from dataclasses import replace
from itertools import product

import jax
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis import verify
from jaxllm.analysis.reference import run_reference
from jaxllm.batch.checksums import checksum_of_weights
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.costs import Workload, held_bytes
from jaxllm.engine import placement
from jaxllm.kernels import choose
from jaxllm.kernels.quantized import Quantized
from jaxllm.spec.storage import RECIPES
from tests.support import checkpoints
from tests.support.adapters import write_lora_run
from tests.support.checkpoints import random_ids, read_tensors
from tests.support.compressed_tensors import FAMILIES, write_compressed
from tests.support.models import assert_close, cached_logits, load, refused, shard_bytes
from tests.support.quantized import assert_same_values, stated_quantization, stored_bits

IDS = random_ids(2, 12)
# These tiny models magnify any rounding: BF16 alone moves their logits by 1 to 2%. The kernels' tests are exact.
MOST = {"fp8": 0.25, "w8a8": 0.1}
FORM_NAMES = {"fp8": "FP8", "w8a8": "INT8", "int4": "INT4"}
recipes = pytest.mark.parametrize("quantize", FORM_NAMES)
eight_bit_recipes = pytest.mark.parametrize("quantize", MOST)


@pytest.fixture(scope="module")
def stored(plamo, tmp_path_factory):
    return {x: jaxllm.convert(plamo, tmp_path_factory.mktemp(x) / "model", quantize=x) for x in FORM_NAMES}


@pytest.fixture
def multiplying(monkeypatch):
    """As a chip with both kinds of matmul does, in XLA. One device of a CPU with VNNI has its own kernel for int8."""

    def preferred(mesh):
        own = choose.preferred_backend(mesh)
        return own if mesh.size == 1 else replace(own, matmuls=("fp8", "int8"))

    for module in (placement, verify):
        monkeypatch.setattr(module, "preferred_backend", preferred)


def typical_error(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    return np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


def assert_same_arrays(model, other):
    assert all(map(np.array_equal, jax.tree.leaves(model.values()), jax.tree.leaves(other.values())))


@eight_bit_recipes
def test_the_layers_matrices_are_rounded_to_the_nearest_and_the_rest_is_kept(plamo, stored, tmp_path, quantize):
    original, plain = (
        read_tensors(plamo),
        read_tensors(jaxllm.export(stored[quantize], tmp_path / "a", dtype="float32")),
    )
    assert original.keys() == plain.keys()
    for name, value in ((name, np.float32(value)) for name, value in original.items()):
        peaks = np.abs(value).max(axis=-1, keepdims=True) if value.ndim else 0
        half_a_step = peaks / 254 if quantize == "w8a8" else np.maximum(np.abs(value) / 16, peaks / 448 / 2**10)
        assert (np.abs(plain[name] - value) <= 1.001 * half_a_step * ("_proj" in name)).all()
        assert np.array_equal(plain[name], value) != ("_proj" in name)


def test_int4_is_nearer_than_the_plain_choice_of_scales():
    groups = np.float32(np.random.default_rng(0).standard_t(5, (4096, 32)))
    groups[0], groups[1], groups[2, 1:] = 0, 1e-42, 0
    form = RECIPES["int4"].form
    peaks = np.take_along_axis(groups, abs(groups).argmax(axis=1, keepdims=True), axis=1)

    def errors(scales):
        return (form.values(form.codes(groups, scales), np.float32) * np.float32(scales) - groups) ** 2

    chosen, plain = errors(form.scales_for(groups)), errors((peaks / -8).astype(form.scale_dtype))
    assert not chosen[:2].any()
    assert ((chosen * abs(groups)).sum(axis=1) <= 1.0001 * (plain * abs(groups)).sum(axis=1)).all()
    assert chosen.sum() < plain.sum()


def test_int4_rounds_the_layers_matrices_alone(plamo, stored, tmp_path):
    plain = read_tensors(jaxllm.export(stored["int4"], tmp_path / "plain", dtype="float32"))
    for name, value in read_tensors(plamo).items():
        error = np.linalg.norm(plain[name] - np.float32(value)) / np.linalg.norm(np.float32(value))
        assert 0.05 < error < 0.09 if "_proj" in name else error == 0


@pytest.mark.parametrize(
    ("preset", "group"), [("plamo3-31b", 64), ("plamo3-2b", 32), ("gpt-oss-20b", 32), (checkpoints.PLAMO, 16)]
)
def test_the_size_of_int4s_groups(preset, group):
    assert RECIPES["int4"].form_for(open_config(preset).spec).block == (1, group)


def test_int4_refuses_inputs_that_fill_no_word():
    with refused("INT4 needs matrices whose inputs are a multiple of 8"):
        jaxllm.random_model(checkpoints.PLAMO | {"intermediate_size": 44}, quantize="int4")


@recipes
def test_loading_converting_and_exporting_give_the_same_codes(plamo, stored, tmp_path, quantize):
    options = {"dtype": "bfloat16", "mesh": "fsdp=2,tp=2"}
    fresh, exported = load(plamo, quantize=quantize, **options), jaxllm.export(stored[quantize], tmp_path / "exported")
    assert json.loads((stored[quantize] / "jaxllm.json").read_text())["format_version"] == 5
    for source in (stored[quantize], exported, jaxllm.convert(fresh, tmp_path / "converted", quantize=quantize)):
        assert_same_arrays(load(source, quantize=quantize, **options).model, fresh.model)
    assert stored_bits(jaxllm.export(fresh, tmp_path / "of model")) == stored_bits(exported)
    assert stated_quantization(tmp_path / "of model") == stated_quantization(exported)
    work = Workload(1, 1, storage=fresh.model.storage)
    assert shard_bytes(fresh.model) == held_bytes(fresh.model.spec, fresh.mesh.shape, work)
    assert checksum_of_weights(fresh.model) == checksum_of_weights(load(exported, dtype="bfloat16").model)


@pytest.mark.parametrize(
    ("family", "quantize"),
    [
        *product([*FAMILIES, "seeing gemma4"], ["fp8"]),
        *product(["gemma4 with experts", "mixtral", "gpt_oss"], ["int4"]),
    ],
)
def test_every_family_is_written_with_a_config_that_says_what_its_files_do(tmp_path, run, family, quantize):
    source = FAMILIES.get(family, checkpoints.write_seeing_gemma)(tmp_path / "source")
    lm = load(source, quantize=quantize)
    exported = jaxllm.export(jaxllm.convert(source, tmp_path / "orbax", quantize=quantize), tmp_path / "exported")
    assert_same_values(load(exported).model, lm.model)
    tensors, ignored = stored_bits(exported), stated_quantization(exported)["ignore"]
    assert stated_quantization(jaxllm.export(lm, tmp_path / "of model"))["ignore"] == ignored
    kept = [name for name, (dtype, shape, _) in tensors.items() if name.endswith(".weight") and len(shape) == 2]
    kept = [name for name in kept if tensors[name][0] != "F8_E4M3" and "embed_tokens" not in name]
    assert len({*kept} - {"lm_head.weight"}) <= len(ignored) <= len(kept) + 1
    planned = ([exported], [exported / "config.json"], [source, "--quantize", quantize])
    plans = (run("plan", *arguments, "--json")[1] for arguments in planned)
    assert len({json.loads(plan)["device_bytes"]["weights"] for plan in plans}) == 1


@recipes
@pytest.mark.parametrize("mesh", ["tp=1", "dp=2,tp=2"])
def test_float32_computes_from_the_exact_values(plamo, stored, tmp_path, multiplying, quantize, mesh):
    expected = run_reference(jaxllm.export(stored[quantize], tmp_path / "exported"), IDS).logits
    assert_close(cached_logits(load(plamo, quantize=quantize, mesh=mesh).model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.parametrize(("quantize", "mesh"), [("fp8", "dp=2,tp=2"), ("w8a8", "fsdp=2,tp=2"), ("w8a8", "tp=1")])
def test_the_engine_multiplies_in_8_bits(stored, multiplying, monkeypatch, quantize, mesh):
    lm = load(stored[quantize], dtype="bfloat16", mesh=mesh)
    if not lm.model.backend.matmuls:
        pytest.skip("This CPU has no VNNI.")
    monkeypatch.setenv("JAXLLM_SKIP_KERNELS", "fp8,int8")
    monkeypatch.setattr(placement, "preferred_backend", choose.preferred_backend)
    exact, plain = (load(stored[quantize], dtype=dtype).logits(IDS) for dtype in ("float32", "bfloat16"))
    assert typical_error(plain, exact) < typical_error(lm.logits(IDS), exact) < MOST[quantize]
    assert typical_error(cached_logits(lm.model, IDS, prefilled=8), exact[:, 7:]) < MOST[quantize]


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp=1", "tp=2", "fsdp=2,tp=2"])
@pytest.mark.parametrize("family", ["gemma4 with experts", "deepseek_v3"])
def test_experts_and_latent_attention(tmp_path, multiplying, family, mesh):
    source = FAMILIES[family](tmp_path / "source")
    exact = load(source, quantize="w8a8").logits(IDS)
    model = load(source, quantize="w8a8", dtype="bfloat16", mesh=mesh).model
    assert typical_error(cached_logits(model, IDS, prefilled=8), exact[:, 7:]) < MOST["w8a8"]
    assert typical_error(model(IDS), exact) < MOST["w8a8"]


@pytest.mark.parametrize(
    ("scheme", "kernels"),
    [("FP8 by row", ("fp8",)), ("FP8 by tensor", ("fp8",)), ("static W8A8", ("int8",)), ("FP8 by block", ())],
)
def test_a_published_checkpoint_multiplies_as_its_config_says(tmp_path, plamo, multiplying, scheme, kernels):
    source, twin = write_compressed(tmp_path, plamo, scheme)
    model = load(source, dtype="bfloat16", mesh="tp=2").model
    assert model.backend.matmuls == kernels
    assert typical_error(model(IDS), run_reference(twin, IDS).logits) < MOST["fp8"]


def test_fp8_weights_alone_leave_the_inputs_as_they_are(tmp_path, plamo, multiplying):
    source, _ = write_compressed(tmp_path, plamo, "FP8 by row")
    config = stated_quantization(source)
    config["config_groups"]["group_0"]["input_activations"] = None
    checkpoints.edit_json(source / "config.json", quantization_config=config)
    assert not load(source, dtype="bfloat16", mesh="tp=2").model.backend.matmuls


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_no_other_model_does(plamo, multiplying, quantize):
    assert not load(plamo, quantize=quantize, dtype="bfloat16", mesh="tp=2").model.backend.matmuls


@recipes
def test_weights_that_are_handed_over_are_quantized_for_the_models_mesh(plamo, stored, quantize):
    lm = load(plamo, quantize=quantize, mesh="tp=2")
    for options in ({"mesh": "tp=2"}, {"mesh": "tp=4", "unstacked": True}):
        assert_same_arrays(lm.with_weights(load(stored[quantize], **options).model).model, lm.model)
    model = lm.with_weights(load(plamo).model).model
    for ours, read in zip(*(jax.tree.leaves(x.values()) for x in (model, lm.model)), strict=True):
        # XLA rounds a scale's last bit otherwise than NumPy, and so breaks some ties the other way.
        assert ours.shape == read.shape
        assert ours.dtype == np.int32 or np.isclose(np.float32(ours), np.float32(read), rtol=1e-6).mean() > 0.99
    down = model.blocks[0].mlp.down.get_value()
    assert quantize != "w8a8" or np.array_equal(down.row_sums, np.reshape(down.codes, (2, 32, 2, 24)).sum(axis=-1))


@recipes
def test_a_random_model_has_the_codes_of_its_plain_twin(quantize):
    plain, lm = (jaxllm.random_model(checkpoints.PLAMO, mesh="tp=2", quantize=x) for x in (None, quantize))
    assert isinstance(lm.model.blocks[0].mlp.up.get_value(), Quantized)
    assert_same_values(lm.with_weights(plain.model).model, lm.model, 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("quantize", "mesh"), [("fp8", "fsdp=2,tp=2"), ("w8a8", "dp=2,tp=2"), ("w8a8", "tp=1"), ("int4", "tp=1")]
)
def test_adapters_train_and_run_beside_quantized_matmuls(plamo, stored, tmp_path, multiplying, quantize, mesh):
    optimizer, updates, most = optax.sgd(1.0), [], MOST.get(quantize, 0.04)
    for dtype in ("float32", "bfloat16"):
        state = training.init_state(load(stored[quantize], dtype=dtype, mesh=mesh), optimizer, lora=training.Lora(2))
        state, _ = training.make_step(optimizer, dtype=dtype)(state, random_ids(4, 12))
        updates.append(np.concatenate([np.ravel(x) for path, x in state.params.items() if path.endswith("b")]))
    assert np.corrcoef(*updates)[0, 1] > 1 - most
    write_lora_run(plamo, tmp_path / "run", rank=2)
    exact, lm = (load(tmp_path / "run", quantize=quantize, dtype=x, mesh=mesh) for x in ("float32", "bfloat16"))
    assert typical_error(lm.logits(IDS), exact.logits(IDS)) < most


@pytest.mark.exhaustive
@recipes
def test_verify_checks_the_quantized_matmuls(run, stored, multiplying, quantize):
    code, output, _ = run("verify", stored[quantize], "--mesh", "tp=2")
    assert not code, output


def test_plan_gives_int4_the_published_size(run):
    report = json.loads(run("plan", "plamo3-31b", "--hardware", "h100", "--json", "--quantize", "int4")[1])
    assert report["device_bytes"]["weights"] == pytest.approx(17.19e9, rel=0.05)
    assert (report["encoding"], report["matmuls"]) == ("INT4", [])


@eight_bit_recipes
def test_plan_gives_the_published_size_and_counts_the_chips_rate(run, quantize):
    def plan(hardware, *flags):
        return json.loads(run("plan", "plamo3-31b", "--hardware", hardware, "--json", *flags)[1])

    assert plan("h100", "--quantize", quantize)["device_bytes"]["weights"] == pytest.approx(32.31e9, rel=0.005)
    for hardware, speed_up in (("h100", 2), ("v6e-1", 2 if quantize == "w8a8" else 1)):
        times = [plan(hardware, *x)["step_seconds_lower_bound"]["compute"] for x in ([], ["--quantize", quantize])]
        assert times[0] / times[1] == pytest.approx(speed_up, rel=0.1)


def test_codes_are_quantized_again_only_when_a_dtype_is_given(plamo, stored, tmp_path):
    int8 = jaxllm.convert(plamo, tmp_path / "int8", quantize="int8")
    for source, quantize in ((int8, "fp8"), (stored["fp8"], "int4"), (stored["int4"], "w8a8")):
        with refused("already"):
            load(source, quantize=quantize)
        for given in (source, load(source)):
            with refused("already"):
                jaxllm.convert(given, tmp_path / quantize / "again", quantize=quantize)
        again = jaxllm.convert(source, tmp_path / f"as {quantize}", quantize=quantize, dtype="float32")
        assert load(again, quantize=quantize).model.storage.form_names == FORM_NAMES[quantize]
    assert load(plamo, quantize="fp8", draft=int8)._engine.placement.models[1].storage.quantize == "int8"
    assert load(stored["fp8"], quantize="fp8", draft=plamo)._engine.placement.models[1].storage.quantize == "fp8"


@pytest.mark.parametrize("mesh", ["tp=1", "tp=2"])
def test_codes_that_were_edited_do_not_meet_the_old_ones_row_sums(stored, multiplying, mesh):
    lm = load(stored["w8a8"], dtype="bfloat16", mesh=mesh, unstacked=True)
    edits = {path: lm.model.values()[path] for path in ("blocks.0.mlp.up", "blocks.1.attention.output")}
    edited = lm.model.with_values({path: replace(x, codes=x.codes * 0) for path, x in edits.items()})
    silenced = lm.model.with_values({path: x.with_row_sums() for path, x in edited.values().items() if path in edits})
    assert_close(edited(IDS), np.asarray(silenced(IDS)), 0)
    handed = load(stored["w8a8"], dtype="bfloat16", mesh=mesh).with_weights(edited).model
    assert not handed.blocks[0].mlp.up.get_value().row_sums[0].any()
