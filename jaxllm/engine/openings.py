"""How many ids a prompt shares with each of many texts, found without comparing it with each."""

from bisect import bisect_left
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

Ids = Int[np.ndarray, " _"]


class Neighbours(NamedTuple):
    rows: Int[np.ndarray, " near"]
    shared: Int[np.ndarray, " near"]  # with each of their texts
    beyond: int  # the most that is shared with any other row's


class Openings:
    """Each row of the cache has a text, which is empty at first. They are kept sorted.

    Two texts in sorted order share the least that any two neighbours between them share. So a prompt is compared with
    its own two neighbours, and the rest follows from a running minimum.
    """

    def __init__(self, count: int) -> None:
        self.lengths = np.zeros(count, np.int64)  # of each row's text
        self._texts: list[bytes] = []  # sorted, without the empty ones
        self._rows = np.zeros(0, np.int64)  # whose each of them is
        self._links = np.zeros(1, np.int64)  # what each shares with the one before it, and a 0 after the last

    def nearest(self, ids: Ids, reach: int) -> Neighbours:
        """Up to `reach` rows on each side of where the ids would go."""
        at, before, after = self._place(ids)
        first = max(at - reach, 0)
        # Each side ends with one more figure, for the next text outwards.
        earlier = np.minimum.accumulate(np.append(before, self._links[first:at][::-1]))
        later = np.minimum.accumulate(np.append(after, self._links[at + 1 : at + 1 + reach]))
        shared = np.concatenate([earlier[:-1][::-1], later[:-1]])
        return Neighbours(self._rows[first : at + reach], shared, int(max(earlier[-1], later[-1])))

    def put(self, row: int, ids: Ids) -> None:
        """Replaces the row's text."""
        if self.lengths[row]:
            self._remove(int(np.argmax(self._rows == row)))
        self.lengths[row] = len(ids)
        if len(ids):
            at, before, after = self._place(ids)
            self._texts.insert(at, _as_bytes(ids))
            self._rows = np.concatenate([self._rows[:at], [row], self._rows[at:]])
            self._links = np.concatenate([self._links[:at], [before, after], self._links[at + 1 :]])

    def swap(self, first: int, second: int) -> None:
        self.lengths[[first, second]] = self.lengths[[second, first]]
        is_first, is_second = self._rows == first, self._rows == second
        self._rows[is_first], self._rows[is_second] = second, first

    def _remove(self, at: int) -> None:
        del self._texts[at]
        self._rows = np.delete(self._rows, at)
        self._links[at + 1] = self._links[at : at + 2].min()
        self._links = np.delete(self._links, at)

    def _place(self, ids: Ids) -> tuple[int, int, int]:
        """Where the ids would go, and what they share with the texts before and after that place."""
        at = bisect_left(self._texts, _as_bytes(ids))
        before = self._texts[at - 1] if at else b""
        after = self._texts[at] if at < len(self._texts) else b""
        return at, shared_length(ids, _as_ids(before)), shared_length(ids, _as_ids(after))


def shared_length(first: Ids, second: Ids) -> int:
    length = min(len(first), len(second))
    differing = np.flatnonzero(first[:length] != second[:length])
    return int(differing[0]) if len(differing) else length


def _as_bytes(ids: Ids) -> bytes:
    return np.asarray(ids, np.int64).tobytes()


def _as_ids(text: bytes) -> Ids:
    return np.frombuffer(text, np.int64)
