"""A JSONL file of results in the order of the prompts, which a later run can continue."""

import errno
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cached_property
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import JaxLLMError
from jaxllm.inference.jobs.prompts import RESULT_KEYS, Record

if TYPE_CHECKING:
    from jaxllm.checkpoints.source import Source

FORMAT_VERSION = 2  # of a line's settings. Those of version 1 do not state it.
_OPENING = b'{"settings": '
_DECIDING_OPTIONS = ("dtype", "window", "quantize", "kv_dtype", "image_tokens")


@dataclass(frozen=True)
class Settings:
    """All that decides a result besides its prompt. One file holds only results of the same settings."""

    model: str
    source: "Source"
    max_length: int
    chat: bool
    token_ids: bool
    loading: dict[str, Any]
    sampling: dict[str, Any]

    @cached_property
    def recorded(self) -> dict[str, Any]:
        from checkpoints_convert.contents import checksum
        from jaxllm.checkpoints.side_files import READ_FOR_GENERATING, READ_FOR_TEXT, side_files

        def digest(*parts: Any) -> str:
            return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]

        source, description = self.source, self.source.description
        texts = map(checksum, side_files(source.files, READ_FOR_TEXT))
        return self._given() | {
            "format_version": FORMAT_VERSION,
            "weights": source.short_fingerprint(),
            "token_ids": self.token_ids,
            "max_length": self.max_length,
            "config": digest(description.portable_config, description.spec.window),
            "generation_config": digest(*map(source.origin.side_json, READ_FOR_GENERATING)),
            "tokenizer": digest(*texts),
        }

    def fault_in(self, stored: dict[str, Any]) -> str | None:
        """Why a line with those settings does not belong with this run's."""
        version = stored.get("format_version", 1)
        if version not in (1, FORMAT_VERSION):
            return f"has format version {version}, and this jaxllm reads up to {FORMAT_VERSION} (upgrade it)"
        if version == 1 and self.source.stored:
            return "was made by a release that ignored this model's lm_head.weight"
        own = self.recorded if version > 1 else self._given() | {"weights": self.source.short_fingerprint(whole=False)}
        if keys := sorted(key for key in {*stored, *own} if stored.get(key) != own.get(key)):
            theirs, ours = (json.dumps({key: each.get(key) for key in keys}) for each in (stored, own))
            return f"was made with {theirs}, and this run has {ours}"
        return None

    def _given(self) -> dict[str, Any]:
        deciding = {name: self.loading[name] for name in _DECIDING_OPTIONS if name in self.loading}
        return {"model": self.model, "chat": self.chat} | deciding | self.sampling


@contextmanager
def open_results(path: Path, records: dict[str, Record], settings: Settings) -> Iterator["ResultFile"]:
    """A pipe, a terminal or another device is only written to."""
    from checkpoints_convert.locks import take_lock

    is_stdout = str(path) == "/dev/stdout"
    with ExitStack() as stack:
        try:
            if is_stdout:  # with several hosts, it has been moved to another descriptor
                file = stack.enter_context(FileIO(os.dup(sys.stdout.fileno()), "a"))
            else:
                file = stack.enter_context(FileIO(path, "a", opener=_open_without_waiting))
            results = ResultFile(path, file, settings)
            stored = Path(f"/dev/fd/{file.fileno()}") if is_stdout else path
            # The standard output may also be a job's log, with other text in it.
            if stored.is_file() and (not is_stdout or _opens_with_a_result(stored)):
                if not take_lock(file):
                    raise JaxLLMError(f"Another process is writing {path}. Wait for it, or choose another --output.")
                results.resume(stored, records)
        except OSError as error:
            reason = "nothing reads from it" if error.errno == errno.ENXIO else error.strerror
            raise JaxLLMError(f"Cannot write {path}: {reason}.") from None
        yield results


def _opens_with_a_result(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def _open_without_waiting(path: str, flags: int) -> int:
    descriptor = os.open(path, flags | os.O_NONBLOCK, 0o666)  # a named pipe would wait for its reader
    os.set_blocking(descriptor, True)
    return descriptor


class ResultFile:
    def __init__(self, path: Path, file: FileIO, settings: Settings) -> None:
        self._path, self._file, self._settings, self.done = path, file, settings, 0
        self._recorded = settings.recorded  # now, so that it describes the files that are about to be loaded

    def resume(self, stored: Path, records: dict[str, Record]) -> None:
        """Checks that the lines already there answer the first `records`, and counts them in `done`."""
        kept, prompts = 0, iter(records.values())
        with stored.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") and line.startswith(_OPENING[: len(line)]):
                    break  # torn by the interruption
                self._check(line, next(prompts, None))
                kept, self.done = kept + len(line), self.done + 1
        self._file.truncate(kept)

    def append(self, result: dict[str, Any]) -> None:
        line = json.dumps({"settings": self._recorded, **result}, ensure_ascii=False) + "\n"
        data = line.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise JaxLLMError(f"Cannot write {self._path}: {error.strerror}. Run again to go on.") from None

    def _check(self, line: bytes, record: Record | None) -> None:
        def inputs(entry: Record) -> str:
            return json.dumps({k: v for k, v in entry.items() if k not in (*RESULT_KEYS, "logprobs")}, sort_keys=True)

        try:
            result = parse_json(line)
            settings = dict(result["settings"])
        except (ValueError, KeyError, TypeError):
            fault: str | None = "is not a result of jaxllm's"
        else:
            fault = self._settings.fault_in(settings)
            if not fault and (record is None or inputs(result) != inputs(record)):
                fault = f"does not answer prompt {self.done + 1}"
        if fault:
            raise JaxLLMError(f"{self._path}, line {self.done + 1}, {fault}. To start anew, choose another --output.")
