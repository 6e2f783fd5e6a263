"""The real engine on simulated devices, which hold no weights and compute nothing.

Each step is noted as a pass through the model, and a clock moves on by their price. Every sampled token is the same.
The host costs nothing. Beams and drafts are not simulated.
"""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any, NamedTuple
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

import jaxllm
from jaxllm.devices import costs
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.mesh_rules import valid_sizes
from jaxllm.devices.sharding import build_mesh
from jaxllm.engine.dispatch import Chunks, Dispatcher
from jaxllm.engine.engine import Engine
from jaxllm.engine.pages import FrameCopy
from jaxllm.engine.sampling import Sampled
from jaxllm.engine.sequence import Sequence
from jaxllm.kernels.choose import gpu_backend, tpu_backend
from jaxllm.spec import ModelSpec

SAMPLED_TOKEN = 100


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    length: int

    @property
    def is_prompt(self) -> bool:
        return self.start < len(self.sequence.prompt)


class Pass(NamedTuple):
    """One reading of the weights. Counts are for all the devices together, and include padding."""

    chunks: list[Chunk]
    tokens: int
    sampled_rows: int  # without padding
    cache_bytes: int  # that attention reads
    attention_flops: float = 0  # of prompts; a reply's attention takes only the time to read the cache
    copied_bytes: int = 0  # read and written, to move parts of the cache before it


@dataclass(frozen=True)
class Prices:
    """Rates are a second, for all the devices together."""

    weight_rate: float  # bytes
    cache_rate: float
    flop_rate: float  # of matmuls, with the work between them
    attention_rate: float
    overhead: float  # seconds a pass, for launches and collectives


# The H100's are fitted to PLaMo 3 31B on a card, with one request and with eight. The v6e's are assumptions.
PRICES = {
    "h100": Prices(weight_rate=3.0e12, cache_rate=1.5e12, flop_rate=600e12, attention_rate=450e12, overhead=2.6e-3),
    "v6e-4": Prices(weight_rate=5.6e12, cache_rate=5e12, flop_rate=1470e12, attention_rate=1100e12, overhead=4e-3),
}
# By the weights' form. docs/performance.md has the source of each. Most are assumptions.
QUANTIZED_PRICES: dict[tuple[str, str | None], Prices] = {
    ("h100", "fp8"): replace(PRICES["h100"], weight_rate=2.6e12, flop_rate=1050e12, overhead=3.2e-3),
    ("h100", "int4"): replace(PRICES["h100"], weight_rate=2.6e12, flop_rate=400e12, overhead=2.7e-3),
    ("h100", "MXFP4"): replace(PRICES["h100"], weight_rate=2.6e12, flop_rate=230e12, overhead=1.6e-3),
    ("v6e-4", "w8a8"): replace(PRICES["v6e-4"], flop_rate=2200e12),
}


class Simulation:
    def __init__(self, config: Any, hardware: str, **options: Any) -> None:
        """`options` are those of `random_model`. JAX needs a CPU device for each of the hardware's."""
        with _as_if_on(Hardware.parse(hardware)):
            self._lm = lm = jaxllm.random_model(config, dtype="bfloat16", **options)
        self._prices = QUANTIZED_PRICES.get((hardware, lm.model.storage.quantized_as), PRICES[hardware])
        spec = lm.model.spec
        self._replicas = lm.mesh.size // lm.mesh.shape["tp"]  # that each read all the weights
        self._head_values = (spec.head_rows or spec.vocab_size) * spec.dim
        self._layer_values = costs.weights_read(spec) - self._head_values
        self._weight_bytes = cache(
            partial(costs.weight_bytes_read, spec, costs.Workload(1, 1, storage=lm.model.storage))
        )
        self.restart()

    def restart(self) -> None:
        """Begins again with a new engine, whose cache is empty."""
        self.now = 0.0  # the host's clock, which moves only while it waits for the devices
        self.busy_until = 0.0
        self.programs: set[object] = set()  # the whole-model programs that have run
        self.on_pass: Callable[[Pass], object] = lambda _: None
        factory = self._lm._factory
        placement = factory.placement._replace(models=[self._lm.model])
        dispatcher = _SimulatedDispatcher(self, placement, factory.builder, factory.image_encoder, 0, factory.compiler)
        self.engine = Engine(dispatcher, factory.builder)
        with mock.patch("jaxllm.engine.engine.affordable_frames", lambda cache, _: cache.frames):
            self.engine.take_whole_cache()

    def queue(self, work: Pass) -> None:
        self.on_pass(work)
        self.busy_until = max(self.busy_until, self.now) + self._seconds(work)

    def _seconds(self, work: Pass) -> float:
        prices = self._prices
        reading = self._replicas * self._weight_bytes(work.tokens) / prices.weight_rate
        multiplying = 2 * (self._layer_values * work.tokens + self._head_values * work.sampled_rows) / prices.flop_rate
        matmuls = (reading**3 + multiplying**3) ** (1 / 3)  # a roofline with a rounded corner
        attention = work.cache_bytes / prices.cache_rate + work.attention_flops / prices.attention_rate
        return prices.overhead + matmuls + attention + work.copied_bytes / prices.weight_rate


