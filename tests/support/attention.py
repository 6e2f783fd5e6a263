"""Checks of any attention kernel against attention with a whole mask."""

from dataclasses import replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels import choose
from jaxllm.kernels.attention import attention
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.quantized import Quantized
from jaxllm.kernels.ring import Extent, Ring, Span
from tests.support.models import assert_close


def backend_for(name, **changes):
    changes = {"attention": () if name == "xla" else (name,), "writes_whole_pages": name == "pallas"} | changes
    return replace(choose.preferred_backend(build_mesh({}, jax.devices())), **changes)


def dense(q, k, v, window, sinks=None, ahead=0):
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    distance = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * ((distance >= -np.reshape(ahead, (-1, 1))) & (distance < (window or np.inf)))
    totals = weights.sum(-1, keepdims=True) + (0 if sinks is None else np.exp(sinks)[:, None, None])
    return np.einsum("bhqk,bkhd->bqhd", weights / totals, v, optimize=True)


class Inputs(NamedTuple):
    arrays: list  # the queries, the keys and the values
    sinks: np.ndarray | None
    int8: bool
    latent: bool  # whether the queries are multiplied by the keys and the values together

    @classmethod
    def random(
        cls,
        rng,
        rows,
        time,
        heads=(4, 2),
        dim=16,
        value_dim=None,
        dtype="f4",
        has_sinks=False,
        int8=False,
        latent=False,
    ):
        sizes = [(heads[0], dim + value_dim if latent else dim), (heads[1], dim), (heads[1], value_dim or dim)]
        arrays = [rng.normal(size=(rows, time, *size)).astype(dtype) for size in sizes]
        return cls(arrays, rng.normal(1, 2, heads[0]).astype("f") if has_sinks else None, int8, latent)

    @property
    def tolerance(self):
        return 1e-5 if self.arrays[0].dtype == np.float32 else 3e-2

    def options(self, window, backend):
        return {"sinks": self.sinks, "window": window, "scale": self.arrays[0].shape[3] ** -0.5, "backend": backend}

    def expected(self, window, ahead=0):
        queries, *halves = self.arrays
        keys, values = (np.asarray(Quantized.of(x).as_array(jnp.float32)) if self.int8 else x for x in halves)
        keys = np.concatenate([keys, values], axis=-1) if self.latent else keys
        return dense(*(x.astype(np.float64) for x in (queries, keys, values)), window, self.sinks, ahead)


def stale_ring(backend, inputs, pages, page_size):
    """Two layers of the worst that earlier requests can leave."""
    halves = inputs.arrays[1:]
    shapes = [(2, pages, x.shape[2], page_size, x.shape[3] + -x.shape[3] % backend.head_lanes) for x in halves]
    junk, dtype = list(zip(shapes, (np.nan, 99), strict=True)), halves[0].dtype
    if not inputs.int8:
        return Ring(*(np.full(shape, value, dtype).view(storage_dtype(backend, dtype)) for shape, value in junk))
    scales = tuple(np.full(shape[:-1], value, np.float32) for shape, value in junk)
    return Ring(*(np.full(shape, 99, np.int8) for shape in shapes), scales)


def check(backend, *, seed, window, capacity, chunk, total, cached=True, longest=None, **shapes):
    """Feeds two of three rows, full of stale junk, at different speeds, in chunks and in single steps.

    With `longest`, they are the first two rows, and the kernel is told both things.
    """
    rng = np.random.default_rng(seed)
    inputs = Inputs.random(rng, 2, total + chunk, **shapes)
    expected, options = inputs.expected(window), inputs.options(window, backend)
    rows, starts = np.array([0, 1] if longest else [2, 0], np.int32), np.zeros(2, np.int32)
    extent, idle = Extent(longest, in_order=bool(longest)), 2 if longest else 1
    if not cached:
        span = Span(np.arange(2, dtype=np.int32), starts, starts + total + chunk)
        output, _ = attention(*inputs.arrays, None, np.int32(0), span, **options)
        return assert_close(output, expected, inputs.tolerance)
    ring = before = stale_ring(backend, inputs, 3, capacity)
    while starts.min() < total:
        width = 1 if starts.any() and rng.random() < 0.5 else chunk
        lengths = np.minimum(rng.integers(0, 2 * width, 2).clip(max=width), total - starts).astype(np.int32)
        pieces = [np.stack([x[row, start : start + width] for row, start in enumerate(starts)]) for x in inputs.arrays]
        output, ring = attention(*pieces, ring, np.int32(1), Span(rows, starts, lengths, extent=extent), **options)
        output, ring = jax.device_get((output, ring))
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            assert_close(output[row, :length], expected[row, start : start + length], inputs.tolerance)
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
