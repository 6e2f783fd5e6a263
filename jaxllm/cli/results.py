"""A JSONL file of results in the order of the prompts, which a later run can continue."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from io import FileIO
from pathlib import Path
from typing import Any

from jaxllm.cli.prompts import RESULT_KEYS, Record
from jaxllm.errors import JaxLLMError

_OPENING = b'{"settings": '


@contextmanager
def open_results(path: Path, records: dict[str, Record], settings: dict[str, Any]) -> Iterator["ResultFile"]:
    with ExitStack() as stack:
        try:
            file = stack.enter_context(path.open("ab", buffering=0))
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            results = ResultFile(path, file, records, settings)
        except BlockingIOError:
            raise JaxLLMError(f"Another process is writing {path}. Wait for it, or choose another --output.") from None
        except OSError as error:
            raise JaxLLMError(f"Cannot write {path}: {error.strerror}.") from None
        yield results


class ResultFile:
    def __init__(self, path: Path, file: FileIO, records: dict[str, Record], settings: dict[str, Any]) -> None:
        """Checks that the lines already there answer the first `records`, and counts them in `done`."""
        self._path, self._file, self._settings, self.done = path, file, settings, 0
        kept, prompts = 0, iter(records.values())
        with path.open("rb") as lines:
            for line in lines:
                if not line.endswith(b"\n") and line.startswith(_OPENING[: len(line)]):
                    break  # torn by the interruption
                self._check(line, next(prompts, None))
                kept, self.done = kept + len(line), self.done + 1
        file.truncate(kept)

    def append(self, result: dict[str, Any]) -> None:
        line = json.dumps({"settings": self._settings, **result}, ensure_ascii=False) + "\n"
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
            result = json.loads(line)
            settings = result["settings"]
        except (ValueError, KeyError, TypeError):
            fault = "is not a result of jaxllm's"
        else:
            if settings != self._settings:
                fault = f"was made with {json.dumps(settings)}, and this run has {json.dumps(self._settings)}"
            elif record is None or inputs(result) != inputs(record):
                fault = f"does not answer prompt {self.done + 1}"
            else:
                return
        raise JaxLLMError(f"{self._path}, line {self.done + 1}, {fault}. To start anew, choose another --output.")
