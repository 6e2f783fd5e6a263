"""Reading how a config says that its checkpoint is quantized. A form that is not read is refused by name."""

from typing import Any, Literal

from etils.epath import Path
from pydantic import BaseModel

from jaxllm.errors import JaxLLMError, validated
from jaxllm.families.compressed_tensors import read_compressed_tensors
from jaxllm.files import read_json
from jaxllm.limits import Width
from jaxllm.spec.forms import Fp8Form, Mxfp4Form
from jaxllm.spec.schemes import Quantization, Scheme

_MODEL_TYPES = {
    "mxfp4": ("gpt_oss",),
    "fp8": ("deepseek_v3", "qwen3_moe", "qwen3", "qwen2", "llama", "mistral", "ministral", "mixtral"),
}
_ADVICE = "Use the unquantized release, one in compressed-tensors, or a BF16 copy that transformers has dequantized."


class _BlockFP8(BaseModel):
    """`modules_to_not_convert` is not read, since the files show which matrices are quantized."""

    weight_block_size: tuple[Width, Width]  # without it, a whole tensor has one scale
    fmt: Literal["e4m3"] = "e4m3"
    activation_scheme: Literal["dynamic"] = "dynamic"  # any other stores scales for the activations
    expert_dtype: Literal["fp8"] = "fp8"


def read_quantization(config: dict[str, Any], where: str, folder: Path | None) -> Quantization | None:
    # MLX writes both of the first two keys, and early versions of llm-compressor the third.
    marks = {key: config.get(key) for key in ("quantization", "quantization_config", "compression_config")}
    if folder:  # NVIDIA's older copies say so only here
        marks["hf_quant_config.json"] = read_json(folder / "hf_quant_config.json", optional=True).get("quantization")
    quantization = None
    for key, mark in marks.items():
        details = mark if isinstance(mark, dict) else {}
        method = str(details.get("quant_method"))
        if key == "quantization_config" and method == "compressed-tensors":
            dtype = config.get("dtype") or config.get("torch_dtype")
            quantization = read_compressed_tensors(details, dtype, f"{where}: {key}")
        elif key == "quantization_config" and method in _MODEL_TYPES:
            quantization = _publishers_own(method, details, config["model_type"], f"{where}: {key}")
        elif mark:
            names = [str(details[name]) for name in ("quant_algo", "format", "quant_method") if details.get(name)]
            if not names and {"bits", "group_size"} <= details.keys():
                names = [f"MLX, {details['bits']} bits"]
            kind = f" ({', '.join(names)})" if names else ""
            raise JaxLLMError(f"{where}: {key} marks a quantized checkpoint{kind}. {_ADVICE}")
    return quantization


def _publishers_own(method: str, details: dict[str, Any], model_type: str, where: str) -> Quantization:
    if model_type not in _MODEL_TYPES[method]:
        raise JaxLLMError(
            f"{where} marks a quantized checkpoint ({method}), a form that is read only for "
            f"{', '.join(_MODEL_TYPES[method])}. {_ADVICE}"
        )
    if method == "mxfp4":
        return Quantization(((r"re:.*\.experts\.", Scheme(Mxfp4Form(), "gpt-oss")),))
    block = validated(_BlockFP8, details, f"{where} (only block fp8 is read)").weight_block_size
    return Quantization((("Linear", Scheme(Fp8Form(block), "deepseek")),), ignored=("lm_head",))
