"""One prompt on its way through the engine, and what comes back."""

import math
from collections import deque
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.errors import JaxLLMError
from jaxllm.inference.options import SamplingOptions
from jaxllm.media.images import Picture
from jaxllm.media.layout import Shown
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


@dataclass(frozen=True)
class Scores:
    """Entry i of the last two is for `token_ids[i + 1]`, given the tokens before it."""

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: list[bool]  # whether no token was likelier


class Scored(NamedTuple):
    id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids in its place


class Request:
    def __init__(
        self,
        shown: Shown,
        options: SamplingOptions,
        limit: int,
        stop_ids: frozenset[int],
        text: TextStream | None,
        *,
        scored: bool = False,
    ) -> None:
        """`limit` is the most tokens to generate, which a nearly full context makes fewer than was asked."""
        self.prompt, self.pictures = prompt, pictures = shown.ids, shown.pictures
        self.options, self.limit, self.stop_ids, self.scored = options, limit, stop_ids, scored
        self.fed = 0  # tokens sent to the device, which runs ahead of what has come back
        self.cached_tokens = 0  # of those, the ones that it held already
        self.prompt_scores: list[Scored] = []  # if it is scored: of each token but the first
        self.reply: list[Scored] = []
        self.unread: deque[str] = deque()  # pieces of text, for a stream to take
        self.finish_reason: FinishReason | None = None if limit or (scored and len(prompt) > 1) else "length"
        self.error: JaxLLMError | None = None
        self._stream, self._pieces = text, list[str]()
        self._ids = np.empty(len(prompt) + limit, np.int64)
        self._ids[: len(prompt)] = prompt
        for start, picture in pictures:
            self._ids[start : start + picture.tokens] = -1 - picture.digest

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def ids(self) -> Int[np.ndarray, " time"]:
        """The prompt, and as much of the reply as has come back. A picture's tokens are a negative id of its own."""
        return self._ids[: len(self.prompt) + len(self.reply)]

    @property
    def held(self) -> Int[np.ndarray, " time"]:
        """The ids whose keys are sure to be in the cache when the next step runs."""
        sure = len(self.prompt) + max(len(self.reply) - 1, 0)
        return self._ids[: min(self.fed, sure)]

    @property
    def unfed(self) -> int:
        return max(len(self.prompt) - self.fed, 0)

    @property
    def sampled(self) -> int:
        """Tokens that the device has been asked for."""
        return max(self.fed - len(self.prompt) + 1, 0)

    @property
    def wants_more(self) -> bool:
        return not self.done and (self.unfed > 0 or self.sampled < self.limit)

    def boundary(self, position: int) -> int:
        """The last place up to `position` at which the prompt can be cut. A picture's tokens must run together."""
        return next((start for start, picture in self.pictures if start < position < start + picture.tokens), position)

    def pictures_in(self, start: int, length: int) -> list[tuple[int, Picture]]:
        return [(at - start, picture) for at, picture in self.pictures if start <= at < start + length]

    def accept_scores(self, scores: list[Scored]) -> None:
        if all(map(self._is_finite, scores)):
            self.prompt_scores += scores
            if not self.limit and len(self.prompt_scores) == len(self.prompt) - 1:
                self.finish_reason = "length"

    def accept(self, token: Scored) -> None:
        if self.done or not self._is_finite(token):
            return
        self._ids[len(self.ids)] = token.id
        self.reply.append(token)
        stopped = token.id in self.stop_ids
        last = stopped or len(self.reply) == self.limit
        if self._stream:
            piece = "" if stopped else self._stream.push(token.id)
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

    def cancel(self) -> None:
        self.fail("The request was cancelled.")

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason
        logprobs, tops = [token.logprob for token in self.reply], [token.top for token in self.reply]
        scores = (None, None) if self.options.logprobs is None else (logprobs, tops)
        return Completion("".join(self._pieces), [token.id for token in self.reply], self.finish_reason, *scores)

    def scores(self) -> Scores:
        own = self.prompt_scores
        return Scores(self.prompt, [x.logprob for x in own], [x.logprob >= max(x.top.values()) for x in own])

    def _is_finite(self, token: Scored) -> bool:
        if math.isnan(token.logprob):
            self.fail("The model's logits are not finite. Its weights may hold NaN or infinity.")
        return not math.isnan(token.logprob)
