"""Where a model's layers lie in the engine's KV cache. It needs no JAX, so that `plan` can use it.

A page holds a run of positions in all the layers of one kind, such as the local ones. It is stored in frames, which
each hold a few of those layers. Kinds whose heads have one shape take their frames from one pool, and share its memory.
"""

from collections import Counter
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from jaxllm.devices.ring_shape import head_shapes_held
from jaxllm.spec import BlockSpec, ModelSpec

PAGE_SIZE = 64  # tokens, except on TPU
_MOST_WASTE = 0.05  # of a pool, in frames that a page does not fill


class Pool(NamedTuple):
    block: BlockSpec  # any of those that it serves
    layers: int  # in a frame

    def shapes(self, frames: int, page_size: int, tp: int, lanes: int) -> list[tuple[int, ...]]:
        """Of its keys, and of its values."""
        return [(self.layers, frames, heads, page_size, dim) for heads, dim in head_shapes_held(self.block, tp, lanes)]


class PageKind(NamedTuple):
    pool: int
    window: int | None
    frames: int  # in a page

    def first_needed(self, position: int, page_size: int) -> int:
        """The number of the first page that a query at this position sees."""
        return max(position - self.window + 1, 0) // page_size if self.window else 0

    def most_pages(self, length: int, chunk: int, page_size: int) -> int:
        """That a sequence of `length` needs at once, if it is fed `chunk` tokens at a time."""
        pages = -(-length // page_size)
        return min(pages, blocks_touched(self.window + chunk - 1, page_size)) if self.window else pages


class Location(NamedTuple):
    """Of a stack."""

    kind: int
    first_layer: int  # among those of its kind


@dataclass(frozen=True)
class PageLayout:
    pools: list[Pool]
    kinds: list[PageKind]
    stacks: dict[int, Location]  # by place, of those that have a cache of their own
    # Without a scan, each layer of a frame has arrays of its own. They then need no huge block of free memory.
    is_unstacked: bool

    @property
    def arrays(self) -> list[int]:
        """The pool of each of the cache's arrays."""
        return [n for n, pool in enumerate(self.pools) for _ in range(pool.layers if self.is_unstacked else 1)]

    def array_of(self, place: int) -> int:
        kind, first_layer = self.stacks[place]
        pool = self.kinds[kind].pool
        return self.arrays.index(pool) + (first_layer % self.pools[pool].layers if self.is_unstacked else 0)


@lru_cache(maxsize=64)
def page_layout(spec: ModelSpec) -> PageLayout:
    blocks: dict[object, BlockSpec] = {}  # by the shape of their heads
    layers = Counter[tuple[int, int | None]]()  # by pool and window
    stacks = {}
    for place, (block, own_layers) in spec.cached_stacks.items():
        shape = block.attention.head_shapes(), block.attention.heads  # which together decide the shape on any mesh
        blocks.setdefault(shape, block)
        kind = [*blocks].index(shape), block.attention.window
        layers[kind] += len(own_layers)
        stacks[place] = Location([*layers].index(kind), layers[kind] - len(own_layers))
    pools = [
        Pool(block, _frame_layers([count for (pool, _), count in layers.items() if pool == number]))
        for number, block in enumerate(blocks.values())
    ]
    kinds = [PageKind(pool, window, -(-count // pools[pool].layers)) for (pool, window), count in layers.items()]
    return PageLayout(pools, kinds, stacks, all(len(stack.layers) == 1 for stack in spec.stacks))


def blocks_touched(length: int, size: int) -> int:
    """The most blocks that a run of positions lies in, wherever it begins."""
    return (length + size - 2) // size + 1


def _frame_layers(counts: list[int]) -> int:
    """The most that waste little, given the layers of each kind. Fewer would make longer page tables."""
    sizes = range(min(counts), 0, -1)
    return next(size for size in sizes if sum(-count % size for count in counts) <= _MOST_WASTE * sum(counts))
