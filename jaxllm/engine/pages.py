"""The pages of the KV cache on one group of devices: who holds them, and which are kept as prefixes.

A full page is cached under a hash of every token up to its end. It stays after its last sequence has released it, until
its memory is needed. Only whole pages match. If anything here depended on a match of single tokens, a client could read
another's prompt from its own latency, one token at a time.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.devices.cache_size import Frames, PageCosts
from jaxllm.engine.sequence import Sequence

_TAIL = 32  # tokens at the end of a prompt, which a chat's next turn may spell otherwise
_RUN_AHEAD = 8  # tokens by which the device may lead the host


@dataclass(eq=False, slots=True)
class Page:
    kind: int
    frames: list[int]
    references: int = 1
    hash: bytes | None = None  # while it is in the prefix cache


class FrameCopy(NamedTuple):
    pool: int
    source: int
    target: int


class Hit(NamedTuple):
    """In pages."""

    usable: int = 0
    shared: int = 0  # with an earlier sequence, though the local pages before that point may be gone


@dataclass
class PageList:
    """A sequence's pages of one kind."""

    pages: list[Page] = field(default_factory=list)
    released: int = 0  # the pages before these, which have left the window
    _frames: np.ndarray | None = None

    @property
    def end(self) -> int:
        return self.released + len(self.pages)

    def frames(self, first: int, end: int) -> Int[np.ndarray, "frames pages"]:
        if self._frames is None:
            self._frames = np.array([page.frames for page in self.pages], np.int32).T
        return self._frames[:, first - self.released : end - self.released]

    def put(self, first: int, end: int, pages: list[Page]) -> list[Page]:
        """Replaces the pages with those numbers in the sequence, and gives them."""
        replaced = slice(first - self.released, end - self.released)
        old, self.pages[replaced], self._frames = self.pages[replaced], pages, None
        return old


@dataclass
class SequencePages:
    lists: list[PageList]  # by kind
    offered: int = 0  # pages, to the prefix cache
    branches: tuple[int, ...] = ()  # the pages at which a later sequence is likely to leave this one
    is_preempted: bool = False


