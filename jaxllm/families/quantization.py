"""Reading how a config says that its checkpoint is quantized. MXFP4 and block FP8 are read, and the rest refused."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import BaseModel

from jaxllm.errors import JaxLLMError, validated
from jaxllm.files import read_json
from jaxllm.limits import Width
from jaxllm.spec import ModelSpec
from jaxllm.spec.encoding import MXFP4, Encoding

# In FP8, each matrix must be a tensor of its own.
_MODEL_TYPES = {
    "mxfp4": ("gpt_oss",),
    "fp8": ("deepseek_v3", "qwen3_moe", "qwen3", "qwen2", "llama", "mistral", "ministral", "mixtral"),
}
_ADVICE = "Use the unquantized release or, if there is none, a BF16 copy that transformers has dequantized and saved."


class _BlockFP8(BaseModel):
    """`modules_to_not_convert` is not read, since each tensor's dtype is checked instead."""

    weight_block_size: tuple[Width, Width]  # without it, a whole tensor has one scale
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"  # any other stores scales for the activations
    expert_dtype: Literal["fp8"] = "fp8"


def read_encoding(config: dict[str, Any], where: str, folder: Path | None) -> Encoding | None:
    marks = {key: config.get(key) for key in ("quantization_config", "quantization")}
    if folder:  # NVIDIA's older copies say so only here
        marks["hf_quant_config.json"] = read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    encoding = None
    for key, mark in marks.items():
        details = mark if isinstance(mark, dict) else {}
        method = str(details.get("quant_method"))
        if key == "quantization_config" and method in _MODEL_TYPES:
            encoding = _encoding(method, details, config["model_type"], f"{where}: {key}")
        elif mark:
            names = [str(details[name]) for name in ("quant_algo", "format", "quant_method") if details.get(name)]
            kind = f" ({', '.join(names)})" if names else ""
            raise JaxLLMError(f"{where}: {key} marks a quantized checkpoint{kind}. {_ADVICE}")
    return encoding


def check_whole_blocks(spec: ModelSpec, encoding: Encoding | None, where: str) -> None:
    """MXFP4 has no short blocks."""
    if encoding != MXFP4:
        return
    for path, parameter in spec.parameters.items():
        if MXFP4.covers(parameter) and parameter.shape[-1] % MXFP4.block[1]:
            raise JaxLLMError(
                f"{where}: MXFP4 needs hidden_size and intermediate_size to be multiples of {MXFP4.block[1]}, "
                f"and {path} has {parameter.shape[-1]} inputs."
            )


def _encoding(method: str, details: dict[str, Any], model_type: str, where: str) -> Encoding:
    if model_type not in _MODEL_TYPES[method]:
        raise JaxLLMError(
            f"{where} marks a quantized checkpoint ({method}), a form that is read only for "
            f"{', '.join(_MODEL_TYPES[method])}. {_ADVICE}"
        )
    if method == "mxfp4":
        return MXFP4
    return Encoding("FP8", validated(_BlockFP8, details, f"{where} (only block fp8 is read)").weight_block_size)
