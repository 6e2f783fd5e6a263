"""Checks for a script's arrays, which may be on the host, on a device, or being traced by its own jit."""

from typing import Any

import jax
from jaxtyping import Bool, Int

from jaxllm.errors import JaxLLMError
from jaxllm.model.token_ids import check_layout, host_array


def integers_anywhere(values: Any, name: str, axes: tuple[str, ...]) -> Int[Any, "..."]:
    """An array that is on a device stays there, and only its layout is checked."""
    values = array_anywhere(values, name)
    check_layout(values, name, axes)
    return values


def row_mask(values: Any, name: str, rows: int) -> Bool[Any, " rows"]:
    """Integers are refused, since they could be meant as row numbers."""
    mask = array_anywhere(values, name)
    if mask.dtype != bool or mask.shape != (rows,):
        raise JaxLLMError(
            f"{name} must be a boolean for each of the {rows} rows, not {mask.dtype} of shape {list(mask.shape)}."
        )
    return mask


def array_anywhere(values: Any, name: str) -> Any:
    """A JAX array if any of the values is being traced or all are on a device, and else a NumPy array."""
    if isinstance(values, jax.Array):
        return values
    is_traced = isinstance(values, list | tuple) and any(isinstance(x, jax.core.Tracer) for x in values)
    return jax.numpy.asarray(values) if is_traced else host_array(values, name)
