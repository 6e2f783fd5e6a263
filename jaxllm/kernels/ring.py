"""A layer's KV cache as a ring, the tokens that a step adds to it, and writing them there.

Position p lies in slot `p % capacity`. A global layer's ring never wraps.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.devices.mesh_rules import mesh_axes
from jaxllm.devices.ring_shape import RING_AXES
from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.cpu_bfloat16 import from_storage, to_storage
from jaxllm.kernels.int8 import Quantized, quantized

_COPIED_AT_ONCE = 256  # positions


class Ring(NamedTuple):
    """The keys and values of one stack of layers."""

    keys: Shaped[Array, "stack rows heads capacity dim"]
    values: Shaped[Array, "stack rows heads capacity value_dim"]
    scales: tuple[Float[Array, "stack rows heads capacity"], ...] = ()  # of each of the two, if they are int8


@jax.tree_util.register_static
@dataclass(frozen=True)
class Extent:
    """What is known of a span when it is compiled. A kernel without loops needs this to read no more than it must."""

    longest: int | None = None  # no row holds more tokens after the step
    in_order: bool = False  # the batch is the first rows of the cache, in order; on each device, of its own share


class Span(NamedTuple):
    """Batch entry i adds `lengths[i]` tokens to cache row `rows[i]`, which holds `starts[i]` so far."""

    rows: Int[Array, " batch"]
    starts: Int[Array, " batch"]
    lengths: Int[Array, " batch"]
    documents: Int[Array, "batch time"] | None = None  # without a cache: where each token's own document begins
    # How many later tokens of its chunk each one sees too, as in an image. No token sees less far than an earlier one.
    ahead: Int[Array, "batch time"] | None = None
    extent: Extent = Extent()

    def seen(
        self, time: int, window: int | None, key_ends: Int[Array, " batch"]
    ) -> tuple[Int[Array, "batch time"], Int[Array, "batch time"]]:
        """The first key position that each query sees, and the one after its last."""
        positions = self.starts[:, None] + jnp.arange(time, dtype=jnp.int32)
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


def as_stored(chunk: Chunk, ring: Ring) -> Chunk:
    """The chunk as the ring will hold it. Its own queries see it that way too, so that chunking changes no result."""
    # A mask hides a key that is NaN, but a weight of 0 does not hide such a value. So the fault moves to the key,
    # and reaches only the queries that see it: not earlier ones, and not the next request in this row.
    finite = jnp.isfinite(chunk.values)
    sound_keys = finite if finite.shape == chunk.keys.shape else finite.all(axis=-1, keepdims=True)
    keys = jnp.where(sound_keys, chunk.keys, jnp.nan)
    values = jnp.where(finite, chunk.values, 0)
    if not ring.scales:
        return Chunk(keys, values)
    narrow_keys, narrow_values = quantized(keys), quantized(values)
    return Chunk(narrow_keys.values, narrow_values.values, (narrow_keys.scales, narrow_values.scales))


def write(ring: Ring, chunk: Chunk, layer: Int[Array, ""], span: Span) -> Ring:
    """Adds a chunk, which is already `as_stored`, to one layer of the ring."""
    batch, time, heads, _ = chunk.keys.shape
    capacity = ring.keys.shape[3]
    steps = jnp.arange(time, dtype=jnp.int32)
    remaining = span.lengths[:, None] - steps
    # Padding, and tokens that this same chunk would overwrite, aim past the end and are dropped.
    slots = jnp.where((remaining > 0) & (remaining <= capacity), (span.starts[:, None] + steps) % capacity, capacity)
    # On TPU a dynamic_update_slice, or a scatter that leaves the heads as a slice, copies the whole cache.
    where = (layer, span.rows[:, None, None], jnp.arange(heads), slots[:, :, None])

    def with_vectors(old: Array, new: Array) -> Array:
        return old.at[where].set(to_storage(new, old.dtype), mode="drop")

    def with_scales(old: Array, new: Array) -> Array:
        # To scatter along the last axis a TPU transposes the whole array, so the rows are taken out for it.
        lines = (layer, span.rows[:, None], jnp.arange(heads))
        entries = jnp.arange(batch)[:, None, None]
        return old.at[lines].set(old[lines].at[entries, *where[2:]].set(new, mode="drop"))

    scales = tuple(map(with_scales, ring.scales, chunk.scales))
    return Ring(with_vectors(ring.keys, chunk.keys), with_vectors(ring.values, chunk.values), scales)


def held_positions(ring: Ring, span: Span, key_ends: Int[Array, " batch"]) -> Int[Array, "batch slots"]:
    """The newest position in each slot that the span can have reached. It is negative in a slot that is still empty."""
    capacity = ring.keys.shape[3]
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
    return [Quantized(half, scales).widened(dtype) for half, scales in zip(halves, stored.scales, strict=True)]


def copy_row(
    rings: list[Ring],
    backend: Backend,
    source: Int[Array, ""],
    target: Int[Array, ""],
    length: Int[Array, ""],
    *,
    start: Int[Array, ""] | int = 0,
    both_ways: bool = False,
    anywhere: bool = False,
) -> list[Ring]:
    """Gives `target` at least the positions of `source` from `start` up to `length`.

    The two rows must lie on the same devices, unless `anywhere` pays for an exchange between them.
    """
    mesh = backend.mesh
    holders = mesh_axes(mesh.shape, "batch", rings[0].keys.shape[1])
    exchanges = anywhere and bool(holders)

    def on_device(x: Array, source: Array, target: Array, start: Array, length: Array) -> Array:
        rows, capacity, zero = x.shape[1], x.shape[3], jnp.int32(0)
        size = capacity if backend.fixed_loops or capacity <= _COPIED_AT_ONCE else math.gcd(capacity, _COPIED_AT_ONCE)
        first = lax.axis_index(holders) * rows if holders else 0
        has_source, has_target = ((row >= first) & (row < first + rows) for row in (source, target))
        # A device that holds neither row has nothing to do. Without a loop, it copies its first row onto itself.
        source = jnp.where(has_source, source - first, 0)
        target = jnp.where(has_target, target - first, 0)
        moves = [(source, target), (target, source)] if both_ways else [(source, target)]

        def copy_tile(tile: Array, x: Array) -> Array:
            def corner(row: Array) -> tuple[Array, ...]:
                return (zero, row, zero, tile * size % capacity, zero)[: x.ndim]

            shape = (x.shape[0], 1, x.shape[2], size, *x.shape[4:])
            parts = [lax.dynamic_slice(x, corner(row), shape) for row, _ in moves]
            if exchanges:
                sent = lax.psum(jnp.where(has_source, parts[0], 0), holders)
                parts = [jnp.where(has_target, sent, lax.dynamic_slice(x, corner(target), shape))]
            # Without the barrier, reading and writing become one operation, for which XLA copies all of x.
            for part, (_, row) in zip(lax.optimization_barrier(parts), moves, strict=True):
                x = lax.dynamic_update_slice(x, part, corner(row))
            return x

        if backend.fixed_loops:
            return copy_tile(zero, x)
        tiles = jnp.minimum(-(-length // size) - start // size, capacity // size)
        return lax.fori_loop(start // size, start // size + (exchanges | has_target) * tiles, copy_tile, x)

    def in_array(x: Array) -> Array:
        split = sharding_for(mesh, x.shape, RING_AXES[: x.ndim]).spec
        specs = (split, *[PartitionSpec()] * 4)
        return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(
            x, source, target, jnp.int32(start), length
        )

    return jax.tree.map(in_array, rings)
