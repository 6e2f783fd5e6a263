"""Blockwise attention as a Pallas Mosaic GPU kernel, for Hopper. It reads the stacked cache where it lies.

A program takes a tile, which is 64 lines of queries, and some of the keys that they see. JAX's own pipeline fetches
every block, so the kernel has no barrier of its own.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels import mosaic
from jaxllm.kernels.blockwise import MASKED, Attended, Tiling, WorkList, merge
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.mosaic import LINES, Ref
from jaxllm.kernels.ring import Ring, Span, page_of

_KEY_BLOCK = 64
_SWIZZLED_LINES = 8  # a block in shared memory is laid out in groups of so many
_BUSY_PROGRAMS = 264  # two for each of an H100's multiprocessors
_MOST_SPLITS = 32
_MOST_MERGED = 2**17  # lines times the splits that each may have, all of which the merge looks at
Seen = tuple[Int[Array, "tiles lines"], Int[Array, "tiles lines"]]  # the range of key positions that each line sees
State = tuple[Float[Array, " lines"], Float[Array, " lines"], Float[Array, "lines columns"]]


class _Splits(NamedTuple):
    """Each is a tile, and a run of the blocks of keys that it sees."""

    tiles: Int[Array, " splits"] | None  # None if each tile is one split
    first_blocks: Int[Array, " splits"]
    block_counts: Int[Array, " splits"]


class _Part(NamedTuple):
    """Entries of one width: a whole batch, or a rectangle of a ragged step."""

    entries: int
    lines: int  # of each entry, for one KV head

    @property
    def tile_lines(self) -> int:
        """A tile's own lines. In decode, the rest of its 64 are the next tiles', and are dropped."""
        return min(self.lines + -self.lines % _SWIZZLED_LINES, LINES)

    @property
    def line_blocks(self) -> int:
        """The tiles of an entry."""
        return -(-self.lines // LINES)

    @property
    def tiles(self) -> int:
        return self.entries * self.line_blocks

    def padded(self, x: Shaped[Array, "heads entries lines *dim"]) -> Shaped[Array, "heads in_tiles *dim"]:
        padding = [(0, 0), (0, 0), (0, -self.lines % self.tile_lines), *[(0, 0)] * (x.ndim - 3)]
        return jnp.pad(x, padding).reshape(len(x), -1, *x.shape[3:])

    def places(self, first_tile: int) -> Int[Array, "entries lines"]:
        """Each line's index among the results, in which every tile counts as 64 lines."""
        return (first_tile + jnp.arange(self.entries)[:, None] * self.line_blocks) * LINES + jnp.arange(self.lines)


@dataclass(frozen=True)
class _Sizes:
    parts: tuple[_Part, ...]
    heads: int
    page_size: int
    columns: int  # of the output that one program makes, which is a slab
    slabs: int
    is_latent: bool

    def locate(self, tile: Array, head: Array) -> tuple[Array, Array]:
        """A tile's entry, and its first line among the queries."""
        entry = line = jnp.int32(0)
        for part in self.parts:
            own = tile.clip(0, part.tiles)
            entry += lax.div(own, jnp.int32(part.line_blocks))
            line += own * part.tile_lines
            tile -= part.tiles
        return entry, line + head * sum(part.tiles * part.tile_lines for part in self.parts)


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
    batch, _, lines, dim = queries.shape
    part = _Part(batch, lines)
    in_tiles = jnp.pad(part.padded(queries.swapaxes(0, 1)).reshape(-1, dim), ((0, LINES - part.tile_lines), (0, 0)))
    seen = _seen_by_lines(span, key_ends, tiling, lines)
    return _attend(in_tiles, (part,), seen, part.places(0), ring, layer, span, tiling, interpret)


