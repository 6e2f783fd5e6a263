"""Reading a data file of any kind as records, a little at a time."""

import bz2
import codecs
import csv
import gzip
import io
import itertools
import json
import lzma
import re
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import IO, Any, NamedTuple

from etils.epath import Path

from checkpoints_convert.parsing import TOO_DEEP, parse_json, reworded, within_limits
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError, brief, optional_import
from jaxllm.files import JSONL_SUFFIXES

_DECOMPRESSORS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_TABLES = (".parquet", ".arrow")
_SPREADSHEETS = (".csv", ".tsv")
_UNREAD = (".zst", ".zip", ".tar", ".tgz", ".xlsx", ".xls", ".pdf", ".docx")
_PIECE = 2**16  # characters that are read at once
_ROWS_AT_ONCE = 256
_UNDECODED = re.compile("[\0\udc80-\udcff]")
_LONGEST_CELL = 2**31 - 1


class Record(NamedTuple):
    place: str  # its line or row
    value: dict[str, Any] | str  # a string is JSON, which is left for the process that tokenizes it to parse


def kind_of(path: Path) -> str:
    """The suffix that tells how a file is laid out, which may come before that of its compression."""
    name = path.with_suffix("") if path.suffix.lower() in _DECOMPRESSORS else path
    return name.suffix.lower()


def holds_records(path: Path) -> bool:
    """Any other file is one document of text."""
    return kind_of(path) in (*JSONL_SUFFIXES, *_TABLES, *_SPREADSHEETS)


def read_records(path: Path, encoding: str | None = None) -> Iterator[Record]:
    if kind_of(path) in _TABLES:
        yield from _table_rows(path)
    elif kind_of(path) in _SPREADSHEETS:
        yield from _spreadsheet_rows(path, _lines(text_pieces(path, encoding)))
    else:
        yield from _json_values(path, text_pieces(path, encoding))


def text_pieces(path: Path, encoding: str | None = None) -> Iterator[str]:
    """The text of a file, with every line ending as a newline. It is UTF-8, or UTF-16 with a BOM, unless named."""
    if kind_of(path) in _UNREAD:
        raise JaxLLMError(f"{path} is not read. Unpack it, or save it as text, JSONL, JSON, CSV or Parquet.")
    line = 1
    with _opened(path) as file:
        opening = file.read(3)
        file.seek(0)
        by_bom = "utf-16" if opening.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else None
        codec = by_bom or ("utf-8-sig" if opening == codecs.BOM_UTF8 else encoding or "utf-8")
        text = io.TextIOWrapper(file, codec, errors="surrogateescape")
        while piece := text.read(_PIECE):
            if fault := _UNDECODED.search(piece):
                raise _not_text(path, line + piece.count("\n", 0, fault.start()), fault[0], encoding)
            line += piece.count("\n")
            yield piece


@contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    with as_refusals(f"read {path}"), path.open("rb") as file:
        try:
            yield _DECOMPRESSORS.get(path.suffix.lower(), lambda same: same)(file)
        except (EOFError, zlib.error, lzma.LZMAError, UnicodeDecodeError) as error:
            raise JaxLLMError(f"{path} is damaged or cut short: {error}.") from None


def _not_text(path: Path, line: int, character: str, encoding: str | None) -> JaxLLMError:
    if character == "\0":
        return JaxLLMError(f"{path} holds NUL bytes (binary, or UTF-16 without a BOM?). Save it as UTF-8.")
    return JaxLLMError(
        f"{path}, line {line}: not {encoding or 'UTF-8 (Shift_JIS or Windows-1252?)'}. "
        "Save it as UTF-8, or name its encoding, as in --encoding cp932 or cp1252."
    )


def _lines(pieces: Iterator[str]) -> Iterator[str]:
    """Each keeps its newline. Unlike `splitlines`, this does not cut at characters such as U+2028."""
    unfinished: list[str] = []
    for piece in pieces:
        *whole, rest = piece.split("\n")
        for line in whole:
            yield "".join([*unfinished, line, "\n"])
            unfinished = []
        unfinished.append(rest)
    if last := "".join(unfinished):
        yield last


def _json_values(path: Path, pieces: Iterator[str]) -> Iterator[Record]:
    first = next(pieces, "")
    pieces = itertools.chain([first], pieces)
    if first.lstrip().startswith("["):
        yield from _JsonArray(path, pieces).items()
        return
    for number, line in enumerate(_lines(pieces), 1):
        if line.strip():
            yield Record(f"line {number}", line)


