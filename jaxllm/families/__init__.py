"""The only code that knows a model family by name: each file turns a config.json into a `Description`."""

from dataclasses import replace
from typing import Any

from etils.epath import Path

from jaxllm.errors import JaxLLMError
from jaxllm.families import deepseek_v3, gemma3, gemma4, gpt_oss, llama, mistral, mixtral, plamo3, qwen, qwen3_moe
from jaxllm.families.description import Description
from jaxllm.families.quantization import read_quantization
from jaxllm.limits import MAX_STACKS

_FAMILIES = {
    "plamo3": plamo3.describe,
    "gemma4": gemma4.describe,
    "gemma4_text": gemma4.describe,
    "gemma3": gemma3.describe,
    "gemma3_text": gemma3.describe,
    "llama": llama.describe,
    "mistral": mistral.describe,
    "ministral": mistral.describe,
    "mixtral": mixtral.describe,
    "qwen2": qwen.describe_qwen2,
    "qwen3": qwen.describe_qwen3,
    "qwen3_moe": qwen3_moe.describe,
    "gpt_oss": gpt_oss.describe,
    "deepseek_v3": deepseek_v3.describe,
}


def describe(config: dict[str, Any], where: str, folder: Path | None = None, window: int | None = None) -> Description:
    """`where` names the config in errors, `folder` holds the files beside it, and `window` overrides both."""
    model_type = config.get("model_type")
    if not isinstance(model_type, str) or model_type not in _FAMILIES:
        known = f", which is {name}" if (name := gemma4.OTHER_TYPES.get(str(model_type))) else ""
        raise JaxLLMError(f"{where}: model_type is {model_type!r}{known}; jaxllm runs {', '.join(_FAMILIES)}.")
    quantization = read_quantization(config, where, folder)
    description = replace(_FAMILIES[model_type](config, folder, where), quantization=quantization)
    if len(description.spec.stacks) > MAX_STACKS:
        raise JaxLLMError(
            f"{where}: of num_hidden_layers, {len(description.spec.stacks):,} do not repeat an earlier period of "
            f"layers, and the limit is {MAX_STACKS}."
        )
    return description if window is None else replace(description, spec=description.spec.with_window(window))
