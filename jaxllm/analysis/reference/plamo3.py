"""PLaMo 3."""

from pathlib import Path

import numpy as np

from jaxllm.analysis.reference.decoder import Ids, Reference
from jaxllm.analysis.reference.equations import Hidden, attend, rope_frequencies, rotate, silu, split_heads, yarn
from jaxllm.analysis.reference.tensors import Config, Read


class Plamo3(Reference):
    offset = 1.0

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        super().__init__(config, read, folder, window or _window(config, folder))
        self.tied = config.get("tie_word_embeddings", True)

    def embed(self, ids: Ids) -> Hidden:
        scale = np.sqrt(self.config["hidden_size"]) if self.config.get("scale_embedding") else 1
        return super().embed(ids) * scale

    def attention(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.layers.{layer}"
        size = self.config.get("head_dim", 128)
        heads = self.config["num_attention_heads"]
        fused = self.project(self.norm(x, f"{at}.pre_mixer_norm"), f"{at}.mixer.qkv_proj")
        q, k, v = np.split(split_heads(fused, size), [heads, heads + self.config["num_key_value_heads"]], axis=2)

        theta, factor, length = self.rope(is_global=self.is_global(layer))
        frequencies = rope_frequencies(theta, size) if factor == 1 else yarn(theta, size, factor, length, rounded=False)
        amplitude = 1 + 0.1 * np.log(factor)
        q = rotate(self.norm(q, f"{at}.mixer.q_norm"), frequencies, amplitude)
        k = rotate(self.norm(k, f"{at}.mixer.k_norm"), frequencies, amplitude)

        mixed = attend(q / np.sqrt(size), k, v, None if self.is_global(layer) else self.window)
        return self.norm(self.project(mixed, f"{at}.mixer.o_proj"), f"{at}.post_mixer_norm", offset=1 / 5)

    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        at = f"model.layers.layers.{layer}"
        fused = self.project(self.norm(x, f"{at}.pre_mlp_norm"), f"{at}.mlp.gate_up_proj")
        gate, up = np.split(fused, 2, axis=-1)
        return self.norm(self.project(silu(gate) * up, f"{at}.mlp.down_proj"), f"{at}.post_mlp_norm", offset=5**-1.5)

    def is_global(self, layer: int) -> bool:
        return (layer + 1) % self.config.get("sliding_window_pattern", 8) == 0

    def rope(self, *, is_global: bool) -> tuple[float, float, int]:
        """Theta, and YaRN's factor and original length."""
        config = self.config
        nested = (config.get("rope_parameters") or {}).get("full_attention" if is_global else "sliding_attention", {})
        if not is_global:
            return config.get("rope_local_theta") or nested.get("rope_theta") or 10000, 1, 0
        return (
            config.get("rope_theta") or config.get("rope_global_theta") or nested["rope_theta"],
            config.get("rope_scaling_factor") or nested.get("factor") or 1,
            config.get("initial_context_length") or nested.get("original_max_position_embeddings") or 0,
        )


def _window(config: Config, folder: Path) -> int:
    """The older releases see one key more than their config states."""
    stated = config.get("window_size") or config["sliding_window"]
    code = folder / "modeling_plamo.py"
    is_older = b"Plamo3Cache" in code.read_bytes() if code.exists() else "rope_scaling_factor" not in config
    return (stated[0] if isinstance(stated, list) else stated) + is_older
