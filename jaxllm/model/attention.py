"""Grouped-query self-attention."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.devices.sharding import constrain
from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import linear, linears, with_bias
from jaxllm.kernels.ring import Ring
from jaxllm.model.context import Context
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import optional_norm, unit_rms
from jaxllm.spec import AttentionSpec


class Attention(BaseModule):
    query: nnx.Param
    key: nnx.Param
    value: nnx.Param  # absent where the values come from the keys' matmul
    output: nnx.Param
    # The rest exist only where the spec has them.
    query_bias: nnx.Param
    key_bias: nnx.Param
    value_bias: nnx.Param
    output_bias: nnx.Param
    sinks: nnx.Param

    def __init__(self, spec: AttentionSpec) -> None:
        self.spec = spec
        self.query_norm = optional_norm(spec.qk_norm)
        self.key_norm = optional_norm(spec.qk_norm)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        spec, backend = self.spec, context.backend
        projected = self._project(x, backend)
        # Without the barrier the TPU compiler moves the split into heads onto the weights, and copies them.
        heads = [split_heads(y, spec.head_dim, backend) for y in jax.lax.optimization_barrier(projected)]
        q = context.rotate(self.query_norm(heads[0]))
        k = context.rotate(self.key_norm(heads[1]))
        v = heads[-1]
        if spec.value_norm_epsilon:
            v = unit_rms(v, spec.value_norm_epsilon).astype(v.dtype)
        copies = spec.head_shapes(backend.mesh.shape["tp"]).kv_heads // spec.kv_heads
        k, v = jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2)
        context.attended.append(ring is not None)
        span = context.span if spec.two_way else context.span._replace(ahead=None)
        sinks = self.sinks.get_value() if spec.has_sinks else None
        mixed, ring = attention(
            q, k, v, ring, context.layer, span, sinks, window=spec.window, scale=spec.scale, backend=backend
        )
        y = linear(mixed.reshape(*x.shape[:2], -1), self.output.get_value(), backend)
        return with_bias(y, self.output_bias.get_value()) if spec.has_output_bias else y, ring

    def _project(
        self, x: Float[Array, "batch time dim"], backend: Backend
    ) -> list[Float[Array, "batch time features"]]:
        """The queries, the keys and, if they have a matrix of their own, the values."""
        weights = (self.query, self.key, self.value) if hasattr(self, "value") else (self.query, self.key)
        projected = linears(x, [weight.get_value() for weight in weights], backend)
        if not self.spec.qkv_biases:
            return projected
        biases = (self.query_bias, self.key_bias, self.value_bias)
        return [with_bias(y, bias.get_value()) for y, bias in zip(projected, biases, strict=True)]


def split_heads(
    x: Float[Array, "batch time features"], head_dim: int, backend: Backend
) -> Float[Array, "batch time heads head_dim"]:
    x = constrain(x, backend.mesh, "batch", None, "heads")
    return constrain(x.reshape(*x.shape[:2], -1, head_dim), backend.mesh, "batch", None, "heads", None)
