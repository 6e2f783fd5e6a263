"""What each row of the cache holds, so that a request can go on from a prefix that an earlier one left there.

A row outlives its request, at no cost. A global layer can go on from any prefix of it. A local ring has overwritten
its past, so a row can go back only as far as the ring's slack. Before a row passes a point that is likely to be
wanted again, it is therefore copied.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.inference.request import Request

REUSE_SLACK = 64  # positions that local rings get beyond their window
_TAIL = 32  # of a text, which the next turn may spell otherwise
_WORTH_A_COPY = 8  # tokens
_NOTHING = np.zeros(0, np.int32)


class Copy(NamedTuple):
    source: int
    target: int
    length: int
    both_ways: bool = False  # the two rows change places


@dataclass
class Row:
    request: Request | None = None  # the last that it was given to
    running: bool = False
    snapshot: Int[np.ndarray, " time"] | None = None  # or the ids of the copy that it keeps
    written: int = 0  # positions, those that were rolled back included
    marks: list[int] = field(default_factory=list)  # prefixes to keep
    used: int = 0

    @property
    def ids(self) -> Int[np.ndarray, " time"]:
        return self.request.held if self.request else _NOTHING if self.snapshot is None else self.snapshot


class Rows:
    """Rows lie in equal groups, one for each share of the devices that splits the batch. Nothing moves between them."""

    def __init__(self, count: int, groups: int, rings: Sequence[tuple[int, int]], *, reuse: bool) -> None:
        """`rings` has the window and the capacity of each local ring."""
        self.groups = [range(start, start + count // groups) for start in range(0, count, count // groups)]
        self._rows, self._rings, self._reuse = [Row() for _ in range(count)], rings, reuse
        self._clock, self._copies = itertools.count(1), list[Copy]()

    def clear(self) -> None:
        self._rows, self._copies = [Row() for _ in self._rows], []

    def take_copies(self) -> list[Copy]:
        """Those to make before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def assign(self, request: Request, groups: list[range]) -> int:
        """A row for the request in one of these groups, by preference the first. Sets how much of it is fed."""
        wanted = self._reusable(request)
        shared = [request.boundary(_shared_length(row.ids, wanted)) for row in self._rows]
        within = (at for group in groups for at in group)
        usable = (at for at in within if shared[at] >= max(self._floor(self._rows[at].written), _WORTH_A_COPY))
        source = max(usable, key=lambda at: (shared[at], self._continues(at, shared[at])), default=None)
        if source is None:
            target, length, written = self._idle(groups[0])[0], 0, 0
        else:
            length, written = shared[source], self._rows[source].written
            self._rows[source].used = next(self._clock)
            copy = None if self._continues(source, length) else self._fork(source, length)
            target = source if copy is None else copy
        marks = {request.boundary(len(wanted) - _TAIL), *([max(shared)] if max(shared) > length + _TAIL else [])}
        self._rows[target] = Row(
            request, running=True, written=written, marks=sorted(x for x in marks if x >= _WORTH_A_COPY)
        )
        request.fed = request.cached_tokens = length
        return target

    def is_worth_waiting(self, request: Request, prompts: list[Request]) -> bool:
        """Whether one of these prompts is about to leave a prefix that the request could go on from."""
        wanted = self._reusable(request)
        return any(_shared_length(other.ids, wanted) >= other.fed + _WORTH_A_COPY for other in prompts)

    def advance(self, at: int, fed: int, length: int) -> int:
        """Notes that a row is to be fed `length` tokens, and gives how many it may be: it pauses at a mark."""
        row = self._rows[at]
        while row.marks and (mark := row.marks[0]) < self._floor(fed + length):
            if fed < mark:
                length = mark - fed
                break
            row.marks.pop(0)
            if self._floor(row.written) <= mark and (kept := self._fork(at, len(row.ids))) is not None:
                self._rows[kept] = Row(snapshot=row.ids, written=row.written, used=next(self._clock))
        row.written = max(row.written, fed + length)
        return length

    def swap(self, first: int, second: int) -> None:
        rows = self._rows
        self._copies.append(Copy(first, second, max(rows[first].written, rows[second].written), both_ways=True))
        rows[first], rows[second] = rows[second], rows[first]

    def release(self, at: int) -> None:
        row = self._rows[at]
        row.running, row.used = False, next(self._clock)

    def _reusable(self, request: Request) -> Int[np.ndarray, " time"]:
        # The last token must run, for its logits. So must all of a prompt that is to be scored.
        return request.ids[: -1 if self._reuse and not request.scored else 0]

    def _floor(self, written: int) -> int:
        """The shortest prefix from which a row with so many positions can go on."""
        return max(
            (written - capacity + window - 1 for window, capacity in self._rings if written > capacity), default=0
        )

    def _continues(self, at: int, length: int) -> bool:
        """Whether taking over the row at that length loses next to nothing."""
        row = self._rows[at]
        return not row.running and row.snapshot is None and len(row.ids) - length <= _TAIL

    def _idle(self, group: range) -> list[int]:
        """In the order in which to take them: by how long their prefixes have gone unused, if any are kept."""
        idle = [at for at in group if not self._rows[at].running]
        return sorted(idle, key=lambda at: self._rows[at].used) if self._reuse else idle

    def _fork(self, source: int, length: int) -> int | None:
        """Copies a prefix to the row that has been idle for longest, if there is one."""
        group = next(group for group in self.groups if source in group)
        if (target := next((at for at in self._idle(group) if at != source), None)) is not None:
            self._copies.append(Copy(source, target, length))
        return target


def _shared_length(first: Int[np.ndarray, " _"], second: Int[np.ndarray, " _"]) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length
