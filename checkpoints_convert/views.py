"""Where an array lies within a source tensor. A view can be inverted, so one mapping both reads and writes tensors."""

from bisect import bisect_left
from dataclasses import dataclass

import numpy as np

from checkpoints_convert.blocks import Index, Shape


@dataclass(frozen=True)
class View:
    """The array is the tensor's entries `start`, `start + step` and so on along `axis`.

    A `transposed` tensor first has its last two axes swapped, so `axis` is always one of the array's.
    """

    axis: int = -1
    start: int = 0
    step: int = 1
    transposed: bool = False

    def least_shape(self, shape: Shape) -> Shape:
        """The shape of the smallest tensor that holds an array of `shape`."""
        return tuple(part.stop for part in self.covering(tuple(slice(0, size) for size in shape)))

    def covering(self, index: Index) -> Index:
        """The block of the tensor that holds this block of the array."""
        if not index:
            return index
        own = index[self.axis]
        first = self.start + own.start * self.step
        last = self.start + (own.stop - 1) * self.step
        return self._oriented(self._along(index, slice(first, max(last + 1, first))))

    def picked(self, covering: np.ndarray) -> np.ndarray:
        """The array's values within a block of the tensor that begins at one of them. Nothing is copied."""
        if not covering.ndim:
            return covering
        block = covering.swapaxes(-1, -2) if self.transposed else covering
        return block[self._along((slice(None),) * block.ndim, slice(None, None, self.step))]

    def within(self, index: Index, shape: Shape) -> Index | None:
        """The block of an array of `shape` that lies within this block of the tensor, if any of it does."""
        if not index:
            return index
        index = self._oriented(index)
        entries = range(self.start, self.start + shape[self.axis] * self.step, self.step)
        first = bisect_left(entries, index[self.axis].start)
        stop = bisect_left(entries, index[self.axis].stop)
        return self._along(index, slice(first, stop)) if first < stop else None

    def _along(self, index: Index, part: slice) -> Index:
        changed = list(index)
        changed[self.axis] = part
        return tuple(changed)

    def _oriented(self, index: Index) -> Index:
        return (*index[:-2], index[-1], index[-2]) if self.transposed else index


WHOLE = View()
