"""Preferred Networks' PLaMo 3."""

from typing import Any

from etils.epath import Path
from pydantic import PositiveFloat

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families.description import DecoderConfig, Description, LayerType, check_heads
from jaxllm.families.rope import Factor, Theta, rope_spec
from jaxllm.families.tensors import under
from jaxllm.limits import HeadDim, Heads, Layers, Tokens
from jaxllm.spec import AttentionSpec, BlockSpec, MLPSpec, ModelSpec, NormSpec, RopeSpec, period_and_tail

_MODEL_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "head": "lm_head.weight",
}
_LAYER_TENSORS = {
    "pre_attention_norm.weight": "pre_mixer_norm.weight",
    "attention.query": "mixer.qkv_proj.weight",
    "attention.key": "mixer.qkv_proj.weight",
    "attention.value": "mixer.qkv_proj.weight",
    "attention.query_norm.weight": "mixer.q_norm.weight",
    "attention.key_norm.weight": "mixer.k_norm.weight",
    "attention.output": "mixer.o_proj.weight",
    "post_attention_norm.weight": "post_mixer_norm.weight",
    "pre_mlp_norm.weight": "pre_mlp_norm.weight",
    "mlp.gate": "mlp.gate_up_proj.weight",
    "mlp.up": "mlp.gate_up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
    "post_mlp_norm.weight": "post_mlp_norm.weight",
}
_HEAD_PADDING = 16


class _Config(DecoderConfig):
    """`linear_type` is absent on purpose: the 31B bases say "fp8" and are BF16."""

    num_key_value_heads: Heads
    max_position_embeddings: Tokens
    head_dim: HeadDim = 128
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = True
    scale_embedding: bool = False
    sliding_window_pattern: Layers = 8
    window_size: Tokens | None = None
    sliding_window: Tokens | list[Tokens | None] | None = None
    layer_types: list[LayerType] | None = None
    rope_theta: Theta | None = None
    rope_global_theta: Theta | None = None
    rope_local_theta: Theta | None = None
    rope_scaling_factor: Factor | None = None
    initial_context_length: Tokens | None = None
    rope_parameters: dict[LayerType, dict[str, Any]] | None = None

    def nested_rope(self, kind: LayerType) -> dict[str, Any]:
        return (self.rope_parameters or {}).get(kind, {})

    @property
    def yarn_factor(self) -> float | None:
        return self.rope_scaling_factor or self.nested_rope("full_attention").get("factor")

    @property
    def is_global(self) -> list[bool]:
        return [(layer + 1) % self.sliding_window_pattern == 0 for layer in range(self.num_hidden_layers)]


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    check_heads(heads, kv_heads, head_dim, where)
    norm = NormSpec(config.rms_norm_eps, offset=1.0)

    def block(rope: RopeSpec, window: int | None) -> BlockSpec:
        return BlockSpec(
            AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope, window, qk_norm=norm),
            MLPSpec(config.intermediate_size),
            pre_attention_norm=norm,
            post_attention_norm=NormSpec(config.rms_norm_eps, offset=1 / 5),
            pre_mlp_norm=norm,
            post_mlp_norm=NormSpec(config.rms_norm_eps, offset=5**-1.5),
        )

    window = _stated_window(config, where) + _sees_one_more_key(config, folder)
    local, full = block(_local_rope(config, where), window), block(_global_rope(config, where), None)
    layers = [full if is_global else local for is_global in config.is_global]
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        context_length=config.max_position_embeddings,
        segments=period_and_tail(layers, config.sliding_window_pattern),
        final_norm=norm,
        head_rows=None if config.tie_word_embeddings else config.vocab_size + -config.vocab_size % _HEAD_PADDING,
        embedding_scale=config.hidden_size**0.5 if config.scale_embedding else 1.0,
    )
    tables = [under("model.layers.layers.{layer}", _LAYER_TENSORS)] * config.num_hidden_layers
    return Description(spec, _MODEL_TENSORS, tables, r"lm_head\.weight", raw, prefers_stored_head=False)


def _stated_window(config: _Config, where: str) -> int:
    pattern = f"sliding_window_pattern {config.sliding_window_pattern} over {config.num_hidden_layers} layers"
    if config.layer_types and [kind == "full_attention" for kind in config.layer_types] != config.is_global:
        raise JaxLLMError(f"{where}: layer_types contradicts {pattern}.")
    older = config.sliding_window
    if isinstance(older, list):
        sizes = {size for size in older if size}
        if [size is None for size in older] != config.is_global or len(sizes) > 1:
            raise JaxLLMError(
                f"{where}: the sliding_window list contradicts {pattern}. "
                "It must hold null for each global layer, and one size for all the others."
            )
        older = next(iter(sizes), None)
    if not (window := config.window_size or older):
        raise JaxLLMError(f"{where}: window_size is missing. Engines disagree on its default, so add it.")
    return window


def _sees_one_more_key(config: _Config, folder: Path | None) -> bool:
    """The 4K releases' code lets a local query see W + 1 keys, and no config key says so."""
    if folder and (code := folder / "modeling_plamo.py").is_file():
        return b"Plamo3Cache" in code.read_bytes()
    return config.yarn_factor is None


def _local_rope(config: _Config, where: str) -> RopeSpec:
    nested = config.nested_rope("sliding_attention")
    theta = config.rope_local_theta or nested.get("rope_theta") or 10000.0
    return rope_spec(nested | {"rope_theta": theta}, config.head_dim, where)


def _global_rope(config: _Config, where: str) -> RopeSpec:
    nested = config.nested_rope("full_attention")
    if not (theta := config.rope_theta or config.rope_global_theta or nested.get("rope_theta")):
        raise JaxLLMError(f"{where}: rope_theta is missing. Engines disagree on its default, so add it.")
    if nested.get("rope_type", "yarn") not in ("yarn", "default"):
        raise JaxLLMError(f"{where}: PLaMo 3 has no rope_type {nested['rope_type']!r}, only yarn and default.")
    if config.yarn_factor in (None, 1):
        return rope_spec({"rope_theta": theta}, config.head_dim, where)
    if not (original := config.initial_context_length or nested.get("original_max_position_embeddings")):
        raise JaxLLMError(f"{where}: rope_scaling_factor turns YaRN on, which needs initial_context_length.")
    flat = {"rope_theta": theta, "factor": config.yarn_factor, "original_max_position_embeddings": original}
    return rope_spec({"truncate": False} | nested | flat | {"rope_type": "yarn"}, config.head_dim, where)
