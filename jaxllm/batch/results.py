"""A JSONL file of results in the order of the prompts, which a later run can continue."""

import errno
import json
import os
import stat
import sys
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from functools import partial
from io import FileIO
from pathlib import Path
from typing import Any

from checkpoints_convert.locks import locked
from checkpoints_convert.parsing import parse_json
from jaxllm.batch.prompts import RESULT_KEYS
from jaxllm.batch.settings import FORMAT_VERSION, Settings
from jaxllm.engine.sequence import Completion
from jaxllm.errors import JaxLLMError
from jaxllm.requests.records import CHAT_CONTENT_KEYS, RECORD_KEYS, Record

_OPENING = b'{"settings": '
# A result has these only if they hold something. If its record has such a key of its own, they get a prefix.
_OPTIONAL_KEYS = ("reasoning", "tool_calls", "choices")
_PREFIX = "reply_"
# The first release copied any other key to the result, whatever it asked for.
_FIRST_KEYS = {"prompt", "messages", "max_new_tokens", "temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
_FIRST_KEYS |= {"seed", "stop", "ignore_eos", "logprobs"}


def result_of(record: Record, reply: Completion | list[Completion]) -> dict[str, Any]:
    """The record with its reply. Of several, the first is there too, so that every result has a `text`."""

    def fields(completion: Completion) -> dict[str, Any]:
        return {key: value for key, value in asdict(completion).items() if value or key not in _OPTIONAL_KEYS}

    own = fields(reply[0]) | {"choices": list(map(fields, reply))} if isinstance(reply, list) else fields(reply)
    return record | {_PREFIX * (key in _OPTIONAL_KEYS and key in record) + key: value for key, value in own.items()}


@contextmanager
def open_results(
    path: Path, records: dict[str, Record], settings: Settings, source: Path | None
) -> Iterator["ResultFile"]:
    """A pipe, a terminal or another device is only written to. `source` is the prompt file, if there is one."""
    is_stdout = str(path) == "/dev/stdout"
    with ExitStack() as stack:
        try:
            if is_stdout:  # with several hosts, it has been moved to another descriptor
                file = stack.enter_context(FileIO(os.dup(sys.stdout.fileno()), "a"))
            else:
                file = stack.enter_context(FileIO(path, "a", opener=partial(_open_like, source)))
            results = ResultFile(path, file, settings)
            stored = Path(f"/dev/fd/{file.fileno()}") if is_stdout else path
            # The standard output may also be a job's log, with other text in it.
            if stored.is_file() and (not is_stdout or _opens_with_a_result(stored)):
                if not stack.enter_context(locked(file, stored)):
                    raise JaxLLMError(f"Another process is writing {path}. Wait for it, or choose another --output.")
                results.resume(stored, records)
        except OSError as error:
            reason = "nothing reads from it" if error.errno == errno.ENXIO else error.strerror
            raise JaxLLMError(f"Cannot write {path}: {reason}.") from None
        yield results


def begins_in_old_format(path: Path) -> bool:
    """Whether an earlier release wrote the file's first result."""
    try:
        if not path.is_file():
            return False
        with path.open("rb") as file:
            return parse_json(file.readline())["settings"].get("format_version", 1) < FORMAT_VERSION
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return False


def _answers(result: Record, record: Record, settings: dict[str, Any]) -> bool:
    """Since an earlier release, a record may have had to lose or rename a note that is now an option, or refused."""
    keys, version = result.keys() | record.keys(), settings.get("format_version", 1)
    if version < FORMAT_VERSION:
        is_plain = isinstance(result.get("prompt"), str) and not settings.get("chat")
        followed = {*RECORD_KEYS, "picture_digests"}.difference(CHAT_CONTENT_KEYS if is_plain else ())
        keys &= (followed if version > 1 else _FIRST_KEYS) | (result.keys() & record.keys())
    # The reply's log-probabilities take the place of the option that asked for them.
    if version == FORMAT_VERSION and record.get("logprobs") is not None and result.get("logprobs") is None:
        return False
    keys -= {*RESULT_KEYS, "logprobs", *(_PREFIX * (key in record) + key for key in _OPTIONAL_KEYS)}

    def spelled(entry: Record, key: str) -> str:
        # A reply follows the order of a schema's keys.
        return json.dumps(entry.get(key), sort_keys=key not in ("json_schema", "response_format", "tools"))

    return all(spelled(result, key) == spelled(record, key) for key in keys)


def _opens_with_a_result(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_OPENING)) == _OPENING


def _open_like(source: Path | None, path: str, flags: int) -> int:
    """Results hold their prompts, so a new file is closed to whomever the prompt file is closed."""
    mode = 0o666
    if source and source.is_file():
        prompts, folder = source.stat(), Path(path).resolve().parent.stat()
        group = folder.st_gid if folder.st_mode & stat.S_ISGID else os.getegid()
        others = prompts.st_mode & 0o006
        mode = 0o600 | others | (prompts.st_mode & 0o060 if group == prompts.st_gid else others << 3)
    descriptor = os.open(path, flags | os.O_NONBLOCK, mode)  # a named pipe would wait for its reader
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
        # As ASCII, a reply cannot control a terminal.
        line = json.dumps({"settings": self._recorded, **result}, ensure_ascii=self._file.isatty()) + "\n"
        data = line.encode(errors="backslashreplace")  # which spells a lone surrogate as JSON does
        try:
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise JaxLLMError(f"Cannot write {self._path}: {error.strerror}. Run again to go on.") from None

    def _check(self, line: bytes, record: Record | None) -> None:
        try:
            result = parse_json(line)
            settings = dict(result["settings"])
        except (ValueError, KeyError, TypeError):
            fault: str | None = "is not a result of jaxllm's"
        else:
            fault = self._settings.fault_in(settings)
            if not fault and (record is None or not _answers(result, record, settings)):
                fault = f"does not answer prompt {self.done + 1}"
        if fault:
            raise JaxLLMError(f"{self._path}, line {self.done + 1}, {fault}. To start anew, choose another --output.")
        if "format_version" not in settings and (ignored := RECORD_KEYS.intersection(record or ()) - _FIRST_KEYS):
            keys = ", ".join(sorted(ignored))
            warnings.warn(f"{self._path} keeps results of a release that ignored their prompts' {keys}.", stacklevel=1)
