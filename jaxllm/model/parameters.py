"""Giving a module the parameters that a spec declares, and finding its arrays again by path."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from jaxllm.devices.quantized_shapes import quantized_shapes
from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.low_rank import base_of
from jaxllm.kernels.matmul import CompositeWeight
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.module import is_stock
from jaxllm.spec import split_path
from jaxllm.spec.parameter import ZEROS, Parameter, Parameters, Uniform

Module = TypeVar("Module", bound=nnx.Module)


class Declared(NamedTuple):
    """The rest of a declaration. It is one entry of the metadata, since each entry slows every call of a `jit`."""

    name: str  # its path within its block or model, which an edit that moves it does not change
    init: Uniform
    quantizes: bool
    indexed: bool
    narrows: bool


_UNDECLARED = Declared("", ZEROS, quantizes=False, indexed=False, narrows=True)
_NATIVE_DTYPES = (jnp.float32, jnp.bfloat16, jnp.int8, jnp.uint8, jnp.int32)


def declare(module: nnx.Module, declared: Parameters, mesh: Mesh, dtype: DTypeLike) -> None:
    """Each parameter gets a shape, a dtype and a sharding, which is enough to compile. A loader gives it values."""
    for path, parameter in declared.items():
        _, name = split_path(path)
        variable = nnx.Param(
            without_values(parameter, mesh, dtype),
            kind=parameter.kind,
            axes=parameter.axes,
            declared=Declared(name, parameter.init, parameter.quantizes, parameter.indexed, parameter.narrows),
            out_sharding=partition(parameter, mesh),  # for NNX's own tools
            eager_sharding=False,  # since there are no values to move yet
        )
        setattr(*owner_and_name(module, path), variable)


def without_values(parameter: Parameter, mesh: Mesh, dtype: DTypeLike) -> Any:
    def empty(shape: tuple[int, ...], own: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, own, sharding=sharding_for(mesh, shape, parameter.axes))

    if (form := parameter.form) and (shapes := quantized_shapes(parameter, mesh.shape)):
        arrays = {name: empty(shape, form.held_dtypes[name]) for name, shape in shapes.items()}
        return Quantized.holding(form, **arrays, axes=parameter.axes)
    return empty(parameter.shape, held_dtype(parameter, dtype))


def held_dtype(parameter: Parameter, model_dtype: DTypeLike) -> jnp.dtype:
    return jnp.dtype(model_dtype if parameter.narrows else jnp.float32)


def partition(parameter: Parameter, mesh: Mesh) -> tuple[Any, ...]:
    """The mesh axes that split each dimension."""
    return tuple(sharding_for(mesh, parameter.shape, parameter.axes).spec)


def declaration(variable: nnx.Variable) -> Parameter:
    """Reads a declaration back from the metadata, of which a user's own parameter may have only some."""
    metadata = variable.get_metadata()
    _, *rest = metadata.get("declared", _UNDECLARED)
    shape = np.shape(main_array(variable.get_value()))
    return Parameter(shape, tuple(metadata.get("axes", ())), metadata.get("kind", "other"), *rest)


def is_declared(node: object) -> bool:
    """Whether it is a parameter that a spec declared, and not one that a user added."""
    return isinstance(node, nnx.Param) and "declared" in node.get_metadata()


def is_trainable(node: object) -> bool:
    if not isinstance(node, nnx.Param) or declaration(node).kind == "constant":
        return False
    return jnp.issubdtype(main_array(node.get_value()).dtype, jnp.floating)


def main_array(value: Any) -> Any:
    """The array that has the weight's shape. A quantized weight has none, and gives one without values."""
    base = base_of(value)
    return jax.ShapeDtypeStruct(base.shape, jnp.float32) if isinstance(base, Quantized) else base


def sharding_of(node: Any, mesh: Mesh) -> NamedSharding:
    """Where an array belongs: as its axes say, or else where the user put it on this mesh, or else on every device."""
    array = main_array(value_of(node))
    if isinstance(node, nnx.Variable) and "axes" in node.get_metadata():
        return sharding_for(mesh, np.shape(array), declaration(node).axes)
    own = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if isinstance(own, NamedSharding) and own.mesh == mesh:
        return own
    return sharding_for(mesh, np.shape(array))


def shardings_like(weight: CompositeWeight, sharding: NamedSharding) -> Any:
    """The sharding of each array of a weight that is split so as a whole."""
    return jax.tree.map(lambda spec: NamedSharding(sharding.mesh, spec), weight.partitioned([*sharding.spec]))


def named_arrays(module: nnx.Module) -> dict[str, Any]:
    """The module's own variables and bare arrays, by paths such as `blocks.0.mlp.gate`. A shared one appears once."""
    return dict(_flattened(nnx.state(module), ""))


def _flattened(state: Mapping[Any, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    """NNX's own flattening sorts the keys, and fails on those that nnx.capture adds to a list."""
    for key, node in state.items():
        if isinstance(node, nnx.State):
            yield from _flattened(node, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", node


def named_parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    return {path: node for path, node in named_arrays(module).items() if isinstance(node, nnx.Param)}


def value_of(node: Any) -> Any:
    return node.get_value() if isinstance(node, nnx.Variable) else node


def flat_arrays(values: Mapping[str, Any]) -> dict[str, Any]:
    """The same values, with each part of a composite weight under a path of its own, such as `mlp.gate.scales`."""
    leaves = jax.tree.leaves_with_path(dict(values))
    return {jax.tree_util.keystr(path, simple=True, separator="."): array for path, array in leaves}


def with_values(module: Module, values: Mapping[str, Any]) -> Module:
    """A copy of the module, edits and all, that holds `values` at their paths and shares its other arrays."""
    copy = nnx.clone(module)
    for path, node in named_arrays(copy).items():
        if path in values:
            assign(copy, path, node, values[path])
    return copy


def assign(module: nnx.Module, path: str, old: Any, value: Any) -> None:
    """Puts a value into the variable at a path, or in the place of the bare array there."""
    if isinstance(old, nnx.Variable):
        old.set_value(value)
        return
    owner, name = owner_and_name(module, path)
    if isinstance(owner, list | nnx.List):
        owner[int(name)] = value
    elif isinstance(owner, dict):
        owner[name] = value
    else:
        setattr(owner, name, value)


def in_place_leaves(stacks: Any, *, matrices: bool) -> list[bool]:
    """Whether each leaf of some stacked modules may reach its kernel unsliced: if it is `indexed`, or a matrix.

    A user's module never gets such a leaf, since it expects plain arrays.
    """

    def is_leaf(node: object) -> bool:
        return isinstance(node, nnx.Variable) or (isinstance(node, nnx.Module) and not is_stock(node))

    flags = []
    for node in jax.tree.leaves(stacks, is_leaf=is_leaf):
        may_be_native = matrices and is_declared(node) and node.kind != "bias"  # experts' biases have three axes too
        for leaf in jax.tree.leaves(node):
            native = may_be_native and np.ndim(leaf) == 3 and leaf.dtype in _NATIVE_DTYPES
            flags.append(is_declared(node) and (node.declared.indexed or native))
    return flags


def joined(path: Sequence[Any]) -> str:
    return ".".join(map(str, path))


def owner_and_name(module: nnx.Module, path: str) -> tuple[Any, str]:
    """The object that has the last attribute of a path, and that attribute's name."""
    *steps, name = path.split(".")
    owner: Any = module
    for step in steps:
        if isinstance(owner, Sequence | nnx.List):
            owner = owner[int(step)]
        else:
            owner = owner[step] if isinstance(owner, dict) else getattr(owner, step)
    return owner, name
