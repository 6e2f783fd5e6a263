"""The one tensor mapping that serves loading, converting and exporting."""

from collections import Counter
from collections.abc import Iterator

from checkpoints_convert.leaves import Leaf
from jaxllm.devices.mesh_rules import RULES
from jaxllm.families.description import Description, Tower

PREFIX = "params."


def tensor_mapping(description: Description | Tower) -> list[Leaf]:
    """A leaf for each parameter of the model, with the source tensors that fill it."""
    parameters = dict(description.spec.parameters)
    rows_taken: Counter[tuple[str, ...]] = Counter()
    leaves = []
    for path, tensors, stacked in _sources(description):
        if (parameter := parameters.pop(path, None)) is None:
            continue  # such as a tied head
        shape = parameter.shape
        split = [at for at, axis in enumerate(parameter.axes, int(stacked)) if "tp" in RULES[axis]]
        leaves.append(Leaf(PREFIX + path, shape, tensors, stacked, rows_taken[tensors], min(split, default=None)))
        rows_taken[tensors] += shape[-2] if len(parameter.axes) > 1 else 0
    assert not parameters, f"the family names no tensor for {list(parameters)}"
    return leaves


def _sources(description: Description | Tower) -> Iterator[tuple[str, tuple[str, ...], bool]]:
    for path, name in description.model_tensors.items():
        yield path, (name,), False
    for place, stack in enumerate(description.spec.stacks):
        for path, name in description.block_tensors.items():
            yield f"blocks.{place}.{path}", tuple(map(name.format, stack.layers)), True
