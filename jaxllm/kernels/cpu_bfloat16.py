"""Keeps XLA's CPU compiler from widening whole BF16 arrays.

It has no BF16 slice or scatter, so it converts the entire operand to float32 first: every stacked weight
and the whole cache, on every step. Moving the same bits as uint16 avoids that.
"""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Int, Shaped

from jaxllm.kernels.backend import Backend


def applies(backend: Backend, dtype: DTypeLike) -> bool:
    return backend.platform == "cpu" and dtype == jnp.bfloat16


def batched_dtype(backend: Backend, dtype: DTypeLike) -> DTypeLike:
    """The dtype for the operands of a product with batch axes, for which the CPU compiler has no BF16 kernel."""
    return jnp.float32 if applies(backend, dtype) else dtype


def storage_dtype(backend: Backend, dtype: DTypeLike) -> jnp.dtype:
    """What a cache of `dtype` values is held as."""
    return jnp.dtype(jnp.uint16 if applies(backend, dtype) else dtype)


def to_storage(x: Float[Array, "*shape"], storage: DTypeLike) -> Shaped[Array, "*shape"]:
    return lax.bitcast_convert_type(x, jnp.uint16) if storage == jnp.uint16 else x.astype(storage)


def from_storage(x: Shaped[Array, "*shape"]) -> Float[Array, "*shape"]:
    return lax.bitcast_convert_type(x, jnp.bfloat16) if x.dtype == jnp.uint16 else x


def layer_of(stack: Shaped[Array, "stack *shape"], index: Int[Array, ""], backend: Backend) -> Shaped[Array, "*shape"]:
    """`stack[index]`, in any dtype and on any platform."""
    if applies(backend, stack.dtype):
        return take_layer(stack, index)
    return lax.dynamic_index_in_dim(stack, index, keepdims=False)


@jax.custom_jvp
def take_layer(stack: BFloat16[Array, "stack *shape"], index: Int[Array, ""]) -> BFloat16[Array, "*shape"]:
    """`stack[index]`, reading that layer alone."""
    # Tied to the index, the cast cannot be hoisted out of the loop, where it would copy the stack.
    stack, index = lax.optimization_barrier((stack, index))
    return from_storage(lax.dynamic_index_in_dim(to_storage(stack, jnp.uint16), index, keepdims=False))


@take_layer.defjvp
def _take_layer_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # Without this rule the bit casts would give a gradient of zero.
    return take_layer(*primals), lax.dynamic_index_in_dim(tangents[0], primals[1], keepdims=False)


def take_rows(table: Shaped[Array, "rows *shape"], ids: Int[Array, "*batch"]) -> Shaped[Array, "..."]:
    """An id out of range gives NaN, where JAX would silently read another row."""
    return table.at[ids].get(mode="fill", wrap_negative_indices=False)


@jax.custom_jvp
def take_rows_in_loop(table: BFloat16[Array, "rows dim"], ids: Int[Array, "*batch"]) -> BFloat16[Array, "*batch dim"]:
    """As `take_layer`, for an embedding."""
    table, ids = lax.optimization_barrier((table, ids))
    return from_storage(take_rows(to_storage(table, jnp.uint16), ids))


@take_rows_in_loop.defjvp
def _take_rows_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    return take_rows_in_loop(*primals), take_rows(tangents[0], primals[1])
