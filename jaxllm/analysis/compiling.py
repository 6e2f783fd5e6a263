"""Compiling a model's programs for hardware that is not there, for `plan --compile` and for tests."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jax.stages import Compiled, Lowered, Traced
from jax.typing import DTypeLike

from jaxllm.analysis import gpu_compile, tpu_compile
from jaxllm.analysis.plan import Plan
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.costs import Workload
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.mesh_rules import Sizes
from jaxllm.devices.sharding import build_mesh, sharding_for
from jaxllm.families.description import Description
from jaxllm.functional import decode, prefill
from jaxllm.kernels.choose import preferred_backend, scanning_copies_weights
from jaxllm.model.cache import cache_shapes, placeholder
from jaxllm.model.decoder import Decoder
from jaxllm.spec import ModelSpec
from jaxllm.spec.storage import PLAIN, Storage
from jaxllm.training.batch import Batch
from jaxllm.training.masks import decay_mask
from jaxllm.training.state import new_state
from jaxllm.training.step import make_step


def model_on_hardware(
    spec: ModelSpec,
    hardware: Hardware,
    sizes: Sizes,
    dtype: DTypeLike,
    unstacked: bool | None = None,
    storage: Storage = PLAIN,
) -> Decoder:
    devices = tpu_compile.slice_devices(hardware) if hardware.chip.torus else gpu_compile.card_devices(hardware)
    return model_on_mesh(spec, build_mesh(sizes, devices), dtype, unstacked, storage)


def model_on_mesh(
    spec: ModelSpec, mesh: Mesh, dtype: DTypeLike, unstacked: bool | None = None, storage: Storage = PLAIN
) -> Decoder:
    """The model as `load` would lay it out there, without values."""
    apart = scanning_copies_weights(mesh) if unstacked is None else unstacked
    return Decoder(spec.unstacked() if apart else spec, preferred_backend(mesh), dtype, storage)


def lower_step(step: Callable[..., Any], model: Decoder, tokens: tuple[int, ...], max_length: int) -> Lowered:
    """`prefill` or `decode`, for tokens of that shape, with the compiler options that it has outside any `jit`."""
    ids = placeholder(tokens, jnp.int32, sharding_for(model.backend.mesh))
    options = model.backend.decode_options if step is decode else model.backend.compiler_options
    jitted = jax.jit(step, donate_argnums=1, compiler_options=dict(options))
    return jitted.lower(model, cache_shapes(model, tokens[0], max_length), ids)


def compile_step(step: Callable[..., Any], model: Decoder, tokens: tuple[int, ...], max_length: int) -> Compiled:
    return lower_step(step, model, tokens, max_length).compile()


def compile_training(model: Decoder, description: Description, work: Workload) -> Compiled:
    return trace_training(model, description, work).lower().compile()


def trace_training(model: Decoder, description: Description, work: Workload) -> Traced:
    """A step of AdamW, with rematerialisation."""
    optimizer, everywhere = optax.adamw(1e-5, mask=decay_mask), sharding_for(model.backend.mesh)
    state = new_state(model, Origin(description), model.backend, optimizer, work.lora, seed=0)
    batch = Batch(*(placeholder((work.batch_size, work.length), x, everywhere) for x in (jnp.int32, bool, jnp.int32)))
    return make_step(optimizer, dtype=model.dtype, remat=True).trace(state, batch)


def compiler_figures(plan: Plan, dtype: DTypeLike, unstacked: bool | None = None) -> dict[str, dict[str, Any]]:
    """What the compiler made of each of the plan's programs on each device, or why it cannot run."""
    work, is_tpu = plan.work, bool(plan.hardware.chip.torus)
    if work.train and is_tpu:
        unstacked = False  # as `jaxllm train` loads it
    model = model_on_hardware(plan.description.spec, plan.hardware, plan.sizes, dtype, unstacked, work.storage)
    programs: dict[str, Callable[[], Lowered]] = {
        "decode": partial(lower_step, decode, model, (work.batch_size,), work.length),
        "prefill": partial(lower_step, prefill, model, (work.batch_size, work.length), work.length),
    }
    if work.train:
        programs = {"train": lambda: trace_training(model, plan.description, work).lower()}
    figures: dict[str, dict[str, Any]] = {}
    for name, lower in programs.items():
        try:
            figures[name] = _tpu_figures(name, lower(), model, work) if is_tpu else _gpu_figures(lower, model)
        except jax.errors.JaxRuntimeError as error:
            figures[name] = {"error": _reason(error)}
    return figures


def _reason(error: Exception) -> str:
    if jax.__version_info__ >= (0, 12) and "cudnn" in str(error).lower():
        return "JAX 0.12 cannot compile cuDNN's attention for a card that is not there. Use JAX 0.11.2 for this."
    return str(error).splitlines()[0]


def _tpu_figures(name: str, lowered: Lowered, model: Decoder, work: Workload) -> dict[str, int]:
    compiled = lowered.compile()
    if name != "decode":  # where activations can have a weight's shape
        return _memory(compiled)
    rings = cache_shapes(model, work.batch_size, work.length).rings
    return _memory(compiled) | {"copied": tpu_compile.copied_bytes(compiled, model, rings)}


def _gpu_figures(lower: Callable[[], Lowered], model: Decoder) -> dict[str, int]:
    program = gpu_compile.compile_for_card(lower, model.backend)
    return _memory(program.compiled) | {
        "copied": program.copied_bytes,
        "host_waits": program.host_waits,
        "cuda_graphs": program.cuda_graphs,
        "launches": program.launches,
    }


def _memory(compiled: Compiled) -> dict[str, int]:
    memory: Any = compiled.memory_analysis()
    arguments, temporaries = memory.argument_size_in_bytes, memory.temp_size_in_bytes
    return {
        "arguments": arguments,
        "temporaries": temporaries,
        "total": arguments + temporaries + memory.output_size_in_bytes - memory.alias_size_in_bytes,
        "live_at_peak": memory.peak_memory_in_bytes,
    }
