"""One decoder layer."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.kernels.ring import Ring
from jaxllm.model.attention import Attention
from jaxllm.model.context import Context
from jaxllm.model.experts import Experts
from jaxllm.model.latent_attention import LatentAttention
from jaxllm.model.mlp import MLP
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import RMSNorm, optional_norm
from jaxllm.model.per_layer_input import PerLayerInput
from jaxllm.spec import AttentionSpec, BlockSpec, LatentAttentionSpec

Stream = Float[Array, "batch time dim"]


class Block(BaseModule):
    """Holds a stack of layers, along the first axis of each parameter. The scan calls it with one layer's slices."""

    scale: nnx.Param  # only where the spec has one

    def __init__(self, spec: BlockSpec) -> None:
        self.spec = spec
        self.pre_attention_norm = RMSNorm(spec.pre_attention_norm)
        self.attention = _attention_for(spec.attention)
        self.post_attention_norm = optional_norm(spec.post_attention_norm)
        self.pre_mlp_norm = RMSNorm(spec.pre_mlp_norm)
        if spec.mlp:
            self.mlp = MLP(spec.mlp.activation)
        if spec.experts:
            self.experts = Experts(spec.experts)
            self.post_dense_norm = optional_norm(spec.post_dense_norm)
        self.post_mlp_norm = optional_norm(spec.post_mlp_norm)
        if spec.per_layer_input:
            self.per_layer_input = PerLayerInput(spec.per_layer_input)

    def __call__(self, x: Stream, ring: Ring | None, context: Context) -> tuple[Stream, Ring | None]:
        mixed, ring = self.attention(context.whole(self.pre_attention_norm(x)), ring, context)
        x = x + self.post_attention_norm(context.split(mixed))
        x = x + self.post_mlp_norm(self._feed_forward(x, context))
        return self._finished(x, context), ring

    def _feed_forward(self, x: Stream, context: Context) -> Stream:
        """The output of the dense MLP, of the experts, or of both added up."""
        normed = context.whole(self.pre_mlp_norm(x))
        if not hasattr(self, "experts"):
            return self._dense(normed, context)
        if not hasattr(self, "mlp"):
            return self._routed(x, normed, context)
        return self.post_dense_norm(self._dense(normed, context)) + self._routed(x, normed, context)

    def _dense(self, normed: Stream, context: Context) -> Stream:
        return context.split(self.mlp(normed, context.backend))

    def _routed(self, x: Stream, normed: Stream, context: Context) -> Stream:
        has_own_norms = self.spec.experts and self.spec.experts.own_norm
        return context.split(self.experts(context.whole(x) if has_own_norms else normed, context))

    def _finished(self, x: Stream, context: Context) -> Stream:
        """Some layers go on to add their per-layer input, and to multiply by a stored scalar."""
        if hasattr(self, "per_layer_input"):
            x = x + self.per_layer_input(x, context)
        if not hasattr(self, "scale"):
            return x
        scale = self.scale.get_value().astype(x.dtype)
        # Without a gradient, a constant also stays as it is under nnx.Optimizer, which trains every parameter.
        is_constant = self.scale.get_metadata().get("kind") == "constant"
        return x * (jax.lax.stop_gradient(scale) if is_constant else scale)


def _attention_for(spec: AttentionSpec | LatentAttentionSpec) -> Attention | LatentAttention:
    return Attention(spec) if isinstance(spec, AttentionSpec) else LatentAttention(spec)
