"""One description of a parameter (shape and logical axes) drives sharding, loading and conversion."""

import jax
import jax.numpy as jnp
from flax import nnx

from jaxllm.sharding import Axes


def declare(shape: tuple[int, ...], axes: Axes) -> nnx.Param:
    """A parameter with no values yet. Matrices are [outputs, inputs], as PyTorch stores them."""
    return nnx.Param(jax.ShapeDtypeStruct(shape, jnp.float32), axes=axes)


def named_parameters(module: nnx.Module) -> dict[str, nnx.Param]:
    """The module's own parameter objects, by paths such as `blocks.0.mlp.gate`."""
    nodes = nnx.iter_graph(module)
    return {".".join(map(str, path)): node for path, node in nodes if isinstance(node, nnx.Param)}
