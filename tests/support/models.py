"""Shorthand for tests."""

import math
from dataclasses import replace

import jax
import numpy as np
import pytest

import jaxllm


def load(source, **options):
    return jaxllm.load(source, **{"dtype": "float32", "mesh": "tp=1", **options})


def with_kernels(model, **changes):
    model.backend = replace(model.backend, **changes)
    return model


def assert_close(actual, expected, tolerance=1e-4):
    np.testing.assert_allclose(np.asarray(actual, np.float64), expected, rtol=0, atol=tolerance, equal_nan=False)


def cached_logits(model, ids, prefilled, chunk_size=4):
    """The logits after each token from `prefilled - 1` on, through a chunked prefill and then decode."""
    cache = jaxllm.init_cache(model, *ids.shape)
    logits, cache = jaxllm.prefill(model, cache, ids[:, :prefilled], chunk_size=chunk_size)
    steps = [np.asarray(logits)]
    for tokens in ids.T[prefilled:]:
        logits, cache = jaxllm.decode(model, cache, tokens)
        steps.append(np.asarray(logits))
    return np.stack(steps, axis=1)


def shard_bytes(arrays):
    return sum(math.prod(x.sharding.shard_shape(x.shape)) * x.dtype.itemsize for x in jax.tree.leaves(arrays))


def refused(pattern):
    return pytest.raises(jaxllm.JaxLLMError, match=pattern)
