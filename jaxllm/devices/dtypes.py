"""The dtypes in which a model can compute."""

from contextlib import suppress
from typing import Any

import jax.numpy as jnp

from jaxllm.errors import JaxLLMError


def parse_dtype(dtype: Any) -> jnp.dtype:
    with suppress(TypeError, ValueError):
        if (parsed := jnp.dtype(dtype)) in (jnp.float32, jnp.bfloat16):
            return parsed
    raise JaxLLMError(f"dtype must be 'bfloat16' or 'float32', not {dtype!r}.")
