"""Whether a model and its cache fit their devices, by arithmetic, before anything is allocated."""

import math
from contextlib import suppress
from pathlib import Path

import jax
import psutil
from jax.sharding import Mesh

from jaxllm.devices.costs import USABLE, Memory, Workload, device_memory
from jaxllm.devices.gpu_share import VARIABLE, better_gpu_share
from jaxllm.devices.hardware import GIB
from jaxllm.devices.mesh_rules import spell_sizes
from jaxllm.errors import JaxLLMError
from jaxllm.spec import ModelSpec

_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
Models = list[tuple[ModelSpec, Workload]]


def is_on_cpu(mesh: Mesh) -> bool:
    return mesh.devices.flat[0].platform == "cpu"


def device_capacity(mesh: Mesh) -> float:
    """Bytes that one device can hold, or infinity if it does not say."""
    devices = mesh.local_devices
    if not is_on_cpu(mesh):
        return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    limit = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    return limit / len(devices)


def memory_in_use(mesh: Mesh) -> float:
    """Bytes on the fullest of this host's devices."""
    devices = mesh.local_devices
    if is_on_cpu(mesh):
        promised = sum(array.nbytes for array in jax.live_arrays())  # a cache is resident only as far as it is filled
        return max(psutil.Process().memory_info().rss, promised) / len(devices)
    return max((device.memory_stats() or {}).get("bytes_in_use", 0) for device in devices)


def room_left(models: Models, mesh: Mesh) -> float:
    """Bytes that each device can still use once it holds the models' weights."""
    needed = _needed(models, mesh, 1)
    return USABLE * device_capacity(mesh) - needed.weights - needed.working


def memory_fault(models: Models, mesh: Mesh, lanes: int, smaller_cache: str) -> JaxLLMError | None:
    """The refusal, if they do not fit together. `smaller_cache` is the advice to give when the weights alone would."""
    needed = _needed(models, mesh, lanes)
    return None if needed.fits(device_capacity(mesh)) else too_large(models, mesh, needed.cache, smaller_cache)


def too_large(models: Models, mesh: Mesh, cache_bytes: float, smaller_cache: str) -> JaxLLMError:
    needed, work, capacity = _needed(models, mesh, 1), models[0][1], device_capacity(mesh)
    dtype = work.storage.quantized_as or ("float32" if work.itemsize > 2 else "bfloat16")
    advice = [smaller_cache] if Memory(needed.weights + needed.working).fits(capacity) else []
    advice.append("Use a mesh with more devices on tp or fsdp")
    if not work.storage.quantized_as:
        advice.append("Use dtype bfloat16" if dtype == "float32" else "Use quantize int8")
    if mesh.devices.flat[0].platform == "gpu" and (share := better_gpu_share()):
        advice.append(f"Set {VARIABLE}={share}, since JAX takes only 75% of a card by default")
    return JaxLLMError(
        f"The model does not fit in memory: on mesh {spell_sizes(mesh.shape)}, each device needs "
        f"{(needed.weights + needed.working) / GIB:.2f} GiB for {dtype} weights and {cache_bytes / GIB:.2f} GiB for "
        f"the cache, and can use {USABLE * capacity / GIB:.2f} GiB. {'. '.join(advice)}. `jaxllm plan` shows what fits."
    )


def _needed(models: Models, mesh: Mesh, lanes: int) -> Memory:
    each = (device_memory(spec, mesh.shape, work, lanes) for spec, work in models)
    return Memory(*map(sum, zip(*each, strict=True)))
