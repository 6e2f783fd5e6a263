"""What the families that descend from Llama share: its config keys, its layer and the names of its tensors."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, get_args

from pydantic import PositiveFloat

from jaxllm.errors import JaxLLMError
from jaxllm.families import rope
from jaxllm.families.description import DecoderConfig, Description, LayerType, check_heads
from jaxllm.families.tensors import Tensor, under
from jaxllm.limits import HeadDim, Heads, Tokens
from jaxllm.spec import AttentionSpec, BlockSpec, MLPSpec, ModelSpec, NormSpec, segments_of

MODEL_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "head": "lm_head.weight",
}
# Llama itself has no biases, and no query and key norms. Stored fingerprints depend on the order of the matrices.
LAYER_TENSORS = {
    "pre_attention_norm.weight": "input_layernorm.weight",
    "attention.query": "self_attn.q_proj.weight",
    "attention.key": "self_attn.k_proj.weight",
    "attention.value": "self_attn.v_proj.weight",
    "attention.query_norm.weight": "self_attn.q_norm.weight",
    "attention.key_norm.weight": "self_attn.k_norm.weight",
    "attention.output": "self_attn.o_proj.weight",
    "attention.query_bias": "self_attn.q_proj.bias",
    "attention.key_bias": "self_attn.k_proj.bias",
    "attention.value_bias": "self_attn.v_proj.bias",
    "attention.output_bias": "self_attn.o_proj.bias",
    "pre_mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
}
# Old files hold RoPE buffers, and some tied models a second copy of the embedding.
_CARRIED = r"model\.(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq|lm_head\.weight"


class Config(DecoderConfig):
    """The defaults are those that transformers has for Llama. A subclass states where its family's differ."""

    default_theta: ClassVar[float] = 1e4
    num_key_value_heads: Heads | None = None
    head_dim: HeadDim | None = None
    max_position_embeddings: Tokens = 2048
    rms_norm_eps: PositiveFloat = 1e-6
    tie_word_embeddings: bool = False
    rope_theta: float | None = None
    rope_scaling: dict[str, Any] | None = None
    rope_parameters: dict[str, Any] | None = None
    # Other values would change the model, and are refused.
    hidden_act: Literal["silu", "swish"] = "silu"
    partial_rotary_factor: float | None = None


def block(config: Config, where: str, **attention_fields: Any) -> BlockSpec:
    """A global layer. `attention_fields` are those in which its AttentionSpec differs from Llama's."""
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads or heads
    head_dim = config.head_dim or config.hidden_size // heads
    check_heads(heads, kv_heads, head_dim, where)
    rotation = rope.rope_spec(rope_parameters(config, where), head_dim, where)
    attention = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rotation, **attention_fields)
    norm = NormSpec(config.rms_norm_eps)
    return BlockSpec(attention, MLPSpec(config.intermediate_size), pre_attention_norm=norm, pre_mlp_norm=norm)


def with_windows(full: BlockSpec, is_local: list[bool], window: int | None, where: str) -> list[BlockSpec]:
    """A layer for each entry of `is_local`. The local ones are `full` with a sliding window."""
    if any(is_local) and window is None:
        raise JaxLLMError(f"{where}: layer_types has sliding_attention, but no sliding_window is in use.")
    local = replace(full, attention=replace(full.attention, window=window))
    return [local if flag else full for flag in is_local]


def description(
    raw: dict[str, Any],
    config: Config,
    layers: list[BlockSpec],
    where: str,
    names: Mapping[str, str | Tensor] = LAYER_TENSORS,
) -> Description:
    """The model that has these layers, whose tensors have these `names`."""
    parameters = rope_parameters(config, where)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        context_length=rope.context_length(config.max_position_embeddings, parameters, where),
        segments=segments_of(layers),
        final_norm=NormSpec(config.rms_norm_eps),
        head_rows=None if config.tie_word_embeddings else config.vocab_size,
    )
    tables = [under("model.layers.{layer}", names)] * len(layers)
    return Description(spec, MODEL_TENSORS, tables, _CARRIED, raw | _older_spelling(config, parameters))


def rope_parameters(config: Config, where: str) -> dict[str, Any]:
    """The config's RoPE parameters, wherever it states them."""
    defaults = {
        "rope_theta": config.default_theta if config.rope_theta is None else config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    parameters = rope.merged(defaults, config.rope_parameters, config.rope_scaling)
    if parameters.keys() & get_args(LayerType):
        raise JaxLLMError(f"{where}: rope_parameters are given by layer type, but this family has one set for all.")
    return parameters


def _older_spelling(config: Config, parameters: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would silently run with its default theta and scaling."""
    if not config.rope_parameters:
        return {}
    scaling = config.rope_scaling or rope.scaling_of(config.rope_parameters)
    return {"rope_theta": parameters["rope_theta"]} | ({"rope_scaling": scaling} if scaling else {})
