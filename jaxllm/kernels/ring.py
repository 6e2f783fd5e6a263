"""A layer's KV cache, the tokens that a step adds to it, and where their keys lie.

The cache is a pool of pages, and position p lies in slot `p % page_size` of its page. With a page table, a sequence has
as many pages as it needs. Without one it has a single page, its row, which is a ring. A global layer's never wraps.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.devices.page_layout import blocks_touched
from jaxllm.devices.ring_shape import RING_AXES
from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.ragged import Ragged, Rectangle


class Ring(NamedTuple):
    """The keys and values of one stack of layers."""

    keys: Shaped[Array, "stack pages heads page_size dim"]
    values: Shaped[Array, "stack pages heads page_size value_dim"]
    scales: tuple[Float[Array, "stack pages heads page_size"], ...] = ()  # of each of the two, if they are int8

    @property
    def page_size(self) -> int:
        return self.keys.shape[3]


class PageTable(NamedTuple):
    """Position p of batch entry i lies in page `pages[offsets[i] + p // page_size]`.

    The list is flat, so its size follows the tokens that a step sees, and not the longest that a sequence may become.
    Where devices split the batch, each has its own part of the list, and counts offsets and pages from its own first.
    A model takes a list for each frame of a page, and hands each layer the list of the frame that holds it.
    """

    pages: Int[Array, "*frames listed"]
    offsets: Int[Array, " batch"]

    @classmethod
    def of(cls, pages: Sequence[Int[Any, "*frames _"]], released: Sequence[int], size: int) -> "PageTable":
        """From each entry's pages, which lack the first `released`, as those have left its window.

        An entry has its own run of the list even if it shares pages, so `size` bounds the work of a step.
        """
        counts = np.array([np.shape(own)[-1] for own in pages])
        listed = np.zeros((*np.shape(pages[0])[:-1], size), np.int32)
        listed[..., : counts.sum()] = np.concatenate(pages, axis=-1)
        offsets = (counts.cumsum() - counts - released).astype(np.int32)
        return cls(listed, offsets)  # type: ignore[arg-type]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Extent:
    """What is known of a span when it is compiled. A kernel without loops needs this to read no more than it must."""

    longest: int | None = None  # no sequence holds more tokens after the step
    in_order: bool = False  # the batch is the first rows of the cache, in order; on each device, of its own share
    shares_runs: bool = False  # entries may share a run of the table, so its size does not bound their work


class Span(NamedTuple):
    """Batch entry i adds `lengths[i]` tokens to cache row `rows[i]`, which holds `starts[i]` so far.

    With a `table`, that says where they go, and `rows` is not read. Several entries may then continue one sequence.
    They must meet at the edges of pages where whole pages are written. An image may span them. It must end in this
    step, and each entry's run of the table must reach as far as its tokens see.

    With `ragged`, a batch entry is the list of one group of devices, and the table has the offsets of its entries.
    """

    rows: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    documents: Int[Array, "batch time"] | None = None  # without a cache: where each token's own document begins
    # How many later tokens of the step each one sees too, as in an image. No token sees less far than an earlier one.
    ahead: Int[Array, "batch time"] | None = None
    extent: Extent = Extent()
    table: PageTable | None = None
    ragged: Ragged | None = None

    def positions(self, time: int) -> Int[Array, "batch time"]:
        return self.ragged.positions if self.ragged else self.starts[:, None] + jnp.arange(time, dtype=jnp.int32)

    def of_rectangle(self, rectangle: Rectangle) -> "Span":
        """On one device, the span of a part of a ragged step."""
        assert self.ragged and self.table
        starts, lengths, has_tiles = rectangle.starts[0], rectangle.lengths[0], rectangle is self.ragged.tiles
        offsets = self.table.offsets[-len(starts) :] if has_tiles else self.table.offsets[: len(starts)]
        # Without the barrier, a GPU fuses the slice into the call of the kernel, which a CUDA graph cannot then hold.
        offsets = lax.optimization_barrier(offsets)
        ahead = rectangle.take(self.ahead) if has_tiles and self.ahead is not None else None
        extent, table = Extent(self.extent.longest, shares_runs=has_tiles), self.table._replace(offsets=offsets)
        return Span(jnp.zeros_like(starts), starts, lengths, ahead=ahead, extent=extent, table=table)

    def by_entry(self) -> "Span":
        """On one device, the span of all the entries of a ragged step. `ahead` stays by token."""
        assert self.ragged
        starts = jnp.concatenate([x.starts[0] for x in self.ragged.rectangles])
        lengths = jnp.concatenate([x.lengths[0] for x in self.ragged.rectangles])
        return self._replace(rows=jnp.zeros_like(starts), starts=starts, lengths=lengths, ragged=None)

    def key_ends(self) -> Int[Array, " batch"]:
        """The position after the last key that each entry sees. With pages, an image may go on in the next entry."""
        if self.table is None or self.ahead is None:
            return self.starts + self.lengths
        return self.starts + self.reached().max(axis=1)

    def reached(self) -> Int[Array, "batch time"]:
        """The end of the keys that each token sees, counted from its entry's start. It is 0 for padding."""
        assert self.ahead is not None
        steps = jnp.arange(self.ahead.shape[1], dtype=jnp.int32)
        return jnp.where(steps < self.lengths[:, None], steps + 1 + self.ahead, 0)

    def most_blocks(self, size: int, time: int, window: int | None) -> int:
        """How many blocks of `size` positions an entry of `time` queries can see, by the extent."""
        assert self.extent.longest, "A span with pages needs a bound on its sequences."
        blocks = -(-self.extent.longest // size)
        if not window:
            return blocks
        furthest_ahead = 0 if self.ahead is None else self.ahead.size  # an image may fill the step
        return min(blocks, blocks_touched(window + time - 1 + furthest_ahead, size))

    def take(self, entries: Int[Array, " count"]) -> "Span":
        """The span of those entries, with the same list of pages."""
        assert self.table is not None
        table = self.table._replace(offsets=self.table.offsets[entries])
        return jax.tree.map(lambda x: x[entries], self._replace(table=None))._replace(table=table)

    def seen(
        self, time: int, window: int | None, key_ends: Int[Array, " batch"]
    ) -> tuple[Int[Array, "batch time"], Int[Array, "batch time"]]:
        """The first key position that each query sees, and the one after its last."""
        positions = self.positions(time)
        firsts = jnp.maximum(positions - window + 1, 0) if window else jnp.zeros_like(positions)
        if self.documents is not None:
            firsts = jnp.maximum(firsts, self.documents)
        ends = positions + 1 if self.ahead is None else positions + 1 + self.ahead
        return firsts, jnp.minimum(ends, key_ends[:, None])


class Chunk(NamedTuple):
    """The keys and values of a step's own tokens."""

    keys: Shaped[Array, "batch time heads dim"]
    values: Shaped[Array, "batch time heads value_dim"]
    scales: tuple[Float[Array, "batch time heads"], ...] = ()


def page_of(
    rows: Int[Array, " batch"], table: PageTable | None, entry: Int[Array, "..."], position: Array, page_size: int
) -> Int[Array, "..."]:
    """The page that holds a position of a batch entry. It takes a kernel's references as it does arrays.

    Whole blocks take in positions that no query sees, and that are not listed. Those get some other page.
    """
    if table is None:
        return rows[entry]
    index = table.offsets[entry] + lax.div(position, jnp.int32(page_size))
    return table.pages[lax.clamp(jnp.int32(0), index, jnp.int32(table.pages.shape[0] - 1))]


def read(ring: Ring, layer: Int[Array, ""], span: Span, firsts: Int[Array, " batch"], size: int) -> Ring:
    """Copies `size` positions of each entry from `firsts` on, which are whole pages or lie within one.

    The arrays lose their first axis, and have the batch in place of the pages.
    """
    batch, heads, part = len(firsts), ring.keys.shape[2], min(size, ring.page_size)
    positions = (firsts[:, None] + jnp.arange(0, size, part, dtype=jnp.int32)).ravel()
    pages = page_of(span.rows, span.table, jnp.arange(batch).repeat(size // part), positions, ring.page_size)
    slots = positions % ring.page_size

    def from_stack(stack: Shaped[Array, "stack pages heads page_size *dim"]) -> Shaped[Array, "batch heads size *dim"]:
        dim = stack.shape[4:]

        def one(page: Array, slot: Array) -> Array:
            corner = (layer, page, jnp.int32(0), slot, jnp.int32(0))[: stack.ndim]
            return lax.dynamic_slice(stack, corner, (1, 1, heads, part, *dim), allow_negative_indices=False)

        found = one(pages[0], slots[0]) if len(pages) == 1 else jax.vmap(one)(pages, slots)
        return found.reshape(batch, -1, heads, part, *dim).swapaxes(1, 2).reshape(batch, heads, size, *dim)

    return jax.tree.map(from_stack, ring)


def held_positions(ring: Ring, span: Span, key_ends: Int[Array, " batch"]) -> Int[Array, "batch slots"]:
    """The newest position in each slot that the span can have reached. It is negative in a slot that is still empty."""
    capacity = ring.page_size
    slots = jnp.arange(min(capacity, span.extent.longest or capacity), dtype=jnp.int32)
    last = key_ends[:, None] - 1
    return last - (last - slots) % capacity


def held_rows(ring: Ring, layer: Int[Array, ""], span: Span, slots: int) -> Ring:
    """The first slots of the span's rows in one layer. The arrays lose their first axis."""

    def take(stack: Shaped[Array, "stack rows heads capacity *dim"]) -> Shaped[Array, "batch heads slots *dim"]:
        own_layer = 0 if len(stack) == 1 else layer
        rows = slice(len(span.rows)) if span.extent.in_order else span.rows
        return stack.at[own_layer, rows, :, :slots].get(mode="promise_in_bounds", wrap_negative_indices=False)

    return jax.tree.map(take, ring)


def widened(stored: Ring | Chunk, dtype: DTypeLike) -> list[Float[Array, "..."]]:
    """The keys and the values as plain numbers, which are in `dtype` if they were int8."""
    halves = (stored.keys, stored.values)
    if not stored.scales:
        return [from_storage(half) for half in halves]
    return [(half * scales[..., None]).astype(dtype) for half, scales in zip(halves, stored.scales, strict=True)]


def with_pages_copied(rings: list[Ring], moves: Int[Array, "groups count 2"], backend: Backend) -> list[Ring]:
    """Copies from the first page of each pair to the second, in order. Each group's list is padded with -1."""

    def on_device(rings: list[Ring], moves: Int[Array, "1 count 2"]) -> list[Ring]:
        def copy(index: Array, rings: list[Ring]) -> list[Ring]:
            source, target = moves[0, index]
            pages = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, source, 1, axis=1), rings)
            # Without the barrier, reading and writing become one operation, for which XLA copies the whole pool.
            pages = lax.optimization_barrier(pages)
            return jax.tree.map(lambda x, page: lax.dynamic_update_slice_in_dim(x, page, target, axis=1), rings, pages)

        return lax.fori_loop(0, (moves[0, :, 0] >= 0).sum(), copy, rings)

    split = sharding_for(backend.mesh, rings[0].keys.shape[:3], RING_AXES[:3]).spec
    specs = (split, PartitionSpec(split[1]))
    return jax.shard_map(on_device, mesh=backend.mesh, in_specs=specs, out_specs=split, check_vma=False)(rings, moves)
