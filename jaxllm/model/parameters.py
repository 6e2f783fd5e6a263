"""One description of a parameter (shape and logical axes) drives sharding, loading and conversion."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.sharding import Axes


def declare(shape: tuple[int, ...], axes: Axes, *, indexed: bool = False) -> nnx.Param:
    """A parameter with no values yet. Matrices are [outputs, inputs], as PyTorch stores them.

    An `indexed` one may reach its module still stacked, for a kernel that picks what it needs from the stack.
    """
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes, indexed=indexed)


def indexed_leaves(modules: Any) -> list[bool]:
    """Whether each leaf of a tree of modules was declared `indexed`."""
    return [leaf.indexed for leaf in jax.tree.leaves(modules, is_leaf=lambda node: isinstance(node, nnx.Param))]


def named_parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """The module's own parameter objects, by paths such as `blocks.0.mlp.gate`."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}