def attend_listed(
    queries: Float[Array, "1 tokens heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    tiling: Tiling,
    *,
    interpret: bool,
) -> Attended:
    """The same for a ragged step. Its indices do not depend on the layer, so XLA computes them once a step."""
    assert span.ragged
    _, tokens, query_heads, dim = queries.shape
    group, first_tile = tiling.group, 0
    parts, sources, seen, places = [], [], [], []
    for rectangle in span.ragged.rectangles:
        _, entries, width = rectangle.sources.shape
        part, own = _Part(entries, width * group), span.of_rectangle(rectangle)
        by_head = rectangle.sources[..., None] * query_heads + jnp.arange(query_heads).reshape(-1, 1, 1, group)
        parts.append(part)
        sources.append(part.padded(by_head.reshape(-1, entries, part.lines)))
        seen.append(_seen_by_lines(own, own.key_ends(), tiling, part.lines))
        places.append(part.places(first_tile).reshape(entries, width, group))
        first_tile += part.tiles
    lines = jnp.pad(jnp.hstack(sources).ravel(), (0, LINES - parts[-1].tile_lines))
    in_tiles = queries.reshape(-1, dim).at[lines].get(mode="clip", wrap_negative_indices=False)
    by_token = span.ragged.listed(places, padding=first_tile * LINES)[0]
    firsts, ends = map(jnp.vstack, zip(*seen, strict=True))
    attended = _attend(in_tiles, tuple(parts), (firsts, ends), by_token, ring, layer, span, tiling, interpret)
    return Attended(*(x.reshape(1, tokens, query_heads, -1) for x in attended))


def _attend(
    queries: Float[Array, "in_tiles dim"],
    parts: tuple[_Part, ...],
    seen: Seen,
    places: Int[Array, "rows lines"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    tiling: Tiling,
    interpret: bool,
) -> Attended:
    """The results of the lines at `places`, with an axis of KV heads between the two."""
    _, pages, heads, page_size, key_dim = ring.keys.shape
    value_dim, tiles = ring.values.shape[4], len(seen[0])
    # More columns would not fit a program's registers, or its shared memory.
    columns = min(value_dim, 256 if key_dim <= 256 else 128)
    sizes = _Sizes(parts, heads, page_size, columns, value_dim // columns, queries.shape[1] > key_dim)

    busy = _BUSY_PROGRAMS // (heads * sizes.slabs)
    if span.table is None:
        most_splits = min(busy // tiles, page_size // (2 * _KEY_BLOCK))
    else:
        most_splits = span.most_blocks(_KEY_BLOCK, parts[-1].lines // tiling.group, tiling.window) // 2
        # Without a window, one long sequence may hold most of the keys of a large batch.
        most_splits = min(most_splits, busy // tiles if tiling.window else _MOST_MERGED // places.size // heads)
    splits, by_tile = _split(*seen, min(most_splits, _MOST_SPLITS), busy)

    count, lines = len(splits.block_counts), max(part.tile_lines for part in parts)
    shapes = [(count, heads, lines, value_dim), (sizes.slabs, count, heads, LINES)]
    call = mosaic.kernel(
        partial(_kernel, sizes, tiling.scale, interpret),
        [jax.ShapeDtypeStruct(own, jnp.float32) for own in shapes],
        {"program": count * sizes.slabs * heads},
        interpret=interpret,
    )
    # The kernel sees the stack as one list of pages, and those as one list of slots.
    table = span.table and span.table._replace(pages=span.table.pages + layer * pages)
    rows = None if table else span.rows + layer * pages
    slots = [from_storage(x).reshape(-1, *x.shape[4:]) for x in jax.tree.leaves(ring)]
    outputs, log_totals = call(splits, rows, table, *seen, queries, slots)
    return _merged(outputs, log_totals[0], by_tile, places)


def _seen_by_lines(span: Span, key_ends: Int[Array, " batch"], tiling: Tiling, lines: int) -> Seen:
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
) -> tuple[_Splits, Int[Array, "tiles most"]]:
    """Decode has too few tiles to fill the card. So `busy` splits are shared out by the keys that each tile sees.

    It also gives each tile's splits, with a number past the end for those that it lacks or that have no keys.
    """
    first_blocks = firsts[:, 0] // _KEY_BLOCK
    blocks = jnp.maximum(-(-ends.max(axis=1) // _KEY_BLOCK) - first_blocks, 0)
    if most <= 1:
        return _Splits(None, first_blocks, blocks), jnp.where(blocks > 0, jnp.arange(len(blocks)), len(blocks))[:, None]
    size = min(len(blocks) * most, len(blocks) + busy)
    counts = jnp.minimum(blocks * busy // jnp.maximum(blocks.sum(), 1), blocks // 2).clip(1, most)
    tiles, numbers, begins = WorkList.of(counts, size)
    start, stop = (blocks[tiles] * jnp.minimum(x, counts[tiles]) // counts[tiles] for x in (numbers, numbers + 1))
    has_keys = jnp.arange(most) < jnp.minimum(counts, blocks)[:, None]
    by_tile = jnp.where(has_keys, begins[:, None] + jnp.arange(most), size)
    return _Splits(tiles, first_blocks[tiles] + start, stop - start), by_tile


def _merged(
    outputs: Float[Array, "splits heads lines dim"],
    log_totals: Float[Array, "splits heads 64"],
    by_tile: Int[Array, "tiles most"],
    places: Int[Array, "rows lines"],
) -> Attended:
    """One reduction merges the splits, since each further one would be a launch."""
    splits = by_tile.at[places // LINES].get(mode="fill", fill_value=len(outputs))[:, None]
    where = (splits, jnp.arange(outputs.shape[1])[:, None, None], places[:, None, :, None] % LINES)
    is_written = (splits < len(outputs))[..., None]

    def taken(x: Float[Array, "splits heads lines dim"], empty: float) -> Float[Array, "rows heads lines most dim"]:
        return jnp.where(is_written, x.at[where].get(mode="clip", wrap_negative_indices=False), empty)

    def add(first: tuple[Array, Array], second: tuple[Array, Array]) -> tuple[Array, Array]:
        return merge(Attended(*first), Attended(*second)), jnp.logaddexp(first[1], second[1])

    each = jnp.broadcast_arrays(taken(outputs, 0), taken(log_totals[..., None], MASKED))
    if by_tile.shape[1] == 1:
        output, log_total = (x[..., 0, :] for x in each)
    else:
        output, log_total = lax.reduce(tuple(each), (np.float32(0), np.float32(MASKED)), add, [3])
    return Attended(output, log_total[..., :1])


def _kernel(sizes: _Sizes, scale: float, interpret: bool, *refs: Ref) -> None:
    splits, rows, table, firsts, ends, queries, (keys, values, *scales), outputs, log_totals = refs
    rest, head = mosaic.divide(lax.axis_index("program"), sizes.heads)
    split, slab = mosaic.divide(rest, sizes.slabs)
    tile, first_block = split if splits.tiles is None else splits.tiles[split], splits.first_blocks[split]
    entry, first_line = sizes.locate(tile, head)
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
        output, first_tile = weighted / _along(total, weighted), 0
        for part in sizes.parts:
            own_outputs = outputs.at[split, head, pl.ds(0, part.tile_lines), pl.ds(slab * columns, columns)]
            is_own = (tile >= first_tile) & (tile < first_tile + part.tiles)
            pl.when(is_own)(partial(mosaic.store_first_lines, own_outputs, output))
            first_tile += part.tiles
        log_totals[slab, split, head] = peak + jnp.log(total)

    own_queries = queries.at[pl.ds(pl.multiple_of(first_line, _SWIZZLED_LINES), LINES)]
    line_spec = plgpu.BlockSpec((LINES,), lambda _: (0,))
    specs = [line_spec, line_spec, plgpu.BlockSpec((LINES, key_dim), lambda _: (0, 0))]
    inputs = [firsts.at[tile], ends.at[tile], own_queries]
    if sizes.is_latent:
        specs += [plgpu.BlockSpec((LINES, columns), lambda _, own=own: (0, own)) for own in slabs]
        inputs += [own_queries.at[:, key_dim:]] * len(slabs)

    @pl.when(splits.block_counts[split] > 0)
    def _() -> None:
        plgpu.emit_pipeline(with_queries, grid=(1,), in_specs=specs)(*inputs)


def _along(x: Array, like: Array) -> Array:
    """One value a line, spread over the columns of `like`."""
    return lax.broadcast_in_dim(x, like.shape, [0])
