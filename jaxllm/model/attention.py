"""Grouped-query self-attention."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import Ring, Span
from jaxllm.kernels.matmul import linear
from jaxllm.model.norm import optional_norm
from jaxllm.model.parameters import declare
from jaxllm.model.rope import Rotation
from jaxllm.sharding import constrain, stored_kv_heads
from jaxllm.spec import AttentionSpec, RopeSpec


class Context(NamedTuple):
    """What a layer needs to know besides its input."""

    backend: Backend
    span: Span
    rotations: dict[RopeSpec, Rotation]
    layer: Int[Array, ""]  # its index in its stack


class Attention(nnx.Module):
    def __init__(self, spec: AttentionSpec, dim: int) -> None:
        self.spec = spec
        # Three matrices, because a fused one cannot be split by head without moving data between devices.
        self.query = declare((spec.heads * spec.head_dim, dim), ("heads", "embed"))
        self.key = declare((spec.kv_heads * spec.head_dim, dim), ("heads", "embed"))
        self.value = declare((spec.kv_heads * spec.head_dim, dim), ("heads", "embed"))
        self.output = declare((dim, spec.heads * spec.head_dim), ("embed", "heads"))
        self.query_norm = optional_norm(spec.qk_norm, spec.head_dim)
        self.key_norm = optional_norm(spec.qk_norm, spec.head_dim)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        spec, backend, rotate = self.spec, context.backend, context.rotations[self.spec.rope]
        projected = [linear(x, w.get_value(), backend) for w in (self.query, self.key, self.value)]
        # Without the barrier the TPU compiler moves the split into heads onto the weights, and copies them.
        q, k, v = (self._split_heads(y, backend) for y in jax.lax.optimization_barrier(projected))
        q, k = rotate(self.query_norm(q)), rotate(self.key_norm(k))
        copies = stored_kv_heads(spec.kv_heads, backend.mesh) // spec.kv_heads
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
        mixed, ring = attention(
            q, k, v, ring, context.layer, context.span, window=spec.window, scale=spec.scale, backend=backend
        )
        y = linear(mixed.reshape(*x.shape[:2], -1), self.output.get_value(), backend)
        return constrain(y, backend.mesh, "batch", None, None), ring

    def _split_heads(
        self, x: Float[Array, "batch time features"], backend: Backend
    ) -> Float[Array, "batch time heads dim"]:
        x = constrain(x, backend.mesh, "batch", None, "heads")
        return constrain(x.reshape(*x.shape[:2], -1, self.spec.head_dim), backend.mesh, "batch", None, "heads", None)
