"""Running each token through its chosen experts, at a cost that follows those alone.

A device holds some of the experts, or part of each, and the devices add up their results. For many tokens, a device
sorts their choices by expert, and multiplies each group of rows by that expert's matrices.
"""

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

from jaxllm.devices.expert_split import ExpertSplit, split_for
from jaxllm.kernels.backend import COSTLY, Backend, ExpertKernel
from jaxllm.kernels.choose import expert_kernel
from jaxllm.kernels.cpu_bfloat16 import layer_of
from jaxllm.kernels.expert_mlp import NO_BIASES, Combine, ExpertBiases, ExpertMLP, ExpertWeights, Stack
from jaxllm.kernels.experts_dense import all_experts, chosen_experts
from jaxllm.kernels.grouped_xla import Groups, rows_or_zeros
from jaxllm.kernels.matmul import partitioned
from jaxllm.kernels.quantized import Quantized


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
    """The sum of `share * down(combine(gate(x), up(x)))` over each token's experts. An expert of -1 adds nothing.

    A step with a cache gives the whole stack of `weights`, and any other pass gives one layer's.
    """
    *stacked, count, width, dim = weights.gate.shape
    split = split_for(backend.mesh.shape, chosen.shape, (count, width, dim), cached=bool(stacked))
    by_expert, by_width = split.by_expert, split.by_width
    if stacked and split.gathers_weights:  # only one layer's
        weights, stacked = jax.tree.map(lambda stack: layer_of(stack, layer, backend), weights), []
    if not stacked:
        weights, layer = jax.tree.map(lambda weight: weight[None], weights), jnp.zeros_like(layer)
    kernel = expert_kernel(backend, split.tokens, chosen.shape[2], (count, split.width, split.dim), weights, x.dtype)
    # A GPU's kernels take an expert's inputs as they are. And the row sums of int8 codes are those of whole rows.
    if backend.platform == "gpu" or by_width or split.by_dim:
        backend = backend.without({"fp8", "int8"})
    if kernel != "mosaic":
        backend = backend.without({"dequant"})
    run = {"chosen": chosen_experts, "all": all_experts}.get(kernel)

    def on_device(
        x: Array, chosen: Array, shares: Array, layer: Array, weights: ExpertWeights, biases: ExpertBiases
    ) -> Array:
        if by_width and biases.down is not None:  # the sum over the devices must hold it once
            biases = biases._replace(down=jnp.where(lax.axis_index(by_width) == 0, biases.down, 0))
        mlp = ExpertMLP(weights, biases, layer, combine, split.by_dim)
        own = chosen.reshape(split.tokens, -1) - (lax.axis_index(by_expert) * split.experts if by_expert else 0)
        is_here = (own >= 0) & (own < split.experts)
        inputs = x.reshape(split.tokens, -1)
        if run:
            outputs = jnp.where(is_here[..., None], run(inputs, jnp.where(is_here, own, 0), mlp), 0)
        else:
            grouped = partial(_grouped_linear, _grouped_kernels(kernel), backend, own.size / count)
            outputs = _in_groups(inputs, jnp.where(is_here, own, split.experts), mlp, grouped)
        mixed = (outputs.reshape(*chosen.shape, -1) * shares[..., None]).sum(axis=2)
        return lax.psum(mixed.astype(x.dtype), by_expert + by_width)

    rows, stream = PartitionSpec(split.by_row), PartitionSpec(split.by_row, None, split.by_dim)
    specs = (stream, rows, rows, PartitionSpec(), *_partitions(weights, split))
    sharded = jax.shard_map(on_device, mesh=backend.mesh, in_specs=specs, out_specs=stream, check_vma=False)
    return sharded(x, chosen, shares, layer, weights, biases)


def _partitions(weights: ExpertWeights, split: ExpertSplit) -> tuple[Any, ...]:
    """How the weights and the biases are split. A bias follows its matrix's outputs."""
    by_expert, by_width, by_dim = split.by_expert, split.by_width, split.by_dim
    gate = partitioned(weights.gate, (None, by_expert, by_width, by_dim))
    up = partitioned(weights.up, (None, by_expert, by_width, by_dim))
    down = partitioned(weights.down, (None, by_expert, by_dim, by_width))
    inward_bias = PartitionSpec(by_expert, by_width)
    biases: Any = (inward_bias, inward_bias, PartitionSpec(by_expert, by_dim))
    return ExpertWeights(gate, up, down), ExpertBiases(*biases)


def _in_groups(
    x: Float[Array, "tokens dim"],
    chosen: Int[Array, "tokens active"],
    mlp: ExpertMLP,
    grouped: Callable[[Groups, Array, Stack], Array],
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
    stack: Float[Array, "stack experts outputs inputs"] | Quantized,
) -> Float[Array, "rows outputs"]:
    return kernels.product(x, stack, groups, mean_size, backend, backward=False)


def _forward(kernels: ModuleType, backend: Backend, mean_size: float, *inputs: Any) -> tuple[Array, tuple[Any, ...]]:
    return checkpoint_name(_grouped_linear(kernels, backend, mean_size, *inputs), COSTLY), inputs


# The kernels' loops end at run time, which JAX cannot reverse by itself.
def _backward(
    kernels: ModuleType, backend: Backend, mean_size: float, inputs: tuple[Groups, Array, Stack], cotangent: Array
) -> tuple[None, Array, Array | None]:
    groups, x, stack = inputs
    of_x = kernels.product(cotangent, stack, groups, mean_size, backend, backward=True)
    if isinstance(stack, Quantized):  # what is quantized is never trained
        return None, of_x, None
    of_layer = kernels.outer_products(cotangent, x, groups.sizes, mean_size, backend).astype(stack.dtype)
    of_stack = of_layer[None] if len(stack) == 1 else jnp.zeros_like(stack).at[groups.layer].set(of_layer)
    return None, of_x, of_stack


_grouped_linear.defvjp(_forward, _backward)
