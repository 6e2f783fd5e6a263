"""Each family's text model."""

from abc import ABC, abstractmethod

import numpy as np
from jaxtyping import Float, Int

from jaxllm.analysis.reference.equations import (
    Hidden,
    attend,
    gelu,
    rope_frequencies,
    rotate,
    silu,
    softmax,
    split_heads,
    unit_rms,
    yarn,
)
from jaxllm.analysis.reference.tensors import Config, Read, Tensors

Ids = Int[np.ndarray, "batch time"]


class Reference(Tensors, ABC):
    def __init__(self, config: Config, read: Read, window: int | None, *, tied: bool, root: str = "model") -> None:
        super().__init__(config, read)
        self.window, self.tied, self._root = window, tied, root

    def embed(self, ids: Ids) -> Hidden:
        rows = [self.tensor(f"{self._root}.embed_tokens.weight", slice(id_, id_ + 1)) for id_ in ids.ravel().tolist()]
        return np.reshape(rows, (*ids.shape, -1))

    @abstractmethod
    def block(self, layer: int, x: Hidden) -> Hidden: ...

    def head(self, x: Hidden) -> Float[np.ndarray, "batch time vocab"]:
        name = f"{self._root}.embed_tokens" if self.tied else "lm_head"
        return self.project(self.norm(x, f"{self._root}.norm"), name)[..., : self.config["vocab_size"]]


class Plamo3(Reference):
    offset = 1.0

    def embed(self, ids: Ids) -> Hidden:
        return super().embed(ids) * (np.sqrt(self.config["hidden_size"]) if self.config.get("scale_embedding") else 1)

    def is_global(self, layer: int) -> bool:
        return (layer + 1) % self.config.get("sliding_window_pattern", 8) == 0

    def rope(self, *, is_global: bool) -> tuple[float, float, int]:
        """Theta, and YaRN's factor and original length."""
        config, kind = self.config, "full_attention" if is_global else "sliding_attention"
        nested = (config.get("rope_parameters") or {}).get(kind, {})
        if not is_global:
            return config.get("rope_local_theta") or nested.get("rope_theta") or 10000, 1, 0
        return (
            config.get("rope_theta") or config.get("rope_global_theta") or nested["rope_theta"],
            config.get("rope_scaling_factor") or nested.get("factor") or 1,
            config.get("initial_context_length") or nested.get("original_max_position_embeddings") or 0,
        )

    def block(self, layer: int, x: Hidden) -> Hidden:
        at, is_global, size = f"model.layers.layers.{layer}", self.is_global(layer), self.config.get("head_dim", 128)
        heads, kv_heads = self.config["num_attention_heads"], self.config["num_key_value_heads"]
        theta, factor, length = self.rope(is_global=is_global)
        frequencies = rope_frequencies(theta, size) if factor == 1 else yarn(theta, size, factor, length, rounded=False)
        fused = split_heads(self.project(self.norm(x, f"{at}.pre_mixer_norm"), f"{at}.mixer.qkv_proj"), size)
        q, k, v = np.split(fused, [heads, heads + kv_heads], axis=2)
        q, k = self.norm(q, f"{at}.mixer.q_norm"), self.norm(k, f"{at}.mixer.k_norm")
        q, k = (rotate(y, frequencies, 1 + 0.1 * np.log(factor)) for y in (q, k))
        mixed = attend(q / np.sqrt(size), k, v, None if is_global else self.window)
        x = x + self.norm(self.project(mixed, f"{at}.mixer.o_proj"), f"{at}.post_mixer_norm", 1 / 5)
        gate, up = np.split(self.project(self.norm(x, f"{at}.pre_mlp_norm"), f"{at}.mlp.gate_up_proj"), 2, axis=-1)
        return x + self.norm(self.project(silu(gate) * up, f"{at}.mlp.down_proj"), f"{at}.post_mlp_norm", 5**-1.5)