class PageAllocator:
    def __init__(self, costs: PageCosts, frames: Frames, *, reuse: bool) -> None:
        self._kinds, self._page_size, self._reuse = costs.kinds, costs.page_size, reuse
        self._free = [list(range(count))[::-1] for count in frames]
        self._unused: list[OrderedDict[Page, None]] = [OrderedDict() for _ in frames]  # cached; the first goes first
        self._cached: list[dict[bytes, Page]] = [{} for _ in self._kinds]
        self._copies: list[FrameCopy] = []
        self.available = frames.copy()  # those that are free, or that only the prefix cache holds

    def take_copies(self) -> list[FrameCopy]:
        """Those to make, in order, before the next step."""
        copies, self._copies = self._copies, []
        return copies

    def find(self, sequence: Sequence) -> Hit:
        """A prefix is usable with all its global pages, and the local ones of the window before its end."""
        usable = shared = 0
        runs = [0] * len(self._kinds)  # of cached pages, up to the present one
        for count, page_hash in enumerate(self._wanted_hashes(sequence), 1):
            runs = [run + 1 if page_hash in cached else 0 for run, cached in zip(runs, self._cached, strict=True)]
            end = count * self._page_size
            pairs = zip(self._kinds, runs, strict=True)
            lacking = [kind for kind, run in pairs if run < count - kind.first_needed(end, self._page_size)]
            if any(not kind.window for kind in lacking):
                break
            if any(runs):
                shared = count
            if not lacking and sequence.boundary(end) == end:
                usable = count
        return Hit(usable, shared)

    def is_worth_waiting(self, sequence: Sequence, other: Sequence) -> bool:
        """Whether the next page that `other` prefills is one that the sequence could reuse."""
        number, wanted = other.num_computed // self._page_size, self._wanted_hashes(sequence)
        theirs = other.page_hashes(other.prefill_length, self._page_size) if number < len(wanted) else []
        return number < len(theirs) and theirs[number] == wanted[number]

    def open(self, sequence: Sequence, hit: Hit) -> SequencePages:
        """The sequence's pages, which are at first those of its hit."""
        hashes, lists = self._wanted_hashes(sequence), []
        for kind, cached in zip(self._kinds, self._cached, strict=True):
            first = kind.first_needed(hit.usable * self._page_size, self._page_size)
            lists.append(PageList([self._share(cached[page_hash]) for page_hash in hashes[first : hit.usable]], first))
        next_turn = (len(sequence.prompt) - _TAIL) // self._page_size
        return SequencePages(lists, offered=hit.usable, branches=(hit.usable, hit.shared, next_turn))

    def fork(self, parent: SequencePages) -> SequencePages:
        lists = [PageList([self._share(page) for page in own.pages], own.released) for own in parent.lists]
        return SequencePages(lists, parent.offered, parent.branches)

    def frames_in(self, held: SequencePages) -> Frames:
        frames = np.zeros_like(self.available)
        for kind, own in zip(self._kinds, held.lists, strict=True):
            frames[kind.pool] += kind.frames * len(own.pages)
        return frames

    def frames_in_use(self, sequence: Sequence, hit: Hit) -> Frames:
        """Those of a hit that others hold already, so that sharing them takes no memory."""
        frames, hashes = np.zeros_like(self.available), self._wanted_hashes(sequence)
        for kind, cached in zip(self._kinds, self._cached, strict=True):
            first = kind.first_needed(sequence.prefill_length, self._page_size)
            frames[kind.pool] += kind.frames * sum(cached[x].references > 0 for x in hashes[first : hit.usable])
        return frames

    def reserve(self, sequence: Sequence, held: SequencePages, length: int) -> bool:
        """Makes the pages for the next `length` tokens the sequence's own, and tells whether there were enough."""
        self.offer(sequence, held)
        start, size = sequence.num_computed, self._page_size
        first, end = start // size, -(-(start + length) // size)
        # A page can be cached only once the host has read its tokens, so it stays that long in a small window.
        oldest = max(sequence.num_settled, start - _RUN_AHEAD)
        for number, own in enumerate(held.lists):
            if (needed := self._kinds[number].first_needed(oldest, size)) > own.released:
                self._leave_window(own, needed, held.branches)
        for number, own in enumerate(held.lists):
            if first < own.end and (shared := own.pages[first - own.released]).references > 1:
                if not (copy := self._allocate(number, 1)):
                    return False
                pairs = zip(shared.frames, copy[0].frames, strict=True)
                self._copies += (FrameCopy(self._kinds[number].pool, *pair) for pair in pairs)
                self._release(own.put(first, first + 1, copy)[0])
            if end > own.end:
                if not (new := self._allocate(number, end - own.end)):
                    return False
                own.put(own.end, end, new)
        return True

    def offer(self, sequence: Sequence, held: SequencePages) -> None:
        """Adds the pages that have become full to the prefix cache. Their steps must have been launched."""
        if not self._reuse or sequence.num_settled // self._page_size <= held.offered:
            return
        hashes = sequence.page_hashes(sequence.num_settled, self._page_size)
        for own, cached in zip(held.lists, self._cached, strict=True):
            for number in range(max(held.offered, own.released), len(hashes)):
                # A twin that nobody holds would be evicted first, and take the prefix with it.
                if (twin := cached.get(hashes[number])) and not twin.references:
                    self._evict(twin)
                page = own.pages[number - own.released]
                if cached.setdefault(hashes[number], page) is page:
                    page.hash = hashes[number]
        held.offered = len(hashes)

    def close(self, held: SequencePages) -> None:
        """The last pages go first, so that eviction shortens a prefix from its end."""
        numbered = [pair for own in held.lists for pair in enumerate(own.pages, own.released)]
        for _, page in sorted(numbered, key=lambda pair: -pair[0]):
            self._release(page)

    def _wanted_hashes(self, sequence: Sequence) -> list[bytes]:
        # The last token must run, for its logits.
        length = sequence.prefill_length - 1 if self._reuse and not sequence.needs_whole_prompt else 0
        return sequence.page_hashes(length, self._page_size)

    def _leave_window(self, own: PageList, needed: int, branches: tuple[int, ...]) -> None:
        """Pages far from a branch are evicted first. Otherwise one long prompt would flush the prefix cache."""
        for number, page in enumerate(own.put(own.released, needed, []), own.released):
            kind, size = self._kinds[page.kind], self._page_size
            is_wanted = any(kind.first_needed(branch * size, size) <= number < branch for branch in branches)
            self._release(page)
            if not is_wanted and page in self._unused[kind.pool]:
                self._unused[kind.pool].move_to_end(page, last=False)
        own.released = needed

    def _allocate(self, kind: int, count: int) -> list[Page]:
        """Gives none unless it can give all."""
        pool, _, size = self._kinds[kind]
        free = self._free[pool]
        if count * size > self.available[pool]:
            return []
        while count * size > len(free):
            self._evict(next(iter(self._unused[pool])))
        self.available[pool] -= count * size
        return [Page(kind, [free.pop() for _ in range(size)]) for _ in range(count)]

    def _share(self, page: Page) -> Page:
        if not page.references:
            pool = self._kinds[page.kind].pool
            del self._unused[pool][page]
            self.available[pool] -= len(page.frames)
        page.references += 1
        return page

    def _release(self, page: Page) -> None:
        page.references -= 1
        if not page.references:
            pool = self._kinds[page.kind].pool
            self.available[pool] += len(page.frames)
            if page.hash:
                self._unused[pool][page] = None
            else:
                self._free[pool] += page.frames

    def _evict(self, page: Page) -> None:
        assert page.hash
        pool = self._kinds[page.kind].pool
        del self._unused[pool][page], self._cached[page.kind][page.hash]
        self._free[pool] += page.frames
