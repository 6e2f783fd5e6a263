"""Declaring a module's parameters, and finding them again. Their shapes are in `jaxllm.shapes`."""

from typing import Any

import jax
from flax import nnx


def declare(*, indexed: bool = False) -> nnx.Param:
    """A parameter with no value yet.

    An `indexed` one may reach its module still stacked, for a kernel that picks what it needs from the stack.
    """
    return nnx.Param(None, indexed=indexed)


def indexed_leaves(modules: Any) -> list[bool]:
    """Whether each leaf of a tree of modules was declared `indexed`."""
    parameters = jax.tree.leaves(modules, is_leaf=lambda node: isinstance(node, nnx.Param))
    return [parameter.indexed for parameter in parameters for _ in jax.tree.leaves(parameter)]


def named_parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """The module's own parameter objects, by paths such as `blocks.0.mlp.gate`."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}
