"""Whether a model and its cache fit their devices, by arithmetic, before anything is allocated."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import psutil
from jax.sharding import Mesh

from jaxllm.errors import JaxLLMError
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import named_parameters
from jaxllm.sharding import describe_mesh, sharding_for

_USABLE = 0.95  # the rest is for activations and the compiled programs
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def device_capacity(mesh: Mesh) -> float:
    """Bytes that one device can hold, or infinity if it does not say."""
    devices = [device for device in mesh.devices.flat if device.process_index == jax.process_index()]
    if devices[0].platform != "cpu":
        return (devices[0].memory_stats() or {}).get("bytes_limit", math.inf)
    limit = psutil.virtual_memory().total
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):
            limit = min(limit, int(Path(path).read_text()))
    return limit / len(devices)


def weight_bytes(model: Decoder) -> int:
    """On each device. It goes by the rule table, since traced parameters have no sharding to ask."""
    total = 0
    for parameter in named_parameters(model).values():
        value = parameter.get_value()
        shard = sharding_for(model.backend.mesh, value.shape, parameter.axes).shard_shape(value.shape)
        total += math.prod(shard) * value.dtype.itemsize
    return total


def shard_bytes(arrays: Any) -> int:
    """On each device, for a tree of arrays or placeholders."""
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def fits(model: Decoder, cache: Any) -> bool:
    return weight_bytes(model) + shard_bytes(cache) <= _USABLE * device_capacity(model.backend.mesh)


def too_large(model: Decoder, cache: Any, smaller_cache: str) -> JaxLLMError:
    """`smaller_cache` is the advice to give when the weights alone would fit."""
    mesh = model.backend.mesh
    advice = [smaller_cache] if fits(model, ()) else []
    advice.append("Use a mesh with more devices on tp or fsdp")
    if model.dtype.itemsize > 2:
        advice.append("Use dtype bfloat16")
    if model.backend.platform == "gpu":
        advice.append("Set XLA_PYTHON_CLIENT_MEM_FRACTION=0.95, since JAX takes only 75% of a card by default")
    return JaxLLMError(
        f"The model does not fit in memory: on mesh {describe_mesh(mesh)}, each device needs "
        f"{weight_bytes(model) / 2**30:.2f} GiB for {model.dtype} weights and {shard_bytes(cache) / 2**30:.2f} GiB "
        f"for the cache, and can use {_USABLE * device_capacity(mesh) / 2**30:.2f} GiB. " + ". ".join(advice) + "."
    )
