"""RoPE's scalings, as a config states them."""

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.equations import rope_frequencies, yarn
from jaxllm.analysis.reference.tensors import Config


def scaled_rope(rope: Config, theta: float, size: int, context: int) -> tuple[Float[np.ndarray, " half"], float]:
    """The frequencies, and the factor on cos and sin. `theta` and `context` serve where `rope` has none."""
    theta = rope.get("rope_theta") or theta
    kind = rope.get("rope_type") or rope.get("type") or "default"
    frequencies = rope_frequencies(theta, size)
    if kind == "default":
        return frequencies, 1.0
    factor = rope["factor"]
    if kind == "linear":
        return frequencies / factor, 1.0
    length = rope.get("original_max_position_embeddings") or context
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
