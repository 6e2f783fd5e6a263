"""The models in float64 NumPy, written from their equations, to test everything else against.

It shares no code with the rest of the package: it reads the config and the source tensors itself, and builds
whole masks. It holds a few thousand rows of one matrix at a time.
"""

import itertools
import json
from abc import ABC, abstractmethod
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy, and so safetensors, the name "bfloat16")
import numpy as np
import safetensors
from jaxtyping import Float, Int

Config = dict[str, Any]
Read = Callable[[str, slice], np.ndarray]  # part of a tensor's first axis, cut short at its end
Ids = Int[np.ndarray, "batch time"]
Hidden = Float[np.ndarray, "batch time dim"]
Heads = Float[np.ndarray, "batch time heads head_dim"]
_ROWS = 2048


class Outputs(NamedTuple):
    logits: Float[np.ndarray, "batch time vocab"]
    block_outputs: Float[np.ndarray, "layers batch time dim"]


def run_reference(folder: Path, token_ids: Int[Any, "batch time"], window: int | None = None) -> Outputs:
    model = open_reference(folder, window)
    outputs = [model.embed(np.asarray(token_ids))]
    for layer in range(model.config["num_hidden_layers"]):
        outputs.append(model.block(layer, outputs[-1]))
    return Outputs(model.head(outputs[-1]), np.stack(outputs[1:]))


def open_reference(folder: Path, window: int | None = None, read: Read | None = None) -> "Reference":
    """Of a Hugging Face folder. `window` is the keys that a local query sees, if the folder is not to say."""
    config, read = json.loads((folder / "config.json").read_bytes()), read or tensor_reader(folder)
    if window is None and (folder / "jaxllm.json").exists():
        window = json.loads((folder / "jaxllm.json").read_bytes()).get("window")
    if config["model_type"] == "llama":
        return Llama(config, read, None, tied=config.get("tie_word_embeddings", False))
    tied = config.get("tie_word_embeddings", True)
    if config["model_type"] == "plamo3":
        return Plamo3(config, read, window or _plamo3_window(folder, config), tied=tied)
    text, root = (config["text_config"], "model.language_model") if "text_config" in config else (config, "model")
    return Gemma4(text, read, window or text.get("sliding_window", 512), tied=tied, root=root)


