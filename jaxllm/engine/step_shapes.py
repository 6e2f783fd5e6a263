"""The few shapes that the engine's steps can have, each a compiled program, and which one suits the work at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jaxllm.devices import costs
from jaxllm.devices.cache_size import CacheSize
from jaxllm.kernels.choose import reads_pages_in_place
from jaxllm.model.decoder import Decoder
from jaxllm.spec import USUAL_LENGTH

# Decode steps in a dispatch. More would save little more of the host's time, and delay requests that join.
STRIDE = 4
# Tokens in the page table of a step. The first fits a TPU's scalar memory, and the second is copied for each layer.
_MOST_LISTED, _MOST_COPIED = 2**21, 2**17
_SHORTEST_BOUND = 1024  # tokens; copying so few costs little beside reading the weights
_NEARLY = 0.95
_LIGHT_LAYER = 400e6  # bytes; an H100 moves so many in the time that its host takes to launch a layer


class Shape(NamedTuple):
    """The shape of a prefill step, for each group of rows."""

    rows: int
    width: int

    def suits(self, prompt_length: int) -> bool:
        return prompt_length > self.width // 2


class Reach(NamedTuple):
    """Bounds on what a step reads of the cache, in each group of devices."""

    longest: int = 0  # tokens in a sequence
    listed: int = 0  # pages of all its sequences


@dataclass(frozen=True)
class StepShapes:
    prefills: tuple[Shape, ...]  # the first is one short row
    picture_width: int  # which holds any picture whole
    decode_rows: tuple[int, ...]  # for each group, in rising order
    stride: int  # the most tokens that a row decodes in one step
    max_length: int
    page_size: int
    copies_pages: bool  # whether attention copies all that a step's reach allows, so that the reach must be tight
    loops_lone_row: bool  # whether a step of one row is a fixed loop over STRIDE tokens, whatever `stride` is

    @classmethod
    def of(cls, models: Sequence[Decoder], cache: CacheSize, guesses: int, picture_tokens: int) -> "StepShapes":
        """For a model, and perhaps its draft."""
        backend, rows = models[0].backend, cache.group_slots
        short, long = (Shape(1, width) for width in backend.prefill_chunks)
        others = [long, *(Shape(min(count, rows), width) for count, width in backend.shared_prefills)]
        useful = [x for x in others if x.width <= short.width or x.suits(cache.max_length)]
        prefills = tuple(dict.fromkeys([short, *(x for x in useful if x.rows > 1 or x.width > short.width)]))
        doublings = (backend.decode_rows[-1] << power for power in range(rows.bit_length()))
        return cls(
            prefills,
            picture_width=max(*(x.width for x in prefills), -(-picture_tokens // 128) * 128),
            decode_rows=tuple(sorted({min(count, rows) for count in (*backend.decode_rows, *doublings)})),
            stride=guesses + 1 if guesses else 1 if backend.fixed_loops else STRIDE,
            max_length=cache.max_length,
            page_size=backend.page_size,
            copies_pages=not all(reads_pages_in_place(x.backend, x.spec, x.dtype) for x in models),
            loops_lone_row=backend.fixed_loops and not guesses and is_light(models[0], cache.max_length),
        )

    @cached_property
    def most_listed(self) -> int:
        """Pages in a step of decode."""
        return self.pages_in(max(_MOST_COPIED if self.copies_pages else _MOST_LISTED, self.max_length))

    @cached_property
    def longest_shared(self) -> int:
        """A longer prompt has its steps to itself."""
        return min((_MOST_COPIED // 2 if self.copies_pages else _MOST_LISTED) // self.most_prompts, self.max_length)

    @cached_property
    def most_prompts(self) -> int:
        """That one group takes in a step."""
        return max(shape.rows for shape in self.prefills)

    def pages_in(self, length: int) -> int:
        return -(-length // self.page_size)

    def prefill_for(self, queues: Sequence[Sequence[int]]) -> Shape:
        """The shape that feeds the most for its cost. A group's queue has the tokens that each prompt has left."""
        overhead = self.prefills[0].width  # what a step costs besides its tokens, chiefly to read the weights

        def tokens_for_cost(shape: Shape) -> float:
            fed = max(sum(min(left, shape.width) for left in queue[: shape.rows]) for queue in queues)
            return fed / (shape.rows * shape.width + overhead)

        shares = any(len(queue) > 1 for queue in queues)
        possible = [shape for shape in self.prefills if shares or shape.rows == 1]
        best = max(map(tokens_for_cost, possible))
        # Of the nearly best, the one with the fewest prompts, since those then get their first tokens sooner.
        good = (shape for shape in possible if tokens_for_cost(shape) >= _NEARLY * best)
        return min(good, key=lambda shape: (shape.rows, -shape.width))

    def decode_rows_for(self, running: int) -> int:
        return next(rows for rows in self.decode_rows if rows >= running)

    def is_lone_loop(self, rows: int) -> bool:
        """Such a step runs whole, however few tokens it is asked for."""
        return self.loops_lone_row and rows == 1

    def stride_for(self, rows: int) -> int:
        return STRIDE if self.is_lone_loop(rows) else self.stride

    def decode_reach(self, rows: int, listed: int) -> Reach:
        pages = min(rows * self.pages_in(self.max_length), self.most_listed)
        if self.copies_pages:
            pages = min(pages, self.pages_in(_bound(max(listed * self.page_size, rows * _SHORTEST_BOUND // 4))))
        return Reach(min(pages * self.page_size, self.max_length), pages)

    def prefill_reach(self, rows: int, longest: int) -> Reach:
        if rows > 1:
            return Reach(self.longest_shared, rows * self.pages_in(self.longest_shared))
        bound = _bound(max(longest, USUAL_LENGTH)) if self.copies_pages else self.max_length
        return Reach(min(bound, self.max_length), self.pages_in(min(bound, self.max_length)))


def bounds_up_to(tokens: int) -> list[int]:
    """Each bound is a program of its own, so they are far apart."""
    bounds = [_SHORTEST_BOUND]
    while bounds[-1] < tokens:
        bounds.append(4 * bounds[-1])
    return bounds


def _bound(tokens: int) -> int:
    return bounds_up_to(tokens)[-1]


def is_light(model: Decoder, max_length: int) -> bool:
    """Whether one GPU would decode a lone row sooner than its host can launch the steps, one token at a time."""
    spec, length = model.spec, min(max_length, USUAL_LENGTH)
    work = costs.Workload(1, length, model.dtype.itemsize, storage=model.storage)
    moved = costs.weight_bytes_read(spec, work, 1) + costs.cache_bytes_read(spec, work)
    return model.backend.mesh.size == 1 and moved < _LIGHT_LAYER * len(spec.layers)
