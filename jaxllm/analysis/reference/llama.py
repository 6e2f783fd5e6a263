"""Llama."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.decoder import Reference
from jaxllm.analysis.reference.equations import Hidden, attend, rope_frequencies, rotate, silu, split_heads, yarn
from jaxllm.analysis.reference.tensors import Config, Read


class Llama(Reference):
    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        super().__init__(config, read, folder, window=None)
        self.tied = config.get("tie_word_embeddings", False) and not self.has_stored_head()

    def attention(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.{layer}"
        size = self.config.get("head_dim") or self.config["hidden_size"] // self.config["num_attention_heads"]
        h = self.norm(x, f"{at}.input_layernorm")
        q, k, v = (split_heads(self.project(h, f"{at}.self_attn.{part}_proj"), size) for part in "qkv")
        rope = _rope(self.config, size)
        mixed = attend(rotate(q, *rope) / np.sqrt(size), rotate(k, *rope), v, None)
        return self.project(mixed, f"{at}.self_attn.o_proj")

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.{layer}"
        h = self.norm(x, f"{at}.post_attention_layernorm")
        gate = self.project(h, f"{at}.mlp.gate_proj")
        up = self.project(h, f"{at}.mlp.up_proj")
        return self.project(silu(gate) * up, f"{at}.mlp.down_proj")


def _rope(config: Config, size: int) -> tuple[Float[np.ndarray, " half"], float]:
    """The frequencies, and the factor on cos and sin."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000
    kind = rope.get("rope_type") or rope.get("type") or "default"
    frequencies = rope_frequencies(theta, size)
    if kind == "default":
        return frequencies, 1.0
    factor = rope["factor"]
    if kind == "linear":
        return frequencies / factor, 1.0
    length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    if kind == "yarn":
        turns = (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
        return yarn(theta, size, factor, length, turns, rounded=rope.get("truncate", True)), _yarn_amplitude(rope)
    kept = np.interp(length * frequencies / (2 * np.pi), [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / factor), 1.0


def _yarn_amplitude(rope: Config) -> float:
    if rope.get("attention_factor"):
        return rope["attention_factor"]
    growth = 0.1 * np.log(max(rope["factor"], 1))
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return (1 + rope["mscale"] * growth) / (1 + rope["mscale_all_dim"] * growth)
    return 1 + growth
