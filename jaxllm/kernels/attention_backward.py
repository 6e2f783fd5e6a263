"""The gradient of uncached attention in plain XLA. It visits the blocks that the forward pass did, and no others."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from jaxllm.kernels.backend import COSTLY
from jaxllm.kernels.blockwise import Attended, Tiling, product
from jaxllm.kernels.ring import Ring, Span

Folded = Float[Array, "batch heads lines dim"]
Forward = Callable[[Folded, Ring, Span], Attended]
Saved = tuple[Folded, Ring, Span, Attended]


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def differentiable(forward: Forward, tiling: Tiling, queries: Folded, new: Ring, span: Span) -> Attended:
    """`forward`'s result. `new` is one layer that holds the batch's own keys, from position 0."""
    return forward(queries, new, span)


def _forward(forward: Forward, tiling: Tiling, queries: Folded, new: Ring, span: Span) -> tuple[Attended, Saved]:
    result = Attended(*(checkpoint_name(x, COSTLY) for x in forward(queries, new, span)))
    return result, (queries, new, span, result)


def _backward(forward: Forward, tiling: Tiling, saved: Saved, cotangent: Attended) -> tuple[Folded, Ring, None]:
    queries, new, span, result = saved
    batch, heads, lines, _ = queries.shape
    size, block_lines = tiling.key_block, tiling.query_block * tiling.group
    firsts, counts = tiling.visits(span, span.lengths, lines // block_lines)
    keys, values = (x.reshape(batch * heads, *x.shape[3:]).astype(queries.dtype) for x in new[:2])

    def query_block(totals: tuple[Array, Array], step: tuple[Array, ...]) -> tuple[tuple[Array, Array], Array]:
        q, d_output, centre, log_total, offset, first, end = step

        def visit(block: Array, sums: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            def part(x: Array) -> Array:
                return lax.dynamic_slice_in_dim(x, block * size, size, axis=1)

            def add(total: Array, term: Array) -> Array:
                return lax.dynamic_update_slice_in_dim(total, part(total) + term, block * size, axis=1)

            mask = jnp.repeat(tiling.mask(span, offset, jnp.full(batch, block), span.lengths), heads, axis=0)
            weights = jnp.where(mask, jnp.exp(product("hqd,hkd->hqk", q, part(keys)) * tiling.scale - log_total), 0)
            d_scores = weights * (product("hqd,hkd->hqk", d_output, part(values)) - centre) * tiling.scale
            d_scores, weights = d_scores.astype(q.dtype), weights.astype(q.dtype)
            return (
                sums[0] + product("hqk,hkd->hqd", d_scores, part(keys)),
                add(sums[1], product("hqk,hqd->hkd", d_scores, q)),
                add(sums[2], product("hqk,hqd->hkd", weights, d_output)),
            )

        d_q, d_keys, d_values = lax.fori_loop(first, end, visit, (jnp.zeros(q.shape, jnp.float32), *totals))
        return (d_keys, d_values), d_q

    centres = (cotangent.output * result.output).sum(axis=-1, keepdims=True) - cotangent.log_total
    by_line = (queries, cotangent.output.astype(queries.dtype), centres, result.log_total)
    blocked = [x.reshape(batch * heads, -1, block_lines, x.shape[-1]).swapaxes(0, 1) for x in by_line]
    offsets = jnp.arange(lines // block_lines, dtype=jnp.int32) * tiling.query_block
    steps = (*blocked, offsets, firsts.min(axis=0), (firsts + counts).max(axis=0))
    zeros = (jnp.zeros(keys.shape, jnp.float32), jnp.zeros(values.shape, jnp.float32))
    totals, d_queries = lax.scan(query_block, zeros, steps)
    d_keys, d_values = (total.reshape(x.shape).astype(x.dtype) for total, x in zip(totals, new[:2], strict=True))
    return d_queries.swapaxes(0, 1).reshape(queries.shape).astype(queries.dtype), Ring(d_keys, d_values), None


differentiable.defvjp(_forward, _backward)
