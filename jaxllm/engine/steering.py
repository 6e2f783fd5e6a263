"""What the host does to a reply's logits before each token: it forbids some ids, and adds to others."""

import copy
import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import UInt8

from jaxllm.requests.generation_config import NO_RULES, TokenRules
from jaxllm.requests.grammar import Constraint
from jaxllm.requests.options import SamplingOptions


def steers_throughout(options: SamplingOptions) -> bool:
    return bool(options.logit_bias or options.presence_penalty or options.frequency_penalty or options.num_beams > 1)


class Steering:
    def __init__(
        self,
        options: SamplingOptions,
        stop_ids: frozenset[int],
        constraint: Constraint | None,
        rules: TokenRules = NO_RULES,
        prompt: Sequence[int] = (),
        *,
        calls: Constraint | None = None,
    ) -> None:
        """`constraint` holds for the whole reply. In a reply without one, `calls` holds for each call that it opens."""
        self.is_lasting = bool(constraint or rules) or steers_throughout(options)  # or else it ends at min_new_tokens
        # Draft tokens that are dropped where a call opens would still count as seen.
        self.is_lasting |= bool(calls) and options.repetition_penalty != 1
        self._calls = calls
        self._options, self._stop_ids, self._constraint = options, stop_ids, constraint
        self._rules = rules
        self._ids = list(prompt) if rules else []  # and then the reply
        self._counts = Counter[int]()
        self._length = 0
        self.has_stopped = False  # at a stop id
        self._offsets = dict(options.logit_bias)

    @property
    def offsets(self) -> dict[int, float]:
        """What is added to the next logits, by id."""
        biases = self._rules.biases(self._ids)
        return self._offsets | {id_: self._offsets.get(id_, 0) + bias for id_, bias in biases.items()}

    @property
    def is_complete(self) -> bool:
        """Whether the constraint allows nothing more, which ends the reply without a stop id."""
        return bool(self._constraint and self._constraint.is_complete)

    @property
    def may_open_call(self) -> bool:
        return self._calls is not None

    @property
    def is_in_call(self) -> bool:
        return self._calls is not None and self._constraint is not None

    def open_call(self, begun: str | None) -> None:
        """`begun` is the text of a call so far, if the last token opened one."""
        if self._calls and begun is not None and not self._constraint:
            self._constraint = self._calls.after(begun) or self._calls.after(re.sub(r"\s+", " ", begun))
            self._leave_whole_call()

    def fork(self) -> "Steering":
        fork = copy.copy(self)
        fork._counts, fork._offsets, fork._ids = self._counts.copy(), self._offsets.copy(), self._ids.copy()
        fork._constraint = self._constraint and self._constraint.fork()
        return fork

    def advance(self, token: int) -> None:
        options = self._options
        self._length += 1
        self._ids.append(token)
        if options.presence_penalty or options.frequency_penalty:
            self._counts[token] += 1
            penalty = options.presence_penalty + options.frequency_penalty * self._counts[token]
            self._offsets[token] = options.logit_bias.get(token, 0) - penalty
        self.has_stopped = token in self._stop_ids and self._is_whole
        if self._constraint and not self.has_stopped:
            self._constraint.advance(token)
            self._leave_whole_call()

    def restrict(self, mask: UInt8[np.ndarray, " bytes"]) -> None:
        """Clears the bit of each id that may not come next. The lowest bit of a byte is its first id."""
        if self._constraint:
            own = self._constraint.mask[: len(mask)]
            mask[: len(own)], mask[len(own) :] = own, 0
        may_stop = self._length >= self._options.min_new_tokens
        for id_ in self._stop_ids if self._is_whole else ():
            byte, bit = id_ // 8, np.uint8(1 << id_ % 8)
            if byte < len(mask):
                mask[byte] = mask[byte] | bit if may_stop else mask[byte] & ~bit
        if self._rules:
            self._apply_rules(mask)

    def _leave_whole_call(self) -> None:
        if self._calls and self.is_complete:
            self._constraint = None

    def _apply_rules(self, mask: UInt8[np.ndarray, " bytes"]) -> None:
        allowed = np.ones(8 * len(mask), bool)
        allowed[list(self._rules.banned(self._ids, self._length))] = False
        if forced := self._rules.forced(self._ids, self._options.max_new_tokens - self._length):
            allowed = np.isin(np.arange(len(allowed)), forced)
        left = mask & np.packbits(allowed, bitorder="little")
        if left.any():  # or else the request's own grammar wins over the checkpoint's rules
            mask[:] = left

    @property
    def _is_whole(self) -> bool:
        """Until then, a stop id is a token like any other, which the constraint may or may not allow."""
        return not self._constraint or self._constraint.may_end

    def release(self) -> None:
        """Frees the grammar's tables, since a finished request may be kept for long."""
        self._constraint = self._calls = None
