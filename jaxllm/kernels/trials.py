"""Proving an accelerator's kernels on a small input before they are used. One that fails on any host is left out.

Each host tries them on one device of its own. With no collective in a trial, no failure leaves another host waiting.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.devices import hosts
from jaxllm.devices.mesh_rules import shard_count
from jaxllm.devices.sharding import on_mesh, one_local_device, sharding_for
from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import FALLIBLE_KERNELS, Backend
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.expert_mlp import ExpertWeights
from jaxllm.kernels.experts import mix_experts
from jaxllm.kernels.ring import Extent, PageTable, Ring, Span
from jaxllm.spec import AttentionPart, ModelSpec, VisionSpec
from jaxllm.spec.attention import HeadShapes
from jaxllm.spec.storage import PLAIN, Storage

_FOR_INFERENCE_ONLY = ("pallas", "dense")
Errors = Callable[[Backend], Iterator[float]]


def checked_backend(
    backend: Backend, spec: ModelSpec | VisionSpec, dtype: DTypeLike, storage: Storage = PLAIN
) -> Backend:
    """`backend` without any kernel that disagrees with the portable path on this model's shapes."""

    @cache
    def expected(case: _CachedCase) -> Float[np.ndarray, "1 time heads dim"]:
        return _on_one_device(case.over_a_ring, replace(backend, attention=()))

    def cached_error(tried: Backend, layer: AttentionPart) -> float:
        case = _CachedCase(layer, *_heads_on_device(backend, layer, cached=True), dtype, storage.int8_cache)
        layouts = (case.over_a_ring, case.over_pages) if isinstance(spec, ModelSpec) else (case.over_a_ring,)
        outputs = _on_one_device(lambda own: jnp.concatenate([attend(own) for attend in layouts]), tried)
        return np.abs(outputs - expected(case)).max()

    def attention_errors(tried: Backend) -> Iterator[float]:
        if tried.attention != ("splash",):
            yield from (cached_error(tried, layer) for layer in _layers(spec))
        elif isinstance(spec, ModelSpec):  # a loaded model runs packed rows too: as a teacher, or to score them
            yield from (packed_error(tried, layer, dtype, gradient=False) for layer in _layers(spec))

    def expert_errors(tried: Backend) -> Iterator[float]:
        if not storage.int8_weights:  # which none of the fallible kernels takes
            yield from (experts_error(tried, spec.dim, width, dtype) for width in _expert_widths(spec))

    _check_hosts_alike(backend)
    for name, value in backend.decode_options:
        if reason := _failure(partial(_compile_with, backend, name, value)):
            warnings.warn(f"Steps may be slower, because the compiler refused {name}: {reason}", RuntimeWarning, 2)
            backend = backend.without({name})
    backend = _keeping_those_that_work(backend, "attention", attention_errors, dtype)
    return _keeping_those_that_work(backend, "experts", expert_errors, dtype)


def checked_for_training(backend: Backend, spec: ModelSpec) -> Backend:
    """Does what `checked_backend` does, for the gradients."""

    def attention_errors(tried: Backend) -> Iterator[float]:
        if tried.attention[0] not in _FOR_INFERENCE_ONLY:
            yield from (packed_error(tried, layer, jnp.bfloat16, gradient=True) for layer in _layers(spec))

    def expert_errors(tried: Backend) -> Iterator[float]:
        return (experts_error(tried, spec.dim, width, jnp.bfloat16, gradient=True) for width in _expert_widths(spec))

    backend = _keeping_those_that_work(backend, "attention", attention_errors, jnp.bfloat16)
    return _keeping_those_that_work(backend, "experts", expert_errors, jnp.bfloat16)


def _check_hosts_alike(backend: Backend) -> None:
    """Hosts exchange a verdict for each kernel and option, so they must start from the same ones."""
    choices = {name: value for name, value in vars(backend).items() if name != "mesh"}
    hosts.check_alike("its kernels or compiler options, which its chip, JAX, XLA_FLAGS and JAXLLM_* decide", choices)


def _layers(spec: ModelSpec | VisionSpec) -> list[AttentionPart]:
    """A layer that shares a KV cache has the shapes of the one that lends it."""
    return list(dict.fromkeys(x.block.attention for x in spec.stacks if x.block.attention.shared_with is None))


def _expert_widths(spec: ModelSpec | VisionSpec) -> list[int]:
    return list(dict.fromkeys(stack.block.experts.width for stack in spec.stacks if stack.block.experts))


