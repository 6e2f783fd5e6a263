"""DeepSeek-V3, which V3.1 and R1 also are."""

from dataclasses import replace
from typing import Annotated, Any, Literal

from etils.epath import Path
from pydantic import AliasChoices, Field, NonNegativeInt

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families import llama_like, rope, routed
from jaxllm.families.description import Description
from jaxllm.families.tensors import under
from jaxllm.limits import MAX_LAYERS, Experts, HeadDim, Tokens, Width
from jaxllm.spec import BlockSpec, LatentAttentionSpec, MLPSpec, NormSpec, SigmoidRouting

_LATENT_NORM = NormSpec(1e-6)  # whatever rms_norm_eps says
_LAYER_TENSORS = routed.LAYER_TENSORS | {
    "attention.query_latent": "self_attn.q_a_proj.weight",
    "attention.query_latent_norm.weight": "self_attn.q_a_layernorm.weight",
    "attention.kv_latent": "self_attn.kv_a_proj_with_mqa.weight",
    "attention.kv_latent_norm.weight": "self_attn.kv_a_layernorm.weight",
    "attention.key_value": "self_attn.kv_b_proj.weight",
    "experts.choice_bias": "mlp.gate.e_score_correction_bias",
}
# The experts that every token goes to are stored as one MLP.
_SHARED_EXPERTS = {f"mlp.{name}": f"mlp.shared_experts.{name}_proj.weight" for name in ("gate", "up", "down")}


class _Config(routed.Config):
    default_experts = 256
    num_experts_per_tok: Experts = 8
    n_shared_experts: Experts = 1
    moe_intermediate_size: Width = 2048
    first_k_dense_replace: NonNegativeInt = 3
    n_group: Experts = 8
    topk_group: Experts = 4
    norm_topk_prob: bool = True
    routed_scaling_factor: rope.Factor = 2.5
    q_lora_rank: Width | None = 1536
    kv_lora_rank: HeadDim = 512
    qk_nope_head_dim: HeadDim = 128
    qk_rope_head_dim: Annotated[HeadDim, Field(multiple_of=2)] = 64
    v_head_dim: HeadDim = 128
    rope_interleave: bool = True
    max_position_embeddings: Tokens = 4096
    num_nextn_predict_layers: int = Field(
        1, ge=0, le=MAX_LAYERS, validation_alias=AliasChoices("num_nextn_predict_layers", "num_mtp_layers")
    )
    # Other values would change the model, and are refused.
    attention_bias: Literal[False] = False
    scoring_func: Literal["sigmoid"] = "sigmoid"
    topk_method: Literal["noaux_tc"] = "noaux_tc"
    moe_layer_freq: Literal[1] = 1


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    norm, mlp = NormSpec(config.rms_norm_eps), MLPSpec(config.intermediate_size)
    dense = BlockSpec(_attention(config, where), mlp, pre_attention_norm=norm, pre_mlp_norm=norm)
    sparse = _with_experts(dense, config, where)
    layers = [dense if layer < config.first_k_dense_replace else sparse for layer in range(config.num_hidden_layers)]

    names = _LAYER_TENSORS | ({"attention.query": "self_attn.q_b_proj.weight"} if config.q_lora_rank else {})
    of_dense, of_sparse = (under("model.layers.{layer}", own) for own in (names, names | _SHARED_EXPERTS))
    described = llama_like.description(raw, config, layers, where)
    # The files go on with layers that guess the token after the next one.
    further = range(len(layers), len(layers) + config.num_nextn_predict_layers)
    carried = "|".join([described.carried, *(rf"model\.layers\.{layer}\..+" for layer in further)])
    return replace(described, layer_tensors=[of_sparse if x.experts else of_dense for x in layers], carried=carried)


def _attention(config: _Config, where: str) -> LatentAttentionSpec:
    heads, rotary_dim = config.num_attention_heads, config.qk_rope_head_dim
    if config.num_key_value_heads not in (None, heads):
        raise JaxLLMError(f"{where}: num_key_value_heads must equal num_attention_heads, which is {heads}.")
    if config.head_dim not in (None, rotary_dim):
        raise JaxLLMError(f"{where}: head_dim must equal qk_rope_head_dim, which is {rotary_dim}.")
    parameters = llama_like.rope_parameters(config, where)
    return LatentAttentionSpec(
        heads=heads,
        plain_dim=config.qk_nope_head_dim,
        rotary_dim=rotary_dim,
        value_dim=config.v_head_dim,
        kv_latent_dim=config.kv_lora_rank,
        query_latent_dim=config.q_lora_rank,
        latent_norm=_LATENT_NORM,
        rope=rope.rope_spec(parameters, rotary_dim, where),
        scale=(config.qk_nope_head_dim + rotary_dim) ** -0.5 * rope.score_factor(parameters, where),
        pairs_neighbours=config.rope_interleave,
    )


def _with_experts(dense: BlockSpec, config: _Config, where: str) -> BlockSpec:
    groups, kept, width = config.n_group, config.topk_group, config.moe_intermediate_size
    routing = SigmoidRouting(groups, kept, config.routed_scaling_factor)
    block = routed.with_experts(
        dense, config, width, where, shares_sum_to_one=config.norm_topk_prob, sigmoid_routing=routing
    )
    assert block.experts
    count, active = block.experts.count, block.experts.active
    if count % groups or count < 2 * groups:
        raise JaxLLMError(
            f"{where}: n_group is {groups}, and must divide the {count} experts into groups of 2 or more."
        )
    if kept > groups:
        raise JaxLLMError(f"{where}: topk_group is {kept}, which is more than n_group, {groups}.")
    if active > kept * count // groups:
        raise JaxLLMError(f"{where}: num_experts_per_tok is {active}, which is more than topk_group's groups hold.")
    return replace(block, mlp=MLPSpec(config.n_shared_experts * width))
