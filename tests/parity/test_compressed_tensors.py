"""Checkpoints that the compressed-tensors library wrote, against the weights that it makes of them."""

import json

import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints, routed
from tests.support.checkpoints import bits, random_ids, read_tensors
from tests.support.compressed_tensors import is_linear
from tests.support.models import assert_close, load
from tests.support.quantized import stored_bits

pytestmark = pytest.mark.peer
IDS = random_ids(2, 12)
PRESETS = ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W4A16", "W4A16_ASYM", "W4AFP8", "NVFP4", "NVFP4A16"]
SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2}
WRITERS = {
    "plamo3": lambda folder: checkpoints.write_plamo(folder, **SIZES),
    "llama": lambda folder: checkpoints.write_llama(folder, **SIZES),
    "experts": lambda folder: routed.write_routed(
        folder, routed.QWEN3 | SIZES | {"moe_intermediate_size": 128, "num_experts": 8, "num_experts_per_tok": 2}
    ),
}


def module_tree(tensors):
    """Modules with the checkpoint's names. transformers has no PLaMo 3, and fuses experts into what is no Linear."""
    import torch

    root = torch.nn.Module()
    for name, tensor in tensors.items():
        *path, own = name.split(".")
        parent = root
        for key in path:
            if not hasattr(parent, key):
                is_matrix = key == path[-1] and name.endswith(f"{key}.weight") and is_linear(name, tensor)
                parent.add_module(
                    key, torch.nn.Linear(*tensor.shape[::-1], bias=False) if is_matrix else torch.nn.Module()
                )
            parent = getattr(parent, key)
        setattr(parent, own, torch.nn.Parameter(torch.tensor(np.float32(tensor)).bfloat16(), requires_grad=False))
    return root


def calibrate(module):
    """By the least and the greatest weight of each block, as llm-compressor's plainest observer does."""
    import torch
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    arguments, weight, grid = module.quantization_scheme.weights, module.weight, module.weight_scale.shape
    block = arguments.block_structure or [size // count for size, count in zip(weight.shape, (*grid, 1), strict=False)]
    greatest, least = (x * torch.nn.functional.max_pool2d(x * weight[None], block, ceil_mode=True) for x in (1, -1))
    if hasattr(module, "weight_global_scale"):
        module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    global_scale = getattr(module, "weight_global_scale", None)
    scales, zero_points = calculate_qparams(least.reshape(grid), greatest.reshape(grid), arguments, global_scale)
    module.weight_scale.copy_(scales)
    module.weight_zero_point.copy_(zero_points)
    for name in ("input_scale", "input_global_scale"):
        getattr(module, name, torch.empty(1)).fill_(0.5)


def exact_weight(module):
    """As the library dequantizes a compressed module, but in float32."""
    import torch
    from compressed_tensors.compressors import decompress_module
    from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
    from compressed_tensors.quantization import dequantize

    module.weight_scale.data = module.weight_scale.float()
    if not hasattr(module, "weight_global_scale"):
        decompress_module(module)
        return module.weight.float()
    values = unpack_fp4_from_uint8(module.weight_packed, module.out_features, module.in_features, torch.float32)
    arguments = module.quantization_scheme.weights
    return dequantize(values, module.weight_scale, args=arguments, global_scale=module.weight_global_scale)


def write_with_the_library(folder, source, preset, ignore):
    """Gives the quantized folder, and a twin with its exact weights."""
    import safetensors.torch
    import torch
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    def write(name, tensors):
        (folder / name).mkdir()
        safetensors.torch.save_file(tensors, folder / name / "model.safetensors", {"format": "pt"})
        config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
        (folder / name / "config.json").write_text(json.dumps(config))
        return folder / name

    model = module_tree(read_tensors(source))
    plain = {name: tensor.float() for name, tensor in model.state_dict().items()}
    settings = QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=ignore)
    apply_quantization_config(model, settings, show_progress=False)
    modules = {name: module for name, module in model.named_modules() if hasattr(module, "quantization_scheme")}
    with torch.no_grad():
        for module in modules.values():
            calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        quantized = write("quantized", model.state_dict())
        compressor.update_config(str(quantized))
        return quantized, write("twin", plain | {f"{name}.weight": exact_weight(x) for name, x in modules.items()})


def written(folder, family, preset):
    return write_with_the_library(folder, WRITERS[family](folder / "source"), preset, ["lm_head", r"re:.*0.*o_proj"])


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize("family", WRITERS)
def test_the_weights_are_the_librarys_and_come_back_bit_for_bit(tmp_path, family, preset):
    source, twin = written(tmp_path, family, preset)
    converted = jaxllm.convert(source, tmp_path / "converted")
    assert stored_bits(jaxllm.export(converted, tmp_path / "exported")) == stored_bits(source)
    assert stored_bits(jaxllm.export(load(source, dtype="bfloat16"), tmp_path / "loaded")) == stored_bits(source)
    plain = read_tensors(jaxllm.export(converted, tmp_path / "plain", dtype="float32"))
    assert bits(plain) == bits(read_tensors(twin))
    assert_close(*(run_reference(folder, IDS).logits for folder in (source, twin)), 1e-12)


@pytest.mark.exhaustive
@pytest.mark.parametrize("preset", PRESETS[:-1])
@pytest.mark.parametrize("family", WRITERS)
def test_logits_on_one_device_and_on_eight(tmp_path, family, preset):
    source, twin = written(tmp_path, family, preset)
    for mesh in ("tp=1", "fsdp=4,tp=2"):
        assert_close(load(source, mesh=mesh).logits(IDS), run_reference(twin, IDS).logits)


@pytest.mark.parametrize("preset", ["FP8_DYNAMIC", "W4A16_ASYM", "NVFP4"])
def test_transformers_loads_an_export(tmp_path, preset):
    import torch
    import transformers

    source, _ = written(tmp_path, "llama", preset)
    exported = jaxllm.export(load(source, dtype="bfloat16", mesh="tp=2"), tmp_path / "exported")
    models = [transformers.AutoModelForCausalLM.from_pretrained(folder) for folder in (source, exported)]
    theirs, ours = (model(torch.tensor(IDS)).logits for model in models)
    assert torch.equal(ours, theirs)


@pytest.mark.parametrize(
    ("quantize", "least", "most"), [("fp8", 1e-4, 0.25), ("w8a8", 1e-4, 0.1), ("int8", 0, 1e-5), ("int4", 0, 1e-5)]
)
def test_transformers_loads_what_jaxllm_quantized(tmp_path, quantize, least, most):
    """Where it rounds the inputs too, the logits are only near. The weights must be the same."""
    import torch
    import transformers

    lm = load(WRITERS["llama"](tmp_path / "source"), quantize=quantize)
    exported = jaxllm.export(lm, tmp_path / "exported")
    model, report = transformers.AutoModelForCausalLM.from_pretrained(exported, output_loading_info=True)
    assert not any(report.values())
    theirs, ours = model(torch.tensor(IDS)).logits.detach().numpy(), np.asarray(lm.logits(IDS))
    assert least <= np.median(np.linalg.norm(theirs - ours, axis=-1) / np.linalg.norm(ours, axis=-1)) < most
    assert_close(model.model.layers[1].mlp.down_proj.weight.detach(), lm.model.layer(1).mlp.down, 1e-7)
