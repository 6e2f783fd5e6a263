"""Attention, with or without a cache. It is `attend`, by whichever kernel serves the case, and `write`."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxllm.devices.mesh_rules import mesh_axes, shard_count
from jaxllm.kernels import attention_cudnn, attention_dense, attention_tiled
from jaxllm.kernels.backend import LISTING_KERNELS, AttentionKernel, Backend
from jaxllm.kernels.blockwise import Attended, merge, with_sinks
from jaxllm.kernels.choose import attention_kernel
from jaxllm.kernels.ragged import Rectangle
from jaxllm.kernels.ring import Chunk, Ring, Span
from jaxllm.kernels.ring_write import as_stored, write


@dataclass(frozen=True)
class Method:
    """How one layer attends."""

    kernel: AttentionKernel
    window: int | None
    scale: float
    backend: Backend


# Jitted so that the local blocks of a period are traced once between them.
@partial(jax.jit, static_argnames=("window", "scale", "backend", "writes"))
def attention(
    queries: Float[Array, "batch time heads query_dim"],
    keys: Float[Array, "batch time kv_heads dim"],
    values: Float[Array, "batch time kv_heads value_dim"],
    ring: Ring | None,
    layer: Int[Array, ""],
    span: Span,
    sinks: Float[Array, " heads"] | None = None,
    *,
    window: int | None,
    scale: float,
    backend: Backend,
    writes: bool = True,
) -> tuple[Float[Array, "batch time heads value_dim"], Ring | None]:
    """Attends over the new keys and those in one layer of `ring`, and adds the new ones to it.

    Each device works on its own rows and heads, so `span.rows` must name, for each share of the batch,
    rows in the same share of the cache. So must a page table. With a ring, the queries may be as wide as a key and a
    value together.

    Without `writes`, the ring is only read. It must then hold the new keys already if `writes_first`, and else not yet.
    """
    mesh = backend.mesh
    rows = len(queries) if ring is None else ring.keys.shape[1]
    batch, heads = _split_by(backend, rows, keys.shape[2])
    tokens, stored = PartitionSpec(batch, None, heads), PartitionSpec(None, batch, heads)
    method = Method(attention_kernel(backend, queries, Chunk(keys, values), ring, span), window, scale, backend)
    on_device = jax.shard_map(
        partial(_ragged_on_device if span.ragged else _on_device, method=method, writes=writes),
        mesh=mesh,
        in_specs=(tokens, tokens, stored, PartitionSpec(), PartitionSpec(batch), PartitionSpec(heads)),
        out_specs=(tokens, stored),
        check_vma=False,
    )
    in_whole_lanes = partial(_in_whole_lanes, backend=backend)
    span = _within_shares(span, rows, backend)
    chunk = Chunk(in_whole_lanes(keys), in_whole_lanes(values))
    parts = jnp.split(queries, [keys.shape[3]], axis=3) if queries.shape[3] > keys.shape[3] else [queries]
    padded = jnp.concatenate([in_whole_lanes(part) for part in parts], axis=3)
    output, written = on_device(padded, chunk, ring, layer, span, sinks)
    return output[..., : values.shape[3]], written if writes else ring


def writes_first(
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    ring: Ring,
    span: Span,
    window: int | None,
    backend: Backend,
) -> bool:
    """Whether `attention` writes the chunk before it reads the ring."""
    method = Method(attention_kernel(backend, queries, chunk, ring, span), window, 1.0, backend)
    return _writes_first(ring, span, queries.shape[1], method)


def write_late(
    ring: Ring, chunk: Chunk, layer: Int[Array, ""], span: Span, after: Float[Array, " batch"], backend: Backend
) -> Ring:
    """Makes the write that `attention` left out. `after` must be computed from every read of the ring."""

    def on_device(ring: Ring, chunk: Chunk, layer: Array, span: Span, after: Array) -> Ring:
        # As in `_on_device`, the write must depend on the reads. A tanh is never infinite.
        return write(ring, as_stored(chunk, ring), layer + jnp.isinf(jnp.tanh(after[0])), span, backend)

    _, rows, kv_heads, _, _ = ring.keys.shape
    batch, heads = _split_by(backend, rows, kv_heads)
    stored, by_row = PartitionSpec(None, batch, heads), PartitionSpec(batch)
    specs = (stored, PartitionSpec(batch, None, heads), PartitionSpec(), by_row, by_row)
    sharded = jax.shard_map(on_device, mesh=backend.mesh, in_specs=specs, out_specs=stored, check_vma=False)
    padded = jax.tree.map(partial(_in_whole_lanes, backend=backend), chunk)
    return sharded(ring, padded, layer, _within_shares(span, rows, backend), after)


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    method: Method,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of the ring."""
    arguments = (queries, ring, layer, span, key_ends, method.window, method.scale)
    if method.kernel == "dense":
        return attention_dense.attend(*arguments)
    if method.kernel == "cudnn":
        return attention_cudnn.attend(*arguments)
    return attention_tiled.attend(*arguments, method.kernel, method.backend)


def attend_within(queries: Float[Array, "batch time heads dim"], chunk: Chunk, span: Span, method: Method) -> Attended:
    """Attention over the queries' own chunk. The output has a gradient."""
    rows = jnp.arange(len(queries), dtype=jnp.int32)
    own = span._replace(rows=rows, starts=jnp.zeros_like(span.starts), table=None)
    arguments = (queries, chunk, own, method.window, method.scale)
    if method.kernel == "dense":
        return attention_dense.attend_within(*arguments)
    if method.kernel == "cudnn":
        return attention_cudnn.attend_within(*arguments)
    return attention_tiled.attend_within(*arguments, method.kernel, method.backend)


