"""Lays out queries and keys for the kernels that walk blocks of keys, and lays their results out again."""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.kernels import attention_xla, native
from jaxllm.kernels.attention_backward import differentiable
from jaxllm.kernels.backend import AttentionKernel, Backend
from jaxllm.kernels.blockwise import Attended, Tiling, block_size, fold, unfold
from jaxllm.kernels.ring import Chunk, Ring, Span


def attend(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    key_ends: Int[Array, " batch"],
    window: int | None,
    scale: float,
    kernel: AttentionKernel,
    backend: Backend,
) -> Attended:
    """Attention over the positions before `key_ends` in one layer of `ring`."""
    if kernel == "native":
        return native.attend(queries, ring, layer, span, key_ends, window, scale)
    tiling = _tiling(queries, ring, span, window, scale, backend)
    folded, span = _folded(queries, span, tiling, kernel, backend)
    result = _folded_kernel(kernel, backend)(folded, ring, layer, span, key_ends, tiling)
    return unfold(result, tiling.group, queries.shape[1])


def attend_listed(
    queries: Float[Array, "1 tokens heads dim"],
    ring: Ring,
    layer: Int[Array, ""],
    span: Span,
    window: int | None,
    scale: float,
    kernel: AttentionKernel,
    backend: Backend,
    dtype: DTypeLike,
) -> Attended:
    """Attention for a whole ragged step in one call, by a kernel that takes the list of tokens as it is."""
    assert span.ragged
    if kernel == "mosaic":
        from jaxllm.kernels import attention_mosaic  # slow to import

        tiling = _tiling(queries, ring, span, window, scale, backend)
        return attention_mosaic.attend_listed(queries, ring, layer, span, tiling, interpret=backend.platform != "gpu")
    firsts = jnp.concatenate([x.sources[0, :, 0] for x in span.ragged.rectangles])
    entries = span.by_entry()
    no_limits = jnp.full_like(firsts, 2**31 - 1)  # each token's own bound is tighter
    return native.attend(queries, ring, layer, entries, no_limits, window, scale, firsts, dtype)


def attend_within(
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    span: Span,
    window: int | None,
    scale: float,
    kernel: AttentionKernel,
    backend: Backend,
) -> Attended:
    """Attention over the queries' own chunk, which the kernels take as a ring of one layer."""
    time = queries.shape[1]
    key_block = backend.key_block if kernel == "mosaic" else min(time, backend.key_block)
    own = Ring(*jax.tree.map(lambda x: _pad_time(x, key_block).swapaxes(1, 2)[None], chunk))
    tiling = _tiling(queries, own, span, window, scale, backend)
    if kernel == "native":  # which is never chosen where a gradient may be needed
        return native.attend(queries, own, jnp.int32(0), span, span.lengths, window, scale)

    def forward(folded: Array, own: Ring, span: Span) -> Attended:
        return _folded_kernel(kernel, backend)(folded, own, jnp.int32(0), span, span.lengths, tiling)

    folded, span = _folded(queries, span, tiling, kernel, backend)
    return unfold(differentiable(forward, tiling, folded, own, span), tiling.group, time)


def _folded_kernel(kernel: AttentionKernel, backend: Backend) -> Callable[..., Attended]:
    if kernel == "pallas":
        from jaxllm.kernels import attention_pallas  # slow to import

        return partial(attention_pallas.attend, interpret=backend.platform != "tpu")
    if kernel == "mosaic":
        from jaxllm.kernels import attention_mosaic  # slow to import

        return partial(attention_mosaic.attend, interpret=backend.platform != "gpu")
    return partial(attention_xla.attend, fixed_loops=backend.fixed_loops)


def _tiling(
    queries: Float[Array, "batch time heads dim"],
    ring: Ring,
    span: Span,
    window: int | None,
    scale: float,
    backend: Backend,
) -> Tiling:
    _, time, heads, _ = queries.shape
    group = heads // ring.keys.shape[2]
    # A large group gets fewer queries a block, which keeps a block's scores the same size.
    halvings = max((group - 1).bit_length() - 2, 0)
    whole_tile = 16 // math.gcd(group, 16)  # the queries whose lines fill a TPU's tiles
    query_block = max(backend.query_block >> halvings, min(backend.query_block, whole_tile))
    key_block = block_size(ring.page_size, backend.key_block)
    if span.table is not None:  # a block may take several pages
        key_block *= max(backend.key_block // ring.page_size, 1)
    return Tiling(group, min(time, query_block), key_block, window, scale)


def _folded(
    queries: Float[Array, "batch time heads dim"], span: Span, tiling: Tiling, kernel: AttentionKernel, backend: Backend
) -> tuple[Float[Array, "batch kv_heads lines dim"], Span]:
    """The queries and their span, in whole blocks."""
    whole_blocks = partial(_pad_time, multiple=tiling.query_block)
    queries, documents, ahead = jax.tree.map(whole_blocks, (queries, span.documents, span.ahead))
    if backend.platform == "cpu" and kernel == "xla" and tiling.query_block < 64:
        queries = queries.astype(jnp.float32)  # small BF16 products are slower than float32 there
    return fold(queries, tiling.group), span._replace(documents=documents, ahead=ahead)


def _pad_time(x: Shaped[Array, "batch time *rest"], multiple: int) -> Shaped[Array, "batch padded *rest"]:
    return jnp.pad(x, [(0, 0), (0, -x.shape[1] % multiple), *[(0, 0)] * (x.ndim - 2)])
