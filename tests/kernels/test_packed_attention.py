"""Attention over packed documents, and its gradient, against whole masks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.families import describe
from jaxllm.kernels import attention_splash, choose
from jaxllm.kernels.attention import attention
from jaxllm.kernels.blockwise import Span
from jaxllm.sharding import build_mesh
from tests.support.checkpoints import LLAMA
from tests.support.models import assert_close
from tests.support.tpu_interpreter import on_simulated_tpu


def backend_for(**changes):
    return replace(choose.preferred_backend(build_mesh({}, jax.devices())), **changes)


def check(backend, seed, window, time, dim=8, packed=True, rows=2):
    rng = np.random.default_rng(seed)
    inputs = [rng.normal(size=(rows, time, heads, dim)).astype("f") for heads in (4, 2, 2)]
    begins_document = rng.random((rows, time)) < 3 / time * packed
    documents = np.maximum.accumulate(np.where(begins_document, np.arange(time), 0), axis=1)
    distance = np.arange(time)[:, None] - np.arange(time)
    mask = (distance >= 0) & (distance < (window or time)) & (documents[:, :, None] == documents[:, None])
    span = Span(np.arange(rows), np.zeros(rows, int), np.full(rows, time), documents if packed else None)

    def with_gradients(attend):
        def run(*inputs):
            result, pull_back = jax.vjp(attend, *inputs)
            return result, *pull_back(jnp.cos(inputs[0]))

        with jax.default_matmul_precision("highest"):
            return jax.jit(run)(*inputs)

    options = {"window": window, "scale": dim**-0.5, "backend": backend}
    actual = with_gradients(lambda *x: attention(*x, None, jnp.int32(0), span, **options)[0])
    expected = with_gradients(lambda *x: jax.nn.dot_product_attention(*x, mask=mask[:, None]))
    for own, wanted in zip(actual, expected, strict=True):
        assert_close(own, wanted)


@pytest.mark.parametrize(("seed", "window", "time"), [(0, None, 37), (1, 5, 37), (2, 1, 3), (3, 17, 64)])
def test_the_portable_path(seed, window, time):
    check(backend_for(query_block=16, key_block=8), seed, window, time)


def test_the_pallas_forward_pass_has_a_gradient():
    check(backend_for(attention="pallas", query_block=16, key_block=8), 0, 5, 21, packed=False)


@pytest.mark.parametrize("window", [None, 33])
def test_splash_in_interpret_mode(window):
    check(backend_for(packed_attention="splash"), 0, window, 150)


@pytest.mark.parametrize("window", [None, 33])
def test_splash_on_a_simulated_tpu(window):
    # JAX 0.10's splash keeps its scratch in outputs that it discards. Two cores both write those, which is harmless.
    with on_simulated_tpu(cores=1 if jax.__version_info__ < (0, 12) else 2):
        # The interpreter cannot run a kernel under vmap, so there is one row. It is two blocks long.
        check(backend_for(packed_attention="splash"), 0, window, 600, rows=1)


def test_a_wrong_splash_falls_back(monkeypatch):
    monkeypatch.setattr(attention_splash, "attend", lambda queries, *_, **__: queries)
    with pytest.warns(RuntimeWarning, match="splash kernel failed: it differs"):
        backend = choose.checked_for_training(backend_for(packed_attention="splash"), describe(LLAMA, "test").spec)
    assert backend.packed_attention == "xla"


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
    check(backend_for(), 0, window, 1100, dim=128)
