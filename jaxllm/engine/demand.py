"""What requests ask of an engine, which decides the size of its cache and the programs that it compiles."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import reduce
from typing import Self

import numpy as np
from jax.sharding import Mesh

from jaxllm.devices import hosts, memory
from jaxllm.devices.cache_size import MODEST_SLOTS, CacheSize, Frames
from jaxllm.devices.costs import USABLE
from jaxllm.engine.groups import SequenceGroup
from jaxllm.spec import USUAL_LENGTH

SERVING = frozenset({"adjust", "rank", "forks", "score", "images"})
_SMALL_ARRAYS = 0.02  # of a device's memory, which may be in use beyond the plan before the cache shrinks for it


@dataclass(frozen=True)
class Demand:
    longest_prompt: int = 0
    longest: int = 0  # sequence, at its limit
    sequences: int = 0
    frames: Frames | int = 0  # if all the replies ran to their limits at once
    largest_request: Frames | int = 0  # the same for one request, whose sequences share a group of devices
    needs: frozenset[str] = frozenset()  # of SERVING's, or "final_norm": the programs beyond those of plain text

    @classmethod
    def of(cls, group: SequenceGroup, cache: CacheSize) -> Self:
        first, count = group.first, len(group.sequences)
        length = len(first.prompt) + first.limit
        each = cache.pages.frames_for(length)
        needs = {
            "adjust": first.processor or first.has_penalties,
            "rank": first.search,
            "forks": count > 1,
            "score": first.needs_scores,
            "images": first.pictures,
            "final_norm": group.request.wants_hidden_states,
        }
        return cls(
            longest_prompt=len(first.prompt),
            longest=length,
            sequences=count,
            frames=count * each if first.limit else 0,  # a prompt alone holds its pages only while it is prefilled
            largest_request=min(count, cache.group_slots) * each,
            needs=frozenset(name for name, is_needed in needs.items() if is_needed),
        )

    @classmethod
    def total(cls, demands: Iterable["Demand"]) -> Self:
        parts = [Demand(), *demands]
        return cls(
            longest_prompt=max(part.longest_prompt for part in parts),
            longest=max(part.longest for part in parts),
            sequences=sum(part.sequences for part in parts),
            frames=sum(part.frames for part in parts),
            largest_request=reduce(np.maximum, (part.largest_request for part in parts)),
            needs=frozenset().union(*(part.needs for part in parts)),
        )

    def with_usual_requests(self, cache: CacheSize) -> Self:
        usual = min(USUAL_LENGTH, cache.max_length)
        longest_prompt, longest = max(self.longest_prompt, usual), max(self.longest, usual)
        return replace(
            self, longest_prompt=longest_prompt, longest=longest, sequences=max(self.sequences, MODEST_SLOTS)
        )

    def exceeds_modest(self, cache: CacheSize) -> bool:
        """Whether a group of devices may need more than the modest cache, so that sequences would be preempted."""
        longest, groups = cache.pages.frames_for(self.longest), cache.groups
        even_share = (self.frames + (groups - 1) * longest) // groups
        at_once = -(-min(self.sequences, cache.slots) // groups)
        needed = np.maximum(np.minimum(even_share, at_once * longest), self.largest_request)
        return bool((needed > cache.modest_frames).any() and (cache.frames > cache.modest_frames).any())


def affordable_frames(cache: CacheSize, mesh: Mesh) -> Frames:
    """The whole cache, or what fits beside a training state or another model. All hosts must call it."""
    free = (USABLE + _SMALL_ARRAYS) * memory.device_capacity(mesh) - memory.memory_in_use(mesh)
    room, frames = min(hosts.gather(free)) - cache.working_bytes, cache.frames
    # In large steps, since each size has programs of its own.
    while cache.pages.bytes_in(frames) > room and (frames > cache.modest_frames).any():
        frames = np.maximum(frames * 3 // 4, cache.modest_frames)
    return frames
