"""Turns tokens into text as they come, never splitting a character or showing part of a stop string."""

import codecs
import copy
from collections.abc import Sequence

from jaxllm.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_MAX_CONTEXT = 8
_LONGEST_REDECODED = 8  # pending tokens
_Utf8Decoder = codecs.getincrementaldecoder("utf-8")


class StopStrings:
    """Cuts text at the first of them, and holds back what may yet turn out to begin one."""

    def __init__(self, stop: Sequence[str]) -> None:
        self.stop = stop
        self.stopped = False
        self.held = ""

    def release(self, new: str) -> str:
        text = self.held + new
        if (position := self.position_in(text)) is not None:
            self.stopped, self.held = True, ""
            return text[:position]
        starts = (
            start
            for stop in self.stop
            for start in range(max(len(text) - len(stop), 0), len(text))
            if stop.startswith(text[start:])
        )
        position = min(starts, default=len(text))
        self.held = text[position:]
        return text[:position]

    def finish(self) -> str:
        held, self.held = self.held, ""
        return held

    def position_in(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self.stop if stop in text), default=None)


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self._tokenizer = tokenizer
        self._stops = StopStrings(stop)
        # Some tokenizers drop a text's first space, so new tokens are decoded after the ones before them.
        self._context = self._whole_characters_at_end(prompt)
        self._pending: list[int] = []
        self._unfinished: _UnfinishedText | None = None

    @property
    def stopped(self) -> bool:
        return self._stops.stopped

    def push(self, token: int) -> str:
        """The text that is now certain. At a stop string, that is what came before it, and `stopped` is set."""
        self._pending.append(token)
        if self._unfinished and self._unfinished.stays_so(token):
            return ""
        text, stops = self._pending_text(), self._stops
        if text.endswith(_INCOMPLETE):
            if not self._unfinished and len(self._pending) >= _LONGEST_REDECODED:
                self._unfinished = _UnfinishedText(self._tokenizer, stops.stop, stops.held, self._pending)
            whole = text.rstrip(_INCOMPLETE)
            return stops.release(whole) if stops.position_in(stops.held + whole) is not None else ""
        self._context, self._pending = self._pending, []
        self._unfinished = None
        return stops.release(text)

    def fork(self) -> "TextStream":
        fork = copy.copy(self)
        fork._pending, fork._unfinished = self._pending.copy(), None
        fork._stops = copy.copy(self._stops)
        return fork

    def stop_at(self, stop: Sequence[str]) -> None:
        """Sets the stop strings for the text from here on."""
        self._stops.stop, self._unfinished = stop, None

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        return self._stops.release(self._pending_text()) + self._stops.finish()

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(self._context),
            self._tokenizer.decode(self._context + self._pending),
        )
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._pending)

    def _whole_characters_at_end(self, prompt: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CONTEXT + 1):
            tail = list(prompt[-count:])
            if max(tail) < self._tokenizer.vocab_size and _INCOMPLETE not in self._tokenizer.decode(tail):
                return tail
        return []


class _UnfinishedText:
    """Follows the bytes of pending text that ends in U+FFFD, so that a long run is not decoded anew for each token."""

    def __init__(self, tokenizer: Tokenizer, stop: Sequence[str], held: str, pending: list[int]) -> None:
        self._tokenizer, self._stop = tokenizer, stop
        self._kept = max(map(len, stop), default=1)
        self._recent = held  # the last characters, enough to hold a stop string
        self._has_stop = False
        self._characters = _Utf8Decoder("replace")
        self._byte_run: codecs.IncrementalDecoder | None = _Utf8Decoder("strict")  # None once the run has failed
        for token in pending:
            self.stays_so(token)

    def stays_so(self, token: int) -> bool:
        """Adds a token, and tells whether the text still ends in U+FFFD, with no stop string before that."""
        data = self._tokenizer.token_bytes(token)
        new = self._characters.decode(data)
        if self._is_in_failed_run(token, data):
            new = _INCOMPLETE
        self._recent = self._recent[-self._kept :] + new
        self._has_stop |= any(stop in self._recent for stop in self._stop)
        if self._has_stop and new.strip(_INCOMPLETE):  # only now can the text before the last U+FFFDs have changed
            self._has_stop = False
            return False
        partial_character, _ = self._characters.getstate()
        return bool(partial_character) or self._recent.endswith(_INCOMPLETE)

    def _is_in_failed_run(self, token: int, data: bytes) -> bool:
        if not self._tokenizer.fails_with_its_run(token):
            self._byte_run = _Utf8Decoder("strict")
        elif self._byte_run:
            try:
                self._byte_run.decode(data)
            except UnicodeDecodeError:
                self._byte_run = None
        return self._byte_run is None
