"""Qwen2, which Qwen2.5 also is, and Qwen3."""

from pathlib import Path

from jaxllm.analysis.reference.equations import Heads, Hidden
from jaxllm.analysis.reference.llama import Llama
from jaxllm.analysis.reference.tensors import Config, Read


class _Qwen(Llama):
    context = 32768

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        stated = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
        super().__init__(config, read, folder, window or stated)

    def is_local(self, layer: int) -> bool:
        kinds = self.config.get("layer_types")
        return kinds[layer] == "sliding_attention" if kinds else layer >= self.config.get("max_window_layers", 28)


class Qwen2(_Qwen):
    def heads(self, h: Hidden, at: str, part: str) -> Heads:
        return super().heads(h, at, part) + self.tensor(f"{at}.{part}_proj.bias").reshape(-1, self.head_dim)


class Qwen3(_Qwen):
    def heads(self, h: Hidden, at: str, part: str) -> Heads:
        plain = super().heads(h, at, part)
        return plain if part == "v" else self.norm(plain, f"{at}.{part}_norm")

    @property
    def head_dim(self) -> int:
        return self.config.get("head_dim", 128)
