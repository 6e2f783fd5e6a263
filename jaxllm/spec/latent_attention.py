"""Multi-head latent attention, described as data."""

from dataclasses import dataclass

from jaxllm.spec.attention import AttentionPart, HeadShapes, RopeSpec
from jaxllm.spec.parameter import Parameters, matrix
from jaxllm.spec.part import Norms, NormSpec, norm_parameters


@dataclass(frozen=True)
class LatentAttentionSpec(AttentionPart):
    """Every head's key and value are made from one short vector, the latent. The heads also share one rotary key.

    A head's query and key are `plain_dim` lanes that RoPE leaves alone, and then `rotary_dim` lanes that it turns.
    """

    heads: int
    plain_dim: int
    rotary_dim: int
    value_dim: int
    kv_latent_dim: int
    query_latent_dim: int | None  # with None, the queries are made straight from the input
    latent_norm: NormSpec
    scale: float
    rope: RopeSpec
    pairs_neighbours: bool  # whether RoPE pairs lanes 2j and 2j + 1 instead
    window: int | None = None

    @property
    def norms(self) -> Norms:
        query_norm = self.latent_norm if self.query_latent_dim else None
        return {"query_latent_norm": query_norm, "kv_latent_norm": self.latent_norm}

    def parameters(self, dim: int) -> Parameters:
        query_rows = self.heads * (self.plain_dim + self.rotary_dim)
        key_value_rows = self.heads * (self.plain_dim + self.value_dim)
        # Every head reads the latents, so each device makes all of them, and needs no collective.
        declared = {
            "query": matrix((query_rows, self.query_latent_dim or dim), ("heads", "embed")),
            "kv_latent": matrix((self.kv_latent_dim + self.rotary_dim, dim), (None, "embed")),
            "key_value": matrix((key_value_rows, self.kv_latent_dim), ("heads", "embed")),
            "output": matrix((dim, self.heads * self.value_dim), ("embed", "heads")),
        }
        if self.query_latent_dim:
            declared["query_latent"] = matrix((self.query_latent_dim, dim), (None, "embed"))
            declared |= norm_parameters(self.query_latent_dim, {"query_latent_norm": self.latent_norm})
        return declared | norm_parameters(self.kv_latent_dim, {"kv_latent_norm": self.latent_norm})

    def activations(self, dim: int, tp: int) -> int:
        latents = self.kv_latent_dim + (self.query_latent_dim or 0)
        return 2 * latents + 4 * self.heads * (self.plain_dim + self.rotary_dim + self.value_dim) // tp

    def head_shapes(self, tp: int = 1, *, cached: bool = True) -> HeadShapes:
        """The cache holds one head, whose key is the rotary key and whose value is the latent."""
        if not cached:
            head_dim = self.plain_dim + self.rotary_dim
            return HeadShapes(self.heads, head_dim, head_dim, self.value_dim)
        query_dim = self.rotary_dim + self.kv_latent_dim
        return HeadShapes(self.whole_on_each_device(1, tp), query_dim, self.rotary_dim, self.kv_latent_dim)
