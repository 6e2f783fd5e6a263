"""Which requests run in which slots, and what each step feeds them. Plain Python, with no device in sight."""

from collections import deque
from typing import NamedTuple

from jaxllm.inference.request import Request


class Entry(NamedTuple):
    """One row of a step. A row without a request is padding."""

    slot: int
    request: Request | None = None
    start: int = 0
    length: int = 0
    samples: bool = False  # whether the token sampled after it counts


class Step(NamedTuple):
    entries: list[Entry]
    width: int  # tokens a row
    prefill: bool


class Scheduler:
    """Slots lie in equal groups, one for each share of the devices that splits the batch.

    A step has either one row from each group, or every slot in order. So a row never changes device.
    """

    def __init__(self, slots: int, groups: int, chunks: tuple[int, int]) -> None:
        size = slots // groups
        self._groups = [range(start, start + size) for start in range(0, slots, size)]
        self._chunks = chunks
        self._waiting: deque[Request] = deque()
        self._running: dict[int, Request] = {}  # by slot, oldest first

    @property
    def shapes(self) -> set[tuple[int, int]]:
        """The (rows, width) of every step that can be planned."""
        slots = self._groups[-1].stop
        return {(slots, 1), *((len(self._groups), width) for width in (1, *self._chunks))}

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def drop_all(self) -> list[Request]:
        dropped = [*self._running.values(), *self._waiting]
        self._running.clear()
        self._waiting.clear()
        return dropped

    def plan(self) -> list[Step]:
        """At most one chunk of prefill and then one decode step, so that a long prompt freezes no stream."""
        self._running = {slot: request for slot, request in self._running.items() if _wants_more(request)}
        self._admit()
        return [step for step in (self._plan_prefill(), self._plan_decode()) if step]

    def _admit(self) -> None:
        while self._waiting:
            free = max(([slot for slot in group if slot not in self._running] for group in self._groups), key=len)
            if not free:
                return
            if _wants_more(request := self._waiting.popleft()):
                self._running[free[0]] = request

    def _plan_prefill(self) -> Step | None:
        unfed = {slot: len(request.prompt) - request.fed for slot, request in self._running.items()}
        chosen = self._first_of_each_group([slot for slot, count in unfed.items() if count > 0])
        if not chosen:
            return None
        short, long = self._chunks
        width = long if max(unfed[slot] for slot in chosen) > long // 2 else short
        return self._step({slot: min(unfed[slot], width) for slot in chosen}, width, prefill=True)

    def _plan_decode(self) -> Step | None:
        ready = [slot for slot, request in self._running.items() if request.sampled and _wants_more(request)]
        return self._step(dict.fromkeys(ready, 1), 1, prefill=False) if ready else None

    def _step(self, lengths: dict[int, int], width: int, *, prefill: bool) -> Step:
        if len(self._first_of_each_group(list(lengths))) == len(lengths):
            slots = [next((slot for slot in lengths if slot in group), group[0]) for group in self._groups]
        else:
            slots = [slot for group in self._groups for slot in group]
        return Step(
            [self._feed(slot, lengths[slot]) if slot in lengths else Entry(slot) for slot in slots],
            width,
            prefill,
        )

    def _feed(self, slot: int, length: int) -> Entry:
        request = self._running[slot]
        request.fed += length
        return Entry(slot, request, request.fed - length, length, samples=request.sampled > 0)

    def _first_of_each_group(self, slots: list[int]) -> list[int]:
        firsts = (next((slot for slot in slots if slot in group), None) for group in self._groups)
        return [slot for slot in firsts if slot is not None]


def _wants_more(request: Request) -> bool:
    return not request.done and request.sampled < request.limit
