"""One layer, described as data: its parts, and the norms around them."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

from jaxllm.spec.attention import AttentionSpec
from jaxllm.spec.feed_forward import ExpertsSpec, MLPSpec
from jaxllm.spec.latent_attention import LatentAttentionSpec
from jaxllm.spec.parameter import ONES, Parameters, vector, within
from jaxllm.spec.part import Norms, NormSpec, PartSpec, norm_parameters
from jaxllm.spec.per_layer_input import PerLayerInputSpec


@dataclass(frozen=True)
class BlockSpec:
    """A layer adds its attention to the residual stream, and then its feed-forward: `mlp`, `experts` or their sum.

    Each field is named as the module's attribute is, and so as the paths of its parameters begin.
    """

    attention: AttentionSpec | LatentAttentionSpec
    mlp: MLPSpec | None = None
    experts: ExpertsSpec | None = None
    _: KW_ONLY
    pre_attention_norm: NormSpec
    post_attention_norm: NormSpec | None = None
    pre_mlp_norm: NormSpec
    post_mlp_norm: NormSpec | None = None  # of the whole feed-forward
    post_dense_norm: NormSpec | None = None  # of the MLP alone, before the experts are added to it
    per_layer_input: PerLayerInputSpec | None = None  # adds to the stream after the feed-forward
    scaled: bool = False  # whether a stored scalar multiplies the block's output

    def __post_init__(self) -> None:
        has_own_norms = bool(self.experts and self.experts.own_norm)
        assert self.mlp or self.experts, "a layer needs an MLP or experts"
        assert self.mlp or not has_own_norms, "nothing would read pre_mlp_norm"
        assert (self.mlp and self.experts) or not self.post_dense_norm, "post_dense_norm needs an MLP and experts"

    @property
    def parts(self) -> dict[str, PartSpec]:
        return {name: value for name, value in vars(self).items() if isinstance(value, PartSpec)}

    @property
    def norms(self) -> dict[str, NormSpec]:
        """Every norm of the layer and of its parts, by path."""
        found = self._own_norms()
        for name, part in self.parts.items():
            found |= {f"{name}.{path}": norm for path, norm in part.norms.items()}
        return {path: norm for path, norm in found.items() if norm}

    def parameters(self, dim: int) -> Parameters:
        """The parameters of one layer, in a model of width `dim`."""
        declared = norm_parameters(dim, self._own_norms())
        for name, part in self.parts.items():
            declared |= within(name, part.parameters(dim))
        if self.scaled:
            declared["scale"] = vector(1, "constant", ONES)
        return declared

    def with_parts(self, change: Callable[[Any], PartSpec]) -> "BlockSpec":
        """The layer with `change` applied to each of its parts."""
        changed: dict[str, Any] = {name: change(part) for name, part in self.parts.items()}
        return replace(self, **changed)

    def _own_norms(self) -> Norms:
        return {name: value for name, value in vars(self).items() if isinstance(value, NormSpec)}
