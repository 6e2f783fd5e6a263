"""The only code that knows a model family by name: each file turns a config.json into a `Description`."""

from dataclasses import replace
from typing import Any

from etils.epath import Path

from jaxllm.errors import JaxLLMError
from jaxllm.families import deepseek_v3, gemma3, gemma4, gpt_oss, llama, mistral, mixtral, plamo3, qwen, qwen3_moe
from jaxllm.families.description import Description
from jaxllm.files import read_json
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
    _refuse_quantized(config, where, folder)
    description = _FAMILIES[model_type](config, folder, where)
    if len(description.spec.stacks) > MAX_STACKS:
        raise JaxLLMError(
            f"{where}: of num_hidden_layers, {len(description.spec.stacks):,} do not repeat an earlier period of "
            f"layers, and the limit is {MAX_STACKS}."
        )
    return description if window is None else replace(description, spec=description.spec.with_window(window))


def _refuse_quantized(config: dict[str, Any], where: str, folder: Path | None) -> None:
    marks = {key: config.get(key) for key in ("quantization_config", "quantization")}
    if folder:  # NVIDIA's older copies say so only here
        marks["hf_quant_config.json"] = read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    for key, mark in marks.items():
        if mark:
            details = mark if isinstance(mark, dict) else {}
            names = [str(details[name]) for name in ("quant_algo", "format", "quant_method") if details.get(name)]
            kind = f" ({', '.join(names)})" if names else ""
            raise JaxLLMError(
                f"{where}: {key} marks a quantized checkpoint{kind}. Use the unquantized release or, if there is "
                "none, a BF16 copy that transformers has dequantized and saved."
            )
