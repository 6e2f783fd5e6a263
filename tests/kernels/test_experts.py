"""Each back end against every expert run on every token."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.devices.expert_split import split_for
from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels import choose, grouped_megablox, trials
from jaxllm.kernels.expert_mlp import ExpertWeights
from jaxllm.kernels.experts import mix_experts
from jaxllm.kernels.quantized import Quantized
from tests.support.checkpoints import EXPERTS, GEMMA
from tests.support.experts import biases_for, check, check_quantized, inputs
from tests.support.models import assert_close
from tests.support.tpu_interpreter import on_simulated_tpu


def backend_for(sizes=None, **changes):
    return replace(choose.preferred_backend(build_mesh(sizes or {}, jax.devices())), **changes)


@pytest.mark.parametrize(
    ("sizes", "changes"), [({}, {}), ({}, {"expert_tiles": 4}), ({"dp": 2, "tp": 4}, {}), ({"tp": 3}, {})]
)
def test_values_and_gradients(sizes, changes):
    check(backend_for(sizes, **changes))


@pytest.mark.parametrize("dim", [32, 16], ids=["whole experts", "split experts"])
def test_biases_count_once_however_the_experts_are_shared_out(dim):
    check(backend_for({"dp": 2, "tp": 4}), biased=True, dim=dim)


@pytest.mark.parametrize(("dim", "time", "gathers"), [(32, 4, False), (16, 4, False), (32, 13, True)])
def test_fsdp_moves_the_tokens_or_the_experts_whichever_are_fewer_values(dim, time, gathers):
    backend = backend_for({"fsdp": 2, "tp": 4})
    assert split_for(backend.mesh.shape, (2, time, 3), (8, 24, dim), cached=True).gathers_weights == gathers
    assert split_for(backend.mesh.shape, (2, time, 3), (8, 24, dim), cached=False).gathers_weights
    check(backend, biased=True, dim=dim, time=time)


@pytest.mark.parametrize(("kernel", "time", "dim"), [("chosen", 1, 32), ("all", 13, 16)])
def test_the_forms_without_a_loop(kernel, time, dim):
    backend = backend_for({"dp": 2, "fsdp": 2, "tp": 2}, experts=(kernel,))
    chosen, x, shares, weights = inputs(dim, time=time)
    assert choose.expert_kernel(backend, time, 3, weights.gate.shape[1:], weights, jnp.float32) == kernel
    check(backend, biased=True, dim=dim, time=time)
    narrow = ExpertWeights(*map(Quantized.of, weights))

    def run(backend):
        arguments = (x, chosen, shares, narrow, jnp.int32(1), jnp.multiply, backend, biases_for(weights))
        return jax.jit(lambda: mix_experts(*arguments))()

    assert_close(run(backend), run(backend_for()))


@pytest.mark.parametrize("form", ["MXFP4", "FP8", "NVFP4", "asymmetric INT4", "MXFP4 with a wide down"])
@pytest.mark.parametrize(("kernel", "time"), [("xla", 13), ("chosen", 5), ("all", 13)])
def test_quantized_experts_give_what_their_widened_values_do(form, kernel, time):
    backend = backend_for({"fsdp": 2, "tp": 2}, experts=("megablox",) if kernel == "xla" else (kernel,))
    assert check_quantized(backend, form, time=time) == kernel


def test_megablox_in_interpret_mode_and_on_a_simulated_tpu(monkeypatch):
    # As in the real model, the width is no multiple of 128 and a matrix takes several steps.
    monkeypatch.setattr(grouped_megablox, "_BLOCK_BYTES", 128 * 24 * 4)
    check(backend_for({"tp": 2}, experts=("megablox",)), biased=True, dim=256)
    with on_simulated_tpu():
        check(backend_for(experts=("megablox",)), dim=256)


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
    spec, backend = describe(GEMMA | EXPERTS, "test").spec, backend_for(experts=("megablox",))
    assert trials.checked_backend(backend, spec, jnp.bfloat16) == backend
    monkeypatch.setattr(grouped_megablox, "gmm", lambda x, stack, *_, **__: x @ stack[0].T)
    with pytest.warns(RuntimeWarning, match="megablox kernel failed: it differs"):
        assert trials.checked_backend(backend, spec, jnp.float32).experts == ()


@pytest.mark.accelerator
def test_experts_on_this_accelerator():
    backend = backend_for()
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    check(backend, 1e-3, dim=2816, width=704, time=64)
    for time in (1, 16, 512):  # for each of which a GPU has another kernel
        check(backend, dtype=jnp.bfloat16, dim=2816, width=704, time=time)
        check(backend, dtype=jnp.bfloat16, biased=True, dim=2880, width=2880, time=time)


@pytest.mark.accelerator
@pytest.mark.parametrize("form", ["MXFP4", "FP8", "NVFP4", "asymmetric INT4", "INT4", "INT8", "FP8 by row"])
@pytest.mark.parametrize("time", [1, 16, 512])
def test_quantized_experts_on_this_accelerator(form, time):
    backend = backend_for()
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    check_quantized(backend, form, jnp.bfloat16, dim=2880, width=1024, time=time)
