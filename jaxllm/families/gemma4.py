"""Google's Gemma 4: the dense 31B, the 26B-A4B mixture of experts, and the small E2B and E4B."""

from dataclasses import replace
from typing import Any, Literal

from etils.epath import Path
from pydantic import BaseModel, NonNegativeInt, PositiveFloat

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families import gemma3, gemma4_small
from jaxllm.families.description import Description, LayerType, check_heads, local_layers, text_config
from jaxllm.families.gemma4_vision import describe_tower
from jaxllm.families.rope import rope_spec
from jaxllm.families.tensors import under
from jaxllm.limits import Experts, HeadDim, Heads, Tokens, Width
from jaxllm.spec import AttentionSpec, BlockSpec, ExpertsSpec, MLPSpec, ModelSpec, NormSpec, period_and_tail

# Other architectures that share the name.
OTHER_TYPES = {
    "gemma4_unified": "Gemma 4 12B",
    "gemma4_unified_text": "Gemma 4 12B",
    "gemma4_assistant": "a Gemma 4 draft model",
}

_LAYER_TENSORS = gemma3.LAYER_TENSORS | {
    "post_dense_norm.weight": "post_feedforward_layernorm_1.weight",
    "experts.router_norm.weight": "router.scale",
    "experts.router": "router.proj.weight",
    "experts.scales": "router.per_expert_scale",
    "experts.pre_norm.weight": "pre_feedforward_layernorm_2.weight",
    "experts.gate": "experts.gate_up_proj",
    "experts.up": "experts.gate_up_proj",
    "experts.down": "experts.down_proj",
    "experts.post_norm.weight": "post_feedforward_layernorm_2.weight",
    "scale": "layer_scalar",
}
_CARRIED = r"model\.(vision_tower|embed_vision|audio_tower|embed_audio)\..*|lm_head\.weight"

_DEFAULT_ROPE: dict[LayerType, dict[str, Any]] = {
    "sliding_attention": {"rope_theta": 1e4},
    "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
}


class _Heads(BaseModel, extra="forbid"):
    head_dim: HeadDim | None = None
    num_key_value_heads: Heads | None = None


class _Config(gemma4_small.Config):
    """The defaults are those of transformers."""

    num_key_value_heads: Heads = 4
    head_dim: HeadDim = 256
    global_head_dim: HeadDim = 512
    num_global_key_value_heads: Heads | None = None
    per_layer_config: dict[NonNegativeInt, _Heads] | None = None  # the newer spelling of the two above
    attention_k_eq_v: bool = False
    sliding_window: Tokens = 512
    layer_types: list[LayerType] | None = None
    rope_parameters: dict[LayerType, dict[str, Any]] | None = None
    max_position_embeddings: Tokens = 131072
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = True
    final_logit_softcapping: PositiveFloat | None = None
    enable_moe_block: bool = False
    num_experts: Experts | None = None
    top_k_experts: Experts | None = None
    moe_intermediate_size: Width | None = None
    # Other values would change the model, and are refused.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    use_bidirectional_attention: Literal["vision"] | None = None


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    multimodal = raw["model_type"] == "gemma4"
    config = validated(_Config, text_config(raw, where) if multimodal else raw, where)
    kinds = _layer_kinds(config, where)
    layers = [_block(config, layer, kind, where) for layer, kind in enumerate(kinds)]
    # In transformers the outer config decides, and the text's own only for a text-only model.
    tied = raw.get("tie_word_embeddings", True) if multimodal else config.tie_word_embeddings
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        context_length=config.max_position_embeddings,
        segments=period_and_tail(layers, kinds.index("full_attention") + 1),
        final_norm=NormSpec(config.rms_norm_eps),
        head_rows=None if tied else config.vocab_size,
        embedding_scale=config.hidden_size**0.5,
        logit_cap=config.final_logit_softcapping,
    )
    root = "model.language_model" if multimodal else "model"
    model = {
        "embedding": f"{root}.embed_tokens.weight",
        "final_norm.weight": f"{root}.norm.weight",
        "head": "lm_head.weight",
    }
    tables = [under(root + ".layers.{layer}", _LAYER_TENSORS)] * config.num_hidden_layers
    described = Description(spec, model, tables, _CARRIED, raw)
    if config.hidden_size_per_layer_input or config.num_kv_shared_layers:
        return gemma4_small.extended(described, config, root, where)
    try:
        return (
            replace(described, tower=describe_tower(raw, spec, _LAYER_TENSORS))
            if raw.get("vision_config")
            else described
        )
    except JaxLLMError as error:  # its text still runs
        return replace(described, why_blind=f"this model's vision tower cannot run ({error})")


def _layer_kinds(config: _Config, where: str) -> list[LayerType]:
    count = config.num_hidden_layers
    is_local = local_layers(config.layer_types, [(layer + 1) % 6 != 0 for layer in range(count)], where)
    kinds: list[LayerType] = ["sliding_attention" if local else "full_attention" for local in is_local]
    if (last := max(config.per_layer_config or [0])) >= count:
        raise JaxLLMError(f"{where}: per_layer_config names layer {last}, and num_hidden_layers is {count}.")
    return [*kinds[:-1], "full_attention"]  # the last is global whatever the config says


def _block(config: _Config, layer: int, kind: LayerType, where: str) -> BlockSpec:
    is_global, norm = kind == "full_attention", NormSpec(config.rms_norm_eps)
    own = (config.per_layer_config or {}).get(layer, _Heads())
    if config.per_layer_config is None and is_global:
        global_heads = config.num_global_key_value_heads if config.attention_k_eq_v else None
        own = _Heads(head_dim=config.global_head_dim, num_key_value_heads=global_heads)
    kv_heads, head_dim = own.num_key_value_heads or config.num_key_value_heads, own.head_dim or config.head_dim
    check_heads(config.num_attention_heads, kv_heads, head_dim, where)
    attention = AttentionSpec(
        config.num_attention_heads,
        kv_heads,
        head_dim,
        scale=1.0,
        rope=rope_spec((config.rope_parameters or _DEFAULT_ROPE).get(kind, {}), head_dim, f"{where}, {kind}"),
        window=None if is_global else config.sliding_window,
        qk_norm=norm,
        value_norm_epsilon=norm.epsilon,
        values_from_keys=is_global and config.attention_k_eq_v,
        two_way=not is_global and config.use_bidirectional_attention == "vision",
    )
    experts = _experts(config, norm, where) if config.enable_moe_block else None
    return BlockSpec(
        attention,
        MLPSpec(config.intermediate_size, "gelu_tanh"),
        experts,
        pre_attention_norm=norm,
        post_attention_norm=norm,
        pre_mlp_norm=norm,
        post_mlp_norm=norm,
        post_dense_norm=norm if experts else None,
        scaled=True,
    )


def _experts(config: _Config, norm: NormSpec, where: str) -> ExpertsSpec:
    count, active, width = config.num_experts, config.top_k_experts, config.moe_intermediate_size
    if not (count and active and width):
        raise JaxLLMError(f"{where}: enable_moe_block needs num_experts, top_k_experts and moe_intermediate_size.")
    if active > count:
        raise JaxLLMError(f"{where}: top_k_experts is {active}, which is more than num_experts, {count}.")
    return ExpertsSpec(count, active, width, "gelu_tanh", norm, score_scale=config.hidden_size**-0.5, has_scales=True)
