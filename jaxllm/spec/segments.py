"""How a model's layers are grouped, so that few of them are compiled. Checkpoints are stored in the same groups."""

from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.spec.block import BlockSpec


class Segment(NamedTuple):
    """Consecutive layers that one scan runs: a period, which is compiled once, and how often it repeats."""

    period: tuple[BlockSpec, ...]
    repeats: int


class Stack(NamedTuple):
    """The layers whose parameters share arrays, one layer for each entry of the leading axis."""

    block: BlockSpec
    layers: range


def stacks_of(segments: Sequence[Segment]) -> tuple[Stack, ...]:
    """A stack for each place in each segment's period."""
    stacks: list[Stack] = []
    start = 0
    for period, repeats in segments:
        end = start + len(period) * repeats
        stacks += (Stack(block, range(first, end, len(period))) for first, block in enumerate(period, start))
        start = end
    return tuple(stacks)


def period_and_tail(layers: Sequence[BlockSpec], length: int) -> tuple[Segment, ...]:
    """A segment for as long as the first `length` layers repeat, and one for any layers that are left over."""
    period = layers[:length]
    repeats = 1
    while layers[repeats * length : (repeats + 1) * length] == period:
        repeats += 1
    repeating = Segment(tuple(period), repeats)
    tail = tuple(layers[repeats * length :])
    return (repeating, Segment(tail, 1)) if tail else (repeating,)
