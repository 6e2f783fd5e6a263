"""Experts for a few tokens, in plain XLA. Neither form sorts or loops, so a GPU never waits for the host."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from jaxllm.kernels.blockwise import product
from jaxllm.kernels.expert_mlp import ExpertMLP, Stack
from jaxllm.kernels.matmul import as_array
from jaxllm.kernels.quantized import Quantized
from jaxllm.spec.forms import Fp4Form


def chosen_experts(
    x: Float[Array, "tokens dim"], chosen: Int[Array, "tokens active"], mlp: ExpertMLP
) -> Float[Array, "tokens active dim"]:
    """Reads an expert once for each token that chose it."""

    def gathered(array: Array, *index: Array) -> Array:
        return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)

    def multiply(inputs: Float[Array, "tokens #active inputs"], stack: Stack) -> Array:
        rows = inputs[:, :, None].astype(jnp.float32)
        return product_as_sum(rows, stack, lambda array: gathered(array, mlp.layer, chosen))

    return mlp(x[:, None], multiply, lambda vectors: gathered(vectors, chosen))


def product_as_sum(
    x: Float32[Array, "*batch 1 inputs"], stack: Stack, pick: Callable[[Array], Array]
) -> Float32[Array, "*batch outputs"]:
    """Each row of `x` times a matrix of its own, transposed. `pick` gathers those from each array of the stack.

    XLA would copy the matrices for a matmul. A GPU runs this sum as one kernel, which dequantizes as it reads.
    """
    matrices = jax.tree.map(pick, stack)
    if isinstance(stack, Quantized) and stack.form.has_plain_codes:
        return (x * matrices.unscaled(jnp.float32)).sum(axis=-1) * matrices.scales[..., 0]
    if not (isinstance(stack, Quantized) and isinstance(stack.form, Fp4Form) and stack.block[1] % 8 == 0):
        return (x * as_array(matrices)).sum(axis=-1)
    # Decoding bounds the speed. So a word's eight codes are read at once, decoded in pairs, and scaled once.
    # If the bytes became words only after the gather, XLA would copy them.
    words = pick(jax.lax.bitcast_convert_type(stack.codes.reshape(*stack.shape[:-1], -1, 4), jnp.uint32))
    total = jnp.float32(0)
    for place in range(4):
        lower, upper = stack.form.as_float16(words >> 4 * place)
        total += lower * x[..., place::8]
        total += upper * x[..., place + 4 :: 8]
    factors = matrices.row_factors().repeat(stack.block[1] // 8, axis=-1)
    return (total * factors).sum(axis=-1) * stack.form.unit


def all_experts(
    x: Float[Array, "tokens dim"], chosen: Int[Array, "tokens active"], mlp: ExpertMLP
) -> Float[Array, "tokens active dim"]:
    """Reads every expert once, and runs it on every token. That pays when the tokens choose nearly all of them."""

    def multiply(inputs: Float[Array, "tokens dim"] | Float[Array, "experts width tokens"], stack: Stack) -> Array:
        subscripts = "ewd,td->ewt" if inputs.ndim == 2 else "edw,ewt->edt"
        matrices = mlp.of_layer(stack)
        if not isinstance(matrices, Quantized):
            return product(subscripts, matrices.astype(x.dtype), inputs)
        if matrices.form.has_plain_codes:
            return product(subscripts, matrices.unscaled(x.dtype), inputs) * matrices.scales
        return product(subscripts, matrices.dequantized_for(inputs), inputs)

    outputs = mlp(x, multiply, lambda vectors: vectors[..., None])
    return outputs[chosen, :, jnp.arange(len(x))[:, None]]
