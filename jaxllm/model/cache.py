"""The KV cache: a ring for each stack of layers, window-sized where they are local."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import block_size
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.ring import Ring
from jaxllm.mesh_rules import mesh_axes
from jaxllm.model.decoder import Decoder
from jaxllm.shapes import RING_AXES, ring_shape
from jaxllm.sharding import sharding_for

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """Only `lengths` and `max_length` are public. Keys are held after RoPE."""

    rings: list[Ring]
    lengths: Int[Array, " batch"]
    max_length: int = field(metadata={"static": True})


def cache_shapes(model: Decoder, batch_size: int, max_length: int) -> Cache:
    """A cache of shapes and shardings, without values."""
    mesh, int8 = model.backend.mesh, model.storage.int8_cache

    def part(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return placeholder(shape, dtype, sharding_for(mesh, shape, RING_AXES[: len(shape)]))

    rings = []
    for stack in model.spec.stacks:
        shape = ring_shape(stack, mesh.shape, batch_size, max_length, model.backend.head_lanes, model.storage.slack)
        half = part(shape, jnp.int8 if int8 else storage_dtype(model.backend, model.dtype))
        rings.append(Ring(half, half, (part(shape[:-1], jnp.float32),) * 2 if int8 else ()))
    return Cache(rings, placeholder((batch_size,), jnp.int32, sharding_for(mesh)), max_length)


def copy_row(
    rings: list[Ring],
    backend: Backend,
    source: Int[Array, ""],
    target: Int[Array, ""],
    length: Int[Array, ""],
    *,
    both_ways: bool = False,
) -> list[Ring]:
    """Gives `target` at least the first `length` positions of a row on the same devices."""
    mesh = backend.mesh
    holders = mesh_axes(mesh.shape, "batch", rings[0].keys.shape[1])

    def on_device(x: Array, source: Array, target: Array, length: Array) -> Array:
        rows, capacity, zero = x.shape[1], x.shape[3], jnp.int32(0)
        size = capacity if backend.fixed_loops else block_size(capacity, 256)
        first = lax.axis_index(holders) * rows if holders else 0
        here = (target >= first) & (target < first + rows)
        # A device that holds neither row has nothing to do. Without a loop, it copies its first row onto itself.
        source, target = (jnp.where(here, row - first, 0) for row in (source, target))
        moves = [(source, target), (target, source)] if both_ways else [(source, target)]

        def copy_block(block: Array, x: Array) -> Array:
            def corner(row: Array) -> tuple[Array, ...]:
                return (zero, row, zero, block * size, zero)[: x.ndim]

            shape = (x.shape[0], 1, x.shape[2], size, *x.shape[4:])
            # Without the barrier, reading and writing become one operation, for which XLA copies all of x.
            parts = lax.optimization_barrier([lax.dynamic_slice(x, corner(row), shape) for row, _ in moves])
            for part, (_, row) in zip(parts, moves, strict=True):
                x = lax.dynamic_update_slice(x, part, corner(row))
            return x

        if backend.fixed_loops:
            return copy_block(zero, x)
        return lax.fori_loop(zero, here * -(-jnp.minimum(length, capacity) // size), copy_block, x)

    def in_array(x: Array) -> Array:
        split = sharding_for(mesh, x.shape, RING_AXES[: x.ndim]).spec
        specs = (split, *[PartitionSpec()] * 3)
        return jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=split, check_vma=False)(
            x, source, target, length
        )

    return jax.tree.map(in_array, rings)


def placeholder(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Any:
    """Stands where an array will be."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def allocate(shapes: Tree) -> Tree:
    """Zeros for each placeholder, made on the devices that hold them."""
    return jax.tree.map(lambda leaf: _zeros(leaf.shape, leaf.dtype, leaf.sharding), shapes)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)
