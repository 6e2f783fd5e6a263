"""Blockwise attention as a Pallas Mosaic GPU kernel, for Hopper. It reads the stacked ring where it lies.

A program takes 64 lines of queries and some of the keys that they see. JAX's own pipeline fetches every block, so the
kernel has no barrier of its own.
"""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels import mosaic
from jaxllm.kernels.blockwise import MASKED, Attended, Tiling
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.mosaic import LINES, Ref
from jaxllm.kernels.ring import Ring, Span

_KEY_BLOCK = 64
_BUSY_PROGRAMS = 264  # two for each of an H100's multiprocessors
_MOST_SPLITS = 32
State = tuple[Float[Array, " lines"], Float[Array, " lines"], Float[Array, "lines columns"]]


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
    capacity, value_dim = ring.values.shape[3:]
    # A program makes this many columns of the output. More would not fit its registers, or its shared memory.
    columns = min(value_dim, 256 if dim <= 256 else 128)
    line_blocks, slabs = -(-lines // LINES), value_dim // columns
    # Decode has too few lines to fill the card, so several programs share the keys.
    wanted_splits = _BUSY_PROGRAMS // (batch * heads * line_blocks * slabs)
    splits = max(min(wanted_splits, capacity // (2 * _KEY_BLOCK), _MOST_SPLITS), 1)

    firsts, ends = _seen_by_lines(span, key_ends, tiling, lines)
    cuts = _cuts(firsts, ends, splits)
    padded = jnp.pad(queries, ((0, 0), (0, 0), (0, -lines % LINES), (0, 0)))
    shape = (splits, batch, heads, line_blocks * LINES)
    call = mosaic.kernel(
        partial(_kernel, tiling.scale, columns, interpret),
        [jax.ShapeDtypeStruct((*shape, value_dim), jnp.float32), jax.ShapeDtypeStruct((slabs, *shape), jnp.float32)],
        {"line_block": line_blocks, "part": splits * slabs, "head": batch * heads},
        interpret=interpret,
    )
    stored = [from_storage(x).reshape(-1, *x.shape[2:]) for x in (ring.keys, ring.values)]
    outputs, log_totals = call(layer * ring.keys.shape[1] + span.rows, cuts, firsts, ends, padded, *stored)
    outputs, log_totals = outputs[..., :lines, :], log_totals[0, ..., :lines, None]
    log_total = jax.nn.logsumexp(log_totals, axis=0)
    return Attended((outputs * jnp.exp(log_totals - log_total)).sum(axis=0), log_total)


def _seen_by_lines(
    span: Span, key_ends: Int[Array, " batch"], tiling: Tiling, lines: int
) -> tuple[Int[Array, "batch padded"], Int[Array, "batch padded"]]:
    """The range of key positions that each line sees. That of padding is empty."""
    time = lines // tiling.group
    firsts, ends = span.seen(time, tiling.window, key_ends)
    ends = jnp.where(jnp.arange(time) < span.lengths[:, None], ends, 0)

    def by_line(x: Int[Array, "batch time"]) -> Int[Array, "batch padded"]:
        return jnp.pad(jnp.repeat(x, tiling.group, axis=1), ((0, 0), (0, -lines % LINES))).astype(jnp.int32)

    return by_line(firsts), by_line(ends)


def _cuts(
    firsts: Int[Array, "batch padded"], ends: Int[Array, "batch padded"], splits: int
) -> Int[Array, "batch line_blocks splits+1"]:
    """For each block of lines, the blocks of keys at which its programs begin, and the one at which the last ends."""
    first = firsts[:, ::LINES] // _KEY_BLOCK
    end = -(-ends.reshape(len(ends), -1, LINES).max(axis=-1) // _KEY_BLOCK)
    count = jnp.maximum(end - first, 0)
    return first[..., None] + count[..., None] * jnp.arange(splits + 1, dtype=jnp.int32) // splits


def _kernel(scale: float, columns: int, interpret: bool, *refs: Ref) -> None:
    rows, cuts, firsts, ends, queries, keys, values, outputs, log_totals = refs
    _, heads, capacity, dim = keys.shape
    line_block = lax.axis_index("line_block")
    split, slab = mosaic.divide(lax.axis_index("part"), values.shape[3] // columns)
    entry, head = mosaic.divide(lax.axis_index("head"), heads)
    lines = pl.ds(line_block * LINES, LINES)
    row, first_block = rows[entry], cuts[entry, line_block, split]
    block_count = cuts[entry, line_block, split + 1] - first_block

    def ring_block(step: Array) -> Array:
        return lax.rem(first_block + step, jnp.int32(capacity // _KEY_BLOCK))

    def with_queries(_: Any, own_queries: Ref, own_firsts: Ref, own_ends: Ref) -> None:
        first, end = own_firsts[...], own_ends[...]

        def visit(step: tuple[Array], own_keys: Ref, own_values: Ref, state: State) -> State:
            peak, total, weighted = state
            scores = mosaic.product_with_transpose(own_queries, own_keys) * scale
            positions = lax.broadcasted_iota(jnp.int32, scores.shape, 1) + (first_block + step[0]) * _KEY_BLOCK
            mask = (positions >= _along(first, scores)) & (positions < _along(end, scores))
            scores = jnp.where(mask, scores, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            # Under this floor masked scores weigh 0 even on a line that has seen no key yet.
            weights = jnp.exp(scores - _along(jnp.maximum(new_peak, MASKED / 2), scores))
            decay = jnp.exp(peak - new_peak)
            weighted = mosaic.add_product(
                weighted * _along(decay, weighted), weights.astype(values.dtype), own_values, interpret=interpret
            )
            return new_peak, total * decay + weights.sum(axis=1), weighted

        zeros = jnp.zeros(LINES, jnp.float32)
        peak, total, weighted = plgpu.emit_pipeline(
            visit,
            grid=(block_count,),
            in_specs=[
                plgpu.BlockSpec((_KEY_BLOCK, dim), lambda step: (ring_block(step), 0)),
                plgpu.BlockSpec((_KEY_BLOCK, columns), lambda step: (ring_block(step), slab)),
            ],
            max_concurrent_steps=2,
            init_carry=(zeros + MASKED, zeros, jnp.zeros((LINES, columns), jnp.float32)),
        )(keys.at[row, head], values.at[row, head])
        total = jnp.maximum(total, 1.0)  # the peak's own term makes it at least 1, unless no key was visible
        outputs[split, entry, head, lines, pl.ds(slab * columns, columns)] = weighted / _along(total, weighted)
        log_totals[slab, split, entry, head, lines] = peak + jnp.log(total)

    query_spec = plgpu.BlockSpec((LINES, dim), lambda _: (line_block, 0))
    line_spec = plgpu.BlockSpec((LINES,), lambda _: (line_block,))
    fetch_once = plgpu.emit_pipeline(with_queries, grid=(1,), in_specs=[query_spec, line_spec, line_spec])
    fetch_once(queries.at[entry, head], firsts.at[entry], ends.at[entry])


def _along(x: Array, like: Array) -> Array:
    """One value a line, spread over the columns of `like`."""
    return lax.broadcast_in_dim(x, like.shape, [0])
