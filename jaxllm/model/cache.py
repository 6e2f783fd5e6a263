"""The KV cache: a ring for each stack of layers that shares no other's, window-sized where they are local.

The engine has pools of pages in the same arrays.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Int

from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.ring_shape import RING_AXES, ring_shapes
from jaxllm.devices.sharding import constrain, on_mesh, sharding_for, to_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.ring import Ring
from jaxllm.model.arguments import integers_anywhere, row_mask
from jaxllm.model.decoder import Decoder
from jaxllm.model.handover import is_deleted

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Cache:
    """`lengths`, `max_length`, `take`, `reset` and `insert` are public. Keys are held after RoPE."""

    rings: list[Ring]
    lengths: Int[Array, " batch"]
    max_length: int = field(metadata={"static": True})
    mesh: Mesh = field(metadata={"static": True})  # inside a jit, the arrays do not tell where they lie

    def take(self, rows: Int[Any, " new_batch"]) -> "Cache":
        """A new cache of these rows, which may repeat, be left out or change order. This one stays usable."""
        check_unconsumed(self)
        rows = integers_anywhere(rows, "rows", ("batch",))
        self._check_range(rows)
        with on_mesh(self.mesh):
            return _take(self, to_mesh(rows, self.mesh))

    def reset(self, mask: Bool[Any, " batch"]) -> "Cache":
        """Empties the rows where `mask` is true. It consumes this cache."""
        check_unconsumed(self)
        mask = row_mask(mask, "mask", len(self.lengths))
        with on_mesh(self.mesh):
            return _reset(self, to_mesh(mask, self.mesh))

    def insert(self, row: int | Int[Any, ""], other: "Cache") -> "Cache":
        """Puts the rows of `other` in place of those from `row` on. It consumes this cache, and not `other`."""
        if not isinstance(other, Cache) or other is self:
            raise JaxLLMError("insert takes another cache. To copy a row within one, use take.")
        check_unconsumed(self)
        check_unconsumed(other)
        if other.max_length > self.max_length:
            raise JaxLLMError(f"The other cache's max_length is {other.max_length}, and this has {self.max_length}.")
        if other.mesh != self.mesh or not _holds(self, other):
            raise JaxLLMError("The other cache was made for another model, dtype or mesh than this one.")
        row = integers_anywhere(row, "row", ())
        first = row if isinstance(row, np.ndarray) else 0  # on a device, only the count of rows can be checked
        self._check_range(first + np.arange(len(other.lengths)))
        with on_mesh(self.mesh):
            return _insert(self, to_mesh(row, self.mesh), other)

    def _check_range(self, rows: Int[Any, " count"]) -> None:
        count = len(self.lengths)
        if isinstance(rows, np.ndarray) and (bad := rows[(rows < 0) | (rows >= count)]).size:
            raise JaxLLMError(f"Row {bad[0]} is out of range: the cache has {count} rows, from 0.")


@jax.jit
def _take(cache: Cache, rows: Int[Array, " new_batch"]) -> Cache:
    rings = jax.tree.map(lambda x: jnp.take(x, rows, axis=1, mode="clip"), cache.rings)
    # A row that does not exist cannot be refused on the device. It becomes overfull, and so gets NaN from then on.
    exists = (rows >= 0) & (rows < len(cache.lengths))
    return with_contents(cache, rings, jnp.where(exists, cache.lengths[rows], cache.max_length + 1))


@partial(jax.jit, donate_argnums=0)
def _reset(cache: Cache, mask: Bool[Array, " batch"]) -> Cache:
    """Attention goes by position, so the old keys need no clearing."""
    return with_contents(cache, cache.rings, jnp.where(mask, 0, cache.lengths))


@partial(jax.jit, donate_argnums=0)
def _insert(cache: Cache, first: Int[Array, ""], other: Cache) -> Cache:
    count, total = len(other.lengths), len(cache.lengths)
    fits = (first >= 0) & (first + count <= total)
    rows = jnp.where(fits, first, total) + jnp.arange(count)  # past the end, all are dropped

    def put(own: Array, new: Array) -> Array:
        return own.at[:, rows, :, : new.shape[3]].set(new, mode="drop")

    lengths = cache.lengths.at[rows].set(other.lengths, mode="drop")
    return with_contents(cache, jax.tree.map(put, cache.rings, other.rings), lengths)


def _holds(cache: Cache, other: Cache) -> bool:
    """Whether each position of the other's rows has the same slot here. A ring that never wraps may be shorter."""

    def fits(own: Array, new: Array) -> bool:
        stack, _, heads, capacity, *dim = new.shape
        alike = (own.dtype, own.shape[0], own.shape[2], *own.shape[4:]) == (new.dtype, stack, heads, *dim)
        return alike and (capacity == own.shape[3] or other.max_length <= capacity < own.shape[3])

    own, new = jax.tree.leaves(cache.rings), jax.tree.leaves(other.rings)
    return len(own) == len(new) and all(map(fits, own, new))


