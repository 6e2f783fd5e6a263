"""One reply on its way through the engine, and what comes back."""

import hashlib
import math
from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from jaxtyping import Float32, Int

from jaxllm.engine.logits_processor import LogitsProcessor
from jaxllm.engine.sampling import RowOptions
from jaxllm.errors import JaxLLMError
from jaxllm.media.images import Picture
from jaxllm.requests.options import SamplingOptions
from jaxllm.requests.request import Request
from jaxllm.text.reply_parser import Delta, ToolCall, joined
from jaxllm.text.reply_reader import ReplyReader

if TYPE_CHECKING:
    from jaxllm.engine.beams import BeamSearch

FinishReason = Literal["stop", "length", "tool_calls"]
NOT_FINITE = "The model's logits are not finite. Its weights may hold NaN or infinity."


@dataclass(frozen=True)
class Completion:
    """`token_ids` are all the new tokens, with the one that stopped them.

    `text` leaves out stop ids and strings. In a chat it also leaves out the thought and the tool calls.
    """

    text: str  # empty if the checkpoint has no tokenizer
    token_ids: list[int]
    finish_reason: FinishReason
    logprobs: list[float] | None = None  # of each of token_ids, if asked for
    top_logprobs: list[dict[int, float]] | None = None  # the likeliest ids at each step
    tool_calls: list[ToolCall] = field(default_factory=list)
    reasoning: str | None = None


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


def _as_failure(reason: str | BaseException) -> JaxLLMError:
    if isinstance(reason, str):
        return JaxLLMError(reason)
    if isinstance(reason, JaxLLMError):
        return reason.with_traceback(None)  # whose frames would keep the sequence in memory
    failure = JaxLLMError(f"Generation was interrupted by {reason!r}.")
    failure.__cause__ = reason
    return failure


def _has_penalties(options: SamplingOptions) -> bool:
    counts_reply = options.presence_penalty or options.frequency_penalty
    return bool(counts_reply or options.repetition_penalty != 1 or options.logit_bias)


