"""The models in float64 NumPy, written from their equations, to test everything else against.

It shares no code with the rest of the package: it reads the config and the source tensors itself, and builds
whole masks. It holds a few thousand rows of one matrix at a time.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxllm.analysis.reference.decoder import History, Reference
from jaxllm.analysis.reference.deepseek_v3 import DeepSeekV3
from jaxllm.analysis.reference.files import Read, tensor_reader
from jaxllm.analysis.reference.gemma3 import Gemma3
from jaxllm.analysis.reference.gemma4 import Gemma4
from jaxllm.analysis.reference.gemma4_vision import Gemma4Tower
from jaxllm.analysis.reference.gpt_oss import GptOss
from jaxllm.analysis.reference.llama import Llama
from jaxllm.analysis.reference.mistral import Mistral
from jaxllm.analysis.reference.mixtral import Mixtral
from jaxllm.analysis.reference.plamo3 import Plamo3
from jaxllm.analysis.reference.qwen import Qwen2, Qwen3, Qwen3Experts

_FAMILIES: dict[str, type[Reference]] = {
    "plamo3": Plamo3,
    "gemma4": Gemma4,
    "gemma4_text": Gemma4,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "llama": Llama,
    "mistral": Mistral,
    "ministral": Mistral,
    "mixtral": Mixtral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Experts,
    "gpt_oss": GptOss,
    "deepseek_v3": DeepSeekV3,
}


class Outputs(NamedTuple):
    logits: Float[np.ndarray, "batch time vocab"]
    block_outputs: Float[np.ndarray, "layers batch time dim"]


def run_reference(folder: Path, token_ids: Int[Any, "batch time"], window: int | None = None) -> Outputs:
    model = open_reference(folder, window)
    ids = np.asarray(token_ids)
    history = History(ids, [model.embed(ids)])
    for layer in range(model.config["num_hidden_layers"]):
        history = history.then(model.block(layer, history))
    return Outputs(model.head(history.streams[-1]), np.stack(history.streams[1:]))


def open_reference(folder: Path, window: int | None = None, read: Read | None = None) -> Reference:
    """Opens a Hugging Face folder. `window` is the keys that a local query sees, if the folder is not to say."""
    config = json.loads((folder / "config.json").read_bytes())
    if window is None and (folder / "jaxllm.json").exists():
        window = json.loads((folder / "jaxllm.json").read_bytes()).get("window")
    return _FAMILIES[config["model_type"]](config, read or tensor_reader(folder), folder, window)


def open_tower(folder: Path, read: Read | None = None) -> Gemma4Tower:
    config = json.loads((folder / "config.json").read_bytes())
    return Gemma4Tower(config["vision_config"], read or tensor_reader(folder))
