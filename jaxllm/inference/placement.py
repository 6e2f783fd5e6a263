"""Settling the options of `load`: the dtype, the mesh and the engine's size, so that they fit."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.inference.functional import checked_max_length
from jaxllm.inference.memory import fits, too_large
from jaxllm.inference.options import DEFAULT_SLOTS
from jaxllm.inference.runner import slot_shapes
from jaxllm.kernels.choose import checked_backend, preferred_backend
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import named_parameters
from jaxllm.sharding import candidate_meshes
from jaxllm.spec import ModelSpec

DEFAULT_MAX_LENGTH = 4096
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
    stored_as_bfloat16: bool,
) -> Placement:
    """The first choice that fits. Options that were given are never changed; if they cannot fit, that is refused."""
    meshes = candidate_meshes(spec, mesh)
    dtypes = _default_dtypes(spec, meshes[0], stored_as_bfloat16) if dtype is None else [_parse_dtype(dtype)]
    for choice in dtypes:
        for candidate in meshes:
            model = Decoder.placed(spec, preferred_backend(candidate), choice)
            for slots, length in _engine_sizes(spec, candidate, max_length, max_batch_size):
                if fits(model, state := slot_shapes(model, slots, length)):
                    model.backend = checked_backend(model.backend, spec, choice)
                    return Placement(model, slots, length)
    raise too_large(model, state, "Lower max_length or max_batch_size")


def _engine_sizes(spec: ModelSpec, mesh: Mesh, max_length: int | None, slots: int | None) -> Iterator[tuple[int, int]]:
    """Slots are given up first, because fewer of them only queue requests."""
    length = (
        min(spec.context_length, DEFAULT_MAX_LENGTH) if max_length is None else checked_max_length(spec, max_length)
    )
    groups = mesh.shape["dp"] * mesh.shape["fsdp"]
    count = groups * -(-DEFAULT_SLOTS // groups) if slots is None else positive_int("max_batch_size", slots)
    yield count, length
    while slots is None and count > groups:
        count = groups * (count // groups // 2)
        yield count, length
    while max_length is None and length > _SHORTEST_DEFAULT:
        length //= 2
        yield count, length


def _parse_dtype(dtype: Any) -> jnp.dtype:
    with suppress(TypeError, ValueError):
        if (parsed := jnp.dtype(dtype)) in (jnp.float32, jnp.bfloat16):
            return parsed
    raise JaxLLMError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}.")


def _default_dtypes(spec: ModelSpec, mesh: Mesh, stored_as_bfloat16: bool) -> list[jnp.dtype]:
    narrow, wide = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
    if mesh.devices.flat[0].platform != "cpu":
        return [narrow]
    parameters = sum(math.prod(parameter.get_value().shape) for parameter in named_parameters(Decoder(spec)).values())
    # BF16 wins only where the CPU multiplies it natively, and is not worth rounding other weights for.
    if stored_as_bfloat16 and parameters > _FITS_IN_CPU_CACHE and _cpu_multiplies_bfloat16():
        return [narrow]
    return [wide, narrow]


def _cpu_multiplies_bfloat16() -> bool:
    with suppress(OSError):
        return bool(re.search(r"\b(avx512_bf16|amx_bf16)\b", Path("/proc/cpuinfo").read_text()))
    return False
