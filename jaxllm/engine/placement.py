"""Settling the options of `load`: the dtype, the mesh and the engine's size, so that they fit."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from numbers import Real
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxllm.devices import hosts
from jaxllm.devices.costs import Workload, device_memory, parameter_count
from jaxllm.devices.dtypes import parse_dtype
from jaxllm.devices.hardware import GIB
from jaxllm.devices.memory import memory_fault, room_left
from jaxllm.devices.mesh_rules import checked_sizes, shard_count, spell_sizes, valid_sizes
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.engine.prefixes import REUSE_SLACK
from jaxllm.errors import JaxLLMError, blaming, positive_int
from jaxllm.kernels.choose import preferred_backend, scanning_copies_weights
from jaxllm.kernels.native.build import cpu_features
from jaxllm.kernels.trials import checked_backend
from jaxllm.limits import MAX_ROWS
from jaxllm.model.decoder import Decoder
from jaxllm.requests.options import DEFAULT_SLOTS
from jaxllm.spec import ModelSpec
from jaxllm.spec.storage import Storage

_SHORTEST_DEFAULT = 512
_MOST_SPARE_ROWS = 8  # for each slot
_FITS_IN_CPU_CACHE = 8 * 10**6  # parameters


class Wanted(NamedTuple):
    spec: ModelSpec
    storage: Storage


class Placement(NamedTuple):
    models: list[Decoder]  # without values
    slots: int
    max_length: int
    spare_rows: int | None  # of the cache, that hold prefixes; None if none is reused
    room: float  # bytes left on each device, for a vision tower


def place(
    wanted: list[Wanted],
    *,
    dtype: Any,
    mesh: Mesh | str | None,
    max_length: int | None,
    max_batch_size: int | None,
    unstacked: bool | None,
    prefix_cache_gib: float | None,
    stored_as_bfloat16: bool,
) -> Placement:
    """The first choice that fits a model and its draft. Options that were given are never changed, but refused."""
    with hosts.together():
        if unstacked not in (None, True, False):
            raise JaxLLMError(f"unstacked must be True, False or None, not {unstacked!r}.")
        if budget := _checked_gib(prefix_cache_gib):
            wanted = [Wanted(spec, replace(own, slack=own.slack + REUSE_SLACK)) for spec, own in wanted]
        (spec, storage), *drafts = wanted
        rows = DEFAULT_SLOTS if max_batch_size is None else positive_int("max_batch_size", max_batch_size, MAX_ROWS)
        meshes = candidate_meshes(spec, mesh, Workload(rows, spec.checked_length(max_length), storage=storage))
        for draft, _ in drafts:
            meshes = _suiting_draft(draft, spec, meshes)
        dtypes = _default_dtypes(spec, meshes[0], stored_as_bfloat16) if dtype is None else [parse_dtype(dtype)]
        fit = _first_that_fits(wanted, meshes, dtypes, max_length, max_batch_size, budget)
    chosen, dtype, slots, length, spare, room = fit
    if scanning_copies_weights(chosen) if unstacked is None else unstacked:
        wanted = [Wanted(spec.unstacked(), storage) for spec, storage in wanted]
    hosts.check_alike(
        "the model, or the options of load", (wanted, spell_sizes(chosen.shape), dtype, slots, length, spare)
    )
    backend = preferred_backend(chosen)
    models = [Decoder(spec, checked_backend(backend, spec, dtype, own), dtype, own) for spec, own in wanted]
    return Placement(models, slots, length, spare if budget else None, room)


def _suiting_draft(draft: ModelSpec, spec: ModelSpec, meshes: list[Mesh]) -> list[Mesh]:
    if draft.vocab_size != spec.vocab_size:
        raise JaxLLMError(f"The draft's vocabulary has {draft.vocab_size} ids, and the model's {spec.vocab_size}.")
    suited = [mesh for mesh in meshes if dict(mesh.shape) in valid_sizes(draft, mesh.size)]
    if not suited:
        with blaming("The draft runs on the model's mesh"):
            checked_sizes(draft, meshes[0].shape, meshes[0].size)
    return suited


def _checked_gib(value: Any) -> float:
    if value is not None and (isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < 2**20):
        raise JaxLLMError(f"prefix_cache_gib must be a number of GiB, or 0 for none, not {value!r}.")
    return float(value or 0) * GIB


def _first_that_fits(
    wanted: list[Wanted],
    meshes: list[Mesh],
    dtypes: list[jnp.dtype],
    max_length: int | None,
    max_batch_size: int | None,
    budget: float,
) -> tuple[Mesh, jnp.dtype, int, int, int, float]:
    """Gives the mesh, the dtype, the slots, their length, the spare rows that `budget` pays for, and the room left."""
    advice = "Lower max_length or max_batch_size" + (", or prefix_cache_gib" if budget else "")
    for dtype, mesh in itertools.product(dtypes, meshes):
        backend = preferred_backend(mesh)
        for slots, length in _engine_sizes(wanted[0].spec, mesh, max_length, max_batch_size):
            models = [(spec, Workload(slots, length, dtype.itemsize, storage=own)) for spec, own in wanted]
            cache = sum(device_memory(spec, mesh.shape, work, backend.head_lanes).cache for spec, work in models)
            spare, groups = int(min(budget / cache, _MOST_SPARE_ROWS) * slots), shard_count(mesh.shape, "batch", slots)
            while shard_count(mesh.shape, "batch", slots + spare) != groups or spare % groups:
                spare -= 1
            models = [(spec, replace(work, batch_size=slots + spare)) for spec, work in models]
            if not (fault := memory_fault(models, mesh, backend.head_lanes, advice)):
                return mesh, dtype, slots, length, spare, room_left(models, mesh, backend.head_lanes)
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


def _default_dtypes(spec: ModelSpec, mesh: Mesh, stored_as_bfloat16: bool) -> list[jnp.dtype]:
    narrow, wide = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
    if mesh.devices.flat[0].platform != "cpu":
        return [narrow]
    # BF16 wins only with the kernel or with instructions for it, and is not worth rounding other weights for.
    suited = preferred_backend(mesh).products == "native" or {"avx512_bf16", "amx_bf16"} & {*cpu_features()}
    return [narrow] if suited and stored_as_bfloat16 and parameter_count(spec) > _FITS_IN_CPU_CACHE else [wide, narrow]
