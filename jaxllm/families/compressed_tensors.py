"""The `quantization_config` of the compressed-tensors format, which llm-compressor writes and vLLM reads."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, Field

from jaxllm.errors import JaxLLMError, validated
from jaxllm.limits import Width
from jaxllm.spec.forms import WHOLE, Block, Form, Fp8Form, Int4Form, Int8Form, Nvfp4Form
from jaxllm.spec.schemes import Quantization, Scheme

_READ = "FP8, W8A8, W8A16 by channel, W4A16, W4AFP8 and NVFP4 are read. Use one of those, or the unquantized release."
_UNPACKED = ("float-quantized", "int-quantized", "naive-quantized")
# For each type of weights: the strategies of its scales, its formats, and the type of activations that it may have.
_TYPES = {
    "float8": (("tensor", "channel", "block"), _UNPACKED, "float8"),
    "int8": (("tensor", "channel"), ("pack-quantized", *_UNPACKED), "int8"),
    "int4": (("channel", "group"), ("pack-quantized", *_UNPACKED), "float8"),
    "float4": (("tensor_group",), ("nvfp4-pack-quantized",), "float4"),
}


def _compiling(target: str) -> str:
    try:
        re.compile(target[3:] if target.startswith("re:") else "")
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"it is no regular expression ({error})") from None
    return target


Target = Annotated[str, AfterValidator(_compiling)]


class _Arguments(BaseModel):
    num_bits: int = 8
    type: str = "int"
    symmetric: bool = True
    strategy: str | None = None
    group_size: Width | Literal[-1] | None = None
    block_structure: tuple[Width, Width] | None = None
    dynamic: bool | Literal["local"] = False
    actorder: bool | str | None = None
    scale_dtype: str | None = None

    @property
    def number_type(self) -> str:
        return f"{self.type}{self.num_bits}"

    @property
    def scaled_by(self) -> str:
        return self.strategy or {None: "tensor", -1: "channel"}.get(self.group_size, "group")

    @property
    def block(self) -> Block | None:
        if self.scaled_by == "block":
            return self.block_structure
        if self.scaled_by in ("group", "tensor_group"):
            return (1, self.group_size) if self.group_size and self.group_size % 2 == 0 else None
        return (1 if self.scaled_by == "channel" else WHOLE, WHOLE)


class _Group(BaseModel):
    targets: list[Target] = Field(min_length=1)
    weights: _Arguments
    input_activations: _Arguments | None = None
    output_activations: _Arguments | None = None
    format: str | None = None


class _Config(BaseModel):
    config_groups: dict[str, _Group] = Field(min_length=1)
    format: str = "dense"
    ignore: list[Target] | None = None


def read_compressed_tensors(raw: dict[str, Any], model_dtype: object, where: str) -> Quantization:
    """The library keeps scales in `model_dtype`, unless the config gives them another."""
    unfollowed = [key for key in ("moe_sparsity_config", "transform_config", "kv_cache_scheme") if raw.get(key)]
    sparsity = raw.get("sparsity_config") or {}
    if not isinstance(sparsity, dict) or sparsity.get("format", "dense") != "dense":
        unfollowed.append("sparsity_config")
    if unfollowed:
        raise JaxLLMError(f"{where} has a {unfollowed[0]}, which is not followed. {_READ}")
    config = validated(_Config, raw, f"{where} (compressed-tensors)")
    schemes: dict[str, Scheme] = {}
    for name, group in config.config_groups.items():
        packing = group.format or config.format
        if fault := _unread_scheme(group, packing):
            raise JaxLLMError(f"{where}: {name} has {fault}. {_READ}")
        convention: Any = "unpacked" if packing in _UNPACKED else "packed"
        scheme = Scheme(_form(group, model_dtype), convention, _tensors_of(group.input_activations))
        schemes |= dict.fromkeys(group.targets, scheme)
    # As in the library, a module's name wins over an expression, and that over a class.
    order = sorted(schemes, key=lambda target: (target in ("Linear", "Embedding"), target.startswith("re:"), target))
    return Quantization(tuple((target, schemes[target]) for target in order), tuple(config.ignore or ()))


def compressed_tensors_config(form: Form, ignored: list[str]) -> dict[str, Any]:
    """For a form that `quantize` makes. `ignored` names modules."""
    kind = "float" if isinstance(form, Fp8Form) else "int"
    numbers = {"num_bits": 8 // form.codes_a_byte, "type": kind}
    by_group = {"strategy": "group", "group_size": form.block[1], "scale_dtype": f"torch.{form.scale_dtype}"}
    scaled = {"strategy": "channel"} if form.block[1] == WHOLE else by_group
    by_token = numbers | {"strategy": "token", "symmetric": kind == "float", "dynamic": True}
    packing = f"{kind}-quantized" if form.quantizes_inputs else "pack-quantized"  # as vLLM's kernels take them
    group = {
        "targets": ["Linear"],
        "weights": numbers | scaled | {"symmetric": True, "dynamic": False},
        "input_activations": by_token if form.quantizes_inputs else None,
        "format": packing,
    }
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packing,
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }


def _unread_scheme(group: _Group, packing: str) -> str | None:
    weights, inputs = group.weights, group.input_activations
    name = f"{weights.number_type} weights"
    if weights.number_type not in _TYPES:
        return f"{name} (W{weights.num_bits}A{inputs.num_bits if inputs else 16})"
    strategies, formats, of_inputs = _TYPES[weights.number_type]
    if packing not in formats:
        return f"{name} in the format {packing} (W{weights.num_bits}A{inputs.num_bits if inputs else 16})"
    if weights.scaled_by not in strategies or weights.dynamic:
        return f"{name} with {'dynamic ' if weights.dynamic else ''}scales by {weights.scaled_by}"
    if not weights.block or (weights.number_type == "float4" and weights.block != Nvfp4Form.block):
        return f"{name} with group_size {weights.group_size} and block_structure {weights.block_structure}"
    if not weights.symmetric and weights.number_type != "int4":
        return f"asymmetric {name}"
    if weights.actorder not in (None, False, "weight", "static"):  # those leave the columns in their order
        return f"{name} with actorder {weights.actorder}"
    if inputs and inputs.number_type != of_inputs:
        return f"{name} with {inputs.number_type} activations (W{weights.num_bits}A{inputs.num_bits})"
    if inputs and not inputs.dynamic and inputs.scaled_by not in ("tensor", "tensor_group"):
        return f"static scales of activations by {inputs.scaled_by}"
    return "output_activations" if group.output_activations else None


def _form(group: _Group, model_dtype: object) -> Form:
    weights = group.weights
    assert weights.block
    if weights.number_type == "int4":  # which has enough scales for their dtype to matter
        is_bfloat16 = (weights.scale_dtype or model_dtype) in ("bfloat16", "torch.bfloat16")
        return Int4Form(weights.block, "bfloat16" if is_bfloat16 else "float32", not weights.symmetric)
    if weights.number_type == "float4":
        return Nvfp4Form()
    # A chip's matmul adds up whole rows, so it has no place for a scale that changes along one.
    quantizes_inputs = group.input_activations is not None and weights.block[1] == WHOLE
    return (Fp8Form if weights.type == "float" else Int8Form)(weights.block, quantizes_inputs=quantizes_inputs)


def _tensors_of(inputs: _Arguments | None) -> tuple[str, ...]:
    if not inputs or inputs.dynamic is True:
        return ()
    if inputs.scaled_by == "tensor_group":
        return ("input_global_scale",)
    return ("input_scale",) if inputs.symmetric else ("input_scale", "input_zero_point")
