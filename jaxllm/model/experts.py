"""A mixture of experts: a router picks a few gated MLPs for each token, and none is dropped."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllm.kernels.expert_mlp import NO_BIASES, ExpertBiases, ExpertWeights
from jaxllm.kernels.experts import mix_experts
from jaxllm.kernels.matmul import CompositeWeight, Layer, linear, with_bias
from jaxllm.model.context import Context
from jaxllm.model.mlp import gated
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import optional_norm
from jaxllm.model.routing import route_by_sigmoid, route_by_softmax
from jaxllm.spec import ExpertsSpec


class Experts(BaseModule):
    router: nnx.Param
    gate: nnx.Param
    up: nnx.Param
    down: nnx.Param
    # The rest exist only where the spec has them.
    scales: nnx.Param
    choice_bias: nnx.Param
    router_bias: nnx.Param
    gate_bias: nnx.Param
    up_bias: nnx.Param
    down_bias: nnx.Param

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
        weights = ExpertWeights(*(w if isinstance(w, CompositeWeight) else w.astype(x.dtype) for w in weights))
        inputs = (self.pre_norm(x), chosen, shares, weights, context.layer)
        return self.post_norm(mix_experts(*inputs, self._combine, context.backend, self._biases()))

    def _biases(self) -> ExpertBiases:
        if not self.spec.has_biases:
            return NO_BIASES
        # In float32, so that the sums over tokens in their gradients are too.
        biases = (self.gate_bias, self.up_bias, self.down_bias)
        return ExpertBiases(*(bias.get_value().astype(jnp.float32) for bias in biases))

    def _combine(self, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
        if not self.spec.clamp:
            return gated(self.activation, gate, up)
        limit, sharpness = self.spec.clamp
        sharpened = jnp.minimum(gate.astype(jnp.float32), limit) * sharpness
        shifted = jnp.clip(up.astype(jnp.float32), -limit, limit) + 1
        return (gated(self.activation, sharpened, shifted) / sharpness).astype(up.dtype)

    def _route(
        self, x: Float[Array, "batch time dim"], context: Context
    ) -> tuple[Int[Array, "batch time active"], Float[Array, "batch time active"]]:
        """Each token's experts, and the factor on each one's output."""
        scores = linear(self.router_norm(x), self.router.get_value(), context.backend, jnp.float32)
        if self.spec.has_biases:
            scores = with_bias(scores, self.router_bias.get_value())
        if self.spec.sigmoid_routing:
            chosen, shares = route_by_sigmoid(scores, self.choice_bias.get_value(), self.spec)
        else:
            chosen, shares = route_by_softmax(scores, self.spec)
        if self.spec.has_scales:
            shares *= self.scales.get_value().at[chosen].get(mode="promise_in_bounds", wrap_negative_indices=False)
        # Padding and idle rows go to no expert, so they make none be read.
        is_token = jnp.arange(x.shape[1]) < context.span.lengths[:, None]
        return jnp.where(is_token[..., None], chosen, -1), shares
