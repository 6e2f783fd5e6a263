"""Tiny random checkpoints in MXFP4 and block FP8, each with a float32 twin that is widened without the package."""

import json
import math
import re
from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import safetensors

from jaxllm.kernels.matmul import as_array, linear
from jaxllm.kernels.quantized import Quantized
from jaxllm.spec.forms import Fp8Form, Int4Form, Int8Form, Mxfp4Form, Nvfp4Form
from jaxllm.spec.storage import places_in
from tests.support.checkpoints import read_tensors, write_checkpoint
from tests.support.models import assert_close
from tests.support.routed import DEEPSEEK, GPT_OSS, QWEN3, write_routed

MXFP4 = {"quantization_config": {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}}
# Most of the tiny matrices end in a short block, and most shards cut through one.
FP8 = {"quantization_config": {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [12, 16]}}
ENCODED = {
    "gpt_oss": GPT_OSS | MXFP4 | {"hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2},
    "deepseek_v3": DEEPSEEK | FP8 | {"n_routed_experts": 16, "num_experts_per_tok": 3},
    "qwen3_moe": QWEN3 | FP8 | {"num_experts": 8, "num_experts_per_tok": 2},
}
FP4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6], np.float32)
DTYPES = {"F32": np.float32, "BF16": ml_dtypes.bfloat16, "U8": np.uint8, "F8_E4M3": ml_dtypes.float8_e4m3fn}
DTYPES |= {"I8": np.int8, "I32": np.int32, "I64": np.int64}
NEXT_TOKEN_LAYER = "model.layers.3.self_attn.o_proj.weight"  # of DeepSeek-V3, which only travels along


def write_encoded(folder, config, *, write=write_routed, shards=1, scale_dtype=np.float32):
    """Gives the encoded folder and its twin."""
    plain = {key: value for key, value in config.items() if key != "quantization_config"}
    tensors = read_tensors(write(folder / "wide", plain))
    if config["model_type"] == "deepseek_v3":
        tensors[NEXT_TOKEN_LAYER] = np.zeros((20, 40), np.float32)
    stored, rng, settings = dict(tensors), np.random.default_rng(0), config["quantization_config"]
    for name in sorted(tensors):
        shape = tensors[name].shape
        if settings["quant_method"] == "mxfp4" and name.endswith("_proj"):
            del stored[name]
            stored[f"{name}_blocks"], stored[f"{name}_scales"], tensors[name] = random_mxfp4(rng, shape)
        elif settings["quant_method"] == "fp8" and re.search(r"(_proj|_mqa|\.w\d)\.weight$", name):
            made = random_fp8(rng, shape, settings["weight_block_size"], scale_dtype)
            stored[name], stored[f"{name}_scale_inv"], tensors[name] = made
    wide = {name: np.ascontiguousarray(tensor, np.float32) for name, tensor in tensors.items()}
    return write_checkpoint(folder / "encoded", config, stored, shards), write_checkpoint(folder / "wide", plain, wide)


