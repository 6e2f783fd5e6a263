"""Reading rows of a Hugging Face folder's tensors. Quantized ones come dequantized, by the formats' definitions."""

import itertools
import json
import math
from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

Read = Callable[[str, slice], np.ndarray]  # part of a tensor's first axis, cut short at its end
_DTYPES = {
    "F64": "<f8",
    "F32": "<f4",
    "F16": "<f2",
    "BF16": ml_dtypes.bfloat16,
    "U8": "u1",
    "I8": "i1",
    "I32": "<i4",
    "I64": "<i8",
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
}
_FP4_SIZES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_FP4 = np.concatenate([_FP4_SIZES, -_FP4_SIZES])


def tensor_reader(folder: Path) -> Read:
    index = folder / "model.safetensors.index.json"
    sharded = index.exists() and not (folder / "model.safetensors").exists()
    files = json.loads(index.read_bytes())["weight_map"] if sharded else {}
    quantization = json.loads((folder / "config.json").read_bytes()).get("quantization_config") or {}
    header = cache(_header)

    def is_stored(name: str) -> bool:
        return name in (files or header(folder / "model.safetensors")[0])

    def stored(name: str) -> np.ndarray:
        """The safetensors library cannot give NumPy an FP8 tensor, so the file is mapped here."""
        if not is_stored(name):
            raise KeyError(name)
        path = folder / files.get(name, "model.safetensors")
        entries, data_start = header(path)
        entry = entries[name]
        offset = data_start + entry["data_offsets"][0]
        return np.memmap(path, _DTYPES[entry["dtype"]], "r", offset, math.prod(entry["shape"])).reshape(entry["shape"])

    def is_there(name: str) -> bool:
        return is_stored(name) or is_stored(f"{name}_packed")

    def fused_experts(prefix: str, kind: str, experts: slice) -> np.ndarray:
        """From a Linear module for each matrix. gpt-oss has [inputs, outputs], with gate and up taking turns."""
        own = "bias" if kind.endswith("_bias") else "weight"
        count = next(n for n in itertools.count() if not is_there(f"{prefix}{n}.down_proj.weight"))
        names = ("down",) if kind.startswith("down") else ("gate", "up")
        parts = [[read(f"{prefix}{n}.{x}_proj.{own}", slice(None)) for x in names] for n in range(count)[experts]]
        if not prefix.endswith("mlp.experts."):
            return np.stack([np.concatenate(each) for each in parts])
        return np.stack([np.stack(each, axis=1).reshape(-1, *each[0].shape[1:]).T for each in parts])

    def read(name: str, rows: slice) -> np.ndarray:
        if name.endswith("embed_tokens.weight") and not is_there(name):  # a tied matrix may go by either name
            name = "language_model.lm_head.weight" if name.startswith("language_model.") else "lm_head.weight"
        if is_stored(f"{name}_blocks"):
            return _from_mxfp4(stored(f"{name}_blocks")[rows], stored(f"{name}_scales")[rows])
        if is_stored(f"{name}_scale_inv"):
            return _from_fp8(stored(name), stored(f"{name}_scale_inv"), rows, quantization["weight_block_size"])
        if name.endswith(".weight") and is_stored(f"{name}_scale"):
            endings = ("", "_packed", "_shape", "_scale", "_zero_point", "_global_scale")
            tensors = {ending: stored(name + ending) for ending in endings if is_stored(name + ending)}
            return _from_compressed_tensors(tensors, rows, quantization["config_groups"].values())
        prefix, experts, kind = name.rpartition("experts.")
        if not is_stored(name) and "." not in kind and is_there(f"{prefix}{experts}0.down_proj.weight"):
            return fused_experts(prefix + experts, kind, rows)
        return np.array(stored(name)[rows])

    return read


def _header(path: Path) -> tuple[dict[str, Any], int]:
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        return json.loads(file.read(length)), 8 + length


def _from_mxfp4(blocks: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """The blocks are [experts, outputs, inputs / 32, 16], and a wide checkpoint has [experts, inputs, outputs]."""
    experts, outputs, count, _ = blocks.shape
    values = np.empty((experts, outputs, count, 32), np.float32)
    values[..., 0::2] = _FP4[blocks % 16]
    values[..., 1::2] = _FP4[blocks // 16]
    values *= np.where(exponents == 255, np.nan, 2.0 ** (exponents - 127.0)).astype(np.float32)[..., None]
    return values.reshape(experts, outputs, count * 32).swapaxes(1, 2)


def _from_fp8(weight: np.ndarray, scales: np.ndarray, rows: slice, block: list[int]) -> np.ndarray:
    """In spite of their name, the scales multiply."""
    row_blocks = np.arange(weight.shape[0])[rows] // block[0]
    column_blocks = np.arange(weight.shape[1]) // block[1]
    return weight[rows].astype(np.float32) * scales.astype(np.float32)[row_blocks][:, column_blocks]


def _from_compressed_tensors(tensors: dict[str, np.ndarray], rows: slice, groups: Iterable[Any]) -> np.ndarray:
    """`tensors` go by what follows "weight" in their names."""
    codes = tensors[""] if "" in tensors else tensors["_packed"]
    if "" in tensors:
        values = codes[rows].astype(np.float32)
    elif codes.dtype == np.uint8:
        values = np.stack([_FP4[codes[rows] % 16], _FP4[codes[rows] // 16]], axis=-1).reshape(-1, 2 * codes.shape[1])
    else:
        values = _from_words(codes[rows], bits=32 * codes.shape[1] // int(tensors["_shape"][1]))
    scales = np.atleast_2d(tensors["_scale"])
    shape = (len(codes), values.shape[1])
    # Of the blocks that the config names, the matrix has the one that gives as many scales as it has.
    blocks = [shape, (1, shape[1])]
    for weights in (group["weights"] for group in groups):
        blocks.append(weights.get("block_structure") or (1, weights.get("group_size") or shape[1]))
    height, width = next(x for x in blocks if scales.shape == (math.ceil(shape[0] / x[0]), math.ceil(shape[1] / x[1])))
    places = np.ix_(np.arange(shape[0])[rows] // height, np.arange(shape[1]) // width)
    if (zero_points := tensors.get("_zero_point")) is not None:
        values -= (_from_words(zero_points.T, bits=4).T if zero_points.dtype == np.int32 else zero_points)[places]
    return values * (scales[places].astype(np.float32) / np.float32(tensors.get("_global_scale", 1)))


def _from_words(words: np.ndarray, bits: int) -> np.ndarray:
    """Each holds values with half their range added, and the first in its lowest bits."""
    values = [(words >> shift) % 2**bits - 2 ** (bits - 1) for shift in range(0, 32, bits)]
    return np.stack(values, axis=-1).reshape(len(words), len(values) * words.shape[1]).astype(np.float32)