def _keeping_those_that_work(backend: Backend, field: str, errors: Errors, dtype: DTypeLike) -> Backend:
    """Tries each kernel in that field of the back end alone."""

    def with_only(kernels: tuple[str, ...]) -> Backend:
        changes: dict[str, Any] = {field: kernels}
        return replace(backend, **changes)

    def check(kernel: str) -> None:
        for error in errors(with_only((kernel,))):
            if not error <= (1e-3 if dtype == jnp.float32 else 5e-2):
                raise ArithmeticError(f"it differs from the portable path by {error:.3g}")

    kept = []
    for kernel in getattr(backend, field):
        if kernel in FALLIBLE_KERNELS and (reason := _failure(partial(check, kernel))):
            warnings.warn(f"Using a slower path, because the {kernel} kernel failed: {reason}", RuntimeWarning, 2)
        else:
            kept.append(kernel)
    return with_only(tuple(kept))


def _failure(trial: Callable[[], None]) -> Exception | None:
    """Why the trial failed, on this host or on another."""
    return hosts.agreed(hosts.attempt(trial))


def _compile_with(backend: Backend, name: str, value: Any) -> None:
    mesh = one_local_device(backend.mesh)
    with on_mesh(mesh):
        jax.jit(lambda: 0, out_shardings=sharding_for(mesh)).lower().compile({name: value})


