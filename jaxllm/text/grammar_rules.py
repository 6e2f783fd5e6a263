"""The pieces of a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.text.tokenizer import Tokenizer

MAX_GRAMMAR_LENGTH = 2**21  # characters
# With free whitespace, a weak model can write nothing else until its tokens run out.
_ONE_LINE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def json_rule(schema: Any) -> str:
    if isinstance(schema, dict) and schema.get("x-guidance") != {"whitespace_flexible": True}:
        schema = schema | {"x-guidance": _ONE_LINE}
    return f"%json {json.dumps(schema)}"


class Rules:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.lines: list[str] = []
        self._tokenizer = tokenizer
        self._length = 0

    def add(self, body: str, *, name: str = "rule", attributes: str = "") -> str:
        """Gives the new rule's name. One in capitals is a single token of the grammar."""
        name += f"_{len(self.lines)}"
        self.define(name + attributes, body)
        return name

    def declare(self) -> str:
        """The name for a rule that may refer to itself. `define` gives it its body."""
        self.lines.append("")
        return f"rule_{len(self.lines) - 1}"

    def define(self, name: str, body: str) -> None:
        self.lines.append(f"{name}: {body}")
        self._length += len(self.lines[-1])
        if self._length > MAX_GRAMMAR_LENGTH:  # a tool's rules can repeat its schema many times over
            raise JaxLLMError(
                f"The schemas make a grammar of over {MAX_GRAMMAR_LENGTH:,} characters, which is the limit."
            )

    def marker(self, text: str) -> str:
        """Text in which a special token stands for that token."""
        parts = self._tokenizer.guard.parts(text)
        return " ".join(f"<[{part}]>" if isinstance(part, int) else literal(part) for part in parts)

    def spaced(self, text: str) -> str:
        """As `marker`, with optional whitespace where it has any, and after a brace."""
        return f" {self.space} ".join(map(self.marker, re.split(r"\s+|(?<=\{)", text)))

    @cached_property
    def space(self) -> str:
        return self.add(r"/[ \n]/", name="SPACE") + "?"

    def text_without(self, *markers: str, length: str = "*") -> str:
        """Plain tokens could spell a marker too. `length` is a regex's count for the characters."""
        spelled = "|".join("".join(f"\\x{{{ord(character):x}}}" for character in marker) for marker in markers)
        return self.add(f"/(?s:.{length})/ & ~/(?s:.*({spelled}).*)/", name="TEXT")

    def text_through(self, marker: str, length: str = "*", without: Sequence[str] = ()) -> str:
        if self.is_special(marker):
            return f"{self.text_without(marker, *without, length=length)} {self.marker(marker)}"
        text = self.text_without(marker.lstrip(), *without, length=length)
        return self.add(f"{text} {literal(marker)}", attributes="[lazy]")

    def is_special(self, marker: str) -> bool:
        """Whether it begins with a special token."""
        return bool(self._tokenizer.guard.pattern.match(marker))


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""
