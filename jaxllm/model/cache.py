"""The KV cache: a ring for each stack of layers, window-sized where they are local."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Int

from jaxllm.devices.ring_shape import RING_AXES, ring_shape
from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.ring import Ring
from jaxllm.model.decoder import Decoder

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


def placeholder(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Any:
    """Stands where an array will be."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def allocate(shapes: Tree) -> Tree:
    """Zeros for each placeholder, made on the devices that hold them."""
    return jax.tree.map(lambda leaf: _zeros(leaf.shape, leaf.dtype, leaf.sharding), shapes)


@partial(jax.jit, static_argnums=(0, 1, 2))
def _zeros(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(jnp.zeros(shape, dtype), sharding)
