"""Feeding sequences through a paged cache as an engine would, and checking any attention kernel that way."""

from collections import Counter
from itertools import pairwise
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.buckets import Bucket
from jaxllm.kernels.attention import attention
from jaxllm.kernels.ragged import Ragged
from jaxllm.kernels.ring import Extent, PageTable, Span
from tests.support.attention import Inputs, stale_ring
from tests.support.models import assert_close

SEQUENCES, ENTRIES = 3, 6


class Entry(NamedTuple):
    sequence: int
    start: int
    length: int


class Pool:
    """Hands out its pages in a random order, and takes back those that leave the window."""

    def __init__(self, count, page_size, window, rng):
        self.page_size, self.window, self.rng = page_size, window, rng
        self.free, self.users = set(range(count)), Counter()
        self.held = [{} for _ in range(SEQUENCES)]  # each sequence's pages, by their number in it

    def share(self, source, target, length):
        self.held[target] = {n: page for n, page in self.held[source].items() if n < length // self.page_size}
        self.users.update(self.held[target].values())

    def table(self, entries, ends, size):
        """`ends` has the position after the last that each entry sees."""
        firsts = [max(x.start - self.window + 1, 0) // self.page_size if self.window else 0 for x in entries]
        for sequence in {x.sequence for x in entries if x.length}:
            needed = min(first for x, first in zip(entries, firsts, strict=True) if x.length and x.sequence == sequence)
            for number in [n for n in self.held[sequence] if n < needed]:
                self._release(self.held[sequence].pop(number))
        lists = []
        for entry, first, end in zip(entries, firsts, ends, strict=True):
            numbers = range(first, -(-end // self.page_size)) if entry.length else ()
            lists.append([self._page(entry.sequence, number) for number in numbers])
        return PageTable.of(lists, firsts, size)

    def _page(self, sequence, number):
        if number not in self.held[sequence]:
            page = self.held[sequence][number] = self.rng.choice(sorted(self.free))
            self.free.remove(page)
            self.users[page] = 1
        return self.held[sequence][number]

    def _release(self, page):
        self.users[page] -= 1
        if not self.users[page]:
            self.free.add(page)


def steps(rng, total, page_size, widths, image=None):
    """Yields each step's width and entries, and True once the last sequence is to share the first's two first pages.

    The first width is that of prompts, which are cut into several entries. No step ends inside the `image`.
    """
    done, shared = [0] * SEQUENCES, False
    widths = list(widths)
    for turn in range(1000):
        if min(done) == total:
            return
        shares = not shared and done[0] >= 2 * page_size
        if shares:
            done[-1], shared = 2 * page_size, True
        width, entries = widths[0] if turn % 2 == 0 else widths[1 + turn // 2 % (len(widths) - 1)], []
        for sequence in range(SEQUENCES if shared else SEQUENCES - 1):
            start = done[sequence]
            most = width if width != widths[0] else 3 * width
            # The first sequence stops at the pages that it shares, while its window still holds them.
            stop = min(start + rng.integers(1, most + 1), total if shared or sequence else 2 * page_size)
            if image and start < image.stop and stop > image.start:
                stop = max(stop, image.stop) if width == widths[0] else start
            cut = _cut(sequence, start, stop, width, page_size)
            if len(entries) + len(cut) <= ENTRIES:
                entries += cut
                done[sequence] = stop
        entries += [Entry(0, 0, 0)] * (ENTRIES - len(entries))
        yield width, [entries[i] for i in rng.permutation(ENTRIES)], shares
    raise AssertionError("The sequences do not advance.")


def _cut(sequence, start, stop, width, page_size):
    entries = []
    while start < stop:
        end = stop if stop - start <= width else (start + width) // page_size * page_size
        entries.append(Entry(sequence, start, end - start))
        start = end
    return entries


def ahead_in(image, length):
    """How many later tokens each position sees."""
    ahead = np.zeros(length, np.int32)
    if image:
        ahead[image] = np.arange(len(image))[::-1]
    return ahead


def span_of(entries, total):
    _, starts, lengths = np.array(entries, np.int32).T
    return Span(np.zeros_like(starts), starts, lengths, extent=Extent(total))


def ends_of(entries, ahead):
    return [x.start + x.length + (ahead[x.start + x.length - 1] if x.length else 0) for x in entries]


def pieces(array, entries, width):
    """The entries' tokens, from an array of all the sequences that is padded by `width`."""
    return np.stack([array[x.sequence, x.start : x.start + width] for x in entries])


def check_pages(backend, *, seed, window, total, page_size=4, widths=(8, 1, 3), image=None, **shapes):
    """Feeds three sequences at different speeds, two of which share their first pages, to a pool of stale junk."""
    rng = np.random.default_rng(seed)
    inputs = Inputs.random(rng, SEQUENCES, total + widths[0], **shapes)
    for x in inputs.arrays:
        x[-1, : 2 * page_size] = x[0, : 2 * page_size]
    ahead = ahead_in(image, total + widths[0])
    expected, each = inputs.expected(window, ahead), -(-total // page_size)
    pool = Pool(SEQUENCES * each + 1, page_size, window, rng)
    untouched = pool.free.pop()
    ring = before = stale_ring(backend, inputs, len(pool.free) + 1, page_size)
    for width, entries, shares in steps(rng, total, page_size, widths, image):
        if shares:
            pool.share(0, SEQUENCES - 1, 2 * page_size)
        span = span_of(entries, total)._replace(table=pool.table(entries, ends_of(entries, ahead), ENTRIES * each))
        if image and width == widths[0]:
            span = span._replace(ahead=pieces(np.tile(ahead, (SEQUENCES, 1)), entries, width))
        own = (pieces(x, entries, width) for x in inputs.arrays)
        output, ring = jax.device_get(attention(*own, ring, jnp.int32(1), span, **inputs.options(window, backend)))
        for row, (sequence, start, length) in enumerate(entries):
            assert_close(output[row, :length], expected[sequence, start : start + length], inputs.tolerance)
    for new, old in zip(*map(jax.tree.leaves, (ring, before)), strict=True):
        assert np.array_equal(new[0], old[0], equal_nan=True)
        assert np.array_equal(new[1, untouched], old[1, untouched], equal_nan=True)


def check_ragged(backend, *, window, total, page_size=4, tile=8, row_width=1, image=None, **shapes):
    """Ragged steps of prompts alone, of both, and of replies alone. An image must lie in the last two thirds."""
    rng, third = np.random.default_rng(0), total // 3
    inputs, ahead = Inputs.random(rng, SEQUENCES, total + 1, **shapes), ahead_in(image, total + 1)
    expected, each = inputs.expected(window, ahead), -(-(total + 1) // page_size)
    pool = Pool(SEQUENCES * each, page_size, window, rng)
    ring = stale_ring(backend, inputs, len(pool.free), page_size)
    alignment = page_size if backend.writes_whole_pages else 1
    bucket = Bucket(total + 3, SEQUENCES, total // tile + 4, total + 1, 0, False, row_width, tile, alignment)
    for rows, prompts in (
        ([], [Entry(0, 0, 3), Entry(1, 0, third)]),
        ([Entry(0, 3, row_width)], [Entry(2, 0, 1), Entry(1, third, total - third)]),
        ([Entry(1, total, 1), Entry(2, 1, row_width), Entry(0, 3 + row_width, 1)], []),
    ):
        chunks = rows + prompts
        entries = [(number, x.start, x.length) for number, x in enumerate(rows)] + [(0, 0, 0)] * (SEQUENCES - len(rows))
        for number, x in enumerate(prompts, len(rows)):
            edges = pairwise([*bucket.tile_starts(x.start, x.length), x.start + x.length])
            entries += [(number, start, end - start) for start, end in edges]
        owners, starts, lengths = np.array(entries + [(0, 0, 0)] * (SEQUENCES + bucket.tiles - len(entries))).T
        table = pool.table(chunks, [x.start + x.length for x in chunks], SEQUENCES * each)
        places = np.array([(x.sequence, x.start + step) for x in chunks for step in range(x.length)])
        listed = tuple(np.pad(places, ((0, bucket.tokens - len(places)), (0, 0))).T[:, None])
        zero = np.zeros(1, np.int32)
        span = Span(zero, zero, zero + len(places), extent=Extent(total + 1))._replace(
            ahead=ahead[listed[1]] if image else None,
            table=table._replace(offsets=table.offsets[owners]),
            ragged=Ragged.of(jnp.array([starts]), jnp.array([lengths]), bucket.tokens, SEQUENCES, row_width, tile),
        )
        own = (x[listed] for x in inputs.arrays)
        output, ring = jax.device_get(attention(*own, ring, jnp.int32(1), span, **inputs.options(window, backend)))
        assert_close(output[0, : len(places)], expected[tuple(places.T)], inputs.tolerance)
        assert not output[0, len(places) :].any()
