"""Decode attention as one masked product, in plain XLA. It has no loop, so a GPU runs it without waiting for the host.

It reads every slot of a ring within the span's extent. Of pages, it copies as many as the table has room for.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.blockwise import MASKED, Attended, WorkList, fold, product, scores_of, unfold
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.ring import Chunk, Ring, Span, held_positions, held_rows, read, widened


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`."""
    _, time, heads, _ = queries.shape
    group = heads // ring.keys.shape[2]
    folded = fold(queries, group)
    firsts, ends = span.seen(time, window, key_ends)
    if span.table is None:
        positions = held_positions(ring, span, key_ends)
        mask = (positions >= firsts) & (positions < ends)
        attended = _masked_product(folded, held_rows(ring, layer, span, positions.shape[1]), mask[:, None], scale)
    else:
        firsts, ends = (x.repeat(group, axis=1)[..., None] for x in (firsts, ends))
        attended = _over_pages(folded, ring, layer, span, firsts, ends, scale)
    return unfold(attended, group, time)


def _over_pages(
    queries: Float[Array, "batch heads lines dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    firsts: Int[Array, "batch lines 1"],
    ends: Int[Array, "batch lines 1"],
    scale: float,
) -> Attended:
    """Each page gets its entry's queries, so a long sequence costs the short ones beside it nothing."""
    assert span.table is not None
    size = ring.page_size
    first_pages = firsts[:, 0, 0] // size
    counts = jnp.where(span.lengths > 0, -(-ends.max(axis=(1, 2)) // size) - first_pages, 0)
    owners, numbers, _ = WorkList.of(counts, len(span.table.pages))
    page_starts = (first_pages[owners] + numbers) * size
    positions = page_starts[:, None, None] + jnp.arange(size)
    mask = (positions >= firsts[owners]) & (positions < ends[owners])
    parts = _masked_product(queries[owners], read(ring, layer, span.take(owners), page_starts, size), mask, scale)
    return _merged(parts, owners, len(queries), queries.dtype)


def _masked_product(
    queries: Float[Array, "batch heads lines dim"], held: Ring, mask: Bool[Array, "batch #lines keys"], scale: float
) -> Attended:
    keys, values = (from_storage(half).astype(queries.dtype) for half in (held.keys, held.values))
    scales = [x[:, :, None] for x in held.scales]
    scores = jnp.where(mask[:, None], scores_of(queries, keys, values, scale, scales), MASKED)
    peak = scores.max(axis=-1, keepdims=True)
    # A line that sees no key gets the mean of its stale values, which are finite, and a total that gives it no weight.
    weights = jnp.exp(scores - peak)
    total = weights.sum(axis=-1, keepdims=True)
    weights /= total
    if scales:
        weights *= scales[1]
    output = product("bhgs,bhsd->bhgd", weights.astype(values.dtype), values)
    return Attended(output, peak + jnp.log(total))


def _merged(parts: Attended, owners: Int[Array, " parts"], batch: int, dtype: jnp.dtype) -> Attended:
    """Adds up each entry's parts by a matmul. A GPU's scatter would add them in another order on each run."""
    owns = owners == jnp.arange(batch)[:, None]
    by_line = owns[..., None, None, None]
    log_total = jax.nn.logsumexp(jnp.where(by_line, parts.log_total, MASKED), axis=1)
    weighted = (parts.output * jnp.exp(parts.log_total - log_total[owners])).astype(dtype)
    # A value that is not finite would reach every entry through the matmul, so it goes to its own entry apart.
    is_finite = jnp.isfinite(weighted).all(axis=-1, keepdims=True)
    output = product("bp,phgd->bhgd", owns.astype(dtype), jnp.where(is_finite, weighted, 0))
    return Attended(jnp.where((by_line & ~is_finite).any(axis=1), jnp.nan, output), log_total)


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
