"""From rows to batches, through Grain. Batch n depends only on n and the seed, so a run resumes exactly."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from jaxllm.errors import optional_import
from jaxllm.training.data.packing import Rows
from jaxllm.training.data.tokenizing import TRAINED

Arrays = dict[str, np.ndarray]


def training_batches(rows: Rows, batch_size: int, length: int, seed: int) -> Sequence[Arrays]:
    """Endless, and shuffled anew for each pass."""
    grain: Any = optional_import("grain", "train")
    return grain.MapDataset.source(rows).shuffle(seed).repeat().batch(batch_size, batch_fn=partial(_arrays, length))


def validation_batches(rows: Rows, batch_size: int, length: int) -> Iterator[Arrays]:
    for start in range(0, len(rows), batch_size):
        yield _arrays(length, [rows[at] if at < len(rows) else [] for at in range(start, start + batch_size)])


def _arrays(length: int, rows: Sequence[list[np.ndarray]]) -> Arrays:
    ids, mask, segments = (np.zeros((len(rows), length), dtype) for dtype in (np.int32, bool, np.int32))
    for number, row in enumerate(rows):
        end = 0
        for segment, tokens in enumerate(row, 1):  # 0 is padding
            start, end = end, end + len(tokens)
            ids[number, start:end] = tokens & ~TRAINED
            mask[number, start + 1 : end] = tokens[1:] >= TRAINED
            segments[number, start:end] = segment
    return {"input_ids": ids, "loss_mask": mask, "segment_ids": segments}
