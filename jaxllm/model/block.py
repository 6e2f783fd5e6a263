"""One decoder layer."""

from flax import nnx
from jaxtyping import Array, Float

from jaxllm.kernels.blockwise import Ring
from jaxllm.model.attention import Attention, Context
from jaxllm.model.mlp import MLP
from jaxllm.model.norm import RMSNorm, optional_norm
from jaxllm.spec import BlockSpec


class Block(nnx.Module):
    def __init__(self, spec: BlockSpec, dim: int) -> None:
        self.pre_attention_norm = RMSNorm(spec.pre_attention_norm, dim)
        self.attention = Attention(spec.attention, dim)
        self.post_attention_norm = optional_norm(spec.post_attention_norm, dim)
        self.pre_mlp_norm = RMSNorm(spec.pre_mlp_norm, dim)
        self.mlp = MLP(dim, spec.mlp_dim)
        self.post_mlp_norm = optional_norm(spec.post_mlp_norm, dim)

    def __call__(
        self, x: Float[Array, "batch time dim"], ring: Ring | None, context: Context
    ) -> tuple[Float[Array, "batch time dim"], Ring | None]:
        mixed, ring = self.attention(self.pre_attention_norm(x), ring, context)
        x = x + self.post_attention_norm(mixed)
        return x + self.post_mlp_norm(self.mlp(self.pre_mlp_norm(x), context.backend)), ring
