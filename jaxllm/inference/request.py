"""One prompt on its way through the engine, and what comes back."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal

from jaxllm.errors import JaxLLMError
from jaxllm.inference.options import SamplingOptions
from jaxllm.text.streaming import TextStream

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """`token_ids` are the new tokens, with the one that stopped them. `text` leaves out stop ids and strings."""

    text: str  # empty if the checkpoint has no tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # of each of token_ids, if asked for
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest ids at each step


class Request:
    def __init__(
        self,
        prompt: list[int],
        options: SamplingOptions,
        limit: int,
        stop_ids: frozenset[int],
        text: TextStream | None,
    ) -> None:
        """`limit` is the most tokens to generate, which a nearly full context makes fewer than was asked."""
        self.prompt, self.options, self.limit = prompt, options, limit
        self.fed = 0  # tokens sent to the device, which runs ahead of what has come back
        self.finish_reason: FinishReason | None = None if limit else "length"
        self.error: JaxLLMError | None = None
        self.unread: deque[str] = deque()  # pieces of text, for a stream to take
        self._stop_ids, self._stream = stop_ids, text
        self._pieces: list[str] = []
        self._tokens: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def sampled(self) -> int:
        """Tokens that the device has been asked for."""
        return max(self.fed - len(self.prompt) + 1, 0)

    def accept(self, token: int, logprob: float, top_logprobs: dict[int, float]) -> None:
        if math.isnan(logprob):
            self.fail("The model's logits are not finite. Its weights may hold NaN or infinity.")
            return
        self._tokens.append(token)
        self._logprobs.append(logprob)
        self._top_logprobs.append(top_logprobs)
        stopped = token in self._stop_ids
        last = stopped or len(self._tokens) == self.limit
        if self._stream:
            piece = "" if stopped else self._stream.push(token)
            if piece := piece + (self._stream.finish() if last else ""):
                self._pieces.append(piece)
                self.unread.append(piece)
            stopped |= self._stream.stopped
        if stopped or last:
            self.finish_reason = "stop" if stopped else "length"

    def fail(self, reason: str) -> None:
        """A request that is already done stays as it is."""
        if not self.done:
            self.error = JaxLLMError(reason)

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason
        scores = (None, None) if self.options.logprobs is None else (self._logprobs, self._top_logprobs)
        return Completion("".join(self._pieces), self._tokens, self.finish_reason, *scores)
