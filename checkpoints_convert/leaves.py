"""Descriptions of a checkpoint's tensors and of a tree's leaves, without their values."""

import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from checkpoints_convert.blocks import Shape
from checkpoints_convert.views import WHOLE, View

Entry = tuple[int, ...]  # a place along the stacked axes of a leaf, such as a layer and an expert


class TensorInfo(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(re.findall(r"\d+", self.dtype)[0]) // 8


@dataclass(frozen=True)
class Leaf:
    """An array of the tree. Each entry of its stacked axes is the same view of another tensor."""

    path: str  # keys joined by dots
    shape: Shape
    tensors: tuple[str, ...] = field(hash=False)  # one for each entry, in row-major order; there may be thousands
    stacked: int = 0  # how many of its first axes choose a tensor
    view: View = WHOLE
    sharded_axis: int | None = None  # the axis that devices most often split
    dtypes: tuple[str, ...] = ()  # those that its tensors may have; by default, any float of 16 or 32 bits will do

    @property
    def part_shape(self) -> Shape:
        """The shape of what one tensor gives it."""
        return self.shape[self.stacked :]

    def entries(self) -> Iterator[tuple[Entry, str]]:
        """Each entry, with the name of its tensor."""
        return zip(itertools.product(*map(range, self.shape[: self.stacked])), self.tensors, strict=True)

    def layer(self, at: int) -> "Leaf":
        """One entry of the first stacked axis, as a stack of one. A leaf that has no such axis is its only layer."""
        if not self.stacked:
            return self
        count = len(self.tensors) // self.shape[0]
        return replace(self, shape=(1, *self.shape[1:]), tensors=self.tensors[at * count : (at + 1) * count])

    @property
    def layers(self) -> list["Leaf"]:
        return [self.layer(at) for at in range(self.shape[0] if self.stacked else 1)]

    def tensor_at(self, entry: Entry) -> str:
        place = 0
        for number, size in zip(entry, self.shape[: self.stacked], strict=True):
            place = place * size + number
        return self.tensors[place]
