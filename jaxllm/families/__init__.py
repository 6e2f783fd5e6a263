"""The only code that knows a model family by name: each file turns a config.json into a `Description`."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.families import llama, plamo3
from jaxllm.families.description import Description

_FAMILIES = {"plamo3": plamo3.describe, "llama": llama.describe}


def describe(config: dict[str, Any], where: str, folder: Path | None = None, window: int | None = None) -> Description:
    """`where` names the config in errors, `folder` holds the files beside it, and `window` overrides both."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        raise JaxLLMError(f"{where}: model_type is {model_type!r}; jaxllm runs {', '.join(_FAMILIES)}.")
    for key in ("quantization_config", "quantization"):
        if config.get(key):
            raise JaxLLMError(f"{where}: {key} marks a quantized checkpoint. Use the unquantized release.")
    description = _FAMILIES[model_type](config, folder, where)
    return description if window is None else replace(description, spec=description.spec.with_window(window))
