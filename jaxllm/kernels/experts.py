"""Running each token through its chosen experts, at a cost that follows those alone.

A device holds some of the experts. It sorts its tokens' choices by expert, multiplies each group of rows by that
expert's matrices, and the devices add up their results.
"""

from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxllm.kernels import grouped_xla
from jaxllm.kernels.backend import COSTLY, Backend
from jaxllm.kernels.grouped_xla import Groups
from jaxllm.kernels.int8 import Quantized
from jaxllm.mesh_rules import mesh_axes


class ExpertWeights(NamedTuple):
    """Of one layer, or of a whole stack of them, which is then read in place."""

    gate: Float[Array, "*stack experts width dim"] | Quantized
    up: Float[Array, "*stack experts width dim"] | Quantized
    down: Float[Array, "*stack experts dim width"] | Quantized


def mix_experts(
    x: Float[Array, "batch time dim"],
    chosen: Int[Array, "batch time active"],
    shares: Float[Array, "batch time active"],
    weights: ExpertWeights,
    layer: Int[Array, ""],
    combine: Callable[[Array, Array], Array],
    backend: Backend,
) -> Float[Array, "batch time dim"]:
    """The sum of `share * down(combine(gate(x), up(x)))` over each token's experts. An expert of -1 adds nothing."""
    *stacked, count, _, _ = jax.tree.leaves(weights)[0].shape
    if not stacked:
        weights, layer = jax.tree.map(lambda weight: weight[None], weights), jnp.zeros_like(layer)
    mesh = backend.mesh
    holders, rows = (
        mesh_axes(mesh.shape, "experts", count),
        PartitionSpec(mesh_axes(mesh.shape, "batch", len(x)) or None),
    )

    def on_device(x: Array, chosen: Array, shares: Array, weights: ExpertWeights, layer: Array) -> Array:
        held, active = jax.tree.leaves(weights)[0].shape[1], chosen.shape[-1]
        own = chosen.ravel() - (lax.axis_index(holders) * held if holders else 0)
        own = jnp.where((own >= 0) & (own < held), own, held)  # the others sort last, in no group
        order = jnp.argsort(own)
        sizes = (own[:, None] == jnp.arange(held)).sum(axis=0, dtype=jnp.int32)
        grouped = partial(_grouped_linear, backend, len(own) / count, Groups(sizes, layer))

        def product(rows: Array, weight: Array | Quantized) -> Array:
            if not isinstance(weight, Quantized):
                return grouped(rows, weight)
            scales = weight.scales[layer, jnp.minimum(own[order], held - 1)]
            return (grouped(rows, weight.values) * scales).astype(rows.dtype)

        inputs = x.reshape(-1, x.shape[-1])[order // active]
        outputs = product(combine(product(inputs, weights.gate), product(inputs, weights.up)), weights.down)
        unsorted = outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)
        return lax.psum((unsorted * shares[..., None]).sum(axis=2).astype(x.dtype), holders)

    specs = (rows, rows, rows, PartitionSpec(None, holders or None), PartitionSpec())
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return sharded(x, chosen, shares, weights, layer)


def _kernels(backend: Backend) -> ModuleType:
    if backend.experts == "xla":
        return grouped_xla
    from jaxllm.kernels import grouped_megablox  # slow to import

    return grouped_megablox


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _grouped_linear(
    backend: Backend,
    mean_size: float,
    groups: Groups,
    x: Float[Array, "rows inputs"],
    stack: Float[Array, "stack experts outputs inputs"],
) -> Float[Array, "rows outputs"]:
    return _kernels(backend).product(x, stack, groups, mean_size, backend, backward=False)


def _forward(backend: Backend, mean_size: float, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return checkpoint_name(_grouped_linear(backend, mean_size, *inputs), COSTLY), inputs


# The kernels' loops end at run time, which JAX cannot reverse by itself.
def _backward(
    backend: Backend, mean_size: float, inputs: tuple[Groups, Array, Array], cotangent: Array
) -> tuple[None, Array, Array]:
    (groups, x, stack), kernels = inputs, _kernels(backend)
    of_layer = kernels.outer_products(cotangent, x, groups.sizes, mean_size, backend).astype(stack.dtype)
    of_stack = of_layer[None] if len(stack) == 1 else jnp.zeros_like(stack).at[groups.layer].set(of_layer)
    return None, kernels.product(cotangent, stack, groups, mean_size, backend, backward=True), of_stack


_grouped_linear.defvjp(_forward, _backward)
