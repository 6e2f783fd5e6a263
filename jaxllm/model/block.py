"""One decoder layer."""

import jax
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.kernels.ring import Ring
from jaxllm.model.attention import Attention
from jaxllm.model.context import Context
from jaxllm.model.experts import Experts
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import RMSNorm, optional_norm
from jaxllm.model.part import Part
from jaxllm.spec import BlockSpec


class Block(Part):
    """Holds a stack of layers, along the first axis of each parameter. The scan calls it with one layer's slices."""

    scale: nnx.Param  # only where the spec has one

    def __init__(self, spec: BlockSpec) -> None:
        self.spec = spec
        self.pre_attention_norm = RMSNorm(spec.pre_attention_norm)
        self.attention = Attention(spec.attention)
        self.post_attention_norm = optional_norm(spec.post_attention_norm)
        self.pre_mlp_norm = RMSNorm(spec.pre_mlp_norm)
        self.mlp = MLP(spec.activation)
        if spec.experts:
            self.post_dense_norm = RMSNorm(spec.experts.norm)
            self.experts = Experts(spec.experts, spec.activation)
        self.post_mlp_norm = optional_norm(spec.post_mlp_norm)

    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        mixed, ring = self.attention(context.whole(self.pre_attention_norm(x)), ring, context)
        x = x + self.post_attention_norm(context.split(mixed))
        y = context.split(self.mlp(context.whole(self.pre_mlp_norm(x)), context.backend))
        if hasattr(self, "experts"):
            y = self.post_dense_norm(y) + context.split(self.experts(context.whole(x), context))
        x = x + self.post_mlp_norm(y)
        return self._scaled(x) if hasattr(self, "scale") else x, ring

    def _scaled(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        scale = self.scale.get_value().astype(x.dtype)
        # Without a gradient, a constant also stays as it is under nnx.Optimizer, which trains every parameter.
        is_constant = self.scale.get_metadata().get("kind") == "constant"
        return x * (jax.lax.stop_gradient(scale) if is_constant else scale)
