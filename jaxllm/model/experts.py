"""A mixture of experts: a router picks a few gated MLPs for each token, and none is dropped."""

from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllm.kernels.experts import ExpertWeights, mix_experts
from jaxllm.kernels.int8 import Quantized
from jaxllm.kernels.matmul import Layer, linear
from jaxllm.model.context import Context
from jaxllm.model.mlp import gated
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import optional_norm
from jaxllm.spec import ExpertsSpec


class Experts(BaseModule):
    router: nnx.Param
    scales: nnx.Param  # only where the spec has them
    gate: nnx.Param
    up: nnx.Param
    down: nnx.Param

    def __init__(self, spec: ExpertsSpec) -> None:
        self.activation = spec.activation  # before the spec, whose fields a module refuses as new attributes
        self.spec = spec
        self.router_norm = optional_norm(spec.own_norm)
        self.pre_norm = optional_norm(spec.own_norm)
        self.post_norm = optional_norm(spec.own_norm)

    @jax.named_scope("experts")
    def __call__(self, x: Float[Array, "batch time dim"], context: Context) -> Float[Array, "batch time dim"]:
        chosen, shares = self._route(x, context)
        weights = ExpertWeights(self.gate.get_value(), self.up.get_value(), self.down.get_value())
        weights = jax.tree.map(
            lambda w: w.stack if isinstance(w, Layer) else w, weights, is_leaf=lambda w: isinstance(w, Layer)
        )
        if not isinstance(weights.gate, Quantized):
            weights = jax.tree.map(lambda weight: weight.astype(x.dtype), weights)
        combine = partial(gated, self.activation)
        mixed = mix_experts(self.pre_norm(x), chosen, shares, weights, context.layer, combine, context.backend)
        return self.post_norm(mixed)

    def _route(
        self, x: Float[Array, "batch time dim"], context: Context
    ) -> tuple[Int[Array, "batch time active"], Float[Array, "batch time active"]]:
        """Each token's experts, and the factor on each one's output."""
        scores = linear(self.router_norm(x), self.router.get_value(), context.backend, jnp.float32)
        best, chosen = jax.lax.top_k(scores, self.spec.active)
        # A softmax over the best equals one over all, cut to the best and rescaled to sum 1.
        shares = jax.nn.softmax(best * self.spec.score_scale)
        if self.spec.has_scales:
            shares *= self.scales.get_value().at[chosen].get(mode="promise_in_bounds", wrap_negative_indices=False)
        # Padding and idle rows go to no expert, so they make none be read.
        is_token = jnp.arange(x.shape[1]) < context.span.lengths[:, None]
        return jnp.where(is_token[..., None], chosen, -1), shares
