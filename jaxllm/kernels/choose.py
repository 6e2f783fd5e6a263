"""The one place that picks kernels for a mesh, and proves them on a small input before they are used."""

import warnings
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import Ring, Span
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.sharding import on_mesh, sharding_for, stored_kv_heads
from jaxllm.spec import AttentionSpec, ModelSpec


def preferred_backend(mesh: Mesh) -> Backend:
    platform = mesh.devices.flat[0].platform
    if platform == "tpu":
        return Backend(mesh, "pallas", query_block=128, key_block=512, prefill_chunks=(128, 1024))
    if platform == "gpu":
        # Each step of an XLA loop is several launches here, so the blocks are large.
        return Backend(mesh, "cudnn", query_block=1024, key_block=1024, prefill_chunks=(128, 2048))
    return Backend(mesh, "xla", query_block=256, key_block=256, prefill_chunks=(64, 512))


def checked_backend(backend: Backend, spec: ModelSpec, dtype: DTypeLike) -> Backend:
    """`backend` if its kernels agree with the portable path on this model's heads, else the portable path."""
    if backend.attention == "xla":
        return backend
    tolerance = 1e-3 if dtype == jnp.float32 else 5e-2
    try:
        for layer in dict.fromkeys(stack.block.attention for stack in spec.stacks):
            if not (error := kernel_error(backend, layer, dtype)) <= tolerance:
                raise ArithmeticError(f"it differs from the portable path by {error:.3g}")
    except Exception as reason:  # a compiler or driver may raise anything
        warnings.warn(
            f"Using the slower, portable attention, because the {backend.attention} kernel failed: {reason}",
            RuntimeWarning,
            stacklevel=2,
        )
        return replace(backend, attention="xla")
    return backend


def kernel_error(backend: Backend, layer: AttentionSpec, dtype: DTypeLike) -> float:
    """The largest difference from the portable path over a first chunk, a second one and a decode step."""
    chunk = backend.prefill_chunks[0]
    kv_heads = stored_kv_heads(layer.kv_heads, backend.mesh)
    window = chunk // 2 + 1 if layer.window else None

    def run(backend: Backend) -> Float[Array, "1 time heads dim"]:
        counts = (layer.heads, kv_heads, kv_heads)
        inputs = [
            jax.random.normal(jax.random.key(seed), (1, 2 * chunk + 1, count, layer.head_dim), dtype)
            for seed, count in enumerate(counts)
        ]
        shape = (1, 1, kv_heads, chunk if window else 4 * chunk, backend.stored_head_dim(layer.head_dim))
        empty = jnp.zeros(shape, storage_dtype(backend, dtype))
        ring, outputs = Ring(empty, empty), []
        for start, length in ((0, chunk), (chunk, chunk), (2 * chunk, 1)):
            span = Span(*(jnp.full(1, n, jnp.int32) for n in (0, start, length)))
            pieces = (x[:, start : start + length] for x in inputs)
            output, ring = attention(
                *pieces, ring, jnp.int32(0), span, window=window, scale=layer.head_dim**-0.5, backend=backend
            )
            outputs.append(output.astype(jnp.float32))
        return jnp.concatenate(outputs, axis=1)

    def difference() -> Float[Array, ""]:
        return jnp.abs(run(backend) - run(replace(backend, attention="xla"))).max()

    # Run on the whole mesh, so that every host reaches the same verdict.
    with on_mesh(backend.mesh):
        return float(jax.jit(difference, out_shardings=sharding_for(backend.mesh))())
