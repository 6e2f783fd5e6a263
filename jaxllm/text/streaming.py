"""Turns tokens into text as they come, never splitting a character or showing part of a stop string."""

from collections.abc import Sequence

from jaxllm.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_MAX_CONTEXT = 8


class TextStream:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        # Some tokenizers drop a text's first space, so new tokens are decoded after the ones before them.
        self._context = self._whole_characters_at_end(prompt)
        self._pending: list[int] = []
        self._held = ""  # text that may yet turn out to begin a stop string

    def push(self, token: int) -> str:
        """The text that is now certain. At a stop string, that is what came before it, and `stopped` is set."""
        self._pending.append(token)
        text = self._pending_text()
        if text.endswith(_INCOMPLETE):
            whole = text.rstrip(_INCOMPLETE)
            return self._release(whole) if self._stop_position(self._held + whole) is not None else ""
        self._context, self._pending = self._pending, []
        return self._release(text)

    def finish(self) -> str:
        """What was held back."""
        if self.stopped:
            return ""
        return self._release(self._pending_text()) + self._held

    def _pending_text(self) -> str:
        before, after = (
            self._tokenizer.decode(self._context),
            self._tokenizer.decode(self._context + self._pending),
        )
        return after[len(before) :] if after.startswith(before) else self._tokenizer.decode(self._pending)

    def _release(self, new: str) -> str:
        text = self._held + new
        if (position := self._stop_position(text)) is not None:
            self.stopped, self._held = True, ""
            return text[:position]
        starts = (
            start
            for stop in self._stop
            for start in range(max(len(text) - len(stop), 0), len(text))
            if stop.startswith(text[start:])
        )
        position = min(starts, default=len(text))
        self._held = text[position:]
        return text[:position]

    def _stop_position(self, text: str) -> int | None:
        return min((text.index(stop) for stop in self._stop if stop in text), default=None)

    def _whole_characters_at_end(self, prompt: Sequence[int]) -> list[int]:
        for count in range(1, _MAX_CONTEXT + 1):
            tail = list(prompt[-count:])
            if max(tail) < self._tokenizer.vocab_size and _INCOMPLETE not in self._tokenizer.decode(tail):
                return tail
        return []
