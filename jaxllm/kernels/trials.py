"""Proving an accelerator's kernels on a small input before they are used. One that fails on any host is left out.

Each host tries them on one device of its own. With no collective in a trial, no failure leaves another host waiting.
"""

import math
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property, partial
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
from jaxllm.kernels.backend import FALLIBLE_KERNELS, LISTING_KERNELS, Backend
from jaxllm.kernels.blockwise import product
from jaxllm.kernels.choose import attention_kernel
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.expert_mlp import ExpertWeights
from jaxllm.kernels.experts import mix_experts
from jaxllm.kernels.matmul import linear
from jaxllm.kernels.quantized import Quantized, random_parts
from jaxllm.kernels.ragged import Ragged
from jaxllm.kernels.ring import Chunk, Extent, PageTable, Ring, Span
from jaxllm.spec import AttentionPart, ModelSpec, VisionSpec
from jaxllm.spec.attention import HeadShapes
from jaxllm.spec.forms import Form
from jaxllm.spec.storage import PLAIN, RECIPES, Storage

_FOR_INFERENCE_ONLY = ("pallas", "dense")
Errors = Callable[[Backend], Iterator[float]]
Outputs = dict[int, Float[Array, "tokens heads dim"]]  # by the position of their first token


def checked_backend(
    backend: Backend, spec: ModelSpec | VisionSpec, dtype: DTypeLike, storage: Storage = PLAIN
) -> Backend:
    """`backend` without any kernel that disagrees with the portable path on this model's shapes."""

    @cache
    def case(layer: AttentionPart) -> _CachedCase:
        return _CachedCase(backend, layer, dtype, int8=storage.int8_cache)

    def attention_errors(tried: Backend) -> Iterator[float]:
        if tried.attention != ("splash",):
            yield from (case(layer).error(tried, paged=isinstance(spec, ModelSpec)) for layer in _layers(spec))
        elif isinstance(spec, ModelSpec):  # a loaded model runs packed rows too: as a teacher, or to score them
            yield from (packed_error(tried, layer, dtype, gradient=False) for layer in _layers(spec))

    def expert_errors(tried: Backend) -> Iterator[float]:
        return (experts_error(tried, spec.dim, width, dtype) for width in _expert_widths(spec))

    def matmul_errors(tried: Backend) -> Iterator[float]:
        if tried.matmuls == ("dequant",):
            forms = dict.fromkeys(parameter.form for parameter in storage.parameters(spec).values())
            return (_dequant_error(tried, form) for form in forms if form)
        return (_matmul_error(tried, x.form) for x in RECIPES.values() if x.form.matmul in tried.matmuls)

    _check_hosts_alike(backend)
    for_fp8 = backend.fp8_step_options if "fp8" in backend.matmuls else ()
    for name, value in backend.decode_options + backend.small_step_options + for_fp8:
        if reason := _failure(partial(_compile_with, backend, name, value)):
            warnings.warn(f"Steps may be slower, because the compiler refused {name}: {reason}", RuntimeWarning, 2)
            backend = backend.without({name})
    backend = _keeping_those_that_work(backend, "matmuls", matmul_errors, dtype)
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


