"""The one table that says how every array is split, and which mesh sizes suit a model. It needs no JAX."""

import math
import re
from collections.abc import Mapping, Sequence

from jaxllm.errors import JaxLLMError
from jaxllm.spec import ModelSpec
from jaxllm.spec.parameter import Axes

MESH_AXES = ("dp", "fsdp", "tp")

# A logical axis, and the mesh axes that split it.
RULES: dict[str | None, tuple[str, ...]] = {
    "batch": ("dp", "fsdp"),
    "embed": ("fsdp",),  # of weights; activations keep this axis whole
    "heads": ("tp",),
    "mlp": ("tp",),
    "experts": ("tp",),
    "vocab": ("tp",),
    "time": ("tp",),  # of the residual stream, in a long prefill
    None: (),
}

Sizes = Mapping[str, int]  # of all three mesh axes


def mesh_axes(sizes: Sizes, axis: str | None, length: int) -> tuple[str, ...]:
    """The mesh axes that split a logical axis. One that does not divide `length` replicates instead."""
    used = []
    for name in RULES[axis]:
        if sizes[name] > 1 and length % sizes[name] == 0:
            used.append(name)
            length //= sizes[name]
    return tuple(used)


def shard_count(sizes: Sizes, axis: str | None, length: int) -> int:
    return math.prod(sizes[name] for name in mesh_axes(sizes, axis, length))


def batch_groups(sizes: Sizes) -> int:
    """The groups of devices that a batch can be split over."""
    return math.prod(sizes[name] for name in RULES["batch"])


def shard_items(sizes: Sizes, shape: Sequence[int], axes: Axes) -> int:
    """How many of an array's values one device holds."""
    parts = (shard_count(sizes, axis, length) for axis, length in zip(axes[::-1], shape[::-1], strict=False))
    return math.prod(shape) // math.prod(parts)


def valid_sizes(spec: ModelSpec, devices: int) -> list[Sizes]:
    """tp shortens every step, dp is free, and fsdp saves memory at the price of gathering weights."""
    divisors = [n for n in range(1, devices + 1) if devices % n == 0]
    every = (
        {"dp": devices // (tp * fsdp), "fsdp": fsdp, "tp": tp}
        for tp in reversed(divisors)
        for fsdp in divisors
        if devices % (tp * fsdp) == 0
    )
    return [sizes for sizes in every if not _fault(spec, sizes, devices)]


def checked_sizes(spec: ModelSpec, request: Sizes | str, devices: int) -> Sizes:
    """The sizes that a user gave, as a mapping or like "dp=2,tp=4", if the model can run on them."""
    sizes = dict.fromkeys(MESH_AXES, 1) | (_parse(request) if isinstance(request, str) else dict(request))
    if fault := _fault(spec, sizes, devices):
        counts = sorted({min(math.prod(sizes.values()), devices), devices})
        working = [spell_sizes(s) for count in counts for s in valid_sizes(spec, count)[:5]]
        raise JaxLLMError(f"Mesh {spell_sizes(sizes)} cannot work: {fault}. These can: {' | '.join(working)}.")
    return sizes


def spell_sizes(sizes: Sizes) -> str:
    return ",".join(f"{name}={size}" for name, size in sizes.items() if size > 1 or name not in MESH_AXES) or "tp=1"


def _parse(text: str) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for item in text.split(","):
        match = re.fullmatch(r"\s*(\w+)\s*=\s*([1-9][0-9]{0,17})\s*", item)
        if not match or match[1] in sizes:
            raise JaxLLMError(
                f"Cannot read mesh {text!r:.80}. Give dp, fsdp and tp at most once each, like 'dp=2,tp=4'."
            )
        sizes[match[1]] = int(match[2])
    return sizes


def _fault(spec: ModelSpec, sizes: Sizes, devices: int) -> str | None:
    if unknown := [name for name in sizes if name not in MESH_AXES]:
        return f"its axes must be among dp, fsdp and tp, and {unknown[0]!r} is not"
    if (needed := math.prod(sizes.values())) > devices:
        return f"it needs {needed} devices and there are {devices}"
    tp, fsdp = sizes["tp"], sizes["fsdp"]
    for block, _ in spec.stacks:
        for part in block.parts.values():
            if size := part.left_undivided(tp):
                return f"tp={tp} does not divide {size}"
    if spec.dim % fsdp:
        return f"fsdp={fsdp} does not divide the model width {spec.dim}"
    return None
