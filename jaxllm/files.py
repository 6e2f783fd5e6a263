"""Reading the text files that people edit, whichever editor saved them."""

import codecs
import json
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxLLMError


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
        raise JaxLLMError(f"Cannot read {path}: {error.strerror}.") from None


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    """The JSON object in a file. An optional file that is absent reads as empty."""
    if optional and not path.exists():
        return {}
    try:
        value = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise JaxLLMError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(value, dict):
        raise JaxLLMError(f"{path} must hold a JSON object, not a {type(value).__name__}.")
    return value
