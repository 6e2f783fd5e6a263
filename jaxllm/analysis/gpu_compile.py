"""Compiling for NVIDIA cards that are not there. Nothing is autotuned, so a real card may pick other matmul kernels."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from jax.experimental.compilation_cache import compilation_cache
from jax.stages import Lowered

from jaxllm.analysis.gpu_program import GpuProgram
from jaxllm.devices.hardware import Hardware
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import Backend

_PLANNED_SHARE = 0.8  # of the memory that it is told of, which is all that XLA plans for without a card
_CUDNN_MINOR = 12  # of version 9


class Card(NamedTuple):
    """What the compiler needs to know besides the figures in `hardware`."""

    generation: int  # the major number of its compute capability
    multiprocessors: int
    shared_kib: int  # the shared memory of each
    gigahertz: float
    l2_mib: int


_CARDS = {
    "a100": Card(8, 108, 164, 1.41, 40),
    "h100": Card(9, 132, 228, 1.98, 50),
    "h200": Card(9, 132, 228, 1.98, 50),
    "b200": Card(10, 148, 228, 1.965, 126),
}


def card_devices(hardware: Hardware) -> list[jax.Device]:
    """Devices that can be compiled for, and hold nothing."""
    if hardware.devices % hardware.linked:
        raise JaxLLMError(f"Cannot compile for {hardware}: more than {hardware.linked} cards must be whole hosts.")
    if not (find_spec("jax_cuda13_plugin") or find_spec("jax_cuda12_plugin")):
        raise JaxLLMError('This needs the GPU compiler. In the jaxllm checkout, run: pip install ".[cuda13]"')
    topology = f"{hardware.devices // hardware.linked}x1x{hardware.linked}"
    return topologies.get_topology_desc(platform="cuda", target_config=_target(hardware), topology=topology).devices


def compile_for_card(lower: Callable[[], Lowered], backend: Backend) -> GpuProgram:
    """Lowers and compiles a program as a card would, and keeps the order in which the card would run it."""
    with _as_if_cudnn_were_there(backend):
        lowered = lower()
    with tempfile.TemporaryDirectory() as folder, _without_compile_cache():
        compiled = lowered.compile({**dict(backend.compiler_options), "xla_dump_to": folder})
        (dump,) = Path(folder).glob("*thunk_sequence_after_thunk_passes.txt")
        return GpuProgram(compiled, dump.read_text())


@contextmanager
def _without_compile_cache() -> Iterator[None]:
    """A cached program would leave no dump, and one that was not autotuned must not be kept for a real card."""
    was_enabled = jax.config.values["jax_enable_compilation_cache"]
    jax.config.update("jax_enable_compilation_cache", False)
    compilation_cache.reset_cache()
    try:
        yield
    finally:
        jax.config.update("jax_enable_compilation_cache", was_enabled)
        compilation_cache.reset_cache()


@contextmanager
def _as_if_cudnn_were_there(backend: Backend) -> Iterator[None]:
    """Before it calls cuDNN, JAX asks the library for its version and the default device for its generation."""
    own = float(backend.mesh.devices.flat[0].compute_capability)
    with mock.patch.multiple(
        "jax._src.cudnn.fused_attention_stablehlo",
        check_cudnn_version=lambda: 90000 + 100 * _CUDNN_MINOR,
        check_compute_capability=lambda least: own >= float(least),
    ):
        yield


def _target(hardware: Hardware) -> str:
    """XLA's description of the card, as a text protobuf."""
    card, chip = _CARDS[hardware.name], hardware.chip
    extension = "ACCELERATED_FEATURES" if card.generation >= 9 else "NONE"
    fields = {
        "cuda_compute_capability": f"{{ major: {card.generation} feature_extension: {extension} }}",
        "core_count": card.multiprocessors,
        "fpus_per_core": 128 if card.generation >= 9 else 64,
        "clock_rate_ghz": card.gigahertz,
        "device_memory_size": round(chip.memory / _PLANNED_SHARE),
        "memory_bandwidth": round(chip.memory_rate),
        "l2_cache_size": card.l2_mib * 2**20,
        "shared_memory_per_core": card.shared_kib * 2**10,
        "shared_memory_per_block_optin": (card.shared_kib - 1) * 2**10,
        "shared_memory_per_block": 48 * 2**10,
        "registers_per_core_limit": 2**16,
        "registers_per_block_limit": 2**16,
        "threads_per_warp": 32,
        "threads_per_core_limit": 2048,
        "threads_per_block_limit": 1024,
        "block_dim_limit_x": 2**31 - 1,
        "block_dim_limit_y": 2**16 - 1,
        "block_dim_limit_z": 2**16 - 1,
    }
    device = " ".join(f"{name}: {value}" for name, value in fields.items())
    versions = f'driver_version: "13.0.0" runtime_version: "13.0.0" dnn_version: "9.{_CUDNN_MINOR}.0"'
    return (
        f'gpu_device_info {{ {device} {versions} }} platform_name: "CUDA" '
        f"dnn_version_info {{ major: 9 minor: {_CUDNN_MINOR} }} "
        f'device_description_str: "NVIDIA {hardware.name.upper()}"'
    )
