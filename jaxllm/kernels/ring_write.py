"""Writing a step's keys and values to the KV cache, in place."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int, Shaped

from jaxllm.devices.page_layout import blocks_touched
from jaxllm.kernels import native
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.cpu_bfloat16 import to_storage
from jaxllm.kernels.quantized import Quantized
from jaxllm.kernels.ring import Chunk, Ring, Span, page_of

Stack = Shaped[Array, "stack pages heads page_size *dim"]
Tokens = Shaped[Array, "batch time heads *dim"]


def as_stored(chunk: Chunk, ring: Ring) -> Chunk:
    """The chunk as the ring will hold it. Its own queries see it that way too, so that chunking changes no result."""
    # A mask hides a key that is NaN, but a weight of 0 does not hide such a value. So the fault moves to the key,
    # and reaches only the queries that see it: not earlier ones, and not the next request in this page.
    finite = jnp.isfinite(chunk.values)
    sound_keys = finite if finite.shape == chunk.keys.shape else finite.all(axis=-1, keepdims=True)
    keys = jnp.where(sound_keys, chunk.keys, jnp.nan)
    values = jnp.where(finite, chunk.values, 0)
    if not ring.scales:
        return Chunk(keys, values)
    of_keys, of_values = Quantized.of(keys), Quantized.of(values)
    return Chunk(of_keys.codes, of_values.codes, (of_keys.scales[..., 0], of_values.scales[..., 0]))


def write(ring: Ring, chunk: Chunk, layer: Int[Array, ""], span: Span, backend: Backend) -> Ring:
    """Adds a chunk, which is already `as_stored`, to one layer of the cache."""
    if span.table is not None and backend.products == "native":
        return native.write(ring, chunk, layer, *_places(ring.keys, span, chunk.keys.shape[1]))
    write_vectors = write_scales = _by_token
    if span.table is None:
        write_scales = _by_row
    elif backend.writes_whole_pages:
        write_scales = _by_page
        if chunk.keys.shape[1] >= ring.page_size:
            write_vectors = _by_page
    return Ring(
        write_vectors(ring.keys, to_storage(chunk.keys, ring.keys.dtype), layer, span),
        write_vectors(ring.values, to_storage(chunk.values, ring.values.dtype), layer, span),
        tuple(write_scales(old, new, layer, span) for old, new in zip(ring.scales, chunk.scales, strict=True)),
    )


def _by_token(old: Stack, new: Tokens, layer: Int[Array, ""], span: Span) -> Stack:
    pages, slots = _places(old, span, new.shape[1])
    # On TPU a dynamic_update_slice, or a scatter that leaves the heads as a slice, copies the whole cache.
    where = (layer, pages[..., None], jnp.arange(new.shape[2]), slots[..., None])
    return old.at[where].set(new, mode="drop", unique_indices=span.table is not None)


def _by_row(old: Stack, new: Tokens, layer: Int[Array, ""], span: Span) -> Stack:
    """For a ring's scales. To scatter along the last axis a TPU transposes the whole array, so rows are taken out."""
    batch, time, heads = new.shape
    rows = (layer, span.rows[:, None], jnp.arange(heads))
    where = (jnp.arange(batch)[:, None, None], jnp.arange(heads), _slots(span, time, old.shape[3])[..., None])
    return old.at[rows].set(old[rows].at[where].set(new, mode="drop"))


def _by_page(old: Stack, new: Tokens, layer: Int[Array, ""], span: Span) -> Stack:
    """Reads the pages that a chunk touches, and writes them back whole with its tokens in place."""
    batch, time, heads, *dim = new.shape
    page_count, page_size = old.shape[1], old.shape[3]
    touched = blocks_touched(time, page_size)
    first_slots = span.starts % page_size
    steps = (jnp.arange(touched * page_size) - first_slots[:, None]).reshape(batch, touched, page_size)
    is_new = (steps >= 0) & (steps < span.lengths[:, None, None])
    pages = page_of(span.rows, span.table, jnp.arange(batch)[:, None], span.starts[:, None] + steps[..., 0], page_size)

    def in_slots(tokens: Shaped[Array, "time heads *dim"], first_slot: Array) -> Array:
        padded = jnp.pad(tokens, [(page_size, touched * page_size - time), *[(0, 0)] * (tokens.ndim - 1)])
        shifted = lax.dynamic_slice_in_dim(padded, page_size - first_slot, touched * page_size)
        return shifted.reshape(touched, page_size, heads, *dim).swapaxes(1, 2)

    held = old.at[layer, pages[..., None], jnp.arange(heads)].get(mode="promise_in_bounds")
    is_new_by_head = is_new.reshape(batch, touched, 1, page_size, *[1] * len(dim))
    merged = jnp.where(is_new_by_head, jax.vmap(in_slots)(new, first_slots), held)
    targets = jnp.where(is_new.any(axis=-1), pages, page_count)  # past the end, a page is dropped
    return old.at[layer, targets[..., None], jnp.arange(heads)].set(merged, mode="drop", unique_indices=True)


def _places(old: Stack, span: Span, time: int) -> tuple[Int[Array, "batch time"], Int[Array, "batch time"]]:
    """Each token's page and slot."""
    page_size = old.shape[3]
    entries = span.ragged.entries if span.ragged else jnp.arange(len(span.starts))[:, None]
    return page_of(span.rows, span.table, entries, span.positions(time), page_size), _slots(span, time, page_size)


def _slots(span: Span, time: int, page_size: int) -> Int[Array, "batch time"]:
    """Padding aims past the end of its page, and is dropped. So are tokens that a ring's own chunk would overwrite."""
    steps = jnp.arange(time, dtype=jnp.int32)
    remaining = span.lengths[:, None] - steps
    kept = remaining > 0
    if span.table is None:
        kept &= remaining <= page_size
    return jnp.where(kept, span.positions(time) % page_size, page_size)
