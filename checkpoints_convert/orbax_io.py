"""Reading and writing an Orbax checkpoint a chunk at a time.

Orbax's own save holds whole leaves in memory, twice. So Orbax writes only its metadata here, and the
leaves, which are plain Zarr arrays, are filled through TensorStore.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import tensorstore as ts
from etils.epath import Path

from checkpoints_convert.blocks import Index, Shape, index_shape, tiles
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights
from checkpoints_convert.paths import in_bucket, resolved

MAX_CHUNK_BYTES = 4 * 2**20
_MIN_CHUNK_BYTES = 2**18
_SHARDS = 16  # chunks divide the sharded axis this many ways, so that a host reads only its own part
_WRITES_IN_FLIGHT = 8


class OrbaxWeights(Weights):
    def __init__(
        self,
        folder: Path,
        leaves: list[Leaf],
        carried: str,
        tensors: dict[str, TensorInfo],
        carried_folder: Path | None = None,
        *,
        strict: bool = True,
    ) -> None:
        super().__init__(leaves, carried, tensors, folder, strict=strict)
        self._folders = dict.fromkeys(self.leaves, carried_folder or folder) | dict.fromkeys(leaves, folder)
        self._arrays = {leaf: _open(place, leaf) for leaf, place in self._folders.items() if strict}

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self._folders:  # the same tensors, stacked another way
            return super().read_leaf(leaf, index, dtype)
        if leaf not in self._arrays:
            self._arrays[leaf] = _open(self._folders[leaf], leaf)
        with _naming(f"{self._folders[leaf] / leaf.path} is damaged or incomplete"):
            return self._arrays[leaf][index].read().result().astype(dtype, copy=False)


def read_array(folder: Path, leaf: Leaf) -> np.ndarray:
    array = _open(folder, leaf)
    with _naming(f"{folder / leaf.path} is damaged or incomplete"):
        return array.read().result()


def nested(values: Mapping[str, Any]) -> dict[str, Any]:
    """From paths joined by dots to a tree of dicts."""
    tree: dict[str, Any] = {}
    for path, value in values.items():
        *parents, name = path.split(".")
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[name] = value
    return tree


def write_orbax(weights: Weights, folder: Path, advance: Callable[[int], object]) -> None:
    """Creates `folder`. `advance` is told the bytes of each chunk."""
    _write_metadata(weights.leaves, folder)
    writes: deque[ts.WriteFutures] = deque()
    with _naming(f"Cannot write {folder}"):
        try:
            for leaf in weights.leaves:
                dtype = weights.dtype(leaf)
                chunk = chunk_shape(leaf, dtype.itemsize)
                array = _create(folder, leaf, dtype, chunk)
                for index in tiles(leaf.shape, chunk):
                    block = weights.read_leaf(leaf, index, dtype)
                    writes.append(array[index].write(block, can_reference_source_data_indefinitely=True))
                    if len(writes) > _WRITES_IN_FLIGHT:
                        writes.popleft().result()
                    advance(math.prod(index_shape(index)) * dtype.itemsize)
            while writes:
                writes.popleft().result()
        finally:
            for write in writes:  # none may land after the caller has cleaned up
                write.exception()


def chunk_shape(leaf: Leaf, itemsize: int) -> Shape:
    """One layer or less, cut first along the sharded axis and then along the longest."""
    chunk = [1] * leaf.stacked + [max(size, 1) for size in leaf.part_shape]
    if (axis := leaf.sharded_axis) is not None:
        smallest = leaf.shape[axis] // math.gcd(leaf.shape[axis], _SHARDS)
        while chunk[axis] > smallest and math.prod(chunk) * itemsize >= 2 * _MIN_CHUNK_BYTES:
            chunk[axis] //= 2
    while math.prod(chunk) * itemsize > MAX_CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    return tuple(chunk)


def _store_spec(folder: Path, leaf: Leaf) -> dict[str, Any]:
    path = f"{resolved(folder) / leaf.path}/"
    return {
        "driver": "zarr3",
        "kvstore": path if in_bucket(folder) else {"driver": "file", "path": path},
        # By default a lost chunk would read as zeros.
        "fill_missing_data_reads": False,
        "store_data_equal_to_fill_value": True,
        "context": {"file_io_sync": False},  # the finished folder is synced once
    }


def _open(folder: Path, leaf: Leaf) -> ts.TensorStore:
    with _naming(f"{folder / leaf.path} is missing, or does not have the shape {list(leaf.shape)}"):
        return ts.open(_store_spec(folder, leaf), read=True, shape=leaf.shape).result()


def _create(folder: Path, leaf: Leaf, dtype: np.dtype, chunk: Shape) -> ts.TensorStore:
    metadata = {
        "shape": leaf.shape,
        "data_type": dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunk}},
        # Weights barely compress, and a checksum costs far less than trying.
        "codecs": [{"name": "bytes", "configuration": {"endian": "little"}}, {"name": "crc32c"}],
    }
    return ts.open(_store_spec(folder, leaf) | {"metadata": metadata}, create=True).result()


def _write_metadata(leaves: list[Leaf], folder: Path) -> None:
    import orbax.checkpoint as ocp  # slow to import, and reading does not need it

    class FilledLater(ocp.type_handlers.NumpyHandler):
        """Records a leaf as a NumPy array, and writes none of it."""

        async def serialize(self, values: Sequence[Leaf], infos: Sequence[Any], args: Any = None) -> list[Any]:
            return []

    registry = ocp.type_handlers.create_type_handler_registry((Leaf, FilledLater()))
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Orbax warns that it found no arrays, which is the point
    try:
        alone = ocp.options.MultiprocessingOptions(active_processes={0})  # or it waits for the other hosts
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_zarr3=True, type_handler_registry=registry, multiprocessing_options=alone
        )
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(resolved(folder), nested({leaf.path: leaf for leaf in leaves}))
    finally:
        logger.setLevel(level)


@contextmanager
def _naming(fault: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:  # how TensorStore reports everything
        raise CheckpointError(f"{fault}: {gist(error)}") from None


def gist(error: Exception) -> str:
    """TensorStore's message, without the state that it appends."""
    return str(error).split(" [source")[0].split(" [tensorstore")[0]
