"""Llama 1 to 3.2, and models saved in its format."""

from typing import Any, Literal

from etils.epath import Path

from jaxllm.errors import validated
from jaxllm.families import llama_like
from jaxllm.families.description import Description


class _Config(llama_like.Config):
    # Other values would change the model, and are refused.
    attention_bias: Literal[False] = False
    mlp_bias: Literal[False] = False
    rope_interleaved: Literal[False] = False


def describe(raw: dict[str, Any], folder: Path | None, where: str) -> Description:
    config = validated(_Config, raw, where)
    layers = [llama_like.block(config, where)] * config.num_hidden_layers
    return llama_like.description(raw, config, layers, where)
