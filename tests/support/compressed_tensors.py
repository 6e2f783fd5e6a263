"""Tiny random checkpoints in compressed-tensors, each with a float32 twin that is dequantized without the package."""

import json
import re

import ml_dtypes
import numpy as np

from tests.support import checkpoints, dense, routed, small_gemma
from tests.support.checkpoints import read_tensors, write_checkpoint
from tests.support.quantized import FP4

FP8 = ml_dtypes.float8_e4m3fn
_BY_TOKEN = {"num_bits": 8, "type": "float", "strategy": "token", "dynamic": True}
_FP8 = {"num_bits": 8, "type": "float"}
_INT8 = {"num_bits": 8, "type": "int"}
_INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 8}
_FP4 = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
# A format, the weights and the activations. The blocks end short, and lie across the parts of PLaMo's fused matrices.
SCHEMES = {
    "FP8 by tensor": ("float-quantized", _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "FP8 by row": ("float-quantized", _FP8 | {"strategy": "channel"}, _BY_TOKEN),
    "FP8 by block": ("float-quantized", _FP8 | {"strategy": "block", "block_structure": [20, 16]}, None),
    "W8A8": ("int-quantized", _INT8 | {"strategy": "channel"}, _BY_TOKEN | _INT8),
    "static W8A8": ("int-quantized", _INT8, _INT8 | {"symmetric": False}),
    "W4A16": ("pack-quantized", _INT4, None),
    "W4A16 by row": ("pack-quantized", _INT4 | {"strategy": "channel", "group_size": -1}, None),
    "asymmetric W4A16": ("pack-quantized", _INT4 | {"symmetric": False}, None),
    "W4AFP8": ("pack-quantized", _INT4, _BY_TOKEN),
    "unpacked W4AFP8": ("naive-quantized", _INT4 | {"symmetric": False}, _BY_TOKEN),
    "NVFP4": ("nvfp4-pack-quantized", _FP4, _FP4 | {"dynamic": "local"}),
}
FAMILIES = {
    "gemma4 with experts": lambda folder: checkpoints.write_gemma(folder, **checkpoints.EXPERTS),
    "small gemma4": small_gemma.write_small_gemma,
    **{name: lambda folder, x=x: dense.write_dense(folder, x) for name, x in dense.FAMILIES.items()},
    **{name: lambda folder, x=x: routed.write_routed(folder, x) for name, x in routed.FAMILIES.items()},
}


def config_of(targets, ignore=("lm_head",)):
    """`targets` is a scheme's name, or has one for each target."""
    groups = {}
    for target, scheme in ({"Linear": targets} if isinstance(targets, str) else targets).items():
        keys = dict(zip(("format", "weights", "input_activations"), SCHEMES[scheme], strict=True))
        groups[f"group_{len(groups)}"] = {"targets": [target], **keys}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": list(ignore)}


def at_full_size(scheme):
    """With the groups that real checkpoints have."""
    return json.loads(json.dumps(config_of(scheme)).replace('"group_size": 8', '"group_size": 128'))


def is_linear(name, tensor):
    is_router = re.search(r"(router|router\.proj|\.gate)\.weight$", name)
    return tensor.ndim == 2 and name.endswith(".weight") and not is_router and "embed_tokens" not in name


def with_linear_experts(tensors):
    """As llm-compressor leaves the fused experts of Gemma 4 and gpt-oss."""
    result = {}
    for name, fused in tensors.items():
        if not (match := re.fullmatch(r"(.*experts)\.(gate_up|down)_proj(_bias)?", name)):
            result[name] = fused
            continue
        for expert, own in enumerate(fused):
            is_gpt_oss, parts = ".mlp." in name, match[2].split("_")
            shares = [own.T[at :: len(parts)] for at in range(len(parts))] if is_gpt_oss else np.split(own, len(parts))
            for part, share in zip(parts, shares, strict=True):
                result[f"{match[1]}.{expert}.{part}_proj.{'bias' if match[3] else 'weight'}"] = share
    return result


def write_compressed(folder, source, targets, ignore=("lm_head",), *, shards=1, scale_dtype=ml_dtypes.bfloat16):
    """Gives a quantized folder with the shapes of `source`, and its twin."""
    config = json.loads((source / "config.json").read_text()) | {"dtype": "bfloat16"}
    quantization, rng = config_of(targets, ignore), np.random.default_rng(0)
    plain = {name: np.array(x, np.float32) for name, x in sorted(read_tensors(source).items())}
    views, stored = with_linear_experts(plain), with_linear_experts(read_tensors(source))
    for name, view in views.items():
        module = name.removesuffix(".weight")
        kind = "Linear" if is_linear(name, view) else "Embedding" if module.endswith("embed_tokens") else None
        groups = [x for x in quantization["config_groups"].values() if kind and _matches(x["targets"], module, kind)]
        if groups and not _matches(ignore, module, kind):
            del stored[name]
            parts, view[...] = _random_matrix(rng, view.shape, groups[0], scale_dtype)
            stored |= {f"{module}.{key}": part for key, part in parts.items()}
    stored = {name: np.ascontiguousarray(x) for name, x in stored.items()}
    quantized = write_checkpoint(folder / "quantized", config | {"quantization_config": quantization}, stored, shards)
    return quantized, write_checkpoint(folder / "twin", config, plain)


def _matches(targets, module, kind):
    return any(re.match(x[3:], module) if x.startswith("re:") else x in (module, kind) for x in targets)


def _random_matrix(rng, shape, group, scale_dtype):
    weights, inputs, is_packed = group["weights"], group["input_activations"], group["format"] == "pack-quantized"
    strategy = weights.get("strategy", "tensor")
    blocks = {"tensor": shape, "channel": (1, shape[1]), "block": weights.get("block_structure")}
    block = blocks.get(strategy, (1, weights.get("group_size")))
    grid = [-(-size // side) for size, side in zip(shape, block, strict=True)]

    def for_each_weight(array):
        return np.kron(array.astype(np.float32), np.ones(block, np.float32))[: shape[0], : shape[1]]

    if weights["type"] == "int":
        values = rng.integers(-(2 ** (weights["num_bits"] - 1)), 2 ** (weights["num_bits"] - 1), shape, np.int8)
        parts = {"weight_packed": _words(values), "weight_shape": np.array(shape)} if is_packed else {"weight": values}
    elif weights["num_bits"] == 8:
        values = rng.normal(0, 80, shape).clip(-448, 448).astype(FP8)
        parts = {"weight": values}
    else:
        codes = rng.integers(16, size=shape, dtype=np.uint8)
        values, parts = FP4[codes], {"weight_packed": codes[:, ::2] + 16 * codes[:, 1::2]}
    values = values.astype(np.float32)
    factors = rng.uniform(0.5, 1.5, grid) * shape[1] ** -0.5 / values.std()
    if strategy == "tensor_group":
        parts["weight_global_scale"] = np.float32([rng.uniform(50, 150) / factors.mean()])
        parts["weight_scale"] = (factors * parts["weight_global_scale"]).astype(FP8)
        parts["input_global_scale"] = np.float32([rng.uniform(1, 9)])
        factors = parts["weight_scale"].astype(np.float32) / parts["weight_global_scale"]
    else:
        factors = factors.astype(scale_dtype)
        parts["weight_scale"] = factors[0] if strategy == "tensor" else factors
    if not weights.get("symmetric", True):
        zero_points = rng.integers(-3, 3, grid, np.int8)
        parts["weight_zero_point"] = _words(zero_points.T).T if is_packed else zero_points
        values -= for_each_weight(zero_points)
    if inputs and not inputs.get("dynamic"):
        parts["input_scale"] = rng.uniform(0.5, 1.5, 1).astype(scale_dtype)
        if not inputs.get("symmetric", True):
            parts["input_zero_point"] = rng.integers(-9, 9, 1, np.int8)
    return parts, values * for_each_weight(factors)


def _words(values):
    codes = np.pad(values.astype(np.int64) + 8, ((0, 0), (0, -values.shape[1] % 8))).reshape(len(values), -1, 8)
    return (codes @ 16 ** np.arange(8)).astype(np.uint32).view(np.int32)
