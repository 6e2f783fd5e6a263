"""Blockwise attention in plain XLA, for every platform."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import Attended, Softmax, Tiling
from jaxllm.kernels.ring import Ring, Span, read


def attend(
    queries: Float[Array, "batch heads lines dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    tiling: Tiling,
    *,
    fixed_loops: bool,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`.

    With `fixed_loops` it visits as many blocks of pages as the span's bound allows, so that a GPU's host never waits.
    """
    batch, heads, lines, dim = queries.shape
    size = tiling.key_block
    block_lines = tiling.query_block * tiling.group
    query_blocks = lines // block_lines
    firsts, counts = tiling.visits(span, key_ends, query_blocks)
    most_visits = None
    if fixed_loops and span.table is not None:
        most_visits = span.most_blocks(size, tiling.query_block, tiling.window)

    def attend_block(step: tuple[Array, Array, Array, Array]) -> Attended:
        block_queries, offset, first, count = step

        def visit(index: Array, state: Softmax) -> Softmax:
            blocks = first + index
            mask = jnp.repeat(tiling.mask(span, offset, blocks, key_ends), heads, axis=0)
            held = read(ring, layer, span, blocks * size, size)
            keys, values, scales = jax.tree.map(lambda x: x.reshape(batch * heads, *x.shape[2:]), held)
            return tiling.accumulate(state, block_queries, keys, values, mask, [x[:, None] for x in scales])

        empty = Softmax.empty((batch * heads, block_lines, ring.values.shape[4]))
        return lax.fori_loop(0, most_visits or count.max(), visit, empty).finish()

    blocked = queries.reshape(batch * heads, query_blocks, block_lines, dim).swapaxes(0, 1)
    offsets = jnp.arange(query_blocks, dtype=jnp.int32) * tiling.query_block
    parts = lax.map(attend_block, (blocked, offsets, firsts.T, counts.T))
    return Attended(*(part.swapaxes(0, 1).reshape(batch, heads, lines, -1) for part in parts))