def with_contents(cache: Cache, rings: list[Ring], lengths: Int[Array, " batch"]) -> Cache:
    """The cache with new arrays, which are sharded as any cache of their shape is."""
    return replace(cache, rings=constrain_rings(rings, cache.mesh), lengths=constrain(lengths, cache.mesh))


def constrain_rings(rings: list[Ring], mesh: Mesh) -> list[Ring]:
    return jax.tree.map(lambda x: constrain(x, mesh, *RING_AXES[: x.ndim]), rings)


def check_unconsumed(cache: Cache) -> None:
    if is_deleted(cache.lengths) or is_deleted(cache.rings[0].keys):
        raise JaxLLMError("This cache was consumed by an earlier call. Use the cache that the call returned.")


def check_fit(cache: Cache, model: Decoder) -> None:
    def layout(own: Cache) -> list[str]:
        return [f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(own.rings)]

    advice = "Make it with init_cache and this model"
    if cache.mesh != model.backend.mesh:
        raise JaxLLMError(f"The cache lies on another mesh than the model. {advice}.")
    if cache.max_length > model.spec.context_length:
        context = model.spec.context_length
        raise JaxLLMError(f"The cache's max_length is {cache.max_length}, and the model allows {context}. {advice}.")
    held, needed = layout(cache), layout(cache_shapes(model, len(cache.lengths), cache.max_length))
    if held != needed:
        differing = (f"an array of {a}, and the model needs {b}" for a, b in zip(held, needed, strict=False) if a != b)
        fault = next(differing, f"{len(held)} arrays, and the model needs {len(needed)}")
        raise JaxLLMError(f"The cache does not fit the model: it has {fault}. {advice}.")


def cache_shapes(model: Decoder, batch_size: int, max_length: int) -> Cache:
    """A cache of shapes and shardings, without values."""
    mesh, lanes = model.backend.mesh, model.backend.head_lanes
    stacks = model.spec.cached_stacks.values()
    rings = [_empty_ring(model, ring_shapes(stack, mesh.shape, batch_size, max_length, lanes)) for stack in stacks]
    return Cache(rings, placeholder((batch_size,), jnp.int32, sharding_for(mesh)), max_length, mesh)


def pool_shapes(model: Decoder, frames: Sequence[int]) -> list[Ring]:
    """The same for the pools of a paged cache. `frames` counts each pool's on all the devices together."""
    backend = model.backend
    sizes = (backend.page_size, backend.mesh.shape["tp"], backend.head_lanes)
    layout = page_layout(model.spec)
    pools = [pool._replace(layers=1) if layout.is_unstacked else pool for pool in layout.pools]
    return [_empty_ring(model, pools[number].shapes(int(frames[number]), *sizes)) for number in layout.arrays]


def _empty_ring(model: Decoder, shapes: list[tuple[int, ...]]) -> Ring:
    def part(shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        return placeholder(shape, dtype, sharding_for(model.backend.mesh, shape, RING_AXES[: len(shape)]))

    int8 = model.storage.int8_cache
    keys, values = (part(shape, jnp.int8 if int8 else storage_dtype(model.backend, model.dtype)) for shape in shapes)
    return Ring(keys, values, tuple(part(shape[:-1], jnp.float32) for shape in shapes) if int8 else ())


def placeholder(shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Any:
    """Stands where an array will be."""
    return jax.ShapeDtypeStruct(shape, dtype, sharding=sharding)


def allocate(shapes: Tree, zeros: Callable[..., Array] = jnp.zeros) -> Tree:
    """Zeros for each placeholder, made on the devices that hold them."""
    return jax.tree.map(lambda leaf: _zeros(zeros, leaf.shape, leaf.dtype, leaf.sharding), shapes)


@partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _zeros(zeros: Callable[..., Array], shape: tuple[int, ...], dtype: DTypeLike, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(zeros(shape, dtype), sharding)
