"""Which sequences hold pages of the cache, and what each step feeds them. It never touches a device."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import starmap, zip_longest
from typing import NamedTuple

import numpy as np

from jaxllm.devices.cache_size import LONGEST_CHUNK, CacheSize, Frames
from jaxllm.engine.beams import BeamSearch
from jaxllm.engine.buckets import Bucket, Buckets
from jaxllm.engine.pages import FrameCopy, Hit, PageAllocator, SequencePages
from jaxllm.engine.sequence import Sequence

_MOST_PROMPTS = 32  # that one group prefills at a time
_MOST_PASSED = 32  # requests that wait for a prefix, and that a later one may pass
_HEADROOM = 0.5  # pages left free for each running sequence, without which the newest is soon preempted
_TOO_LARGE = (
    "The request does not fit in the KV cache, even alone. "
    "Give it fewer tokens or beams, raise cache_gib, or free some of the devices' memory."
)


class TokenChunk(NamedTuple):
    """What a step feeds one sequence: a part of its prompt, or its last token and any draft tokens."""

    sequence: Sequence
    slot: int  # of the sampler's state, in its group of devices
    pages: SequencePages
    start: int
    length: int
    is_prompt: bool
    samples: bool
    drafts: tuple[int, ...] = ()

    @property
    def end(self) -> int:
        return self.start + self.length

    def tokens(self) -> list[int]:
        """A token that the host has not read yet is the complement of its slot."""
        known = self.sequence.ids[self.start : self.end]
        if self.is_prompt:
            return np.maximum(known, 0).tolist()  # any id will do under a picture
        return [int(known[0]) if len(known) else ~self.slot, *self.drafts]

    def outputs(self, *, is_draft: bool) -> Iterator[tuple[str, range]]:
        """The programs that are to read its hidden states, each with the positions."""
        sequence = self.sequence
        if self.is_prompt and not is_draft:
            if sequence.request.wants_hidden_states:
                yield "final_norm", range(self.start, self.end)
            if sequence.needs_scores:
                yield "score", range(self.start, min(self.end, len(sequence.prompt) - 1))
        if self.samples:
            yield "rank" if sequence.search else "sample", range(self.end - 1 - len(self.drafts), self.end)


class LogitsRow(NamedTuple):
    """A token of a step whose output is wanted."""

    chunk: TokenChunk
    position: int  # in its sequence
    place: int  # in its group's list of tokens

    @property
    def generated(self) -> int:
        """The tokens of the reply up to this one."""
        return self.position + 1 - len(self.chunk.sequence.prompt)

    def record(self, *, scoring: bool) -> tuple:
        """Its `RowOptions`."""
        sequence, following = self.chunk.sequence, self.position + 1
        return *sequence.row_options[:-3], following, self.chunk.slot, sequence.prompt[following] if scoring else 0


class Step(NamedTuple):
    chunks: list[list[TokenChunk]]  # by group of devices; those that decode come first
    copies: list[list[FrameCopy]]  # by group, to make first


@dataclass(eq=False)
class _Group:
    """The devices that hold one share of the batch. No page moves between groups."""

    allocator: PageAllocator
    at_limits: Frames  # what its sequences would hold if each ran to its limit
    free_slots: list[int]
    running: dict[Sequence, "_Running"] = field(default_factory=dict)  # the oldest first
    prompts: list["_Running"] = field(default_factory=list)  # those among them that are being prefilled


@dataclass(eq=False)
class _Running:
    sequence: Sequence
    slot: int
    pages: SequencePages | None  # a sibling has none until the prompt is prefilled
    siblings: list[Sequence] = field(default_factory=list)  # that wait for this one's prefill


Lengths = dict[_Running, int]  # the tokens that one group feeds each sequence in a step


class Scheduler:
    """Sequences start in the order of their arrival, as memory allows. When it runs out, the newest is preempted.

    A request's sequences start together. The first prefills the prompt, and its siblings then share those pages.
    """

    def __init__(self, cache: CacheSize, buckets: Buckets, *, reuse: bool, draft_tokens: int) -> None:
        self._cache, self._buckets, self._reuse, self._draft_tokens = cache, buckets, reuse, draft_tokens
        self._waiting: deque[list[Sequence]] = deque()  # the sequences that are to start together
        self.running: dict[Sequence, _Group] = {}
        self.preemptions = 0
        self._begin(cache.modest_frames)

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting))

    @property
    def frames_in_use(self) -> int:
        return sum(int((self.frames - group.allocator.available).sum()) for group in self._groups)

    def add(self, sequences: list[Sequence]) -> None:
        """Takes those of one request."""
        size = self._cache.group_slots if sequences[0].limit else 1  # a prompt that is only scored is never forked
        self._waiting.extend(sequences[start : start + size] for start in range(0, len(sequences), size))

    def drop_cancelled(self) -> None:
        self._waiting = deque(sequences for sequences in self._waiting if not all(x.done for x in sequences))
        self._release_finished(everywhere=True)

    def take_back(self, step: Step) -> list[Sequence]:
        """For a failed step. It gives the sequences of its one prompt. If there were more, each tries alone."""
        chunks = [chunk for own in step.chunks for chunk in own]
        for chunk in chunks:
            chunk.sequence.num_computed = chunk.start
        prompts = [chunk.sequence for chunk in chunks if chunk.is_prompt]
        if len(prompts) > 1:
            self._suspects = prompts
            return []
        return [sequence for sequence in self.running if sequence.request is prompts[0].request]

    def drop_running(self) -> list[Sequence]:
        """For when the cache is lost. Sequences that wait have nothing in it."""
        dropped = list(self.running)
        self._begin(self.frames)
        return dropped

    def resize(self, frames: Frames) -> None:
        """Goes on in an empty cache of that size."""
        self._release_finished(everywhere=True)
        for group in self._groups:
            while group.running:
                self._preempt(group, self._newest(group))
        self._begin(frames)

    def plan(self, *, decode: bool) -> Iterator[Step]:
        """One token of each reply, and prompts up to the budget. That is one step, unless no bucket holds it all.

        Each step must have been launched when the next is asked for.
        """
        self._release_finished(everywhere=decode)
        lacks_room = self._admit()
        if lacks_room and not decode:  # prefill alone looks at those that decode only for their memory
            self._release_finished(everywhere=True)
            self._admit()
        none: list[Lengths] = [{} for _ in self._groups]
        steps = [*zip_longest(*map(self._decodes, self._groups), fillvalue={})] if decode else []
        decodes = steps.pop() if steps and self._buckets.mixes else none
        yield from map(self._step, steps)
        suspect = self._suspects.pop() if self._suspects else None
        queues = [[own for own in group.prompts if suspect in (None, own.sequence)] for group in self._groups]
        prompts = self._prompts_beside(decodes, queues) if any(queues) else none
        mixed = []
        for group, decoded, fed in zip(self._groups, decodes, prompts, strict=True):
            self._reserve(group, fed)
            mixed.append({own: length for own, length in (decoded | fed).items() if own.sequence in group.running})
        if any(mixed):
            yield self._step(mixed)
        for group, fed in zip(self._groups, prompts, strict=True):
            for own in (own for own in fed if own.sequence in group.running):
                self._after_prefill(group, own)

    def follow(self, search: BeamSearch) -> None:
        """Gives each beam that has moved the pages of its parent."""
        for parent, child in search.take_moves():
            self._fork(self.running[parent], parent, child)

    def _begin(self, frames: Frames) -> None:
        cache = self._cache
        self.frames = frames
        allocators = (PageAllocator(cache.pages, frames, reuse=self._reuse) for _ in range(cache.groups))
        self._groups = [_Group(allocator, 0 * frames, list(range(cache.group_slots))) for allocator in allocators]
        self._suspects = list[Sequence]()  # whose prompts shared a step that failed
        self.running.clear()

    def _release_finished(self, *, everywhere: bool) -> None:
        for group in self._groups:
            for own in list(group.running.values() if everywhere else group.prompts):
                if not own.sequence.wants_more:
                    for sibling in own.siblings:
                        sibling.fail("The prefill of the prompt was given up.")
                    self._release(group, own)

    def _release(self, group: _Group, own: _Running) -> None:
        if own.pages:
            group.allocator.offer(own.sequence, own.pages)
            group.allocator.close(own.pages)
        if own in group.prompts:
            group.prompts.remove(own)
        del self.running[own.sequence], group.running[own.sequence]
        group.at_limits -= self._at_limit(own.sequence)
        group.free_slots.append(own.slot)

    def _admit(self) -> bool:
        """Tells whether it stopped for lack of room. A request waits for a prefix that is being computed."""
        passed, lacks_room = list[list[Sequence]](), False
        while self._waiting and len(passed) < _MOST_PASSED:
            if not (groups := [group for group in self._groups if len(group.prompts) < _MOST_PROMPTS]):
                break
            if sequences := [sequence for sequence in self._waiting[0] if sequence.wants_more]:
                if ready := [group for group in groups if not self._awaits_prefix(group, sequences[0])]:
                    if lacks_room := not self._start_on_one(ready, sequences):
                        break
                else:
                    passed.append(sequences)
            self._waiting.popleft()
        self._waiting.extendleft(passed[::-1])
        return lacks_room

    def _awaits_prefix(self, group: _Group, sequence: Sequence) -> bool:
        return any(group.allocator.is_worth_waiting(sequence, own.sequence) for own in group.prompts)

    def _start_on_one(self, groups: list[_Group], sequences: list[Sequence]) -> bool:
        hits = {group: group.allocator.find(sequences[0]) for group in groups}
        # A page of prefix is worth as much as one sequence fewer in the group.
        for group in sorted(groups, key=lambda group: len(group.running) - hits[group].usable):
            if self._has_room(group, sequences, hits[group]):
                self._start(group, sequences, hits[group])
                return True
        return False

    def _has_room(self, group: _Group, sequences: list[Sequence], hit: Hit) -> bool:
        if len(sequences) > min(self._cache.slots - len(self.running), len(group.free_slots)):
            return False
        costs, allocator, first = self._cache.pages, group.allocator, sequences[0]
        if not group.running or (group.at_limits + len(sequences) * self._at_limit(first) <= self.frames).all():
            return True
        # Most replies end long before their limits, so only prompts are counted in full.
        needed = costs.frames_for(first.prefill_length) - allocator.frames_in_use(first, hit)
        for own in group.prompts:
            assert own.pages
            needed += (costs.frames_for(own.sequence.prefill_length) - allocator.frames_in(own.pages)).clip(0)
        pages_for_replies = len(sequences) - 1 + _HEADROOM * len(group.running)
        return bool((needed + pages_for_replies * costs.frames_for(1) <= allocator.available).all())

    def _at_limit(self, sequence: Sequence) -> Frames:
        return self._cache.pages.frames_for(len(sequence.prompt) + sequence.limit)

    def _start(self, group: _Group, sequences: list[Sequence], hit: Hit) -> None:
        for sequence in sequences:
            group.running[sequence] = _Running(sequence, group.free_slots.pop(), None)
            self.running[sequence] = group
            group.at_limits += self._at_limit(sequence)
        own = group.running[sequences[0]]
        own.pages, own.siblings = group.allocator.open(own.sequence, hit), sequences[1:]
        own.sequence.start_after(hit.usable * self._cache.pages.page_size)
        group.prompts.append(own)

    def _reserve(self, group: _Group, lengths: Lengths) -> None:
        """Gets pages for so many more tokens of each. Some sequences may be preempted for that."""
        for own, length in lengths.items():
            assert own.pages
            while own.sequence in group.running and not group.allocator.reserve(own.sequence, own.pages, length):
                preempted = self._preempt(group, self._newest(group))
                if not group.running:
                    for sequence in preempted:
                        sequence.fail(_TOO_LARGE)

    def _newest(self, group: _Group) -> _Running:
        return next(own for own in reversed(group.running.values()) if own.pages)

    def _preempt(self, group: _Group, victim: _Running) -> list[Sequence]:
        """Sends it back to the front of the queue, with its siblings or the other beams, and gives them all."""
        search = victim.sequence.search
        sequences = search.lanes if search else [victim.sequence, *victim.siblings]
        for own in [group.running[sequence] for sequence in sequences if sequence in group.running]:
            self._release(group, own)
            if own.sequence.wants_more:  # or else its last step is in flight
                own.sequence.restart()
                if own.pages:
                    own.pages.is_preempted = True
                    self.preemptions += 1
        if search:
            search.restart()
        self._waiting.appendleft(sequences)
        return sequences

    def _decodes(self, group: _Group) -> list[Lengths]:
        """In several steps, if the sequences are very many, or share more pages than one table lists."""

        def length(sequence: Sequence) -> int:
            drafts = self._draft_tokens and sequence.takes_drafts
            return min(1 + self._draft_tokens, sequence.limit - sequence.sampled) if drafts else 1

        lengths = {own: length(sequence) for sequence, own in group.running.items() if sequence.is_decoding}
        self._reserve(group, lengths)
        steps, room = list[Lengths](), 0
        for own in (own for own in lengths if own.sequence in group.running):
            pages = self._pages_listed(own, lengths[own])
            if pages > room or len(steps[-1]) == self._buckets.most_rows:
                steps.append({})
                room = self._buckets.most_listed
            steps[-1][own] = lengths[own]
            room -= pages
        return steps

    def _prompts_beside(self, decodes: Iterable[Lengths], queues: list[list[_Running]]) -> list[Lengths]:
        """Fills the bucket that feeds the most tokens of prompts for its cost. What is left goes in a later step."""
        used = [(sum(own.values()), len(own), sum(starmap(self._pages_listed, own.items()))) for own in decodes]
        has_images = any(own.sequence.pictures for queue in queues for own in queue)
        best, best_rate = list[Lengths](), 0.0
        for bucket in (x for x in self._buckets.all if x.tiles and x.has_images <= has_images):
            if any(rows > bucket.rows for _, rows, _ in used):
                continue
            rooms = [bucket._replace(tokens=bucket.tokens - n, listed=bucket.listed - pages) for n, _, pages in used]
            fills = list(map(self._fill, queues, rooms))
            feeds_oldest = all(queue[0] in fed for queue, fed in zip(queues, fills, strict=True) if queue)
            if feeds_oldest and all(room.tokens >= 0 for room in rooms):
                rate = sum(sum(fed.values()) for fed in fills) / (bucket.tokens + self._buckets.step_overhead)
                best, best_rate = (fills, rate) if rate > best_rate else (best, best_rate)
        return best

    def _fill(self, prompts: list[_Running], room: Bucket) -> Lengths:
        """The prompts with the least left go first. Half the room is kept for the oldest, so that none starves."""

        def fitting(own: _Running, room: Bucket) -> int:
            sequence, start = own.sequence, own.sequence.num_computed
            in_tiles = room.tiles * room.tile_width - start % room.tile_alignment
            in_table = min(room.listed * self._buckets.page_size, room.longest) - start
            most = max(min(room.tokens, in_tiles, in_table, LONGEST_CHUNK), 0)
            return sequence.next_chunk(most, with_images=room.has_images)

        def without(room: Bucket, own: _Running, length: int) -> Bucket:
            tiles = room.tiles - len(room.tile_starts(own.sequence.num_computed, length))
            listed = room.listed - self._pages_listed(own, length)
            return room._replace(tokens=room.tokens - length, tiles=tiles, listed=listed)

        fed = Lengths()
        if not prompts or not fitting(oldest := prompts[0], room):
            return fed
        kept = fitting(oldest, room._replace(tokens=room.tokens // 2, tiles=room.tiles // 2)) or fitting(oldest, room)
        for own in sorted(prompts, key=lambda own: own.sequence.prompt_remaining):
            if length := fitting(own, room if own is oldest or oldest in fed else without(room, oldest, kept)):
                fed[own], room = length, without(room, own, length)
            if oldest in fed and not (room.tokens and room.tiles):
                break
        return fed

    def _pages_listed(self, own: _Running, length: int) -> int:
        return self._buckets.pages_in(own.sequence.num_computed + length)

    def _step(self, lengths: Iterable[Lengths]) -> Step:
        chunks = [list(starmap(self._feed, of_group.items())) for of_group in lengths]
        return Step(chunks, [group.allocator.take_copies() for group in self._groups])

    def _feed(self, own: _Running, length: int) -> TokenChunk:
        sequence, start, is_prompt = own.sequence, own.sequence.num_computed, own.sequence.prompt_remaining > 0
        sequence.num_computed += length
        # A search ranks all its beams in one step, which follows the prompt's.
        samples = not sequence.prompt_remaining and sequence.limit > 0 and not (is_prompt and sequence.search)
        assert own.pages
        return TokenChunk(sequence, own.slot, own.pages, start, length, is_prompt, samples)

    def _after_prefill(self, group: _Group, own: _Running) -> None:
        """At the prompt's end, the siblings share its pages. Each feeds the last token again, for its own logits."""
        assert own.pages
        group.allocator.offer(own.sequence, own.pages)
        if own.sequence.prompt_remaining or not own.sequence.limit:
            return
        group.prompts.remove(own)
        if own.sequence.search:
            own.sequence.decode_from_last_token()
        for sibling in own.siblings:
            if not sibling.done:
                self._fork(group, own.sequence, sibling)
                sibling.prompt_scores = own.sequence.prompt_scores
                sibling.decode_from_last_token()
        own.siblings = []

    def _fork(self, group: _Group, parent: Sequence, child: Sequence) -> None:
        source, target = group.running[parent], group.running[child]
        assert source.pages
        if target.pages:
            group.allocator.close(target.pages)
        target.pages = group.allocator.fork(source.pages)
