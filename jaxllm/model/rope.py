"""Rotary position embedding. Phases are float32 whatever the model's dtype."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.spec import RopeSpec


class Rotation(NamedTuple):
    cos: Float[Array, "batch time 1 half"]
    sin: Float[Array, "batch time 1 half"]

    @classmethod
    def at(cls, positions: Int[Array, "batch time"], spec: RopeSpec) -> "Rotation":
        phases = positions[..., None, None].astype(jnp.float32) * jnp.array(spec.frequencies, jnp.float32)
        return cls(jnp.cos(phases) * spec.amplitude, jnp.sin(phases) * spec.amplitude)

    def __call__(self, x: Float[Array, "batch time heads dim"]) -> Float[Array, "batch time heads dim"]:
        first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
        turned = [first * self.cos - second * self.sin, second * self.cos + first * self.sin]
        return jnp.concatenate(turned, axis=-1).astype(x.dtype)
