"""The models in float64 NumPy, written from their equations, to test everything else against.

It shares no code with the rest of the package: it reads the config and the source tensors itself, builds
whole masks, and holds one layer's weights at a time.
"""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors
from jaxtyping import Float, Int

Config = dict[str, Any]
Read = Callable[[str], Float[np.ndarray, "..."]]
Hidden = Float[np.ndarray, "batch time dim"]
Heads = Float[np.ndarray, "batch time heads head_dim"]


class Outputs(NamedTuple):
    logits: Float[np.ndarray, "batch time vocab"]
    block_outputs: Float[np.ndarray, "layers batch time dim"]


def run_reference(folder: Path, token_ids: Int[Any, "batch time"], window: int | None = None) -> Outputs:
    """Runs a Hugging Face folder. `window` is the keys that a local query sees, if the config is not to say."""
    config = json.loads((folder / "config.json").read_bytes())
    read, ids = _reader(folder), np.asarray(token_ids)
    if config["model_type"] == "llama":
        return _llama(config, read, ids)
    if window is None and (folder / "jaxllm.json").exists():
        window = json.loads((folder / "jaxllm.json").read_bytes()).get("window")
    if config["model_type"] == "gemma4":
        return _gemma4(config["text_config"], read, ids, window, "model.language_model")
    if config["model_type"] == "gemma4_text":
        return _gemma4(config, read, ids, window, "model")
    return _plamo3(config, read, ids, window or _plamo3_window(folder, config))


def _plamo3(config: Config, read: Read, ids: Int[np.ndarray, "batch time"], window: int | None) -> Outputs:
    heads, kv_heads, size = (
        config["num_attention_heads"],
        config["num_key_value_heads"],
        config.get("head_dim", 128),
    )
    plain = _frequencies(config.get("rope_local_theta", 10000), size)
    theta, factor = (
        config.get("rope_theta") or config["rope_global_theta"],
        config.get("rope_scaling_factor", 1),
    )
    stretched = _frequencies(theta, size)
    if factor != 1:
        stretched = _yarn(theta, size, factor, config["initial_context_length"], rounded=False)

    def norm(x: Hidden, name: str, offset: float = 1.0) -> Hidden:
        return _unit_rms(x, config.get("rms_norm_eps", 1e-6)) * (offset + read(f"{name}.weight"))

    x = read("model.embed_tokens.weight")[ids]
    if config.get("scale_embedding"):
        x = x * np.sqrt(config["hidden_size"])
    outputs = []
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.layers.{layer}"
        is_global = (layer + 1) % config.get("sliding_window_pattern", 8) == 0
        rope = (stretched, 1 + 0.1 * np.log(factor)) if is_global else (plain, 1.0)
        fused = _split_heads(norm(x, f"{at}.pre_mixer_norm") @ read(f"{at}.mixer.qkv_proj.weight").T, size)
        q, k, v = np.split(fused, [heads, heads + kv_heads], axis=2)
        q, k = _rotate(norm(q, f"{at}.mixer.q_norm"), *rope), _rotate(norm(k, f"{at}.mixer.k_norm"), *rope)
        mixed = _attend(q / np.sqrt(size), k, v, None if is_global else window)
        x = x + norm(mixed @ read(f"{at}.mixer.o_proj.weight").T, f"{at}.post_mixer_norm", 1 / 5)
        gate, up = np.split(norm(x, f"{at}.pre_mlp_norm") @ read(f"{at}.mlp.gate_up_proj.weight").T, 2, axis=-1)
        x = x + norm((_silu(gate) * up) @ read(f"{at}.mlp.down_proj.weight").T, f"{at}.post_mlp_norm", 5**-1.5)
        outputs.append(x)
    head = read("model.embed_tokens.weight" if config.get("tie_word_embeddings", True) else "lm_head.weight")
    return Outputs(norm(x, "model.norm") @ head[: config["vocab_size"]].T, np.stack(outputs))


