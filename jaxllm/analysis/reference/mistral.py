"""Mistral."""

from pathlib import Path

from jaxllm.analysis.reference.llama import Llama
from jaxllm.analysis.reference.tensors import Config, Read


class Mistral(Llama):
    context = 131072

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        super().__init__(config, read, folder, window or config.get("sliding_window", 4096))

    def is_local(self, layer: int) -> bool:
        kinds = self.config.get("layer_types")
        return not kinds or kinds[layer] == "sliding_attention"
