"""Reading what the GPU compiler made: its launches, its CUDA graphs, where the host waits, and what is copied.

Launches and graphs are in XLA's list of thunks, which are the steps of its runtime. Copies and loops are in the HLO.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from jax.stages import Compiled

_THUNK = re.compile(r"^(\s*)\d+: k(\w+)", re.MULTILINE)
_CONTAINERS = {"CommandBuffer", "Sequential", "While", "Conditional", "AsyncStart", "AsyncDone", "DynamicSliceFusion"}
_INSTRUCTION = re.compile(r"\s*(?:ROOT )?%\S+ = (.*?) ([a-z][\w-]*)\((.*)")
_ARRAY = re.compile(r"\b([a-z]+)(\d*)\w*\[([\d,]*)\]")
_CALLED = re.compile(r"(?:calls|body|true_computation|false_computation)=(%[\w.-]+)|branch_computations=\{(.*?)\}")
_MOVING = {"copy", "slice", "dynamic-slice", "gather", "concatenate", "transpose", "pad"}
_COMPUTING = {"dot", "reduce", "custom-call"}
_IN_PLACE = {"scatter", "dynamic-update-slice"}


class Instruction(NamedTuple):
    result: str  # its type, such as bf16[8,128]{1,0}
    operation: str
    rest: str

    @property
    def called(self) -> list[str]:
        return [name for found in _CALLED.findall(self.rest) for name in "".join(found).split(", ")]

    @property
    def trips(self) -> int | None:
        """How often a loop runs, if that is known."""
        found = re.search(r'"known_trip_count":\{"n":"(\d+)"', self.rest)
        return int(found[1]) if found else None

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [tuple(map(int, re.findall(r"\d+", sizes))) for _, _, sizes in _ARRAY.findall(self.result)]

    @property
    def bytes(self) -> int:
        widths = (int(bits or 8) for _, bits, _ in _ARRAY.findall(self.result))
        return sum(math.prod(shape) * bits // 8 for shape, bits in zip(self.shapes, widths, strict=True))


class Move(NamedTuple):
    """A kernel that only moves values, or widens them."""

    bytes: int  # that it writes, over all the known trips of the loops around it
    sources: list[tuple[int, ...]]  # the shapes that it reads


@dataclass(frozen=True)
class GpuProgram:
    compiled: Compiled
    thunks: str

    @property
    def cuda_graphs(self) -> int:
        return sum(kind == "CommandBuffer" for kind, _ in self._thunks)

    @property
    def launches(self) -> int:
        """Of kernels, copies and collectives. One in a loop counts once, and so does one in either side of a branch."""
        return sum(kind not in _CONTAINERS for kind, _ in self._thunks)

    @property
    def outside_graphs(self) -> list[str]:
        """The kinds of the thunks that the host runs one by one."""
        return [kind for kind, in_graph in self._thunks if not in_graph and kind not in ("CommandBuffer", "Sequential")]

    @property
    def host_waits(self) -> int:
        """The places where the host waits for the card. In a loop that ends at run time, it does so on each trip."""
        return len(self.unknown_loops) + self.outside_graphs.count("Conditional")

    @property
    def unknown_loops(self) -> list[str]:
        """The scope of each loop that ends at run time, such as `jit(decode)/attention/while`."""
        loops = (x for x, _ in self._executed(self._entry, 1) if x.operation == "while" and x.trips is None)
        return ["".join(re.findall(r'op_name="(.*?)"', loop.rest)) for loop in loops]

    @property
    def copied_bytes(self) -> int:
        """All that copies, slices and gathers write, of weights, cache and activations alike."""
        return sum(move.bytes for move in self.moves)

    @cached_property
    def moves(self) -> list[Move]:
        found = []
        for instruction, times in self._executed(self._entry, 1):
            inside = self._fused(instruction) if instruction.operation == "fusion" else [instruction]
            operations = {x.operation.removesuffix("-done") for x in inside}
            inputs = [x for x in inside if x.operation == "parameter"] or [instruction]
            widens = "convert" in operations and any(x.result.startswith("s8") for x in inputs)
            if (widens or operations & _MOVING) and not operations & (_COMPUTING | _IN_PLACE):
                found.append(Move(instruction.bytes * times, [shape for x in inputs for shape in x.shapes]))
        return found

    @cached_property
    def _thunks(self) -> list[tuple[str, bool]]:
        """The kind of each, and whether it is inside a CUDA graph. The list shows nesting by indentation."""
        found, graph_depth = [], math.inf
        for indentation, kind in _THUNK.findall(self.thunks):
            in_graph = len(indentation) > graph_depth
            found.append((kind, in_graph))
            if not in_graph:
                graph_depth = len(indentation) if kind == "CommandBuffer" else math.inf
        return found

    @cached_property
    def _computations(self) -> dict[str, list[Instruction]]:
        """By name. The entry's is `ENTRY`."""
        found: dict[str, list[Instruction]] = {}
        for line in (self.compiled.as_text() or "").splitlines():
            if line.startswith(("%", "ENTRY")):
                body = found[line.split()[0]] = []
            elif instruction := _INSTRUCTION.match(line):
                body.append(Instruction(*instruction.groups()))
        return found

    @property
    def _entry(self) -> list[Instruction]:
        return self._computations["ENTRY"]

    def _fused(self, fusion: Instruction) -> list[Instruction]:
        own = self._computations[fusion.called[0]]
        return own + [inner for x in own if x.operation == "fusion" for inner in self._fused(x)]

    def _executed(self, instructions: list[Instruction], times: int) -> Iterator[tuple[Instruction, int]]:
        """Each instruction that is not inside a fusion, and how often it is known to run."""
        for instruction in instructions:
            yield instruction, times
            for name in instruction.called if instruction.operation != "fusion" else ():
                yield from self._executed(self._computations[name], times * (instruction.trips or 1))
