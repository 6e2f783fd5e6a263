"""The few shapes that the engine's steps can have, each a compiled program, and which one suits the work at hand."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.devices import costs
from jaxllm.devices.ring_shape import ring_capacity
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.ring import Extent
from jaxllm.model.decoder import Decoder

# Decode steps in a dispatch. More would save little more of the host's time, and delay requests that join.
STRIDE = 4
_SHORTEST_BOUND = 512  # tokens; reading so few costs little beside the weights
_NEARLY = 0.95
_LIGHT_LAYER = 400e6  # bytes; an H100 moves so many in the time that its host takes to launch a layer


class Shape(NamedTuple):
    """The shape of a prefill step, for each group of rows."""

    rows: int
    width: int

    def suits(self, prompt_length: int) -> bool:
        return prompt_length > self.width // 2


@dataclass(frozen=True)
class StepShapes:
    prefills: tuple[Shape, ...]  # the first is one short row
    picture_width: int  # which holds any picture whole
    longest_shared: int  # a longer prompt has its steps to itself
    decode_rows: tuple[int, ...]  # for each group, in rising order
    stride: int  # the most tokens that a row decodes in one step
    bounds: tuple[int, ...] = ()  # on the longest row, in rising order, if attention needs to be told one
    loops_lone_row: bool = False  # whether a step of one row is a fixed loop over STRIDE tokens, whatever `stride` is

    @classmethod
    def of(
        cls, backend: Backend, rows: int, max_length: int, guesses: int, picture_tokens: int, *, light: bool = False
    ) -> "StepShapes":
        """`rows` is how many requests a group of devices runs at once, and `light` is the answer of `is_light`."""
        short, long = (Shape(1, width) for width in backend.prefill_chunks)
        others = [long, *(Shape(min(count, rows), width) for count, width in backend.shared_prefills)]
        useful = [x for x in others if x.width <= short.width or x.suits(max_length)]
        prefills = tuple(dict.fromkeys([short, *(x for x in useful if x.rows > 1 or x.width > short.width)]))
        quarters = (rows // 4**power for power in range(rows.bit_length()))
        doublings = (_SHORTEST_BOUND << power for power in range(max_length.bit_length()))
        capacity = ring_capacity(max_length)  # whole tiles, which the kernels need
        bounds = (*(x for x in doublings if x < capacity), capacity) if backend.needs_bounds else ()
        return cls(
            prefills,
            picture_width=max(*(x.width for x in prefills), -(-picture_tokens // 128) * 128),
            longest_shared=min(long.width, capacity) if bounds else max_length,
            decode_rows=tuple(sorted({1, rows, *(x for x in quarters if x >= 4)})),
            stride=guesses + 1 if guesses else 1 if backend.fixed_loops else STRIDE,
            bounds=bounds,
            loops_lone_row=light and backend.fixed_loops and not guesses,
        )

    @property
    def most_prompts(self) -> int:
        """That one group takes in a step."""
        return max(shape.rows for shape in self.prefills)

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

    def decode_extent(self, longest_row: int) -> Extent:
        """With bounds, the scheduler also keeps the rows that decode at the front of the cache."""
        if not self.bounds:
            return Extent()
        return Extent(next((x for x in self.bounds if x >= longest_row), self.bounds[-1]), in_order=True)

    def prefill_extent(self, shape: Shape) -> Extent:
        return Extent(self.longest_shared if self.bounds and shape.rows > 1 else None)


def is_light(model: Decoder, max_length: int) -> bool:
    """Whether one GPU would decode a lone row sooner than its host can launch the steps, one token at a time."""
    spec, work = model.spec, costs.Workload(1, max_length, model.dtype.itemsize, storage=model.storage)
    # In a loop of steps, the row's cache is read, copied and read again.
    moved = costs.weight_bytes_read(spec, work, 1) + 3 * costs.cache_bytes_read(spec, work)
    return model.backend.mesh.size == 1 and moved < _LIGHT_LAYER * len(spec.layers)