class Sequence:
    def __init__(
        self, request: Request, seed: int, limit: int, reader: ReplyReader | None, processor: LogitsProcessor | None
    ) -> None:
        """`limit` is the most tokens to generate, which a nearly full context makes fewer than was asked."""
        self.request = request
        self.prompt = prompt = request.prompt.ids
        self.pictures = request.prompt.images
        self.options = request.options.model_copy(update={"seed": seed})
        self.row_options = RowOptions.of(self.options)
        self.has_penalties = _has_penalties(self.options) or bool(processor and processor.has_rules)
        self.limit = limit
        self.processor = processor
        self.search: BeamSearch | None = None  # until it is done, since each keeps the other in memory
        self.num_computed = 0  # tokens sent to the device, which runs ahead of what has come back
        self.cached_tokens = 0  # of the prompt, that the prefix cache held
        self.prefill_length = len(prompt)  # after a preemption, the reply so far is prefilled too
        self.prompt_scores: list[Scored] = []  # if it is scored: of each token but the first
        self.hidden_states: list[Float32[np.ndarray, " dim"]] = []  # if it asks for them: of each token of the prompt
        self.reply: list[Scored] = []
        self.unread: deque[Delta] = deque()  # for a stream to take
        self.finish_reason: FinishReason | None = None if limit or self.needs_whole_prompt else "length"
        self.error: JaxLLMError | None = None
        self._reader = reader
        self._deltas: list[Delta] = []
        self._has_started = False
        self._num_beam_tokens = 0
        self._page_hashes: list[bytes] = []
        self._ids = np.empty(len(prompt) + limit, np.int64)
        self._ids[: len(prompt)] = prompt
        for start, picture in self.pictures:
            self._ids[start : start + picture.tokens] = -1 - picture.digest

    @property
    def done(self) -> bool:
        return self.finish_reason is not None or self.error is not None

    @property
    def is_constrained(self) -> bool:
        return bool(self.processor and self.processor.is_constrained)

    @property
    def takes_drafts(self) -> bool:
        return not (self.search or self.is_constrained)

    @property
    def waits_for_host(self) -> bool:
        """Whether its last token must be read before the next is sampled. That may have opened a call, say."""
        return self.is_constrained or bool(self.processor and self.processor.may_open_call)

    @property
    def logit_bias(self) -> Mapping[int, float]:
        return self.processor.logit_bias if self.processor else self.options.logit_bias

    @property
    def reasoning_tokens(self) -> int:
        return self._reader.reasoning_tokens if self._reader else 0

    @property
    def ids(self) -> Int[np.ndarray, " time"]:
        """The prompt, and as much of the reply as has come back. A picture's tokens are a negative id of its own."""
        return self._ids[: len(self.prompt) + len(self.reply) + self._num_beam_tokens]

    @property
    def num_settled(self) -> int:
        """The tokens whose keys are sure to be in the cache when the next step runs."""
        return min(self.num_computed, len(self.prompt) + max(len(self.reply) - 1, 0))

    @property
    def prompt_remaining(self) -> int:
        return max(self.prefill_length - self.num_computed, 0)

    @property
    def needs_scores(self) -> bool:
        return self.request.scored and len(self.prompt_scores) < len(self.prompt) - 1

    @property
    def needs_whole_prompt(self) -> bool:
        """Whether it wants an output at each position, so that no prefix can be skipped."""
        return self.needs_scores or self.request.wants_hidden_states

    @property
    def sampled(self) -> int:
        """Tokens that the device has been asked for."""
        return max(self.num_computed - len(self.prompt) + 1, 0)

    @property
    def wants_more(self) -> bool:
        return not self.done and (self.prompt_remaining > 0 or self.sampled < self.limit)

    @property
    def is_decoding(self) -> bool:
        return self.wants_more and not self.prompt_remaining

    def adjusts_logits(self, generated: int) -> bool:
        """Whether the token that follows so many of the reply has a penalty, a bias or a mask."""
        return self.has_penalties or self.is_constrained or generated < self.options.min_new_tokens

    def page_hashes(self, length: int, page_size: int) -> list[bytes]:
        """For each whole page within `length`, a hash of the client's scope and of all the ids up to its end."""
        hashes = self._page_hashes
        for start in range(len(hashes) * page_size, length - page_size + 1, page_size):
            before = hashes[-1] if hashes else self.request.cache_scope.to_bytes(32)
            hashes.append(hashlib.sha256(before + self._ids[start : start + page_size].tobytes()).digest())
        return hashes[: length // page_size]

    def start_after(self, cached: int) -> None:
        self.num_computed = cached
        if not self._has_started:
            self.cached_tokens, self._has_started = cached, True

    def restart(self) -> None:
        """It has lost its pages. Noise goes by position, so the reply goes on as it would have."""
        self.take_beam([])
        self.num_computed, self.prefill_length = 0, len(self.ids)

    def take_beam(self, tokens: list[int]) -> None:
        """Its pages hold that beam but for the last token, which the next step feeds."""
        self._num_beam_tokens = len(tokens)
        self._ids[len(self.prompt) :][: len(tokens)] = tokens

    def next_chunk(self, most: int, *, with_images: bool) -> int:
        """How many tokens of the prompt a step takes, if it has room for `most`."""
        images = [] if with_images else self.pictures_in(self.num_computed, most)
        end = min(self.num_computed + (images[0][0] if images else most), self.prefill_length)
        return self.boundary(end) - self.num_computed

    def decode_from_last_token(self) -> None:
        """Its pages hold the prompt. A decode step feeds the last token again, and samples the next."""
        self.num_computed = self.prefill_length = self.prefill_length - 1
        self._has_started = True

    def boundary(self, position: int) -> int:
        """The last place up to `position` at which the prompt can be cut. A picture's tokens must run together."""
        return next((start for start, picture in self.pictures if start < position < start + picture.tokens), position)

    def pictures_in(self, start: int, length: int) -> list[tuple[int, Picture]]:
        return [(at - start, picture) for at, picture in self.pictures if start <= at < start + length]

    def accept_score(self, position: int, token: Scored) -> None:
        """`token` is the one after `position`. After a preemption, some come twice."""
        if position == len(self.prompt_scores) and self._is_finite(token):
            self.prompt_scores.append(token)
            if not (self.limit or self.needs_scores):
                self.finish_reason = "length"

    def accept_hidden_state(self, position: int, state: Float32[np.ndarray, " dim"]) -> None:
        if position == len(self.hidden_states):
            self.hidden_states.append(state)
            if len(self.hidden_states) == len(self.prompt):
                self.finish_reason = "length"

    def accept(self, token: Scored) -> None:
        if self.done or not self._is_finite(token):
            return
        try:
            self._append(token)
        except Exception as error:  # of its grammar, tokenizer or parser, which concern no other request
            self.fail(error)

    def _append(self, token: Scored) -> None:
        if self.processor:
            self.processor.advance(token.id)
        self._ids[len(self.ids)] = token.id
        self.reply.append(token)
        is_stop_id = self.processor.has_stopped if self.processor else token.id in self.request.stop_ids
        stopped = is_stop_id or bool(self.processor and self.processor.is_complete)
        last = stopped or len(self.reply) == self.limit
        if reader := self._reader:
            if delta := reader.push(None if is_stop_id else token.id, last=last, cut=last and not stopped):
                self._deltas.append(delta)
                self.unread.append(delta)
            if self.processor:
                self.processor.open_call(reader.opened_call)
            stopped |= reader.stopped
        if stopped:
            self._end("tool_calls" if reader and reader.call_count else "stop")
        elif last:
            self._end("length")

    def fail(self, reason: str | BaseException) -> None:
        """A sequence that is already done stays as it is."""
        if not self.done:
            self.error = _as_failure(reason)
            self.search = None

    def cancel(self) -> None:
        self.fail("The request was cancelled.")

    def completion(self) -> Completion:
        if self.error:
            raise self.error
        assert self.finish_reason
        whole, is_scored = joined(self._deltas), self.options.logprobs is not None
        return Completion(
            text=whole.text,
            token_ids=[token.id for token in self.reply],
            finish_reason=self.finish_reason,
            logprobs=[token.logprob for token in self.reply] if is_scored else None,
            top_logprobs=[token.top for token in self.reply] if is_scored else None,
            tool_calls=whole.tool_calls,
            reasoning=whole.reasoning or None,
        )

    def scores(self) -> Scores:
        own = self.prompt_scores
        return Scores(self.prompt, [x.logprob for x in own], [x.logprob >= max(x.top.values()) for x in own])

    def _end(self, reason: FinishReason) -> None:
        self.finish_reason = reason
        self.search = None
        if self.processor:
            self.processor.release()

    def _is_finite(self, token: Scored) -> bool:
        if math.isnan(token.logprob):
            self.fail(NOT_FINITE)
        return not math.isnan(token.logprob)