def _gemma4(config: Config, read: Read, ids: Int[np.ndarray, "batch time"], window: int | None, root: str) -> Outputs:
    layers, epsilon = config["num_hidden_layers"], config.get("rms_norm_eps", 1e-6)
    kinds = config.get("layer_types") or (["sliding_attention"] * 5 + ["full_attention"]) * layers
    ropes = config.get("rope_parameters") or {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_theta": 1e6, "partial_rotary_factor": 0.25},
    }

    def norm(x: Hidden, name: str) -> Hidden:
        return _unit_rms(x, epsilon) * read(f"{name}.weight")

    x, outputs = read(f"{root}.embed_tokens.weight")[ids] * np.sqrt(config["hidden_size"]), []
    for layer in range(layers):
        at, kind = f"{root}.layers.{layer}", kinds[layer] if layer < layers - 1 else "full_attention"
        is_global, size = kind == "full_attention", len(read(f"{at}.self_attn.q_norm.weight"))
        frequencies = _frequencies(ropes[kind]["rope_theta"], size) / ropes[kind].get("factor", 1)
        frequencies[int(ropes[kind].get("partial_rotary_factor", 1) * size / 2) :] = 0
        h, parts = norm(x, f"{at}.input_layernorm"), "qkk" if is_global and config.get("attention_k_eq_v") else "qkv"
        q, k, v = (_split_heads(h @ read(f"{at}.self_attn.{part}_proj.weight").T, size) for part in parts)
        q, k = (_rotate(norm(y, f"{at}.self_attn.{part}_norm"), frequencies, 1) for y, part in ((q, "q"), (k, "k")))
        mixed = _attend(q, k, _unit_rms(v, epsilon), None if is_global else window or config.get("sliding_window", 512))
        x = x + norm(mixed @ read(f"{at}.self_attn.o_proj.weight").T, f"{at}.post_attention_layernorm")
        h = norm(x, f"{at}.pre_feedforward_layernorm")
        gate, up = (h @ read(f"{at}.mlp.{part}_proj.weight").T for part in ("gate", "up"))
        y = (_gelu(gate) * up) @ read(f"{at}.mlp.down_proj.weight").T
        if config.get("enable_moe_block"):
            routed = _unit_rms(x, epsilon) * read(f"{at}.router.scale") / np.sqrt(config["hidden_size"])
            shares = _softmax(routed @ read(f"{at}.router.proj.weight").T)
            shares *= (-shares).argsort(axis=-1).argsort(axis=-1) < config["top_k_experts"]
            shares *= read(f"{at}.router.per_expert_scale") / shares.sum(axis=-1, keepdims=True)
            h = norm(x, f"{at}.pre_feedforward_layernorm_2")[:, None]  # every expert runs on every token
            gate, up = np.split(h @ read(f"{at}.experts.gate_up_proj").swapaxes(1, 2), 2, axis=-1)
            each = (_gelu(gate) * up) @ read(f"{at}.experts.down_proj").swapaxes(1, 2)
            mixture = np.einsum("bte,betd->btd", shares, each)
            y = norm(y, f"{at}.post_feedforward_layernorm_1") + norm(mixture, f"{at}.post_feedforward_layernorm_2")
        x = (x + norm(y, f"{at}.post_feedforward_layernorm")) * read(f"{at}.layer_scalar")
        outputs.append(x)
    head = read(f"{root}.embed_tokens.weight" if config.get("tie_word_embeddings", True) else "lm_head.weight")
    logits, cap = norm(x, f"{root}.norm") @ head.T, config.get("final_logit_softcapping")
    return Outputs(cap * np.tanh(logits / cap) if cap else logits, np.stack(outputs))


def _llama(config: Config, read: Read, ids: Int[np.ndarray, "batch time"]) -> Outputs:
    size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
    rope = _llama_rope(config, size)

    def norm(x: Hidden, name: str) -> Hidden:
        return _unit_rms(x, config.get("rms_norm_eps", 1e-6)) * read(f"{name}.weight")

    x, outputs = read("model.embed_tokens.weight")[ids], []
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        h = norm(x, f"{at}.input_layernorm")
        q, k, v = (_split_heads(h @ read(f"{at}.self_attn.{part}_proj.weight").T, size) for part in "qkv")
        mixed = _attend(_rotate(q, *rope) / np.sqrt(size), _rotate(k, *rope), v, None)
        x = x + mixed @ read(f"{at}.self_attn.o_proj.weight").T
        h = norm(x, f"{at}.post_attention_layernorm")
        gate, up = (h @ read(f"{at}.mlp.{part}_proj.weight").T for part in ("gate", "up"))
        x = x + (_silu(gate) * up) @ read(f"{at}.mlp.down_proj.weight").T
        outputs.append(x)
    head = read("model.embed_tokens.weight" if config.get("tie_word_embeddings") else "lm_head.weight")
    return Outputs(norm(x, "model.norm") @ head.T, np.stack(outputs))


