"""Blockwise attention as a Pallas TPU kernel, for prefill and decode.

The kernel takes the whole stacked cache and the layer's index, since XLA would copy a slice to hand it over.
Its last grid axis is sized at run time, so a step costs what the rows hold, not what they could hold.
A block of keys may be several pages, each of which the pipeline fetches as an input of its own.
"""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import Attended, Softmax, Tiling, WorkList
from jaxllm.kernels.ring import PageTable, Ring, Span, page_of

Ref = Any
_STEP_BYTES = 2**20  # for a step's keys, and for its scores; the buffers then fit 16 MB of VMEM


class _Walk(NamedTuple):
    """Over pages, the entries' steps follow one another, so that short sequences do not idle beside a long one."""

    entries: Int[Array, " steps"]
    begins: Int[Array, " batch"]  # each entry's first step
    cuts: Int[Array, " runs+1"]  # a run of steps for each core, on the chips that have two

    @classmethod
    def of(cls, counts: Int[Array, " batch"], most_steps: int) -> "_Walk":
        counts = jnp.maximum(counts, 1)  # an entry that sees nothing still writes its output
        work, total = WorkList.of(counts, most_steps), counts.sum()
        cuts = [jnp.int32(0), total]
        if len(counts) > 1:
            later = work.begins[1:]
            cuts.insert(1, later[jnp.abs(2 * later - total).argmin()])
        return cls(work.owners, work.begins, jnp.stack(cuts))


class _Plan(NamedTuple):
    """What the kernel has in scalar memory."""

    layer: Int[Array, " 1"]
    rows: Int[Array, " batch"]
    table: PageTable | None
    walk: _Walk | None
    starts: Int[Array, " batch"]
    key_ends: Int[Array, " batch"]
    firsts: Int[Array, " batch*query_blocks"]  # the first block of keys that each block of queries sees
    counts: Int[Array, " batch*query_blocks"]

    def place(self, run: Array, index: Array) -> tuple[Array, Array]:
        """The entry at a point of the grid, and its step. Without a walk, each entry has a run to itself."""
        if self.walk is None:
            return run, index
        entries, begins, cuts = self.walk
        step = cuts[run] + index
        entry = entries[jnp.minimum(step, cuts[run + 1] - 1)]
        return entry, step - begins[entry]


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
    size, value_dim, page_size = tiling.key_block, ring.values.shape[4], ring.page_size
    part = min(size, page_size)
    block_lines = tiling.query_block * tiling.group
    query_blocks = lines // block_lines
    firsts, counts = tiling.visits(span, key_ends, query_blocks)
    # Decode has few lines, so it takes several heads a step to spread the step's fixed cost.
    # Keys count at the queries' width, to which the kernel widens an int8 cache.
    head_bytes = max(size * dim * queries.dtype.itemsize, block_lines * max(size, dim) * 4)
    step_heads = max(n for n in range(1, heads + 1) if heads % n == 0 and (n == 1 or n * head_bytes <= _STEP_BYTES))

    runs, steps, walk = batch, jnp.maximum(counts.max(), 1), None
    if span.table is not None:
        most_steps = len(span.table.pages) * page_size // size + 2 * batch
        if span.extent.shares_runs:
            most_steps = batch * span.most_blocks(size, lines // tiling.group, tiling.window)
        walk = _Walk.of(counts.max(axis=1), most_steps)
        runs, steps = len(walk.cuts) - 1, jnp.diff(walk.cuts).max()

    def query_index(run: Array, head: Array, block: Array, index: Array, plan: Ref) -> tuple[Array | int, ...]:
        return plan.place(run, index)[0], head, block, 0

    def key_index(offset: int, run: Array, head: Array, block: Array, index: Array, plan: Ref) -> tuple[Any, ...]:
        entry, step = plan.place(run, index)
        at = entry * query_blocks + block
        # Steps past the last needed block name it again, which fetches nothing.
        position = (plan.firsts[at] + jnp.maximum(jnp.minimum(step, plan.counts[at] - 1), 0)) * size + offset
        page = page_of(plan.rows, plan.table, entry, position, page_size)
        return plan.layer[0], page, head, lax.div(lax.rem(position, jnp.int32(page_size)), jnp.int32(part)), 0

    def scale_index(*arguments: Any) -> tuple[Array | int, ...]:
        layer, page, _, block, _ = key_index(*arguments)
        return layer, page, 0, block  # every head, since a block cannot cut its last axis but one freely

    def ahead_index(*arguments: Any) -> tuple[Array | int, ...]:
        entry, _, block, _ = query_index(*arguments)
        return entry, block, 0

    def ring_specs(offset: int) -> Ring:
        def spec(stack: Array) -> pl.BlockSpec:
            if stack.ndim == 4:
                return pl.BlockSpec((None, None, heads, part), partial(scale_index, offset))
            return pl.BlockSpec((None, None, step_heads, part, stack.shape[4]), partial(key_index, offset))

        return jax.tree.map(spec, ring)

    wide, column = (step_heads, block_lines, value_dim), (step_heads, block_lines, 1)
    query_spec = pl.BlockSpec((None, step_heads, block_lines, dim), query_index)
    part_specs = [ring_specs(offset) for offset in range(0, size, part)]
    ahead = [] if span.ahead is None else [jnp.repeat(span.ahead, tiling.group, axis=1)[..., None]]
    ahead_specs = [pl.BlockSpec((1, block_lines, 1), ahead_index) for _ in ahead]
    call = pl.pallas_call(
        partial(_kernel, tiling, query_blocks),
        out_shape=[
            jax.ShapeDtypeStruct((batch, heads, lines, value_dim), jnp.float32),
            jax.ShapeDtypeStruct((batch, heads, lines, 1), jnp.float32),
        ],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(runs, heads // step_heads, query_blocks, steps),
            in_specs=[query_spec, part_specs, ahead_specs],
            out_specs=[pl.BlockSpec((None, *shape), query_index) for shape in (wide, column)],
            scratch_shapes=[pltpu.VMEM(shape, jnp.float32) for shape in (column, column, wide)],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "parallel", "parallel", "arbitrary")),
        interpret=interpret,
        name="decode_attention" if lines == tiling.group else "prefill_attention",
    )
    plan = _Plan(layer[None], span.rows, span.table, walk, span.starts, key_ends, firsts.ravel(), counts.ravel())
    if not interpret:  # or XLA may move a small stack into VMEM and back, whole, for every layer
        ring = jax.tree.map(lambda x: pltpu.with_memory_space_constraint(x, pltpu.HBM), ring)
    return Attended(*call(plan, queries, [ring] * len(part_specs), ahead))


