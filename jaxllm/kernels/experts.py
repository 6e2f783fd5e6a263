"""Running each token through its chosen experts, at a cost that follows those alone.

A device holds some of the experts, or part of each, and the devices add up their results. For many tokens, a device
sorts their choices by expert, and multiplies each group of rows by that expert's matrices.

fsdp splits every matrix along the model's width. A pass without a cache gathers one layer's experts, since it has many
tokens. A step with a cache has few, so it leaves the experts where they are, and splits its tokens in the same way.
"""

import math
from collections.abc import Callable
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Int

from jaxllm.devices.mesh_rules import mesh_axes
from jaxllm.kernels.backend import COSTLY, Backend, ExpertKernel
from jaxllm.kernels.choose import expert_kernel
from jaxllm.kernels.expert_mlp import NO_BIASES, Combine, ExpertBiases, ExpertMLP, ExpertWeights
from jaxllm.kernels.experts_dense import all_experts, chosen_experts
from jaxllm.kernels.grouped_xla import Groups, rows_or_zeros
from jaxllm.spec.feed_forward import expert_axes

MeshAxes = tuple[str, ...]


def mix_experts(
    x: Float[Array, "batch time dim"],
    chosen: Int[Array, "batch time active"],
    shares: Float[Array, "batch time active"],
    weights: ExpertWeights,
    layer: Int[Array, ""],
    combine: Combine,
    backend: Backend,
    biases: ExpertBiases = NO_BIASES,
) -> Float[Array, "batch time dim"]:
    """The sum of `share * down(combine(gate(x), up(x)))` over each token's experts. An expert of -1 adds nothing."""
    gate = jax.tree.leaves(weights)[0]
    *stacked, count, width, dim = gate.shape
    if not stacked:
        weights, layer = jax.tree.map(lambda weight: weight[None], weights), jnp.zeros_like(layer)
    sizes = backend.mesh.shape
    experts_axis, width_axis = expert_axes(width, dim)
    by_expert = mesh_axes(sizes, experts_axis, count)
    by_width = mesh_axes(sizes, width_axis, width)
    by_dim = mesh_axes(sizes, "embed", dim) if stacked else ()
    by_row = tuple(axis for axis in mesh_axes(sizes, "batch", len(x)) if axis not in by_dim)

    def held(length: int, axes: MeshAxes) -> int:
        return length // math.prod(sizes[axis] for axis in axes)

    tokens = held(len(x), by_row) * x.shape[1]
    shape = (count, held(width, by_width), held(dim, by_dim))
    kernel = expert_kernel(backend, tokens, chosen.shape[2], shape, gate.dtype)
    run = {"chosen": chosen_experts, "all": all_experts}.get(kernel)

    def on_device(
        x: Array, chosen: Array, shares: Array, layer: Array, weights: ExpertWeights, biases: ExpertBiases
    ) -> Array:
        if by_width and biases.down is not None:  # the sum over the devices must hold it once
            biases = biases._replace(down=jnp.where(lax.axis_index(by_width) == 0, biases.down, 0))
        mlp = ExpertMLP(weights, biases, layer, combine, by_dim)
        own_count = held(count, by_expert)
        own = chosen.reshape(tokens, -1) - (lax.axis_index(by_expert) * own_count if by_expert else 0)
        is_here = (own >= 0) & (own < own_count)
        inputs = x.reshape(tokens, -1)
        if run:
            outputs = jnp.where(is_here[..., None], run(inputs, jnp.where(is_here, own, 0), mlp), 0)
        else:
            grouped = partial(_grouped_linear, _grouped_kernels(kernel), backend, own.size / count)
            outputs = _in_groups(inputs, jnp.where(is_here, own, own_count), mlp, grouped)
        mixed = (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(axis=2)
        return lax.psum(mixed.astype(x.dtype), by_expert + by_width)

    rows, stream = PartitionSpec(by_row), PartitionSpec(by_row, None, by_dim)
    specs = (stream, rows, rows, PartitionSpec(), *_partitions(weights, by_expert, by_width, by_dim))
    sharded = jax.shard_map(on_device, mesh=backend.mesh, in_specs=specs, out_specs=stream, check_vma=False)
    return sharded(x, chosen, shares, layer, weights, biases)


def _partitions(weights: ExpertWeights, by_expert: MeshAxes, by_width: MeshAxes, by_dim: MeshAxes) -> tuple[Any, ...]:
    """How the weights and the biases are split. Biases, and the scales of int8, follow their matrix's outputs."""

    def of_matrix(matrix: Any, *axes: MeshAxes) -> Any:
        return jax.tree.map(lambda array: PartitionSpec(None, *axes[: array.ndim - 1]), matrix)

    inward = of_matrix(weights.gate, by_expert, by_width, by_dim)
    outward = of_matrix(weights.down, by_expert, by_dim, by_width)
    inward_bias = PartitionSpec(by_expert, by_width)
    biases: Any = (inward_bias, inward_bias, PartitionSpec(by_expert, by_dim))
    return ExpertWeights(inward, inward, outward), ExpertBiases(*biases)


def _in_groups(
    x: Float[Array, "tokens dim"],
    chosen: Int[Array, "tokens active"],
    mlp: ExpertMLP,
    grouped: Callable[[Groups, Array, Array], Array],
) -> Float[Array, "tokens active dim"]:
    """A choice past the last expert sorts last, in no group, and gets zeros."""
    held, choices = jax.tree.leaves(mlp.weights)[0].shape[1], chosen.ravel()
    order = jnp.argsort(choices)
    groups = Groups((choices[:, None] == jnp.arange(held)).sum(axis=0, dtype=jnp.int32), mlp.layer)
    inputs = x[order // chosen.shape[1]]
    outputs = mlp(inputs, partial(grouped, groups), lambda vectors: rows_or_zeros(vectors, choices[order]))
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
