"""Per-layer inputs, described as data. Each layer gets a short vector that depends on the token alone."""

from dataclasses import dataclass

from jaxllm.spec.feed_forward import Activation
from jaxllm.spec.parameter import Parameters, embedding, matrix
from jaxllm.spec.part import Norms, NormSpec, PartSpec, norm_parameters

PER_LAYER_TABLE = "per_layer_embedding.table"


@dataclass(frozen=True)
class PerLayerEmbeddingSpec:
    """Makes every layer's input: a row of a table of its own, plus a normed projection of the token's embedding."""

    width: int  # of one layer's input
    norm: NormSpec

    def parameters(self, vocab_size: int, dim: int, layers: int) -> Parameters:
        declared = {
            "table": embedding((vocab_size, layers * self.width), ("vocab", "embed")),
            # Every device needs every layer's input, so each makes all of them, and needs no collective.
            "projection": matrix((layers * self.width, dim), (None, "embed")),
        }
        return declared | norm_parameters(self.width, {"norm": self.norm})


@dataclass(frozen=True)
class PerLayerInputSpec(PartSpec):
    """The part of a layer that reads its input. It is a gated MLP, with that input in place of the `up` matmul."""

    width: int
    activation: Activation
    post_norm: NormSpec

    @property
    def norms(self) -> Norms:
        return {"post_norm": self.post_norm}

    def parameters(self, dim: int) -> Parameters:
        # These are too narrow to be worth the all-reduce that splitting them over tp would cost.
        declared = {
            "gate": matrix((self.width, dim), (None, "embed")),
            "down": matrix((dim, self.width), ("embed", None)),
        }
        return declared | norm_parameters(dim, self.norms)

    def activations(self, dim: int, tp: int) -> int:
        return 4 * self.width + 2 * dim
