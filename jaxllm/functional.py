"""Jitted, sharded prefill and decode, for scripts that run their own loop."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Bool, Float, Int

from jaxllm.devices.costs import Workload
from jaxllm.devices.memory import memory_fault
from jaxllm.devices.sharding import on_mesh, to_ambient_mesh, to_mesh
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.kernels.backend import CompilerOptions
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.kernels.ring import Extent, PageTable, Ring, Span
from jaxllm.model.arguments import integers_anywhere, row_mask
from jaxllm.model.cache import (
    Cache,
    allocate,
    cache_shapes,
    check_fit,
    check_unconsumed,
    constrain_rings,
    with_contents,
)
from jaxllm.model.changes import with_own_settings
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.token_ids import check_vocabulary


def init_cache(model: Decoder, batch_size: int, max_length: int) -> Cache:
    """An empty cache on the model's devices, for `batch_size` rows of up to `max_length` tokens."""
    rows, length = positive_int("batch_size", batch_size), model.spec.checked_length(max_length)
    work = Workload(rows, length, model.dtype.itemsize, storage=model.storage)
    advice = "Lower batch_size or max_length"
    if fault := memory_fault([(model.spec, work)], model.backend.mesh, model.backend.head_lanes, advice):
        raise fault
    with on_mesh(model.backend.mesh):
        return allocate(cache_shapes(model, rows, length))