def _llama_rope(config: Config, size: int) -> tuple[Float[np.ndarray, " half"], float]:
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    theta = rope.get("rope_theta") or config.get("rope_theta") or 10000
    kind, frequencies = rope.get("rope_type") or rope.get("type") or "default", _frequencies(theta, size)
    if kind == "default":
        return frequencies, 1.0
    factor = rope["factor"]
    if kind == "linear":
        return frequencies / factor, 1.0
    length = rope.get("original_max_position_embeddings") or config["max_position_embeddings"]
    if kind == "yarn":
        amplitude = rope.get("attention_factor") or 1 + 0.1 * np.log(factor)
        return _yarn(theta, size, factor, length, rounded=rope.get("truncate", True)), amplitude
    turns = length * frequencies / (2 * np.pi)
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return frequencies * (kept + (1 - kept) / factor), 1.0


def _frequencies(theta: float, size: int) -> Float[np.ndarray, " half"]:
    return float(theta) ** (-2 * np.arange(size // 2) / size)


def _yarn(theta: float, size: int, factor: float, length: int, *, rounded: bool) -> Float[np.ndarray, " half"]:
    low, high = (size / 2 * np.log(length / (2 * np.pi * turns)) / np.log(theta) for turns in (32, 1))
    if rounded:
        low, high = np.floor(low), np.ceil(high)
    ramp = np.interp(np.arange(size // 2), [max(low, 0), min(high, size - 1)], [0, 1])
    return _frequencies(theta, size) * (1 - ramp + ramp / factor)


def _rotate(x: Heads, frequencies: Float[np.ndarray, " half"], amplitude: float) -> Heads:
    real, imaginary = np.split(x, 2, axis=-1)
    turned = (real + 1j * imaginary) * amplitude * np.exp(1j * np.arange(x.shape[1])[:, None, None] * frequencies)
    return np.concatenate([turned.real, turned.imag], axis=-1)


def _attend(q: Heads, k: Heads, v: Heads, window: int | None) -> Hidden:
    batch, time, heads, _ = q.shape
    shared = np.arange(heads) // (heads // k.shape[2])
    distance = np.arange(time)[:, None] - np.arange(time)
    scores = q.transpose(0, 2, 1, 3) @ k[:, :, shared].transpose(0, 2, 3, 1)
    scores = np.where((distance >= 0) & (distance < (window or time)), scores, -np.inf)
    return (_softmax(scores) @ v[:, :, shared].transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3).reshape(batch, time, -1)


def _softmax(x: Float[np.ndarray, "*batch choices"]) -> Float[np.ndarray, "*batch choices"]:
    weights = np.exp(x - x.max(axis=-1, keepdims=True))
    return weights / weights.sum(axis=-1, keepdims=True)


def _split_heads(x: Hidden, size: int) -> Heads:
    return x.reshape(*x.shape[:2], -1, size)


def _unit_rms(x: Hidden, epsilon: float) -> Hidden:
    return x / np.sqrt((x**2).mean(axis=-1, keepdims=True) + epsilon)


def _silu(x: Hidden) -> Hidden:
    return x * (1 + np.tanh(x / 2)) / 2


def _gelu(x: Hidden) -> Hidden:
    return x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2


def _plamo3_window(folder: Path, config: Config) -> int:
    stated = config.get("window_size") or config["sliding_window"]
    code = folder / "modeling_plamo.py"
    older = b"Plamo3Cache" in code.read_bytes() if code.exists() else "rope_scaling_factor" not in config
    return (stated[0] if isinstance(stated, list) else stated) + older


def _reader(folder: Path) -> Read:
    index = folder / "model.safetensors.index.json"
    files = json.loads(index.read_bytes())["weight_map"] if index.exists() else {}

    def read(name: str) -> Float[np.ndarray, "..."]:
        with safetensors.safe_open(folder / files.get(name, "model.safetensors"), "numpy") as file:
            return file.get_tensor(name).astype(np.float64)

    return read
