"""Blockwise attention as a Pallas TPU kernel, for prefill and decode.

The kernel takes the whole stacked cache and the layer's index, since XLA would copy a slice to hand it over.
Its last grid axis is sized at run time, so a step costs what the rows hold, not what they could hold.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import Attended, Softmax, Tiling
from jaxllm.kernels.ring import Ring, Span

Ref = Any
_STEP_BYTES = 2**20  # for a step's keys, and for its scores; the buffers then fit 16 MB of VMEM


def attend(
    queries: Float[Array, "batch heads lines dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    tiling: Tiling,
    *,
    interpret: bool,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`."""
    batch, heads, lines, dim = queries.shape
    size, value_dim = tiling.key_block, ring.values.shape[4]
    ring_blocks = ring.keys.shape[3] // size
    block_lines = tiling.query_block * tiling.group
    query_blocks = lines // block_lines
    firsts, counts = tiling.visits(span, key_ends, query_blocks)
    # Decode has few lines, so it takes several heads a step to spread the step's fixed cost.
    # Keys count at the queries' width, to which the kernel widens an int8 cache.
    head_bytes = max(size * dim * queries.dtype.itemsize, block_lines * max(size, dim) * 4)
    step_heads = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or n * head_bytes <= _STEP_BYTES))

    def query_index(entry: Array, head: Array, block: Array, *_: Ref) -> tuple[Array | int, ...]:
        return entry, head, block, 0

    def key_index(entry: Array, head: Array, block: Array, step: Array, *scalars: Ref) -> tuple[Array | int, ...]:
        layer, rows, _, _, firsts, counts = scalars
        at = entry * query_blocks + block
        # Steps past the last needed block name it again, which fetches nothing.
        position_block = firsts[at] + jnp.maximum(jnp.minimum(step, counts[at] - 1), 0)
        return layer[0], rows[entry], head, lax.rem(position_block, jnp.int32(ring_blocks)), 0

    def scale_index(*arguments: Any) -> tuple[Array | int, ...]:
        layer, row, _, block, _ = key_index(*arguments)
        return layer, row, 0, block  # every head, since a block cannot cut its last axis but one freely

    wide, column = (step_heads, block_lines, value_dim), (step_heads, block_lines, 1)
    query_spec = pl.BlockSpec((None, step_heads, block_lines, dim), query_index)
    key_spec: Any = pl.BlockSpec((None, None, step_heads, size, ring.keys.shape[4]), key_index)
    value_spec: Any = pl.BlockSpec((None, None, step_heads, size, value_dim), key_index)
    scale_specs: Any = tuple(pl.BlockSpec((None, None, heads, size), scale_index) for _ in ring.scales)
    ahead = [] if span.ahead is None else [jnp.repeat(span.ahead, tiling.group, axis=1)[..., None]]
    ahead_specs = [pl.BlockSpec((1, block_lines, 1), lambda entry, _, block, *__: (entry, block, 0)) for _ in ahead]
    call = pl.pallas_call(
        partial(_kernel, tiling, query_blocks),
        out_shape=[
            jax.ShapeDtypeStruct((batch, heads, lines, value_dim), jnp.float32),
            jax.ShapeDtypeStruct((batch, heads, lines, 1), jnp.float32),
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=6,
            grid=(batch, heads // step_heads, query_blocks, jnp.maximum(counts.max(), 1)),
            in_specs=[query_spec, Ring(key_spec, value_spec, scale_specs), ahead_specs],
            out_specs=[pl.BlockSpec((None, *shape), query_index) for shape in (wide, column)],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in (column, column, wide)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="decode_attention" if lines == tiling.group else "prefill_attention",
    )
    scalars = (layer[None], span.rows, span.starts, key_ends, firsts.ravel(), counts.ravel())
    if not interpret:  # or XLA may move a small stack into VMEM and back, whole, for every layer
        ring = jax.tree.map(lambda x: pltpu.with_memory_space_constraint(x, pltpu.HBM), ring)
    return Attended(*call(*scalars, queries, ring, ahead))


def _kernel(tiling: Tiling, query_blocks: int, *refs: Ref) -> None:
    _, _, starts, key_ends, firsts, counts, queries, ring, ahead, output, log_total, *running = refs
    entry, head_block, block, step = map(pl.program_id, range(4))
    at = entry * query_blocks + block

    def load() -> Softmax:
        return Softmax(*(ref[...] for ref in running))

    def store(state: Softmax) -> None:
        for ref, value in zip(running, state, strict=True):
            ref[...] = value

    @pl.when(step == 0)
    def _start() -> None:
        store(Softmax.empty(output.shape))

    @pl.when(step < counts[at])
    def _visit() -> None:
        shape, first = (1, queries.shape[1], tiling.key_block), (firsts[at] + step) * tiling.key_block
        mask = tiling.visible(
            lax.broadcasted_iota(jnp.int32, shape, 1),
            lax.broadcasted_iota(jnp.int32, shape, 2) + first,
            starts[entry] + block * tiling.query_block,
            key_ends[entry],
            ahead[0][...] if ahead else None,
        )
        own = [pl.ds(head_block * queries.shape[0] + head, 1) for head in range(queries.shape[0])]
        scales = [jnp.stack([ref[head, :] for head in own]) for ref in ring.scales]
        store(tiling.accumulate(load(), queries[...], ring.keys[...], ring.values[...], mask, scales))

    @pl.when(step == pl.num_programs(3) - 1)
    def _finish() -> None:
        output[...], log_total[...] = load().finish()
