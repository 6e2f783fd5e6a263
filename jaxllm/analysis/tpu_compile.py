"""Compiling for a TPU slice that is not there, and reading what the compiler made."""

import math
import os
import re
from importlib.util import find_spec
from typing import Any

import jax
from jax.experimental import topologies
from jax.stages import Compiled

from jaxllm.devices.hardware import COUNTED_BY_DEVICES, Hardware
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.ring import Ring
from jaxllm.model.decoder import Decoder

# libtpu asks a cloud metadata server unless these are set before it loads.
_NO_METADATA = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v6e-8"}
_INSTRUCTION = re.compile(r"= (s8|bf16|f32)\[([\d,]+)\]\{([^}]*)\} ([\w-]+)\(")
_MOVES_NOTHING = ("parameter", "get-tuple-element", "bitcast")


def slice_devices(hardware: Hardware) -> list[jax.Device]:
    """Devices that can be compiled for, and hold nothing."""
    if hardware.name in COUNTED_BY_DEVICES:
        raise JaxLLMError(f"Cannot compile for {hardware}: the shapes of its slices are not known. Omit --compile.")
    if not find_spec("libtpu"):
        raise JaxLLMError('This needs the TPU compiler. In the jaxllm checkout, run: pip install ".[tpu]"')
    os.environ.update(_NO_METADATA)
    name, chips = ("tpu7x", hardware.devices // 2) if hardware.name == "v7x" else (hardware.name, hardware.devices)
    if chips & (chips - 1) or chips == 2 or chips > 256:
        raise JaxLLMError(f"{hardware} has {chips} chips. The compiler takes 1, or a power of two from 4 to 256.")
    sides = [1] * hardware.chip.torus
    while math.prod(sides) < chips:
        sides[sides.index(min(sides))] *= 2
    bounds: dict[str, Any] = {"chips_per_host_bounds": (1, 1, 1)} if chips == 1 else {}
    shape = sides if chips == 4 else sorted(sides)
    try:
        return topologies.get_topology_desc(f"{name}:{'x'.join(map(str, shape))}", "tpu", **bounds).devices
    except RuntimeError as error:
        raise JaxLLMError(f"The TPU compiler did not start (only one process can use it at a time): {error}") from None


def copied_bytes(compiled: Compiled, model: Decoder, cache: list[Ring]) -> int:
    """The bytes in main memory that the program makes in the shape of a weight, or copies in that of a cache.

    An instruction in a loop counts once.
    """

    def essence(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(size for size in shape if size > 1))

    def shapes(arrays: Any) -> set[tuple[int, ...]]:
        shards = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(arrays)]
        return {essence(part) for shard in shards for part in (shard, shard[1:]) if math.prod(part) >= 2**18}

    weights, rings = shapes(model), shapes(cache)
    text, total = compiled.as_text() or "", 0
    fused = set(re.findall(r"calls=(%[\w.-]+)", text))
    for computation in text.split("\n}\n"):
        inside_fusion = computation.strip().split(" ")[0] in fused  # where only a copy is really made
        for dtype, sizes, layout, operation in _INSTRUCTION.findall(computation):
            shape = essence(tuple(map(int, sizes.split(","))))
            made = shape in weights and not inside_fusion and operation not in _MOVES_NOTHING
            copied = shape in rings and operation in ("copy", "copy-done")
            if (made or copied) and "S(" not in layout:  # S(n) is on-chip memory, into which reading is the point
                total += math.prod(shape) * int(dtype.lstrip("sbf")) // 8
    return total
