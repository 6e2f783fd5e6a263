"""Which requests run in which rows of the cache, and what each step feeds them. It never touches a device."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from jaxllm.inference.prefixes import Copy, Rows
from jaxllm.inference.request import Request


class Entry(NamedTuple):
    """One row of a step. A row without a request is padding."""

    slot: int
    request: Request | None = None
    start: int = 0
    length: int = 0  # tokens of the prompt, or the most to decode
    samples: bool = False  # whether the token sampled after it counts


class Step(NamedTuple):
    entries: list[Entry]
    width: int  # tokens a row
    prefill: bool
    copies: list[Copy]  # to make first


class Chunks(NamedTuple):
    """The widths of a prefill step."""

    short: int
    long: int
    pictures: int  # which holds any picture whole

    def width_for(self, unfed: int) -> int:
        return self.long if unfed > self.long // 2 else self.short


class Scheduler:
    """A step has one entry from each group of rows, or a full batch of them in order. So no row changes device."""

    def __init__(self, rows: Rows, batch_size: int, chunks: Chunks, stride: int) -> None:
        """`stride` is the most tokens that a row decodes in one step."""
        self._rows, self._share = rows, batch_size // len(rows.groups)
        self._chunks, self._stride = chunks, stride
        self._waiting: deque[Request] = deque()
        self.running: dict[int, Request] = {}  # by row

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def drop_all(self) -> list[Request]:
        dropped = [*self.running.values(), *self._waiting]
        self.running.clear()
        self._waiting.clear()
        self._rows.clear()
        return dropped

    def plan(self, *, decode: bool) -> Iterator[Step]:
        """At most one chunk of prefill and then one step of decode, so that a long prompt freezes no stream."""
        for slot in [slot for slot, request in self.running.items() if not request.wants_more]:
            del self.running[slot]
            self._rows.release(slot)
        self._admit()
        if unfed := {slot: request.unfed for slot, request in self.running.items() if request.unfed}:
            width = self._chunks.width_for(max(unfed.values()))
            if any(self.running[slot].pictures_in(self.running[slot].fed, width) for slot in unfed):
                width = self._chunks.pictures
            yield self._step(unfed, width, prefill=True)
        ready = {slot: x.limit - x.sampled for slot, x in self.running.items() if x.wants_more and not x.unfed}
        if decode and ready:
            # While prompts wait, a whole stride after each chunk would delay their first tokens.
            yield self._step(dict.fromkeys(ready, 1) if unfed else ready, self._stride, prefill=False)

    def _admit(self) -> None:
        """A request gets its row only when its prefill can begin, so that it finds the prefixes of those before it."""
        while self._waiting:
            running = {group: [x for slot, x in self.running.items() if slot in group] for group in self._rows.groups}
            free = [group for group, own in running.items() if len(own) < self._share and not any(x.unfed for x in own)]
            if not free:
                return
            if (request := self._waiting.popleft()).wants_more:
                self.running[self._rows.assign(request, sorted(free, key=lambda group: len(running[group])))] = request

    def _step(self, lengths: dict[int, int], width: int, *, prefill: bool) -> Step:
        alone = all(sum(slot in group for slot in lengths) <= 1 for group in self._rows.groups)
        ordered = (sorted(group, key=lambda slot: slot not in lengths) for group in self._rows.groups)
        slots = [slot for group in ordered for slot in group[: 1 if alone else self._share]]
        entries = [self._feed(slot, min(lengths[slot], width)) if slot in lengths else Entry(slot) for slot in slots]
        return Step(entries, width, prefill, self._rows.take_copies())

    def _feed(self, slot: int, most: int) -> Entry:
        request = self.running[slot]
        start, length = (
            request.fed,
            self._rows.advance(slot, request.fed, request.boundary(request.fed + most) - request.fed),
        )
        request.fed += length
        return Entry(slot, request, start, length, samples=not request.unfed and request.limit > 0)
