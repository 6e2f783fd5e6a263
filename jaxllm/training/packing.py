"""From examples to batches, through Grain. Batch n depends only on n and the seed, so a run resumes exactly."""

import hashlib
from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxllm.errors import optional_import
from jaxllm.training.examples import Example

Row = list[Example]
Arrays = dict[str, np.ndarray]


def held_out(examples: list[Example], share: float, seed: int) -> tuple[list[Example], list[Example]]:
    """The examples to train on, and those to validate on, each in a shuffled order."""
    shuffled = [examples[at] for at in np.random.default_rng(seed).permutation(len(examples))]
    count = int(share * len(examples))
    return shuffled[count:], shuffled[:count]


def packed(examples: list[Example], length: int) -> list[Row]:
    """Each example goes to the fullest row that has room for it."""
    rows: list[Row] = []
    room: list[tuple[int, int]] = []  # free tokens and row, sorted
    for example in examples:
        at = bisect_left(room, (len(example.ids), 0))
        if at == len(room):
            rows.append([])
        free, row = room.pop(at) if at < len(room) else (length, len(rows) - 1)
        rows[row].append(example)
        if free - len(example.ids) > 1:
            insort(room, (free - len(example.ids), row))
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
