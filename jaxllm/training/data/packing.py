"""From examples to batches, through Grain. Batch n depends only on n and the seed, so a run resumes exactly."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from functools import partial
from heapq import heappop, heappush
from typing import Any

import numpy as np

from jaxllm.errors import optional_import
from jaxllm.training.data.examples import Example

Row = list[Example]
Arrays = dict[str, np.ndarray]


def held_out(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to validate on, each in a shuffled order."""
    shuffled = [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]
    count = int(share * len(examples))
    return shuffled[count:], shuffled[:count]


def packed(examples: list[Example], length: int) -> list[Row]:
    """Each example goes to the fullest row that has room for it, and of equally full ones to the first."""
    rows: list[Row] = []
    rows_with_room: dict[int, list[int]] = {}  # a heap of rows for each count of free tokens
    rooms: list[int] = []  # those counts, sorted; there are fewer than `length`, however many rows there are
    for example in examples:
        at = bisect_left(rooms, len(example.ids))
        if at == len(rooms):
            room, row = length, len(rows)
            rows.append([])
        else:
            room = rooms[at]
            row = heappop(rows_with_room[room])
            if not rows_with_room[room]:
                del rows_with_room[room], rooms[at]
        rows[row].append(example)
        room -= len(example.ids)
        if room > 1:
            if room not in rows_with_room:
                insort(rooms, room)
            heappush(rows_with_room.setdefault(room, []), row)
    return rows


def training_batches(rows: list[Row], batch_size: int, length: int, seed: int) -> Sequence[Arrays]:
    """Endless, and shuffled anew for each pass."""
    grain: Any = optional_import("grain", "train")
    return grain.MapDataset.source(rows).shuffle(seed).repeat().batch(batch_size, batch_fn=partial(_arrays, length))


def validation_batches(rows: list[Row], batch_size: int, length: int) -> Iterator[Arrays]:
    for start in range(0, len(rows), batch_size):
        part = rows[start : start + batch_size]
        yield _arrays(length, part + [[]] * (batch_size - len(part)))


def digest(rows: list[Row]) -> str:
    total = hashlib.sha256()
    for row in rows:
        for example in row:
            total.update(example.ids.tobytes() + example.trained.tobytes())
    return total.hexdigest()


def _arrays(length: int, rows: Sequence[Row]) -> Arrays:
    ids, mask, segments = (np.zeros((len(rows), length), dtype) for dtype in (np.int32, bool, np.int32))
    for number, row in enumerate(rows):
        end = 0
        for segment, example in enumerate(row, 1):  # 0 is padding
            part = (number, slice(end, end := end + len(example.ids)))
            ids[part], mask[part], segments[part] = example.ids, example.trained, segment
    return {"input_ids": ids, "loss_mask": mask, "segment_ids": segments}
