"""Descriptions of a checkpoint's tensors and of a tree's leaves, without their values."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from checkpoints_convert.blocks import Shape


class TensorInfo(NamedTuple):
    dtype: str  # as safetensors spells it
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * int(self.dtype.lstrip("BF")) // 8


@dataclass(frozen=True)
class Leaf:
    """An array of the tree. A stacked leaf takes one tensor for each entry of its first axis."""

    path: str  # keys joined by dots
    shape: Shape
    tensors: tuple[str, ...]
    stacked: bool = False
    first_row: int = 0  # where it starts in a fused tensor; rows are the last axis but one
    sharded_axis: int | None = None  # the axis that devices most often split

    @property
    def part_shape(self) -> Shape:
        return self.shape[self.stacked :]
