"""Shorthand for tests."""

from dataclasses import replace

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


def refused(pattern):
    return pytest.raises(jaxllm.JaxLLMError, match=pattern)
