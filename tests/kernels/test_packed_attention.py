"""Attention over packed documents, and its gradient, against whole masks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels import attention_splash, choose, trials
from jaxllm.kernels.attention import attention
from jaxllm.kernels.ring import Span
from tests.support.attention import check_packed
from tests.support.checkpoints import LLAMA
from tests.support.tpu_interpreter import on_simulated_tpu


def backend_for(**changes):
    return replace(choose.preferred_backend(build_mesh({}, jax.devices())), **changes)


@pytest.mark.parametrize(("seed", "window", "time"), [(0, None, 37), (1, 5, 37), (2, 1, 3), (3, 17, 64)])
def test_the_portable_path(seed, window, time):
    check_packed(backend_for(query_block=16, key_block=8), seed, window, time)


def test_values_may_be_wider_than_keys():
    check_packed(backend_for(query_block=16, key_block=8), 0, 5, 37, value_dim=24)


def test_sinks_have_a_gradient_over_all_the_devices():
    backend = choose.portable_backend(build_mesh({"dp": 2, "tp": 2}, jax.devices()))
    check_packed(replace(backend, query_block=16, key_block=8), 0, 5, 37, has_sinks=True)


def test_the_pallas_forward_pass_has_a_gradient():
    backend = backend_for(attention=("pallas",), query_block=16, key_block=8)
    check_packed(backend, 0, 5, 21, packed=False, has_sinks=True)


@pytest.mark.parametrize("window", [None, 33])
def test_splash_in_interpret_mode(window):
    check_packed(backend_for(attention=("splash",)), 0, window, 150, has_sinks=bool(window))


@pytest.mark.parametrize("window", [None, 33])
def test_splash_on_a_simulated_tpu(window):
    # JAX 0.10's splash keeps its scratch in outputs that it discards. Two cores both write those, which is harmless.
    with on_simulated_tpu(cores=1 if jax.__version_info__ < (0, 12) else 2):
        # The interpreter cannot run a kernel under vmap, so there is one row. It is two blocks long.
        check_packed(backend_for(attention=("splash",)), 0, window, 600, rows=1, has_sinks=bool(window))


def test_a_wrong_splash_falls_back(monkeypatch):
    monkeypatch.setattr(attention_splash, "attend", lambda queries, *_, **__: queries)
    with pytest.warns(RuntimeWarning, match="splash kernel failed: it differs"):
        backend = trials.checked_for_training(backend_for(attention=("splash",)), describe(LLAMA, "test").spec)
    assert backend.attention == ()


def test_the_backward_pass_holds_no_score_matrix():
    time, one = 16384, np.zeros(1, np.int32)
    span, x = Span(one, one, one + time, np.zeros((1, time), np.int32)), jax.ShapeDtypeStruct((1, time, 2, 16), "f")
    options = {"window": None, "scale": 1.0, "backend": backend_for()}
    gradient = jax.jit(jax.grad(lambda x: attention(x, x, x, None, one[0], span, **options)[0].sum()))
    assert gradient.lower(x).compile().memory_analysis().temp_size_in_bytes < time**2 / 8


@pytest.mark.accelerator
@pytest.mark.parametrize("window", [None, 300])
def test_packed_attention_on_this_accelerator(window):
    assert backend_for().platform != "cpu", "JAX sees no TPU or GPU"
    check_packed(backend_for(), 0, window, 1100, dim=128)
    for dim in (64, 128, 256, 512):
        check_packed(backend_for(), 0, window, 1024, dim=dim, dtype=jnp.bfloat16, has_sinks=dim == 64)
    check_packed(backend_for(), 0, window, 1024, dim=192, value_dim=128, dtype=jnp.bfloat16)
