"""A check of any kernel for experts against every expert run on every token."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.kernels.choose import expert_kernel
from jaxllm.kernels.expert_mlp import NO_BIASES, ExpertBiases, ExpertWeights
from jaxllm.kernels.experts import mix_experts
from tests.support.models import assert_close
from tests.support.quantized import random_stack


def dense(x, chosen, shares, weights, biases, layer):
    gate, up, down = (weight[layer] for weight in weights)
    gate_bias, up_bias, down_bias = (0 if bias is None else bias for bias in biases)
    hidden = (jnp.einsum("btd,ewd->btew", x, gate) + gate_bias) * (jnp.einsum("btd,ewd->btew", x, up) + up_bias)
    outputs = jnp.einsum("btew,edw->bted", hidden, down) + down_bias
    return jnp.einsum("bted,btae,bta->btd", outputs, jax.nn.one_hot(chosen, len(gate)), shares)


def biases_for(weights):
    rng = np.random.default_rng(1)
    return ExpertBiases(*(rng.normal(0, 0.5, weight.shape[1:3]).astype("f") for weight in weights))


def inputs(dim=32, width=24, time=13, count=8):
    rng = np.random.default_rng(0)
    shapes = ((width, dim), (width, dim), (dim, width))
    weights = ExpertWeights(*(rng.normal(0, s[1] ** -0.5, (2, count, *s)).astype("f") for s in shapes))
    # Every token picks expert 0, which so needs several tiles; none picks the last; and some choices are padding.
    chosen = rng.integers(-1, count - 1, (2, time, 3)) * np.array([0, 1, 1])
    return chosen, rng.normal(size=(2, time, dim)).astype("f"), rng.random(chosen.shape, "f") / 3, weights


def check(backend, tolerance=1e-4, dtype=jnp.float32, biased=False, **sizes):
    chosen, *differentiated = inputs(**sizes)
    differentiated.append(biases_for(differentiated[-1]) if biased else NO_BIASES)

    def with_gradients(mix):
        def run(x, *others):
            result, pull_back = jax.vjp(lambda x, *rest: mix(x, chosen, *rest, jnp.int32(1)), x, *others)
            return result, pull_back(jnp.cos(x))

        return jax.tree.leaves(jax.jit(run)(*differentiated))

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(dense)

    def tried(x, chosen, shares, weights, biases, layer):
        x, weights = jax.tree.map(lambda x: x.astype(dtype), (x, weights))
        return mix_experts(x, chosen, shares, weights, layer, jnp.multiply, backend, biases).astype(jnp.float32)

    for actual, wanted in zip(with_gradients(tried), expected, strict=True):
        assert_close(actual, wanted, tolerance if dtype == jnp.float32 else 2e-2 * np.abs(wanted).max())


def check_quantized(backend, form, dtype=jnp.float32, dim=64, width=32, time=13):
    """Checks the result and the gradient of the tokens, and gives the kernel that served."""
    chosen, x, shares, plain = inputs(dim, width, time)
    narrow, wide = zip(
        *(
            random_stack(form.removesuffix(" with a wide down"), weight.shape, seed)
            for seed, weight in enumerate(plain)
        ),
        strict=True,
    )
    narrow = ExpertWeights(*narrow[:2], wide[2] if "wide down" in form else narrow[2])
    biases, layer = biases_for(plain), jnp.int32(1)

    def with_gradient(mix, weights):
        def run(x, weights):
            result, pull_back = jax.vjp(lambda x: mix(x, weights).astype(jnp.float32), x)
            return result, *pull_back(jnp.cos(x))

        return jax.jit(run)(x, weights)

    with jax.default_matmul_precision("highest"):
        expected = with_gradient(lambda x, weights: dense(x, chosen, shares, weights, biases, layer), wide)

    def tried(x, weights):
        return mix_experts(x.astype(dtype), chosen, shares, weights, layer, jnp.multiply, backend, biases)

    for actual, wanted in zip(with_gradient(tried, narrow), expected, strict=True):
        assert_close(actual, wanted, (1e-5 if dtype == jnp.float32 else 2e-2) * np.abs(wanted).max())
    return expert_kernel(backend, 2 * time, 3, plain.gate.shape[1:], narrow, dtype)
