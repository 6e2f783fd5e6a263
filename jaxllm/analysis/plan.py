"""What a model needs on given hardware, by arithmetic alone. It imports no JAX, so it answers at once."""

import math
from bisect import bisect_left
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jaxllm.checkpoints.layout import stored_leaves
from jaxllm.devices import costs
from jaxllm.devices.cache_size import CacheOptions, CacheSize, PageCosts, cache_size
from jaxllm.devices.costs import Workload
from jaxllm.devices.hardware import GIB, Hardware
from jaxllm.devices.mesh_rules import Sizes, batch_groups, checked_sizes, spell_sizes, valid_sizes
from jaxllm.devices.page_layout import PAGE_SIZE
from jaxllm.devices.ring_shape import TPU_LANES
from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.families.description import Description
from jaxllm.spec import ModelSpec

_MOST_ROWS_A_DEVICE = 2**20
_DEFAULTS = CacheOptions()


@dataclass(frozen=True)
class Plan:
    description: Description
    hardware: Hardware
    work: Workload
    candidates: list[Sizes]
    given: CacheOptions

    @classmethod
    def of(
        cls,
        description: Description,
        hardware: Hardware,
        work: Workload,
        mesh: str | None = None,
        given: CacheOptions = _DEFAULTS,
    ) -> "Plan":
        spec, devices = description.spec, hardware.devices
        every = valid_sizes(spec, devices) if mesh is None else [checked_sizes(spec, mesh, devices)]
        return cls(description, hardware, work, costs.fastest_first(spec, every, work, hardware), given)

    @property
    def sizes(self) -> Sizes:
        """The fastest mesh that fits or, if none does, the one that comes closest."""
        fitting = (sizes for sizes in self.candidates if self._fits(sizes, self.work))
        return next(fitting, None) or min(self.candidates, key=lambda sizes: sum(self._memory(sizes, self.work)))

    def figures(self) -> dict[str, Any]:
        spec, work, sizes = self.description.spec, self.work, self.sizes
        memory, time = self._memory(sizes, work), costs.step_time(spec, sizes, work, self.hardware)
        flops = costs.decode_flops(spec, work.length)
        largest, largest_sizes = max(((self._largest_batch(s), s) for s in self.candidates), key=lambda pair: pair[0])
        cache = None if work.train else self._engine_cache(sizes)
        return {
            "hardware": str(self.hardware),
            "devices": self.hardware.devices,
            "batch_size": work.batch_size,
            "max_length": work.length,
            "train": work.train,
            "int8_weights": work.storage.quantize == "int8",
            "int8_cache": work.storage.int8_cache,
            "encoding": work.storage.form_names if work.storage.quantize != "int8" else None,
            "matmuls": sorted(costs.speed_ups(work, self.hardware)),
            "parameters": costs.parameter_count(spec),
            "active_parameters": costs.active_parameter_count(spec),
            "parameters_with_vision": self._parameters_with_vision(),
            "tensors": len({name for leaf in stored_leaves(self.description) for name in leaf.tensors}),
            "decode_flops_per_token": flops,
            "attention_flops_share": costs.attention_flops(spec, work.length) / flops,
            "train_flops_per_token": costs.train_flops(spec, work.length),
            "weight_bytes_read_per_step": round(costs.weight_bytes_read(spec, work, work.batch_size)),
            "kv_bytes_read_per_token": costs.cache_bytes_read(spec, work),
            "kv_cache_bytes": work.batch_size * costs.cache_bytes_held(spec, work),
            "layers_without_cache": sum(len(spec.stacks[place].layers) for place in spec.lenders),
            "mesh": spell_sizes(sizes),
            "device_bytes": {
                **memory._asdict(),
                "total": sum(memory),
                "usable": int(costs.USABLE * self.hardware.chip.memory),
            },
            "fits": self._fits(sizes, work),
            "engine_cache_tokens": cache and cache.tokens,
            "engine_cache_bytes": cache and cache.bytes,
            "engine_max_length": cache and cache.max_length,
            "largest_batch_size": largest,
            "largest_batch_mesh": spell_sizes(largest_sizes) if largest else None,
            "step_seconds_lower_bound": {**time._asdict(), "total": time.bound},
        }

    def _engine_cache(self, sizes: Sizes) -> CacheSize | None:
        """The one that `load` would make on this mesh."""
        spec, tower, chip = self.description.spec, self.description.tower, self.hardware.chip
        page_size, lanes = (TPU_LANES, TPU_LANES) if chip.torus else (PAGE_SIZE, 1)
        pages, memory = PageCosts.of([(spec, self.work)], sizes, page_size, lanes), self._memory(sizes, self.work)
        room = costs.USABLE * chip.memory - memory.weights - memory.working
        tower_bytes = costs.tower_bytes(tower.spec, sizes, self.work.itemsize) if tower else 0
        return cache_size(spec, pages, sizes, room, self.given, tower_bytes=tower_bytes)

    def _parameters_with_vision(self) -> int | None:
        """Counts as publishers do, without the layers' scalars and the tower's statistics, which are constants."""
        if not (tower := self.description.tower):
            return None
        parameters = (*self.description.spec.parameters.values(), *tower.spec.parameters.values())
        return sum(math.prod(parameter.shape) for parameter in parameters if parameter.kind != "constant")

    def _memory(self, sizes: Sizes, work: Workload) -> costs.Memory:
        return costs.device_memory(self.description.spec, sizes, work, TPU_LANES if self.hardware.chip.torus else 1)

    def _fits(self, sizes: Sizes, work: Workload) -> bool:
        return self._memory(sizes, work).fits(self.hardware.chip.memory)

    def _largest_batch(self, sizes: Sizes) -> int:
        groups = batch_groups(sizes)
        batches = range(groups, groups * _MOST_ROWS_A_DEVICE, groups)
        return groups * bisect_left(
            batches, True, key=lambda n: not self._fits(sizes, replace(self.work, batch_size=n))
        )


def plot_caches(specs: dict[str, ModelSpec], work: Workload, path: Path) -> None:
    """One row's cache against its length, up to each model's context."""
    figure = optional_import("matplotlib.figure", "plot").Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for name, spec in specs.items():
        steps = (min(round(2 ** (power / 4)), spec.context_length) for power in range(28, 100))
        lengths = sorted({*steps, min(spec.window or spec.context_length, spec.context_length)})
        axes.plot(lengths, [costs.cache_bytes_held(spec, replace(work, length=n)) / GIB for n in lengths], label=name)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log")
    axes.xaxis.set_major_formatter(lambda tokens, _: f"{tokens / 1024:g}K" if tokens >= 1024 else f"{tokens:g}")
    axes.yaxis.set_major_formatter(lambda size, _: f"{size:g}")
    axes.set(xlabel="Context, tokens", ylabel="KV cache of one sequence, GiB")
    axes.grid(alpha=0.3)
    axes.legend()
    try:
        figure.savefig(path, dpi=150, format=path.suffix[1:] or "png")
    except (OSError, ValueError) as error:
        raise JaxLLMError(f"Cannot write {path}: {error}") from None
