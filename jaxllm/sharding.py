"""The device mesh, and the one table that says how every array is split over it."""

import math
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import jax
import numpy as np
from jax.experimental import mesh_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Shaped

from jaxllm.errors import JaxLLMError
from jaxllm.spec import ModelSpec

MESH_AXES = ("dp", "fsdp", "tp")

# A logical axis, and the mesh axes that split it.
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("dp", "fsdp"),
    "embed": ("fsdp",),  # of weights; activations keep this axis whole
    "heads": ("tp",),
    "mlp": ("tp",),
    "experts": ("tp",),  # whole experts, since a narrow one tiles badly when split
    "vocab": ("tp",),
    None: (),
}

Axes = tuple[str | None, ...]


def mesh_axes(mesh: Mesh, axis: str | None, size: int) -> tuple[str, ...]:
    """The mesh axes that split a logical axis. One that does not divide `size` replicates instead."""
    used = []
    for name in RULES[axis]:
        if mesh.shape[name] > 1 and size % mesh.shape[name] == 0:
            used.append(name)
            size //= mesh.shape[name]
    return tuple(used)


def shard_count(mesh: Mesh, axis: str, size: int) -> int:
    return math.prod(mesh.shape[name] for name in mesh_axes(mesh, axis, size))


def sharding_for(mesh: Mesh, shape: Sequence[int] = (), axes: Axes = ()) -> NamedSharding:
    """`axes` names the last dimensions of `shape`. Those before them, such as a stack's, stay whole."""
    padded = (None,) * (len(shape) - len(axes)) + axes
    parts = (mesh_axes(mesh, axis, size) or None for axis, size in zip(padded, shape, strict=True))
    return NamedSharding(mesh, PartitionSpec(*parts))


def constrain(x: Shaped[Array, "..."], mesh: Mesh, *axes: str | None) -> Shaped[Array, "..."]:
    return jax.lax.with_sharding_constraint(x, sharding_for(mesh, x.shape, axes))


@contextmanager
def on_mesh(mesh: Mesh) -> Iterator[None]:
    """Sets aside a mesh that the user made ambient with `jax.set_mesh`, whose axes may differ from ours."""
    if jax.sharding.get_abstract_mesh().empty:
        yield
        return
    with ExitStack() as stack:
        try:
            stack.enter_context(jax.set_mesh(mesh))
        except ValueError:  # inside the user's jit, where only the axes can change
            stack.enter_context(jax.sharding.use_abstract_mesh(mesh.abstract_mesh))
        yield


def to_mesh(x: Shaped[Any, "*shape"], mesh: Mesh) -> Shaped[Any, "*shape"]:
    """An input that may come from the user's mesh, which is then part of its type."""
    own = jax.typeof(x).sharding.mesh
    return x if own.empty or own == mesh.abstract_mesh else jax.device_put(x, sharding_for(mesh))


def to_ambient_mesh(x: Shaped[Array, "*shape"]) -> Shaped[Array, "*shape"]:
    """A result that the user can go on computing with, if they have set a mesh of their own."""
    ambient = jax.sharding.get_abstract_mesh()
    return x if ambient.empty or ambient == jax.typeof(x).sharding.mesh else jax.device_put(x, PartitionSpec())


def stored_kv_heads(kv_heads: int, mesh: Mesh) -> int:
    """KV heads are repeated until every device has whole ones, so that attention needs no collective."""
    return math.lcm(kv_heads, mesh.shape["tp"])


def build_mesh(sizes: dict[str, int], devices: Sequence[jax.Device]) -> Mesh:
    shape = tuple(sizes.get(name, 1) for name in MESH_AXES)
    chosen = list(devices[: math.prod(shape)])
    # A whole slice is ordered along its physical links, with tp on the fastest. Part of one has no such map.
    if len(chosen) == len(devices):
        grid = mesh_utils.create_device_mesh(shape, chosen, allow_split_physical_axes=True)
    else:
        grid = np.array(chosen).reshape(shape)
    return _auto_mesh(grid)


def candidate_meshes(spec: ModelSpec, request: Mesh | str | None) -> list[Mesh]:
    """The mesh asked for or, by default, every mesh over all devices that suits the model, fastest first."""
    if request is None:
        return [build_mesh(sizes, jax.devices()) for sizes in _valid_sizes(spec, jax.device_count())]
    if not isinstance(request, Mesh | str):
        raise JaxLLMError(f"mesh must be a jax.sharding.Mesh or a string like 'dp=2,tp=4', not {request!r}.")
    sizes = _parse(request) if isinstance(request, str) else dict(request.shape)
    available = jax.device_count() if isinstance(request, str) else request.size
    if fault := _fault(spec, sizes, available):
        counts = sorted({min(math.prod(sizes.values()), available), available})
        working = [_spell(s) for count in counts for s in _valid_sizes(spec, count)[:5]]
        raise JaxLLMError(f"Mesh {_spell(sizes)} cannot work: {fault}. These can: {' | '.join(working)}.")
    return [build_mesh(sizes, jax.devices()) if isinstance(request, str) else _adopt(request)]


def describe_mesh(mesh: Mesh) -> str:
    return _spell(dict(mesh.shape))


def _auto_mesh(grid: np.ndarray) -> Mesh:
    return Mesh(grid, MESH_AXES, axis_types=(AxisType.Auto,) * len(MESH_AXES))


def _adopt(mesh: Mesh) -> Mesh:
    """A user's mesh with all three axes, as Auto: on Explicit ones gathers and constraints raise."""
    order = [mesh.axis_names.index(name) for name in MESH_AXES if name in mesh.axis_names]
    return _auto_mesh(mesh.devices.transpose(order).reshape([mesh.shape.get(name, 1) for name in MESH_AXES]))


def _parse(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]*)\s*", item)
        if not match or match[1] in sizes:
            raise JaxLLMError(f"Cannot read mesh {text!r}. Give dp, fsdp and tp at most once each, like 'dp=2,tp=4'.")
        sizes[match[1]] = int(match[2])
    return sizes


def _spell(sizes: dict[str, int]) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1 or name not in MESH_AXES) or "tp=1"


def _fault(spec: ModelSpec, sizes: dict[str, int], devices: int) -> str | None:
    if unknown := [name for name in sizes if name not in MESH_AXES]:
        return f"its axes must be among dp, fsdp and tp, and {unknown[0]!r} is not"
    if (needed := math.prod(sizes.values())) > devices:
        return f"it needs {needed} devices and JAX sees {devices}"
    tp, fsdp = sizes.get("tp", 1), sizes.get("fsdp", 1)
    for block, _ in spec.stacks:
        if block.attention.heads % tp:
            return f"tp={tp} does not divide the {block.attention.heads} query heads"
        if block.mlp_dim % tp:
            return f"tp={tp} does not divide the MLP width {block.mlp_dim}"
    if spec.dim % fsdp:
        return f"fsdp={fsdp} does not divide the model width {spec.dim}"
    return None


def _valid_sizes(spec: ModelSpec, devices: int) -> list[dict[str, int]]:
    """tp shortens every step, dp is free, and fsdp saves memory at the price of gathering weights."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    every = (
        {"dp": devices // (tp * fsdp), "fsdp": fsdp, "tp": tp}
        for tp in reversed(divisors)
        for fsdp in divisors
        if devices % (tp * fsdp) == 0
    )
    return [sizes for sizes in every if not _fault(spec, sizes, devices)]
