"""PLaMo 3 and other open models in JAX. The names in `__all__` are the public interface; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxllm.errors import JaxLLMError
from jaxllm.lazy import find_export

if TYPE_CHECKING:
    from jaxllm.api import load, load_tokenizer, random_model
    from jaxllm.batch.job import generate_file
    from jaxllm.checkpoints.convert import convert, export
    from jaxllm.devices.hosts import init_hosts
    from jaxllm.engine.script_sampling import sample
    from jaxllm.engine.sequence import Completion, Scores
    from jaxllm.functional import decode, init_cache, prefill
    from jaxllm.kernels.backend import Backend
    from jaxllm.kernels.ring import Ring
    from jaxllm.language_model import LanguageModel
    from jaxllm.model.attention import Attention
    from jaxllm.model.block import Block
    from jaxllm.model.cache import Cache
    from jaxllm.model.context import Context
    from jaxllm.model.decoder import Decoder
    from jaxllm.model.layer import Layer
    from jaxllm.model.mlp import MLP
    from jaxllm.model.module import linear
    from jaxllm.model.norm import RMSNorm
    from jaxllm.text.reply_parser import Delta
    from jaxllm.text.tokenizer import Tokenizer

__version__ = "0.2.0"

__all__ = [
    "MLP",
    "Attention",
    "Backend",
    "Block",
    "Cache",
    "Completion",
    "Context",
    "Decoder",
    "Delta",
    "JaxLLMError",
    "LanguageModel",
    "Layer",
    "RMSNorm",
    "Ring",
    "Scores",
    "Tokenizer",
    "convert",
    "decode",
    "export",
    "generate_file",
    "init_cache",
    "init_hosts",
    "linear",
    "load",
    "load_tokenizer",
    "prefill",
    "random_model",
    "sample",
]

_EXPORTS = {
    "api": ("load", "load_tokenizer", "random_model"),
    "batch.job": ("generate_file",),
    "checkpoints.convert": ("convert", "export"),
    "devices.hosts": ("init_hosts",),
    "functional": ("decode", "init_cache", "prefill"),
    "engine.sequence": ("Completion", "Scores"),
    "engine.script_sampling": ("sample",),
    "kernels.backend": ("Backend",),
    "kernels.ring": ("Ring",),
    "language_model": ("LanguageModel",),
    "model.attention": ("Attention",),
    "model.block": ("Block",),
    "model.cache": ("Cache",),
    "model.context": ("Context",),
    "model.decoder": ("Decoder",),
    "model.layer": ("Layer",),
    "model.mlp": ("MLP",),
    "model.module": ("linear",),
    "model.norm": ("RMSNorm",),
    "text.reply_parser": ("Delta",),
    "text.tokenizer": ("Tokenizer",),
}


def __getattr__(name: str) -> Any:
    if name == "training":
        return import_module("jaxllm.training")
    return find_export(__name__, _EXPORTS, name)


def __dir__() -> list[str]:
    return __all__