def random_mxfp4(rng, shape):
    experts, inputs, outputs = shape
    codes = rng.integers(16, size=(experts, outputs, inputs // 32, 32), dtype=np.uint8)
    exponents = rng.integers(120, 124, size=codes.shape[:-1], dtype=np.uint8)
    values = np.ldexp(FP4[codes], exponents[..., None].astype(int) - 127)
    return codes[..., ::2] + 16 * codes[..., 1::2], exponents, values.reshape(experts, outputs, inputs).swapaxes(1, 2)


def random_fp8(rng, shape, block, scale_dtype=np.float32):
    codes = rng.normal(0, 80, shape).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]
    scales = (rng.uniform(0.5, 1.5, grid) * shape[1] ** -0.5 / 80).astype(scale_dtype)
    factors = np.kron(scales.astype(np.float32), np.ones(block, np.float32))[: shape[0], : shape[1]]
    return codes, scales, codes.astype(np.float32) * factors


def random_stack(name, shape, seed=0, block=None):
    """Matrices as devices hold them, and their values. `block` must divide them."""
    rng, (*stack, outputs, inputs) = np.random.default_rng(seed), shape
    flat, others = (math.prod(stack) * outputs, inputs), {}
    if name == "FP8":
        form = Fp8Form(block or (8, 16))
        codes, scales, values = random_fp8(rng, flat, form.block)
    elif name in ("INT8", "FP8 by row"):
        matrices = np.float32(rng.normal(0, inputs**-0.5, shape))
        form = Int8Form() if name == "INT8" else Fp8Form()
        scales = form.scales_for(matrices)
        codes = form.codes(matrices, scales)
        return Quantized(form, codes, scales), np.float32(codes.view(form.number_dtype)) * scales
    elif name == "MXFP4":
        form, (codes, scales, values) = Mxfp4Form(), random_mxfp4(rng, (1, *flat[::-1]))
        codes, values = codes.reshape(-1, inputs // 2), values[0].T
    else:
        width = block[1] if block else 16
        nibbles, grid = rng.integers(16, size=flat, dtype=np.uint8), (flat[0], inputs // width)
        codes, factors = nibbles[:, ::2] + 16 * nibbles[:, 1::2], rng.uniform(0.5, 1.5, grid) * inputs**-0.5 / 4
        if name == "NVFP4":
            form, divisors = Nvfp4Form(), np.float32(rng.uniform(500, 900, (*stack, 1, 1)))
            by_row = divisors.repeat(outputs, axis=-2).reshape(-1, 1)
            scales, others = (factors * by_row).astype(ml_dtypes.float8_e4m3fn), {"global_scale": divisors}
            values = FP4[nibbles] * (scales.astype(np.float32) / by_row).repeat(width, axis=1)
            scales = scales.view(np.uint8)
        else:
            form = Int4Form((1, width), "float32" if "asymmetric" in name else "bfloat16", "asymmetric" in name)
            zero_points = rng.integers(-3, 3, grid, np.int8) * form.has_zero_points
            others = {"zero_points": zero_points.reshape(*stack, outputs, -1)} if form.has_zero_points else {}
            scales = factors.astype(form.scale_dtype)
            values = (np.float32(nibbles) - 8 - zero_points.repeat(width, 1)) * np.float32(scales).repeat(width, 1)
    codes, scales, values = (part.reshape(*stack, -1, part.shape[-1]) for part in (codes, scales, values))
    return Quantized(form, codes.view(np.uint8), scales, **others), values


def check_matmul(backend, form, block, tokens, axes=()):
    """In BF16, with the gradient of the tokens."""
    matrix, values = random_stack(form, (256, 512), block=block)
    x = np.random.default_rng(1).normal(size=(1, tokens, 512)).astype(ml_dtypes.bfloat16)

    @jax.jit
    def with_gradient(x, matrix):
        result, pull_back = jax.vjp(lambda x: linear(x, matrix, backend), x)
        return result, *pull_back(result)

    expected = np.float32(x) @ values.T
    for actual, wanted in zip(with_gradient(x, replace(matrix, axes=axes)), (expected, expected @ values), strict=True):
        assert_close(actual, wanted, 1e-2 * np.abs(wanted).max())


def assert_same_values(model, twin, tolerance=0):
    """Their layers may be stacked in different ways."""

    def by_layer(own):
        arrays, result = jax.tree.map(np.asarray, _as_arrays(own.values())), {}
        for path, array in arrays.items():
            places = places_in(own.spec, path)
            result |= dict(zip(places, array if path.startswith("blocks.") else [array], strict=True))
        return result

    actual, expected = by_layer(model), by_layer(twin)
    assert actual.keys() == expected.keys()
    for place, array in expected.items():
        assert_close(actual[place], array, tolerance)


@jax.jit
def _as_arrays(values):
    return {path: as_array(value) for path, value in values.items()}


def stored_bits(folder):
    """The safetensors library reads FP8 only as bytes."""
    files = (safetensors.deserialize(path.read_bytes()) for path in folder.glob("*.safetensors"))
    return {name: (x["dtype"], x["shape"], bytes(x["data"])) for file in files for name, x in file}


def stated_quantization(folder):
    return json.loads((folder / "config.json").read_text()).get("quantization_config")


def stored_tensors(folder):
    return {
        name: np.frombuffer(data, DTYPES[dtype]).reshape(shape)
        for name, (dtype, shape, data) in stored_bits(folder).items()
    }
