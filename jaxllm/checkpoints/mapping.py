"""The one tensor mapping that serves loading, converting and exporting."""

import re
from collections.abc import Iterator
from functools import lru_cache

from checkpoints_convert.leaves import Leaf
from checkpoints_convert.views import View
from jaxllm.devices.mesh_rules import RULES
from jaxllm.families.description import Description, Tower
from jaxllm.families.tensors import Table, Tensor
from jaxllm.spec.parameter import Parameter, Parameters

PREFIX = "params."


def tensor_mapping(description: Description | Tower) -> list[Leaf]:
    """A leaf for each parameter of the model, with the source tensors that fill it."""
    parameters = description.spec.parameters
    leaves = [
        Leaf(PREFIX + path, parameters[path].shape, (name,), sharded_axis=_sharded_axis(parameters[path]))
        for path, name in description.model_tensors.items()
        if path in parameters  # a tied head is not
    ]
    for place, (_, layers) in enumerate(description.spec.stacks):
        table = description.layer_tensors[layers[0]]
        assert all(description.layer_tensors[layer] == table for layer in layers), f"layers {layers} need one table"
        leaves += _leaves_of_stack({f"blocks.{place}.{path}": x for path, x in table.items()}, parameters, layers)
    unnamed = parameters.keys() - {leaf.path.removeprefix(PREFIX) for leaf in leaves}
    assert not unnamed, f"the family names no tensor for {sorted(unnamed)}"
    return leaves


def leaves_by_path(description: Description | Tower) -> dict[str, Leaf]:
    """The leaves of `tensor_mapping`, by the paths of their parameters."""
    return {leaf.path.removeprefix(PREFIX): leaf for leaf in tensor_mapping(description)}


def wide_endings(description: Description) -> tuple[str, ...]:
    """How the names end of the tensors that are never narrowed. That also finds those of a layer that is carried."""
    leaves = leaves_by_path(description)
    names = (
        leaves[path].tensors[0] for path, parameter in description.spec.parameters.items() if not parameter.narrows
    )
    return tuple(re.split(r"\.\d+\.", name)[-1] for name in names)


def _leaves_of_stack(table: Table, parameters: Parameters, layers: range) -> Iterator[Leaf]:
    table = {path: tensor for path, tensor in table.items() if path in parameters}
    for path, tensor in table.items():
        parameter = parameters[path]
        by_expert = "{expert}" in tensor.name
        assert not by_expert or parameter.indexed, f"{path} has no axis of experts"
        names = _names(tensor.name, layers, experts=parameter.shape[1] if by_expert else 1)
        sharers = {other: parameters[other] for other in table if table[other].name == tensor.name}
        assert all(table[other] == tensor for other in sharers), f"{tensor.name} is described in two ways"
        view = _view(path, tensor, sharers)
        yield Leaf(PREFIX + path, parameter.shape, names, 2 if by_expert else 1, view, _sharded_axis(parameter))


@lru_cache(maxsize=4096)
def _names(pattern: str, layers: range, experts: int) -> tuple[str, ...]:
    """Readers compare leaves for each block. That is quick if equal leaves share this tuple, of up to thousands."""
    return tuple(pattern.format(layer=layer, expert=expert) for layer in layers for expert in range(experts))


def _view(path: str, tensor: Tensor, sharers: Parameters) -> View:
    """Where the parameter at `path` lies in a tensor whose outputs `sharers` share out. Together they fill it."""
    parameter = sharers[path]
    # An adapter is merged into a run of its tensor's rows, which is also all that PEFT's format can say.
    is_rows = not (tensor.transposed or tensor.interleaved)
    assert is_rows or not parameter.adaptable, f"{path} can have an adapter, so it must be a run of rows"
    axis = -2 if parameter.kind == "matrix" else -1
    outputs = [other.shape[axis] for other in sharers.values()]
    place = list(sharers).index(path)
    if tensor.interleaved:
        assert len(set(outputs)) == 1, f"{list(sharers)} cannot take turns, since their sizes differ"
        return View(axis, place, len(sharers), tensor.transposed)
    return View(axis, sum(outputs[:place]), 1, tensor.transposed)


def _sharded_axis(parameter: Parameter) -> int | None:
    """The first axis that tp splits."""
    first = len(parameter.shape) - len(parameter.axes)
    return next((at for at, axis in enumerate(parameter.axes, first) if "tp" in RULES[axis]), None)
