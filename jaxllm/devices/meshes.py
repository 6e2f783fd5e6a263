"""Choosing the meshes on which a model could run."""

import jax
from jax.sharding import Mesh

from jaxllm.devices import hosts
from jaxllm.devices.costs import Workload, fastest_first
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.mesh_rules import Sizes, checked_sizes, spell_sizes, valid_sizes
from jaxllm.devices.sharding import adopt_mesh, build_mesh, linked_count
from jaxllm.errors import JaxLLMError
from jaxllm.spec import ModelSpec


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
