"""Llama."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.decoder import Reference
from jaxllm.analysis.reference.equations import Heads, Hidden, attend, rotate, silu, split_heads
from jaxllm.analysis.reference.rope import scaled_rope
from jaxllm.analysis.reference.tensors import Config, Read


class Llama(Reference):
    # These serve a config that states none.
    context = 2048
    theta = 1e4
    default_head_dim: int | None = None  # with None, the heads share out the model's width

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        super().__init__(config, read, folder, window)
        self.tied = config.get("tie_word_embeddings", False) and not self.has_stored_head()

    def attention(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.{layer}"
        h = self.norm(x, f"{at}.input_layernorm")
        q, k, v = (self.heads(h, f"{at}.self_attn", part) for part in "qkv")
        size = q.shape[-1]
        rope = self.rope(size)
        window = self.window if self.is_local(layer) else None
        mixed = attend(rotate(q, *rope) / np.sqrt(size), rotate(k, *rope), v, window, self.sinks(layer))
        return self.project(mixed, f"{at}.self_attn.o_proj")

    @property
    def stated_rope(self) -> Config:
        return self.config.get("rope_scaling") or self.config.get("rope_parameters") or {}

    def rope(self, size: int) -> tuple[Float[np.ndarray, " half"], float]:
        newer = self.config.get("rope_parameters") or {}
        theta = newer.get("rope_theta") or self.config.get("rope_theta") or self.theta
        return scaled_rope(self.stated_rope, theta, size, self.config.get("max_position_embeddings", self.context))

    def heads(self, h: Hidden, at: str, part: str) -> Heads:
        """The queries, keys or values before RoPE. `part` is "q", "k" or "v"."""
        return split_heads(self.project(h, f"{at}.{part}_proj"), self.head_dim)

    def sinks(self, layer: int) -> Float[np.ndarray, " heads"] | None:
        return None

    @property
    def head_dim(self) -> int:
        stated = self.config.get("head_dim", self.default_head_dim)
        return stated or self.config["hidden_size"] // self.config["num_attention_heads"]

    def is_local(self, layer: int) -> bool:
        return False

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.{layer}"
        return self.mlp(self.norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp", silu)
