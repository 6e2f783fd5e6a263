"""Grouped-query self-attention."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.devices.sharding import constrain
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.attention import attention, writes_first
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import linear, linears, with_bias
from jaxllm.kernels.ring import Chunk, Ring
from jaxllm.model.context import CANNOT_RUN_ALONE, Context
from jaxllm.model.loans import Loan
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import optional_norm, unit_rms
from jaxllm.spec import AttentionSpec

Heads = Float[Array, "batch time heads head_dim"]


class Attention(BaseModule):
    query: nnx.Param
    key: nnx.Param  # absent where the layer shares an earlier one's keys and values
    value: nnx.Param  # absent there too, and where the values come from the keys' matmul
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
        if spec.shared_with is None:
            self.key_norm = optional_norm(spec.qk_norm)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        spec, backend = self.spec, context.backend
        projected = self._project(x, backend)
        # Without the barrier the TPU compiler moves the split into heads onto the weights, and copies them.
        # On a GPU it would keep the sums of a split matmul from fusing with what follows.
        projected = projected if backend.platform == "gpu" else jax.lax.optimization_barrier(projected)
        heads = [split_heads(y, spec.head_dim, backend) for y in projected]
        q = context.rotate(self.query_norm(heads[0]))
        own = self._keys_and_values(heads[1], heads[-1], context) if spec.shared_with is None else None
        mixed, ring = self._attend(q, own, ring, context)
        y = linear(mixed.reshape(*x.shape[:2], -1), self.output.get_value(), backend)
        return with_bias(y, self.output_bias.get_value()) if spec.has_output_bias else y, ring

    def _project(
        self, x: Float[Array, "batch time dim"], backend: Backend
    ) -> list[Float[Array, "batch time features"]]:
        """The queries, the keys and the values, as far as each has a matrix."""
        names = [name for name in ("query", "key", "value") if hasattr(self, name)]
        projected = linears(x, [getattr(self, name).get_value() for name in names], backend)
        if not self.spec.qkv_biases:
            return projected
        biases = [getattr(self, f"{name}_bias") for name in names]
        return [with_bias(y, bias.get_value()) for y, bias in zip(projected, biases, strict=True)]

    def _keys_and_values(self, k: Heads, v: Heads, context: Context) -> Chunk:
        spec = self.spec
        k = context.rotate(self.key_norm(k))
        if spec.value_norm_epsilon:
            v = unit_rms(v, spec.value_norm_epsilon).astype(v.dtype)
        copies = spec.head_shapes(context.backend.mesh.shape["tp"]).kv_heads // spec.kv_heads
        return Chunk(jnp.repeat(k, copies, axis=2), jnp.repeat(v, copies, axis=2))

    def _attend(self, q: Heads, own: Chunk | None, ring: Ring | None, context: Context) -> tuple[Heads, Ring | None]:
        """A layer without keys and values of its `own` borrows them, and its ring is the lender's."""
        spec, backend = self.spec, context.backend
        context.attended.append(ring is not None)
        span = context.span if spec.two_way else context.span._replace(ahead=None)
        sinks = self.sinks.get_value() if spec.has_sinks else None
        attend = partial(attention, span=span, sinks=sinks, window=spec.window, scale=spec.scale, backend=backend)
        if own is None:
            if (loan := context.borrowed) is None:
                raise JaxLLMError(f"This layer shares layer {spec.shared_with}'s keys and values. {CANNOT_RUN_ALONE}")
            return attend(q, loan.chunk.keys, loan.chunk.values, ring, loan.layer, writes=False)
        waits = False
        if context.lent is not None:
            waits = ring is not None and not writes_first(q, own, ring, span, spec.window, backend)
            context.lent.append(Loan(own, context.cache_layer, waits))
        return attend(q, own.keys, own.values, ring, context.cache_layer, writes=not waits)


def split_heads(x: Float[Array, "batch time features"], head_dim: int, backend: Backend) -> Heads:
    x = constrain(x, backend.mesh, "batch", None, "heads")
    return constrain(x.reshape(*x.shape[:2], -1, head_dim), backend.mesh, "batch", None, "heads", None)
