"""Arrays held as int8, with a scale for each row."""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8

LARGEST = 127


class Quantized(NamedTuple):
    """The array `values * scales[..., None]`. A product reads `values`, and scales its result."""

    values: Int8[Any, "*rows dim"]
    scales: Float32[Any, "*rows"]

    def widened(self, dtype: DTypeLike) -> Float[Array, "*rows dim"]:
        return (self.values * self.scales[..., None]).astype(dtype)


def quantized(x: Float[Array, "*rows dim"]) -> Quantized:
    wide = x.astype(jnp.float32)
    scales = jnp.abs(wide).max(axis=-1) / LARGEST
    return Quantized(jnp.round(wide / jnp.where(scales > 0, scales, 1)[..., None]).astype(jnp.int8), scales)