class Reference(ABC):
    offset = 0.0  # of a norm's gain

    def __init__(self, config: Config, read: Read, window: int | None, *, tied: bool, root: str = "model") -> None:
        self.config, self.window, self.tied, self._read, self._root = config, window, tied, read, root
        self.epsilon = config.get("rms_norm_eps", 1e-6)

    def embed(self, ids: Ids) -> Hidden:
        rows = [self.tensor(f"{self._root}.embed_tokens.weight", slice(id_, id_ + 1)) for id_ in ids.ravel().tolist()]
        return np.reshape(rows, (*ids.shape, -1))

    @abstractmethod
    def block(self, layer: int, x: Hidden) -> Hidden: ...

    def head(self, x: Hidden) -> Float[np.ndarray, "batch time vocab"]:
        name = f"{self._root}.embed_tokens" if self.tied else "lm_head"
        return self.project(self.norm(x, f"{self._root}.norm"), name)[..., : self.config["vocab_size"]]

    def tensor(self, name: str, rows: slice = slice(0, 2**31)) -> Float[np.ndarray, "..."]:
        return self._read(name, rows).astype(np.float64)

    def project(self, x: Hidden, name: str) -> Hidden:
        blocks = (self.tensor(f"{name}.weight", slice(at, at + _ROWS)) for at in itertools.count(0, _ROWS))
        return np.concatenate([x @ rows.T for rows in itertools.takewhile(len, blocks)], axis=-1)

    def norm(self, x: Hidden, name: str, offset: float | None = None) -> Hidden:
        return _unit_rms(x, self.epsilon) * ((offset or self.offset) + self.tensor(f"{name}.weight"))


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
        frequencies = _frequencies(theta, size) if factor == 1 else _yarn(theta, size, factor, length, rounded=False)
        fused = _split_heads(self.project(self.norm(x, f"{at}.pre_mixer_norm"), f"{at}.mixer.qkv_proj"), size)
        q, k, v = np.split(fused, [heads, heads + kv_heads], axis=2)
        q, k = self.norm(q, f"{at}.mixer.q_norm"), self.norm(k, f"{at}.mixer.k_norm")
        q, k = (_rotate(y, frequencies, 1 + 0.1 * np.log(factor)) for y in (q, k))
        mixed = _attend(q / np.sqrt(size), k, v, None if is_global else self.window)
        x = x + self.norm(self.project(mixed, f"{at}.mixer.o_proj"), f"{at}.post_mixer_norm", 1 / 5)
        gate, up = np.split(self.project(self.norm(x, f"{at}.pre_mlp_norm"), f"{at}.mlp.gate_up_proj"), 2, axis=-1)
        return x + self.norm(self.project(_silu(gate) * up, f"{at}.mlp.down_proj"), f"{at}.post_mlp_norm", 5**-1.5)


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
        frequencies = _frequencies(rope["rope_theta"], size) / rope.get("factor", 1)
        frequencies[int(rope.get("partial_rotary_factor", 1) * size / 2) :] = 0
        h, parts = (
            self.norm(x, f"{at}.input_layernorm"),
            "qkk" if is_global and config.get("attention_k_eq_v") else "qkv",
        )
        q, k, v = (_split_heads(self.project(h, f"{at}.self_attn.{part}_proj"), size) for part in parts)
        q, k = (
            _rotate(self.norm(y, f"{at}.self_attn.{part}_norm"), frequencies, 1) for y, part in ((q, "q"), (k, "k"))
        )
        mixed = _attend(q, k, _unit_rms(v, self.epsilon), None if is_global else self.window)
        x = x + self.norm(self.project(mixed, f"{at}.self_attn.o_proj"), f"{at}.post_attention_layernorm")
        h = self.norm(x, f"{at}.pre_feedforward_layernorm")
        gate, up = (self.project(h, f"{at}.mlp.{part}_proj") for part in ("gate", "up"))
        y = self.project(_gelu(gate) * up, f"{at}.mlp.down_proj")
        if config.get("enable_moe_block"):
            y = self.norm(y, f"{at}.post_feedforward_layernorm_1")
            y = y + self.norm(self._experts(x, at), f"{at}.post_feedforward_layernorm_2")
        return (x + self.norm(y, f"{at}.post_feedforward_layernorm")) * self.tensor(f"{at}.layer_scalar")

    def _experts(self, x: Hidden, at: str) -> Hidden:
        routed = _unit_rms(x, self.epsilon) * self.tensor(f"{at}.router.scale") / np.sqrt(self.config["hidden_size"])
        shares = _softmax(self.project(routed, f"{at}.router.proj"))
        shares *= (-shares).argsort(axis=-1).argsort(axis=-1) < self.config["top_k_experts"]
        shares *= self.tensor(f"{at}.router.per_expert_scale") / shares.sum(axis=-1, keepdims=True)
        h, mixture = self.norm(x, f"{at}.pre_feedforward_layernorm_2"), np.zeros_like(x)
        for expert in range(shares.shape[-1]):  # every expert runs on every token
            fused, down = (
                self.tensor(f"{at}.experts.{n}_proj", slice(expert, expert + 1))[0] for n in ("gate_up", "down")
            )
            gate, up = np.split(h @ fused.T, 2, axis=-1)
            mixture += shares[..., expert, None] * ((_gelu(gate) * up) @ down.T)
        return mixture


class Llama(Reference):
    def block(self, layer: int, x: Hidden) -> Hidden:
        at, config = f"model.layers.{layer}", self.config
        size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]
        rope, h = _llama_rope(config, size), self.norm(x, f"{at}.input_layernorm")
        q, k, v = (_split_heads(self.project(h, f"{at}.self_attn.{part}_proj"), size) for part in "qkv")
        mixed = _attend(_rotate(q, *rope) / np.sqrt(size), _rotate(k, *rope), v, None)
        x = x + self.project(mixed, f"{at}.self_attn.o_proj")
        h = self.norm(x, f"{at}.post_attention_layernorm")
        gate, up = (self.project(h, f"{at}.mlp.{part}_proj") for part in ("gate", "up"))
        return x + self.project(_silu(gate) * up, f"{at}.mlp.down_proj")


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
    _, time, heads, _ = q.shape
    distance, mixed = np.arange(time)[:, None] - np.arange(time), []
    visible = (distance >= 0) & (distance < (window or time))
    for head in range(heads):
        shared = head // (heads // k.shape[2])
        mixed.append(_softmax(np.where(visible, q[:, :, head] @ k[:, :, shared].mT, -np.inf)) @ v[:, :, shared])
    return np.concatenate(mixed, axis=-1)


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


def tensor_reader(folder: Path) -> Read:
    index = folder / "model.safetensors.index.json"
    sharded = index.exists() and not (folder / "model.safetensors").exists()
    files = json.loads(index.read_bytes())["weight_map"] if sharded else {}

    def read(name: str, rows: slice) -> np.ndarray:
        with safetensors.safe_open(folder / files.get(name, "model.safetensors"), "numpy") as file:
            tensor = file.get_slice(name)
            count = tensor.get_shape()[0]
            return tensor[rows.start : min(rows.stop, count)] if rows.start < count else np.zeros(0)

    return read
