"""cuDNN's fused attention, for chunks of BF16 tokens.

Its causal mask always starts at the first key. So the tokens before a chunk take one call, and the chunk another.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.blockwise import MASKED, Attended
from jaxllm.kernels.ring import Chunk, Ring, Span, held_positions, held_rows, read, widened

_MOST_COPIED = 2**17  # positions, of all the entries at once; 512 MiB in PLaMo 3 31B


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
) -> Attended:
    """Attention over the positions before `key_ends`, whose rows or pages it copies.

    They must all precede the queries, except in pages with images.
    """
    if span.table is None:
        positions = held_positions(ring, span, key_ends)
        held = held_rows(ring, layer, span, positions.shape[1])
        return _over_copy(queries, held, positions, span, key_ends, window, scale)
    size = span.most_blocks(ring.page_size, 1, window) * ring.page_size

    def over_pages(queries: Array, span: Span, key_ends: Array) -> Attended:
        page_starts = span.seen(1, window, key_ends)[0][:, :1] // ring.page_size * ring.page_size
        held = read(ring, layer, span, page_starts[:, 0], size)
        return _over_copy(queries, held, page_starts + jnp.arange(size), span, key_ends, window, scale)

    def one(entry: Int[Array, " 1"]) -> Attended:
        return over_pages(queries[entry], span.take(entry), key_ends[entry])

    batch = len(queries)
    if batch == 1 or batch * size <= _MOST_COPIED:
        return over_pages(queries, span, key_ends)
    # Each entry's copy is as long as the longest sequence, so together they could be far larger than the pool.
    return Attended(*(x[:, 0] for x in jax.lax.map(one, jnp.arange(batch)[:, None])))


def _over_copy(
    queries: Float[Array, "batch time heads dim"],
    held: Ring,
    positions: Int[Array, "batch slots"],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
) -> Attended:
    firsts, ends = span.seen(queries.shape[1], window, key_ends)
    keys, values = widened(held, queries.dtype)
    is_filled = (positions >= 0) & (positions < key_ends[:, None])
    # cuDNN adds its mask to the scores, which would not hide a stale key that is NaN.
    keys = jnp.where((is_filled & (positions >= firsts[:, :1]))[:, None, :, None], keys, 0)
    mask = None
    if window or (span.table is not None and span.ahead is not None):
        mask = (positions[:, None] >= firsts[..., None]) & (positions[:, None] < ends[..., None])
    # It is never asked to attend over nothing. What a query gets that sees nothing is replaced below.
    filled = jnp.maximum(is_filled.sum(axis=1, dtype=jnp.int32), 1)
    result = fused(queries, keys.swapaxes(1, 2), values.swapaxes(1, 2), scale, mask=mask, key_counts=filled)
    sees_any = (firsts < ends)[:, :, None, None]
    return Attended(jnp.where(sees_any, result.output, 0), jnp.where(sees_any, result.log_total, MASKED))


def attend_within(
    queries: Float[Array, "batch time heads dim"], chunk: Chunk, span: Span, window: int | None, scale: float
) -> Attended:
    """Attention over the queries' own chunk. Padding is on the right, where no real query looks."""
    time = queries.shape[1]
    keys, values = widened(chunk, queries.dtype)
    if span.documents is None and span.ahead is None:
        return fused(queries, keys, values, scale, causal=True, window=window if window and window < time else None)
    # cuDNN takes no window beside a mask, so the mask holds the window too.
    firsts, ends = span.seen(time, window, jnp.full_like(span.lengths, time))
    positions = jnp.arange(time)
    mask = (positions >= firsts[..., None]) & (positions < ends[..., None])
    return fused(queries, keys, values, scale, mask=mask, causal=span.ahead is None)


def with_gradient_of_total(
    attended: Attended,
    attend_again: Callable[[Array, Chunk], Attended],
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch time kv_heads dim"],
    scale: float,
) -> Attended:
    """cuDNN's backward pass silently drops the gradient of `log_total`, which sinks need.

    That gradient equals the one of the mean score, if the softmax's weights are held fixed. A second call gives the
    mean score, by taking the keys as its values. Only a backward pass makes that call.
    """
    fixed_queries, fixed_keys = jax.lax.stop_gradient((queries, keys))
    mean_keys = attend_again(fixed_queries, Chunk(fixed_keys, keys)).output
    mean_scores = (queries.astype(jnp.float32) * mean_keys).sum(axis=-1, keepdims=True) * scale
    return attended._replace(log_total=_with_gradient_of(attended.log_total, mean_scores))


@jax.custom_jvp
def _with_gradient_of(value: Float[Array, "*shape"], other: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    return value


_with_gradient_of.defjvps(None, lambda tangent, *_: tangent)


def fused(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch keys kv_heads dim"],
    values: Float[Array, "batch keys kv_heads dim"],
    scale: float,
    *,
    mask: Bool[Array, "batch time keys"] | None = None,
    key_counts: Int[Array, " batch"] | None = None,
    causal: bool = False,
    window: int | None = None,
) -> Attended:
    """One call of cuDNN. It skips the blocks of keys that `key_counts`, `causal` or `window` hide."""
    # JAX's public function rounds the log of the total to BF16, which would misweigh the two calls by some percent.
    from jax._src.cudnn.fused_attention_stablehlo import MaskType, dot_product_attention

    unless_causal = MaskType.NO_MASK if key_counts is None else MaskType.PADDING
    output, log_total = dot_product_attention(
        queries,
        keys,
        values,
        mask=None if mask is None else mask[:, None],
        q_seqlen=None if key_counts is None else jnp.full_like(key_counts, queries.shape[1]),
        kv_seqlen=key_counts,
        scale=scale,
        mask_type=MaskType.CAUSAL if causal else unless_causal,
        sliding_window_length=window,
        return_residual=True,
    )
    return Attended(output, log_total.swapaxes(1, 2)[..., None])
