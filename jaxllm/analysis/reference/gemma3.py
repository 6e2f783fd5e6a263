"""Gemma 3's text model."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.decoder import Ids, Reference
from jaxllm.analysis.reference.equations import Hidden, attend, gelu, rotate, split_heads
from jaxllm.analysis.reference.rope import scaled_rope
from jaxllm.analysis.reference.tensors import Config, Read

_DEFAULTS: Config = {
    "vocab_size": 262208,
    "num_hidden_layers": 26,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "max_position_embeddings": 131072,
    "sliding_window": 4096,
    "sliding_window_pattern": 6,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}


class Gemma3(Reference):
    offset = 1.0

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        is_multimodal = config["model_type"] == "gemma3"
        text = _DEFAULTS | (config["text_config"] if is_multimodal else config)
        super().__init__(text, read, folder, window or text["sliding_window"])
        if self.has("language_model.model.norm.weight"):
            self.root, self.head_name = "language_model.model", "language_model.lm_head"
        elif is_multimodal:
            self.root = "model.language_model"
        self.tied = config.get("tie_word_embeddings", True) and not self.has_stored_head()

    def embed(self, ids: Ids) -> Hidden:
        rows = super().embed(ids)
        return rows * np.sqrt(rows.shape[-1])

    def attention(self, layer: int, x: Hidden) -> Hidden:
        at = f"{self.root}.layers.{layer}"
        is_global = self._is_global(layer)
        h = self.norm(x, f"{at}.input_layernorm")
        projected = (self.project(h, f"{at}.self_attn.{part}_proj") for part in "qkv")
        q, k, v = (split_heads(each, self.config["head_dim"]) for each in projected)

        rope = self._rope(is_global=is_global)
        q = rotate(self.norm(q, f"{at}.self_attn.q_norm"), *rope)
        k = rotate(self.norm(k, f"{at}.self_attn.k_norm"), *rope)

        mixed = attend(q / np.sqrt(self.config["query_pre_attn_scalar"]), k, v, None if is_global else self.window)
        return self.norm(self.project(mixed, f"{at}.self_attn.o_proj"), f"{at}.post_attention_layernorm")

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        at = f"{self.root}.layers.{layer}"
        y = self.mlp(self.norm(x, f"{at}.pre_feedforward_layernorm"), f"{at}.mlp", gelu)
        return self.norm(y, f"{at}.post_feedforward_layernorm")

    def _is_global(self, layer: int) -> bool:
        kinds = self.config.get("layer_types")
        return kinds[layer] == "full_attention" if kinds else (layer + 1) % self.config["sliding_window_pattern"] == 0

    def _rope(self, *, is_global: bool) -> tuple[Float[np.ndarray, " half"], float]:
        config = self.config
        newer = (config.get("rope_parameters") or {}).get("full_attention" if is_global else "sliding_attention", {})
        theta = newer.get("rope_theta") or config["rope_theta" if is_global else "rope_local_base_freq"]
        older = config.get("rope_scaling") if is_global else None
        return scaled_rope(older or newer, theta, config["head_dim"], config["max_position_embeddings"])
