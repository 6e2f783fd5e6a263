"""PEFT's adapter_config.json. Each option that changes the maths is followed or refused."""

import math
import re
from typing import Annotated, Any, Literal

from etils.epath import Path
from pydantic import BaseModel, Field, NonNegativeInt, PositiveInt

from checkpoints_convert.contents import ADAPTER_CONFIG
from jaxllm.errors import JaxLLMError, brief, validated
from jaxllm.files import read_json

# These only shape training, or are settled by which tensors the adapter holds.
_NO_BEARING = (
    "auto_mapping",
    "bias",
    "ensure_weight_tying",
    "eva_config",
    "fan_in_fan_out",  # which PEFT turns off for a linear layer
    "inference_mode",
    "layers_pattern",
    "lora_dropout",
    "megatron_core",
    "modules_to_tie",
    "peft_version",
    "qalora_group_size",
    "runtime_config",
    "target_modules_to_tie",
    "unsloth_fixed",
)
# The others, such as PiSSA, also change the base's weights.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_LAYER_NUMBER = re.compile(r"\.layers\.(\d+)\.")
_Ids = Annotated[list[NonNegativeInt], Field(min_length=1)]


class PeftConfig(BaseModel, extra="allow", allow_inf_nan=False):
    """The defaults are PEFT's."""

    peft_type: Literal["LORA"]
    task_type: Literal["CAUSAL_LM"] | None = None
    base_model_name_or_path: str | None = None
    revision: str | None = None
    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] | None = None
    alpha_pattern: dict[str, float] | None = None
    use_rslora: bool = False
    use_dora: bool = False
    init_lora_weights: bool | str = True
    target_modules: str | list[str] | None = None
    exclude_modules: str | list[str] | None = None
    layers_to_transform: int | list[int] | None = None
    modules_to_save: list[str] | None = None
    trainable_token_indices: _Ids | dict[str, _Ids] | None = None

    def rank(self, module: str) -> int:
        return _by_pattern(self.rank_pattern, module, self.r)

    def scale(self, module: str) -> float:
        alpha, rank = _by_pattern(self.alpha_pattern, module, self.lora_alpha), self.rank(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)

    def has_own_copy(self, module: str) -> bool:
        """Whether the module was trained whole, apart from any that it is tied to."""
        return any(module.endswith(name) for name in self.modules_to_save or ())

    def token_ids(self, module: str) -> list[int]:
        if not isinstance(self.trainable_token_indices, dict):
            return self.trainable_token_indices or []
        by_module = self.trainable_token_indices
        return next((ids for name, ids in by_module.items() if module.endswith(name)), next(iter(by_module.values())))

    def leaves_out(self, module: str) -> bool:
        """PEFT would pass over the tensors of such a module of a layer."""
        if not (layer := _LAYER_NUMBER.search(module)):
            return False
        chosen = [self.layers_to_transform] if isinstance(self.layers_to_transform, int) else self.layers_to_transform
        is_named = isinstance(self.target_modules, list) and module in self.target_modules
        if _matches(self.exclude_modules, module) or (chosen and int(layer[1]) not in chosen and not is_named):
            return True
        return self.target_modules not in (None, "all-linear") and not _matches(self.target_modules, module)


def read_peft_config(folder: Path) -> PeftConfig:
    path = folder / ADAPTER_CONFIG
    config = validated(PeftConfig, read_json(path), str(path))
    for key, value in (config.model_extra or {}).items():
        if value and key not in _NO_BEARING:
            raise JaxLLMError(
                f"{path}: {key} is {brief(value)}, which jaxllm does not follow. Merge the adapter with PEFT first."
            )
    if config.init_lora_weights not in _PLAIN_STARTS:
        raise JaxLLMError(
            f"{path}: init_lora_weights is {config.init_lora_weights!r}, which may change the base too. "
            "Merge the adapter with PEFT, or save it as plain LoRA."
        )
    texts = [x for x in (config.target_modules, config.exclude_modules) if isinstance(x, str)]
    for pattern in (*texts, *(config.rank_pattern or ()), *(config.alpha_pattern or ())):
        try:
            re.compile(f"({pattern})")
        except re.error as error:
            raise JaxLLMError(f"{path}: {brief(pattern)} is not a valid pattern ({error}).") from None
    return config


def _by_pattern(patterns: dict[str, Any] | None, module: str, default: Any) -> Any:
    matching = (value for key, value in (patterns or {}).items() if re.fullmatch(rf"(.*\.)?({key})", module))
    return next(matching, default)


def _matches(names: str | list[str] | None, module: str) -> bool:
    if isinstance(names, str):
        return bool(re.fullmatch(names, module))
    return any(module == name or module.endswith(f".{name}") for name in names or ())
