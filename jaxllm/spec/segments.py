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


def segments_of(layers: Sequence[BlockSpec]) -> tuple[Segment, ...]:
    """Groups any layers. From the first on, it takes the period whose repeats spare the compiler the most layers."""
    letters: dict[BlockSpec, str] = {}
    pattern = "".join(letters.setdefault(block, chr(len(letters))) for block in layers)  # text is quick to compare
    segments: list[Segment] = []
    start = 0
    while start < len(layers):
        length, repeats = _best_period(pattern[start:])
        period = tuple(layers[start : start + length])
        if repeats == 1 and segments and segments[-1].repeats == 1:  # layers that do not repeat share a segment
            period = segments.pop().period + period
        segments.append(Segment(period, repeats))
        start += length * repeats
    return tuple(segments)


def period_and_tail(layers: Sequence[BlockSpec], length: int) -> tuple[Segment, ...]:
    """A segment for as long as the first `length` layers repeat, and one for any layers that are left over.

    It serves the families whose checkpoints are stored so. A new one uses `segments_of`.
    """
    repeats = _repeats(layers, length)
    repeating = Segment(tuple(layers[:length]), repeats)
    tail = tuple(layers[repeats * length :])
    return (repeating, Segment(tail, 1)) if tail else (repeating,)


def _best_period(pattern: str) -> tuple[int, int]:
    """The length and the repeats of the best period at the start of `pattern`. Of equal ones, the shortest wins."""
    repeats = {length: _repeats(pattern, length) for length in range(1, len(pattern) // 2 + 2)}
    best = max(repeats, key=lambda length: length * (repeats[length] - 1))
    return best, repeats[best]


def _repeats(layers: Sequence[object], length: int) -> int:
    """How many times in a row the first `length` layers occur."""
    repeats = 1
    while layers[repeats * length : (repeats + 1) * length] == layers[:length]:
        repeats += 1
    return repeats
