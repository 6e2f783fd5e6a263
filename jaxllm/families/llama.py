"""Llama 1 to 3.2, and models saved in its format."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import PositiveFloat

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families.description import DecoderConfig, Description, check_heads
from jaxllm.families.rope import rope_spec
from jaxllm.families.tensors import under
from jaxllm.limits import MAX_TOKENS, HeadDim, Heads, Tokens
from jaxllm.spec import AttentionSpec, BlockSpec, MLPSpec, ModelSpec, NormSpec, segments_of

_MODEL_TENSORS = {
    "embedding": "model.embed_tokens.weight",
    "final_norm.weight": "model.norm.weight",
    "head": "lm_head.weight",
}
_LAYER_TENSORS = {
    "pre_attention_norm.weight": "input_layernorm.weight",
    "attention.query": "self_attn.q_proj.weight",
    "attention.key": "self_attn.k_proj.weight",
    "attention.value": "self_attn.v_proj.weight",
    "attention.output": "self_attn.o_proj.weight",
    "pre_mlp_norm.weight": "post_attention_layernorm.weight",
    "mlp.gate": "mlp.gate_proj.weight",
    "mlp.up": "mlp.up_proj.weight",
    "mlp.down": "mlp.down_proj.weight",
}
# Old files hold RoPE buffers, and some tied models a second copy of the embedding.
_CARRIED = r"model\.(layers\.\d+\.self_attn\.)?rotary_emb\.inv_freq|lm_head\.weight"


class _Config(DecoderConfig):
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
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False
    partial_rotary_factor: float | None = None


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    heads = config.num_attention_heads
    kv_heads, head_dim = config.num_key_value_heads or heads, config.head_dim or config.hidden_size // heads
    check_heads(heads, kv_heads, head_dim, where)
    stated = config.rope_scaling or config.rope_parameters or {}
    defaults = {
        "rope_theta": 10000.0 if config.rope_theta is None else config.rope_theta,
        "original_max_position_embeddings": config.max_position_embeddings,
        "partial_rotary_factor": config.partial_rotary_factor,
    }
    rope = defaults | (config.rope_parameters or {}) | stated
    norm = NormSpec(config.rms_norm_eps)
    attention = AttentionSpec(heads, kv_heads, head_dim, head_dim**-0.5, rope_spec(rope, head_dim, where))
    block = BlockSpec(attention, MLPSpec(config.intermediate_size), pre_attention_norm=norm, pre_mlp_norm=norm)
    spec = ModelSpec(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        context_length=_context_length(config, rope, where),
        segments=segments_of([block] * config.num_hidden_layers),
        final_norm=norm,
        head_rows=None if config.tie_word_embeddings else config.vocab_size,
    )
    tables = [under("model.layers.{layer}", _LAYER_TENSORS)] * config.num_hidden_layers
    return Description(spec, _MODEL_TENSORS, tables, _CARRIED, raw | _older_spelling(config, rope))


def _context_length(config: _Config, rope: dict[str, Any], where: str) -> int:
    """YaRN is often switched on without raising max_position_embeddings."""
    if rope.get("rope_type", rope.get("type")) != "yarn":
        return config.max_position_embeddings
    stretched = int(float(rope["factor"]) * float(rope["original_max_position_embeddings"]))
    if stretched > MAX_TOKENS:
        raise JaxLLMError(f"{where}: RoPE's factor makes a context of {stretched:,}, and the limit is {MAX_TOKENS:,}.")
    return max(config.max_position_embeddings, stretched)


def _older_spelling(config: _Config, rope: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would silently run with theta 10000 and no scaling."""
    if not config.rope_parameters:
        return {}
    scaling = {key: value for key, value in config.rope_parameters.items() if key != "rope_theta"}
    if config.rope_scaling or scaling.get("rope_type", scaling.get("type", "default")) == "default":
        return {"rope_theta": rope["rope_theta"]}
    return {"rope_theta": rope["rope_theta"], "rope_scaling": scaling}
