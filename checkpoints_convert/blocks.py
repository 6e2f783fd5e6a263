"""Cutting arrays into blocks that are small enough to stream."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

_ALIGNMENT = 64  # bytes
Shape = tuple[int, ...]
Index = tuple[slice, ...]  # one slice an axis, with explicit start and stop


def index_shape(index: Index) -> Shape:
    return tuple(part.stop - part.start for part in index)


def relative_to(index: Index, block: Index) -> Index:
    """Where `index` lies within a block of the same array."""
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in zip(index, block, strict=True))


def tiles(shape: Shape, block: Shape) -> Iterator[Index]:
    """The blocks that cover an array, in row-major order."""
    return itertools.product(
        *(
            [slice(start, min(start + step, size)) for start in range(0, size, step)]
            for size, step in zip(shape, block, strict=True)
        )
    )


def blocks_of(index: Index, max_items: int) -> Iterator[tuple[Index, Index]]:
    """Contiguous blocks that cover `index`: the place of each within it, and within the whole array."""
    for within in contiguous_tiles(index_shape(index), max_items):
        yield within, tuple(slice(a.start + b.start, a.start + b.stop) for a, b in zip(index, within, strict=True))


def contiguous_tiles(shape: Shape, max_items: int) -> Iterator[Index]:
    """Blocks of at most `max_items` that cover an array. Its leading axes are halved first, so each is contiguous."""
    block = [max(size, 1) for size in shape]
    for axis in range(len(block)):
        while block[axis] > 1 and math.prod(block) > max_items:
            block[axis] = -(-block[axis] // 2)
    return tiles(shape, tuple(block))


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """JAX on a CPU takes such an array without a copy. NumPy's memory also has huge pages, which are read faster."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)
