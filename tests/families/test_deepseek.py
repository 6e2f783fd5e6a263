"""What is particular to DeepSeek-V3. tests/parity compares its logits with transformers'."""

import json

import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices import costs
from jaxllm.devices.hardware import Hardware
from jaxllm.families import describe
from tests.support.adapters import write_lora_run
from tests.support.checkpoints import bits, random_ids, read_tensors, write_checkpoint
from tests.support.engine import check_engine
from tests.support.models import assert_close, cached_logits, load, refused
from tests.support.routed import CHOICE_BIAS, DEEPSEEK, write_routed

IDS = random_ids(2, 12)
SMALL = DEEPSEEK | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
BIAS = f"model.layers.0.{CHOICE_BIAS}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"scoring_func": "softmax"}, "scoring_func is 'softmax'"),
        ({"topk_method": "greedy"}, "topk_method is 'greedy'"),
        ({"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ({"attention_bias": True}, "attention_bias is True"),
        ({"n_shared_experts": 0}, "n_shared_experts is 0"),
        ({"qk_rope_head_dim": 7}, "qk_rope_head_dim is 7"),
        ({"head_dim": 18}, "head_dim must equal qk_rope_head_dim"),
        ({"num_key_value_heads": 2}, "num_key_value_heads must equal"),
        ({"num_local_experts": 16}, "num_local_experts is 16, but n_routed_experts is 32"),
        ({"n_group": 5}, "n_group is 5"),
        ({"n_group": 32}, "groups of 2 or more"),
        ({"topk_group": 9}, "topk_group is 9"),
        ({"topk_group": 1}, "num_experts_per_tok is 8"),
        ({"model_type": "deepseek_v32"}, "model_type is 'deepseek_v32'"),
    ],
)
def test_what_is_not_built_is_named(changes, message):
    with refused(f"config.json.*{message}"):
        describe(DEEPSEEK | changes, "config.json")


@pytest.mark.parametrize("switch", ["qk_norm", "value_norm"])
def test_a_switch_for_heads_is_refused(switch):
    with refused(f"{switch} does not apply to latent attention"):
        jaxllm.random_model(SMALL, overrides={switch: True})


def test_the_published_model_scans_its_expert_layers_and_caches_only_the_latent():
    spec = open_config("deepseek-v3").spec
    assert [(len(period), repeats) for period, repeats in spec.segments] == [(1, 3), (1, 58)]
    assert costs.cache_bytes_read(spec, costs.Workload(1, 1)) == 70_272
    assert spec.layers[0].attention.scale == pytest.approx(0.13523, abs=1e-5)
    assert spec.layers[0].attention.rope.amplitude == 1


@pytest.mark.parametrize("mesh", ["tp=64", "fsdp=8,tp=8"])
def test_it_fits_a_pod(run, mesh):
    plan = json.loads(run("plan", "deepseek-v3", "--hardware", "v6e-64", "--mesh", mesh, "--json")[1])
    assert plan["fits"]
    # A weight is a byte. Each device of tp also holds all of the routers, and of the matrices that make the latents.
    whole = 58 * 256 * 7168 * 2 + 61 * (1536 + 576) * 7168
    assert plan["device_bytes"]["weights"] == pytest.approx(
        671e9 / 64 + whole / (1 if mesh == "tp=64" else 8), rel=0.01
    )


def test_the_plan_of_a_decode_step_does_not_gather_the_experts():
    spec, sizes, pod = open_config("deepseek-v3").spec, {"dp": 1, "fsdp": 8, "tp": 8}, Hardware.parse("v6e-64")
    gathering_all = pod.gather_seconds(2 * 671e9 / 8, 8, 64)
    assert costs.step_time(spec, sizes, costs.Workload(8, 1), pod).network < gathering_all / 10
    assert costs.step_time(spec, sizes, costs.Workload(8, 1, train=True), pod).network > gathering_all


@pytest.mark.exhaustive
def test_under_fsdp_a_prefill_that_gathers_the_experts_goes_on_as_a_decode_that_does_not(tmp_path):
    source, ids = write_routed(tmp_path, DEEPSEEK), random_ids(4, 20)
    actual = cached_logits(load(source, mesh="fsdp=4,tp=2").model, ids, prefilled=16, chunk_size=16)
    assert_close(actual, run_reference(source, ids).logits[:, 15:])


