"""What each row of the cache holds, so that a sequence can go on from a prefix that an earlier one left there.

A row outlives its sequence, at no cost. A global layer can go on from any prefix of it. A local ring has overwritten
its past, so a row can go back only as far as the ring's slack. Before a row passes a point that is likely to be
wanted again, it is therefore copied.

Prefixes are matched in whole blocks. If anything here depended on a match of single tokens, a client could read
another's prompt from its own latency, one token at a time.
"""

import itertools
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeVar

import numpy as np
from jaxtyping import Int

from jaxllm.engine.openings import Neighbours, Openings, shared_length
from jaxllm.engine.sequence import Sequence

PREFIX_BLOCK = 64  # tokens
_TAIL = 32  # of a text, which the next turn may spell otherwise
REUSE_SLACK = PREFIX_BLOCK + _TAIL  # positions that local rings get beyond their window
_FIRST_REACH = 128  # rows on each side of a prompt, in sorted order, that are searched before the others
_NOTHING = np.zeros(0, np.int32)
_NEVER = np.iinfo(np.int64).max
_Lengths = TypeVar("_Lengths", int, Int[np.ndarray, " near"])


class Copy(NamedTuple):
    source: int
    target: int
    length: int
    # In a swap the two rows change places. A fork brings the sampler's state too, and may cross between groups.
    kind: Literal["copy", "swap", "fork"] = "copy"
    start: int = 0  # the target has the positions before this already


@dataclass
class Row:
    sequence: Sequence | None = None  # the last that it was given to
    snapshot: Int[np.ndarray, " time"] | None = None  # or the scoped ids that it keeps without one
    written: int = 0  # positions, those that were rolled back included
    marks: list[int] = field(default_factory=list)  # prefixes to keep

    @property
    def ids(self) -> Int[np.ndarray, " time"]:
        return self.sequence.cached_ids if self.sequence else _NOTHING if self.snapshot is None else self.snapshot


