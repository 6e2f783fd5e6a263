"""Each back end against every expert run on every token."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.families import describe
from jaxllm.kernels import choose, grouped_megablox
from jaxllm.kernels.experts import ExpertWeights, mix_experts
from jaxllm.sharding import build_mesh
from tests.support.checkpoints import EXPERTS, GEMMA
from tests.support.models import assert_close
from tests.support.tpu_interpreter import on_simulated_tpu


def backend_for(sizes=None, **changes):
    return replace(choose.preferred_backend(build_mesh(sizes or {}, jax.devices())), **changes)


def dense(x, chosen, shares, weights, layer):
    gate, up, down = (weight[layer] for weight in weights)
    hidden = jnp.einsum("btd,ewd->btew", x, gate) * jnp.einsum("btd,ewd->btew", x, up)
    return jnp.einsum("btew,edw,btae,bta->btd", hidden, down, jax.nn.one_hot(chosen, len(gate)), shares)


def inputs(dim=16, width=24, time=13, count=8):
    rng = np.random.default_rng(0)
    shapes = ((width, dim), (width, dim), (dim, width))
    weights = ExpertWeights(*(rng.normal(0, s[1] ** -0.5, (2, count, *s)).astype("f") for s in shapes))
    # Every token picks expert 0, which so needs several tiles; none picks the last; and some choices are padding.
    chosen = rng.integers(-1, count - 1, (2, time, 3)) * np.array([0, 1, 1])
    return chosen, rng.normal(size=(2, time, dim)).astype("f"), rng.random(chosen.shape, "f") / 3, weights


def check(backend, tolerance=1e-4, **sizes):
    chosen, *differentiated = inputs(**sizes)

    def with_gradients(mix):
        def run(x, shares, weights):
            result, pull_back = jax.vjp(lambda x, *rest: mix(x, chosen, *rest, jnp.int32(1)), x, shares, weights)
            return result, pull_back(jnp.cos(x))

        return jax.tree.leaves(jax.jit(run)(*differentiated))

    with jax.default_matmul_precision("highest"):
        expected = with_gradients(dense)
    for actual, wanted in zip(with_gradients(lambda *a: mix_experts(*a, jnp.multiply, backend)), expected, strict=True):
        assert_close(actual, wanted, tolerance)


@pytest.mark.parametrize(
    ("sizes", "changes"), [({}, {}), ({}, {"expert_tiles": 4}), ({"dp": 2, "tp": 4}, {}), ({"tp": 3}, {})]
)
def test_values_and_gradients(sizes, changes):
    check(backend_for(sizes, **changes))


def test_megablox_in_interpret_mode_and_on_a_simulated_tpu(monkeypatch):
    # As in the real model, the width is no multiple of 128 and a matrix takes several steps.
    monkeypatch.setattr(grouped_megablox, "_BLOCK_BYTES", 128 * 24 * 4)
    check(backend_for({"tp": 2}, experts="megablox"), dim=256)
    with on_simulated_tpu():
        check(backend_for(experts="megablox"), dim=256)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_an_expert_that_is_not_chosen_is_neither_multiplied_nor_copied(dtype):
    chosen, *rest = inputs(dim=64, width=64, time=1, count=128)
    x, shares, weights = jax.tree.map(lambda x: x.astype(dtype), rest)
    for weight in weights:
        weight[0], weight[1, np.setdiff1d(np.arange(128), chosen)] = np.nan, np.nan
    arguments = (x, chosen, shares, weights, jnp.int32(1))
    compiled = jax.jit(lambda *a: mix_experts(*a, jnp.multiply, backend_for())).lower(*arguments).compile()
    assert jnp.isfinite(compiled(*arguments)).all()
    assert compiled.memory_analysis().temp_size_in_bytes < weights.gate[0].nbytes / 8


def test_a_kernel_with_wrong_answers_falls_back(monkeypatch):
    spec, backend = describe(GEMMA | EXPERTS, "test").spec, backend_for(experts="megablox")
    assert choose.checked_backend(backend, spec, jnp.bfloat16) == backend
    monkeypatch.setattr(grouped_megablox, "gmm", lambda x, stack, *_, **__: x @ stack[0].T)
    with pytest.warns(RuntimeWarning, match="megablox kernel failed: it differs"):
        assert choose.checked_backend(backend, spec, jnp.float32).experts == "xla"


@pytest.mark.accelerator
def test_experts_on_this_accelerator():
    backend = backend_for()
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    check(backend, 1e-3, dim=2816, width=704, time=64)
