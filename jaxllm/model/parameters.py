"""Declaring a module's parameters, and finding them again. Their shapes are in `jaxllm.spec`."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.sharding import Mesh
from jax.typing import DTypeLike

from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.int8 import Quantized
from jaxllm.spec.parameter import Parameter, Parameters


def declare(*, indexed: bool = False) -> nnx.Param:
    """A parameter with no value yet.

    An `indexed` one may reach its module still stacked, for a kernel that picks what it needs from the stack.
    """
    return nnx.Param(None, indexed=indexed)


def give_shapes(module: nnx.Module, layouts: Parameters, mesh: Mesh, dtype: DTypeLike, *, int8: bool = False) -> None:
    """A shape, a dtype and a sharding for each parameter, which is enough to compile. A loader fills them."""

    def empty(layout: Parameter, dtype: DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(layout.shape, dtype, sharding=sharding_for(mesh, layout.shape, layout.axes))

    for path, parameter in named_parameters(module).items():
        if (layout := layouts[path]).quantizes and int8:
            parameter.set_value(Quantized(empty(layout, jnp.int8), empty(layout.scales, jnp.float32)))
        else:
            parameter.set_value(empty(layout, dtype))


def indexed_leaves(modules: Any, *, matrices: bool) -> list[bool]:
    """Whether each leaf of a tree of stacked modules was declared `indexed` or, with `matrices`, is one."""
    parameters = jax.tree.leaves(modules, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [x.indexed or (matrices and leaf.ndim == 3) for x in parameters for leaf in jax.tree.leaves(x)]


def named_parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """The module's own parameter objects, by paths such as `blocks.0.mlp.gate`."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}
