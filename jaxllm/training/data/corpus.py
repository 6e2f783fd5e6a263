"""The token store: all the tokens of some data files, in memory-mapped shards that are written once."""

import hashlib
import pathlib
import shutil
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
from etils.epath import Path
from jaxtyping import UInt32
from numpy.lib.recfunctions import repack_fields

from checkpoints_convert.contents import checksum
from checkpoints_convert.paths import in_bucket
from checkpoints_convert.watch import watch
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import READ_FOR_TEXT, side_files
from jaxllm.files import scratch_folder
from jaxllm.training.data.cache import Entry, Summary, cached, mapped
from jaxllm.training.data.examples import NOTHING_TO_TRAIN
from jaxllm.training.data.reader import Reader
from jaxllm.training.data.tokenizing import TRAINED, Place, Tokenized, spelled, tokenized

SHARD_TOKENS = 2**28
# A sequence is a document or an example, before any is split. `start` counts tokens over all the shards.
SEQUENCE = np.dtype(
    [("start", "<i8"), ("length", "<i8"), ("targets", "<i8"), ("can_split", "?"), ("chat_offset", "<i8")]
)
_DIGESTED = ["start", "length", "targets", "can_split"]  # stored runs depend on these fields and their order
_SEQUENCES = "sequences.bin"
_SECONDS_BETWEEN_LINES = 10


@dataclass(frozen=True)
class Tokens:
    shards: list[UInt32[np.ndarray, " tokens"]]  # all but the last have the same length

    def read(self, start: int, length: int) -> UInt32[np.ndarray, " length"]:
        shard, at = divmod(start, len(self.shards[0]))
        first = self.shards[shard][at : at + length]
        if len(first) == length:
            return first
        return np.concatenate([first, self.read(start + len(first), length - len(first))])


@dataclass(frozen=True)
class Corpus:
    files: list[Path]
    checksums: list[str]  # of each file's contents
    entry: Entry

    @classmethod
    def of(cls, files: list[Path], reader: Reader, tokenizer_folder: Path, root: pathlib.Path) -> "Corpus":
        """Tokenizes the files, unless the cache has them as they are now, for this tokenizer and these rules."""
        with as_refusals("read the data"), ExitStack() as watching:
            files = list(map(_readable_twice, files))
            for path in files:
                watching.enter_context(watch(path, "while it was being read")())
            texts = {path.name: checksum(path) for path in side_files(tokenizer_folder, READ_FOR_TEXT)}
            # A file's suffixes say how to read it. Its place and its time may differ by host.
            checksums = list(map(_checksum, files))
            key = [checksums, [path.suffixes[-2:] for path in files], texts, astuple(reader.rules)]
            build = partial(_write, files, reader, tokenizer_folder, watching)
            return cls(files, checksums, cached(root, key, files, build))

    @property
    def tokens(self) -> Tokens:
        return Tokens([mapped(path, "<u4") for path in sorted(self.entry.folder.glob("tokens-*.bin"))])

    @property
    def sequences(self) -> np.ndarray:
        return mapped(self.entry.folder / _SEQUENCES, SEQUENCE)

    @property
    def digest(self) -> str:
        """It covers the tokens, the targets and which examples are of one chat, and not how the files spell them."""
        return self.entry.summary["digest"]

    @property
    def stops(self) -> list[int | str]:
        return self.entry.summary["stops"]

    def notes(self) -> Iterator[str]:
        for note, (count, place) in self.entry.summary["notes"].items():
            yield self.note(count, note, place)

    def note(self, count: int, note: str, first: Place) -> str:
        return f"{count:,} of the examples {note} (first: {spelled(self.files, first)})."

    def first_longer_than(self, length: int, *, can_split: bool) -> Place:
        return next(place for own, place in self.entry.summary["longest"][can_split] if own > length)


def _readable_twice(path: Path) -> Path:
    """A pipe is copied to a file."""
    local = pathlib.Path(path)
    if in_bucket(path) or local.is_file() or not local.exists():
        return path
    copy = scratch_folder() / path.name
    with local.open("rb") as pipe, copy.open("wb") as file:
        shutil.copyfileobj(pipe, file)
    return copy


def _checksum(path: Path) -> str:
    with as_refusals(f"read {path}"), path.open("rb") as file:
        digest = hashlib.sha256()
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _write(
    files: list[Path], reader: Reader, tokenizer_folder: Path, watching: ExitStack, folder: pathlib.Path
) -> Summary:
    writer, last_line = _Writer(folder), time.monotonic()
    for part in tokenized(files, reader, tokenizer_folder):
        writer.add(part)
        if time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            print(f"Tokenizing {spelled(files, writer.place)}: {writer.written:,} tokens so far.", file=sys.stderr)
    watching.close()  # tokens of a file that has changed must not be kept under its old key
    return writer.summary()


class _Writer:
    def __init__(self, folder: pathlib.Path) -> None:
        self.written = 0
        self.place: Place = (0, "")
        self._folder = folder
        self._start = 0  # of the sequence that is being written
        # Stored runs depend on this order. "chats" is added only by a chat of several examples.
        self._digests = {"sequences": hashlib.sha256(), "tokens": hashlib.sha256()}
        self._notes: dict[str, tuple[int, Place]] = {}
        self._stops: set[int | str] = set()
        self._inner_ids: set[int] = set()
        # Each sequence that is longer than all before it, so that the first one past any length can be named.
        self._longest: tuple[list[tuple[int, Place]], ...] = ([], [])
        (folder / _SEQUENCES).touch()

    def add(self, part: Tokenized) -> None:
        for note, place in part.notes:
            self._count(note, place)
        self._stops |= part.stops
        self._inner_ids |= part.inner_ids
        targets_before = np.concatenate([[0], np.cumsum(part.tokens >= TRAINED)])
        entries, at = [], 0
        for length, is_whole, can_split, self.place, chat_offset in part.sequences:
            at += length
            if not is_whole:
                continue
            start, end = self._start, self.written + at
            self._start = end
            if end - start < 2:
                self._count(NOTHING_TO_TRAIN, self.place)
                continue
            targets = end - start - 1 if can_split else targets_before[at] - targets_before[at - length]
            entries.append((start, end - start, targets, can_split, chat_offset))
            if chat_offset:
                self._digests.setdefault("chats", hashlib.sha256()).update(f"{start} ".encode())
            longest = self._longest[can_split]
            if not longest or end - start > longest[-1][0]:
                longest.append((end - start, self.place))
        sequences = np.array(entries, SEQUENCE)
        self._append(_SEQUENCES, sequences)
        self._digests["sequences"].update(repack_fields(sequences[_DIGESTED]).tobytes())
        self._add_tokens(part.tokens.astype("<u4"))

    def summary(self) -> Summary:
        digest = hashlib.sha256(b"".join(part.digest() for part in self._digests.values())).hexdigest()
        stops = sorted(self._stops - self._inner_ids, key=str)
        return {"digest": digest, "notes": self._notes, "stops": stops, "longest": self._longest}

    def _add_tokens(self, tokens: np.ndarray) -> None:
        self._digests["tokens"].update(tokens.tobytes())
        while len(tokens):
            shard, at = divmod(self.written, SHARD_TOKENS)
            fitting, tokens = np.split(tokens, [SHARD_TOKENS - at])
            self._append(f"tokens-{shard:06d}.bin", fitting)
            self.written += len(fitting)

    def _append(self, name: str, values: np.ndarray) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(values.tobytes())

    def _count(self, note: str, place: Place) -> None:
        count, first = self._notes.get(note, (0, place))
        self._notes[note] = count + 1, first
