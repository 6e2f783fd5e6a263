"""Qwen3's mixtures of experts, such as the 30B-A3B and the 235B-A22B."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import NonNegativeInt, PositiveInt

from jaxllm.errors import validated
from jaxllm.families import llama_like, routed
from jaxllm.families.description import Description
from jaxllm.limits import Experts, Heads, Tokens, Width
from jaxllm.spec import NormSpec


class _Config(routed.Config):
    default_experts = 128
    num_experts_per_tok: Experts = 8
    moe_intermediate_size: Width = 768
    norm_topk_prob: bool = False
    decoder_sparse_step: PositiveInt = 1
    mlp_only_layers: list[NonNegativeInt] | None = None
    num_key_value_heads: Heads | None = 4
    max_position_embeddings: Tokens = 32768
    use_sliding_window: bool = False
    sliding_window: Tokens | None = 4096  # unlike a dense Qwen's, it covers every layer
    attention_bias: Literal[False] = False


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    window = config.sliding_window if config.use_sliding_window else None
    dense = llama_like.block(config, where, qk_norm=NormSpec(config.rms_norm_eps), window=window)
    width = config.moe_intermediate_size
    sparse = routed.with_experts(dense, config, width, where, shares_sum_to_one=config.norm_topk_prob)

    def has_experts(layer: int) -> bool:
        return layer not in (config.mlp_only_layers or ()) and (layer + 1) % config.decoder_sparse_step == 0

    layers = [sparse if has_experts(layer) else dense for layer in range(config.num_hidden_layers)]
    return llama_like.description(raw, config, layers, where, routed.LAYER_TENSORS)
