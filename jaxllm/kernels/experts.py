"""Running each token through its chosen experts, at a cost that follows those alone.

A device holds some of the experts, and the devices add up their results. For many tokens, it sorts their choices by
expert, and multiplies each group of rows by that expert's matrices.
"""

from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxllm.devices.mesh_rules import mesh_axes, shard_count
from jaxllm.kernels.backend import COSTLY, Backend, ExpertKernel
from jaxllm.kernels.choose import expert_kernel
from jaxllm.kernels.experts_dense import Combine, all_experts, chosen_experts
from jaxllm.kernels.grouped_xla import Groups
from jaxllm.kernels.int8 import Quantized


class ExpertWeights(NamedTuple):
    """The weights of one layer, or of a whole stack of them, which is then read in place."""

    gate: Float[Array, "*stack experts width dim"] | Quantized
    up: Float[Array, "*stack experts width dim"] | Quantized
    down: Float[Array, "*stack experts dim width"] | Quantized


def mix_experts(
    x: Float[Array, "batch time dim"],
    chosen: Int[Array, "batch time active"],
    shares: Float[Array, "batch time active"],
    weights: ExpertWeights,
    layer: Int[Array, ""],
    combine: Combine,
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

    tokens = x.shape[0] * x.shape[1] // shard_count(mesh.shape, "batch", len(x))
    kernel = expert_kernel(backend, tokens, chosen.shape[2], jax.tree.leaves(weights)[0])
    run = {"chosen": chosen_experts, "all": all_experts}.get(kernel)

    def on_device(x: Array, chosen: Array, shares: Array, weights: ExpertWeights, layer: Array) -> Array:
        held = jax.tree.leaves(weights)[0].shape[1]
        own = chosen.reshape(tokens, -1) - (lax.axis_index(holders) * held if holders else 0)
        is_here = (own >= 0) & (own < held)
        inputs = x.reshape(tokens, -1)
        if run:
            outputs = jnp.where(is_here[..., None], run(inputs, jnp.where(is_here, own, 0), weights, layer, combine), 0)
        else:
            grouped = partial(_grouped_linear, _grouped_kernels(kernel), backend, own.size / count)
            outputs = _in_groups(inputs, jnp.where(is_here, own, held), weights, layer, combine, grouped)
        mixed = (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(axis=2)
        return lax.psum(mixed.astype(x.dtype), holders)

    specs = (rows, rows, rows, PartitionSpec(None, holders or None), PartitionSpec())
    sharded = jax.shard_map(on_device, mesh=mesh, in_specs=specs, out_specs=rows, check_vma=False)
    return sharded(x, chosen, shares, weights, layer)


def _in_groups(
    x: Float[Array, "tokens dim"],
    chosen: Int[Array, "tokens active"],
    weights: ExpertWeights,
    layer: Int[Array, ""],
    combine: Combine,
    grouped: Callable[[Groups, Array, Array], Array],
) -> Float[Array, "tokens active dim"]:
    """A choice past the last expert sorts last, in no group, and gets zeros."""
    held, choices = jax.tree.leaves(weights)[0].shape[1], chosen.ravel()
    order = jnp.argsort(choices)
    groups = Groups((choices[:, None] == jnp.arange(held)).sum(axis=0, dtype=jnp.int32), layer)

    def product(rows: Array, weight: Array | Quantized) -> Array:
        if not isinstance(weight, Quantized):
            return grouped(groups, rows, weight)
        scales = weight.scales[layer, jnp.minimum(choices[order], held - 1)]
        return (grouped(groups, rows, weight.values) * scales).astype(rows.dtype)

    inputs = x[order // chosen.shape[1]]
    outputs = product(combine(product(inputs, weights.gate), product(inputs, weights.up)), weights.down)
    return outputs[jnp.argsort(order)].reshape(*chosen.shape, -1)


def _grouped_kernels(kernel: ExpertKernel) -> ModuleType:
    return import_module(f"jaxllm.kernels.grouped_{kernel}")  # only now, since Pallas is slow to import


@partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _grouped_linear(
    kernels: ModuleType,
    backend: Backend,
    mean_size: float,
    groups: Groups,
    x: Float[Array, "rows inputs"],
    stack: Float[Array, "stack experts outputs inputs"],
) -> Float[Array, "rows outputs"]:
    return kernels.product(x, stack, groups, mean_size, backend, backward=False)


def _forward(kernels: ModuleType, backend: Backend, mean_size: float, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return checkpoint_name(_grouped_linear(kernels, backend, mean_size, *inputs), COSTLY), inputs


# The kernels' loops end at run time, which JAX cannot reverse by itself.
def _backward(
    kernels: ModuleType, backend: Backend, mean_size: float, inputs: tuple[Groups, Array, Array], cotangent: Array
) -> tuple[None, Array, Array]:
    groups, x, stack = inputs
    of_layer = kernels.outer_products(cotangent, x, groups.sizes, mean_size, backend).astype(stack.dtype)
    of_stack = of_layer[None] if len(stack) == 1 else jnp.zeros_like(stack).at[groups.layer].set(of_layer)
    return None, kernels.product(cotangent, stack, groups, mean_size, backend, backward=True), of_stack


_grouped_linear.defvjp(_forward, _backward)
