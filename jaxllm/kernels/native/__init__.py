"""CPU kernels in C++, which read stacked weights and the cache in place. XLA would copy a layer's slice first."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from jaxllm.kernels.blockwise import Attended, Tiling
from jaxllm.kernels.encoded import Encoded
from jaxllm.kernels.ring import Ring, Span


def products(
    x: Float[Array, "*batch inputs"], stacks: Sequence[Shaped[Array, "stack _ inputs"]], layer: Int[Array, ""]
) -> Sequence[Float32[Array, "*batch _"]]:
    """`x @ stack[layer].T` for each of the stacks, which share a dtype."""
    assert all(stack.shape[2:] == x.shape[-1:] and stack.dtype == stacks[0].dtype for stack in stacks)
    assert {x.dtype.name, stacks[0].dtype.name} <= {"float32", "bfloat16", "int8"}
    results = [jax.ShapeDtypeStruct((*x.shape[:-1], stack.shape[1]), jnp.float32) for stack in stacks]
    return jax.ffi.ffi_call("jaxllm_products", results, vmap_method="sequential")(x, layer.astype(jnp.int32), *stacks)


def encoded_product(
    x: Float[Array, "*batch inputs"], stack: Encoded, layer: Int[Array, ""]
) -> Float32[Array, "*batch outputs"]:
    """`x @ stack[layer].T`, from the exactly widened values."""
    assert stack.shape[2:] == x.shape[-1:] and x.dtype in (jnp.float32, jnp.bfloat16)
    assert stack.codes.itemsize == 1
    assert stack.block == (1, 32) if stack.is_mxfp4 else stack.scales.dtype == jnp.float32
    result = jax.ShapeDtypeStruct((*x.shape[:-1], stack.shape[1]), jnp.float32)
    call = jax.ffi.ffi_call("jaxllm_encoded_product", result, vmap_method="sequential")
    return call(x, layer.astype(jnp.int32), *stack)


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    tiling: Tiling,
) -> Attended:
    """Unlike the other kernels, it takes and gives unfolded heads: XLA's transposes would cost a tenth of a prefill."""
    key_dim, value_dim = ring.keys.shape[4], ring.values.shape[4]
    assert queries.shape[3] in (key_dim, key_dim + value_dim) and key_dim % 2 == queries.shape[3] % 2 == 0
    assert queries.dtype in (jnp.float32, jnp.bfloat16) and bool(ring.scales) == (ring.keys.dtype == jnp.int8)
    results = [jax.ShapeDtypeStruct((*queries.shape[:3], width), jnp.float32) for width in (value_dim, 1)]
    table = (span.rows, jnp.zeros(0)) if span.table is None else span.table
    ahead = jnp.zeros(0) if span.ahead is None else span.ahead
    places = (x.astype(jnp.int32) for x in (layer, *table, span.starts, span.lengths, key_ends, ahead))
    arrays = (queries, ring.keys, ring.values, *places, *ring.scales)
    call = jax.ffi.ffi_call("jaxllm_attention", results, vmap_method="sequential")
    return Attended(*call(*arrays, window=np.int64(tiling.window or 2**31), scale=np.float32(tiling.scale)))


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """They take memory only as they are written."""
    return jax.ffi.ffi_call("jaxllm_zeros", jax.ShapeDtypeStruct(shape, dtype))()
