"""Gemma 4's text model."""

from pathlib import Path

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.decoder import History, Ids, Logits, Reference
from jaxllm.analysis.reference.equations import (
    Heads,
    Hidden,
    attend,
    best_only,
    gelu,
    mixture,
    rope_frequencies,
    rotate,
    softmax,
    split_heads,
    unit_rms,
)
from jaxllm.analysis.reference.tensors import Config, Read


class Gemma4(Reference):
    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        text = config.get("text_config", config)
        super().__init__(text, read, folder, window or text.get("sliding_window", 512))
        self.root = "model.language_model" if "text_config" in config else "model"
        self.tied = config.get("tie_word_embeddings", True) and not self.has_stored_head()

    def embed(self, ids: Ids) -> Hidden:
        return super().embed(ids) * np.sqrt(self.config["hidden_size"])

    def block(self, layer: int, history: History) -> Hidden:
        x = history.streams[layer]
        x = x + self.attention(layer, x, history.streams[self._maker_of_keys(layer)])
        x = x + self.feed_forward(layer, x)
        if width := self.config.get("hidden_size_per_layer_input", 256):
            at = f"{self.root}.layers.{layer}"
            gated = gelu(self.project(x, f"{at}.per_layer_input_gate")) * self._per_layer_input(layer, history, width)
            x = x + self.norm(self.project(gated, f"{at}.per_layer_projection"), f"{at}.post_per_layer_input_norm")
        return x * self.tensor(f"{self.root}.layers.{layer}.layer_scalar")

    def head(self, x: Hidden) -> Logits:
        logits = super().head(x)
        cap = self.config.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def attention(self, layer: int, x: Hidden, of_maker: Hidden | None = None) -> Hidden:
        """`of_maker` is the input of the layer that makes the keys and values, which by default is `x`."""
        at = f"{self.root}.layers.{layer}"
        k, v = self._keys_and_values(self._maker_of_keys(layer), x if of_maker is None else of_maker)
        mixed = attend(self._rotated(layer, x, "q"), k, v, None if self._is_global(layer) else self.window)
        return self.norm(self.project(mixed, f"{at}.self_attn.o_proj"), f"{at}.post_attention_layernorm")

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        at = f"{self.root}.layers.{layer}"
        y = self.mlp(self.norm(x, f"{at}.pre_feedforward_layernorm"), f"{at}.mlp", gelu)
        if self.config.get("enable_moe_block"):
            y = self.norm(y, f"{at}.post_feedforward_layernorm_1")
            y = y + self.norm(self._experts(x, at), f"{at}.post_feedforward_layernorm_2")
        return self.norm(y, f"{at}.post_feedforward_layernorm")

    def _keys_and_values(self, layer: int, x: Hidden) -> tuple[Heads, Heads]:
        of_values = "k" if self._is_global(layer) and self.config.get("attention_k_eq_v") else "v"
        return self._rotated(layer, x, "k"), unit_rms(self._heads(layer, x, of_values), self.epsilon)

    def _rotated(self, layer: int, x: Hidden, part: str) -> Heads:
        heads = self.norm(self._heads(layer, x, part), f"{self.root}.layers.{layer}.self_attn.{part}_norm")
        return rotate(heads, self._frequencies(heads.shape[-1], is_global=self._is_global(layer)), 1)

    def _heads(self, layer: int, x: Hidden, part: str) -> Heads:
        at = f"{self.root}.layers.{layer}"
        size = len(self.tensor(f"{at}.self_attn.q_norm.weight"))
        return split_heads(self.project(self.norm(x, f"{at}.input_layernorm"), f"{at}.self_attn.{part}_proj"), size)

    def _maker_of_keys(self, layer: int) -> int:
        """The last layers use the keys and values of the last layer before them that is of their own type."""
        makers = range(self.config["num_hidden_layers"] - self.config.get("num_kv_shared_layers", 0))
        return layer if layer in makers else max(x for x in makers if self._is_global(x) == self._is_global(layer))

    def _per_layer_input(self, layer: int, history: History, width: int) -> Hidden:
        own, ids = slice(layer * width, (layer + 1) * width), history.ids
        table = f"{self.root}.embed_tokens_per_layer.weight"
        rows = {id_: self.tensor(table, slice(id_, id_ + 1))[0, own] for id_ in set(ids.ravel().tolist())}
        of_token = np.array([[rows[id_] for id_ in row] for row in ids.tolist()]) * np.sqrt(width)
        projection = self.tensor(f"{self.root}.per_layer_model_projection.weight", own)
        projected = history.streams[0] @ projection.T / np.sqrt(self.config["hidden_size"])
        return (self.norm(projected, f"{self.root}.per_layer_projection_norm") + of_token) / np.sqrt(2)

    def _is_global(self, layer: int) -> bool:
        if layer == self.config["num_hidden_layers"] - 1:
            return True
        kinds = self.config.get("layer_types")
        return kinds[layer] == "full_attention" if kinds else layer % 6 == 5

    def _frequencies(self, size: int, *, is_global: bool) -> Float[np.ndarray, " half"]:
        default = {"rope_theta": 1e6, "partial_rotary_factor": 0.25} if is_global else {"rope_theta": 1e4}
        kind = "full_attention" if is_global else "sliding_attention"
        rope = (self.config.get("rope_parameters") or {}).get(kind, default)
        frequencies = rope_frequencies(rope["rope_theta"], size) / rope.get("factor", 1)
        frequencies[int(rope.get("partial_rotary_factor", 1) * size / 2) :] = 0
        return frequencies

    def _experts(self, x: Hidden, at: str) -> Hidden:
        routed = unit_rms(x, self.epsilon) * self.tensor(f"{at}.router.scale") / np.sqrt(self.config["hidden_size"])
        shares = best_only(softmax(self.project(routed, f"{at}.router.proj")), self.config["top_k_experts"])
        shares *= self.tensor(f"{at}.router.per_expert_scale") / shares.sum(axis=-1, keepdims=True)

        h = self.norm(x, f"{at}.pre_feedforward_layernorm_2")

        def expert(number: int) -> Hidden:
            fused = self.tensor(f"{at}.experts.gate_up_proj", slice(number, number + 1))[0]
            down = self.tensor(f"{at}.experts.down_proj", slice(number, number + 1))[0]
            gate, up = np.split(h @ fused.T, 2, axis=-1)
            return (gelu(gate) * up) @ down.T

        return mixture(shares, expert)
