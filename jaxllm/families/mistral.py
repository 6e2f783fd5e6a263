"""Mistral's dense models: Mistral 7B, Nemo and Ministral. Each is a Llama whose layers may have a sliding window."""

from typing import Any

from etils.epath import Path

from jaxllm.errors import validated
from jaxllm.families import llama_like
from jaxllm.families.description import Description, LayerType, local_layers
from jaxllm.limits import Heads, Tokens


class _Config(llama_like.Config):
    num_key_value_heads: Heads | None = 8
    max_position_embeddings: Tokens = 131072
    sliding_window: Tokens | None = 4096  # so a config without the key has a window, and one with null has none
    layer_types: list[LayerType] | None = None  # Ministral has local and global layers


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    window = config.sliding_window
    is_local = local_layers(config.layer_types, [window is not None] * config.num_hidden_layers, where)
    layers = llama_like.with_windows(llama_like.block(config, where), is_local, window, where)
    return llama_like.description(raw, config, layers, where)
