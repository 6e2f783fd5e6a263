import json
import math

import jax
import numpy as np
import pytest

from jaxllm.checkpoints.layout import stored_leaves
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.families.presets import config_path, preset_names
from jaxllm.kernels.choose import preferred_backend
from jaxllm.model.cache import cache_shapes
from jaxllm.model.decoder import Decoder
from tests.support.checkpoints import EXPERTS, GEMMA, LLAMA, LLAMA3_ROPE, PLAMO, changed
from tests.support.models import refused, shard_bytes

PARAMETERS = {
    "plamo3-610m": 8.90e8,
    "plamo3-2b": 2.60e9,
    "plamo3-8b": 8.09e9,
    "plamo3-31b": 31.76e9,
    "plamo3-31b-4k": 31.76e9,
    "plamo3-tiny": 7.58e5,
    "gemma4-31b": 30.70e9,
    "gemma4-26b-a4b": 25.2e9,
    "gemma4-e2b": 4.63e9,
    "gemma4-e4b": 7.46e9,
    "gemma3-1b": 1.0e9,
    "gemma3-27b": 27.01e9,
    "mistral-7b": 7.24e9,
    "mistral-nemo": 12.25e9,
    "mixtral-8x7b": 46.70e9,
    "qwen2.5-1.5b": 1.544e9,
    "qwen2.5-7b": 7.62e9,
    "qwen3-0.6b": 5.96e8,
    "qwen3-8b": 8.19e9,
    "qwen3-32b": 32.76e9,
    "qwen3-30b-a3b": 30.53e9,
    "qwen3-30b-a3b-fp8": 30.53e9,
    "qwen3-235b-a22b": 235.09e9,
    "gpt-oss-20b": 20.91e9,
    "gpt-oss-120b": 116.83e9,
    "deepseek-v3": 671.03e9,
    "llama2-7b": 6.74e9,
    "llama2-70b": 68.98e9,
    "llama3-8b": 8.03e9,
    "llama3.1-8b": 8.03e9,
    "llama3.1-70b": 70.55e9,
    "llama3.1-405b": 405.85e9,
    "llama3.2-1b": 1.236e9,
    "smollm2-135m": 1.345e8,
}
NESTED = {
    "full_attention": {"rope_type": "yarn", "rope_theta": 1e6, "factor": 256, "original_max_position_embeddings": 4096},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
NO_FLAT_ROPE = dict.fromkeys(("rope_theta", "rope_local_theta", "rope_scaling_factor", "initial_context_length"))


def preset(name):
    return describe(json.loads(config_path(name).read_text()), name)


def plamo_spec(folder=None, window=None, **changes):
    return describe(changed(PLAMO, changes), "config.json", folder, window).spec


def parameter_count(name):
    return sum(math.prod(leaf.shape) for leaf in tensor_mapping(preset(name)))


@pytest.mark.parametrize("name", preset_names())
def test_preset_parameter_counts(name):
    assert parameter_count(name) == pytest.approx(PARAMETERS[name], rel=2e-3)


@pytest.mark.parametrize(
    ("name", "parameters", "tensors"),
    [
        ("plamo3-31b", 31_757_456_384, 642),
        ("gemma4-31b", 30_697_345_340, 832),
        ("gemma4-e2b", 4_628_569_344 + 35, 540),  # the second term is the layers' scalars
        ("gemma4-e4b", 7_463_013_376 + 42, 665),
        ("gemma3-1b", 999_885_952, 340),
        ("gemma3-27b", 27_009_346_304, 808),
        ("mistral-7b", 7_241_732_096, 291),
        ("qwen2.5-7b", 7_615_616_512, 339),
        ("qwen3-8b", 8_190_735_360, 399),
        ("qwen3-32b", 32_762_123_264, 707),
        ("mixtral-8x7b", 46_702_792_704, 995),
        ("qwen3-30b-a3b", 30_532_122_624, 18_867),
        ("qwen3-235b-a22b", 235_093_634_560, 36_945),
        ("gpt-oss-20b", 20_914_757_184, 459),
        ("gpt-oss-120b", 116_829_156_672, 687),
        # The second term is the routers' biases. The release has 1,564 more tensors, in the layer that is carried.
        ("deepseek-v3", 671_026_404_352 + 14_848, 91_991 - 1_564),
    ],
)
def test_presets_have_the_published_tensors(name, parameters, tensors):
    assert parameter_count(name) == parameters
    assert len({name for leaf in stored_leaves(preset(name)) for name in leaf.tensors}) == tensors


@pytest.mark.parametrize(
    ("name", "mebibytes"),
    [
        ("plamo3-31b", {4096: 576, 32768: 1472, 131072: 4544, 262144: 8640}),
        ("gemma4-31b", {4096: 1120, 32768: 3360, 131072: 11040, 262144: 21280}),
        ("gemma4-26b-a4b", {4096: 280, 32768: 840, 131072: 2760, 262144: 5320}),
        ("gemma4-e2b", {4096: 30, 131072: 774}),
        ("gemma4-e4b", {4096: 84, 131072: 2068}),
        ("llama3.1-405b", {4096: 2016}),
        ("deepseek-v3", {4096: 4096 * 70_272 / 2**20}),
    ],
)
def test_cache_sizes(name, mebibytes):
    model = Decoder(preset(name).spec, preferred_backend(build_mesh({}, jax.devices())), "bfloat16")
    assert {n: shard_bytes(cache_shapes(model, 1, n).rings) / 2**20 for n in mebibytes} == mebibytes


def test_the_31b_yarn_ramp_is_not_rounded():
    *local, full = (block.attention.rope for block in preset("plamo3-31b").spec.segments[0].period)
    lanes = np.arange(64)
    ramp = (1 - np.array(full.frequencies) / 1e6 ** (-lanes / 64)) / (1 - 1 / 256)
    np.testing.assert_allclose(ramp, np.clip((lanes - 13.96) / (30.02 - 13.96), 0, 1), atol=5e-4)
    assert full.amplitude == pytest.approx(1 + 0.1 * math.log(256))
    assert [rope.amplitude for rope in local] == [1] * 7


@pytest.mark.parametrize(
    ("changes", "code", "override", "keys"),
    [
        ({}, None, None, 4),
        ({"rope_scaling_factor": 1}, None, None, 4),
        ({"rope_scaling_factor": None}, None, None, 5),
        (NO_FLAT_ROPE | {"rope_parameters": NESTED}, None, None, 4),
        ({}, "class Plamo3Cache: ...", None, 5),
        ({"rope_scaling_factor": None}, "raise SystemExit", None, 4),
        ({}, "class Plamo3Cache: ...", 9, 9),
    ],
)
def test_window_convention(tmp_path, changes, code, override, keys):
    if code:
        (tmp_path / "modeling_plamo.py").write_text(code)
    assert plamo_spec(tmp_path, override, **changes).window == keys


@pytest.mark.parametrize(
    "changes",
    [
        {"rope_theta": None, "rope_global_theta": 1e6},
        {"window_size": None, "sliding_window": 4},
        {"window_size": None, "sliding_window": [4, None, 4, None]},
        NO_FLAT_ROPE | {"rope_parameters": NESTED},
        {"rope_parameters": {"full_attention": NESTED["full_attention"] | {"factor": 2, "rope_theta": 5}}},
        {"rope_local_theta": None, "linear_type": "fp8", "a_key_from_the_future": 1},
    ],
)
def test_other_spellings_give_the_same_model(changes):
    assert plamo_spec(**changes) == plamo_spec()


def test_both_of_gemmas_spellings_give_the_same_model():
    heads = {"head_dim": 16, "num_key_value_heads": 2}
    newer = {"global_head_dim": None, "num_global_key_value_heads": None, "per_layer_config": {"01": heads, "3": heads}}
    multimodal = {"model_type": "gemma4", "text_config": changed(GEMMA, newer)}
    assert describe(multimodal, "test").spec == describe(GEMMA, "test").spec


@pytest.mark.parametrize(
    ("config", "changes", "message"),
    [
        (PLAMO, {"window_size": None}, "window_size is missing"),
        (PLAMO, {"rope_theta": None}, "rope_theta is missing"),
        (PLAMO, {"initial_context_length": None}, "initial_context_length"),
        (PLAMO, {"sliding_window": [4, 4, 4, None]}, "contradicts"),
        (PLAMO, {"layer_types": ["full_attention"] * 4}, "contradicts"),
        (PLAMO, {"hidden_size": None}, "hidden_size is missing"),
        (PLAMO, {"hidden_size": "wide"}, "hidden_size is 'wide'"),
        (PLAMO, {"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        (PLAMO, {"num_key_value_heads": 3}, "must divide"),
        (PLAMO, {"model_type": "plamo2"}, "model_type is 'plamo2'"),
        (PLAMO, {"quantization_config": {"quant_method": "awq"}}, "quantized"),
        (
            GEMMA,
            {"hidden_size_per_layer_input": None},
            "vocab_size_per_layer_input is 262144.*hidden_size_per_layer_input of 0",
        ),
        (GEMMA, {"num_kv_shared_layers": 3}, "num_kv_shared_layers is 3, which leaves no global layer"),
        (GEMMA, {"num_kv_shared_layers": 4}, "num_kv_shared_layers is 4, so no layer makes keys"),
        (GEMMA, {"num_kv_shared_layers": 1, "per_layer_config": {"3": {"head_dim": 4}}}, "layer 1 other heads"),
        (GEMMA, {"model_type": "gemma4_unified"}, "Gemma 4 12B"),
        (GEMMA, {"model_type": "gemma4_assistant"}, "draft model"),
        (GEMMA, {"quantization_config": {"quant_algo": "NVFP4"}}, "NVFP4"),
        (GEMMA, {"use_bidirectional_attention": "all"}, "use_bidirectional_attention is 'all'"),
        (GEMMA, {"model_type": "gemma4"}, "text_config is missing"),
        (GEMMA, {"num_hidden_layers": 5}, "layer_types has 4 entries"),
        (GEMMA, {"per_layer_config": {"1": {"sliding_window": 2}}}, "sliding_window is not known"),
        (GEMMA, {"per_layer_config": {"04": {"head_dim": 2}}}, "names layer 4"),
        (GEMMA, {"enable_moe_block": True}, "needs num_experts"),
        (GEMMA, EXPERTS | {"top_k_experts": 9}, "more than num_experts"),
        (LLAMA, {"attention_bias": True}, "attention_bias is True"),
        (LLAMA, {"mlp_bias": True}, "mlp_bias is True"),
        (LLAMA, {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        (LLAMA, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (LLAMA, {"rope_scaling": {"type": "dynamic", "factor": 2}}, "'dynamic'"),
        (LLAMA, {"rope_scaling": {"rope_type": "llama3", "factor": 2}}, "low_freq_factor is missing"),
    ],
)
def test_bad_configs_are_named(config, changes, message):
    with refused(f"config.json.*{message}"):
        describe(changed(config, changes), "config.json")


def test_a_window_for_a_model_without_local_layers_is_refused():
    with refused("no local layers"):
        describe(LLAMA, "config.json", window=8)


def test_the_exported_config_also_spells_rope_for_transformers_4():
    config = LLAMA | {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 5e5}}
    description = describe(config, "test")
    assert description.portable_config == config | {"rope_theta": 5e5, "rope_scaling": LLAMA3_ROPE}
    assert describe(changed(description.portable_config, {"rope_parameters": None}), "test").spec == description.spec
