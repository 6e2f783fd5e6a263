"""The changes to an architecture that an ablation makes, whatever the family's config can say."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from pydantic import BaseModel, PositiveFloat

from jaxllm.errors import JaxLLMError
from jaxllm.spec import Activation, AttentionSpec, BlockSpec, ModelSpec, NormSpec, RopeSpec


class Switches(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    """Only the switches that were given are applied, so the defaults here mean nothing."""

    qk_norm: bool = True
    post_norms: bool = True
    value_norm: bool = True
    norm_offsets: bool = True
    local_attention: bool = True
    rope: bool = True
    activation: Activation = "silu"
    attention_scale: PositiveFloat = 1.0
    embedding_scale: PositiveFloat = 1.0
    logit_cap: PositiveFloat | None = None

    def applied_to(self, spec: ModelSpec) -> ModelSpec:
        for name in _CHANGES:
            if name in self.model_fields_set:
                spec = _CHANGES[name](spec, getattr(self, name))
        return spec


def _with_attention(spec: ModelSpec, fields: Callable[[BlockSpec], dict[str, Any]]) -> ModelSpec:
    return spec.with_blocks(lambda block: replace(block, attention=replace(block.attention, **fields(block))))


def _qk_norm(spec: ModelSpec, on: bool) -> ModelSpec:
    def norm(block: BlockSpec) -> NormSpec | None:
        existing = _grouped_query(block, "qk_norm").qk_norm
        return _norm(block, existing) if on else None

    return _with_attention(spec, lambda block: {"qk_norm": norm(block)})


def _grouped_query(block: BlockSpec, switch: str) -> AttentionSpec:
    if not isinstance(block.attention, AttentionSpec):
        raise JaxLLMError(f"overrides: {switch} does not apply to latent attention, whose cache holds no heads.")
    return block.attention


def _post_norms(spec: ModelSpec, on: bool) -> ModelSpec:
    def changed(block: BlockSpec) -> BlockSpec:
        names = ("post_attention_norm", "post_mlp_norm")
        norms: dict[str, Any] = {name: _norm(block, getattr(block, name)) if on else None for name in names}
        return replace(block, **norms)

    return spec.with_blocks(changed)


def _norm(block: BlockSpec, existing: NormSpec | None) -> NormSpec:
    """A norm that is added is of the kind that the layer begins with."""
    return existing or block.pre_attention_norm


def _value_norm(spec: ModelSpec, on: bool) -> ModelSpec:
    def epsilon(block: BlockSpec) -> float | None:
        existing = _grouped_query(block, "value_norm").value_norm_epsilon
        return (existing or block.pre_attention_norm.epsilon) if on else None

    return _with_attention(spec, lambda block: {"value_norm_epsilon": epsilon(block)})


def _activation(spec: ModelSpec, name: Activation) -> ModelSpec:
    def changed(part: Any) -> Any:
        return replace(part, activation=name) if hasattr(part, "activation") else part

    return spec.with_blocks(lambda block: block.with_parts(changed))


def _without_offsets(spec: ModelSpec) -> ModelSpec:
    def plain(part: Any) -> Any:
        norms = {name: NormSpec(value.epsilon) for name, value in vars(part).items() if isinstance(value, NormSpec)}
        return replace(part, **norms)

    return plain(spec.with_blocks(lambda block: plain(block.with_parts(plain))))


def _without_windows(spec: ModelSpec) -> ModelSpec:
    return _with_attention(spec, lambda _: {"window": None})


def _without_rope(spec: ModelSpec) -> ModelSpec:
    return _with_attention(spec, lambda block: {"rope": RopeSpec((0.0,) * len(block.attention.rope.frequencies))})


def _only_off(name: str, without: Callable[[ModelSpec], ModelSpec]) -> Callable[[ModelSpec, bool], ModelSpec]:
    """Serves a feature whose settings we could not choose for a model that lacks it."""

    def change(spec: ModelSpec, on: bool) -> ModelSpec:
        if on and without(spec) == spec:
            raise JaxLLMError(f"overrides: {name} can only be switched off, and this model does not have it.")
        return spec if on else without(spec)

    return change


_CHANGES: dict[str, Callable[[ModelSpec, Any], ModelSpec]] = {
    "qk_norm": _qk_norm,
    "post_norms": _post_norms,
    "value_norm": _value_norm,
    "norm_offsets": _only_off("norm_offsets", _without_offsets),
    "local_attention": _only_off("local_attention", _without_windows),
    "rope": _only_off("rope", _without_rope),
    "activation": _activation,
    "attention_scale": lambda spec, scale: _with_attention(spec, lambda _: {"scale": scale}),
    "embedding_scale": lambda spec, scale: replace(spec, embedding_scale=scale),
    "logit_cap": lambda spec, cap: replace(spec, logit_cap=cap),
}
