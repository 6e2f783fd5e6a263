"""Blockwise attention in plain XLA, for every platform."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels.blockwise import Attended, Softmax, Tiling
from jaxllm.kernels.ring import Ring, Span


def attend(
    queries: Float[Array, "batch heads lines dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    tiling: Tiling,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`."""
    batch, heads, lines, dim = queries.shape
    size = tiling.key_block
    ring_blocks = ring.keys.shape[3] // size
    block_lines = tiling.query_block * tiling.group
    query_blocks = lines // block_lines
    firsts, counts = tiling.visits(span, key_ends, query_blocks)

    def read(stack: Shaped[Array, "..."], blocks: Int[Array, " batch"]) -> Shaped[Array, "merged keys *dim"]:
        def one(row: Array, block: Array) -> Array:
            zero = jnp.int32(0)
            corner = (layer, row, zero, block % ring_blocks * size, zero)[: stack.ndim]
            return lax.dynamic_slice(stack, corner, (1, 1, heads, size, *stack.shape[4:]), allow_negative_indices=False)

        found = one(span.rows[0], blocks[0]) if batch == 1 else jax.vmap(one)(span.rows, blocks)
        return found.reshape(batch * heads, size, *stack.shape[4:])

    def attend_block(step: tuple[Array, Array, Array, Array]) -> Attended:
        block_queries, offset, first, count = step

        def visit(index: Array, state: Softmax) -> Softmax:
            blocks = first + index
            mask = jnp.repeat(tiling.mask(span, offset, blocks, key_ends), heads, axis=0)
            keys, values, scales = jax.tree.map(lambda stack: read(stack, blocks), ring)
            return tiling.accumulate(state, block_queries, keys, values, mask, [x[:, None] for x in scales])

        empty = Softmax.empty((batch * heads, block_lines, ring.values.shape[4]))
        return lax.fori_loop(0, count.max(), visit, empty).finish()

    blocked = queries.reshape(batch * heads, query_blocks, block_lines, dim).swapaxes(0, 1)
    offsets = jnp.arange(query_blocks, dtype=jnp.int32) * tiling.query_block
    parts = lax.map(attend_block, (blocked, offsets, firsts.T, counts.T))
    return Attended(*(part.swapaxes(0, 1).reshape(batch, heads, lines, -1) for part in parts))
