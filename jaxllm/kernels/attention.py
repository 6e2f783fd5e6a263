"""Attention, with or without a cache, on whichever back end the model was given."""

from functools import partial

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels import attention_cudnn, attention_xla, native
from jaxllm.kernels.attention_backward import differentiable
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import Partial, Ring, Span, Tiling, block_size, merge
from jaxllm.kernels.cpu_bfloat16 import to_storage
from jaxllm.kernels.int8 import quantized
from jaxllm.mesh_rules import mesh_axes, shard_count


# Jitted so that the local blocks of a period are traced once between them.
@partial(jax.jit, static_argnames=("window", "scale", "backend"))
def attention(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch time kv_heads dim"],
    values: Float[Array, "batch time kv_heads dim"],
    ring: Ring | None,
    layer: Int[Array, ""],
    span: Span,
    *,
    window: int | None,
    scale: float,
    backend: Backend,
) -> tuple[Float[Array, "batch time heads dim"], Ring | None]:
    """Attends over the new keys and those in one layer of `ring`, and adds the new ones to it.

    Each device works on its own rows and heads, so `span.rows` must name, for each share of the batch,
    rows in the same share of the cache.
    """
    mesh = backend.mesh
    rows = len(queries) if ring is None else ring.keys.shape[1]
    batch, heads = mesh_axes(mesh.shape, "batch", rows) or None, mesh_axes(mesh.shape, "heads", keys.shape[2]) or None
    tokens, stored = PartitionSpec(batch, None, heads), PartitionSpec(None, batch, heads)
    on_device = jax.shard_map(
        partial(_on_device, window=window, scale=scale, backend=backend),
        mesh=mesh,
        in_specs=(tokens, tokens, tokens, stored, PartitionSpec(), PartitionSpec(batch)),
        out_specs=(tokens, stored),
        check_vma=False,
    )
    span = span._replace(rows=span.rows % (rows // shard_count(mesh.shape, "batch", rows)))
    dim = queries.shape[3]
    lanes = ((0, 0), (0, 0), (0, 0), (0, -dim % backend.head_lanes))
    queries, keys, values = (jnp.pad(x, lanes) for x in (queries, keys, values))
    output, ring = on_device(queries, keys, values, ring, layer, span)
    return output[..., :dim], ring


def _on_device(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch time kv_heads dim"],
    values: Float[Array, "batch time kv_heads dim"],
    ring: Ring | None,
    layer: Int[Array, ""],
    span: Span,
    *,
    window: int | None,
    scale: float,
    backend: Backend,
) -> tuple[Float[Array, "batch time heads dim"], Ring | None]:
    (batch, time, heads, _), interpret = queries.shape, backend.platform != "tpu"
    if span.documents is not None and backend.packed_attention == "splash":
        from jaxllm.kernels import attention_splash  # slow to import

        return attention_splash.attend(queries, keys, values, span.documents, window, scale, interpret=interpret), None
    group = heads // keys.shape[2]
    query_block = min(time, _query_block(backend, group))
    if ring is not None:
        # A mask hides a key that is NaN, but a weight of 0 does not hide such a value. So the fault moves to the key,
        # and reaches only the queries that see it: not earlier ones, and not the next request in this row.
        keys, values = jnp.where(jnp.isfinite(values), keys, jnp.nan), jnp.where(jnp.isfinite(values), values, 0)
    halves, scales = [keys, values], []
    if ring is not None and ring.scales:  # the new keys are rounded too, so that chunking changes no result
        narrow = [quantized(half) for half in halves]
        keys, values = (half.widened(keys.dtype) for half in narrow)
        halves, scales = [half.values for half in narrow], [half.scales for half in narrow]
    # A chunk could overwrite keys that its own first queries need. A ring without that slack is read before the write.
    write_first = ring is None or window is None or ring.keys.shape[3] >= window + time - 1 or time == 1
    if ring is not None and write_first:
        ring = _write(ring, halves, scales, layer, span)

    in_place = backend.attention == "native" and (ring is not None or span.ahead is not None)  # so with no gradient
    folded = queries if in_place else _fold(_pad_time(queries, query_block), group)
    if backend.platform == "cpu" and backend.attention != "pallas" and not in_place and query_block < 64:
        folded = folded.astype(jnp.float32)  # small BF16 products are slower than float32 there
    by_head = [_pad_time(x, min(time, backend.key_block)).swapaxes(1, 2)[None] for x in (*halves, *scales)]
    new = Ring(by_head[0], by_head[1], tuple(by_head[2:]))
    if not in_place:
        documents, ahead = jax.tree.map(lambda x: _pad_time(x, query_block), (span.documents, span.ahead))
        span = span._replace(documents=documents, ahead=ahead)
    own = span._replace(rows=jnp.arange(batch, dtype=jnp.int32), starts=jnp.zeros_like(span.starts))

    def tiling_for(source: Ring) -> Tiling:
        return Tiling(group, query_block, block_size(source.keys.shape[3], backend.key_block), window, scale)

    def over(folded: Array, source: Ring, layer: Array, span: Span, key_ends: Array) -> Partial:
        if in_place:
            return native.attend(folded, source, layer, span, key_ends, tiling_for(source))
        if backend.attention != "pallas" or span.documents is not None:
            return attention_xla.attend(folded, source, layer, span, key_ends, tiling_for(source))
        from jaxllm.kernels import attention_pallas  # slow to import

        return attention_pallas.attend(folded, source, layer, span, key_ends, tiling_for(source), interpret=interpret)

    def over_new(folded: Array, new: Ring, own: Span) -> Partial:
        return over(folded, new, jnp.int32(0), own, own.lengths)

    def blockwise() -> Float[Array, "batch time heads dim"]:
        if ring is None:
            mixed = differentiable(over_new, tiling_for(new), folded, new, own)
        elif write_first:
            mixed = over(folded, ring, layer, span, span.starts + span.lengths).output
        else:
            mixed = merge(over(folded, ring, layer, span, span.starts), over_new(folded, new, own))
        return mixed.astype(queries.dtype) if in_place else _unfold(mixed.astype(queries.dtype), group)[:, :time]

    causal = span.documents is None and span.ahead is None
    if backend.attention == "cudnn" and causal and attention_cudnn.applies(queries, backend):
        fused = partial(attention_cudnn.attend, queries, keys, values, window, scale)
        output = fused() if ring is None else lax.cond((span.starts == 0).all(), fused, blockwise)
    else:
        output = blockwise()

    if ring is not None and not write_first:
        # Unless the write depends on the read, XLA copies the ring to keep them apart, and on CPU it drops
        # barriers before deciding. An average of finite values is never infinite.
        ring = _write(ring, halves, scales, layer + jnp.isinf(output[0, 0, 0, 0]), span)
    return output, ring


def _write(
    ring: Ring,
    halves: list[Shaped[Array, "batch time heads dim"]],
    scales: list[Float[Array, "batch time heads"]],
    layer: Int[Array, ""],
    span: Span,
) -> Ring:
    _, time, heads, _ = halves[0].shape
    capacity = ring.keys.shape[3]
    steps = jnp.arange(time, dtype=jnp.int32)
    remaining = span.lengths[:, None] - steps
    # Padding, and tokens that this same chunk would overwrite, aim past the end and are dropped.
    slots = jnp.where((remaining > 0) & (remaining <= capacity), (span.starts[:, None] + steps) % capacity, capacity)
    # On TPU a dynamic_update_slice, or a scatter that leaves the heads as a slice, copies the whole cache.
    where = (layer, span.rows[:, None, None], jnp.arange(heads), slots[:, :, None])
    pairs = zip(ring[:2], halves, strict=True)
    keys, values = (old.at[where].set(to_storage(new, old.dtype), mode="drop") for old, new in pairs)

    def with_scales(old: Array, new: Array) -> Array:
        # To scatter along the last axis a TPU transposes the whole array, so the rows are taken out for it.
        lines = (layer, span.rows[:, None], jnp.arange(heads))
        entries = jnp.arange(len(new))[:, None, None]
        return old.at[lines].set(old[lines].at[entries, *where[2:]].set(new, mode="drop"))

    return Ring(keys, values, tuple(map(with_scales, ring.scales, scales)))


def _query_block(backend: Backend, group: int) -> int:
    """Fewer queries a block for a large group, which keeps a block's scores the same size."""
    return max(backend.query_block >> max((group - 1).bit_length() - 2, 0), min(backend.query_block, 16))


def _pad_time(x: Shaped[Array, "batch time *rest"], multiple: int) -> Shaped[Array, "batch padded *rest"]:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])


def _fold(x: Float[Array, "batch time heads dim"], group: int) -> Float[Array, "batch kv_heads lines dim"]:
    batch, time, _, dim = x.shape
    return x.reshape(batch, time, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, time * group, dim)


def _unfold(x: Float[Array, "batch kv_heads lines dim"], group: int) -> Float[Array, "batch time heads dim"]:
    batch, kv_heads, _, dim = x.shape
    return x.reshape(batch, kv_heads, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, kv_heads * group, dim)
