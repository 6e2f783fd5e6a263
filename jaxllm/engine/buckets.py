"""The few sizes to which a step is padded, each a compiled program, and which of them holds a step."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from jaxllm.devices.cache_size import CacheSize
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.choose import reads_pages_in_place
from jaxllm.model.decoder import Decoder

# Tokens in the page table of a step. The first fits a TPU's scalar memory, and the second is copied for each layer.
_MOST_LISTED, _MOST_COPIED = 2**21, 2**17
_SHORTEST_BOUND = 1024  # tokens; copying so few costs little beside reading the weights
_MOST_SPARE_TILES = 32  # since each prompt leaves part of a tile unused


class Bucket(NamedTuple):
    """What a step has room for, in each group of devices."""

    tokens: int
    rows: int  # sequences that decode
    tiles: int  # of prompts
    longest: int  # tokens in a sequence
    listed: int  # pages of all its sequences
    has_images: bool = False
    row_width: int = 1  # a sequence's last token, and its draft tokens
    tile_width: int = 0
    tile_alignment: int = 1  # the tiles of a prompt meet at multiples of this

    def tile_starts(self, start: int, length: int) -> list[int]:
        return [start, *range(start - start % self.tile_alignment, start + length, self.tile_width)[1:]]

    def holds(self, other: "Bucket") -> bool:
        return all(own >= needed for own, needed in zip(self[:6], other[:6], strict=True))


@dataclass(frozen=True)
class Buckets:
    all: list[Bucket]  # the cheapest first
    step_overhead: int
    page_size: int
    most_rows: int  # sequences that decode in one step
    most_listed: int  # pages of those

    @classmethod
    def of(cls, models: Sequence[Decoder], cache: CacheSize, draft_tokens: int, image_tokens: int) -> "Buckets":
        """For a model, and perhaps its draft."""
        backend, width = models[0].backend, 1 + draft_tokens
        smallest, *sizes = backend.token_buckets
        most_rows = min(cache.group_slots, sizes[-1] // 2 // width)  # so that prompts have half of the budget
        sizes = [max(smallest, width), *_up_to([x for x in sizes if x > width], cache.group_slots * cache.max_length)]
        with_images = max(sizes[-1], (image_tokens + most_rows * width + 127) // 128 * 128)
        in_place = all(reads_pages_in_place(x.backend, x.spec, x.dtype) for x in models)
        most_listed = -(-max(_MOST_LISTED if in_place else _MOST_COPIED, cache.max_length) // backend.page_size)
        most = Bucket(0, most_rows, 0, cache.max_length, most_listed, row_width=width)
        make = _mixed_buckets if in_place else _separate_buckets
        buckets = list(dict.fromkeys(make(backend, most, sizes, with_images)))
        return cls(buckets, backend.step_overhead, backend.page_size, most_rows, most_listed)

    @property
    def mixes(self) -> bool:
        """Whether replies and prompts can share a step."""
        return bool(self.all[-1].rows)

    def pages_in(self, length: int) -> int:
        return -(-length // self.page_size)

    def needed_for(self, most: Bucket) -> list[Bucket]:
        """Those that steps take, if none is larger than `most`."""
        clipped = (Bucket(*map(min, bucket[:6], most[:6])) for bucket in self.all)  # type: ignore[arg-type]
        return list(dict.fromkeys(next(bucket for bucket in self.all if bucket.holds(x)) for x in clipped))


def _mixed_buckets(backend: Backend, most: Bucket, sizes: list[int], with_images: int) -> Iterator[Bucket]:
    """For kernels that cost what the sequences hold. The smallest bucket has no tiles, which a lone reply gains by."""
    pages = -(-most.longest // backend.page_size)
    alignment = backend.page_size if backend.writes_whole_pages else 1
    for number, tokens in enumerate([*sizes, with_images]):
        rows, tile = min(tokens, most.rows), max(min(backend.prompt_tile, tokens), alignment)
        whole_tiles = -(-tokens // tile) if number else 0
        tiles = whole_tiles + min(whole_tiles, _MOST_SPARE_TILES)
        listed = min((rows + tiles) * pages, most.listed + pages)  # so that any prompt fits beside the replies
        yield Bucket(tokens, rows, tiles, most.longest, listed, number == len(sizes), most.row_width, tile, alignment)


def _separate_buckets(backend: Backend, most: Bucket, sizes: list[int], with_images: int) -> Iterator[Bucket]:
    """For kernels that copy all the pages that a bucket has room for. Each fourfold bound on those is a bucket.

    A bucket for both replies and prompts would need two bounds, and there would be too many.
    """
    size, bounds = backend.page_size, [_SHORTEST_BOUND * 4**power for power in range(16)]
    for tokens in _up_to(sizes, most.rows * most.row_width):
        rows = min(tokens, most.rows)
        pages = min(rows * -(-most.longest // size), most.listed)
        for bound in _up_to([bound for bound in bounds if 4 * bound >= rows * _SHORTEST_BOUND], pages * size):
            yield Bucket(tokens, rows, 0, min(bound, most.longest), min(bound // size, pages), row_width=most.row_width)
    fourfold = [tokens for tokens in (sizes[-1] // 16, sizes[-1] // 4) if tokens >= 128] + sizes[-1:]
    for number, tokens in enumerate([*fourfold, with_images]):
        for bound in _up_to(bounds, most.longest):
            tiles, longest = max(min(_MOST_COPIED // 4 // bound, tokens // 32), 2), min(bound, most.longest)
            listed, has_images = tiles * -(-longest // size), number == len(fourfold)
            yield Bucket(tokens, 0, tiles, longest, listed, has_images, most.row_width, -(-tokens // (8 * tiles)) * 8)


def _up_to(sizes: Iterable[int], needed: int) -> list[int]:
    """The rising sizes, as far as the first that is enough."""
    kept = list[int]()
    for size in sizes:
        if not kept or kept[-1] < needed:
            kept.append(size)
    return kept
