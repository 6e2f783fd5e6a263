"""The one place that picks kernels for a mesh, and proves them on a small input before they are used."""

import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.hardware import CHIPS
from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend, device_of
from jaxllm.kernels.blockwise import Ring, Span
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.experts import ExpertWeights, mix_experts
from jaxllm.kernels.native import build
from jaxllm.mesh_rules import stored_kv_heads
from jaxllm.shapes import PLAIN, Storage
from jaxllm.sharding import on_mesh, sharding_for
from jaxllm.spec import AttentionSpec, ModelSpec, VisionSpec

# On v7x, the weights that a loop reads are otherwise retiled, and so copied, before it: a prefill's loop too.
_NO_RETILING = ("xla_tpu_control_large_2nd_minor_layout_for_x16", "false")
# Overlapping a product with its reduce-scatter, window by window, would first copy the layer's weight.
_NO_WINDOWS = ("xla_tpu_enable_windowed_einsum_for_reduce_scatter", "false")
# XLA would use half the width for the work between the kernels.
_WIDE_VECTORS = ("xla_cpu_prefer_vector_width", 512)
# Merging the Q, K and V products would concatenate, and so copy, their weights on every step.
_NO_MERGING = ("xla_gpu_dot_merger_threshold_mb", 0)


def portable_backend(mesh: Mesh) -> Backend:
    return Backend(mesh, "xla", query_block=256, key_block=256, prefill_chunks=(64, 512))


def preferred_backend(mesh: Mesh) -> Backend:
    platform = device_of(mesh).platform
    if platform == "tpu":
        options = (_NO_WINDOWS, _NO_RETILING) if scanning_copies_weights(mesh) else (_NO_WINDOWS,)
        return Backend(
            mesh,
            "pallas",
            query_block=128,
            key_block=512,
            prefill_chunks=(128, 1024),
            packed_attention="splash",
            experts="megablox",
            compiler_options=options,
        )
    if platform == "gpu":
        # Each step of an XLA loop is several launches here, so the steps are large.
        return Backend(
            mesh,
            "cudnn",
            query_block=1024,
            key_block=1024,
            prefill_chunks=(128, 2048),
            expert_tiles=32,
            compiler_options=(_NO_MERGING,),
        )
    # Several CPU devices only stand in for accelerators, and would share the kernels' threads.
    if mesh.size > 1 or not build.available():
        return portable_backend(mesh)
    wide = (_WIDE_VECTORS,) if "avx512f" in build.cpu_features() else ()
    return replace(portable_backend(mesh), attention="native", products="native", compiler_options=wide)


def scanning_copies_weights(mesh: Mesh) -> bool:
    """Inside a user's `jit`, which takes no options of ours, this chip's compiler retiles every stacked weight."""
    return re.search(CHIPS["v7x"].kind, device_of(mesh).device_kind) is not None


def checked_backend(
    backend: Backend, spec: ModelSpec | VisionSpec, dtype: DTypeLike, storage: Storage = PLAIN
) -> Backend:
    """`backend`, with the portable path in place of any kernel that disagrees with it on this model's shapes."""
    blocks = [stack.block for stack in spec.stacks]
    layers = dict.fromkeys(block.attention for block in blocks)
    widths = dict.fromkeys(block.experts.width for block in blocks if block.experts)
    errors = (attention_error(backend, layer, dtype, int8=storage.int8_cache) for layer in layers)
    if not _works(backend.attention, errors, dtype):
        backend = replace(backend, attention="xla")
    backend = suited(backend, storage)
    if not _works(backend.experts, (experts_error(backend, spec.dim, width, dtype) for width in widths), dtype):
        backend = replace(backend, experts="xla")
    return backend if _takes_options(backend) else replace(backend, compiler_options=())


def suited(backend: Backend, storage: Storage) -> Backend:
    return replace(backend, experts="xla") if storage.int8_weights else backend  # megablox takes no int8


def _takes_options(backend: Backend) -> bool:
    try:
        if options := dict(backend.compiler_options):
            jax.jit(lambda: 0, out_shardings=sharding_for(backend.mesh)).lower().compile(options)
    except jax.errors.JaxRuntimeError as reason:
        warnings.warn(f"Steps may be slower, because the compiler refused {options}: {reason}", RuntimeWarning, 3)
        return False
    return True


def checked_for_training(backend: Backend, spec: ModelSpec) -> Backend:
    """As `checked_backend`, for the kernels that only training uses."""
    layers = dict.fromkeys(stack.block.attention for stack in spec.stacks)
    works = _works(backend.packed_attention, (packed_error(backend, layer) for layer in layers), jnp.bfloat16)
    return backend if works else replace(backend, packed_attention="xla")


