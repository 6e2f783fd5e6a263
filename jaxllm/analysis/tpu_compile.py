"""Compiling for a TPU slice that is not there, and reading what the compiler made."""

import math
import os
import re
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies
from jax.sharding import Mesh
from jax.stages import Compiled, Traced
from jax.typing import DTypeLike

from jaxllm.analysis.plan import Plan
from jaxllm.checkpoints.source import Origin
from jaxllm.costs import Workload
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Description
from jaxllm.hardware import Hardware
from jaxllm.inference.functional import decode, prefill
from jaxllm.kernels.choose import preferred_backend, scanning_copies_weights, suited
from jaxllm.mesh_rules import Sizes
from jaxllm.model.cache import cache_shapes, placeholder
from jaxllm.model.decoder import Decoder
from jaxllm.shapes import PLAIN, Storage
from jaxllm.sharding import build_mesh, sharding_for
from jaxllm.spec import ModelSpec
from jaxllm.training.batch import Batch
from jaxllm.training.state import decay_mask, new_state
from jaxllm.training.step import make_step

# libtpu asks a cloud metadata server unless these are set before it loads.
_NO_METADATA = {"TPU_SKIP_MDS_QUERY": "1", "TPU_WORKER_HOSTNAMES": "localhost", "TPU_ACCELERATOR_TYPE": "v6e-8"}
_INSTRUCTION = re.compile(r"= (s8|bf16|f32)\[([\d,]+)\]\{([^}]*)\} ([\w-]+)\(")
_MOVES_NOTHING = ("parameter", "get-tuple-element", "bitcast")


def slice_devices(hardware: Hardware) -> list[jax.Device]:
    """Devices that can be compiled for, and hold nothing."""
    if not hardware.chip.torus:
        raise JaxLLMError(f"Only a TPU can be compiled for without the hardware, and {hardware} is not one.")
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


def model_on_slice(
    spec: ModelSpec,
    hardware: Hardware,
    sizes: Sizes,
    dtype: DTypeLike,
    unstacked: bool | None = None,
    storage: Storage = PLAIN,
) -> Decoder:
    return model_on_mesh(spec, build_mesh(sizes, slice_devices(hardware)), dtype, unstacked, storage)


def model_on_mesh(
    spec: ModelSpec, mesh: Mesh, dtype: DTypeLike, unstacked: bool | None = None, storage: Storage = PLAIN
) -> Decoder:
    """The model as `load` would lay it out there, without values."""
    apart = scanning_copies_weights(mesh) if unstacked is None else unstacked
    return Decoder(spec.unstacked() if apart else spec, suited(preferred_backend(mesh), storage), dtype, storage)


def compile_step(step: Callable[..., Any], model: Decoder, tokens: tuple[int, ...], max_length: int) -> Compiled:
    """`prefill` or `decode`, for tokens of that shape, as a call from outside any `jit` compiles it."""
    ids = placeholder(tokens, jnp.int32, sharding_for(model.backend.mesh))
    lowered = jax.jit(step, donate_argnums=1).lower(model, cache_shapes(model, tokens[0], max_length), ids)
    return lowered.compile(dict(model.backend.compiler_options))


def compile_training(model: Decoder, description: Description, work: Workload) -> Compiled:
    return trace_training(model, description, work).lower().compile()


def trace_training(model: Decoder, description: Description, work: Workload) -> Traced:
    """A step of AdamW, with rematerialisation."""
    optimizer, everywhere = optax.adamw(1e-5, mask=decay_mask), sharding_for(model.backend.mesh)
    state = new_state(model, Origin(description), model.backend, optimizer, work.lora, seed=0)
    batch = Batch(*(placeholder((work.batch_size, work.length), x, everywhere) for x in (jnp.int32, bool, jnp.int32)))
    return make_step(optimizer, dtype=model.dtype, remat=True).trace(state, batch)


def compiler_figures(plan: Plan, dtype: DTypeLike, unstacked: bool | None = None) -> dict[str, dict[str, Any]]:
    """Bytes on each device for each of the plan's programs, or why it cannot run."""
    work, (batch_size, max_length) = plan.work, (plan.work.batch_size, plan.work.length)
    model = model_on_slice(
        plan.description.spec, plan.hardware, plan.sizes, dtype, False if work.train else unstacked, work.storage
    )
    inference = {
        "decode": partial(compile_step, decode, model, (batch_size,), max_length),
        "prefill": partial(compile_step, prefill, model, (batch_size, max_length), max_length),
    }
    programs = {"train": partial(compile_training, model, plan.description, work)} if work.train else inference
    figures: dict[str, dict[str, Any]] = {}
    for name, program in programs.items():
        try:
            compiled = program()
        except jax.errors.JaxRuntimeError as error:
            figures[name] = {"error": str(error).splitlines()[0]}
            continue
        memory: Any = compiled.memory_analysis()
        arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
        figures[name] = {
            "arguments": arguments,
            "temporaries": temporaries,
            "total": arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes,
            "live_at_peak": memory.peak_memory_in_bytes,
        }
        if name == "decode":  # in a prefill, activations can have a weight's shape
            figures["decode"]["copied"] = copied_bytes(compiled, model, batch_size, max_length)
    return figures


def copied_bytes(compiled: Compiled, model: Decoder, batch_size: int, max_length: int) -> int:
    """Of the arrays in main memory that the program makes in the shape of a weight, or copies in that of a cache.

    An instruction in a loop counts once.
    """

    def essence(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(sorted(size for size in shape if size > 1))

    def shapes(arrays: Any) -> set[tuple[int, ...]]:
        shards = [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(arrays)]
        return {essence(part) for shard in shards for part in (shard, shard[1:]) if math.prod(part) >= 2**18}

    weights, rings = shapes(model), shapes(cache_shapes(model, batch_size, max_length).rings)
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
