"""Which sequences hold pages of the cache, and what each step feeds them. It never touches a device."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile, zip_longest
from typing import NamedTuple

from jaxllm.devices.cache_size import CacheSize, Frames
from jaxllm.engine.beams import BeamSearch
from jaxllm.engine.pages import FrameCopy, Hit, PageAllocator, SequencePages
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.step_shapes import Reach, Shape, StepShapes

_HEADROOM = 0.5  # pages left free for each running sequence, without which the newest is soon preempted
_TOO_LARGE = (
    "The request does not fit in the KV cache, even alone. "
    "Give it fewer tokens or beams, raise cache_gib, or free some of the devices' memory."
)


class Entry(NamedTuple):
    """One row of a step. A row without a sequence is padding."""

    slot: int = 0  # of the sampler's state
    sequence: Sequence | None = None
    start: int = 0
    length: int = 0  # tokens of the prompt, or the most to decode
    samples: bool = False  # whether the token sampled after it counts
    pages: SequencePages | None = None


class Copies(NamedTuple):
    frames: list[list[FrameCopy]]  # by group
    slots: list[tuple[int, int]]  # a source and a target, of the tokens that a sequence has seen


class Step(NamedTuple):
    entries: list[Entry]  # equally many from each group of devices, in order
    width: int  # tokens a row
    reach: Reach
    copies: Copies  # to make first
    prefill: bool = False
    steered: bool = False  # one token of decode, in which the host has a say


@dataclass(eq=False)
class _Group:
    """The devices that hold one share of the batch. No page moves between groups."""

    allocator: PageAllocator
    at_limits: Frames  # what its sequences would hold if each ran to its limit
    running: dict[Sequence, "_Running"] = field(default_factory=dict)  # the oldest first
    prompts: list["_Running"] = field(default_factory=list)  # those among them that are being prefilled


@dataclass(eq=False)
class _Running:
    sequence: Sequence
    slot: int
    pages: SequencePages | None  # a sibling has none until the prompt is prefilled
    siblings: list[Sequence] = field(default_factory=list)  # that wait for this one's prefill


@dataclass
class _Batch:
    """What one group decodes in a step."""

    lengths: dict[_Running, int] = field(default_factory=dict)
    listed: int = 0  # pages in its table, where one that several sequences share is listed for each


class Scheduler:
    """Sequences start in the order of their arrival, as memory allows. When it runs out, the newest is preempted.

    A request's sequences start together. The first prefills the prompt, and its siblings then share those pages.
    """

    def __init__(self, cache: CacheSize, shapes: StepShapes, *, reuse: bool, speculates: bool) -> None:
        self._cache, self._shapes, self._reuse, self._speculates = cache, shapes, reuse, speculates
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

    def drop_prefill(self, step: Step) -> list[Sequence]:
        """Gives the sequences for the prompts of a step that has failed, whose pages must not serve as prefixes."""
        for entry in step.entries:
            if entry.sequence:
                entry.sequence.num_computed = 0
        requests = {id(entry.sequence.request) for entry in step.entries if entry.sequence}
        return [sequence for sequence in self.running if id(sequence.request) in requests]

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
        """At most one step of prefill and then one token or stride of decode, so that prompts freeze no stream.

        Each step must have been launched when the next is asked for.
        """
        self._release_finished(everywhere=decode)
        lacks_room = self._admit()
        if lacks_room and not decode:  # prefill alone looks at those that decode only for their memory
            self._release_finished(everywhere=True)
            self._admit()
        prompts_wait = any(group.prompts for group in self._groups)
        if prompts_wait:
            yield from self._prefill()
        if decode:
            yield from self._decode(prompts_wait=prompts_wait)

    def follow(self, search: BeamSearch) -> None:
        """Gives each beam that has moved the pages of its parent."""
        for parent, child in search.take_moves():
            self._fork(self.running[parent], parent, child)

    def _begin(self, frames: Frames) -> None:
        cache = self._cache
        self.frames = frames
        allocators = (PageAllocator(cache.pages, frames, reuse=self._reuse) for _ in range(cache.groups))
        self._groups = [_Group(allocator, 0 * frames) for allocator in allocators]
        self._free_slots = list(range(cache.slots))[::-1]
        self._slot_copies: list[tuple[int, int]] = []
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
        self._free_slots.append(own.slot)

    def _admit(self) -> bool:
        """A sequence starts only when its prefill can, so that it finds the prefixes of those before it.

        It tells whether it stopped for lack of room.
        """
        while self._waiting:
            if sequences := [sequence for sequence in self._waiting[0] if sequence.wants_more]:
                ready = [group for group in self._groups if self._can_prefill(group, sequences[0])]
                if not ready:
                    return False
                hits = {group: group.allocator.find(sequences[0]) for group in ready}
                # A page of prefix is worth as much as one sequence fewer in the group.
                ready.sort(key=lambda group: len(group.running) - hits[group].usable)
                if not (group := next((x for x in ready if self._has_room(x, sequences, hits[x])), None)):
                    return True
                self._start(group, sequences, hits[group])
            self._waiting.popleft()
        return False

    def _can_prefill(self, group: _Group, sequence: Sequence) -> bool:
        if len(group.prompts) == self._shapes.most_prompts:
            return False
        return not any(group.allocator.is_worth_waiting(sequence, own.sequence) for own in group.prompts)

    def _has_room(self, group: _Group, sequences: list[Sequence], hit: Hit) -> bool:
        if len(sequences) > min(len(self._free_slots), self._cache.group_slots - len(group.running)):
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
            group.running[sequence] = _Running(sequence, self._free_slots.pop(), None)
            self.running[sequence] = group
            group.at_limits += self._at_limit(sequence)
        own = group.running[sequences[0]]
        own.pages, own.siblings = group.allocator.open(own.sequence, hit), sequences[1:]
        own.sequence.start_after(hit.usable * self._cache.pages.page_size)
        group.prompts.append(own)

    def _reserve(self, group: _Group, lengths: dict[_Running, int]) -> dict[_Running, int]:
        """Gets pages for so many more tokens of each, the oldest first. It gives those that were not preempted."""
        for own, length in lengths.items():
            assert own.pages
            while own.sequence in group.running and not group.allocator.reserve(own.sequence, own.pages, length):
                preempted = self._preempt(group, self._newest(group))
                if not group.running:
                    for sequence in preempted:
                        sequence.fail(_TOO_LARGE)
        return {own: length for own, length in lengths.items() if own.sequence in group.running}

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

    def _prefill(self) -> Iterator[Step]:
        queues = [group.prompts for group in self._groups]
        if all(self._can_share(queue[0]) for queue in queues if queue):
            queues = [list(takewhile(self._can_share, queue)) for queue in queues]
        else:
            queues = [queue[:1] for queue in queues]
        shape = self._shapes.prefill_for([[own.sequence.prompt_remaining for own in queue] for queue in queues])
        queues = [queue[: shape.rows] for queue in queues]
        if any(x.sequence.pictures_in(x.sequence.num_computed, shape.width) for queue in queues for x in queue):
            shape = Shape(1, self._shapes.picture_width)
        chunks = [
            self._reserve(group, {own: own.sequence.next_chunk(shape.width) for own in queue})
            for group, queue in zip(self._groups, queues, strict=True)
        ]
        if not any(chunks):
            return
        longest = max(own.sequence.num_computed + length for fed in chunks for own, length in fed.items())
        yield self._step(chunks, shape, self._shapes.prefill_reach(shape.rows, longest))._replace(prefill=True)
        for group, fed in zip(self._groups, chunks, strict=True):
            for own in fed:
                assert own.pages
                group.allocator.offer(own.sequence, own.pages)
                if own.sequence.limit and not own.sequence.prompt_remaining:
                    self._end_prefill(group, own)

    def _can_share(self, own: _Running) -> bool:
        return not own.sequence.pictures and own.sequence.prefill_length <= self._shapes.longest_shared

    def _end_prefill(self, group: _Group, own: _Running) -> None:
        """The token that prefill samples serves only the first sequence of a request, and only if it is not steered."""
        group.prompts.remove(own)
        if own.sequence.steering:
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
        if parent.options.repetition_penalty != 1:
            self._slot_copies.append((source.slot, target.slot))

    def _decode(self, *, prompts_wait: bool) -> Iterator[Step]:
        decoding = [[own for own in group.running.values() if own.sequence.is_decoding] for group in self._groups]
        steered = self._in_steered_step([own for of_group in decoding for own in of_group])
        rows = self._shapes.decode_rows_for(max(map(len, decoding)))
        # While prompts wait, a whole stride after each chunk would delay their first tokens.
        stride = 1 if prompts_wait and not self._shapes.is_lone_loop(rows) else self._shapes.stride_for(rows)

        def length(own: _Running) -> int:
            return 1 if own in steered else min(stride, own.sequence.limit - own.sequence.sampled)

        pairs = zip(self._groups, decoding, strict=True)
        reserved = [self._reserve(group, {own: length(own) for own in of_group}) for group, of_group in pairs]
        for is_steered in (True, False):
            alike = [{own: n for own, n in lengths.items() if (own in steered) == is_steered} for lengths in reserved]
            for batches in zip_longest(*map(self._within_a_table, alike), fillvalue=_Batch()):
                yield self._decode_step(batches, is_steered=is_steered)

    def _in_steered_step(self, decoding: list[_Running]) -> set[_Running]:
        """A step that speculates is read at once, and can be taken back to where a call opens.

        Without speculation to lose, the others share the step of those that are steered.
        """
        if self._speculates:
            return {own for own in decoding if own.sequence.needs_steering}
        return {*decoding} if any(x.sequence.needs_steering or x.sequence.may_open_call for x in decoding) else set()

    def _within_a_table(self, lengths: dict[_Running, int]) -> list[_Batch]:
        batches: list[_Batch] = []
        for own, length in lengths.items():
            pages = self._shapes.pages_in(own.sequence.num_computed + length)
            if not batches or batches[-1].listed + pages > self._shapes.most_listed:
                batches.append(_Batch())
            batches[-1].lengths[own] = length
            batches[-1].listed += pages
        return batches

    def _decode_step(self, batches: tuple[_Batch, ...], *, is_steered: bool) -> Step:
        rows = self._shapes.decode_rows_for(max(len(batch.lengths) for batch in batches))
        reach = self._shapes.decode_reach(rows, max(batch.listed for batch in batches))
        shape = Shape(rows, 1 if is_steered else self._shapes.stride_for(rows))
        return self._step([batch.lengths for batch in batches], shape, reach)._replace(steered=is_steered)

    def _step(self, lengths: list[dict[_Running, int]], shape: Shape, reach: Reach) -> Step:
        entries = []
        for of_group in lengths:
            entries += [self._feed(own, length) for own, length in of_group.items()]
            entries += [Entry()] * (shape.rows - len(of_group))
        copies = Copies([group.allocator.take_copies() for group in self._groups], self._slot_copies)
        self._slot_copies = []
        return Step(entries, shape.width, reach, copies)

    def _feed(self, own: _Running, length: int) -> Entry:
        sequence, start = own.sequence, own.sequence.num_computed
        sequence.num_computed += length
        samples = not sequence.prompt_remaining and sequence.limit > 0
        return Entry(own.slot, sequence, start, length, samples, own.pages)
