"""From the sequences of a corpus to rows. Those too are memory-mapped, and are made a window of examples at a time."""

import pathlib
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from heapq import heappop, heappush
from itertools import chain
from typing import Any

import numpy as np
from jaxtyping import Bool, Int, UInt32

from jaxllm.training.data.cache import Entry, Summary, cached, mapped
from jaxllm.training.data.corpus import Corpus, Tokens

SPAN = np.dtype([("start", "<i8"), ("length", "<i4"), ("targets", "<i4")])  # an example's place among the tokens
# The split into training and validation is by group: all the examples of one chat, or else a single span.
# A group's id is the `start` of its first span.
_GROUPED = np.dtype([("span", SPAN), ("group", "<i8")])
WINDOW = 2**16  # examples that may share rows. The order of stored runs depends on it.
_PARTS = ("training", "held")


@dataclass(frozen=True)
class Rows:
    """A row is a list of examples, each as its stored tokens."""

    tokens: Tokens
    spans: np.ndarray  # of the examples, row after row
    ends: Int[np.ndarray, " rows"]  # each row's, in `spans`
    entries: tuple[Entry, ...] = ()  # of the cache, which keeps them while the rows are in use

    def __len__(self) -> int:
        return len(self.ends)

    def __getitem__(self, row: int) -> list[UInt32[np.ndarray, " time"]]:
        spans = self.spans[self.ends[row - 1] if row else 0 : self.ends[row]]
        return [self.tokens.read(start, length) for start, length, _ in spans.tolist()]

    def __repr__(self) -> str:
        return f"{len(self)} rows"

    def total(self, field: str) -> int:
        return int(self.spans[field].sum(dtype=np.int64))


def arranged(corpus: Corpus, length: int, share: float, seed: int, *, pack: bool) -> tuple[Rows, Rows, list[str]]:
    """The rows to train on, those of a `share` of the groups to validate on, and a report of the long ones."""
    key = [corpus.digest, length, share, seed, pack]
    entry = cached(corpus.entry.folder.parent, key, corpus.files, partial(_arrange, corpus, length, share, seed, pack))

    def rows(part: str) -> Rows:
        spans = mapped(entry.folder / f"{part}-spans.bin", SPAN)
        return Rows(corpus.tokens, spans, mapped(entry.folder / f"{part}-ends.bin", "<i8"), (corpus.entry, entry))

    training, held = map(rows, _PARTS)
    report = [
        corpus.note(count, f"{fate}, being longer than seq_length {length}", first)
        for fate in ("skipped", "split")
        if (count := entry.summary.get(fate))
        for first in [corpus.first_longer_than(length, can_split=fate == "split")]
    ]
    return training, held, report


def packed(lengths: Iterable[int], length: int) -> list[list[int]]:
    """The numbers of each row's examples. Each goes to the first of the fullest rows that have room for it."""
    rows: list[list[int]] = []
    rows_with_room: dict[int, list[int]] = {}  # a heap of rows for each count of free tokens
    rooms: list[int] = []  # those counts, sorted; there are fewer than `length`, however many rows there are
    for number, needed in enumerate(lengths):
        at = bisect_left(rooms, needed)
        if at == len(rooms):
            room, row = length, len(rows)
            rows.append([])
        else:
            room = rooms[at]
            row = heappop(rows_with_room[room])
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        rows[row].append(number)
        room -= needed
        if room > 1:
            if room not in rows_with_room:
                insort(rooms, room)
            heappush(rows_with_room.setdefault(room, []), row)
    return rows


def in_rows(spans: np.ndarray, length: int, *, pack: bool) -> tuple[np.ndarray, Int[np.ndarray, " rows"]]:
    """The spans in the order of their rows, and where each row ends among them."""
    if not pack:
        return spans, np.arange(1, len(spans) + 1)
    rows = packed(spans["length"].tolist(), length)
    return spans[[number for row in rows for number in row]], np.cumsum(list(map(len, rows)), dtype=np.int64)


def _arrange(corpus: Corpus, length: int, share: float, seed: int, pack: bool, folder: pathlib.Path) -> Summary:
    counts, scratch = Counter[str](), folder / "shuffled.bin"
    with scratch.open("wb") as file:
        for sequences in _windows(corpus.sequences):
            file.writelines(spans.tobytes() for spans in _fitted(sequences, length, counts))
    shuffled = mapped(scratch, _GROUPED, writable=True)
    np.random.default_rng(seed).shuffle(shuffled)
    _write_split(shuffled, share, folder)
    for name in _PARTS:
        part = mapped(folder / f"{name}-spans.bin", SPAN, writable=True)
        with (folder / f"{name}-ends.bin").open("wb") as file:
            for number, window in enumerate(_windows(part)):
                window[:], ends = in_rows(window, length, pack=pack)
                file.write((ends + number * WINDOW).astype("<i8").tobytes())
    scratch.unlink()
    return dict(counts)


def _write_split(shuffled: np.ndarray, share: float, folder: pathlib.Path) -> None:
    groups = _validation_groups(shuffled, share)
    with (folder / "training-spans.bin").open("wb") as training, (folder / "held-spans.bin").open("wb") as held:
        for window in _windows(shuffled):
            is_held = _among(groups, window["group"])
            training.write(window["span"][~is_held].tobytes())
            held.write(window["span"][is_held].tobytes())


def _validation_groups(shuffled: np.ndarray, share: float) -> Int[np.ndarray, " groups"]:
    """The sorted ids of the first `share` of the groups. Only first spans count, so long chats are not favoured."""

    def groups() -> Iterator[np.ndarray]:
        return (window["group"][window["group"] == window["span"]["start"]] for window in _windows(shuffled))

    count = int(share * sum(map(len, groups())))
    return np.sort(np.fromiter(chain.from_iterable(groups()), np.int64, count))


def _among(ordered: Int[np.ndarray, " known"], values: Int[np.ndarray, " values"]) -> Bool[np.ndarray, " values"]:
    """`np.isin` would sort `ordered` again for each window."""
    return np.searchsorted(ordered, values, side="right") > np.searchsorted(ordered, values)


def _fitted(sequences: np.ndarray, length: int, counts: Counter[str]) -> Iterator[np.ndarray]:
    """Spans that each fit a row. The pieces of a long text overlap by a token, so that every token is predicted."""
    is_long = sequences["length"] > length
    is_skipped = is_long & ~sequences["can_split"]  # half an answer, or one without its question, misleads
    counts.update(skipped=int(is_skipped.sum()), split=int((is_long & ~is_skipped).sum()))
    kept = sequences[~is_skipped]
    pieces = -(-(kept["length"] - 1) // (length - 1))
    piece_ends = np.cumsum(pieces)
    for numbers in _windows(range(int(pieces.sum()))):
        piece = np.arange(numbers.start, numbers.stop)
        owner = np.searchsorted(piece_ends, piece, side="right")
        own, offsets = kept[owner], (piece - (piece_ends - pieces)[owner]) * (length - 1)
        grouped = np.empty(len(piece), _GROUPED)
        spans = grouped["span"]
        spans["start"] = own["start"] + offsets
        spans["length"] = np.minimum(own["length"] - offsets, length)
        spans["targets"] = np.where(own["can_split"], spans["length"] - 1, own["targets"])
        grouped["group"] = spans["start"] - own["chat_offset"]
        yield grouped


def _windows(values: Any) -> Iterator[Any]:
    return (values[start : start + WINDOW] for start in range(0, len(values), WINDOW))