def _split_by(backend: Backend, rows: int, kv_heads: int) -> tuple[tuple[str, ...] | None, tuple[str, ...] | None]:
    """The mesh axes that split the rows, and those that split the heads."""
    sizes = backend.mesh.shape
    return mesh_axes(sizes, "batch", rows) or None, mesh_axes(sizes, "heads", kv_heads) or None


def _within_shares(span: Span, rows: int, backend: Backend) -> Span:
    """The span, with each row counted from the first that its device holds."""
    return span._replace(rows=span.rows % (rows // shard_count(backend.mesh.shape, "batch", rows)))


def _in_whole_lanes(x: Float[Array, "batch time heads dim"], backend: Backend) -> Float[Array, "batch time heads _"]:
    return jnp.pad(x, ((0, 0), (0, 0), (0, 0), (0, -x.shape[3] % backend.head_lanes)))


def _on_device(
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    ring: Ring | None,
    layer: Int[Array, ""],
    span: Span,
    sinks: Float[Array, " heads"] | None,
    *,
    method: Method,
    writes: bool,
) -> tuple[Float[Array, "batch time heads value_dim"], Ring | None]:
    if ring is None:
        return _without_cache(queries, chunk, span, sinks, method).astype(queries.dtype), None
    chunk = as_stored(chunk, ring)
    is_written = _writes_first(ring, span, queries.shape[1], method)
    if writes and is_written:
        ring = write(ring, chunk, layer, span, method.backend)
    output = _with_cache(queries, chunk, ring, layer, span, sinks, method, is_written=is_written)
    if writes and not is_written:
        # Unless the write depends on the read, XLA copies the ring to keep them apart, and on CPU it drops
        # barriers before deciding. An average of finite values is never infinite.
        ring = write(ring, chunk, layer + jnp.isinf(output[0, 0, 0, 0]), span, method.backend)
    return output, ring if writes else None


def _ragged_on_device(
    queries: Float[Array, "1 tokens heads dim"],
    chunk: Chunk,
    ring: Ring | None,
    layer: Int[Array, ""],
    span: Span,
    sinks: Float[Array, " heads"] | None,
    *,
    method: Method,
    writes: bool,
) -> tuple[Float[Array, "1 tokens heads value_dim"], Ring | None]:
    assert span.ragged and ring
    backend, chunk = method.backend, as_stored(chunk, ring)
    rectangles = span.ragged.rectangles
    # Every write comes before the reads. Otherwise XLA would copy the pool to keep them apart.
    if writes and backend.writes_whole_pages:
        for own in rectangles:
            ring = write(ring, jax.tree.map(own.take, chunk), layer, span.of_rectangle(own), backend)
    elif writes:
        ring = write(ring, chunk, layer, span, backend)

    def attend_to(own: Rectangle, ring: Ring) -> Float[Array, "entries width heads value_dim"]:
        own_queries, own_chunk, own_span = own.take(queries), jax.tree.map(own.take, chunk), span.of_rectangle(own)
        own_method = replace(method, kernel=attention_kernel(backend, own_queries, own_chunk, ring, own_span))
        return _with_cache(own_queries, own_chunk, ring, layer, own_span, sinks, own_method, is_written=True)

    if method.kernel in LISTING_KERNELS:
        dtype = queries.dtype if sinks is None else jnp.float32
        arguments = (queries, ring, layer, span, method.window, method.scale, method.kernel, backend, dtype)
        output = with_sinks(attention_tiled.attend_listed(*arguments), sinks).output.astype(queries.dtype)
    else:
        output = span.ragged.listed([attend_to(own, ring) for own in rectangles])
    return output, ring if writes else None


def _with_cache(
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    sinks: Float[Array, " heads"] | None,
    method: Method,
    *,
    is_written: bool,
) -> Float[Array, "batch time heads value_dim"]:
    # cuDNN's causal mask starts at the first key. With images it gets a mask of ours, which has no such limit.
    needs_chunk_apart = method.kernel == "cudnn" and span.ahead is None
    if is_written and not needs_chunk_apart:
        output = with_sinks(attend(queries, ring, layer, span, span.key_ends(), method), sinks).output
    else:
        past = with_sinks(attend(queries, ring, layer, span, span.starts, method), sinks)
        output = merge(past, attend_within(queries, chunk, span, method))
    return output.astype(queries.dtype)


def _without_cache(
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    span: Span,
    sinks: Float[Array, " heads"] | None,
    method: Method,
) -> Float[Array, "batch time heads value_dim"]:
    if method.kernel == "splash":
        from jaxllm.kernels import attention_splash  # slow to import

        assert span.documents is not None
        arguments = (queries, chunk.keys, chunk.values, span.documents, sinks, method.window, method.scale)
        return attention_splash.attend(*arguments, interpret=method.backend.platform != "tpu")
    attended = attend_within(queries, chunk, span, method)
    if method.kernel == "cudnn" and sinks is not None:
        attend_again = partial(attend_within, span=span, method=method)
        attended = attention_cudnn.with_gradient_of_total(attended, attend_again, queries, chunk.keys, method.scale)
    return with_sinks(attended, sinks).output


def _writes_first(ring: Ring, span: Span, time: int, method: Method) -> bool:
    """Whether the chunk goes into the cache before any of that is read."""
    if span.table is not None:  # no key is overwritten, and an entry may need the keys of the one before it
        return True
    if method.kernel == "cudnn":  # which takes the chunk apart
        return False
    if method.kernel == "dense":  # XLA multiplies by part of an array in place only if that is the program's argument
        return attention_dense.reads_whole(ring, span)
    # Without this slack, a chunk could overwrite keys that its own first queries need.
    return method.window is None or time == 1 or ring.page_size >= method.window + time - 1
