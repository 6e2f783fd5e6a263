"""The text models of Google's Gemma 3. From the 4B up they come with a vision tower, which only travels along."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import BaseModel, PositiveFloat

from jaxllm.errors import validated
from jaxllm.families import llama_like, rope
from jaxllm.families.description import DecoderConfig, Description, LayerType, check_heads, local_layers, text_config
from jaxllm.families.tensors import under
from jaxllm.limits import HeadDim, Heads, Layers, Tokens, VocabularySize, Width
from jaxllm.spec import AttentionSpec, BlockSpec, MLPSpec, ModelSpec, NormSpec, segments_of

LAYER_TENSORS = llama_like.LAYER_TENSORS | {
    "post_attention_norm.weight": "post_attention_layernorm.weight",
    "pre_mlp_norm.weight": "pre_feedforward_layernorm.weight",
    "post_mlp_norm.weight": "post_feedforward_layernorm.weight",
}
_CARRIED = r"(vision_tower|multi_modal_projector)\..*|language_model\.lm_head\.weight"
_MODULES = {
    "language_model.model": "model.language_model",
    "language_model.lm_head": "lm_head",
    "vision_tower": "model.vision_tower",
    "multi_modal_projector": "model.multi_modal_projector",
}


class _Config(DecoderConfig):
    """The defaults are those of transformers. A published text_config leaves out whatever equals one."""

    vocab_size: VocabularySize = 262208
    hidden_size: Width = 2304
    intermediate_size: Width = 9216
    num_hidden_layers: Layers = 26
    num_attention_heads: Heads = 8
    num_key_value_heads: Heads = 4
    head_dim: HeadDim = 256
    query_pre_attn_scalar: rope.Factor = 256
    max_position_embeddings: Tokens = 131072
    rms_norm_eps: PositiveFloat = 1e-6
    sliding_window: Tokens = 4096
    sliding_window_pattern: Layers = 6
    layer_types: list[LayerType] | None = None
    rope_theta: rope.Theta = 1e6
    rope_local_base_freq: rope.Theta = 1e4
    rope_scaling: dict[str, Any] | None = None  # of global layers only
    rope_parameters: dict[LayerType, dict[str, Any]] | None = None  # the newer spelling of the three above
    # Other values would change the model, and are refused.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    attention_bias: Literal[False] = False
    attn_logit_softcapping: None = None
    final_logit_softcapping: None = None
    use_bidirectional_attention: Literal[False] | None = False

    @property
    def local_rope(self) -> dict[str, Any]:
        return self._rope("sliding_attention", self.rope_local_base_freq, scaling=None)

    @property
    def global_rope(self) -> dict[str, Any]:
        return self._rope("full_attention", self.rope_theta, self.rope_scaling)

    def _rope(self, layer_type: LayerType, theta: float, scaling: dict[str, Any] | None) -> dict[str, Any]:
        defaults = {"rope_theta": theta, "original_max_position_embeddings": self.max_position_embeddings}
        return rope.merged(defaults, (self.rope_parameters or {}).get(layer_type), scaling)


class _Outermost(BaseModel):
    """In transformers the outer config decides this, and the text's own only for a text-only model."""

    tie_word_embeddings: bool | None = True


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    multimodal = raw["model_type"] == "gemma3"
    text = text_config(raw, where) if multimodal else raw
    config = validated(_Config, text, where)
    spec = _spec(config, where, tied=bool(validated(_Outermost, raw, where).tie_word_embeddings))

    root = "language_model." if multimodal else ""
    model = {path: root + name for path, name in llama_like.MODEL_TENSORS.items()}
    tables = [under(root + "model.layers.{layer}", LAYER_TENSORS)] * config.num_hidden_layers
    portable = text | _older_spelling(config)
    if not multimodal:
        return Description(spec, model, tables, r"lm_head\.weight", portable)
    why_blind = "jaxllm does not run Gemma 3's vision tower"
    portable = raw | {"text_config": portable}
    return Description(spec, model, tables, _CARRIED, portable, why_blind=why_blind, modules=_MODULES)


def _spec(config: _Config, where: str, *, tied: bool) -> ModelSpec:
    heads, kv_heads, head_dim = config.num_attention_heads, config.num_key_value_heads, config.head_dim
    check_heads(heads, kv_heads, head_dim, where)
    norm = NormSpec(config.rms_norm_eps, offset=1.0)
    scale = config.query_pre_attn_scalar**-0.5  # in the 27B, that scalar is not the head's size

    def block(parameters: dict[str, Any], window: int | None) -> BlockSpec:
        rotation = rope.rope_spec(parameters, head_dim, where)
        return BlockSpec(
            AttentionSpec(heads, kv_heads, head_dim, scale, rotation, window, qk_norm=norm),
            MLPSpec(config.intermediate_size, "gelu_tanh"),
            pre_attention_norm=norm,
            post_attention_norm=norm,
            pre_mlp_norm=norm,
            post_mlp_norm=norm,
        )

    local = block(config.local_rope, config.sliding_window)
    full = block(config.global_rope, None)
    by_pattern = [(layer + 1) % config.sliding_window_pattern != 0 for layer in range(config.num_hidden_layers)]
    layers = [local if is_local else full for is_local in local_layers(config.layer_types, by_pattern, where)]
    return ModelSpec(
        vocab_size=config.vocab_size,
        dim=config.hidden_size,
        context_length=rope.context_length(config.max_position_embeddings, config.global_rope, where),
        segments=segments_of(layers),
        final_norm=norm,
        head_rows=None if tied else config.vocab_size,
        embedding_scale=config.hidden_size**0.5,
    )


def _older_spelling(config: _Config) -> dict[str, Any]:
    """transformers 4 ignores `rope_parameters`, and would silently run with the default thetas and no scaling."""
    if not config.rope_parameters:
        return {}
    return {
        "rope_theta": config.global_rope["rope_theta"],
        "rope_local_base_freq": config.local_rope["rope_theta"],
        "rope_scaling": config.rope_scaling or rope.scaling_of(config.rope_parameters.get("full_attention", {})),
    }
