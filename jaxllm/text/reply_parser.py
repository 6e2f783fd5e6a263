"""Splits a reply into its thought, its text and its tool calls, as it comes. No piece shows part of a marker."""

import copy
import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, Self

from jaxllm.text.calls import SPELLED, Call, has_begun_head, has_reached_name, may_begin_call, read_call
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_formats import ReplyFormat

# {"id": ..., "type": "function", "function": {"name": ..., "arguments": {...}}}, as a chat's history takes it
ToolCall = dict[str, Any]
_BEFORE_A_MENTION = (" ", "`", '"', "'", "「")


@dataclass
class Delta:
    """What is new in a reply. A tool call comes whole."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.tool_calls)


def joined(deltas: Iterable[Delta]) -> Delta:
    deltas = list(deltas)
    calls = [call for delta in deltas for call in delta.tool_calls]
    return Delta("".join(delta.text for delta in deltas), "".join(delta.reasoning for delta in deltas), calls)


def may_become(text: str, markers: Iterable[str]) -> bool:
    return any(marker.startswith(text) for marker in markers)


@lru_cache(maxsize=256)
def _finder(markers: tuple[str, ...], *, is_last: bool) -> re.Pattern[str]:
    """Finds the first of the markers. Until the reply ends, it prefers an end of the text that may grow into one."""
    begun = {re.escape(marker[:end]) for marker in markers for end in range(1, len(marker))}
    whole = map(re.escape, sorted(markers, key=len, reverse=True))
    unfinished = [] if is_last or not begun else [rf"(?:{'|'.join(begun)})\Z"]
    return re.compile("|".join([*unfinished, f"(?P<marker>{'|'.join(whole) or '(?!)'})", r"\Z"]))


class ReplyParser:
    """Each state is a method that consumes what it can of `_unread`, and tells whether it has moved to another state.

    A marker that is a special token counts wherever it stands. A model may also just mention one such as `<think>`.
    """

    def __init__(self, form: ReplyForm, id_seed: object) -> None:
        """The ids of calls come from `id_seed`, so that they are the same on every host."""
        self.call_count = 0
        self.opened: str | None = None  # if the last piece opened a call, its text so far
        self._form = form
        self._id_seed = id_seed
        self._unread = ""
        self._new = Delta()
        self._is_last = False
        self._is_cut = False
        self._trims = form.starts_in_thought  # whether the whitespace that comes next only follows a marker
        self._last_said = ""  # character of the text
        self._has_mention = False  # of a marker
        self._is_in_code = False  # after an odd number of backticks
        self._open_thought: str | None = "" if form.starts_in_thought else None  # its text so far
        self._drafts: tuple[Call, ...] = ()  # calls in a thought, which count only if the reply ends with them
        self._draft_text = ""  # until it is sure to be part of the thought
        self._call_opening = ""  # of the call that is being read
        self._searched = 0  # so much of that call has no end in it
        self._state: Callable[[], bool] = self._opening
        if form.starts_in_thought or form.continues:
            self._state = self._thought if form.starts_in_thought else self._answer

    @property
    def is_done(self) -> bool:
        is_unclosed = self._state == self._after_call and bool(self._calls.closing)
        return self._form.one_call and self.call_count > 0 and not is_unclosed

    @property
    def is_thinking(self) -> bool:
        return self._open_thought is not None

    def push(self, text: str, *, last: bool = False, cut: bool = False) -> Delta:
        """With `cut`, the reply ends although the model has not ended it."""
        self._unread += text
        self._new = Delta()
        self._is_last, self._is_cut = last, cut
        self.opened = None
        while not self.is_done and self._state():
            pass
        if last:
            self._finish()
        new = self._new
        return Delta(new.text.replace(SPELLED, ""), new.reasoning.replace(SPELLED, ""), new.tool_calls)

    def fork(self) -> Self:
        fork = copy.copy(self)
        fork._state = getattr(fork, self._state.__name__)
        return fork

    def _opening(self) -> bool:
        """Before the first word of the answer."""
        form, start = self._form, self._unread.lstrip()
        if form.thought:
            opener, closer = form.thought
            if start.startswith(opener):
                return self._begin_thought(start.removeprefix(opener))
            if start.startswith(closer):
                return self._go(self._opening, start.removeprefix(closer), trim=True)
            label = form.thought_label + "\n" if form.thought_label else opener  # the model may leave out the opener
            if start.startswith(label):
                return self._begin_thought(start)
            if may_become(start, (opener, closer, label)) and not self._is_last:
                return False
        if form.calls and form.calls.may_be_bare:
            if has_reached_name(start, form.calls):
                return self._begin_call("", start)
            if may_begin_call(start, form.calls) and not self._is_last:
                return False
        return self._go(self._answer, self._unread, trim=self._trims)

    def _label(self) -> bool:
        label = self._form.thought_label
        if label.startswith(self._unread) and not self._is_last:
            return False
        return self._go(self._thought, self._unread.removeprefix(label), trim=True)

    def _thought(self) -> bool:
        assert self._form.thought
        closer, calls = self._form.thought[1], self._form.calls
        text, marker = self._take_until((closer, *self._call_markers, *self._special), trims_end=True)
        self._think(text)
        rest = self._unread.lstrip().removeprefix(marker)
        if marker == closer:
            self._open_thought = None
            self._drafts = self._drafts if self._draft_text else ()
            return self._go(self._answer if self._last_said else self._opening, rest, trim=not self._last_said)
        if calls and marker == calls.opening:
            if self._is_special(marker) or has_begun_head(rest, calls):
                self._open_thought = None if calls.call_ends_thought else self._open_thought
                return self._begin_call(self._unread.removesuffix(rest), rest)
            if may_begin_call(rest, calls) and not self._is_last:
                return False
        if marker and not self._is_special(marker):
            self._think(self._unread.removesuffix(rest))
        return bool(marker) and self._go(self._thought, rest)

    def _answer(self) -> bool:
        form = self._form
        head_marker = form.calls.head_marker if form.calls else ""
        markers = (*(form.thought or ()), *self._call_markers, *self._special, *filter(None, [head_marker]))
        if form.is_verbatim:  # its grammar has either calls or this text
            markers = () if self._last_said else self._call_markers[:1]
        text, marker = self._take_until(markers, trims_end=bool(form.calls and markers))
        self._say(text)
        if not marker:
            return False
        space, _, rest = self._unread.partition(marker)
        if form.is_verbatim and self._last_said:
            return True
        if form.calls and marker in (form.calls.opening, head_marker):
            is_quoted = (self._last_said + space).endswith(_BEFORE_A_MENTION) and not self._is_special(marker)
            if marker == head_marker and not is_quoted:
                return self._begin_call(space, marker + rest)
            if marker != head_marker and (not is_quoted or has_begun_head(rest, form.calls)):
                return self._begin_call(space + marker, rest)
            if marker != head_marker and may_begin_call(rest, form.calls) and not self._is_last:
                return False
        self._say(space)
        if self._is_mention(marker):
            self._has_mention = True
            self._say(marker)
        elif form.thought and marker == form.thought[0]:
            return self._begin_thought(rest)
        return self._go(self._answer, rest, trim=not self._last_said)

    def _call(self) -> bool:
        """`_unread` follows an opening, or an earlier call that shares it."""
        calls = self._calls
        end = calls.closing if calls.separator is None else calls.tails[0]
        has_end = end in self._unread[max(self._searched - len(end), 0) :]
        self._searched = len(self._unread)
        if (has_end or self._is_last) and (found := read_call(self._unread, calls, self._form.tools)):
            call, length = found
            if self.is_thinking:
                self._drafts = (*(self._drafts if self._draft_text else ()), call)
                self._draft_text += self._call_opening + self._unread[:length]
            else:
                self._add_call(call)
            self._call_opening = ""
            return self._go(self._after_call, self._unread[length:])
        return self._is_last and self._give_up_call()

    def _after_call(self) -> bool:
        calls, rest = self._calls, self._unread.lstrip()
        if calls.closing and rest.startswith(calls.closing):
            rest = rest.removeprefix(calls.closing)
            self._draft_text += self._unread.removesuffix(rest) if self.is_thinking else ""
            return self._resume(rest)
        if calls.separator is not None and has_reached_name(rest, calls):
            return self._go(self._call, self._unread)
        if calls.closing.startswith(rest) or (calls.separator is not None and may_begin_call(rest, calls)):
            return False
        return self._resume(self._unread)

    def _give_up_call(self) -> bool:
        """The reply has ended. A call that was cut short is left out, and anything else was never one."""
        has_left_thought = self.is_thinking and self._form.thought and self._form.thought[1] in self._unread
        is_marked = self._call_opening or self.call_count or not self._form.is_verbatim
        if self._is_cut and is_marked and may_begin_call(self._unread, self._calls) and not has_left_thought:
            return False
        if not self._is_special(self._call_opening.strip()):
            self._has_mention = True
            passed = 0 if self._call_opening.strip() else 1  # or the same text would open a call again
            (self._think if self.is_thinking else self._say)(self._call_opening + self._unread[:passed])
            return self._resume(self._unread[passed:])
        return self._resume(self._unread)

    def _finish(self) -> None:
        """A model may end its reply without closing its thought. That then holds its calls, or else its answer."""
        drafts, self._drafts = self._drafts, ()
        if drafts and not self._is_cut:
            self._draft_text = ""
            for call in drafts:
                self._add_call(call)
        self._drop_drafts()
        if self._open_thought and not (self._is_cut or self.call_count):
            self._say("\n\n" * bool(self._last_said) + self._open_thought.strip())

    @property
    def _calls(self) -> ReplyFormat:
        assert self._form.calls
        return self._form.calls

    @property
    def _call_markers(self) -> tuple[str, ...]:
        calls = self._form.calls
        if not calls:
            return ()
        return (calls.opening, calls.closing) if calls.closing.startswith("<") else (calls.opening,)

    @property
    def _special(self) -> tuple[str, ...]:
        """Without tools, the markers of a call are left for the user to read."""
        return tuple(self._form.special_tokens) if self._form.calls else ()

    def _is_special(self, marker: str) -> bool:
        return marker.startswith(tuple(self._form.special_tokens))

    def _is_mention(self, marker: str) -> bool:
        """A plain marker in the answer is text if it stands in a sentence or in code, or follows one that does."""
        if self.call_count and marker == self._calls.closing:
            return False
        before = self._last_said
        is_in_sentence = before in _BEFORE_A_MENTION or (before.isalpha() and not before.isascii())  # as in Japanese
        return (is_in_sentence or self._is_in_code or self._has_mention) and not self._is_special(marker)

    def _take_until(self, markers: tuple[str, ...], *, trims_end: bool = False) -> tuple[str, str]:
        """Takes the text that is sure to lie before any of the markers, and gives the one that follows, if any.

        With `trims_end`, whitespace before a marker is left unread.
        """
        unread = self._unread.lstrip() if self._trims else self._unread
        found = _finder(markers, is_last=False).search(unread)
        assert found
        if self._is_last and not (self._is_cut and self._is_special(found[0])):  # half of a marker is left out
            found = _finder(markers, is_last=True).search(unread)
            assert found
        text, marker = unread[: found.start()], found["marker"] or ""
        if trims_end and (marker or not self._is_last or self.call_count or self.is_thinking):
            text = text.rstrip()
        self._unread = unread[len(text) :]
        self._trims &= not text
        return text, marker

    def _begin_thought(self, rest: str) -> bool:
        self._open_thought = ""
        return self._go(self._label, rest)

    def _begin_call(self, opening: str, rest: str) -> bool:
        self._call_opening = opening
        self.opened = opening.strip() + rest
        return self._go(self._call, rest)

    def _resume(self, rest: str) -> bool:
        if self.is_thinking:
            return self._go(self._thought, rest)
        return self._go(self._answer, rest, trim=not self._last_said)

    def _think(self, text: str) -> None:
        if text:
            text, self._draft_text = self._draft_text + text, ""
            self._new.reasoning += text
            self._open_thought = (self._open_thought or "") + text

    def _say(self, text: str) -> None:
        if text:
            self._drop_drafts()
            self._new.text += text
            self._last_said = text[-1]
            self._is_in_code ^= text.count("`") % 2 == 1

    def _drop_drafts(self) -> None:
        self._new.reasoning += self._draft_text
        self._drafts, self._draft_text = (), ""

    def _add_call(self, call: Call) -> None:
        self._drop_drafts()
        if self._form.one_call and self.call_count:
            return
        digest = hashlib.sha256(repr((self._id_seed, self.call_count)).encode()).hexdigest()
        id_ = self._calls.id_pattern.format(digest)
        self._new.tool_calls.append({"id": id_, "type": "function", "function": call._asdict()})
        self.call_count += 1

    def _go(self, state: Callable[[], bool], unread: str, *, trim: bool = False) -> bool:
        self._state = state
        self._unread = unread
        self._trims = trim
        self._searched = 0
        return True
