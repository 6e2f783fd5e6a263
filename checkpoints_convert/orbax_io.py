"""Reading and writing an Orbax checkpoint a chunk at a time.

Orbax's own save holds whole leaves in memory, twice. So Orbax writes only its metadata here, and the
leaves, which are plain Zarr arrays, are filled through TensorStore.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import nullcontext
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import tensorstore as ts
from etils.epath import Path

from checkpoints_convert.blocks import Index, Shape, index_shape, tiles
from checkpoints_convert.contents import COMMIT_FILE
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights, check_dtypes
from checkpoints_convert.parsing import parse_json
from checkpoints_convert.watch import Guard
from checkpoints_convert.zarr_io import naming, new_array, open_array, read_part

MAX_CHUNK_BYTES = 4 * 2**20
_MIN_CHUNK_BYTES = 2**18
_SMALL_TENSOR_BYTES = 2**16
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
        guard: Guard = nullcontext,
    ) -> None:
        if strict:
            check_dtypes(tensors, leaves, folder)
        super().__init__(leaves, carried, tensors, folder, strict=strict)
        self._guard = guard
        self._folders = dict.fromkeys(self.leaves, carried_folder or folder) | dict.fromkeys(leaves, folder)
        self._arrays: dict[Leaf, ts.TensorStore] = {}
        try:
            if strict:
                self._arrays = {
                    leaf: open_array(place / leaf.path, leaf.shape) for leaf, place in self._folders.items()
                }
        except CheckpointError:
            with guard():  # which may know more of the cause
                raise

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self._folders:  # the same tensors, stacked another way
            return super().read_leaf(leaf, index, dtype)
        path = self._folders[leaf] / leaf.path
        with self._guard():
            if leaf not in self._arrays:
                self._arrays[leaf] = open_array(path, leaf.shape)
            return read_part(self._arrays[leaf], path, index).astype(dtype, copy=False)


def array_names(folder: Path) -> list[str]:
    """The arrays that Orbax's metadata lists. Each is a folder of that name."""
    path = folder / "_METADATA"
    try:
        entries = parse_json(path.read_bytes())["tree_metadata"].values()
        return [".".join(part["key"] for part in entry["key_metadata"]) for entry in entries]
    except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError):
        raise CheckpointError(f"{path} is missing or damaged.") from None


def write_orbax(weights: Weights, folder: Path, advance: Callable[[int], object]) -> None:
    """Creates `folder`. `advance` is told the bytes of each chunk."""
    write_metadata([leaf.path.split(".") for leaf in weights.leaves], folder)
    writes: deque[ts.WriteFutures] = deque()
    with naming(f"Cannot write {folder}"):
        try:
            for leaf in weights.leaves:
                dtype = weights.dtype(leaf)
                chunk = chunk_shape(leaf, dtype.itemsize)
                array = new_array(folder / leaf.path, leaf.shape, dtype, chunk)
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
    """What one tensor gives, cut first along the sharded axis and then along the longest. Small ones go together."""
    chunk = [1] * leaf.stacked + [max(size, 1) for size in leaf.part_shape]
    if (axis := leaf.sharded_axis) is not None:
        smallest = leaf.shape[axis] // math.gcd(leaf.shape[axis], _SHARDS)
        while chunk[axis] > smallest and math.prod(chunk) * itemsize >= 2 * _MIN_CHUNK_BYTES:
            chunk[axis] //= 2
    while math.prod(chunk) * itemsize > MAX_CHUNK_BYTES:
        longest = chunk.index(max(chunk))
        chunk[longest] = -(-chunk[longest] // 2)
    if leaf.stacked > 1:  # or each expert's scales would be a file
        chunk[1] = min(leaf.shape[1], max(_SMALL_TENSOR_BYTES // (math.prod(chunk) * itemsize), 1))
    return tuple(chunk)


def write_metadata(places: Iterable[Sequence[str]], folder: Path) -> None:
    """Makes `folder` an Orbax tree with an array under each sequence of keys. It writes no array."""
    import jax
    import orbax.checkpoint as ocp  # slow to import, and reading does not need it

    class FilledLater(ocp.type_handlers.NumpyHandler):
        """Records a leaf as a NumPy array, and writes none of it."""

        async def serialize(self, values: Sequence[Any], infos: Sequence[Any], args: Any = None) -> list[Any]:
            return []

    registry = ocp.type_handlers.create_type_handler_registry((Leaf, FilledLater()))
    logger = logging.getLogger("absl")
    level = logger.level
    logger.setLevel(logging.ERROR)  # Orbax warns that it found no arrays, which is the point
    try:
        own = jax.process_index()  # on a TPU slice, the host that writes need not be Orbax's process 0
        alone = ocp.options.MultiprocessingOptions(primary_host=own, active_processes={own})
        handler = ocp.PyTreeCheckpointHandler(
            use_ocdbt=False, use_zarr3=True, type_handler_registry=registry, multiprocessing_options=alone
        )
        # Orbax ends by renaming its folder, which a mounted bucket refuses.
        with TemporaryDirectory() as scratch, ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            checkpointer.save(tree := Path(scratch, "tree"), _placeholders(places))
            folder.mkdir(parents=True, exist_ok=True)
            for name in ("_METADATA", "_CHECKPOINT_METADATA"):
                (folder / name).write_bytes((tree / name).read_bytes())
        (folder / COMMIT_FILE).write_text("")
    finally:
        logger.setLevel(level)


def _placeholders(places: Iterable[Sequence[str]]) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for *parents, name in places:
        node = tree
        for key in parents:
            node = node.setdefault(key, {})
        node[name] = Leaf(name, (), ())
    return tree
