"""What the host does to a reply's logits before each token: it forbids some ids, and adds to others."""

import copy
from collections import Counter

import numpy as np
from jaxtyping import UInt8

from jaxllm.inference.constraints import Constraint
from jaxllm.inference.options import SamplingOptions


def steers_throughout(options: SamplingOptions) -> bool:
    return bool(options.logit_bias or options.presence_penalty or options.frequency_penalty or options.num_beams > 1)


class Steering:
    def __init__(self, options: SamplingOptions, stop_ids: frozenset[int], constraint: Constraint | None) -> None:
        self.is_lasting = bool(constraint) or steers_throughout(options)  # or else it ends at min_new_tokens
        self._options, self._stop_ids, self._constraint = options, stop_ids, constraint
        self._counts = Counter[int]()
        self._length = 0
        self.has_stopped = False  # at a stop id
        self.offsets = dict(options.logit_bias)  # by id

    @property
    def is_complete(self) -> bool:
        """Whether the constraint allows nothing more, which ends the reply without a stop id."""
        return bool(self._constraint and self._constraint.is_complete)

    def fork(self) -> "Steering":
        fork = copy.copy(self)
        fork._counts, fork.offsets = self._counts.copy(), self.offsets.copy()
        fork._constraint = self._constraint and self._constraint.fork()
        return fork

    def advance(self, token: int) -> None:
        options = self._options
        self._length += 1
        if options.presence_penalty or options.frequency_penalty:
            self._counts[token] += 1
            penalty = options.presence_penalty + options.frequency_penalty * self._counts[token]
            self.offsets[token] = options.logit_bias.get(token, 0) - penalty
        self.has_stopped = token in self._stop_ids and self._is_whole
        if self._constraint and not self.has_stopped:
            self._constraint.advance(token)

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

    @property
    def _is_whole(self) -> bool:
        """Until then, a stop id is a token like any other, which the constraint may or may not allow."""
        return not self._constraint or self._constraint.may_end

    def release(self) -> None:
        """Frees the grammar's tables, since a finished request may be kept for long."""
        self._constraint = None
