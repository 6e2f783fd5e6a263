"""Running what a GPU would run, on a CPU."""

from contextlib import contextmanager
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp

from jaxllm.kernels import attention_cudnn, choose
from jaxllm.kernels.attention import attention
from jaxllm.kernels.blockwise import Attended


def gpu_settings(mesh, capability=8.0):
    return replace(choose.gpu_backend(mesh, capability), compiler_options=(), decode_only_options=())


@contextmanager
def standing_in_for_cudnn():
    attention.clear_cache()
    try:
        with mock.patch.object(attention_cudnn, "fused", side_effect=like_cudnn) as fused:
            yield
    finally:
        attention.clear_cache()
    assert fused.called


def like_cudnn(queries, keys, values, scale, *, mask=None, key_counts=None, causal=False, window=None):
    """Stands in for `attention_cudnn.fused`. It refuses what cuDNN does.

    Like that, it adds its mask to the scores, and drops the gradient of the total.
    """
    assert queries.dtype == keys.dtype == values.dtype == jnp.bfloat16
    assert not window or (causal and mask is None)
    assert not (causal and key_counts is not None)
    group = queries.shape[2] // keys.shape[2]
    queries, keys, values = (x.astype(jnp.float32) for x in (queries, keys.repeat(group, 2), values.repeat(group, 2)))
    scores = jnp.einsum("bqhd,bkhd->bqhk", queries, keys) * scale
    if mask is not None:
        scores += jnp.where(mask, 0, -(2.0**41))[:, :, None]
    positions = jnp.arange(keys.shape[1])
    if causal:
        distance = jnp.arange(queries.shape[1])[:, None, None] - positions
        scores = jnp.where((distance >= 0) & (distance < (window or 2**30)), scores, -jnp.inf)
    if key_counts is not None:  # no keys at all give NaN
        scores = jnp.where(positions < key_counts[:, None, None, None], scores, -jnp.inf)
    output = jnp.einsum("bqhk,bkhd->bqhd", jax.nn.softmax(scores), values)
    log_total = jax.nn.logsumexp(jax.lax.stop_gradient(scores), axis=-1, keepdims=True)
    return Attended(output.astype(jnp.bfloat16), log_total)
