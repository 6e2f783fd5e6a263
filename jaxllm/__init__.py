"""PLaMo 3, Gemma 4 and Llama in JAX. The names in `__all__` are the public interface; all else may change."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from jaxllm.errors import JaxLLMError
from jaxllm.lazy import find_export

if TYPE_CHECKING:
    from jaxllm.api import LanguageModel, load, load_tokenizer, random_model
    from jaxllm.checkpoints.convert import convert, export
    from jaxllm.devices.hosts import init_hosts
    from jaxllm.inference.functional import decode, init_cache, prefill
    from jaxllm.inference.request import Completion, Scores

__all__ = [
    "Completion",
    "JaxLLMError",
    "LanguageModel",
    "Scores",
    "convert",
    "decode",
    "export",
    "init_cache",
    "init_hosts",
    "load",
    "load_tokenizer",
    "prefill",
    "random_model",
]

# Imported on first use, so that `jaxllm --help` does not wait for JAX.
_EXPORTS = {
    "api": ("LanguageModel", "load", "load_tokenizer", "random_model"),
    "checkpoints.convert": ("convert", "export"),
    "devices.hosts": ("init_hosts",),
    "inference.functional": ("decode", "init_cache", "prefill"),
    "inference.request": ("Completion", "Scores"),
}


def __getattr__(name: str) -> Any:
    if name == "training":
        return import_module("jaxllm.training")
    return find_export(__name__, _EXPORTS, name)


def __dir__() -> list[str]:
    return __all__