class Rows:
    """Rows lie in equal groups, one for each share of the devices that splits the batch. No prefix moves between them.

    What `assign` must know of every row is kept in arrays, so that it never loops over thousands of them.
    """

    def __init__(self, count: int, groups: int, rings: list[tuple[int, int]], *, reuse: bool) -> None:
        """`rings` has the window and the capacity of each local ring."""
        self.groups = [range(start, start + count // groups) for start in range(0, count, count // groups)]
        self._count, self._rings, self._reuse = count, rings, reuse
        self._clock = itertools.count(1)
        self.clear()

    def clear(self) -> None:
        self._rows = [Row() for _ in range(self._count)]
        self._copies: list[Copy] = []
        self._released: list[Row] = []  # that still refer to their sequences
        self._openings = Openings(self._count)  # of each row: its sequence's prompt, or its snapshot
        self._fed = np.zeros(self._count, np.int64)  # so much of that opening is in the cache, or all of it
        self._floors = np.zeros(self._count, np.int64)  # the shortest prefix from which the row can go on
        self._tails = np.full(self._count, _NEVER)  # it is not taken over at a shorter prefix than this
        self._idle_since = np.zeros(self._count, np.int64)  # by the clock, and _NEVER while it runs

    def group_of(self, at: int) -> range:
        return self.groups[at // len(self.groups[0])]

    def take_copies(self) -> list[Copy]:
        """Those to make before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def assign(self, sequence: Sequence, groups: list[range]) -> int:
        """A row for the sequence in one of these groups, by preference the first. Sets how much of it is fed."""
        wanted = self._reusable(sequence)
        source, length, longest = self._search(sequence, wanted, groups)
        if source is None:
            target, written = self._longest_idle(groups[0]), 0
        else:
            written = self._rows[source].written
            if self._idle_since[source] != _NEVER:
                self._idle_since[source] = next(self._clock)
            copy = None if self._continues(source, length) else self._copy_prefix(source, length)
            target = source if copy is None else copy
        marks = {int(_hit_lengths(sequence, np.array([len(wanted) - _TAIL]))[0])}
        if longest > length:
            marks.add(longest)
        sequence.num_computed = sequence.cached_tokens = length
        self._put(target, Row(sequence, written=written, marks=sorted(x for x in marks if x > 0)))
        return target

    def reserve(self, sequence: Sequence, group: range) -> int:
        """A row for a sequence whose prompt will be forked from another row."""
        target = self._longest_idle(group)
        self._put(target, Row(sequence))
        return target

    def fork(self, source: int, target: int, start: int = 0) -> None:
        """Gives the target what the source holds from position `start` on."""
        written = self._rows[source].written
        self._copies.append(Copy(source, target, written, "fork", start))
        self._rows[target].written = max(self._rows[target].written, written)
        self._floors[target] = self._floor(self._rows[target].written)

    def is_worth_waiting(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Whether one of these prompts is about to leave a prefix that the sequence could go on from."""
        wanted = self._reusable(sequence)
        early = (other for other in prompts if other.num_computed < _whole_blocks(len(wanted)))
        return any(_whole_blocks(shared_length(other.scoped_ids, wanted)) > other.num_computed for other in early)

    def advance(self, at: int, fed: int, length: int) -> int:
        """Notes that a row is to be fed `length` tokens, and gives how many it may be: it pauses at a mark."""
        row = self._rows[at]
        while row.marks and (mark := row.marks[0]) < self._floor(fed + length):
            if fed < mark:
                length = mark - fed
                break
            row.marks.pop(0)
            if self._floor(row.written) <= mark and (kept := self._copy_prefix(at, len(row.ids))) is not None:
                self._put(kept, Row(snapshot=row.ids, written=row.written))
        row.written = max(row.written, fed + length)
        self._fed[at], self._floors[at] = fed + length, self._floor(row.written)
        return length

    def swap(self, first: int, second: int) -> None:
        rows = self._rows
        self._copies.append(Copy(first, second, max(rows[first].written, rows[second].written), "swap"))
        rows[first], rows[second] = rows[second], rows[first]
        for column in (self._fed, self._floors, self._tails, self._idle_since):
            column[first], column[second] = column[second], column[first]
        self._openings.swap(first, second)

    def release(self, at: int) -> None:
        self._idle_since[at] = next(self._clock) if self._reuse else 0  # without reuse, the first rows are taken first
        self._tails[at] = _tail_start(self._rows[at])
        self._released.append(self._rows[at])

    def drop_finished(self) -> None:
        """A finished sequence may hold images, a grammar and log-probabilities, so its row keeps only the ids."""
        for row in self._released:
            if row.sequence and row.sequence.done:
                row.snapshot, row.sequence = row.ids, None
        self._released = [row for row in self._released if row.sequence]

    def forget(self, at: int) -> None:
        """For a running row whose content is unknown, since its step failed."""
        self._put(at, Row())
        self._idle_since[at] = _NEVER

    def _put(self, at: int, row: Row) -> None:
        self._rows[at] = row
        self._fed[at] = len(row.ids)
        self._floors[at] = self._floor(row.written)
        self._tails[at] = _NEVER
        self._idle_since[at] = _NEVER if row.sequence else next(self._clock)
        if self._reuse:
            self._openings.put(at, row.sequence.scoped_ids if row.sequence else row.ids)

    def _reusable(self, sequence: Sequence) -> Int[np.ndarray, " time"]:
        # The last token must run, for its logits. So must all of a prompt that is to be scored.
        return sequence.scoped_ids[: -1 if self._reuse and not sequence.request.scored else 0]

    def _search(
        self, sequence: Sequence, wanted: Int[np.ndarray, " time"], groups: list[range]
    ) -> tuple[int | None, int, int]:
        """The row to go on from, the length of its prefix, and the longest that any row holds, usable or not."""
        if len(wanted) < PREFIX_BLOCK:
            return None, 0, 0
        reach = _FIRST_REACH
        while True:
            near = self._openings.nearest(wanted, reach)
            shared = self._shared_lengths(sequence, wanted, near)
            source, length = self._best_source(near.rows, shared, groups)
            if _whole_blocks(near.beyond) <= length:
                return source, length, int(shared.max(initial=0))
            reach *= 8

    def _shared_lengths(
        self, sequence: Sequence, wanted: Int[np.ndarray, " time"], near: Neighbours
    ) -> Int[np.ndarray, " near"]:
        """How much of `wanted` each of these rows holds."""
        shared = np.minimum(near.shared, self._fed[near.rows])
        for at in np.flatnonzero(shared == self._openings.lengths[near.rows]):  # its reply may be shared too
            shared[at] = shared_length(self._rows[near.rows[at]].ids, wanted)
        return _hit_lengths(sequence, shared)

    def _best_source(
        self, rows: Int[np.ndarray, " near"], shared: Int[np.ndarray, " near"], groups: list[range]
    ) -> tuple[int | None, int]:
        """The first row in these groups with the longest usable prefix, and by preference one to take over."""
        size = len(groups[0])
        ranks = np.full(len(self.groups), _NEVER)
        ranks[[group.start // size for group in groups]] = np.arange(len(groups))
        usable = np.where((shared >= self._floors[rows]) & (ranks[rows // size] != _NEVER), shared, 0)
        if not (length := int(usable.max(initial=0))):
            return None, 0
        best = rows[usable == length]
        best = best[np.lexsort((best, ranks[best // size]))]
        # A row's last tokens can come back after it is released, so `_tails` only rules rows out.
        continuing = (at for at in best[self._tails[best] <= length] if self._continues(at, length))
        return int(next(continuing, best[0])), length

    def _floor(self, written: int) -> int:
        """The shortest prefix from which a row with so many positions can go on."""
        return max(
            (written - capacity + window - 1 for window, capacity in self._rings if written > capacity), default=0
        )

    def _continues(self, at: int, length: int) -> bool:
        """Whether taking over the row at that length loses next to nothing."""
        return self._tails[at] <= length and _tail_start(self._rows[at]) <= length

    def _longest_idle(self, group: range) -> int:
        """Or a running row, if the group has no other."""
        return group.start + int(self._idle_since[group.start : group.stop].argmin())

    def _copy_prefix(self, source: int, length: int) -> int | None:
        """Copies a prefix to the row that has been idle for longest, if there is one."""
        target = self._longest_idle(self.group_of(source))
        if target == source or self._idle_since[target] == _NEVER:
            return None
        self._copies.append(Copy(source, target, length))
        return target


def _whole_blocks(length: _Lengths) -> _Lengths:
    return length // PREFIX_BLOCK * PREFIX_BLOCK


def _hit_lengths(sequence: Sequence, shared: Int[np.ndarray, " near"]) -> Int[np.ndarray, " near"]:
    """The longest prefixes within these lengths that end on a block, and not inside a picture."""
    lengths = _whole_blocks(shared)
    for start, picture in reversed(sequence.pictures):
        lengths[(start < lengths) & (lengths < start + picture.tokens)] = _whole_blocks(start)
    return lengths


def _tail_start(row: Row) -> int:
    return _whole_blocks(len(row.ids) - _TAIL)
