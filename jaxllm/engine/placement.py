"""Settling the options of `load`: the dtype, the mesh and the engine's size, so that they fit."""

import itertools
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.sharding import Mesh

from jaxllm.devices import hosts
from jaxllm.devices.cache_size import MODEST_SLOTS, CacheOptions, CacheSize, PageCosts, cache_size
from jaxllm.devices.costs import Workload, parameter_count, tower_bytes
from jaxllm.devices.dtypes import parse_dtype
from jaxllm.devices.hardware import GIB
from jaxllm.devices.memory import is_on_cpu, room_left, too_large
from jaxllm.devices.mesh_rules import checked_sizes, spell_sizes, valid_sizes
from jaxllm.devices.meshes import candidate_meshes
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.kernels.choose import preferred_backend, scanning_copies_weights, without_unused_matmuls
from jaxllm.kernels.native.build import cpu_features
from jaxllm.kernels.trials import checked_backend
from jaxllm.model.decoder import Decoder
from jaxllm.spec import ModelSpec, VisionSpec
from jaxllm.spec.storage import Storage

_FITS_IN_CPU_CACHE = 8 * 10**6  # parameters


class Wanted(NamedTuple):
    spec: ModelSpec
    storage: Storage
    tower: VisionSpec | None


class Placement(NamedTuple):
    models: list[Decoder]  # without values
    cache: CacheSize
    given: CacheOptions
    room: float  # bytes left on each device, for a vision tower

    @property
    def reuses_prefixes(self) -> bool:
        return self.given.prefix_bytes != 0


def place(
    wanted: list[Wanted],
    *,
    dtype: Any,
    mesh: Mesh | str | None,
    max_length: int | None,
    max_batch_size: int | None,
    cache_gib: float | None,
    prefix_cache_gib: float | None,
    unstacked: bool | None,
    draft_tokens: int,
    prefers_bfloat16: bool,
) -> Placement:
    """The first choice that fits a model and its draft. Options that were given are never changed, but refused."""
    with hosts.together():
        if unstacked not in (None, True, False):
            raise JaxLLMError(f"unstacked must be True, False or None, not {unstacked!r}.")
        (spec, storage, _), *drafts = wanted
        given = CacheOptions.checked(spec, max_length, max_batch_size, cache_gib, prefix_cache_gib)
        usual = Workload(given.max_batch_size or MODEST_SLOTS, spec.checked_length(max_length), storage=storage)
        meshes = candidate_meshes(spec, mesh, usual)
        for draft in drafts:
            meshes = _suiting_draft(draft.spec, spec, meshes)
        dtypes = _default_dtypes(spec, meshes[0], prefers_bfloat16) if dtype is None else [parse_dtype(dtype)]
        chosen, dtype = _first_that_fits(wanted, meshes, dtypes, given, draft_tokens)
    wanted = [each._replace(spec=each.storage.stacked(each.spec)) for each in wanted]
    if scanning_copies_weights(chosen) if unstacked is None else unstacked:
        wanted = [each._replace(spec=each.spec.unstacked()) for each in wanted]
    hosts.check_alike("the model, or the options of load", (wanted, spell_sizes(chosen.shape), dtype, given))
    # Hosts may differ in memory, and must have one size of cache.
    room = min(hosts.gather(room_left(_workloads(wanted, dtype), chosen)))
    cache = _cache_in(room, wanted, chosen, dtype, given, draft_tokens)
    assert cache
    preferred, models = preferred_backend(chosen), []
    for spec, storage, _ in wanted:
        backend = without_unused_matmuls(preferred, storage, dtype)
        models.append(Decoder(spec, checked_backend(backend, spec, dtype, storage), dtype, storage))
    return Placement(models, cache, given, room - cache.bytes)


def _suiting_draft(draft: ModelSpec, spec: ModelSpec, meshes: list[Mesh]) -> list[Mesh]:
    if draft.vocab_size != spec.vocab_size:
        raise JaxLLMError(f"The draft's vocabulary has {draft.vocab_size} ids, and the model's {spec.vocab_size}.")
    suited = [mesh for mesh in meshes if dict(mesh.shape) in valid_sizes(draft, mesh.size)]
    if not suited:
        with blaming("The draft runs on the model's mesh"):
            checked_sizes(draft, meshes[0].shape, meshes[0].size)
    return suited


def _first_that_fits(
    wanted: list[Wanted], meshes: list[Mesh], dtypes: list[jnp.dtype], given: CacheOptions, draft_tokens: int
) -> tuple[Mesh, jnp.dtype]:
    for dtype, mesh in itertools.product(dtypes, meshes):
        models = _workloads(wanted, dtype)
        if _cache_in(room_left(models, mesh), wanted, mesh, dtype, given, draft_tokens):
            return mesh, dtype
    needed = given.least_bytes(wanted[0].spec, _page_costs(wanted, mesh, dtype))
    if given.cache_bytes and given.cache_bytes < needed:
        raise JaxLLMError(
            f"cache_gib is {given.cache_bytes / GIB:g}, and one request needs {needed / GIB:.3g} on each device. "
            "Raise cache_gib, or lower max_length."
        )
    if given.cache_bytes:
        raise too_large(models, mesh, given.cache_bytes + (given.prefix_bytes or 0), "Lower cache_gib")
    raise too_large(models, mesh, needed, "Lower max_length")


def _cache_in(
    room: float, wanted: list[Wanted], mesh: Mesh, dtype: jnp.dtype, given: CacheOptions, draft_tokens: int
) -> CacheSize | None:
    spec, _, tower = wanted[0]
    return cache_size(
        spec,
        _page_costs(wanted, mesh, dtype),
        mesh.shape,
        room,
        given,
        tower_bytes=tower_bytes(tower, mesh.shape, dtype.itemsize) if tower else 0,
        draft_tokens=draft_tokens,
        on_cpu=is_on_cpu(mesh),
    )


def _page_costs(wanted: list[Wanted], mesh: Mesh, dtype: jnp.dtype) -> PageCosts:
    backend = preferred_backend(mesh)
    return PageCosts.of(_workloads(wanted, dtype), mesh.shape, backend.page_size, backend.head_lanes)


def _workloads(wanted: list[Wanted], dtype: jnp.dtype) -> list[tuple[ModelSpec, Workload]]:
    return [(spec, Workload(1, 1, dtype.itemsize, storage=storage)) for spec, storage, _ in wanted]


def _default_dtypes(spec: ModelSpec, mesh: Mesh, prefers_bfloat16: bool) -> list[jnp.dtype]:
    narrow, wide = jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float32)
    if not is_on_cpu(mesh):
        return [narrow]
    # BF16 wins only with the kernel or with instructions for it, and is not worth rounding other weights for.
    suited = preferred_backend(mesh).products == "native" or {"avx512_bf16", "amx_bf16"} & {*cpu_features()}
    return [narrow] if suited and prefers_bfloat16 and parameter_count(spec) > _FITS_IN_CPU_CACHE else [wide, narrow]
