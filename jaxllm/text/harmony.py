"""Replies in gpt-oss's format, Harmony. One is a run of messages, and the header of each says what it holds."""

import re
from collections.abc import Callable
from contextlib import suppress

from jaxllm.text.calls import Call, read_json
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_formats import HARMONY
from jaxllm.text.reply_parser import ReplyParser, may_become

START = "<|start|>"
CHANNEL = "<|channel|>"
CONSTRAIN = "<|constrain|>"
BODY = "<|message|>"  # ends a header
END = "<|end|>"
NEXT = f"{END}{START}assistant"  # stands between two messages
_MARKERS = (END, START, CHANNEL, BODY, CONSTRAIN, *HARMONY.ends)
_OTHER_ROLE = re.compile(r"\s*<\|start\|>(?!assistant)")
_RECIPIENT = re.compile(r"\bto=(functions\.)?(\S.*?)\s*(?:<\||$)")
# What a header can hold. The model sometimes goes on to the body without ending the header.
_HEADER = re.compile(
    r"(\s|<\|channel\|>(analysis|commentary|final|\w*)|<\|(start|constrain)\|>\w*|to=[^\s<]*|json\b)*+"
)


def parser_for(form: ReplyForm, id_seed: object) -> ReplyParser:
    return (HarmonyParser if form.is_harmony else ReplyParser)(form, id_seed)


class HarmonyParser(ReplyParser):
    """A message to a function is a call. Of the others, those on the analysis channel are the thought.

    Any header may address a function, so each counts as an opened call.
    """

    def __init__(self, form: ReplyForm, id_seed: object) -> None:
        super().__init__(form, id_seed)
        self.opened = None if form.continues else ""
        self._header = ""  # of the message that is being read
        self._is_new_message = not form.continues
        self._has_thought = False

    @property
    def is_done(self) -> bool:
        """A model that goes on to write another role's turn has finished its own."""
        return super().is_done or bool(_OTHER_ROLE.match(self._header))

    def _opening(self) -> bool:
        """Reads a header. What does not look like one is text."""
        start = self._unread.lstrip()
        beginnings = (START, CHANNEL, BODY, "to=")
        if not start.startswith(beginnings):
            if may_become(start, beginnings) and not (self._is_last and not self._is_cut and start[:1] == "t"):
                return False
            return self._begin(self._answer, "", self._unread)
        header, is_whole, body = self._unread.partition(BODY)
        if END in header or (self._is_last and not is_whole):
            sound = _HEADER.match(header)
            assert sound
            header, body = sound[0], self._unread[sound.end() :]
        elif not is_whole:
            return False
        if self._tool_in(header):
            return self._begin(self._call, header, body)
        if f"{CHANNEL}analysis" not in header:
            return self._begin(self._answer, header, body)
        self._open_thought = ""
        return self._begin(self._thought, header, body)

    def _thought(self) -> bool:
        text, marker = self._take_body(_MARKERS, follows_another=self._has_thought)
        self._think(text)
        self._has_thought |= bool(text)
        return self._pass(marker)

    def _answer(self) -> bool:
        markers = () if self._form.is_verbatim and f"{CHANNEL}final" in self._header else _MARKERS
        text, marker = self._take_body(markers, follows_another=bool(self._last_said))
        self._say(text)
        return self._pass(marker)

    def _call(self) -> bool:
        if not (self._is_last or END in self._unread):
            return False
        name = self._tool_in(self._header)
        with suppress(ValueError, RecursionError):
            arguments, end = read_json(self._unread)
            if name in self._form.tools and isinstance(arguments, dict):
                self._add_call(Call(name, arguments))
                return self._begin(self._answer, "", self._unread[end:].lstrip())
        if not self._is_last or (self._is_cut and END not in self._unread):
            return False
        return self._begin(self._answer, "", self._unread)

    def _tool_in(self, header: str) -> str:
        """The name of the function that a header addresses, if any. A content type, such as json, may follow it."""
        recipient = _RECIPIENT.search(header)
        if not recipient:
            return ""
        is_function, words = recipient.groups()
        known = [name for name in self._form.tools if f"{words} ".startswith(f"{name} ")]
        return max(known, key=len, default=words.split()[0] if is_function else "")

    def _take_body(self, markers: tuple[str, ...], *, follows_another: bool) -> tuple[str, str]:
        """An empty line sets a message apart from an earlier one of its kind."""
        text, marker = self._take_until(markers)
        gap = "\n\n" if text and follows_another and self._is_new_message else ""
        self._is_new_message &= not text
        return gap + text, marker

    def _pass(self, marker: str) -> bool:
        """A message ends at its end marker, or where the next header begins. Any other marker in it is left out."""
        rest = self._unread.removeprefix(marker)
        if marker not in (END, START, CHANNEL):
            return bool(marker) and self._go(self._state, rest)
        self._open_thought = None
        self.opened = rest if marker == END else self._unread
        return self._go(self._opening, self.opened)

    def _begin(self, state: Callable[[], bool], header: str, body: str) -> bool:
        self._header = header
        self._is_new_message = True
        return self._go(state, body)
