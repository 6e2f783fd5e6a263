"""PLaMo's `tokenizer.jsonl`: a unigram model with byte fallback.

The Unigram model of `tokenizers` cannot stand in for it, because that breaks ties the other way.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property

from etils.epath import Path

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import JaxLLMError
from jaxllm.files import read_text
from jaxllm.text.added_tokens import AddedToken, AddedTokens, that_fit
from jaxllm.text.guard import any_of

_MARKER = re.compile(r"<\|plamo:[^|\s]{0,64}\|>")
_CUT = "\uee00"  # the publisher's own mark for a cut, which is dropped from the input too
_SCORE_UNITS = 10_000
_UNCOVERED_SCORE = -10_000_000
_KINDS = ("NORMAL", "CONTROL", "UNKNOWN", "BYTE")

# Every prefix of a piece, to its score and id. A prefix that is no piece itself has an empty entry.
PrefixTable = dict[str, tuple[int, ...]]


class JsonlCodec:
    def __init__(
        self, path: Path, repeat_threshold: int | None, space_threshold: int | None, added: AddedTokens
    ) -> None:
        """Runs of one character, and of spaces, are cut from their neighbours once they reach a threshold."""
        self.prefix: list[int] = []
        self.suffix: list[int] = []
        self.special_tokens: dict[str, int] = {}
        self._pieces: PrefixTable = {}
        self._bytes: list[bytes] = []
        self._byte_ids: dict[int, int] = {}
        for id_, line in enumerate(read_text(path).rstrip("\n").split("\n")):
            try:
                self._add_row(id_, *parse_json(line)[:3])
            except (ValueError, TypeError, KeyError, AttributeError, OverflowError) as error:
                raise JaxLLMError(f"{path}, line {id_ + 1}: expected [piece, score, kind] ({error}).") from None
        if len(self._byte_ids) != 256:
            raise JaxLLMError(f"{path} has {len(self._byte_ids)} of the 256 BYTE pieces. Is it truncated?")
        self._added: dict[str, tuple[int, AddedToken]] = {}
        self.own_size = len(self._bytes)
        self.added = that_fit(added, self.token_id, self.own_size, path)
        for id_, token in self.added.items():
            self._add_token(id_, token)
        self.whole_tokens = self.special_tokens | {text: id_ for text, (id_, _) in self._added.items()}
        self._any_added = any_of(self._added)
        self._plain_added = any_of(self._added.keys() - self.special_tokens.keys())
        self.vocab_size = len(self._bytes)
        self._table = _with_prefixes(self._pieces)
        runs = [rf"(.)\1{{{repeat_threshold - 1},}}"] if repeat_threshold else []
        runs += [rf" {{{space_threshold},}}"] if space_threshold else []
        self._runs = re.compile("|".join(runs) or "(?!)")

    def encode(self, text: str) -> list[int]:
        return self._encode(text, self._table, self._any_added)

    def encode_parts(self, parts: Sequence[str | int]) -> list[int]:
        ids = []
        for part in self._stripped(parts):
            ids += [part] if isinstance(part, int) else self._encode(part, self._literal_table, self._plain_added)
        return ids

    def decode(self, ids: list[int]) -> str:
        return b"".join(self._bytes[id_] for id_ in ids).decode(errors="replace")

    def token_id(self, token: str) -> int | None:
        if token in self._added:
            return self._added[token][0]
        return self._pieces[token][1] if token in self._pieces else None

    def token_bytes(self, id_: int) -> bytes:
        return self._bytes[id_]

    def fails_with_its_run(self, id_: int) -> bool:
        return False

    def _add_row(self, id_: int, piece: str, score: float, kind: str = "NORMAL") -> None:
        if kind not in _KINDS:
            raise ValueError(f"kind {kind!r} is none of {', '.join(_KINDS)}")
        if kind == "BYTE":
            byte = int(piece.removeprefix("<0x").removesuffix(">"), 16)
            self._byte_ids[byte] = id_
            self._bytes.append(bytes([byte]))
            return
        self._pieces[piece] = (round(score * _SCORE_UNITS), id_)
        self._bytes.append(piece.encode())
        if kind != "NORMAL":
            self.special_tokens[piece] = id_

    def _add_token(self, id_: int, token: AddedToken) -> None:
        if token.content in self.special_tokens:  # configs list the file's own too
            return
        if id_ == len(self._bytes):
            self._bytes.append(token.content.encode())
        self._added[token.content] = (id_, token)
        if token.special:
            self.special_tokens[token.content] = id_

    def _encode(self, text: str, table: PrefixTable, added: re.Pattern[str]) -> list[int]:
        parts = [self._added[part][0] if at % 2 else part for at, part in enumerate(added.split(text))]
        ids = []
        for part in self._stripped(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            for segment in self._segments(part):
                ids += self._best_division(segment, table)
        return ids

    def _stripped(self, parts: Sequence[str | int]) -> Iterator[str | int]:
        """The parts without the whitespace that an added token beside them takes."""
        for before, part, after in zip([None, *parts], parts, [*parts[1:], None], strict=False):
            if isinstance(part, str):
                part = part.lstrip() if before in self.added and self.added[before].rstrip else part
                part = part.rstrip() if after in self.added and self.added[after].lstrip else part
            yield part

    @cached_property
    def _literal_table(self) -> PrefixTable:
        return self._table | dict.fromkeys(self.special_tokens, ())

    def _segments(self, text: str) -> Iterator[str]:
        for part in _MARKER.sub(_between_cuts, text).split(_CUT):
            yield from self._runs.sub(_between_cuts, part).split(_CUT)

    def _best_division(self, text: str, table: PrefixTable) -> list[int]:
        """Works from the end, so that among equal totals the longest first piece wins."""
        length, lookup = len(text), table.get
        totals = [0] * (length + 1)
        ends, ids = [0] * length, [0] * length
        for start in range(length - 1, -1, -1):
            end = best_end = start + 1
            best, best_id = totals[end] + _UNCOVERED_SCORE, -1
            while end <= length and (entry := lookup(text[start:end])) is not None:
                if entry and (total := entry[0] + totals[end]) >= best:
                    best, best_end, best_id = total, end, entry[1]
                end += 1
            totals[start], ends[start], ids[start] = best, best_end, best_id
        division, start = [], 0
        while start < length:
            if ids[start] >= 0:
                division.append(ids[start])
            else:
                division.extend(self._byte_ids[byte] for byte in text[start].encode())
            start = ends[start]
        return division


def _between_cuts(match: re.Match[str]) -> str:
    return _CUT + match[0] + _CUT


def _with_prefixes(pieces: PrefixTable) -> PrefixTable:
    table = dict(pieces)
    for piece in pieces:
        while (piece := piece[:-1]) and piece not in table:
            table[piece] = ()
    return table
