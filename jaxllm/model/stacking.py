"""A model's layers in another arrangement: stacked for the scan, or each with arrays of its own."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh

from jaxllm.kernels.matmul import as_array
from jaxllm.model.changes import without_sown
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import main_array, named_arrays, sharding_of, value_of
from jaxllm.spec import ModelSpec, split_path
from jaxllm.spec.lora import Update, stacked_updates


def shapes_of(model: Decoder) -> Decoder:
    """A copy with no values and nothing sown. Each weight is one plain shape, even a narrow or an adapted one."""
    model = without_sown(model)
    return model.with_values({path: _shape(node, model.backend.mesh) for path, node in named_arrays(model).items()})


def restacked(shapes: Decoder, spec: ModelSpec) -> Decoder:
    """A model without values, with its layers in the stacks of `spec`.

    It is returned as it is if it cannot be arranged so: if layers that would share a stack were edited differently,
    or if it holds one array in two places.
    """
    if shapes.spec.stacks == spec.stacks or len(jax.tree.leaves(shapes)) != len(named_arrays(shapes)):
        return shapes
    blocks = []
    for stack in spec.stacks:
        sources = [shapes.blocks[shapes.spec.place_of(layer)[0]] for layer in stack.layers]
        resized = [_with_layers(source, len(stack.layers)) for source in sources]
        if any(jax.tree.flatten(block) != jax.tree.flatten(resized[0]) for block in resized):
            return shapes
        blocks.append(resized[0])
    model = nnx.clone(shapes)
    model.blocks = nnx.List(blocks)
    vars(model)["spec"] = shapes.spec.stacked_like(spec)
    return model


def restacked_value(
    values: Mapping[str, Any], source: ModelSpec, target: ModelSpec, path: str, *, plain: bool = False
) -> Any:
    """The weight at `path` in the stacks of `target`, from `values`, which are in the stacks of `source`.

    With `plain` it is one array, whatever the form of each layer's.
    """
    read = as_array if plain else lambda value: value
    if (places := _places(source, target, path)) is None:
        return read(values[path])
    stacks = {own: read(values[own]) for own in dict(places)}

    def joined(*arrays: Any) -> Any:
        return jnp.concatenate([stack[entry : entry + 1] for stack, (_, entry) in zip(arrays, places, strict=True)])

    return jax.tree.map(joined, *(stacks[own] for own, _ in places))


def restacked_update(updates: Mapping[str, Update], source: ModelSpec, target: ModelSpec, path: str) -> Update | None:
    """As `restacked_value`, for adapters, which only some layers may have."""
    if (places := _places(source, target, path)) is None:
        return updates.get(path)
    return stacked_updates([jax.tree.map(itemgetter(entry), updates.get(own)) for own, entry in places])


def _places(source: ModelSpec, target: ModelSpec, path: str) -> list[tuple[str, int]] | None:
    """For each layer of the array at `path`, its path and entry in `source`. None if the array is the same there."""
    place, name = split_path(path)
    if place is None or source.stacks == target.stacks:
        return None
    return [(f"blocks.{own}.{name}", entry) for own, entry in map(source.place_of, target.stacks[place].layers)]


def _shape(node: Any, mesh: Mesh) -> Any:
    array = main_array(value_of(node))
    if isinstance(array, tuple | list | dict):  # as nnx.capture adds
        return jax.tree.map(lambda leaf: _shape(leaf, mesh), array)
    return jax.ShapeDtypeStruct(np.shape(array), jax.typeof(array).dtype, sharding=sharding_of(node, mesh))


def _with_layers(block: nnx.Module, count: int) -> Any:
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape[1:]), x.dtype, sharding=x.sharding), block)
