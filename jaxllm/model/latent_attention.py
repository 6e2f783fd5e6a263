"""Multi-head latent attention. Its KV cache holds only each token's latent and rotary key.

Without a cache, the matrix `key_value` makes every head's key and value from the latent. With one, that would have to
be done again for every earlier token. So the matrix is absorbed: it turns each query into one that fits the latents,
and it turns the weighted latents into values afterwards. The result is the same.
"""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.kernels import cpu_bfloat16
from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import product
from jaxllm.kernels.low_rank import LowRank, base_of
from jaxllm.kernels.matmul import linear, sliced_out
from jaxllm.kernels.quantized import Quantized
from jaxllm.kernels.ring import Ring
from jaxllm.model.attention import split_heads
from jaxllm.model.context import Context
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import RMSNorm
from jaxllm.spec import LatentAttentionSpec

Heads = Float[Array, "batch time heads dim"]
Shared = Float[Array, "batch time 1 dim"]  # what all the heads read


class LatentAttention(BaseModule):
    query_latent: nnx.Param  # absent where the queries have no latent
    query: nnx.Param
    kv_latent: nnx.Param  # makes the latent, and then the rotary key
    key_value: nnx.Param  # makes each head's plain key, and then its value
    output: nnx.Param

    def __init__(self, spec: LatentAttentionSpec) -> None:
        self.spec = spec
        if spec.query_latent_dim:
            self.query_latent_norm = RMSNorm(spec.latent_norm)
        self.kv_latent_norm = RMSNorm(spec.latent_norm)

    @jax.named_scope("attention")
    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        spec, backend = self.spec, context.backend
        # Without the barrier the TPU compiler moves each split onto the weights, and copies them.
        queries, shared = jax.lax.optimization_barrier(self._project(x, backend))
        queries = split_heads(queries, spec.plain_dim + spec.rotary_dim, backend)
        plain_queries, rotary_queries = jnp.split(queries, [spec.plain_dim], axis=-1)
        latent, rotary_key = jnp.split(shared[:, :, None], [spec.kv_latent_dim], axis=-1)
        latent = self.kv_latent_norm(latent)
        rotary_queries = self._rotate(rotary_queries, context)
        rotary_key = self._rotate(rotary_key, context)
        context.attended.append(ring is not None)
        if ring is None:
            mixed = self._expanded(plain_queries, rotary_queries, latent, rotary_key, context)
        else:
            mixed, ring = self._absorbed(plain_queries, rotary_queries, latent, rotary_key, ring, context)
        return linear(mixed.reshape(*x.shape[:2], -1), self.output.get_value(), backend), ring

    def _project(
        self, x: Float[Array, "batch time dim"], backend: Backend
    ) -> tuple[Float[Array, "batch time queries"], Float[Array, "batch time latent_and_key"]]:
        shared = linear(x, self.kv_latent.get_value(), backend)
        if self.spec.query_latent_dim:
            x = self.query_latent_norm(linear(x, self.query_latent.get_value(), backend))
        return linear(x, self.query.get_value(), backend), shared

    def _rotate(self, x: Heads, context: Context) -> Heads:
        if self.spec.pairs_neighbours:  # queries and keys get the same new order, so no score changes
            x = x.reshape(*x.shape[:-1], -1, 2).mT.reshape(x.shape)
        return context.rotate(x)

    def _expanded(
        self, plain_queries: Heads, rotary_queries: Heads, latent: Shared, rotary_key: Shared, context: Context
    ) -> Heads:
        spec, backend = self.spec, context.backend
        made = jax.lax.optimization_barrier(linear(latent[:, :, 0], self.key_value.get_value(), backend))
        made = split_heads(made, spec.plain_dim + spec.value_dim, backend)
        plain_keys, values = jnp.split(made, [spec.plain_dim], axis=-1)
        queries = jnp.concatenate([plain_queries, rotary_queries], axis=-1)
        keys = jnp.concatenate([plain_keys, jnp.broadcast_to(rotary_key, rotary_queries.shape)], axis=-1)
        return self._attend(queries, keys, values, None, context)[0]

    def _absorbed(
        self,
        plain_queries: Heads,
        rotary_queries: Heads,
        latent: Shared,
        rotary_key: Shared,
        ring: Ring,
        context: Context,
    ) -> tuple[Heads, Ring | None]:
        spec, dtype = self.spec, latent.dtype
        operands = cpu_bfloat16.batched_dtype(context.backend, dtype)
        weight = sliced_out(self.key_value.get_value(), context.backend)
        by_head, scales = self._by_head(base_of(weight), operands)
        adapter = weight if isinstance(weight, LowRank) else None
        if adapter:
            a, b = adapter.a.astype(operands), adapter.b.reshape(*by_head.shape[:2], -1).astype(operands)
            scales = scales if adapter.scales is None else scales * adapter.scales.reshape(*by_head.shape[:2], 1)
        # A GPU would copy a slice of the matrix. So both products take all of it, and the rows of one kind go unused.
        padded = jnp.pad(plain_queries, ((0, 0), (0, 0), (0, 0), (0, spec.value_dim)))
        scaled = (padded[..., None] * scales).astype(operands)
        latent_queries = product("bthrg,hrgl->bthgl", scaled, by_head).reshape(*padded.shape[:3], -1)
        if adapter:
            reduced = product("bthr,hrk->bthk", padded.astype(operands), b).astype(operands)
            latent_queries += product("bthk,kl->bthl", reduced, a)
        queries = jnp.concatenate([rotary_queries, latent_queries.astype(dtype)], axis=-1)
        keys, values = (jnp.repeat(x, ring.keys.shape[2], axis=2) for x in (rotary_key, latent))
        mixed, written = self._attend(queries, keys, values, ring, context)
        grouped = mixed.reshape(*mixed.shape[:3], *by_head.shape[2:]).astype(operands)
        made = (product("bthgl,hrgl->bthrg", grouped, by_head) * scales).sum(axis=-1)
        if adapter:
            reduced = product("bthl,kl->bthk", mixed.astype(operands), a).astype(operands)
            made += product("bthk,hrk->bthr", reduced, b)
        return jax.lax.optimization_barrier(made.astype(dtype))[..., spec.plain_dim :], written

    def _by_head(
        self, weight: Float[Array, "outputs latent"] | Quantized, dtype: DTypeLike
    ) -> tuple[Float[Array, "heads rows groups lanes"], Float[Array, "heads rows groups"] | float]:
        """`key_value`, and the factor on each group of a row's lanes. Applying those to the matrix would copy it."""
        rows = (self.spec.heads, self.spec.plain_dim + self.spec.value_dim)
        if isinstance(weight, Quantized):
            return weight.unscaled(dtype).reshape(*rows, -1, weight.block[1]), weight.row_factors().reshape(*rows, -1)
        return weight.reshape(*rows, 1, -1).astype(dtype), 1.0

    def _attend(
        self, queries: Heads, keys: Heads, values: Heads, ring: Ring | None, context: Context
    ) -> tuple[Heads, Ring | None]:
        attend = partial(attention, window=self.spec.window, scale=self.spec.scale, backend=context.backend)
        return attend(queries, keys, values, ring, context.cache_layer, context.span._replace(ahead=None))
