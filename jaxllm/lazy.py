"""Exporting names without importing their modules, so that `jaxllm --help` does not wait for JAX."""

from collections.abc import Mapping
from importlib import import_module
from typing import Any


def find_export(package: str, exports: Mapping[str, tuple[str, ...]], name: str) -> Any:
    """Serves a package's `__getattr__`. `exports` gives the names that each module under `jaxllm` provides."""
    for module, names in exports.items():
        if name in names:
            return getattr(import_module(f"jaxllm.{module}"), name)
    raise AttributeError(f"module {package!r} has no attribute {name!r}")
