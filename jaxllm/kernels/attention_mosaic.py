"""Blockwise attention as a Pallas Mosaic GPU kernel, for Hopper. It reads the stacked cache where it lies.

A program takes a tile, which is 64 lines of queries, and some of the keys that they see. JAX's own pipeline fetches
every block, so the kernel has no barrier of its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels import mosaic
from jaxllm.kernels.blockwise import MASKED, Attended, Tiling, WorkList
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.mosaic import LINES, Ref
from jaxllm.kernels.ring import Ring, Span, page_of

_KEY_BLOCK = 64
_SWIZZLED_LINES = 8  # a block in shared memory is laid out in groups of so many
_BUSY_PROGRAMS = 264  # two for each of an H100's multiprocessors
_MOST_SPLITS = 32
State = tuple[Float[Array, " lines"], Float[Array, " lines"], Float[Array, "lines columns"]]


class _Splits(NamedTuple):
    """Each is a tile, and a run of the blocks of keys that it sees."""

    tiles: Int[Array, " splits"]
    first_blocks: Int[Array, " splits"]
    block_counts: Int[Array, " splits"]


@dataclass(frozen=True)
class _Sizes:
    heads: int
    page_size: int
    line_blocks: int  # the tiles of a batch entry
    tile_lines: int  # a tile's own lines; in decode, the rest of its 64 are the next tiles', and are dropped
    columns: int  # of the output that one program makes, which is a slab
    slabs: int
    is_latent: bool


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
    key_dim, value_dim = ring.keys.shape[4], ring.values.shape[4]
    # More columns would not fit a program's registers, or its shared memory.
    columns = min(value_dim, 256 if key_dim <= 256 else 128)
    tile_lines = min(lines + -lines % _SWIZZLED_LINES, LINES)
    sizes = _Sizes(heads, ring.page_size, -(-lines // LINES), tile_lines, columns, value_dim // columns, dim > key_dim)
    firsts, ends = _seen_by_lines(span, key_ends, tiling, lines)

    busy = _BUSY_PROGRAMS // (heads * sizes.slabs)
    if span.table is None:
        most_splits = min(busy // len(firsts), ring.page_size // (2 * _KEY_BLOCK))
    else:
        most_splits = span.most_blocks(_KEY_BLOCK, lines // tiling.group, tiling.window) // 2
        # Without a window, one long sequence may hold most of the keys of a large batch.
        most_splits = min(most_splits, busy // len(firsts) if tiling.window or sizes.line_blocks > 1 else busy)
    splits, by_tile = _split(firsts, ends, min(most_splits, _MOST_SPLITS), busy)

    shapes = [(len(splits.tiles), heads, tile_lines, value_dim), (sizes.slabs, len(splits.tiles), heads, LINES)]
    call = mosaic.kernel(
        partial(_kernel, sizes, tiling.scale, interpret),
        [jax.ShapeDtypeStruct(own, jnp.float32) for own in shapes],
        {"program": len(splits.tiles) * sizes.slabs * heads},
        interpret=interpret,
    )
    # The kernel sees the stack as one list of pages, and those as one list of slots.
    first_page = layer * ring.keys.shape[1]
    rows, table = span.rows + first_page, None
    if span.table is not None:
        table = span.table._replace(pages=span.table.pages + first_page)
    slots = [from_storage(x).reshape(-1, *x.shape[4:]) for x in jax.tree.leaves(ring)]
    in_tiles = jnp.pad(queries, ((0, 0), (0, 0), (0, -lines % tile_lines), (0, 0))).reshape(-1, dim)
    padded = jnp.pad(in_tiles, ((0, LINES - tile_lines), (0, 0)))
    outputs, log_totals = call(splits, rows, table, firsts, ends, padded, slots)
    merged = _merged(Attended(outputs[:, :, :lines], log_totals[0, :, :, :lines, None]), by_tile)

    def by_entry(x: Float[Array, "tiles heads tile_lines dim"]) -> Float[Array, "batch heads lines dim"]:
        return x.reshape(batch, -1, *x.shape[1:]).swapaxes(1, 2).reshape(batch, heads, -1, x.shape[3])[:, :, :lines]

    return Attended(*map(by_entry, merged))


def _seen_by_lines(
    span: Span, key_ends: Int[Array, " batch"], tiling: Tiling, lines: int
) -> tuple[Int[Array, "tiles lines"], Int[Array, "tiles lines"]]:
    """The range of key positions that each line sees. That of padding is empty."""
    time = lines // tiling.group
    firsts, ends = span.seen(time, tiling.window, key_ends)
    ends = jnp.where(jnp.arange(time) < span.lengths[:, None], ends, 0)

    def by_line(x: Int[Array, "batch time"]) -> Int[Array, "tiles lines"]:
        padded = jnp.pad(jnp.repeat(x, tiling.group, axis=1), ((0, 0), (0, -lines % LINES)))
        return padded.astype(jnp.int32).reshape(-1, LINES)

    return by_line(firsts), by_line(ends)


def _split(
    firsts: Int[Array, "tiles lines"], ends: Int[Array, "tiles lines"], most: int, busy: int
) -> tuple[_Splits, Int[Array, "tiles most"] | None]:
    """Decode has too few tiles to fill the card. So `busy` splits are shared out by the keys that each tile sees.

    It also gives each tile's splits, with a number past the end for those that it lacks.
    """
    first_blocks = firsts[:, 0] // _KEY_BLOCK
    blocks = jnp.maximum(-(-ends.max(axis=1) // _KEY_BLOCK) - first_blocks, 0)
    if most <= 1:
        return _Splits(jnp.arange(len(blocks), dtype=jnp.int32), first_blocks, blocks), None
    size = min(len(blocks) * most, len(blocks) + busy)
    counts = jnp.minimum(blocks * busy // jnp.maximum(blocks.sum(), 1), blocks // 2).clip(1, most)
    tiles, numbers, begins = WorkList.of(counts, size)
    start, stop = (blocks[tiles] * jnp.minimum(x, counts[tiles]) // counts[tiles] for x in (numbers, numbers + 1))
    by_tile = jnp.where(jnp.arange(most) < counts[:, None], begins[:, None] + jnp.arange(most), size)
    return _Splits(tiles, first_blocks[tiles] + start, stop - start), by_tile


def _merged(splits: Attended, by_tile: Int[Array, "tiles most"] | None) -> Attended:
    if by_tile is None:
        return splits
    outputs = splits.output.at[by_tile].get(mode="fill", fill_value=0)
    log_totals = splits.log_total.at[by_tile].get(mode="fill", fill_value=MASKED)
    log_total = jax.nn.logsumexp(log_totals, axis=1)
    return Attended((outputs * jnp.exp(log_totals - log_total[:, None])).sum(axis=1), log_total)


def _kernel(sizes: _Sizes, scale: float, interpret: bool, *refs: Ref) -> None:
    splits, rows, table, firsts, ends, queries, (keys, values, *scales), outputs, log_totals = refs
    rest, head = mosaic.divide(lax.axis_index("program"), sizes.heads)
    split, slab = mosaic.divide(rest, sizes.slabs)
    tile, first_block = splits.tiles[split], splits.first_blocks[split]
    entry, line_block = mosaic.divide(tile, sizes.line_blocks)
    key_dim, columns = keys.shape[1], sizes.columns
    # A latent is part of the key too, so the program fetches all its slabs. Its own comes first.
    slabs = [lax.rem(slab + n, jnp.int32(sizes.slabs)) for n in range(sizes.slabs if sizes.is_latent else 1)]

    def block_of(step: Array) -> Array:
        position = (first_block + step) * _KEY_BLOCK
        page = page_of(rows, table, entry, position, sizes.page_size)
        in_page = sizes.page_size // _KEY_BLOCK
        return (page * sizes.heads + head) * in_page + lax.rem(first_block + step, jnp.int32(in_page))

    def with_queries(_: Any, own_firsts: Ref, own_ends: Ref, key_queries: Ref, *latent_queries: Ref) -> None:
        first, end = own_firsts[...], own_ends[...]

        def visit(step: tuple[Array], own_keys: Ref, *others: Any) -> State:
            own_values, own_scales = others[: len(slabs)], others[len(slabs) : -1]
            peak, total, weighted = others[-1]

            def scaled(x: Float[Array, "lines keys"], half: int) -> Float[Array, "lines keys"]:
                return x * lax.broadcast_in_dim(own_scales[half][...], x.shape, [1]) if own_scales else x

            def scores_of(lanes: Ref, block: Ref) -> Float[Array, "lines keys"]:
                return mosaic.in_bfloat16(block, partial(mosaic.product_with_transpose, lanes))

            scores = scaled(scores_of(key_queries, own_keys), 0)
            for lanes, block in zip(latent_queries, own_values, strict=False):
                scores += scaled(scores_of(lanes, block), 1)
            positions = lax.broadcasted_iota(jnp.int32, scores.shape, 1) + (first_block + step[0]) * _KEY_BLOCK
            mask = (positions >= _along(first, scores)) & (positions < _along(end, scores))
            scores = jnp.where(mask, scores * scale, MASKED)
            new_peak = jnp.maximum(peak, scores.max(axis=1))
            # Under this floor masked scores weigh 0 even on a line that has seen no key yet.
            weights = jnp.exp(scores - _along(jnp.maximum(new_peak, MASKED / 2), scores))
            decay = jnp.exp(peak - new_peak)
            add = partial(
                mosaic.add_product,
                weighted * _along(decay, weighted),
                scaled(weights, 1).astype(queries.dtype),
                interpret=interpret,
            )
            return new_peak, total * decay + weights.sum(axis=1), mosaic.in_bfloat16(own_values[0], add)

        zeros = jnp.zeros(LINES, jnp.float32)
        peak, total, weighted = plgpu.emit_pipeline(
            visit,
            grid=(splits.block_counts[split],),
            in_specs=[
                plgpu.BlockSpec((_KEY_BLOCK, key_dim), lambda step: (block_of(step), 0)),
                *(plgpu.BlockSpec((_KEY_BLOCK, columns), lambda step, own=own: (block_of(step), own)) for own in slabs),
                *(plgpu.BlockSpec((_KEY_BLOCK,), lambda step: (block_of(step),)) for _ in scales),
            ],
            max_concurrent_steps=2,
            init_carry=(zeros + MASKED, zeros, jnp.zeros((LINES, columns), jnp.float32)),
        )(keys, *[values] * len(slabs), *scales)
        total = jnp.maximum(total, 1.0)  # the peak's own term makes it at least 1, unless no key was visible
        own_outputs = outputs.at[split, head, :, pl.ds(slab * columns, columns)]
        mosaic.store_first_lines(own_outputs, weighted / _along(total, weighted))
        log_totals[slab, split, head] = peak + jnp.log(total)

    first_line = ((entry * sizes.heads + head) * sizes.line_blocks + line_block) * sizes.tile_lines
    own_queries = queries.at[pl.ds(pl.multiple_of(first_line, _SWIZZLED_LINES), LINES)]
    line_spec = plgpu.BlockSpec((LINES,), lambda _: (0,))
    specs = [line_spec, line_spec, plgpu.BlockSpec((LINES, key_dim), lambda _: (0, 0))]
    inputs = [firsts.at[tile], ends.at[tile], own_queries]
    if sizes.is_latent:
        specs += [plgpu.BlockSpec((LINES, columns), lambda _, own=own: (0, own)) for own in slabs]
        inputs += [own_queries.at[:, key_dim:]] * len(slabs)
    plgpu.emit_pipeline(with_queries, grid=(1,), in_specs=specs)(*inputs)


def _along(x: Array, like: Array) -> Array:
    """One value a line, spread over the columns of `like`."""
    return lax.broadcast_in_dim(x, like.shape, [0])
