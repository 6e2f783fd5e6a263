"""Decode attention as one masked product over the ring, in plain XLA.

It has no loop, so a GPU runs it without waiting for the host. It reads every slot within the span's extent.
"""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import MASKED, Attended, fold, product, scores_of, unfold
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.ring import Chunk, Ring, Span, held_positions, held_rows, widened


def attend(
    queries: Float[Array, "batch 1 heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`."""
    positions = held_positions(ring, span, key_ends)
    first, end = span.seen(1, window, key_ends)
    mask = ((positions >= first) & (positions < end))[:, None, None]
    held = held_rows(ring, layer, span, positions.shape[1])
    keys, values = (from_storage(half).astype(queries.dtype) for half in (held.keys, held.values))
    group = queries.shape[2] // keys.shape[1]

    scales = [x[:, :, None] for x in held.scales]
    scores = jnp.where(mask, scores_of(fold(queries, group), keys, values, scale, scales), MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    # A row that sees no key gets the mean of its stale values, which are finite, and a total that gives it no weight.
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    weights /= total
    if scales:
        weights *= scales[1]
    output = product("bhgs,bhsd->bhgd", weights.astype(values.dtype), values)
    return unfold(Attended(output, peak + jnp.log(total)), group, 1)


def attend_within(
    queries: Float[Array, "batch 1 heads dim"], chunk: Chunk, span: Span, window: int | None, scale: float
) -> Attended:
    """Attention over the one new token, which gives its value."""
    group = queries.shape[2] // chunk.keys.shape[2]
    keys, values = (jnp.repeat(x, group, axis=2).astype(jnp.float32) for x in widened(chunk, queries.dtype))
    if queries.shape[3] > keys.shape[3]:  # as in `scores_of`
        keys = jnp.concatenate([keys, values], axis=-1)
    return Attended(values, (queries * keys).sum(axis=-1, keepdims=True) * scale)


def reads_whole(ring: Ring, span: Span) -> bool:
    """Whether the span's extent leaves none of the ring's arrays out."""
    layers, rows, _, capacity, _ = ring.keys.shape
    return layers == 1 and rows == len(span.rows) and capacity <= (span.extent.longest or capacity)
