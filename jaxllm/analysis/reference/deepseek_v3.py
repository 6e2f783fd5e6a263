"""DeepSeek-V3. Every head's key and value are made in full."""

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.equations import (
    ByExpert,
    Heads,
    Hidden,
    attend,
    best_only,
    mixture,
    rotate,
    sigmoid,
    silu,
    split_heads,
    unit_rms,
)
from jaxllm.analysis.reference.llama import Llama


class DeepSeekV3(Llama):
    context = 4096

    def attention(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.{layer}.self_attn"
        h = self.norm(x, f"model.layers.{layer}.input_layernorm")
        plain, rotary = self.config.get("qk_nope_head_dim", 128), self.config.get("qk_rope_head_dim", 64)
        if self.config.get("q_lora_rank", 1536):
            queries = self.project(self._latent(self.project(h, f"{at}.q_a_proj"), f"{at}.q_a"), f"{at}.q_b_proj")
        else:
            queries = self.project(h, f"{at}.q_proj")
        q = split_heads(queries, plain + rotary)
        shared = self.project(h, f"{at}.kv_a_proj_with_mqa")
        made = self.project(self._latent(shared[..., :-rotary], f"{at}.kv_a"), f"{at}.kv_b_proj")
        made = split_heads(made, plain + self.config.get("v_head_dim", 128))
        rotary_keys = self._turned(shared[:, :, None, -rotary:]).repeat(q.shape[2], axis=2)
        q = np.concatenate([q[..., :plain], self._turned(q[..., plain:])], axis=-1)
        k = np.concatenate([made[..., :plain], rotary_keys], axis=-1)
        mixed = attend(q * self._gain() ** 2 / np.sqrt(plain + rotary), k, made[..., plain:], None)
        return self.project(mixed, f"{at}.o_proj")

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        if layer < self.config.get("first_k_dense_replace", 3):
            return super().feed_forward(layer, x)
        at = f"model.layers.{layer}.mlp"
        h = self.norm(x, f"model.layers.{layer}.post_attention_layernorm")
        bias = self.tensor(f"{at}.gate.e_score_correction_bias")
        shares = self._shares(sigmoid(self.project(h, f"{at}.gate")), bias)
        routed = mixture(shares, lambda number: self.mlp(h, f"{at}.experts.{number}", silu))
        return routed + self.mlp(h, f"{at}.shared_experts", silu)

    def _latent(self, x: Hidden, name: str) -> Hidden:
        return unit_rms(x, 1e-6) * self.tensor(f"{name}_layernorm.weight")

    def _turned(self, x: Heads) -> Heads:
        if self.config.get("rope_interleave", True):
            x = np.concatenate([x[..., 0::2], x[..., 1::2]], axis=-1)
        return rotate(x, *self.rope(x.shape[-1]))

    def _gain(self) -> float:
        """YaRN's, for the lanes that turn and for those that do not."""
        stated = self.stated_rope
        if (stated.get("rope_type") or stated.get("type") or "default") == "default":
            return 1.0
        return 1 + 0.1 * (stated.get("mscale_all_dim") or 0) * np.log(max(stated["factor"], 1))

    def _shares(self, sigmoids: ByExpert, bias: Float[np.ndarray, " experts"]) -> ByExpert:
        groups = (sigmoids + bias).reshape(*sigmoids.shape[:2], self.config.get("n_group", 8), -1)
        best_pairs = np.sort(groups, axis=-1)[..., -2:].sum(axis=-1)
        is_kept = best_only(best_pairs, self.config.get("topk_group", 4), -np.inf) > -np.inf
        eligible = np.where(is_kept[..., None], groups, -np.inf).reshape(sigmoids.shape)
        shares = sigmoids * (best_only(eligible, self.config.get("num_experts_per_tok", 8), -np.inf) > -np.inf)
        if self.config.get("norm_topk_prob", True):
            shares /= shares.sum(axis=-1, keepdims=True) + 1e-20
        return shares * self.config.get("routed_scaling_factor", 2.5)
