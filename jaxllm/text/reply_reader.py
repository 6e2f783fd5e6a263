"""From a reply's tokens to its thought, its text and its calls, and to the stop strings that end it."""

import copy
from collections.abc import Sequence

from jaxllm.text.calls import SPELLED
from jaxllm.text.guard import any_of
from jaxllm.text.harmony import parser_for
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_parser import Delta
from jaxllm.text.streaming import StopStrings, TextStream
from jaxllm.text.tokenizer import Tokenizer


class ReplyReader:
    """A stop string applies to the answer alone, unless it names a marker, as `</think>` does."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        form: ReplyForm,
        *,
        stop: Sequence[str] = (),
        min_tokens: int = 0,
        skip_special_tokens: bool = False,
        id_seed: object = 0,
    ) -> None:
        """Stop strings count only after `min_tokens`."""
        self.reasoning_tokens = 0
        self._parser = parser_for(form, id_seed) if form.thought or form.calls else None
        self._stream = TextStream(tokenizer, prompt, ())
        self._whole = StopStrings(())
        self._answer = StopStrings(())
        self._stop = stop
        self._marker_stops = [text for text in stop if _names_a_marker(text, form, tokenizer)]
        self._tokens_until_stops = min_tokens
        self._special_ids = tokenizer.special_ids
        self._skips = skip_special_tokens
        needed = [*form.special_tokens, *(text for each in stop for text in tokenizer.guard.pattern.findall(each))]
        self._kept_ids = {tokenizer.codec.special_tokens[text] for text in needed}
        self._special_text = any_of(form.special_tokens)
        self._longest_special = max(map(len, form.special_tokens), default=0)
        self._spelled = ""  # the end of the text since the last special token

    @property
    def stopped(self) -> bool:
        """Whether the text itself has ended the reply."""
        has_met_stop = self._stream.stopped or self._whole.stopped or self._answer.stopped
        return has_met_stop or bool(self._parser and self._parser.is_done)

    @property
    def call_count(self) -> int:
        return self._parser.call_count if self._parser else 0

    @property
    def opened_call(self) -> str | None:
        """If the last token opened a call, its text so far."""
        return self._parser.opened if self._parser else None

    def push(self, token: int | None, *, last: bool = False, cut: bool = False) -> Delta:
        """None stands for a stop id. With `cut`, the reply ends here although the model has not ended it."""
        if not self._tokens_until_stops:
            self._stream.stop_at(() if self._parser else self._stop)
            self._whole.stop = self._marker_stops
            self._answer.stop = self._stop
        self._tokens_until_stops -= 1
        is_special = token in self._special_ids
        is_skipped = is_special and self._skips and token not in self._kept_ids
        piece = "" if token is None or is_skipped else self._stream.push(token)
        piece += self._stream.finish() if last else ""
        if not self._parser:
            return Delta(piece)

        was_thinking = self._parser.is_thinking
        piece = self._whole.release(self._unlike_markers(piece, is_special=is_special and not is_skipped))
        piece += self._whole.finish() if last else ""
        is_stopped = self._whole.stopped
        delta = self._parser.push(piece, last=last or is_stopped, cut=cut or is_stopped)
        self.reasoning_tokens += token is not None and (was_thinking or self._parser.is_thinking)
        delta.text = self._answer.release(delta.text)
        if self._answer.stopped:
            return delta
        delta.text += self._answer.finish() if last or self.stopped or delta.tool_calls else ""
        return delta

    def fork(self) -> "ReplyReader":
        fork = copy.copy(self)
        fork._stream = self._stream.fork()
        fork._whole = copy.copy(self._whole)
        fork._answer = copy.copy(self._answer)
        fork._parser = self._parser and self._parser.fork()
        return fork

    def _unlike_markers(self, piece: str, *, is_special: bool) -> str:
        """A model that quotes a special token spells it in plain ones. That must not end a thought or make a call."""
        if is_special or not self._longest_special:
            self._spelled = ""
            return piece
        before = self._spelled
        self._spelled = (before + piece)[-self._longest_special :]
        ends = [match.end() - len(before) for match in self._special_text.finditer(before + piece)]
        for end in reversed(ends):
            if end > 0:
                piece = piece[: end - 1] + SPELLED + piece[end - 1 :]
        return piece


def _names_a_marker(text: str, form: ReplyForm, tokenizer: Tokenizer) -> bool:
    calls = (form.calls.opening, form.calls.closing) if form.calls else ()
    markers = [marker for marker in (*(form.thought or ()), *calls) if len(marker) > 1]
    return any(marker in text for marker in markers) or bool(tokenizer.guard.pattern.search(text))
