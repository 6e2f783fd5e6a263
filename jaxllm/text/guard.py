"""The guard against forged turns. The text of a special token in a message stays text.

A mark, which is a long secret number, is put inside such text to carry it through the chat template unrecognised.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import Any


def secret_word() -> str:
    """It has only digits, so that no filter of a template changes it."""
    return f"{secrets.randbelow(10**32):032d}"


def any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """A pattern of one group, which prefers the longest of the texts."""
    longest_first = sorted(texts, key=len, reverse=True)
    return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Guard:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.mark = secret_word()
        self._ids = special_tokens

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return any_of(self._ids)

    def hidden(self, value: Any) -> Any:
        """A copy of some JSON data, with every special token's text marked."""
        if isinstance(value, str):
            return self.pattern.sub(self._marked, value)
        if isinstance(value, Mapping):
            return {self.hidden_name(key): self.hidden(item) for key, item in value.items()}
        return [self.hidden(item) for item in value] if isinstance(value, list | tuple) else value

    def hidden_name(self, name: str) -> str:
        """A template goes by keys and roles, so a plain word among them stays as it is."""
        return name if name.isidentifier() else self.hidden(name)

    def hidden_except(self, text: str, shown: Collection[str]) -> str:
        """The template may cut out what lies between two `shown` markers, so no half of a token may wait before one."""
        pieces = any_of(shown).split(text)
        for at in range(0, len(pieces), 2):
            is_unfinished = at + 1 < len(pieces) and pieces[at].rstrip().endswith(self._beginnings)
            pieces[at] = self.hidden(pieces[at])
            if is_unfinished:
                visible = pieces[at].rstrip()
                pieces[at] = visible + self.mark + pieces[at][len(visible) :]
        return "".join(pieces)

    def parts(self, rendered: str) -> list[str | int]:
        """The ids of the special tokens that the template wrote, and the text between them without its marks."""
        parts: list[str | int] = []
        end = 0
        for match in self.pattern.finditer(rendered):
            if len(match[0]) > 1 or not rendered.endswith(self.mark, 0, match.start()):
                parts += [self.unmarked(rendered[end : match.start()]), self._ids[match[0]]]
                end = match.end()
        return [*parts, self.unmarked(rendered[end:])]

    def unmarked(self, text: str) -> str:
        return text.replace(self.mark, "")

    def _marked(self, match: re.Match[str]) -> str:
        first, rest = match[0][0], match[0][1:]
        return first + self.mark + self.hidden(rest) if rest else self.mark + first

    @cached_property
    def _beginnings(self) -> tuple[str, ...]:
        return tuple({token[:end] for token in self._ids for end in range(1, len(token))})
