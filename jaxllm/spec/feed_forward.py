"""A layer's feed-forward parts, described as data. It has a dense MLP, routed experts, or both."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from jaxllm.spec.parameter import NEAR_ONE, ZEROS, Parameter, Parameters, bias_of, matrix, vector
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


class Clamp(NamedTuple):
    """With it, a gated MLP computes `activation(sharpness * gate) / sharpness * (up + 1)`.

    First `gate` is cut off above `limit`, and `up` on both sides.
    """

    limit: float
    sharpness: float


class SigmoidRouting(NamedTuple):
    """With it, an expert's share is the sigmoid of its score, and a stored bias is added to that only to choose.

    The experts form consecutive groups. A token chooses within the groups whose two best experts add up to the most.
    """

    groups: int
    kept_groups: int
    share_scale: float  # multiplies the shares last of all


def expert_axes(width: int, dim: int) -> tuple[str | None, str | None]:
    """The logical axes of the experts and of their width.

    Devices share out whole experts, since a narrow one tiles badly when it is split. But experts that are wider than
    the model are few, and a token would leave most devices idle. So each of those is split, as an MLP is.
    """
    return (None, "mlp") if width > dim else ("experts", None)


@dataclass(frozen=True)
class ExpertsSpec(PartSpec):
    """Gated MLPs, of which each token goes to the `active` best. By default a softmax weighs them."""

    count: int
    active: int
    width: int
    activation: Activation = "silu"
    # With this, the router's input, the experts' input and their sum each get a norm, and pre_mlp_norm does not apply.
    own_norm: NormSpec | None = None
    score_scale: float = 1.0
    has_scales: bool = False  # whether a learned factor multiplies each expert's output
    has_biases: bool = False  # whether the router and each of an expert's matrices add one
    shares_sum_to_one: bool = True  # whether the shares of the chosen experts are rescaled to do so
    clamp: Clamp | None = None
    sigmoid_routing: SigmoidRouting | None = None

    @property
    def norms(self) -> Norms:
        return dict.fromkeys(("pre_norm", "post_norm", "router_norm"), self.own_norm)

    def parameters(self, dim: int) -> Parameters:
        experts, width = expert_axes(self.width, dim)
        declared = {
            # The router is small, and rounding it to int8 would flip its choices.
            "router": matrix((self.count, dim), (None, "embed"), quantizes=False),
            "gate": matrix((self.count, self.width, dim), (experts, width, "embed"), indexed=True),
            "up": matrix((self.count, self.width, dim), (experts, width, "embed"), indexed=True),
            "down": matrix((self.count, dim, self.width), (experts, "embed", width), indexed=True),
        }
        if self.has_biases:
            declared |= {f"{name}_bias": bias_of(weight) for name, weight in declared.items()}
        if self.has_scales:
            declared["scales"] = vector(self.count, "gain", NEAR_ONE)
        if self.sigmoid_routing:
            # The experts' biases differ by far less than their size, so rounding them would change the choices.
            declared["choice_bias"] = vector(self.count, "constant", ZEROS)._replace(narrows=False)
        return declared | norm_parameters(dim, self.norms)

    def activations(self, dim: int, tp: int) -> int:
        """Every device has a row for each of a token's choices, whichever experts it holds."""
        _, width_axis = expert_axes(self.width, dim)
        return self.active * (2 * dim + 4 * self.width // (tp if width_axis else 1))

    def share_used(self, parameter: Parameter) -> float:
        return self.active / self.count if parameter.indexed else 1.0
