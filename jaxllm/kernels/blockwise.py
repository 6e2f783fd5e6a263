"""What the blockwise attention kernels share: which blocks to visit, their masks, and a running softmax.

Kernels walk blocks of *positions* and mask by position, so nothing depends on where in the cache a position lies.
The query heads of one KV head are folded into the time axis: line r is head `r % group` at time `r // group`.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from jaxllm.kernels.backend import precision_for
from jaxllm.kernels.cpu_bfloat16 import from_storage
from jaxllm.kernels.ring import Span

MASKED = -1e30  # finite, so that a query with no visible key gives zeros rather than NaN


class Attended(NamedTuple):
    """Attention over some of the keys, with the log of its softmax's total. The first axes are those of the queries."""

    output: Float[Array, "*queries value_dim"]
    log_total: Float[Array, "*queries 1"]


class Softmax(NamedTuple):
    """A softmax-weighted sum of values, part way through the keys."""

    peak: Float[Array, "... lines 1"]
    total: Float[Array, "... lines 1"]
    weighted: Float[Array, "... lines dim"]

    @classmethod
    def empty(cls, shape: tuple[int, ...]) -> "Softmax":
        column = jnp.zeros((*shape[:-1], 1), jnp.float32)
        return cls(column + MASKED, column, jnp.zeros(shape, jnp.float32))

    def finish(self) -> Attended:
        # The peak's own term makes the total at least 1, unless no key was visible.
        total = jnp.where(self.total > 0, self.total, 1.0)
        return Attended(self.weighted / total, self.peak + jnp.log(total))


