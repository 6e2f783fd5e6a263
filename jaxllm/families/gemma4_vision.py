"""Gemma 4's vision tower."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, NonNegativeInt, PositiveFloat

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families.description import Tower, check_heads
from jaxllm.families.rope import rope_spec
from jaxllm.families.tensors import under
from jaxllm.limits import HeadDim, Heads, Layers, Width
from jaxllm.spec import AttentionSpec, BlockSpec, Markers, MLPSpec, ModelSpec, NormSpec, VisionSpec

_ROOT = "model.vision_tower"
_TENSORS = {
    "patches": f"{_ROOT}.patch_embedder.input_proj.weight",
    "positions": f"{_ROOT}.patch_embedder.position_embedding_table",
    "centre": f"{_ROOT}.std_bias",
    "gain": f"{_ROOT}.std_scale",
    "projection": "model.embed_vision.embedding_projection.weight",
}


class _Rope(BaseModel):
    rope_theta: PositiveFloat = 100.0
    rope_type: Literal["default", "axial"] = "axial"  # two names for one thing


class _Config(BaseModel, allow_inf_nan=False):
    """The defaults are those of transformers."""

    hidden_size: Width = 768
    intermediate_size: Width = 3072
    num_hidden_layers: Layers = 16
    num_attention_heads: Heads = 12
    num_key_value_heads: Heads = 12
    head_dim: HeadDim = 64
    patch_size: Annotated[int, Field(gt=0, le=256)] = 16
    pooling_kernel_size: Annotated[int, Field(gt=0, le=32)] = 3
    position_embedding_size: Width = 10240
    rms_norm_eps: PositiveFloat = 1e-6
    rope_parameters: _Rope | None = None
    standardize: bool = False
    # Other values would change the model, and are refused.
    hidden_activation: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    use_clipped_linears: Literal[False] = False


class _Markers(BaseModel):
    boi_token_id: NonNegativeInt = 255_999
    eoi_token_id: NonNegativeInt = 258_882
    image_token_id: NonNegativeInt = 258_880
    video_token_id: NonNegativeInt = 258_884


def describe_tower(raw: dict[str, Any], text: ModelSpec, layer_tensors: dict[str, str]) -> Tower:
    """Its blocks are those of the text model, and `layer_tensors` nearly names them."""
    config = validated(_Config, raw["vision_config"], "vision_config")
    markers = Markers(*validated(_Markers, raw, "config.json").model_dump().values())
    if max(markers) >= text.vocab_size:
        raise JaxLLMError(f"its marker {max(markers)} is outside the vocabulary")
    check_heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim, "vision_config")
    if config.head_dim % 4:
        raise JaxLLMError(f"vision_config: head_dim is {config.head_dim}, and two axes of RoPE need a multiple of 4")
    norm, theta = NormSpec(config.rms_norm_eps), (config.rope_parameters or _Rope()).rope_theta
    attention = AttentionSpec(
        config.num_attention_heads,
        config.num_key_value_heads,
        config.head_dim,
        scale=1.0,
        rope=rope_spec({"rope_theta": theta}, config.head_dim // 2, "vision_config"),
        qk_norm=norm,
        value_norm_epsilon=norm.epsilon,
        two_way=True,
    )
    block = BlockSpec(
        attention,
        MLPSpec(config.intermediate_size, "gelu_tanh"),
        pre_attention_norm=norm,
        post_attention_norm=norm,
        pre_mlp_norm=norm,
        post_mlp_norm=norm,
    )
    spec = VisionSpec(
        block=block,
        layers=config.num_hidden_layers,
        dim=config.hidden_size,
        output_dim=text.dim,
        patch=config.patch_size,
        pool=config.pooling_kernel_size,
        positions=config.position_embedding_size,
        standardized=config.standardize,
        markers=markers,
    )
    names = {path: name.replace("_proj.", "_proj.linear.") for path, name in layer_tensors.items()}
    return Tower(spec, _TENSORS, [under(_ROOT + ".encoder.layers.{layer}", names)] * spec.layers)