def test_the_layer_that_guesses_ahead_travels_along_and_no_other_does(tmp_path):
    tensors = read_tensors(write_routed(tmp_path / "two", SMALL | {"num_hidden_layers": 2}))
    tensors["model.layers.1.eh_proj.weight"] = tensors["lm_head.weight"]
    source = write_checkpoint(tmp_path / "source", SMALL, tensors)
    converted = jaxllm.convert(source, tmp_path / "orbax", dtype="bfloat16")
    assert bits(read_tensors(jaxllm.export(converted, tmp_path / "exported"))) == bits(tensors)
    with refused("unexpected tensors: model.layers.1"):
        load(write_checkpoint(tmp_path / "other", SMALL | {"num_nextn_predict_layers": 0}, tensors))


@pytest.mark.parametrize("options", [{}, {"quantize": "int8"}])
def test_the_bias_of_the_choice_is_never_rounded(tmp_path, options):
    source = write_routed(tmp_path / "source", SMALL)
    stored = read_tensors(source)[BIAS]
    narrow = load(source, dtype="bfloat16", **options)
    for lm in (narrow, narrow.with_weights(load(source).model)):
        assert np.array_equal(lm.model.blocks[0].experts.choice_bias[0], stored)
    exported = jaxllm.export(narrow, tmp_path / "exported", dtype="float16")
    assert np.array_equal(read_tensors(exported)[BIAS], stored)


def test_from_scratch_the_bias_favours_no_expert():
    """Training would never correct it."""
    bias = jaxllm.random_model(SMALL, dtype="bfloat16", mesh="tp=1").model.blocks[0].experts.choice_bias[...]
    assert (bias.dtype, bias.any()) == (np.float32, False)


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"kv_dtype": "int8"}, {"mesh": "tp=4"}], ids=str)
def test_bfloat16_through_the_cache(tmp_path, options):
    source = write_routed(tmp_path, DEEPSEEK | {"num_hidden_layers": 1})  # a dense layer, so that no choice can flip
    actual = cached_logits(load(source, dtype="bfloat16", **options).model, IDS[:1], prefilled=8)
    assert_close(actual, run_reference(source, IDS[:1]).logits[:, 7:], 0.08)


@pytest.mark.exhaustive
def test_the_engine_batches_reuses_and_speculates_as_the_reference_decodes(tmp_path):
    check_engine(write_routed(tmp_path, SMALL))


@pytest.mark.exhaustive
@pytest.mark.parametrize("mesh", ["tp=1", "fsdp=2,tp=2"])
def test_an_int8_model_computes_what_its_export_does(tmp_path, mesh):
    converted = jaxllm.convert(write_routed(tmp_path / "source", SMALL), tmp_path / "orbax", quantize="int8")
    expected = run_reference(jaxllm.export(converted, tmp_path / "exported", dtype="float32"), IDS).logits
    assert_close(cached_logits(load(converted, mesh=mesh).model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.exhaustive
def test_adapters_reach_the_absorbed_matrix(tmp_path):
    source = write_routed(tmp_path / "source", SMALL)
    state = write_lora_run(source, tmp_path / "run", rank=2, targets="attention.key_value")
    expected = run_reference(jaxllm.export(tmp_path / "run", tmp_path / "merged"), IDS).logits
    assert np.abs(expected - run_reference(source, IDS).logits).max() > 0.01
    assert_close(cached_logits(state.model, IDS, prefilled=8), expected[:, 7:])


@pytest.mark.exhaustive
def test_a_step_trains_all_but_the_bias_of_the_choice(tmp_path):
    source, optimizer = write_routed(tmp_path / "source", SMALL), optax.adamw(0.01)
    lm = load(source, mesh="fsdp=2,tp=2", dtype="bfloat16")
    state, _ = training.make_step(optimizer)(training.init_state(lm, optimizer), IDS)
    training.save(state, tmp_path / "run")
    exported = jaxllm.export(tmp_path / "run", tmp_path / "exported")
    assert_close(state.model(IDS), run_reference(exported, IDS).logits)
    before, after = read_tensors(source), read_tensors(exported)
    assert [name for name in before if (before[name] == after[name]).all()] == [BIAS]
