"""Reading and writing Hugging Face weight files a block at a time."""

import json
import math
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np
from etils.epath import Path

from checkpoints_convert.blocks import Index, contiguous_tiles, index_shape
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import DTYPES, Weights, check_dtypes
from checkpoints_convert.parsing import parse_json
from checkpoints_convert.paths import in_bucket
from checkpoints_convert.watch import Guard, watch

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
BLOCK_BYTES = 64 * 2**20
FILE_BYTES = 5 * 10**9
_MAX_HEADER_BYTES = 100 * 10**6  # the format's own limit
_MAX_AXES = 64  # NumPy's


class SafetensorsWeights(Weights):
    """`model.safetensors`, or the files that the index names. Nothing else in the folder is opened."""

    def __init__(
        self,
        folder: Path,
        leaves: list[Leaf],
        carried: str,
        *,
        strict: bool = True,
        guard: Guard = nullcontext,
        file: str = SINGLE_FILE,
        rename: Callable[[str], str] = str,
    ) -> None:
        """Each tensor goes by the name that `rename` gives it."""
        self._guard, self._file_guards = guard, dict[Path, Guard]()
        tensors: dict[str, TensorInfo] = {}
        self._offsets: dict[str, tuple[Path, int]] = {}
        # As in transformers, a single file wins over an index that an earlier save left behind.
        index = {} if (folder / file).exists() else read_index(folder)
        for shard in sorted(set(index.values())) or [file]:
            path = folder / shard
            self._file_guards[path] = watch(path)
            try:
                if not path.is_file():
                    raise CheckpointError(_absent(path, indexed=bool(index)))
                header, data_start = _read_header(path, strict=strict)
            except CheckpointError:
                if strict or not index:
                    raise
                continue
            if twice := {name for name in header if rename(name) in tensors}:
                raise CheckpointError(f"{path} repeats tensors of another shard: {some_of(twice)}.")
            for stored_name, entry in header.items():
                name = rename(stored_name)
                if name in tensors:
                    raise CheckpointError(f"{path} holds {name} under two names.")
                tensors[name] = TensorInfo(entry["dtype"], tuple(entry["shape"]))
                self._offsets[name] = (path, data_start + entry["data_offsets"][0])
        if strict:
            check_dtypes(tensors, leaves, folder)
        super().__init__(leaves, carried, tensors, folder, strict=strict)

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        (path, offset), info = self._offsets[name], self.tensors[name]
        with self._guard(), self._file_guards[path]():
            if in_bucket(path):
                return _read_ranges(path, offset, info, index)
            # Mapped anew for each read, so that pages already copied leave this process's resident set.
            mapped = np.memmap(path, np.uint8, "r", offset, info.nbytes)
        return mapped.view(DTYPES[info.dtype]).reshape(info.shape)[index]


