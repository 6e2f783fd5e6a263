"""Penalties, logit biases and masks, which the device applies to the logits before it samples.

The counts of a sequence's tokens stay on the device. The host adds each token once it has read it, and until then the
step that feeds the token counts it on the side. So no step waits for the host, and a rejected draft leaves no trace.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, UInt8

from jaxllm.engine.pages import SequencePages
from jaxllm.engine.sampling import Candidates, PackedOptions, RowOptions, Vocabulary, candidates
from jaxllm.engine.scheduler import LogitsRow
from jaxllm.kernels.backend import Backend

_IN_PROMPT, _IN_REPLY = 1, 2  # what a token adds to its count; only the repetition penalty goes by the prompt
_LAST_SAMPLED = -1  # stands for a token that the host has not read


class PenaltyState(NamedTuple):
    counts: Int[Array, "groups slots vocab"]
    biases: Float[Array, "groups slots vocab"]


class Adjustments(NamedTuple):
    """What the host sends with a block of logits. Padding aims past the slots, or past the vocabulary."""

    slots: Int[Array, "groups rows"]
    read: Int[Array, "groups rows tokens"]  # since the slot's last step
    pending: Int[Array, "groups rows tokens"]  # that precede the row, and count for it alone
    masks: UInt8[Array, "groups rows bytes"]  # a bit for each id that may come next


def adjust(
    state: PenaltyState,
    scores: Float[Array, "groups*rows vocab"],
    packed: PackedOptions,
    adjustments: Adjustments,
    last_tokens: Int[Array, "groups slots"],
) -> tuple[Float[Array, "groups*rows vocab"], PenaltyState]:
    def of_group(state: PenaltyState, own: Adjustments, last_tokens: Array) -> tuple[PenaltyState, PenaltyState]:
        state = state._replace(counts=state.counts.at[own.slots[:, None], own.read].add(_IN_REPLY, mode="drop"))
        counts, biases = (x.at[own.slots].get(mode="fill", fill_value=0) for x in state)
        pending = jnp.where(own.pending == _LAST_SAMPLED, last_tokens[own.slots, None], own.pending)
        counts += _IN_REPLY * (pending[..., None] == jnp.arange(counts.shape[1])).sum(axis=1)
        return PenaltyState(counts, biases), state

    options = RowOptions.unpacked(packed)
    by_row, state = jax.vmap(of_group)(state, adjustments, last_tokens)
    counts, biases = (x.reshape(scores.shape) for x in by_row)
    penalty, in_reply = options.repetition_penalty, counts // _IN_REPLY
    scores = jnp.where(counts > 0, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    scores += biases - (options.presence_penalty * (in_reply > 0) + options.frequency_penalty * in_reply)
    allowed = jnp.unpackbits(adjustments.masks, axis=2, count=scores.shape[1], bitorder="little")
    return jnp.where(allowed.reshape(scores.shape), scores, -jnp.inf), state


def rank(
    state: PenaltyState,
    logits: Float[Array, "groups*rows vocab"],
    packed: PackedOptions,
    *others: Any,
    vocabulary: Vocabulary,
    backend: Backend,
) -> tuple[Candidates, PenaltyState]:
    """As in transformers, a beam's penalties apply to its log-probabilities, which are not normalised again."""
    scores, state = adjust(state, jax.nn.log_softmax(logits), packed, *others)
    return candidates(logits, vocabulary.restricted(scores), RowOptions.unpacked(packed), backend), state


def reset(
    state: PenaltyState, slots: Int[Array, " groups"], counts: Int[Array, " vocab"], biases: Float[Array, " vocab"]
) -> tuple[None, PenaltyState]:
    """Replaces one slot. The other groups aim past their slots."""
    put = jax.vmap(lambda old, slot, new: old.at[slot].set(new, mode="drop"), in_axes=(0, 0, None))
    return None, PenaltyState(put(state.counts, slots, counts), put(state.biases, slots, biases))


class _Held(NamedTuple):
    pages: SequencePages  # which are new whenever a sequence starts again, or a beam moves
    logit_bias: Mapping[int, float]
    counted: int  # of the sequence's tokens


class PenaltyTracker:
    """Knows what each slot of the state holds."""

    def __init__(self, shape: tuple[int, ...], width: int) -> None:
        """`shape` is the state's. `width` is the most tokens that a sequence gains in a step."""
        self._groups, self._slots, self._vocab_size = shape
        self._width = width
        self._held: dict[tuple[int, int], _Held] = {}  # by group and slot

    def empty(self, rows: int) -> Adjustments:
        shape = (self._groups, rows)
        tokens: Any = np.full((*shape, self._width + 1), self._vocab_size, np.int32)
        masks: Any = np.full((*shape, -(-self._vocab_size // 8)), 255, np.uint8)
        return Adjustments(np.full(shape, self._slots, np.int32), tokens, tokens.copy(), masks)  # type: ignore[arg-type]

    def adjustments(self, rows: list[LogitsRow | None], reset_slot: Callable[..., None]) -> Adjustments:
        """For equally many rows of each group. It calls `reset_slot` for each slot that is out of date."""
        per_group = len(rows) // self._groups
        result: tuple = self.empty(per_group)
        for number, row in enumerate(rows):
            if not row or (sequence := row.chunk.sequence).done:
                continue
            slot, read, pending, mask = (x[number // per_group, number % per_group, ...] for x in result)
            if sequence.processor:
                sequence.processor.restrict(mask, row.generated)
            if sequence.has_penalties:
                new = self._uncounted(number // per_group, row, reset_slot)
                unread = row.chunk.drafts[: row.position - row.chunk.start] or [_LAST_SAMPLED]
                slot[...], read[: len(new)] = row.chunk.slot, new
                pending[: len(unread)] = unread if row.position >= len(sequence.ids) else self._vocab_size
        return Adjustments(*result)

    def _uncounted(self, group: int, row: LogitsRow, reset_slot: Callable[..., None]) -> Int[np.ndarray, " tokens"]:
        sequence, pages, slot = row.chunk.sequence, row.chunk.pages, row.chunk.slot
        ids, logit_bias = sequence.ids, sequence.logit_bias
        held, self._held[group, slot] = self._held.get((group, slot)), _Held(pages, logit_bias, len(ids))
        is_current = held and held.pages is pages and (held.logit_bias is logit_bias or held.logit_bias == logit_bias)
        if held and is_current and len(ids) - held.counted <= self._width + 1:
            return ids[held.counted :]
        counts = _IN_REPLY * np.bincount(ids[len(sequence.prompt) :], minlength=self._vocab_size).astype(np.int32)
        counts[sequence.prompt] |= _IN_PROMPT
        biases = np.zeros(self._vocab_size, np.float32)
        biases[list(logit_bias)] = list(logit_bias.values())
        reset_slot(np.where(np.arange(self._groups) == group, slot, self._slots).astype(np.int32), counts, biases)
        return ids[:0]