def _kernel(tiling: Tiling, query_blocks: int, *refs: Ref) -> None:
    plan, queries, parts, ahead, output, log_total, *running = refs
    run, head_block, block, index = map(pl.program_id, range(4))
    entry, step = plan.place(run, index)
    at = entry * query_blocks + block

    def load() -> Softmax:
        return Softmax(*(ref[...] for ref in running))

    def store(state: Softmax) -> None:
        for ref, value in zip(running, state, strict=True):
            ref[...] = value

    @pl.when(step == 0)
    def _start() -> None:
        store(Softmax.empty(output.shape))

    @pl.when(step < plan.counts[at])
    def _visit() -> None:
        shape, first = (1, queries.shape[1], tiling.key_block), (plan.firsts[at] + step) * tiling.key_block
        mask = tiling.visible(
            lax.broadcasted_iota(jnp.int32, shape, 1),
            lax.broadcasted_iota(jnp.int32, shape, 2) + first,
            plan.starts[entry] + block * tiling.query_block,
            plan.key_ends[entry],
            ahead[0][...] if ahead else None,
        )
        own = [pl.ds(head_block * queries.shape[0] + head, 1) for head in range(queries.shape[0])]

        def joined(*refs: Ref) -> Array:
            if len(refs[0].shape) == 2:  # scales
                return jnp.concatenate([jnp.stack([ref[head, :] for head in own]) for ref in refs], axis=2)
            return jnp.concatenate([ref[...] for ref in refs], axis=1)

        keys, values, scales = jax.tree.map(joined, *parts)
        store(tiling.accumulate(load(), queries[...], keys, values, mask, scales))

    @pl.when(step == jnp.maximum(plan.counts[at], 1) - 1)
    def _finish() -> None:
        output[...], log_total[...] = load().finish()
