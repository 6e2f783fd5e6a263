"""A step's tokens and page tables as one array, since each transfer to a device costs the host time."""

from itertools import accumulate, pairwise

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from jaxllm.devices.page_layout import PageKind
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.scheduler import TokenChunk
from jaxllm.kernels.ragged import Ragged
from jaxllm.kernels.ring import Extent, PageTable, Span


class BatchLayout:
    """A group's row holds the tokens, each entry's start and length, and each kind's offsets and pages."""

    def __init__(self, bucket: Bucket, kinds: dict[int, PageKind], page_size: int) -> None:
        """`kinds` are those of one model, by their numbers in the scheduler."""
        self._bucket, self._kinds, self._page_size = bucket, kinds, page_size
        entries = bucket.rows + bucket.tiles
        sizes = [bucket.tokens, entries, entries]
        for kind in kinds.values():
            each = kind.most_pages(bucket.longest, max(bucket.row_width, bucket.tile_width), page_size)
            sizes += [entries, kind.frames * min(bucket.listed, entries * each)]
        self._parts = [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
        self.size = sum(sizes)

    def pack(self, groups: list[list[TokenChunk]]) -> Int[np.ndarray, "groups size"]:
        packed = np.zeros((len(groups), self.size), np.int32)
        for row, chunks in zip(packed, groups, strict=True):
            if chunks:
                self._fill([row[part] for part in self._parts], chunks)
        return packed

    def unpack(
        self, packed: Int[Array, "groups size"], last_tokens: Int[Array, "groups slots"]
    ) -> tuple[Int[Array, "groups tokens"], Span, list[PageTable]]:
        bucket = self._bucket
        # Without the barrier, a GPU fuses a slice into the call of a kernel, which a CUDA graph cannot then hold.
        tokens, starts, lengths, *by_kind = jax.lax.optimization_barrier([packed[:, part] for part in self._parts])
        tokens = jnp.where(tokens < 0, jnp.take_along_axis(last_tokens, ~tokens, axis=1, mode="clip"), tokens)
        ragged = Ragged.of(starts, lengths, bucket.tokens, bucket.rows, bucket.row_width, bucket.tile_width)
        zeros = jnp.zeros(len(packed), jnp.int32)
        tables = [
            PageTable(
                pages.reshape(len(packed), kind.frames, -1).swapaxes(0, 1).reshape(kind.frames, -1), offsets.ravel()
            )
            for kind, offsets, pages in zip(self._kinds.values(), by_kind[::2], by_kind[1::2], strict=True)
        ]
        return tokens, Span(zeros, zeros, lengths.sum(axis=1), extent=Extent(bucket.longest), ragged=ragged), tables

    def _fill(self, parts: list[np.ndarray], chunks: list[TokenChunk]) -> None:
        tokens, starts, lengths, *by_kind = parts
        ids = [token for chunk in chunks for token in chunk.tokens()]
        tokens[: len(ids)] = ids
        entries = []  # each with its chunk's number, and its start and end
        next_tile = self._bucket.rows
        for number, chunk in enumerate(chunks):
            if chunk.is_prompt:
                edges = pairwise([*self._bucket.tile_starts(chunk.start, chunk.length), chunk.end])
                entries += [(entry, number, *tile) for entry, tile in enumerate(edges, next_tile)]
                next_tile = entries[-1][0] + 1
            else:
                entries.append((number, number, chunk.start, chunk.end))
        used, owners, starts_of, ends_of = np.array(entries).T
        starts[used], lengths[used] = starts_of, ends_of - starts_of
        size = self._page_size
        for (number, kind), offsets, pages in zip(self._kinds.items(), by_kind[::2], by_kind[1::2], strict=True):
            firsts = [kind.first_needed(chunk.start, size) for chunk in chunks]
            runs = [
                x.pages.lists[number].frames(first, -(-x.end // size)) for x, first in zip(chunks, firsts, strict=True)
            ]
            table = PageTable.of(runs, firsts, len(pages) // kind.frames)
            offsets[used], pages[:] = table.offsets[owners], table.pages.ravel()
