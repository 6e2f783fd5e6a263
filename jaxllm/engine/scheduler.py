"""Which sequences run in which rows of the cache, and what each step feeds them. It never touches a device."""

from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile
from typing import NamedTuple

from jaxllm.engine.beams import BeamSearch
from jaxllm.engine.prefixes import Copy, Rows
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.step_shapes import Shape, StepShapes


class Entry(NamedTuple):
    """One row of a step. A row without a sequence is padding."""

    slot: int
    sequence: Sequence | None = None
    start: int = 0
    length: int = 0  # tokens of the prompt, or the most to decode
    samples: bool = False  # whether the token sampled after it counts


class Step(NamedTuple):
    entries: list[Entry]
    width: int  # tokens a row
    prefill: bool
    copies: list[Copy]  # to make first
    steered: bool = False  # one token of decode, in which the host has a say


class Scheduler:
    """A step has equally many entries from each group of rows, in the rows' order. So no row changes device.

    A request's sequences start together. The first prefills the prompt, and its row is forked to its siblings.
    """

    def __init__(self, rows: Rows, shapes: StepShapes, *, speculates: bool = False) -> None:
        self._rows, self._shapes, self._speculates = rows, shapes, speculates
        self._slots = len(rows.groups) * shapes.decode_rows[-1]
        self._waiting: deque[list[Sequence]] = deque()  # the sequences that are to start together
        self.running: dict[int, Sequence] = {}  # by row, the oldest first
        self._prompts: list[int] = []  # the rows among them whose prompts are being fed, in the same order
        self._siblings: dict[Sequence, list[Sequence]] = {}  # of the sequence in each of those rows
        self._loads = dict.fromkeys(rows.groups, 0)  # how many of them each group has

    @property
    def num_waiting(self) -> int:
        return sum(map(len, self._waiting))

    def add(self, sequences: list[Sequence]) -> None:
        """Takes those of one request."""
        size = self._slots if sequences[0].limit else 1  # a prompt that is only scored is never forked
        self._waiting.extend(sequences[start : start + size] for start in range(0, len(sequences), size))

    def drop_cancelled(self) -> None:
        self._waiting = deque(sequences for sequences in self._waiting if not sequences[0].done)

    def drop_prefill(self, step: Step) -> list[Sequence]:
        """Gives the sequences for the prompts of a step that has failed. Their rows are never reused as prefixes."""
        requests = {id(entry.sequence.request) for entry in step.entries if entry.sequence}
        dropped = {slot: sequence for slot, sequence in self.running.items() if id(sequence.request) in requests}
        for slot in dropped:
            self._rows.forget(slot)
        return list(dropped.values())

    def drop_running(self) -> list[Sequence]:
        """For when the cache is lost. Sequences that wait have nothing in it."""
        dropped = list(self.running.values())
        self.running.clear()
        self._prompts.clear()
        self._siblings.clear()
        self._loads = dict.fromkeys(self._loads, 0)
        self._rows.clear()
        return dropped

    def plan(self, *, decode: bool) -> Iterator[Step]:
        """At most one step of prefill and then one token or stride of decode, so that prompts freeze no stream."""
        # Prefill alone looks at the rows that decode only when it needs one of them.
        is_full = self._shapes.decode_rows[-1] in self._loads.values()
        self._release_finished(list(self.running) if decode or is_full else self._prompts)
        self._rows.drop_finished()
        self._admit()
        prompts_wait = bool(self._prompts)
        if prompts_wait:
            yield self._prefill()
        if decode and self._decoding():
            yield from self._decode(prompts_wait=prompts_wait)

    def follow(self, search: BeamSearch) -> None:
        """Queues the copies that the search's last step calls for."""
        if moves := search.take_moves():
            slots = self._slot_of_each()
            for parent, child in moves:
                self._rows.fork(slots[parent], slots[child], start=len(parent.prompt))

    def _slot_of_each(self) -> dict[Sequence, int]:
        return {sequence: slot for slot, sequence in self.running.items()}

    def _release_finished(self, slots: list[int]) -> None:
        for slot in slots:
            if not self.running[slot].wants_more:
                for sibling in self._siblings.pop(self.running.pop(slot), ()):
                    sibling.fail("The prefill of the prompt was given up.")
                self._loads[self._rows.group_of(slot)] -= 1
                self._rows.release(slot)
        self._prompts = [slot for slot in self._prompts if slot in self.running and self.running[slot].prompt_remaining]

    def _admit(self) -> None:
        """A sequence gets its row only when its prefill can begin, so that it finds the prefixes of those before it."""
        prompts = {group: [self.running[x] for x in own] for group, own in self._by_group(self._prompts).items()}
        while self._waiting:
            sequence, *siblings = self._waiting[0]
            if not sequence.wants_more:
                self._waiting.popleft()
                continue
            free = [group for group, own in prompts.items() if self._has_room(group, own, sequence)]
            if not free or len(self.running) + len(siblings) >= self._slots:
                return
            self._waiting.popleft()
            slot = self._rows.assign(sequence, sorted(free, key=self._loads.__getitem__))
            self._start(slot, sequence)
            self._prompts.append(slot)
            prompts[self._rows.group_of(slot)].append(sequence)
            self._siblings[sequence] = siblings
            for sibling in siblings:
                self._start(self._rows.reserve(sibling, min(self._loads, key=self._loads.__getitem__)), sibling)

    def _start(self, slot: int, sequence: Sequence) -> None:
        self.running[slot] = sequence
        self._loads[self._rows.group_of(slot)] += 1

    def _has_room(self, group: range, prompts: list[Sequence], sequence: Sequence) -> bool:
        """Whether the sequence can start in a group that is feeding these prompts."""
        if self._loads[group] == self._shapes.decode_rows[-1]:
            return False
        return len(prompts) < self._shapes.most_prompts and not self._rows.is_worth_waiting(sequence, prompts)

    def _by_group(self, slots: Iterable[int]) -> dict[range, list[int]]:
        grouped: dict[range, list[int]] = {group: [] for group in self._rows.groups}
        for slot in slots:
            grouped[self._rows.group_of(slot)].append(slot)
        return grouped

    def _prefill(self) -> Step:
        queues = [queue for queue in self._by_group(self._prompts).values() if queue]
        if all(self._can_share(queue[0]) for queue in queues):
            queues = [list(takewhile(self._can_share, queue)) for queue in queues]
        else:
            queues = [queue[:1] for queue in queues]
        shape = self._shapes.prefill_for([[self.running[slot].prompt_remaining for slot in queue] for queue in queues])
        chosen = {slot: self.running[slot] for queue in queues for slot in queue[: shape.rows]}
        if any(sequence.pictures_in(sequence.num_computed, shape.width) for sequence in chosen.values()):
            shape = Shape(1, self._shapes.picture_width)
        step = self._step({slot: sequence.prompt_remaining for slot, sequence in chosen.items()}, shape, prefill=True)
        for slot, sequence in chosen.items():
            if sequence.limit and not sequence.prompt_remaining:
                self._end_prefill(slot, sequence)
        return step

    def _end_prefill(self, slot: int, sequence: Sequence) -> None:
        """The token that prefill samples serves only the first sequence of a request, and only if it is not steered."""
        if sequence.steering:
            sequence.decode_from_last_token()
        if siblings := [sibling for sibling in self._siblings.pop(sequence) if not sibling.done]:
            slots = self._slot_of_each()
            for sibling in siblings:
                self._rows.fork(slot, slots[sibling])
                sibling.prompt_scores = sequence.prompt_scores
                sibling.decode_from_last_token()

    def _decoding(self) -> list[int]:
        return [
            slot for slot, sequence in self.running.items() if sequence.wants_more and not sequence.prompt_remaining
        ]

    def _decode(self, *, prompts_wait: bool) -> Iterator[Step]:
        slots = self._decoding()
        rows = self._shapes.decode_rows_for(max(map(len, self._by_group(slots).values())))
        if self._shapes.bounds:
            slots = self._move_to_front(slots, rows)
        # The other rows share the step of those that are steered, unless they would lose their speculation by it.
        steered = [slot for slot in slots if self._is_steered(self.running[slot])]
        if steered:
            lengths = dict.fromkeys(steered if self._speculates else slots, 1)
            slots = [slot for slot in slots if slot not in lengths]
            yield self._step(lengths, Shape(rows, 1), prefill=False)._replace(steered=True)
        if slots:
            # While prompts wait, a whole stride after each chunk would delay their first tokens.
            is_cut_short = prompts_wait and not self._shapes.is_lone_loop(rows)
            lengths = {x: 1 if is_cut_short else self.running[x].limit - self.running[x].sampled for x in slots}
            yield self._step(lengths, Shape(rows, self._shapes.stride_for(rows)), prefill=False)

    def _is_steered(self, sequence: Sequence) -> bool:
        """A step that speculates is read at once, and can be taken back to where a call opens."""
        return sequence.needs_steering or (sequence.may_open_call and not self._speculates)

    def _move_to_front(self, slots: list[int], rows: int) -> list[int]:
        """Brings each of these into the first `rows` of its group, and gives where they then are."""
        moved: dict[int, int] = {}
        for group, own in self._by_group(slots).items():
            behind = (slot for slot in own if slot in group[rows:])
            places = sorted(set(group[:rows]) - set(own))
            for slot, place in zip(behind, places, strict=False):
                self._rows.swap(slot, place)
                moved |= {slot: place, place: slot}
        self.running = {moved.get(slot, slot): sequence for slot, sequence in self.running.items()}
        self._prompts = [moved.get(slot, slot) for slot in self._prompts]
        return [moved.get(slot, slot) for slot in slots]

    def _can_share(self, slot: int) -> bool:
        sequence = self.running[slot]
        return not sequence.pictures and len(sequence.prompt) <= self._shapes.longest_shared

    def _step(self, lengths: dict[int, int], shape: Shape, *, prefill: bool) -> Step:
        slots = []
        for group, wanted in self._by_group(lengths).items():
            padding = (slot for slot in group if slot not in lengths)
            slots += sorted([*wanted, *islice(padding, shape.rows - len(wanted))])
        entries = [self._feed(x, min(lengths[x], shape.width)) if x in lengths else Entry(x) for x in slots]
        return Step(entries, shape.width, prefill, self._rows.take_copies())

    def _feed(self, slot: int, most: int) -> Entry:
        sequence = self.running[slot]
        start, length = (
            sequence.num_computed,
            self._rows.advance(
                slot, sequence.num_computed, sequence.boundary(sequence.num_computed + most) - sequence.num_computed
            ),
        )
        sequence.num_computed += length
        return Entry(slot, sequence, start, length, samples=not sequence.prompt_remaining and sequence.limit > 0)
