"""Settling the options of `load`: the dtype, the mesh and the engine's size, so that they fit."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from jaxllm import hosts
from jaxllm.costs import Workload, fastest_first, parameter_count
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.hardware import Hardware
from jaxllm.inference.memory import memory_fault
from jaxllm.inference.options import DEFAULT_SLOTS
from jaxllm.kernels.choose import checked_backend, preferred_backend, scanning_copies_weights
from jaxllm.mesh_rules import Sizes, checked_sizes, spell_sizes, valid_sizes
from jaxllm.model.decoder import Decoder
from jaxllm.sharding import adopt_mesh, build_mesh, linked_count
from jaxllm.spec import ModelSpec

_SHORTEST_DEFAULT = 512
_FITS_IN_CPU_CACHE = 8 * 10**6  # parameters


class Placement(NamedTuple):
    model: Decoder  # without values
    slots: int
    max_length: int


def place(
    spec: ModelSpec,
    *,
    dtype: Any,
    mesh: Mesh | str | None,
    max_length: int | None,
    max_batch_size: int | None,
    unstacked: bool | None,
    stored_as_bfloat16: bool,
) -> Placement:
    """The first choice that fits. Options that were given are never changed; if they cannot fit, that is refused."""
    with hosts.together():
        if unstacked not in (None, True, False):
            raise JaxLLMError(f"unstacked must be True, False or None, not {unstacked!r}.")
        rows = DEFAULT_SLOTS if max_batch_size is None else positive_int("max_batch_size", max_batch_size)
        meshes = candidate_meshes(spec, mesh, Workload(rows, spec.checked_length(max_length)))
        dtypes = _default_dtypes(spec, meshes[0], stored_as_bfloat16) if dtype is None else [parse_dtype(dtype)]
        chosen, dtype, slots, length = _first_that_fits(spec, meshes, dtypes, max_length, max_batch_size)
    if scanning_copies_weights(chosen) if unstacked is None else unstacked:
        spec = spec.unstacked()
    hosts.check_alike("the model, or the options of load", (spec, spell_sizes(chosen.shape), dtype, slots, length))
    return Placement(Decoder(spec, checked_backend(preferred_backend(chosen), spec, dtype), dtype), slots, length)


def candidate_meshes(spec: ModelSpec, request: Mesh | str | None, work: Workload) -> list[Mesh]:
    """The mesh asked for or, by default, every mesh over all devices that suits the model, fastest first."""
    devices = jax.devices()
    if jax.process_count() != hosts.count():
        raise JaxLLMError("JAX was started before the hosts were joined. Call jaxllm.init_hosts() first of all.")
    if request is None:
        return [build_mesh(sizes, devices) for sizes in _ranked_sizes(spec, devices, work)]
    if isinstance(request, str):
        mesh = build_mesh(checked_sizes(spec, request, len(devices)), devices)
    elif isinstance(request, Mesh):
        checked_sizes(spec, request.shape, request.size)
        mesh = adopt_mesh(request)
    else:
        raise JaxLLMError(f"mesh must be a jax.sharding.Mesh or a string like 'dp=2,tp=4', not {request!r}.")
    if len({device.process_index for device in mesh.devices.flat}) < hosts.count():
        raise JaxLLMError(
            f"Mesh {spell_sizes(mesh.shape)} leaves a host idle: it uses {mesh.size} of the {len(devices)} devices "
            f"on {hosts.count()} hosts. Give the rest to dp."
        )
    return [mesh]


def _ranked_sizes(spec: ModelSpec, devices: list[jax.Device], work: Workload) -> list[Sizes]:
    every, linked = valid_sizes(spec, len(devices)), linked_count(devices)
    if hardware := Hardware.of(devices[0].device_kind, len(devices), linked):
        return fastest_first(spec, every, work, hardware)
    return sorted(every, key=lambda sizes: sizes["tp"] * sizes["fsdp"] > linked)


def _first_that_fits(
    spec: ModelSpec, meshes: list[Mesh], dtypes: list[jnp.dtype], max_length: int | None, max_batch_size: int | None
) -> tuple[Mesh, jnp.dtype, int, int]:
    for dtype in dtypes:
        for mesh in meshes:
            for slots, length in _engine_sizes(spec, mesh, max_length, max_batch_size):
                advice = "Lower max_length or max_batch_size"
                if not (fault := memory_fault(spec, preferred_backend(mesh), dtype, slots, length, advice)):
                    return mesh, dtype, slots, length
    assert fault
    raise fault


def _engine_sizes(spec: ModelSpec, mesh: Mesh, max_length: int | None, slots: int | None) -> Iterator[tuple[int, int]]:
    """Slots are given up first, because fewer of them only queue requests."""
    groups = mesh.shape["dp"] * mesh.shape["fsdp"]
    count, length = slots or groups * -(-DEFAULT_SLOTS // groups), spec.checked_length(max_length)
    yield count, length
    while slots is None and count > groups:
        count = groups * (count // groups // 2)
        yield count, length
    while max_length is None and length > _SHORTEST_DEFAULT:
        length //= 2
        yield count, length


def parse_dtype(dtype: Any) -> jnp.dtype:
    with suppress(TypeError, ValueError):
        if (parsed := jnp.dtype(dtype)) in (jnp.float32, jnp.bfloat16):
            return parsed
    raise JaxLLMError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}.")


def _default_dtypes(spec: ModelSpec, mesh: Mesh, stored_as_bfloat16: bool) -> list[jnp.dtype]:
    narrow, wide = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
    if mesh.devices.flat[0].platform != "cpu":
        return [narrow]
    # BF16 wins only where the CPU multiplies it natively, and is not worth rounding other weights for.
    if stored_as_bfloat16 and parameter_count(spec) > _FITS_IN_CPU_CACHE and _cpu_multiplies_bfloat16():
        return [narrow]
    return [wide, narrow]


def _cpu_multiplies_bfloat16() -> bool:
    with suppress(OSError):
        return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()))
    return False
