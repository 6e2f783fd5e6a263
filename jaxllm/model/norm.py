"""RMS normalisation."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Float32

from jaxllm.model.module import BaseModule
from jaxllm.spec import NormSpec


def unit_rms(x: Float[Array, "*batch dim"], epsilon: float) -> Float32[Array, "*batch dim"]:
    wide = x.astype(jnp.float32)
    return wide * jax.lax.rsqrt(jnp.mean(wide * wide, axis=-1, keepdims=True) + epsilon)


class RMSNorm(BaseModule):
    weight: nnx.Param

    def __init__(self, spec: NormSpec) -> None:
        self.spec = spec

    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        # Folding the offset into the weight would lose bits in BF16, and move weight decay's target to 0.
        gain = self.spec.offset + self.weight.get_value().astype(jnp.float32)
        return (unit_rms(x, self.spec.epsilon) * gain).astype(x.dtype)


class Identity(BaseModule):
    def __call__(self, x: Float[Array, "*batch dim"]) -> Float[Array, "*batch dim"]:
        return x


def optional_norm(spec: NormSpec | None) -> RMSNorm | Identity:
    return RMSNorm(spec) if spec else Identity()