@dataclass(frozen=True)
class _CachedCase:
    """A first chunk, a second one and a decode step. The second chunk is an image, if the layer has those."""

    layer: AttentionPart
    heads: int
    shapes: HeadShapes
    dtype: DTypeLike
    int8: bool

    def over_a_ring(self, backend: Backend) -> Float[Array, "1 time heads dim"]:
        chunk = backend.prefill_chunks[0]
        ring, outputs = self._empty(backend, 1, chunk if self.layer.window else 4 * chunk), []
        for start, length in ((0, chunk), (chunk, chunk), (2 * chunk, 1)):
            output, ring = self._step(backend, ring, [start], length, None)
            outputs.append(output)
        return jnp.concatenate(outputs, axis=1)

    def over_pages(self, backend: Backend) -> Float[Array, "1 time heads dim"]:
        """The two chunks are the entries of one step, and the pages are in reverse."""
        chunk = backend.prefill_chunks[0]
        page_size = math.gcd(backend.page_size, chunk)
        pages = range(2 * chunk // page_size, -1, -1)
        pool, outputs = self._empty(backend, len(pages), page_size), []
        for starts, length in (([0, chunk], chunk), ([2 * chunk], 1)):
            table = PageTable.of([pages] * len(starts), [0] * len(starts), 2 * len(pages))
            output, pool = self._step(backend, pool, starts, length, table)
            outputs.append(output)
        return jnp.concatenate(outputs, axis=1)

    def _empty(self, backend: Backend, pages: int, page_size: int) -> Ring:
        slots = (1, pages, self.shapes.kv_heads, page_size)
        stored = jnp.int8 if self.int8 else storage_dtype(backend, self.dtype)
        widths = (dim + -dim % backend.head_lanes for dim in (self.shapes.key_dim, self.shapes.value_dim))
        keys, values = (jnp.zeros((*slots, width), stored) for width in widths)
        return Ring(keys, values, (jnp.zeros(slots),) * 2 if self.int8 else ())

    def _step(
        self, backend: Backend, ring: Ring, starts: list[int], length: int, table: PageTable | None
    ) -> tuple[Float[Array, "1 time heads dim"], Ring]:
        chunk, zeros = backend.prefill_chunks[0], jnp.zeros(len(starts), jnp.int32)
        span = Span(zeros, jnp.array(starts), zeros + length, extent=Extent(3 * chunk, in_order=True), table=table)
        if self.layer.two_way and chunk in starts:
            span = span._replace(ahead=jnp.outer(span.starts == chunk, jnp.arange(length)[::-1]))
        inputs = _random_heads(self.heads, self.shapes, 2 * chunk + 1, self.dtype)
        entries = (jnp.stack([x[0, start : start + length] for start in starts]) for x in inputs)
        window, scale = chunk // 2 + 1 if self.layer.window else None, self.shapes.query_dim**-0.5
        sinks = _sinks(self.layer, self.heads)
        output, ring = attention(*entries, ring, zeros[0], span, sinks, window=window, scale=scale, backend=backend)
        return output.reshape(1, -1, *output.shape[2:]).astype(jnp.float32), ring


def packed_error(backend: Backend, layer: AttentionPart, dtype: DTypeLike, *, gradient: bool) -> float:
    """The largest difference from the portable path in the output or the gradients, for a row of two documents."""
    time = 200
    heads, shapes = _heads_on_device(backend, layer, cached=False)
    options: dict[str, Any] = {"window": 33 if layer.window else None, "scale": shapes.query_dim**-0.5}

    def run(backend: Backend) -> Float[Array, "time values"]:
        zero = jnp.zeros(1, jnp.int32)
        span = Span(zero, zero, zero + time, jnp.arange(time)[None] // 120 * 120)

        def output_of(inputs: list[Array]) -> Array:
            q, k, v = (x.astype(dtype) for x in inputs)
            output, _ = attention(q, k, v, None, zero[0], span, _sinks(layer, heads), backend=backend, **options)
            return output.astype(jnp.float32)

        def total(inputs: list[Array]) -> Array:
            output = output_of(inputs)
            return (output * jax.random.normal(jax.random.key(3), output.shape)).sum()

        inputs = _random_heads(heads, shapes, time, jnp.float32)
        results = jax.grad(total)(inputs) if gradient else [output_of(inputs)]
        values = jnp.concatenate([x.reshape(time, -1) for x in results], axis=1)
        return values / jnp.abs(values).max()

    return _difference(run, backend, replace(backend, attention=()))


def _heads_on_device(backend: Backend, layer: AttentionPart, *, cached: bool) -> tuple[int, HeadShapes]:
    """The number of query heads that a kernel sees on each device of the mesh, and their shapes."""
    shapes = layer.head_shapes(backend.mesh.shape["tp"], cached=cached)
    shards = shard_count(backend.mesh.shape, "heads", shapes.kv_heads)
    return layer.heads // shards, shapes._replace(kv_heads=shapes.kv_heads // shards)


def _random_heads(
    heads: int, shapes: HeadShapes, time: int, dtype: DTypeLike
) -> list[Float[Array, "1 time heads dim"]]:
    """The queries, the keys and the values of one row."""
    sizes = ((heads, shapes.query_dim), (shapes.kv_heads, shapes.key_dim), (shapes.kv_heads, shapes.value_dim))
    return [jax.random.normal(jax.random.key(seed), (1, time, *size), dtype) for seed, size in enumerate(sizes)]


def _sinks(layer: AttentionPart, heads: int) -> Float[Array, " heads"] | None:
    """These take from a little to most of a softmax's weight."""
    return jnp.linspace(0, 5, heads) if layer.has_sinks else None


def experts_error(backend: Backend, dim: int, width: int, dtype: DTypeLike, *, gradient: bool = False) -> float:
    """The largest difference from the portable path, for a few tokens in the second layer of a stack."""
    count, tokens = 2, 24

    def run(backend: Backend) -> Float[Array, "1 time dim"]:
        def normal(seed: int, *shape: int) -> Array:
            return jax.random.normal(jax.random.key(seed), shape, dtype)

        gate, up = (normal(seed, 2, count, width, dim) * dim**-0.5 for seed in (0, 1))
        weights = ExpertWeights(gate, up, normal(2, 2, count, dim, width) * width**-0.5 / 2)
        chosen = jnp.arange(2 * tokens).reshape(1, tokens, 2) % count
        x, shares = normal(3, 1, tokens, dim), jnp.full(chosen.shape, 0.5)
        output, pull_back = jax.vjp(
            lambda x: mix_experts(x, chosen, shares, weights, jnp.int32(1), jnp.multiply, backend), x
        )
        return (pull_back(x / 2)[0] if gradient else output).astype(jnp.float32)

    return _difference(run, backend, replace(backend, experts=()))


def _difference(run: Callable[[Backend], Array], tried: Backend, portable: Backend) -> float:
    def largest(tried: Backend) -> Array:
        return jnp.abs(run(tried) - run(replace(portable, mesh=tried.mesh))).max()

    return float(_on_one_device(largest, tried))


def _on_one_device(run: Callable[[Backend], Array], backend: Backend) -> np.ndarray:
    mesh = one_local_device(backend.mesh)
    options: dict[str, Any] = {"out_shardings": sharding_for(mesh), "compiler_options": dict(backend.compiler_options)}
    with on_mesh(mesh):
        return np.asarray(jax.jit(lambda: run(replace(backend, mesh=mesh)), **options)())