def _read_ranges(path: Path, offset: int, info: TensorInfo, index: Index) -> np.ndarray:
    """Fetches whole rows, a block of them at a time, and keeps the columns asked for."""
    missing = max(2 - len(index), 0)
    shape, (*outer, rows, columns) = (1,) * missing + info.shape, (slice(0, 1),) * missing + index
    dtype = DTYPES[info.dtype]
    result, row_bytes = np.empty(index_shape((*outer, rows, columns)), dtype), shape[-1] * dtype.itemsize
    step = max(BLOCK_BYTES // row_bytes, 1)
    with path.open("rb") as file:
        for at in np.ndindex(result.shape[:-2]):
            first = [part.start + n for part, n in zip(outer, at, strict=True)]
            file.seek(offset + int(np.ravel_multi_index((*first, rows.start), shape[:-1])) * row_bytes)
            for start in range(0, result.shape[-2], step):
                block = result[at][start : start + step]
                block[:] = np.frombuffer(file.read(len(block) * row_bytes), dtype).reshape(len(block), -1)[:, columns]
    return result.reshape(index_shape(index))


def read_index(folder: Path) -> dict[str, str]:
    """Tensor name to file name, or nothing if the folder has no index."""
    path = folder / INDEX_FILE
    if not path.exists():
        return {}
    try:
        files = dict(parse_json(path.read_bytes())["weight_map"].items())
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is not an index with a weight_map: {error!r}.") from None
    for file in files.values():
        # Judged by name, because the hub's cache holds every file as a link to another folder.
        if not isinstance(file, str) or file.startswith("/") or "://" in file or ".." in file.split("/"):
            raise CheckpointError(f"{path} names {file!r}, which is outside its folder.")
        if not file.endswith(".safetensors"):
            raise CheckpointError(f"{path} names {file!r}, which is not a safetensors file.")
    return files


def _absent(path: Path, *, indexed: bool) -> str:
    if indexed:
        return f"Shard {path} is missing, though {INDEX_FILE} names it. Download it again."
    others = [file.name for file in path.parent.iterdir()]
    if pickles := [name for name in others if name.endswith((".bin", ".pt", ".pth", ".ckpt", ".bin.index.json"))]:
        return (
            f"{path.parent} holds only pickled weights ({some_of(pickles, 2)}), which can run code and are "
            "never opened. Save them as safetensors first."
        )
    return f"{path.parent} has neither {SINGLE_FILE} nor {INDEX_FILE}. Pickle and GGUF weights are not read."


def _read_header(path: Path, *, strict: bool) -> tuple[dict[str, Any], int]:
    size = path.stat().length
    with path.open("rb") as file:
        prefix = file.read(8)
        if prefix == b"version ":
            raise CheckpointError(f"{path} is a Git LFS pointer, not the weights. Run `git lfs pull`.")
        length = int.from_bytes(prefix, "little")
        text = file.read(length) if length <= _MAX_HEADER_BYTES else b""
    try:
        header = parse_json(text)
        header.pop("__metadata__", None)
        for name, entry in header.items():
            _check_entry(name, entry)
        if strict:
            _check_offsets(header, size - 8 - length)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CheckpointError(f"{path} is truncated or corrupt ({size:,} bytes; {error}). Download it again.") from None
    return header, 8 + length


def _check_entry(name: str, entry: dict[str, Any]) -> None:
    shape, offsets = entry["shape"], entry["data_offsets"]
    are_sizes = all(type(number) is int and 0 <= number < 2**63 for number in shape + offsets)
    if not (are_sizes and isinstance(entry["dtype"], str) and len(shape) <= _MAX_AXES and len(offsets) == 2):
        raise ValueError(f"{name} has no valid dtype, shape and offsets")


def _check_offsets(header: dict[str, Any], data_bytes: int) -> None:
    """The tensors must tile the data exactly. The safetensors library checks that only for a local file."""
    reached = 0
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        (start, end), dtype, items = entry["data_offsets"], DTYPES.get(entry["dtype"]), math.prod(entry["shape"])
        if start != reached or (dtype is not None and end - start != items * dtype.itemsize):
            raise ValueError(f"the offsets of {name} do not fit its place and shape")
        reached = end
    if reached != data_bytes:
        raise ValueError(f"its header describes {reached:,} bytes of tensors")


def write_safetensors(weights: Weights, folder: Path, advance: Callable[[int], object]) -> None:
    """Creates `folder`, with one file or several and an index. `advance` is told the bytes of each block."""
    folder.mkdir()
    files = _share_out(weights.tensors)
    weight_map = {}
    for number, tensors in enumerate(files, 1):
        name = SINGLE_FILE if len(files) == 1 else f"model-{number:05d}-of-{len(files):05d}.safetensors"
        write_single_file(weights, tensors, folder / name, advance)
        weight_map.update(dict.fromkeys(tensors, name))
    if len(files) > 1:
        metadata = {"total_size": sum(info.nbytes for info in weights.tensors.values())}
        (folder / INDEX_FILE).write_text(json.dumps({"metadata": metadata, "weight_map": weight_map}, indent=2))


def _share_out(tensors: dict[str, TensorInfo]) -> list[dict[str, TensorInfo]]:
    files: list[dict[str, TensorInfo]] = []
    room = 0
    # Wider dtypes go first, which keeps every tensor aligned.
    for name, info in sorted(tensors.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize):
        if not files or info.nbytes > room:
            files.append({})
            room = FILE_BYTES
        files[-1][name] = info
        room -= info.nbytes
    return files


def write_single_file(
    weights: Weights, tensors: dict[str, TensorInfo], path: Path, advance: Callable[[int], object]
) -> None:
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name, info in tensors.items():
        header[name] = {**info._asdict(), "data_offsets": [offset, offset + info.nbytes]}
        offset += info.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name, info in tensors.items():
            for index in contiguous_tiles(info.shape, BLOCK_BYTES // DTYPES[info.dtype].itemsize):
                block = np.ascontiguousarray(weights.read_tensor(name, index))
                advance(file.write(block.reshape(-1).view(np.uint8).data))
