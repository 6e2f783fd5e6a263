"""Weights as int8 with a scale for each output channel: made as a checkpoint is read, or read from one stored so."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import lru_cache

import numpy as np

from checkpoints_convert.blocks import Index, blocks_of, index_shape
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.mapping import leaves_by_path, tensor_mapping
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Description

_NARROW, _WIDE = np.dtype(np.int8), np.dtype(np.float32)
_BLOCK_VALUES = 2**20  # widened at a time


def _parts(description: Description) -> dict[Leaf, tuple[Leaf, Leaf]]:
    """The values and the scales of each leaf that is quantized."""
    parts = {}
    for path, leaf in leaves_by_path(description).items():
        if description.spec.parameters[path].quantizes:
            stacked = min(leaf.stacked, 1)  # a chunk for each expert's scales would be tiny
            scales = Leaf(leaf.path + ".scales", leaf.shape[:-1], (), stacked)
            parts[leaf] = (replace(leaf, path=leaf.path + ".values"), scales)
    return parts


def stored_leaves(description: Description) -> list[Leaf]:
    """The stored leaves, in the order of a quantized model's arrays."""
    parts = _parts(description)
    return [part for leaf in tensor_mapping(description) for part in parts.get(leaf, (leaf,))]


class Widened(Weights):
    """A quantized checkpoint, which reads like any other. Its matrices are float32, which rounds nothing more."""

    def __init__(self, open_leaves: Callable[[list[Leaf]], Weights], description: Description) -> None:
        self.stored, self._parts = open_leaves(stored_leaves(description)), _parts(description)
        tensors = self.stored.tensors
        wide = {name: TensorInfo("F32", tensors[name].shape) for leaf in self._parts for name in leaf.tensors}
        super().__init__(tensor_mapping(description), description.carried, tensors | wide, "The checkpoint")

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf in self._parts:
            values, scales = self._parts[leaf]
            factors = self.stored.read_leaf(scales, index[:-1], _WIDE)[..., None]
            return (self.stored.read_leaf(values, index, _NARROW) * factors).astype(dtype)
        if leaf in self.leaves:
            return self.stored.read_leaf(leaf, index, dtype)
        return super().read_leaf(leaf, index, dtype)  # the same tensors, stacked another way


class Narrowed(Weights):
    """The leaves of `base` as a quantized checkpoint stores them. Only a block of a matrix is ever wide."""

    def __init__(self, base: Weights, description: Description) -> None:
        super().__init__(stored_leaves(description), ".*", base.tensors, "The checkpoint")
        self._base = base
        self._sources = {part: leaf for leaf, parts in _parts(description).items() for part in parts}
        # Devices and chunks that split a row each need the scale of all of it.
        self._scales = lru_cache(maxsize=256)(self._find_scales)

    def dtype(self, leaf: Leaf) -> np.dtype:
        return (_NARROW if leaf.tensors else _WIDE) if leaf in self._sources else super().dtype(leaf)

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if isinstance(self._base, Widened) and leaf in self._base.stored.leaves:
            return self._base.stored.read_leaf(leaf, index, dtype)
        if (source := self._sources.get(leaf)) is None:
            return self._base.read_leaf(leaf, index, dtype)
        scales = self._scales(source, tuple((part.start, part.stop) for part in index[: len(source.shape) - 1]))
        if not leaf.tensors:
            return scales
        values, divisors = np.empty(index_shape(index), _NARROW), np.where(scales > 0, scales, 1)[..., None]
        for within, block in self._blocks(source, index):
            values[within] = np.rint(block / divisors[within[:-1]])
        return values

    def _find_scales(self, leaf: Leaf, rows: tuple[tuple[int, int], ...]) -> np.ndarray:
        index = (*(slice(*bounds) for bounds in rows), slice(0, leaf.shape[-1]))
        largest = np.empty(index_shape(index[:-1]), _WIDE)
        for within, block in self._blocks(leaf, index):
            largest[within[:-1]] = np.abs(block).max(axis=-1)
        if not np.isfinite(largest).all():
            place = np.argwhere(~np.isfinite(largest))[0] + [start for start, _ in rows]
            name = leaf.tensor_at(tuple(place[: leaf.stacked]))
            raise JaxLLMError(f"Tensor {name} holds NaN or infinity, so it cannot be quantized.")
        return largest / 127

    def _blocks(self, leaf: Leaf, index: Index) -> Iterator[tuple[Index, np.ndarray]]:
        """Whole rows of `index` in float32, each block with its place in it."""
        for within, own in blocks_of(index, max(_BLOCK_VALUES, index_shape(index)[-1])):
            yield within, self._base.read_leaf(leaf, own, _WIDE)
