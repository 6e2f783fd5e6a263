"""Experts for a few tokens, in plain XLA. Neither form sorts or loops, so a GPU never waits for the host."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import product
from jaxllm.kernels.int8 import Quantized

Combine = Callable[[Array, Array], Array]


def chosen_experts(
    x: Float[Array, "tokens dim"],
    chosen: Int[Array, "tokens active"],
    weights: Any,
    layer: Int[Array, ""],
    combine: Combine,
) -> Float[Array, "tokens active dim"]:
    """Reads an expert once for each token that chose it."""

    def picked(stack: Array) -> Array:
        return stack.at[layer, chosen].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def linear(inputs: Float[Array, "tokens #active inputs"], weight: Array | Quantized) -> Array:
        if isinstance(weight, Quantized):
            return linear(inputs, weight.values) * picked(weight.scales)
        # XLA would copy the experts for a matrix product, but a plain sum reads them where they lie.
        return (inputs[:, :, None].astype(jnp.float32) * picked(weight)).sum(axis=-1)

    gate, up = (linear(x[:, None], weight).astype(x.dtype) for weight in (weights.gate, weights.up))
    return linear(combine(gate, up), weights.down).astype(x.dtype)


def all_experts(
    x: Float[Array, "tokens dim"],
    chosen: Int[Array, "tokens active"],
    weights: Any,
    layer: Int[Array, ""],
    combine: Combine,
) -> Float[Array, "tokens active dim"]:
    """Reads every expert once, and runs it on every token. That pays when the tokens choose nearly all of them."""

    def of_layer(stack: Array) -> Array:
        return stack[0 if len(stack) == 1 else layer]

    def linear(subscripts: str, inputs: Array, weight: Array | Quantized) -> Array:
        if isinstance(weight, Quantized):
            return linear(subscripts, inputs, weight.values) * of_layer(weight.scales)[..., None]
        return product(subscripts, of_layer(weight).astype(x.dtype), inputs)

    gate, up = (linear("ewd,td->ewt", x, weight).astype(x.dtype) for weight in (weights.gate, weights.up))
    outputs = linear("edw,ewt->edt", combine(gate, up), weights.down).astype(x.dtype)
    return outputs[chosen, :, jnp.arange(len(x))[:, None]]
