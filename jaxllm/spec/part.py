"""The base of a layer's parts, which are its attention, its dense MLP and its experts, and the norms that they use."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from jaxllm.spec.parameter import NEAR_ONE, Parameter, Parameters, Uniform, vector, within


@dataclass(frozen=True)
class NormSpec:
    """An RMSNorm whose gain is `offset + weight`."""

    epsilon: float
    offset: float = 0.0

    def parameters(self, dim: int) -> Parameters:
        init = Uniform(0.0, NEAR_ONE.radius * self.offset) if self.offset else NEAR_ONE
        return {"weight": vector(dim, "gain", init)}


Norms = dict[str, NormSpec | None]  # by attribute, with None for one that is left out


class PartSpec(ABC):
    """The cost model and the mesh rules ask a part these questions, so a new kind of part changes neither."""

    @abstractmethod
    def parameters(self, dim: int) -> Parameters:
        """The parameters that it has in one layer of a model of width `dim`."""

    @abstractmethod
    def activations(self, dim: int, tp: int) -> int:
        """About how many values one token has inside it, on each of the `tp` devices that share it."""

    @property
    def norms(self) -> Norms:
        return {}

    def share_used(self, parameter: Parameter) -> float:
        """The share of one of its matrices that a token is multiplied by."""
        return 1.0

    def left_undivided(self, tp: int) -> str | None:
        """Names a size that `tp` must divide and does not, if there is one."""
        return None


def norm_parameters(dim: int, norms: Norms) -> Parameters:
    declared: Parameters = {}
    for name, norm in norms.items():
        if norm:
            declared |= within(name, norm.parameters(dim))
    return declared
