"""Experts for a few tokens, in plain XLA. Neither form sorts or loops, so a GPU never waits for the host."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.kernels.blockwise import product
from jaxllm.kernels.encoded import Encoded, product_as_sum
from jaxllm.kernels.expert_mlp import ExpertMLP, Stack
from jaxllm.kernels.matmul import widened_for


def chosen_experts(
    x: Float[Array, "tokens dim"], chosen: Int[Array, "tokens active"], mlp: ExpertMLP
) -> Float[Array, "tokens active dim"]:
    """Reads an expert once for each token that chose it."""

    def gathered(array: Array, *index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def multiply(inputs: Float[Array, "tokens #active inputs"], stack: Stack) -> Array:
        # XLA would copy the experts for a matrix product, but a plain sum reads them where they lie.
        rows = inputs[:, :, None].astype(jnp.float32)
        if isinstance(stack, Encoded):
            return product_as_sum(rows, stack, lambda array: gathered(array, mlp.layer, chosen))
        return (rows * gathered(stack, mlp.layer, chosen)).sum(axis=-1)

    return mlp(x[:, None], multiply, lambda vectors: gathered(vectors, chosen))


def all_experts(
    x: Float[Array, "tokens dim"], chosen: Int[Array, "tokens active"], mlp: ExpertMLP
) -> Float[Array, "tokens active dim"]:
    """Reads every expert once, and runs it on every token. That pays when the tokens choose nearly all of them."""

    def multiply(inputs: Float[Array, "tokens dim"] | Float[Array, "experts width tokens"], stack: Stack) -> Array:
        subscripts = "ewd,td->ewt" if inputs.ndim == 2 else "edw,ewt->edt"
        matrices = mlp.of_layer(stack)
        wide = widened_for(inputs, matrices) if isinstance(matrices, Encoded) else matrices.astype(x.dtype)
        return product(subscripts, wide, inputs)

    outputs = mlp(x, multiply, lambda vectors: vectors[..., None])
    return outputs[chosen, :, jnp.arange(len(x))[:, None]]
