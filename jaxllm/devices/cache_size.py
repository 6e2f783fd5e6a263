"""How large the engine's KV cache is, by arithmetic alone. `load` and `plan` both go by it."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from jaxllm.devices.costs import Workload
from jaxllm.devices.hardware import GIB
from jaxllm.devices.mesh_rules import Sizes, batch_groups
from jaxllm.devices.page_layout import PageKind, page_layout
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.limits import MAX_BEAMS, MAX_ROWS
from jaxllm.spec import USUAL_LENGTH, ModelSpec

Frames = Int[np.ndarray, " pools"]  # on each group of devices that splits the batch

LONGEST_CHUNK = 2048  # tokens of one prompt in a step, on any back end
LOGITS_AT_ONCE = 128  # the most rows of one group of devices, on any back end
MODEST_SLOTS = 8  # sequences that a script's cache holds between its calls
_CPU_SLOTS, _CHIP_SLOTS, _MOST_SLOTS = 64, 256, 2048  # of one group of devices, and of all that one scheduler serves
_CPU_TOKENS = 1024  # for each of those slots, since a CPU takes long to clear more
_SAMPLER_BYTES, _PENALTY_BYTES = 24, 8  # for each id: of a row's temporaries, and of a slot's counts and biases
_SAMPLER_SHARE = 0.25  # of the free memory, at most
_UNKNOWN_ROOM = 2**50  # bytes, for a device that does not say
_MOST_FOR_PREFIXES = 8  # times the modest cache
_SHORTEST_DEFAULT = 512
_SHARE_KEPT = 0.75  # of each pool's own share, when a default max_length takes from it for another


class CacheOptions(NamedTuple):
    """What the user gave."""

    max_length: int | None = None
    max_batch_size: int | None = None
    cache_bytes: float | None = None
    prefix_bytes: float | None = None

    @classmethod
    def checked(cls, spec: ModelSpec, max_length: Any, max_batch_size: Any, cache_gib: Any, prefix_gib: Any) -> Self:
        if cache_gib is not None and not (_is_gib(cache_gib) and cache_gib > 0):
            raise JaxLLMError(f"cache_gib must be a positive number of GiB, not {cache_gib!r}.")
        if prefix_gib is not None and not _is_gib(prefix_gib):
            raise JaxLLMError(f"prefix_cache_gib must be a number of GiB, or 0 for no reuse, not {prefix_gib!r}.")
        return cls(
            None if max_length is None else spec.checked_length(max_length),
            None if max_batch_size is None else positive_int("max_batch_size", max_batch_size, MAX_ROWS),
            *(None if gib is None else float(gib) * GIB for gib in (cache_gib, prefix_gib)),
        )

    def least_bytes(self, spec: ModelSpec, pages: "PageCosts") -> int:
        """For one sequence of the shortest `max_length` that will do."""
        default = 1 if self.cache_bytes else min(_SHORTEST_DEFAULT, spec.context_length)
        return pages.bytes_in(pages.frames_for(self.max_length or default))


@dataclass(frozen=True)
class PageCosts:
    """The pages of a model and then of its draft, on one device."""

    page_size: int
    kinds: tuple[PageKind, ...]
    frame_bytes: tuple[int, ...]  # of each pool

    @classmethod
    def of(cls, models: Sequence[tuple[ModelSpec, Workload]], sizes: Sizes, page_size: int, lanes: int) -> Self:
        kinds, frame_bytes, tp = list[PageKind](), list[int](), sizes["tp"]
        for spec, work in models:
            layout = page_layout(spec)
            kinds += (kind._replace(pool=len(frame_bytes) + kind.pool) for kind in layout.kinds)
            for pool in layout.pools:
                shapes = pool.shapes(1, page_size, tp, lanes)
                frame_bytes.append(sum(math.prod(x[:-1]) * work.head_bytes(x[-1]) for x in shapes) // tp)
        return cls(page_size, tuple(kinds), tuple(frame_bytes))

    def frames_for(self, length: int, chunk: int = LONGEST_CHUNK) -> Frames:
        """The most that a sequence of this length holds at once."""
        frames = np.zeros(len(self.frame_bytes), int)
        for kind in self.kinds:
            frames[kind.pool] += kind.frames * kind.most_pages(length, chunk, self.page_size)
        return frames

    def bytes_in(self, frames: Frames) -> int:
        return int(frames @ self.frame_bytes)

    def tokens_in(self, frames: Frames) -> int:
        """Counted with every layer's keys. A token that has left a window takes less."""
        return int((frames // self.frames_for(1)).min()) * self.page_size

    def split(self, budget: float, least: Frames, most: Frames) -> Frames:
        """Divides the bytes among the pools as sequences of a usual length would use them, within those bounds."""
        usual = self.frames_for(USUAL_LENGTH, chunk=1)

        def frames(share: int) -> Frames:
            """`share` counts such sequences in small fractions."""
            return np.clip(usual * share // usual.max(), least, most)

        # The count of those that fit is the last that does. If none does, it is 0, which gives `least`.
        shares = range(1, int((most * usual.max() // usual).max()) + 2)
        return frames(bisect_left(shares, True, key=lambda share: self.bytes_in(frames(share)) > budget))

    def longest(self, budget: float, context: int) -> int:
        """The longest sequence that fits, in whole pages, without one pool taking much of the share of another."""
        plenty = np.full(len(self.frame_bytes), budget // min(self.frame_bytes), int)
        kept = self.split(_SHARE_KEPT * budget, 0 * plenty, plenty)

        def is_too_long(length: int) -> bool:
            frames = self.frames_for(length)
            return self.bytes_in(np.maximum(frames, kept) if length > USUAL_LENGTH else frames) > budget

        lengths = range(self.page_size, context + self.page_size, self.page_size)
        return min(bisect_left(lengths, True, key=is_too_long) * self.page_size, context)


@dataclass(frozen=True)
class CacheSize:
    pages: PageCosts
    groups: int  # of devices, that split the batch
    slots: int  # the most sequences at once, in all the groups
    max_length: int
    frames: Frames
    modest_frames: Frames  # what a script keeps between its calls
    working_bytes: int  # that the sampler needs besides

    @property
    def group_slots(self) -> int:
        return _group_slots(self.slots, self.groups)

    @property
    def tokens(self) -> int:
        return self.groups * self.pages.tokens_in(self.frames)

    @property
    def bytes(self) -> int:
        """On each device."""
        return self.pages.bytes_in(self.frames)


def cache_size(
    spec: ModelSpec,
    pages: PageCosts,
    sizes: Sizes,
    room: float,
    options: CacheOptions,
    *,
    tower_bytes: int = 0,
    draft_tokens: int = 0,
    on_cpu: bool = False,
) -> CacheSize | None:
    """The cache that `room` bytes on each device allow, or None if they cannot hold what the options ask for."""
    groups = batch_groups(sizes)

    def working_for(slots: int) -> int:
        own = _group_slots(slots, groups)
        rows = min(own * (1 + draft_tokens), LOGITS_AT_ONCE)
        return spec.vocab_size * (own * _PENALTY_BYTES + rows * _SAMPLER_BYTES) // sizes["tp"]

    def is_affordable(slots: int) -> bool:
        return slots <= MODEST_SLOTS or (slots <= _MOST_SLOTS and working_for(slots) <= _SAMPLER_SHARE * room)

    slots = options.max_batch_size or _default_slots(groups, draft_tokens, is_affordable, on_cpu=on_cpu)
    working = working_for(slots)
    usual = pages.frames_for(spec.checked_length(options.max_length))
    modest = -(-(options.max_batch_size or MODEST_SLOTS) // groups) * usual

    if options.cache_bytes:
        budget = options.cache_bytes + (options.prefix_bytes or 0)
    else:
        spare = (room - working - tower_bytes) / (2 if on_cpu else 1)  # a CPU shares its memory with other programs
        # Whatever is set aside, one usual sequence comes first, or the batch that was asked for.
        first = pages.bytes_in(modest if options.max_batch_size and options.max_length else usual)
        budget = min(max(spare, first), room, _UNKNOWN_ROOM)
    if not options.least_bytes(spec, pages) <= budget <= room:
        return None
    length = options.max_length or pages.longest(budget, spec.context_length)
    least = pages.frames_for(length)
    if options.cache_bytes:
        frames = pages.split(budget, least, most=int(budget) // np.array(pages.frame_bytes))
        return CacheSize(pages, groups, slots, length, frames, frames, working)

    most = _group_slots(slots, groups) * least
    if on_cpu:
        most = np.clip(_CPU_SLOTS * pages.frames_for(_CPU_TOKENS), least, most)
    for_prefixes = (modest * min((options.prefix_bytes or 0) / pages.bytes_in(modest), _MOST_FOR_PREFIXES)).astype(int)
    frames = pages.split(budget, least, np.maximum(most, modest) + for_prefixes)
    return CacheSize(pages, groups, slots, length, frames, np.minimum(modest + for_prefixes, frames), working)


def _is_gib(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and 0 <= float(value) < 2**20


def _default_slots(groups: int, draft_tokens: int, is_affordable: Callable[[int], bool], *, on_cpu: bool) -> int:
    """With more tokens in a step, its time would grow as fast as their number."""
    in_group = max((_CPU_SLOTS if on_cpu else _CHIP_SLOTS) // (1 + draft_tokens), MAX_BEAMS)
    while in_group > 1 and not is_affordable(groups * in_group):
        in_group //= 2
    return groups * in_group


def _group_slots(slots: int, groups: int) -> int:
    """The most sequences on one group of devices. The beams of a search stay together."""
    return max(-(-slots // groups), min(slots, MAX_BEAMS))
