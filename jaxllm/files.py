"""Reading the text files that people edit, whichever editor saved them, and finding the cache folder."""

import atexit
import codecs
import json
import os
import pathlib
import re
import shutil
import tempfile
import tomllib
from collections.abc import Iterator
from typing import Any

from etils.epath import Path

from checkpoints_convert.parsing import MAX_DEPTH, TOO_DEEP, parse_json, reworded, within_limits
from jaxllm.errors import JaxLLMError, blaming

JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_NOT_TEXT = (".csv", ".tsv", ".parquet", ".arrow", ".gz", ".zst", ".zip")
# As in a.b."c".d, which tomllib reads in quadratic time and memory.
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:\\.|[^"\\\n])*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def decode_text(data: bytes, origin: object) -> str:
    """UTF-8, or UTF-16 with a BOM, with every line ending as a newline."""
    utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise JaxLLMError(f"{origin}, line {line}: not UTF-8 (Shift_JIS or Windows-1252?). Save it as UTF-8.") from None
    if "\0" in text:
        raise JaxLLMError(f"{origin} holds NUL bytes (binary, or UTF-16 without a BOM?). Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path) -> str:
    try:
        return decode_text(path.read_bytes(), path)
    except OSError as error:
        raise JaxLLMError(f"Cannot read {path}: {error.strerror or error}.") from None


def read_lines(path: Path) -> dict[str, str]:
    """The lines that are not blank, each by the words that name it in an error."""
    # Not splitlines, which would also cut at characters such as U+2028.
    lines = enumerate(read_text(path).split("\n"), 1)
    return {f"{path}, line {number}": line for number, line in lines if line.strip()}


def parse_json_object(line: str) -> dict[str, Any]:
    try:
        value = parse_json(line)
    except json.JSONDecodeError as error:
        raise JaxLLMError(f"not valid JSON ({error.msg}). JSONL has one whole object on each line.") from None
    except ValueError as error:
        raise JaxLLMError(f"not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise JaxLLMError(f"expected a JSON object, not a {type(value).__name__}. JSONL has one on each line.")
    return value


def read_records(path: Path) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each line of a JSONL file, or any other file as one {"text": ...}, with the words that name it in an error."""
    if path.suffix.lower() in _NOT_TEXT:
        raise JaxLLMError(f"{path} is not plain text or JSONL. Convert it to one of them.")
    if path.suffix.lower() not in JSONL_SUFFIXES:
        yield str(path), {"text": read_text(path)}
        return
    for where, line in read_lines(path).items():
        with blaming(where):
            record = parse_json_object(line)
        yield where, record


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        value = parse_json(read_text(path))
    except ValueError as error:
        raise JaxLLMError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise JaxLLMError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value


def read_toml(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        if _DEEP_TOML_KEY.search(text):
            raise ValueError(TOO_DEEP)
        return within_limits(tomllib.loads(text))
    except RecursionError:
        raise JaxLLMError(f"{path} is not valid TOML: {TOO_DEEP}.") from None
    except ValueError as error:
        raise JaxLLMError(f"{path} is not valid TOML: {reworded(error)}.") from None


def cache_folder(name: str) -> pathlib.Path:
    """One of jaxllm's, in the user's cache folder. Raises OSError or RuntimeError if there can be none."""
    folder = pathlib.Path(os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache") / "jaxllm" / name
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def scratch_folder() -> Path:
    """A new folder, which is deleted when this process ends."""
    folder = tempfile.mkdtemp(prefix="jaxllm-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
