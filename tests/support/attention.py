"""Checks of any attention kernel against attention with a whole mask."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import choose
from jaxllm.kernels.attention import attention
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.int8 import quantized
from jaxllm.kernels.ring import Extent, Ring, Span
from tests.support.models import assert_close


def backend_for(name, **changes):
    return replace(
        choose.preferred_backend(build_mesh({}, jax.devices())), attention=() if name == "xla" else (name,), **changes
    )


def dense(q, k, v, window, sinks=None):
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    distance = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("bhqk,bkhd->bqhd", weights / totals, v, optimize=True)


def check(
    backend,
    *,
    seed,
    window,
    capacity,
    chunk,
    total,
    heads=(4, 2),
    dim=16,
    dtype=jnp.float32,
    cached=True,
    int8=False,
    value_dim=None,
    longest=None,
    has_sinks=False,
    latent=False,
):
    """Feeds two of three rows, full of stale junk, at different speeds, in chunks and in single steps.

    With `longest`, they are the first two rows, and the kernel is told both things.
    With `latent`, the queries are multiplied by the keys and the values together.
    """
    rng, tolerance = np.random.default_rng(seed), 1e-5 if dtype == jnp.float32 else 3e-2
    query_dim = dim + value_dim if latent else dim
    sizes = [(heads[0], query_dim), (heads[1], dim), (heads[1], value_dim or dim)]
    inputs = [rng.normal(size=(2, total + chunk, *size)).astype(dtype) for size in sizes]
    stored = [inputs[0], *(np.asarray(quantized(x).widened(jnp.float32)) if int8 else x for x in inputs[1:])]
    if latent:
        stored[1] = np.concatenate(stored[1:], axis=-1)
    sinks = rng.normal(1, 2, heads[0]).astype("f") if has_sinks else None
    expected = dense(*(x.astype(np.float64) for x in stored), window, sinks)
    options = {"sinks": sinks, "window": window, "scale": query_dim**-0.5, "backend": backend}
    rows, starts = np.array([0, 1] if longest else [2, 0], np.int32), np.zeros(2, np.int32)
    extent, idle = Extent(longest, in_order=bool(longest)), 2 if longest else 1
    if not cached:
        span = Span(np.arange(2, dtype=np.int32), starts, starts + total + chunk)
        return assert_close(attention(*inputs, None, np.int32(0), span, **options)[0], expected, tolerance)
    shapes = [(2, 3, count, capacity, width + -width % backend.head_lanes) for count, width in sizes[1:]]
    junk = list(zip(shapes, (np.nan, 99), strict=True))
    stale = [np.full(shape, value, dtype).view(storage_dtype(backend, dtype)) for shape, value in junk]
    scales = tuple(np.full(shape[:-1], value, np.float32) for shape, value in junk)
    ring = before = Ring(*(np.full(shape, 99, np.int8) for shape in shapes), scales) if int8 else Ring(*stale)
    while starts.min() < total:
        width = 1 if starts.any() and rng.random() < 0.5 else chunk
        lengths = np.minimum(rng.integers(0, 2 * width, 2).clip(max=width), total - starts).astype(np.int32)
        pieces = [np.stack([x[row, start : start + width] for row, start in enumerate(starts)]) for x in inputs]
        output, ring = attention(*pieces, ring, np.int32(1), Span(rows, starts, lengths, extent=extent), **options)
        output, ring = jax.device_get((output, ring))
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            assert_close(output[row, :length], expected[row, start : start + length], tolerance)
        starts = starts + lengths
    for half, old in zip(ring[:2], before[:2], strict=True):
        assert np.array_equal(half[0], old[0], equal_nan=True)
        assert np.array_equal(half[1, idle], old[1, idle], equal_nan=True)


def check_packed(
    backend, seed, window, time, dim=8, packed=True, rows=2, value_dim=None, dtype=jnp.float32, has_sinks=False
):
    rng = np.random.default_rng(seed)
    sizes = [(4, dim), (2, dim), (2, value_dim or dim)]
    inputs = [rng.normal(size=(rows, time, *size)).astype(dtype).astype("f") for size in sizes]
    begins_document = rng.random((rows, time)) < 3 / time * packed
    documents = np.maximum.accumulate(np.where(begins_document, np.arange(time), 0), axis=1)
    distance = np.arange(time)[:, None] - np.arange(time)
    mask = (distance >= 0) & (distance < (window or time)) & (documents[:, :, None] == documents[:, None])
    span = Span(np.arange(rows), np.zeros(rows, int), np.full(rows, time), documents if packed else None)
    inputs.append(np.array([3.0, -1.0, 0.5, 1.5], "f") if has_sinks else None)

    def with_gradients(attend):
        def run(*inputs):
            result, pull_back = jax.vjp(attend, *inputs)
            return result, *pull_back(jnp.cos(inputs[2].repeat(2, axis=2)))

        with jax.default_matmul_precision("highest"):
            return jax.tree.leaves(jax.jit(run)(*inputs))

    options = {"window": window, "scale": dim**-0.5, "backend": backend}

    def tried(*inputs):
        *narrowed, sinks = (*(x.astype(dtype) for x in inputs[:3]), inputs[3])
        return attention(*narrowed, None, jnp.int32(0), span, sinks, **options)[0].astype("f")

    def plain(queries, keys, values, sinks):
        scores = jnp.einsum("bqhd,bkhd->bhqk", queries, keys.repeat(2, axis=2)) * dim**-0.5
        weights = jnp.exp(scores) * mask[:, None]
        totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
        return jnp.einsum("bhqk,bkhd->bqhd", weights / totals, values.repeat(2, axis=2))

    for own, wanted in zip(with_gradients(tried), with_gradients(plain), strict=True):
        assert_close(own, wanted, 1e-4 if dtype == jnp.float32 else 2e-2 * np.abs(wanted).max())


def check_picture(backend, dim=8, dtype="f4", capacity=4):
    """Text, five image tokens, text and padding, with a window of 3. Equal scores make the output show what is seen."""
    seen = [range(1), range(6), range(6), range(1, 6), range(2, 6), range(3, 6), range(4, 7)]
    one, zeros = np.zeros(1, np.int32), np.zeros((1, 8, 2, dim), dtype)
    span = Span(one, one, one + 7, ahead=np.array([[0, 4, 3, 2, 1, 0, 0, 0]], np.int32))
    empty = np.zeros((1, 1, 1, capacity, dim + -dim % backend.head_lanes), storage_dtype(backend, dtype))
    for ring in (None, Ring(empty, empty)):
        inputs = (zeros, zeros[:, :, :1], np.eye(8, dim, dtype=dtype)[None, :, None], ring, one[0], span)
        output = np.asarray(attention(*inputs, window=3, scale=1.0, backend=backend)[0])
        assert [np.flatnonzero(line).tolist() for line in output[0, :7, 1]] == list(map(list, seen))
