"""What the host decides about a reply's next token: the ids that are forbidden, and where the reply may stop."""

import copy
import re
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import UInt8

from jaxllm.requests.generation_config import NO_RULES, TokenRules
from jaxllm.requests.grammar import Constraint
from jaxllm.requests.options import SamplingOptions


class LogitsProcessor:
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
        self._calls = calls
        self._options, self._stop_ids, self._constraint = options, stop_ids, constraint
        self._rules = rules
        self.has_rules = bool(rules)
        self._ids = list(prompt) if rules else []  # and then the reply
        self.has_stopped = False  # at a stop id

    @property
    def logit_bias(self) -> Mapping[int, float]:
        """What is added to the next logits, by id."""
        given, biases = self._options.logit_bias, self._rules.biases(self._ids)
        return dict(given) | {id_: given.get(id_, 0) + bias for id_, bias in biases.items()} if biases else given

    @property
    def is_constrained(self) -> bool:
        """Whether the next mask depends on the last token."""
        return self._constraint is not None or self.has_rules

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

    def fork(self) -> "LogitsProcessor":
        fork = copy.copy(self)
        fork._ids = self._ids.copy()
        fork._constraint = self._constraint and self._constraint.fork()
        return fork

    def advance(self, token: int) -> None:
        self._ids.append(token)
        self.has_stopped = token in self._stop_ids and self._is_whole
        if self._constraint and not self.has_stopped:
            self._constraint.advance(token)
            self._leave_whole_call()

    def restrict(self, mask: UInt8[np.ndarray, " bytes"], generated: int) -> None:
        """Clears the bit of each id that may not follow `generated` tokens. A byte's lowest bit is its first id."""
        if self._constraint:
            own = self._constraint.mask[: len(mask)]
            mask[: len(own)], mask[len(own) :] = own, 0
        may_stop = generated >= self._options.min_new_tokens
        for id_ in self._stop_ids if self._is_whole else ():
            byte, bit = id_ // 8, np.uint8(1 << id_ % 8)
            if byte < len(mask):
                mask[byte] = mask[byte] | bit if may_stop else mask[byte] & ~bit
        if self.has_rules:
            self._apply_rules(mask, generated)

    def _leave_whole_call(self) -> None:
        if self._calls and self.is_complete:
            self._constraint = None

    def _apply_rules(self, mask: UInt8[np.ndarray, " bytes"], generated: int) -> None:
        allowed = np.ones(8 * len(mask), bool)
        allowed[list(self._rules.banned(self._ids, generated))] = False
        if forced := self._rules.forced(self._ids, self._options.max_new_tokens - generated):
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
