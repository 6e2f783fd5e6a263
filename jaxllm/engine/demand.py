"""What an engine's requests ask of it, which decides the size of its cache and the programs that it compiles."""

import numpy as np
from jax.sharding import Mesh

from jaxllm.devices import hosts, memory
from jaxllm.devices.cache_size import MODEST_SLOTS, CacheSize, Frames
from jaxllm.devices.costs import USABLE
from jaxllm.engine.groups import SequenceGroup
from jaxllm.spec import USUAL_LENGTH

_SMALL_ARRAYS = 0.02  # of a device's memory, which may be in use beyond the plan before the cache shrinks for it


class Demand:
    """Of the requests since the engine was last idle."""

    def __init__(self, cache: CacheSize) -> None:
        self._cache = cache
        self._longest_prompt = self._longest = self._sequences = 0
        self._frames = np.zeros_like(cache.frames)  # if all ran at once to their limits
        self.is_steered = self.has_pictures = self.is_serving = False

    def add(self, groups: list[SequenceGroup]) -> bool:
        """Tells whether they may need programs that the others did not."""
        before = (self.sizes(warms_up=False), self.is_steered, self.has_pictures)
        for group in groups:
            first, count = group.first, len(group.sequences)
            self._longest_prompt = max(self._longest_prompt, len(first.prompt))
            self._longest = max(self._longest, len(first.prompt) + first.limit)
            self._sequences = min(self._sequences + count, self._cache.slots)
            self._frames += count * self._cache.pages.frames_for(len(first.prompt) + first.limit)
            self.is_steered |= bool(first.steering) or count > 1
            self.has_pictures |= bool(first.pictures)
        return before != (self.sizes(warms_up=False), self.is_steered, self.has_pictures)

    def expect_all(self, *, serving: bool, sees: bool) -> None:
        self._longest_prompt = self._longest = self._cache.max_length
        self._sequences = self._cache.slots
        self.is_steered = self.is_serving = serving
        self.has_pictures = serving and sees

    def sizes(self, *, warms_up: bool) -> tuple[int, int, int]:
        """The longest prompt, the longest sequence, and the most sequences at once."""
        usual = min(USUAL_LENGTH, self._cache.max_length) * warms_up
        at_once = max(self._sequences, MODEST_SLOTS * warms_up)
        return max(self._longest_prompt, usual), max(self._longest, usual), at_once

    def exceeds(self, frames: Frames) -> bool:
        """Whether a group of devices may need more, so that sequences would wait or be preempted."""
        largest, groups = self._cache.pages.frames_for(self._longest), self._cache.groups
        share = (self._frames + (groups - 1) * largest) // groups
        return bool((np.minimum(share, -(-self._sequences // groups) * largest) > frames).any())


def affordable_frames(cache: CacheSize, mesh: Mesh) -> Frames:
    """The whole cache, or what fits beside a training state or another model. All hosts must call it."""
    free = (USABLE + _SMALL_ARRAYS) * memory.device_capacity(mesh) - memory.memory_in_use(mesh)
    room, frames = min(hosts.gather(free)) - cache.working_bytes, cache.frames
    # In large steps, since each size has programs of its own.
    while cache.pages.bytes_in(frames) > room and (frames > cache.modest_frames).any():
        frames = np.maximum(frames * 3 // 4, cache.modest_frames)
    return frames
