"""A layer's feed-forward parts, described as data. It has a dense MLP, routed experts, or both."""

from dataclasses import dataclass
from typing import Literal

from jaxllm.spec.parameter import NEAR_ONE, Parameter, Parameters, matrix, vector
from jaxllm.spec.part import Norms, NormSpec, PartSpec, norm_parameters

Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class MLPSpec(PartSpec):
    """A gated MLP that every token goes through."""

    width: int
    activation: Activation = "silu"

    def parameters(self, dim: int) -> Parameters:
        return {
            "gate": matrix((self.width, dim), ("mlp", "embed")),
            "up": matrix((self.width, dim), ("mlp", "embed")),
            "down": matrix((dim, self.width), ("embed", "mlp")),
        }

    def activations(self, dim: int, tp: int) -> int:
        return 4 * self.width // tp

    def left_undivided(self, tp: int) -> str | None:
        return f"the MLP width {self.width}" if self.width % tp else None


@dataclass(frozen=True)
class ExpertsSpec(PartSpec):
    """Gated MLPs, of which each token goes to the `active` best. A softmax over their scores weighs them."""

    count: int
    active: int
    width: int
    activation: Activation = "silu"
    # With this, the router's input, the experts' input and their sum each get a norm, and pre_mlp_norm does not apply.
    own_norm: NormSpec | None = None
    score_scale: float = 1.0
    has_scales: bool = False  # whether a learned factor multiplies each expert's output

    @property
    def norms(self) -> Norms:
        return dict.fromkeys(("pre_norm", "post_norm", "router_norm"), self.own_norm)

    def parameters(self, dim: int) -> Parameters:
        declared = {
            # The router is small, and rounding it to int8 would flip its choices.
            "router": matrix((self.count, dim), (None, "embed"), quantizes=False),
            "gate": matrix((self.count, self.width, dim), ("experts", None, "embed"), indexed=True),
            "up": matrix((self.count, self.width, dim), ("experts", None, "embed"), indexed=True),
            "down": matrix((self.count, dim, self.width), ("experts", "embed", None), indexed=True),
        }
        if self.has_scales:
            declared["scales"] = vector(self.count, "gain", NEAR_ONE)
        return declared | norm_parameters(dim, self.norms)

    def activations(self, dim: int, tp: int) -> int:
        """Every device has a row for each of a token's choices, whichever experts it holds."""
        return self.active * (2 * dim + 4 * self.width)

    def share_used(self, parameter: Parameter) -> float:
        return self.active / self.count if "experts" in parameter.axes else 1.0
