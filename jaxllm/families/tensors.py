"""How a family says which source tensor holds each parameter."""

from collections.abc import Mapping
from typing import NamedTuple


class Tensor(NamedTuple):
    """In `name`, "{layer}" stands for a layer's number, and "{expert}" for an expert's, if each has its own tensor.

    Parameters that name one tensor share out its outputs, in the order of their table.
    """

    name: str
    transposed: bool = False  # whether its matrices are stored as [inputs, outputs]
    interleaved: bool = False  # whether the parameters take turns with its outputs, instead of taking a run each


Table = dict[str, Tensor]  # by the parameter's path within its layer


def under(prefix: str, names: Mapping[str, str | Tensor]) -> Table:
    """The table of tensors whose names all begin with `prefix`."""
    tensors = {path: Tensor(name) if isinstance(name, str) else name for path, name in names.items()}
    return {path: tensor._replace(name=f"{prefix}.{tensor.name}") for path, tensor in tensors.items()}


def with_prefix_replaced(name: str, prefixes: Mapping[str, str]) -> str:
    """A prefix is one or more whole words of a dotted name."""
    for old, new in prefixes.items():
        if f"{name}.".startswith(f"{old}."):
            return new + name.removeprefix(old)
    return name
