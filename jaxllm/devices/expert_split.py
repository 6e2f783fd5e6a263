"""How the devices share out the work of a layer's experts.

fsdp splits every matrix along the model's width, and each device gathers the rest of its experts. But in a step with a
cache and few tokens, the experts stay where they are. The tokens are split in the same way, and the devices add up
their parts of each matmul. Training never does so, since each device would have to keep every token's activations.
"""

import math
from typing import NamedTuple

from jaxllm.devices.mesh_rules import Sizes, mesh_axes
from jaxllm.spec.feed_forward import expert_axes

MeshAxes = tuple[str, ...]


class ExpertSplit(NamedTuple):
    """The mesh axes that split each dimension, and how much of each a device then works on."""

    by_row: MeshAxes
    by_expert: MeshAxes
    by_width: MeshAxes
    by_dim: MeshAxes
    tokens: int
    experts: int
    width: int
    dim: int
    gathers_weights: bool


def split_for(sizes: Sizes, choices: tuple[int, ...], shape: tuple[int, int, int], *, cached: bool) -> ExpertSplit:
    """`choices` is the shape of the tokens' chosen experts, and `shape` that of one layer's `gate`."""
    rows, time, active = choices
    count, width, dim = shape
    experts_axis, width_axis = expert_axes(width, dim)
    by_expert = mesh_axes(sizes, experts_axis, count)
    by_width = mesh_axes(sizes, width_axis, width)
    by_row = mesh_axes(sizes, "batch", rows)
    by_dim = mesh_axes(sizes, "embed", dim)

    def held(length: int, axes: MeshAxes) -> int:
        return length // math.prod(sizes[axis] for axis in axes)

    other_rows = tuple(axis for axis in by_row if axis not in by_dim)
    # For each lane of the width, two all-reduces move four values a choice, and a gather moves three matrices' rows.
    has_few_tokens = 4 * held(rows, other_rows) * time * active <= 3 * held(count, by_expert) * dim
    gathers = bool(by_dim) and not (cached and has_few_tokens)
    if gathers:
        by_dim = ()
    else:
        by_row = other_rows
    shares = (held(rows, by_row) * time, held(count, by_expert), held(width, by_width), held(dim, by_dim))
    return ExpertSplit(by_row, by_expert, by_width, by_dim, *shares, gathers)