class _JsonArray:
    """The standard parser reads each item, so the file need never be held whole."""

    _SPACE = re.compile(r"\s*")

    def __init__(self, path: Path, pieces: Iterator[str]) -> None:
        self._path = path
        self._pieces = pieces
        self._text = ""
        self._at = 0
        self._line = 1

    def items(self) -> Iterator[Record]:
        self._take("[")
        for number in itertools.count(1):
            if self._next_character() == "]":
                break
            yield Record(f"line {self._line}, item {number}", self._object())
            if self._next_character() != "]":
                self._take(",")
        self._take("]")
        if self._next_character():
            raise self._fault("something follows the array. In JSONL, each line must be an object")

    def _object(self) -> dict[str, Any]:
        if self._next_character() != "{":
            raise self._fault("expected a JSON object")
        last_fault = None
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                self._advance(end)
                return within_limits(value)
            except json.JSONDecodeError as error:
                # An item that is only cut off fails elsewhere, or not at all, once more of it is read.
                fault = (error.msg, error.pos - self._at)
                is_real = fault == last_fault and not error.msg.startswith("Unterminated string")
                if is_real or not self._read_more():
                    self._advance(self._at + fault[1])
                    raise self._fault(error.msg) from None
                last_fault = fault
            except (ValueError, RecursionError) as error:
                raise self._fault(str(reworded(error)) if isinstance(error, ValueError) else TOO_DEEP) from None

    def _next_character(self) -> str:
        """Passes over whitespace. At the end of the file, there is none."""
        while True:
            self._advance(self._SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _take(self, expected: str) -> None:
        if self._next_character() != expected:
            raise self._fault(f"expected {expected!r}")
        self._at += 1

    def _read_more(self) -> bool:
        """Doubles what is held, so that a long item is not parsed again for each piece."""
        held = self._text[self._at :]
        more = "".join(itertools.islice(self._pieces, 1 + len(held) // _PIECE))
        self._text, self._at = held + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _fault(self, reason: str) -> JaxLLMError:
        return JaxLLMError(f"{self._path}, line {self._line}: not a valid JSON array ({reason}).")


def _spreadsheet_rows(path: Path, lines: Iterator[str]) -> Iterator[Record]:
    """Every cell stays text. Excel writes semicolons where a comma is the decimal sign, and may say so first."""
    numbered = ((number, line) for number, line in enumerate(lines) if line.strip(",;\t \n"))
    skipped, header = next(numbered, (0, ""))
    if stated := re.fullmatch(r'"?sep=(.)"?\s*', header):
        skipped, header = next(numbered, (0, ""))
    delimiter = stated[1] if stated else max("\t,;" if kind_of(path) == ".tsv" else ",;\t", key=header.count)
    csv.field_size_limit(_LONGEST_CELL)
    rows = csv.reader(itertools.chain([header], lines), delimiter=delimiter, strict=True)
    start = skipped + 1
    try:
        names = [name.strip() for name in next(rows, [])]
        if twice := [name for name in names if name and names.count(name) > 1]:
            raise csv.Error(f"two columns are named {brief(twice[0])}")
        start = skipped + rows.line_num + 1
        for cells in rows:
            if any(cell.strip() for cell in cells):
                if any(cells[len(names) :]) or any(names[len(cells) :]):
                    raise csv.Error(f"it has {len(cells)} cells, and the header has {len(names)}: {brief(names)}")
                yield Record(f"line {start}", SpreadsheetRow(zip(names, cells, strict=False)))
            start = skipped + rows.line_num + 1
    except csv.Error as error:
        raise JaxLLMError(f"{path}, line {start}: not valid CSV ({error}).") from None


class SpreadsheetRow(dict[str, Any]):
    """Its cells are all text, and its columns may be capitalised."""


def _table_rows(path: Path) -> Iterator[Record]:
    arrow = optional_import("pyarrow", "train")
    number = 0
    with _opened(path) as file:
        try:
            for batch in _table_batches(path, file):
                columns = arrow.struct(batch.schema)
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    yield Record(f"row {number + 1}", _as_written(row, columns))
                    number += 1
        except (arrow.ArrowException, KeyError, ValueError) as error:
            raise JaxLLMError(
                f"{path}, row {number + 1}: not a valid table ({error}). Was the file downloaded whole?"
            ) from None


def _as_written(value: Any, kind: Any) -> Any:
    """A table pads each object with null for the keys of the others, or else holds it as JSON in a string."""
    if getattr(kind, "extension_name", None) == "arrow.json" and isinstance(value, str):
        return parse_json(value)
    if isinstance(value, dict) and hasattr(kind, "field") and not hasattr(kind, "item_type"):
        return {key: _as_written(item, kind.field(key).type) for key, item in value.items() if item is not None}
    if isinstance(value, list) and hasattr(kind, "value_type") and value and isinstance(value[0], dict | list | str):
        return [_as_written(item, kind.value_type) for item in value]
    return value


def _table_batches(path: Path, file: IO[bytes]) -> Iterator[Any]:
    if kind_of(path) == ".parquet":
        table = optional_import("pyarrow.parquet", "train").ParquetFile(file, buffer_size=2**20, pre_buffer=False)
        return table.iter_batches(_ROWS_AT_ONCE, use_threads=False)
    ipc, is_stream = optional_import("pyarrow.ipc", "train"), file.read(6) != b"ARROW1"
    file.seek(0)
    if is_stream:
        return ipc.open_stream(file)
    table = ipc.open_file(file)
    return map(table.get_batch, range(table.num_record_batches))
