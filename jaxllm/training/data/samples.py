"""The first few examples of some files, to show which of their tokens are trained."""

from collections.abc import Iterator
from itertools import groupby, islice
from typing import NamedTuple

import numpy as np
from etils.epath import Path

from jaxllm.text.cuts import Block
from jaxllm.training.data.examples import Example
from jaxllm.training.data.packing import Rows
from jaxllm.training.data.reader import Reader
from jaxllm.training.data.tokenizing import TRAINED, read_items, spelled


class Sample(NamedTuple):
    """It has several examples if a turn of a chat is prompted anew after a tool's result."""

    where: str
    examples: list[Example]


def first_samples(files: list[Path], reader: Reader, length: int, count: int) -> list[Sample]:
    return list(islice(_samples(files, reader, length), count))


def stored_samples(rows: Rows, count: int) -> list[Sample]:
    """For rows that today's reader did not make. Their lines are not known."""
    stored = (rows.tokens.read(start, length) for start, length, _ in np.sort(rows.spans)[:count].tolist())
    return [Sample(f"Example {at}", [Example(x & ~TRAINED, x >= TRAINED)]) for at, x in enumerate(stored, 1)]


def _samples(files: list[Path], reader: Reader, length: int) -> Iterator[Sample]:
    held = np.empty(0, np.int64)  # of a file of plain text
    for number, item in read_items(files, reader):
        if isinstance(item, Block):
            held = np.concatenate([held if item.before else held[:0], reader.block_ids(item)])
            while len(held) > (1 if item.is_last else length):
                yield Sample(spelled(files, (number, "")), [Example.of(held[:length].tolist(), trained_from=1)])
                held = held[length - 1 :]
            continue
        where = spelled(files, (number, item.place))
        pieces = (piece for example in reader.read(item.value).examples for piece in _pieces(example, length))
        for turn, group in groupby(pieces, lambda example: example.turn):
            examples = list(group)
            yield from [Sample(where, [x]) for x in examples] if turn is None else [Sample(where, examples)]


def _pieces(example: Example, length: int) -> Iterator[Example]:
    ids, trained, turn = example
    if len(ids) <= length and trained[1:].any():
        yield Example(ids, trained & (np.arange(len(ids)) > 0), turn)
    elif turn is None and trained[1:].all():
        for start in range(0, len(ids) - 1, length - 1):
            yield Example.of(ids[start : start + length].tolist(), trained_from=1)
