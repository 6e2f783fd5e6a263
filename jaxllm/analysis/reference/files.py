"""Reading rows of a Hugging Face folder's tensors. Those in MXFP4 or FP8 come widened, by the formats' definitions."""

import json
import math
from collections.abc import Callable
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

    def read(name: str, rows: slice) -> np.ndarray:
        if name.endswith("embed_tokens.weight") and not is_stored(name):  # a tied matrix may go by either name
            name = "language_model.lm_head.weight" if name.startswith("language_model.") else "lm_head.weight"
        if is_stored(f"{name}_blocks"):
            return _from_mxfp4(stored(f"{name}_blocks")[rows], stored(f"{name}_scales")[rows])
        if is_stored(f"{name}_scale_inv"):
            return _from_fp8(stored(name), stored(f"{name}_scale_inv"), rows, quantization["weight_block_size"])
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