def _as_if_on(hardware: Hardware) -> ExitStack:
    """`load` then chooses the mesh, the kernels and the cache's size as it would there, and fills no weight."""

    def meshes(spec: ModelSpec, _: object, work: costs.Workload) -> list[Mesh]:
        ranked = costs.fastest_first(spec, valid_sizes(spec, hardware.devices), work, hardware)
        return [build_mesh(sizes, jax.devices()) for sizes in ranked]

    backend = tpu_backend if hardware.chip.torus else partial(gpu_backend, capability=9)
    replacements: dict[str, Any] = {
        "engine.placement.candidate_meshes": meshes,
        "engine.placement.preferred_backend": backend,
        "engine.placement.checked_backend": lambda backend, *_: backend,
        "engine.placement.is_on_cpu": lambda _: False,
        "devices.memory.device_capacity": lambda _: hardware.chip.memory,
        "api.fill_randomly": lambda *_: None,
        "api.flat_arrays": lambda _: {},
    }
    with ExitStack() as patches:
        for name, replacement in replacements.items():
            patches.enter_context(mock.patch(f"jaxllm.{name}", replacement))
        return patches.pop_all()


class _Running:
    """Stands for an array that a step is still computing."""

    def __init__(self, simulation: Simulation) -> None:
        self._simulation = simulation
        self._ready_at = simulation.busy_until

    def block_until_ready(self) -> None:
        self._simulation.now = max(self._simulation.now, self._ready_at)


class _SimulatedDispatcher(Dispatcher):
    def __init__(self, simulation: Simulation, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._simulation = simulation
        model = self.placement.models[0]
        self._backend, self._tp = model.backend, model.backend.mesh.shape["tp"]
        self._attention_flops = cache(partial(costs.attention_flops, model.spec))
        self._cache_bytes = cache(
            lambda length: costs.cache_bytes_read(model.spec, costs.Workload(1, length, storage=model.storage))
        )

    def _do_nothing(self, *_: Any, **__: Any) -> None:
        pass

    compile = compile_tower = _do_nothing

    def copy_pages(self, copies: list[list[FrameCopy]]) -> None:
        frame_bytes = self.placement.cache.pages.frame_bytes
        self._copied = 2 * self._tp * sum(frame_bytes[copy.pool] for own in copies for copy in own)

    def _run_layers(self, groups: Chunks, model: int = 0) -> Any:
        bucket, chunks = next(self.buckets_for(groups)), [chunk for own in groups for chunk in own]
        block = self._backend.page_size if self._backend.fixed_loops else self._backend.key_block
        read = sum(self._cache_bytes(-(-x.end // block) * block) for x in chunks if not x.is_prompt)
        flops = sum(x.length * self._attention_flops(x.start + (x.length + 1) // 2) for x in chunks if x.is_prompt)
        fed, sampled = [Chunk(x.sequence, x.start, x.length) for x in chunks], sum(x.samples for x in chunks)
        self._simulation.programs.add(bucket)
        self._simulation.queue(Pass(fed, len(groups) * bucket.tokens, sampled, read, flops, self._copied))
        return _Running(self._simulation)

    def _run_on(self, kind: str, rows: list[Any], model: int) -> Sampled:
        tokens: Any = np.full(len(rows), SAMPLED_TOKEN)
        no_alternatives: Any = np.zeros((len(rows), 0))
        return Sampled(tokens, 0.0 * tokens, no_alternatives, no_alternatives)