class _CachedCase:
    """A first chunk, a second one and a decode step. The second chunk is an image, if the layer has those."""

    def __init__(self, backend: Backend, layer: AttentionPart, dtype: DTypeLike, *, int8: bool) -> None:
        self.layer, self.int8, self.chunk = layer, int8, backend.prefill_chunks[0]
        self.portable = replace(backend, attention=())
        heads, shapes = _heads_on_device(backend, layer, cached=True)
        self.inputs = _random_heads(heads, shapes, 2 * self.chunk + 1, dtype)

    def error(self, backend: Backend, *, paged: bool) -> float:
        """The largest difference from the portable path over a ring, in the steps that the back end's kernel serves."""

        def run(backend: Backend, inputs: list[Array]) -> list[Outputs]:
            return [self._over_a_ring(backend, inputs), *([self._over_pages(backend, inputs)] if paged else [])]

        steps = [step for outputs in _on_one_device(run, backend, self.inputs) for step in outputs.items()]
        return np.max([0, *(np.abs(x - self._expected[start : start + len(x)]).max() for start, x in steps)])

    @cached_property
    def _expected(self) -> Float[np.ndarray, "time heads dim"]:
        return np.concatenate(jax.tree.leaves(_on_one_device(self._over_a_ring, self.portable, self.inputs)))

    def _over_a_ring(self, backend: Backend, inputs: list[Array]) -> Outputs:
        chunk = self.chunk
        ring = self._empty(backend, 1, chunk if self.layer.window else 4 * chunk)
        return self._run(backend, inputs, ring, [([0], chunk), ([chunk], chunk), ([2 * chunk], 1)], None)

    def _over_pages(self, backend: Backend, inputs: list[Array]) -> Outputs:
        """The two chunks are the entries of one step, and the pages are in reverse."""
        chunk, page_size = self.chunk, math.gcd(backend.page_size, self.chunk)
        pages = range(2 * chunk // page_size, -1, -1)
        pool = self._empty(backend, len(pages), page_size)
        if backend.attention[0] in LISTING_KERNELS:
            return self._in_a_ragged_step(backend, inputs, pool, pages)
        return self._run(backend, inputs, pool, [([0, chunk], chunk), ([2 * chunk], 1)], pages)

    def _in_a_ragged_step(self, backend: Backend, inputs: list[Array], pool: Ring, pages: range) -> Outputs:
        """The token that decodes comes first in the list, and the two chunks follow in tiles."""
        chunk, width, zero = self.chunk, backend.prompt_tile, jnp.zeros(1, jnp.int32)
        starts, size = [2 * chunk, *range(0, 2 * chunk, width)], 2 * chunk + 1
        ragged = Ragged.of(jnp.array([starts]), jnp.array([[1] + [width] * (len(starts) - 1)]), size, 1, 1, width)
        table = PageTable(jnp.array(pages), zero.repeat(len(starts)))
        span = Span(zero, zero, zero + size, extent=Extent(3 * chunk), table=table, ragged=ragged)
        if self.layer.two_way:
            span = span._replace(ahead=jnp.pad(jnp.arange(chunk)[::-1], (chunk + 1, 0))[None])
        output, _ = self._attend(backend, [jnp.roll(x, 1, axis=1) for x in inputs], pool, span)
        return {} if output is None else {0: jnp.roll(output, -1, axis=0)}

    def _empty(self, backend: Backend, pages: int, page_size: int) -> Ring:
        _, keys, values = self.inputs
        slots = (1, pages, keys.shape[2], page_size)
        stored = jnp.int8 if self.int8 else storage_dtype(backend, keys.dtype)
        key_dim, value_dim = (x.shape[3] + -x.shape[3] % backend.head_lanes for x in (keys, values))
        scales = (jnp.zeros(slots),) * 2 if self.int8 else ()
        return Ring(jnp.zeros((*slots, key_dim), stored), jnp.zeros((*slots, value_dim), stored), scales)

    def _run(
        self, backend: Backend, inputs: list[Array], ring: Ring, steps: list[tuple[list[int], int]], pages: range | None
    ) -> Outputs:
        """A step is the starts of its entries, and their length."""
        chunk, outputs = self.chunk, {}
        for starts, length in steps:
            zeros = jnp.zeros(len(starts), jnp.int32)
            table = PageTable.of([pages] * len(starts), [0] * len(starts), 2 * len(pages)) if pages else None
            span = Span(zeros, jnp.array(starts), zeros + length, extent=Extent(3 * chunk, in_order=True), table=table)
            if self.layer.two_way and chunk in starts:
                span = span._replace(ahead=jnp.outer(span.starts == chunk, jnp.arange(length)[::-1]))
            own = [jnp.stack([x[0, start : start + length] for start in starts]) for x in inputs]
            output, ring = self._attend(backend, own, ring, span)
            if output is not None:
                outputs[starts[0]] = output
        return outputs

    def _attend(self, backend: Backend, inputs: list[Array], ring: Ring, span: Span) -> tuple[Array | None, Ring]:
        """A step that the kernel does not serve only fills the cache, which spares most of its compile time."""
        q, k, v = inputs
        heads, dim = q.shape[2:]
        options = {"window": self.chunk // 2 + 1 if self.layer.window else None, "scale": dim**-0.5}
        output, ring = attention(
            q, k, v, ring, jnp.int32(0), span, _sinks(self.layer, heads), backend=backend, **options
        )
        if backend.attention and attention_kernel(backend, q, Chunk(k, v), ring, span) == "xla":
            return None, ring
        return output.reshape(-1, *output.shape[2:]).astype(jnp.float32), ring


def packed_error(backend: Backend, layer: AttentionPart, dtype: DTypeLike, *, gradient: bool) -> float:
    """The largest difference from the portable path in the output or the gradients, for a row of two documents."""
    time = 200
    heads, shapes = _heads_on_device(backend, layer, cached=False)
    options: dict[str, Any] = {"window": 33 if layer.window else None, "scale": shapes.query_dim**-0.5}

    def run(backend: Backend, inputs: list[Array]) -> Float[Array, "time values"]:
        zero = jnp.zeros(1, jnp.int32)
        span = Span(zero, zero, zero + time, jnp.arange(time)[None] // 120 * 120)

        def output_of(inputs: list[Array]) -> Array:
            q, k, v = (x.astype(dtype) for x in inputs)
            output, _ = attention(q, k, v, None, zero[0], span, _sinks(layer, heads), backend=backend, **options)
            return output.astype(jnp.float32)

        def total(inputs: list[Array]) -> Array:
            output = output_of(inputs)
            return (output * jax.random.normal(jax.random.key(3), output.shape)).sum()

        results = jax.grad(total)(inputs) if gradient else [output_of(inputs)]
        values = jnp.concatenate([x.reshape(time, -1) for x in results], axis=1)
        return values / jnp.abs(values).max()

    return _difference(run, backend, replace(backend, attention=()), _random_heads(heads, shapes, time, jnp.float32))


def _heads_on_device(backend: Backend, layer: AttentionPart, *, cached: bool) -> tuple[int, HeadShapes]:
    """The number of query heads that a kernel sees on each device of the mesh, and their shapes."""
    shapes = layer.head_shapes(backend.mesh.shape["tp"], cached=cached)
    shards = shard_count(backend.mesh.shape, "heads", shapes.kv_heads)
    return layer.heads // shards, shapes._replace(kv_heads=shapes.kv_heads // shards)


def _random_heads(
    heads: int, shapes: HeadShapes, time: int, dtype: DTypeLike
) -> list[Float[np.ndarray, "1 time heads dim"]]:
    """The queries, the keys and the values of one row. Drawing them in the program would take a second to compile."""
    sizes = ((heads, shapes.query_dim), (shapes.kv_heads, shapes.key_dim), (shapes.kv_heads, shapes.value_dim))
    rng = np.random.default_rng(0)
    return [rng.standard_normal((1, time, *size), np.float32).astype(dtype) for size in sizes]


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


def _matmul_error(backend: Backend, form: Form) -> float:
    """The largest difference from the matmul with plain inputs, for one token and for several.

    Each token's inputs are three numbers that 8 bits hold exactly, so that their rounding hides no fault.
    """
    generator = np.random.default_rng(0)
    matrix = generator.normal(0, 1 / 64, (256, 512)).astype(np.float32)
    x = generator.choice([0, -0.25, 1], (1, 24, 512)).astype(jnp.bfloat16)

    def run(backend: Backend, x: Array, matrix: Array) -> Float[Array, "1 tokens outputs"]:
        weight = Quantized.of(matrix, form)
        return jnp.concatenate([linear(own, weight, backend) for own in (x[:, :1], x)], axis=1).astype(jnp.float32)

    return _difference(run, backend, replace(backend, matmuls=()), x, matrix)


def _dequant_error(backend: Backend, form: Form) -> float:
    """The largest difference from the dequantized matrix's results, for a tile of few tokens and a full one."""
    from jaxllm.kernels.quantized_mosaic import matmul

    interpret, shape = backend.platform != "gpu", (256, 512)
    x = np.random.default_rng(0).standard_normal((130, shape[1]), np.float32).astype(jnp.bfloat16)

    def largest(_: Backend, x: Array) -> Array:
        weight = Quantized(form, **random_parts(jax.random.key(0), form, shape, shape[1] ** -0.5))
        if not weight.suits_dequant_kernel(backend, x.dtype):
            return jnp.float32(0)
        expected = product("ti,oi->to", x, weight.as_array(x.dtype))
        errors = [matmul(x[:n], weight, x.dtype, interpret=interpret) - expected[:n] for n in (1, len(x))]
        return jnp.abs(jnp.concatenate(errors)).max()

    return float(_on_one_device(largest, backend, x))


def _difference(run: Callable[..., Array], tried: Backend, portable: Backend, *inputs: Any) -> float:
    def largest(tried: Backend, *inputs: Any) -> Array:
        return jnp.abs(run(tried, *inputs) - run(replace(portable, mesh=tried.mesh), *inputs)).max()

    return float(_on_one_device(largest, tried, *inputs))


def _on_one_device(run: Callable[..., Any], backend: Backend, *inputs: Any) -> Any:
    mesh = one_local_device(backend.mesh)
    options: dict[str, Any] = {"out_shardings": sharding_for(mesh), "compiler_options": dict(backend.compiler_options)}
    with on_mesh(mesh):
        program = jax.jit(partial(run, replace(backend, mesh=mesh)), in_shardings=sharding_for(mesh), **options)
        return jax.device_get(program(*inputs))