def prefill(
    model: Decoder,
    cache: Cache,
    tokens: Int[Any, "batch time"],
    lengths: Int[Any, " batch"] | None = None,
    *,
    chunk_size: int | None = None,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """Appends the first `lengths` tokens of each row, and gives the float32 logits after the last of them.

    It consumes `cache`. A row of length 0 is left as it is, and gets zeros. A row that would pass
    `max_length` is left as it is too, and gets NaN.
    """
    tokens = integers_anywhere(tokens, "tokens", ("batch", "time"))
    batch, time = tokens.shape
    lengths = integers_anywhere(np.full(batch, time) if lengths is None else lengths, "lengths", ("batch",))
    _check_arguments(model, cache, tokens=batch, lengths=len(lengths))
    if isinstance(lengths, np.ndarray):
        if lengths.min() < 0 or lengths.max() > time:
            raise JaxLLMError(f"lengths must be from 0 to {time}, the width of tokens, not {lengths.tolist()}.")
        if lengths.max() > cache.max_length:
            raise JaxLLMError(f"A row has {lengths.max()} tokens, and the cache's max_length is {cache.max_length}.")
        if isinstance(tokens, np.ndarray):
            check_vocabulary(tokens[np.arange(time) < lengths[:, None]], model.spec.vocab_size)
    if chunk_size is None:
        chunk_size = min(model.backend.prefill_chunks[-1], _power_of_two(max(time, 16)))
    # A power of two of chunks bounds the compiled shapes. The chunks past the longest row are not run.
    width = positive_int("chunk_size", chunk_size) * _power_of_two(-(-time // chunk_size))
    padded = (np if isinstance(tokens, np.ndarray) else jnp).pad(tokens, ((0, 0), (0, width - time)))
    return _call(_prefill, model, cache, padded, lengths, time, chunk_size=chunk_size)


def decode(
    model: Decoder, cache: Cache, tokens: Int[Any, " batch"], *, active: Bool[Any, " batch"] | None = None
) -> tuple[Float[Array, "batch vocab"], Cache]:
    """Appends one token to each row, and gives the float32 logits after it. It consumes `cache`.

    A row that is not `active` is left as it is, whatever its token, and gets zeros. A full row is left as it is too,
    and gets NaN.
    """
    tokens = integers_anywhere(tokens, "tokens", ("batch",))
    _check_arguments(model, cache, tokens=len(tokens))
    mask = [] if active is None else [row_mask(active, "active", len(tokens))]
    if all(isinstance(x, np.ndarray) for x in (tokens, *mask)):
        check_vocabulary(tokens[*mask], model.spec.vocab_size)
    return _call(_decode, model, cache, tokens, *mask)


def run_chunk(
    model: Decoder,
    rings: list[Ring],
    tokens: Int[Array, "batch time"],
    span: Span,
    pictures: Pictures | None = None,
    tables: Sequence[PageTable] = (),
) -> tuple[Float[Array, "batch time dim"], list[Ring]]:
    """One forward pass, up to the head."""
    real = jnp.arange(tokens.shape[1]) < span.lengths[:, None]
    hidden, rings, *_ = model.forward(jnp.where(real, tokens, 0), span, rings, pictures, tables=tables)
    return hidden, constrain_rings(rings, model.backend.mesh)


def _last_position(hidden: Float[Array, "batch time dim"], span: Span) -> Float[Array, "batch 1 dim"]:
    """A sum, unlike a gather, leaves the positions split over the devices."""
    last = jnp.arange(hidden.shape[1]) == span.lengths[:, None] - 1
    return jnp.where(last[..., None], hidden, 0).sum(axis=1, keepdims=True)


def _call(program: Callable[..., Any], model: Decoder, cache: Cache, *inputs: Any, **static: int) -> Any:
    mesh = model.backend.mesh
    # Only the outermost jit can give the compiler options.
    nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((model.embedding, cache.lengths, inputs)))
    options = model.backend.decode_options if program is _decode else model.backend.compiler_options
    jitted = _jitted(program, () if nested else options, tuple(static))
    with on_mesh(mesh):
        logits, cache = jitted(with_own_settings(model), cache, *(to_mesh(x, mesh) for x in inputs), **static)
    return to_ambient_mesh(logits), cache


@functools.cache
def _jitted(program: Callable[..., Any], options: CompilerOptions, static: tuple[str, ...]) -> FallbackJit:
    named = functools.wraps(program)(functools.partial(program))
    named.__name__ = program.__name__.removeprefix("_")  # which dumps and profiles show
    return FallbackJit(named, static_argnames=static, donate_argnums=1, compiler_options=dict(options))


def _prefill(
    model: Decoder, cache: Cache, tokens: Array, lengths: Array, width: Array, chunk_size: int
) -> tuple[Array, Cache]:
    return _append(model, cache, tokens, lengths, (lengths >= 0) & (lengths <= width), chunk_size)


def _decode(model: Decoder, cache: Cache, tokens: Array, active: Array | None = None) -> tuple[Array, Cache]:
    lengths = jnp.ones_like(tokens) if active is None else active
    return _append(model, cache, tokens[:, None], lengths, jnp.bool(True), 1)


def _append(
    model: Decoder,
    cache: Cache,
    tokens: Int[Array, "batch time"],
    lengths: Int[Array, " batch"],
    accepted: Bool[Array, "#batch"],
    chunk_size: int,
) -> tuple[Float[Array, "batch vocab"], Cache]:
    check_fit(cache, model)  # here, so that it costs nothing once the call is compiled
    batch, time = tokens.shape
    tokens, lengths = tokens.astype(jnp.int32), lengths.astype(jnp.int32)
    # Values on a device cannot be refused without stalling it, so a bad row is skipped and marked instead.
    unknown = ((tokens < 0) | (tokens >= model.spec.vocab_size)) & (jnp.arange(time) < lengths[:, None])
    accepted &= ~unknown.any(axis=1) & (cache.lengths + lengths <= cache.max_length)
    lengths = jnp.where(accepted, lengths, 0)

    def step(index: Array, carry: tuple[Array, list[Ring]]) -> tuple[Array, list[Ring]]:
        done = jnp.minimum(index * chunk_size, lengths)
        rows, fed = jnp.arange(batch, dtype=jnp.int32), jnp.minimum(lengths - done, chunk_size)
        span = Span(rows, cache.lengths + done, fed, extent=Extent(in_order=True))
        hidden, rings = run_chunk(
            model, carry[1], lax.dynamic_slice_in_dim(tokens, index * chunk_size, chunk_size, 1), span
        )
        return jnp.where(span.lengths[:, None, None] > 0, _last_position(hidden, span), carry[0]), rings

    start = (jnp.zeros((batch, 1, model.spec.dim), model.dtype), cache.rings)
    if time == chunk_size:
        last, rings = step(jnp.int32(0), start)
    else:
        last, rings = lax.fori_loop(0, -(-lengths.max() // chunk_size), step, start)
    logits = jnp.where(accepted[:, None], model.logits(last, fast=True)[:, 0], jnp.nan)
    return logits, with_contents(cache, rings, cache.lengths + lengths)


def _check_arguments(model: Decoder, cache: Cache, **counts: int) -> None:
    if not isinstance(model, Decoder):
        raise JaxLLMError(f"model must be a Decoder, such as lm.model, and not a {type(model).__name__}.")
    if not isinstance(cache, Cache):
        raise JaxLLMError(f"cache must come from init_cache, and not be a {type(cache).__name__}.")
    check_unconsumed(cache)
    for name, count in counts.items():
        if count != len(cache.lengths):
            raise JaxLLMError(f"{name} has {count} rows, and the cache has {len(cache.lengths)}.")


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