@dataclass(frozen=True)
class Tiling:
    group: int  # query heads for each KV head
    query_block: int
    key_block: int
    window: int | None
    scale: float

    def visits(
        self, span: Span, key_ends: Int[Array, " batch"], query_blocks: int
    ) -> tuple[Int[Array, "batch query_blocks"], Int[Array, "batch query_blocks"]]:
        """For each block of queries, the first block of key positions that it sees, and how many."""
        offsets = jnp.arange(query_blocks, dtype=jnp.int32) * self.query_block
        first_query = span.starts[:, None] + offsets
        query_end = jnp.minimum(first_query + self.query_block, (span.starts + span.lengths)[:, None])
        key_end = query_end
        if span.ahead is not None:
            key_end = span.starts[:, None] + span.reached().reshape(-1, query_blocks, self.query_block).max(axis=-1)
        key_end = jnp.minimum(key_end, key_ends[:, None])
        first_key = jnp.maximum(first_query - self.window + 1, 0) if self.window else first_query * 0
        if span.documents is not None:
            first_key = jnp.maximum(first_key, span.documents[:, :: self.query_block])
        first = first_key // self.key_block
        needed = (query_end > first_query) & (key_end > first_key)
        return first, jnp.where(needed, (key_end - 1) // self.key_block - first + 1, 0)

    def visible(
        self, lines: Int[Array, "..."], keys: Int[Array, "..."], first_query: Array, key_end: Array, ahead: Array | None
    ) -> Bool[Array, "..."]:
        """Whether a line of the query block at `first_query` sees a key position. All five broadcast."""
        # Comparing in units of lines saves the TPU a vector division.
        own_line = (keys - first_query) * self.group
        mask = (own_line <= (lines if ahead is None else lines + ahead * self.group)) & (keys < key_end)
        return mask & (lines < own_line + self.window * self.group) if self.window else mask

    def mask(
        self, span: Span, offset: Int[Array, ""], blocks: Int[Array, " batch"], key_ends: Int[Array, " batch"]
    ) -> Bool[Array, "batch lines keys"]:
        """For the query block at `offset`, and one block of key positions for each entry."""
        keys = (blocks * self.key_block)[:, None, None] + jnp.arange(self.key_block)
        lines = jnp.arange(self.query_block * self.group)[:, None]

        def by_line(x: Int[Array, "batch time"]) -> Int[Array, "batch lines 1"]:
            return jnp.repeat(jax.lax.dynamic_slice_in_dim(x, offset, self.query_block, axis=1), self.group, axis=1)[
                ..., None
            ]

        documents, ahead = jax.tree.map(by_line, (span.documents, span.ahead))
        mask = self.visible(lines, keys, (span.starts + offset)[:, None, None], key_ends[:, None, None], ahead)
        return mask if documents is None else mask & (keys >= documents)

    def accumulate(
        self,
        state: Softmax,
        queries: Float[Array, "heads lines query_dim"],
        keys: Float[Array, "heads keys dim"],
        values: Float[Array, "heads keys value_dim"],
        mask: Bool[Array, "#heads lines keys"],
        scales: Sequence[Float[Array, "heads 1 keys"]],
    ) -> Softmax:
        """`state` after one more block of keys."""
        keys, values = (from_storage(half).astype(queries.dtype) for half in (keys, values))
        scores = jnp.where(mask, scores_of(queries, keys, values, self.scale, scales), MASKED)
        peak = jnp.maximum(state.peak, scores.max(axis=-1, keepdims=True))
        # Under this floor masked scores weigh 0 even on a line that has seen no key yet.
        weights = jnp.exp(scores - jnp.maximum(peak, MASKED / 2))
        decay = jnp.exp(state.peak - peak)
        scaled = weights * scales[1] if scales else weights
        return Softmax(
            peak,
            state.total * decay + weights.sum(axis=-1, keepdims=True),
            state.weighted * decay + product("hqk,hkd->hqd", scaled.astype(values.dtype), values),
        )


class WorkList(NamedTuple):
    """Uneven work as one flat list, in which owner i has `counts[i]` items from `begins[i]` on.

    A grid of owners by items would be as wide as the longest sequence needs, for every sequence.
    """

    owners: Int[Array, " size"]  # the list's unused end goes to the last, with numbers past its count
    numbers: Int[Array, " size"]  # of each item among its owner's
    begins: Int[Array, " owners"]

    @classmethod
    def of(cls, counts: Int[Array, " owners"], size: int) -> "WorkList":
        begins = counts.cumsum() - counts
        items = jnp.arange(size, dtype=jnp.int32)
        has_begun = begins <= items[:, None]  # a search would be a loop, and a TPU gathers slowly
        return cls(has_begun.sum(axis=1, dtype=jnp.int32) - 1, items - (has_begun * begins).max(axis=1), begins)


def scores_of(
    queries: Float[Array, "*heads lines query_dim"],
    keys: Float[Array, "*heads keys dim"],
    values: Float[Array, "*heads keys value_dim"],
    scale: float,
    int8_scales: Sequence[Float[Array, "*heads 1 keys"]] = (),
) -> Float[Array, "*heads lines keys"]:
    """The lanes of a query beyond its key's width are multiplied by the value, which is how a latent serves as both."""

    def with_half(lanes: Array, half: Array, number: int) -> Array:
        return product("...qd,...kd->...qk", lanes, half) * (scale * int8_scales[number] if int8_scales else scale)

    dim = keys.shape[-1]
    if queries.shape[-1] == dim:
        return with_half(queries, keys, 0)
    return with_half(queries[..., :dim], keys, 0) + with_half(queries[..., dim:], values, 1)


def product(subscripts: str, left: Float[Array, "..."], right: Float[Array, "..."]) -> Float[Array, "..."]:
    precision = precision_for(left.dtype)
    return jnp.einsum(subscripts, left, right, precision=precision, preferred_element_type=jnp.float32)


def merge(first: Attended, second: Attended) -> Float[Array, "*queries value_dim"]:
    """Attention over the union of two sets of keys."""
    share = jax.nn.sigmoid(first.log_total - second.log_total)
    return first.output * share + second.output * (1 - share)


def with_sinks(attended: Attended, sinks: Float[Array, " heads"] | None) -> Attended:
    """A sink is one more score in each of a head's softmaxes. It has no value, so it only weakens the keys."""
    if sinks is None:
        return attended
    scores = sinks[:, None].astype(jnp.float32)
    share = jax.nn.sigmoid(attended.log_total - scores)
    return Attended(attended.output * share, jnp.logaddexp(attended.log_total, scores))


def fold(x: Float[Array, "batch time heads dim"], group: int) -> Float[Array, "batch kv_heads lines dim"]:
    batch, time, _, dim = x.shape
    return x.reshape(batch, time, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, time * group, dim)


def unfold(folded: Attended, group: int, time: int) -> Attended:
    """The result for folded queries, by time and head again. Padding past `time` is dropped."""

    def by_time(x: Float[Array, "batch kv_heads lines dim"]) -> Float[Array, "batch time heads dim"]:
        batch, kv_heads, _, dim = x.shape
        return x.reshape(batch, kv_heads, -1, group, dim).swapaxes(1, 2).reshape(batch, -1, kv_heads * group, dim)

    return Attended(*(by_time(x)[:, :time] for x in folded))


def block_size(length: int, preferred: int) -> int:
    """A block that divides `length`, and is at most `preferred`."""
    return length if length <= preferred else math.gcd(length, preferred)
