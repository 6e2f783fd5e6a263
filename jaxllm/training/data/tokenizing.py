"""Tokenizing data files in order, in several processes if they are large, with only a little held at a time."""

import os
import signal
import threading
import time
import warnings
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import loky
import numpy as np
from etils.epath import Path
from jaxtyping import UInt32

from jaxllm.data.records import Record, holds_records, read_records, text_pieces
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.text.cuts import Block
from jaxllm.text.tokenizer import read_tokenizer
from jaxllm.training.data.examples import NOTHING_TO_TRAIN, Example
from jaxllm.training.data.reader import Reader, Rules

TRAINED = np.uint32(2**31)  # the bit of a stored token that marks a target
_TASK_SIZE = 2**18  # characters, about
_TASKS_ALONE = 8  # starting processes would take longer than this many
_MOST_WORKERS = 32

Place = tuple[int, str]  # a file's number, and a line or row of it, which is empty for a file of plain text
Task = list[tuple[int, Record | Block]]  # each with its file's number


class Sequence(NamedTuple):
    length: int
    is_whole: bool  # false for a block of a document that goes on
    can_split: bool  # whether all of it is trained
    place: Place
    chat_offset: int = 0  # the tokens of its chat's earlier examples


@dataclass
class Tokenized:
    tokens: UInt32[np.ndarray, " tokens"]
    sequences: list[Sequence]
    notes: list[tuple[str, Place]] = field(default_factory=list)
    stops: set[int | str] = field(default_factory=set)
    inner_ids: set[int] = field(default_factory=set)


def flagged(example: Example) -> UInt32[np.ndarray, " time"]:
    """The first token is never a target, since nothing comes before it."""
    tokens = example.ids.astype(np.uint32)
    tokens[1:][example.trained[1:]] |= TRAINED
    return tokens


def spelled(files: list[Path], place: Place) -> str:
    number, within = place
    return f"{files[number]}, {within}" if within else str(files[number])


def read_items(files: list[Path], reader: Reader) -> Iterator[tuple[int, Record | Block]]:
    encoding = reader.rules.encoding or "utf-8"
    for number, path in enumerate(files):
        if holds_records(path):
            yield from ((number, record) for record in read_records(path, encoding, old_csv=reader.rules.old_csv))
        else:
            with blaming(None if reader.tokenizer else str(path)):
                yield from ((number, block) for block in reader.blocks(text_pieces(path, encoding)))


def tokenized(files: list[Path], reader: Reader, tokenizer_folder: Path) -> Iterator[Tokenized]:
    """Each process reads the tokenizer from its folder."""
    tasks = _tasks(read_items(files, reader))
    names, workers = list(map(str, files)), min(loky.cpu_count(), _MOST_WORKERS)
    for task in islice(tasks, _TASKS_ALONE if workers > 1 else None):
        yield _tokenize(task, reader, names)
    if (following := next(tasks, None)) is None:
        return
    setup = (str(tokenizer_folder) if reader.tokenizer else None, reader.rules, names, os.getpid())
    # Unlike the standard pool's, its workers do not run the main script again, which may have no guard.
    pool = loky.ProcessPoolExecutor(workers, initializer=_start_worker, initargs=setup)
    try:
        running: deque[Future[Tokenized]] = deque()
        for task in chain([following], tasks):
            running.append(pool.submit(_work, task))
            if len(running) > 2 * workers:
                yield running.popleft().result()
        yield from (future.result() for future in running)
    except loky.BrokenProcessPool:
        raise JaxLLMError("A process that was tokenizing the data ended. Did the machine run out of memory?") from None
    finally:
        pool.shutdown(kill_workers=True)


def _tasks(items: Iterator[tuple[int, Record | Block]]) -> Iterator[Task]:
    task: Task = []
    size = 0
    for number, item in items:
        task.append((number, item))
        size += len(item.text if isinstance(item, Block) else str(item.value)) + 32
        if size >= _TASK_SIZE:
            yield task
            task, size = [], 0
    if task:
        yield task


def _tokenize(task: Task, reader: Reader, names: list[Any]) -> Tokenized:
    parts, result = [np.empty(0, np.uint32)], Tokenized(np.empty(0, np.uint32), [])
    for number, item in task:
        place = (number, "" if isinstance(item, Block) else item.place)
        with blaming(spelled(names, place)):
            if isinstance(item, Block):
                parts.append(reader.block_ids(item).astype(np.uint32) | TRAINED)
                parts[-1][: 0 if item.before else 1] &= ~TRAINED
                result.sequences.append(Sequence(len(parts[-1]), item.is_last, can_split=True, place=place))
                continue
            reading = reader.read(item.value)
        if item.note:
            reading.notes.add(item.note)
        useful = [example for example in reading.examples if example.trained[1:].any()]
        offset = 0
        for example in useful:
            parts.append(flagged(example))
            can_split = example.turn is None and bool(example.trained[1:].all())
            result.sequences.append(
                Sequence(len(example.ids), is_whole=True, can_split=can_split, place=place, chat_offset=offset)
            )
            if example.turn is not None and reader.rules.group_chats:
                offset += len(example.ids)
        result.notes += [(note, place) for note in sorted(reading.notes) + [NOTHING_TO_TRAIN] * (not useful)]
        result.stops |= reading.stops
        result.inner_ids |= reading.inner_ids
    result.tokens = np.concatenate(parts)
    return result


_worker: tuple[Reader, list[str]]


def _start_worker(tokenizer_folder: str | None, rules: Rules, names: list[str], parent: int) -> None:
    global _worker
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first process handles Ctrl-C, and has given the warnings
    warnings.simplefilter("ignore")
    threading.Thread(target=_end_with_parent, args=(parent,), daemon=True).start()
    _worker = Reader(read_tokenizer(Path(tokenizer_folder)) if tokenizer_folder else None, rules), names


def _end_with_parent(parent: int) -> None:
    """loky's workers would outlive a process that was killed."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _work(task: Task) -> Tokenized:
    return _tokenize(task, *_worker)