def _works(kernel: str, errors: Iterator[float], dtype: DTypeLike) -> bool:
    if kernel in ("xla", "native"):  # the tests run these two on the hardware that they are for
        return True
    try:
        for error in errors:
            if not error <= (1e-3 if dtype == jnp.float32 else 5e-2):
                raise ArithmeticError(f"it differs from the portable path by {error:.3g}")
    except Exception as reason:  # a compiler or driver may raise anything
        message = f"Using the slower, portable path, because the {kernel} kernel failed: {reason}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)
        return False
    return True


def attention_error(backend: Backend, layer: AttentionSpec, dtype: DTypeLike, *, int8: bool = False) -> float:
    """The largest difference from the portable path over a first chunk, a second one and a decode step."""
    chunk = backend.prefill_chunks[0]
    kv_heads = stored_kv_heads(layer, backend.mesh.shape)
    window = chunk // 2 + 1 if layer.window else None

    def run(backend: Backend) -> Float[Array, "1 time heads dim"]:
        counts = (layer.heads, kv_heads, kv_heads)
        inputs = [
            jax.random.normal(jax.random.key(seed), (1, 2 * chunk + 1, count, layer.head_dim), dtype)
            for seed, count in enumerate(counts)
        ]
        shape = (1, 1, kv_heads, chunk if window else 4 * chunk, layer.head_dim + -layer.head_dim % backend.head_lanes)
        empty = jnp.zeros(shape, jnp.int8 if int8 else storage_dtype(backend, dtype))
        ring, outputs = Ring(empty, empty, (jnp.zeros(shape[:-1]),) * 2 if int8 else ()), []
        for start, length in ((0, chunk), (chunk, chunk), (2 * chunk, 1)):
            span = Span(*(jnp.full(1, n, jnp.int32) for n in (0, start, length)))
            span = span._replace(ahead=jnp.arange(length)[None, ::-1]) if layer.two_way and start else span
            pieces = (x[:, start : start + length] for x in inputs)
            output, ring = attention(
                *pieces, ring, jnp.int32(0), span, window=window, scale=layer.head_dim**-0.5, backend=backend
            )
            outputs.append(output.astype(jnp.float32))
        return jnp.concatenate(outputs, axis=1)

    return _difference(run, backend, replace(backend, attention="xla"))


def packed_error(backend: Backend, layer: AttentionSpec) -> float:
    """The largest difference from the portable path in the gradients, for a row of two documents."""
    time, kv_heads = 200, stored_kv_heads(layer, backend.mesh.shape)
    options: dict[str, Any] = {"window": 33 if layer.window else None, "scale": layer.head_dim**-0.5}

    def run(backend: Backend) -> Float[Array, "1 time all_heads dim"]:
        zero = jnp.zeros(1, jnp.int32)
        span = Span(zero, zero, zero + time, jnp.arange(time)[None] // 120 * 120)

        def total(x: Array) -> Array:
            q, k, v = jnp.split(x.astype(jnp.bfloat16), [layer.heads, layer.heads + kv_heads], axis=2)
            return (
                attention(q, k, v, None, zero[0], span, backend=backend, **options)[0] * x[:, :, : layer.heads]
            ).sum()

        gradient = jax.grad(total)(
            jax.random.normal(jax.random.key(0), (1, time, layer.heads + 2 * kv_heads, layer.head_dim))
        )
        return gradient / jnp.abs(gradient).max()

    return _difference(run, backend, replace(backend, packed_attention="xla"))


def experts_error(backend: Backend, dim: int, width: int, dtype: DTypeLike) -> float:
    """The largest difference from the portable path, for a few tokens in the second layer of a stack."""
    count, tokens = 2 * backend.mesh.shape["tp"], 24

    def run(backend: Backend) -> Float[Array, "1 time dim"]:
        def normal(seed: int, *shape: int) -> Array:
            return jax.random.normal(jax.random.key(seed), shape, dtype)

        gate, up = (normal(seed, 2, count, width, dim) * dim**-0.5 for seed in (0, 1))
        weights = ExpertWeights(gate, up, normal(2, 2, count, dim, width) * width**-0.5 / 2)
        chosen = jnp.arange(2 * tokens).reshape(1, tokens, 2) % count
        x, shares = normal(3, 1, tokens, dim), jnp.full(chosen.shape, 0.5)
        return mix_experts(x, chosen, shares, weights, jnp.int32(1), jnp.multiply, backend).astype(jnp.float32)

    return _difference(run, backend, replace(backend, experts="xla"))


def _difference(run: Callable[[Backend], Array], tried: Backend, portable: Backend) -> float:
    # Run on the whole mesh, so that every host reaches the same verdict.
    program = jax.jit(lambda: jnp.abs(run(tried) - run(portable)).max(), out_shardings=sharding_for(tried.mesh))
    with on_mesh(tried.mesh):
        return float(program())