class Gemma4(Reference):
    def embed(self, ids: Ids) -> Hidden:
        return super().embed(ids) * np.sqrt(self.config["hidden_size"])

    def head(self, x: Hidden) -> Float[np.ndarray, "batch time vocab"]:
        logits, cap = super().head(x), self.config.get("final_logit_softcapping")
        return cap * np.tanh(logits / cap) if cap else logits

    def block(self, layer: int, x: Hidden) -> Hidden:
        config, at, layers = self.config, f"{self._root}.layers.{layer}", self.config["num_hidden_layers"]
        kinds = config.get("layer_types") or (["sliding_attention"] * 5 + ["full_attention"]) * layers
        kind = kinds[layer] if layer < layers - 1 else "full_attention"
        is_global, size = kind == "full_attention", len(self.tensor(f"{at}.self_attn.q_norm.weight"))
        rope = {"rope_theta": 1e6, "partial_rotary_factor": 0.25} if is_global else {"rope_theta": 1e4}
        rope = (config.get("rope_parameters") or {}).get(kind, rope)
        frequencies = rope_frequencies(rope["rope_theta"], size) / rope.get("factor", 1)
        frequencies[int(rope.get("partial_rotary_factor", 1) * size / 2) :] = 0
        h, parts = (
            self.norm(x, f"{at}.input_layernorm"),
            "qkk" if is_global and config.get("attention_k_eq_v") else "qkv",
        )
        q, k, v = (split_heads(self.project(h, f"{at}.self_attn.{part}_proj"), size) for part in parts)
        q, k = (rotate(self.norm(y, f"{at}.self_attn.{part}_norm"), frequencies, 1) for y, part in ((q, "q"), (k, "k")))
        mixed = attend(q, k, unit_rms(v, self.epsilon), None if is_global else self.window)
        x = x + self.norm(self.project(mixed, f"{at}.self_attn.o_proj"), f"{at}.post_attention_layernorm")
        h = self.norm(x, f"{at}.pre_feedforward_layernorm")
        gate, up = (self.project(h, f"{at}.mlp.{part}_proj") for part in ("gate", "up"))
        y = self.project(gelu(gate) * up, f"{at}.mlp.down_proj")
        if config.get("enable_moe_block"):
            y = self.norm(y, f"{at}.post_feedforward_layernorm_1")
            y = y + self.norm(self._experts(x, at), f"{at}.post_feedforward_layernorm_2")
        return (x + self.norm(y, f"{at}.post_feedforward_layernorm")) * self.tensor(f"{at}.layer_scalar")

    def _experts(self, x: Hidden, at: str) -> Hidden:
        routed = unit_rms(x, self.epsilon) * self.tensor(f"{at}.router.scale") / np.sqrt(self.config["hidden_size"])
        shares = softmax(self.project(routed, f"{at}.router.proj"))
        shares *= (-shares).argsort(axis=-1).argsort(axis=-1) < self.config["top_k_experts"]
        shares *= self.tensor(f"{at}.router.per_expert_scale") / shares.sum(axis=-1, keepdims=True)
        h, mixture = self.norm(x, f"{at}.pre_feedforward_layernorm_2"), np.zeros_like(x)
        for expert in range(shares.shape[-1]):  # every expert runs on every token
            fused, down = (
                self.tensor(f"{at}.experts.{n}_proj", slice(expert, expert + 1))[0] for n in ("gate_up", "down")
            )
            gate, up = np.split(h @ fused.T, 2, axis=-1)
            mixture += shares[..., expert, None] * ((gelu(gate) * up) @ down.T)
        return mixture


class Llama(Reference):
    def block(self, layer: int, x: Hidden) -> Hidden:
        at, config = f"model.layers.{layer}", self.config
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        rope, h = _llama_rope(config, size), self.norm(x, f"{at}.input_layernorm")
        q, k, v = (split_heads(self.project(h, f"{at}.self_attn.{part}_proj"), size) for part in "qkv")
        mixed = attend(rotate(q, *rope) / np.sqrt(size), rotate(k, *rope), v, None)
        x = x + self.project(mixed, f"{at}.self_attn.o_proj")
        h = self.norm(x, f"{at}.post_attention_layernorm")
        gate, up = (self.project(h, f"{at}.mlp.{part}_proj") for part in ("gate", "up"))
        return x + self.project(silu(gate) * up, f"{at}.mlp.down_proj")


def _llama_rope(config: Config, size: int) -> tuple[Float[np.ndarray, " half"], float]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000
    kind, frequencies = rope.get("rope_type") or rope.get("type") or "default", rope_frequencies(theta, size)
    if kind == "default":
        return frequencies, 1.0
    factor = rope["factor"]
    if kind == "linear":
        return frequencies / factor, 1.0
    length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    if kind == "yarn":
        amplitude = rope.get("attention_factor") or 1 + 0.1 * np.log(factor)
        return yarn(theta, size, factor, length, rounded=rope.get("truncate", True)), amplitude
    turns = length * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / factor), 1.0
