"""Choosing tokens on the device. Options are arrays with an entry a row, so changing them compiles nothing."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.inference.options import MAX_LOGPROBS, SamplingOptions


class RowOptions(NamedTuple):
    temperature: Float[Array, "batch 1"]
    top_k: Int[Array, "batch 1"]
    top_p: Float[Array, "batch 1"]
    min_p: Float[Array, "batch 1"]
    repetition_penalty: Float[Array, "batch 1"]
    alternatives: Bool[Array, "batch 1"]
    seed: UInt32[Array, "batch 2"]

    @classmethod
    def of(cls, rows: Sequence[SamplingOptions]) -> "RowOptions":
        """As NumPy arrays, which travel with the call that uses them."""

        def gather(values: list[Any], dtype: type) -> Any:
            return np.array(values, dtype).reshape(len(rows), -1)

        return cls(
            gather([row.temperature for row in rows], np.float32),
            gather([row.top_k for row in rows], np.int32),
            gather([row.top_p for row in rows], np.float32),
            gather([row.min_p for row in rows], np.float32),
            gather([row.repetition_penalty for row in rows], np.float32),
            gather([row.logprobs for row in rows], np.bool_),
            gather([divmod(row.seed or 0, 2**32) for row in rows], np.uint32),
        )


class Sampled(NamedTuple):
    """Log-probabilities are the model's own, before any option changes them."""

    tokens: Int[Array, " batch"]
    logprobs: Float[Array, " batch"]
    top_logprobs: Float[Array, "batch top"]
    top_tokens: Int[Array, "batch top"]


@jax.named_scope("sample")
def sample(
    logits: Float[Array, "batch vocab"],
    allowed: Bool[Array, " vocab"],
    seen: Bool[Array, "batch vocab"],
    positions: Int[Array, " batch"],
    options: RowOptions,
) -> Sampled:
    """A row's randomness depends on its seed and position alone, not on its slot or its neighbours."""
    penalty = options.repetition_penalty
    scores = jnp.where(seen, jnp.where(logits > 0, logits / penalty, logits * penalty), logits)
    scores = jnp.where(allowed, scores, -jnp.inf)
    greedy = options.temperature[:, 0] == 0
    best = scores.argmax(axis=-1)
    tokens = lax.cond(greedy.all(), lambda: best, lambda: jnp.where(greedy, best, _draw(scores, positions, options)))

    logprobs = jax.nn.log_softmax(logits)
    top = (len(logits), min(MAX_LOGPROBS, logits.shape[1]))
    top_logprobs, top_tokens = lax.cond(
        options.alternatives.any(),
        lambda: tuple(lax.top_k(logprobs, top[1])),
        lambda: (jnp.zeros(top, jnp.float32), jnp.zeros(top, jnp.int32)),
    )
    chosen = jnp.take_along_axis(logprobs, tokens[:, None], axis=1)[:, 0]
    return Sampled(tokens.astype(jnp.int32), chosen, top_logprobs, top_tokens)


def _draw(
    scores: Float[Array, "batch vocab"], positions: Int[Array, " batch"], options: RowOptions
) -> Int[Array, " batch"]:
    def one(seed: Array, position: Array, row: Array) -> Array:
        key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
        return jax.random.categorical(key, row)

    return jax.vmap(one)(options.seed, positions, filtered(scores, options))


def filtered(scores: Float[Array, "batch vocab"], options: RowOptions) -> Float[Array, "batch vocab"]:
    """Applies temperature, top-k, top-p and min-p, in transformers' order. Tokens that tie stay together."""
    gaps = jnp.abs(scores.max(axis=-1, keepdims=True) - scores) / jnp.maximum(options.temperature, 1e-30)
    kept = _nearest(gaps, jnp.ones_like(gaps), options.top_k.astype(jnp.float32), options.top_k > 0)
    weights = jnp.where(kept, jnp.exp(-gaps), 0)
    kept &= _nearest(gaps, weights, options.top_p * weights.sum(axis=-1, keepdims=True), options.top_p < 1)
    return jnp.where(kept & (weights >= options.min_p), -gaps, -jnp.inf)


def _nearest(
    gaps: Float[Array, "batch vocab"],
    weights: Float[Array, "batch vocab"],
    target: Float[Array, "batch 1"],
    enabled: Bool[Array, "batch 1"],
) -> Bool[Array, "batch vocab"]:
    """The fewest tokens, by smallest gap, whose weights reach `target`.

    Sorting a vocabulary is slow on every platform. Non-negative floats order as their bits do, so 31 sums
    find the exact threshold instead.
    """
    ranks = lax.bitcast_convert_type(gaps, jnp.int32)

    def settle_bit(step: Array, threshold: Array) -> Array:
        raised = threshold | (jnp.int32(2**30) >> step)
        below = jnp.where(ranks < raised, weights, 0).sum(axis=-1, keepdims=True)
        return jnp.where(below < target, raised, threshold)

    steps = jnp.where(enabled.any(), 31, 0).astype(jnp.int32)
    return ~enabled | (ranks <= lax.fori_loop(jnp.int32(0), steps, settle_bit, jnp.zeros(target.shape, jnp.int32)))
