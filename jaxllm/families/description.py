"""What a family makes of a config.json."""

from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import BaseModel

from jaxllm.errors import JaxLLMError
from jaxllm.families.tensors import Table, with_prefix_replaced
from jaxllm.limits import MAX_HEAD_DIM, Heads, Layers, VocabularySize, Width
from jaxllm.spec import ModelSpec, VisionSpec
from jaxllm.spec.schemes import CONVERTED_TO_INT8, Quantization

LayerType = Literal["sliding_attention", "full_attention"]  # as a config calls local and global layers


@dataclass(frozen=True)
class Tower:
    """A vision tower. Its tensors are among the carried ones, so that text alone never reads them."""

    spec: VisionSpec
    model_tensors: dict[str, str]
    layer_tensors: list[Table]


@dataclass(frozen=True)
class Description:
    spec: ModelSpec
    model_tensors: dict[str, str]  # the tensor of each parameter outside the layers, by the parameter's path
    layer_tensors: list[Table]  # one for each layer; it may name more than the layer has, so that layers can share it
    carried: str  # a regular expression for tensors that the text model does not use, but that travel along
    portable_config: dict[str, Any]  # the config as exported: the same, plus spellings that others need
    tower: Tower | None = None
    why_blind: str = "this model takes only text"  # if it has none
    prefers_stored_head: bool = True  # whether a stored head is used though the config ties it, as in transformers
    # Where transformers names a module unlike its published tensors: the published prefix, and the module's.
    # PEFT's adapters go by the names of modules, and so do the tensors of some saves.
    modules: dict[str, str] = field(default_factory=dict)
    beyond_peft: tuple[str, ...] = ()  # the endings of the names of matrices that PEFT has no LoRA layer for
    vocabulary_keys: tuple[str, ...] = ("vocab_size",)  # the config's keys that grow with the vocabulary
    quantize: str | None = None  # "int8" if the checkpoint was converted to that
    merged: bool = False  # whether adapters are merged into the weights, so that BF16 would round their training away
    quantization: Quantization | None = None  # if its config says that it is quantized
    switched: tuple[str, ...] = ()  # names the overrides that make the spec differ from what the config says

    @property
    def stored_as(self) -> Quantization | None:
        return CONVERTED_TO_INT8 if self.quantize else self.quantization

    def dequantized(self) -> "Description":
        """The same model in a checkpoint whose config has no quantization."""
        if not self.quantization:
            return self
        config = {key: value for key, value in self.portable_config.items() if key != "quantization_config"}
        return replace(self, portable_config=config, quantization=None)

    def module_name(self, published: str) -> str:
        return with_prefix_replaced(published, self.modules)

    def published_name(self, name: str) -> str:
        """`name` may be spelled in either way."""
        return with_prefix_replaced(name, {module: published for published, module in self.modules.items()})


class DecoderConfig(BaseModel, protected_namespaces=(), allow_inf_nan=False):
    """The keys that every family shares. Published files hold many more, so unknown ones are no error."""

    vocab_size: VocabularySize
    hidden_size: Width
    intermediate_size: Width
    num_hidden_layers: Layers
    num_attention_heads: Heads


def text_config(raw: dict[str, Any], where: str) -> dict[str, Any]:
    """The text model's part of a multimodal config."""
    if not isinstance(raw.get("text_config"), dict):
        raise JaxLLMError(f"{where}: text_config is missing.")
    return raw["text_config"]


def local_layers(layer_types: list[LayerType] | None, otherwise: list[bool], where: str) -> list[bool]:
    """Whether each layer is local. `otherwise` is the family's rule for a config without layer_types."""
    if not layer_types:
        return otherwise
    if len(layer_types) != len(otherwise):
        raise JaxLLMError(
            f"{where}: layer_types has {len(layer_types)} entries, and num_hidden_layers is {len(otherwise)}."
        )
    return [layer_type == "sliding_attention" for layer_type in layer_types]


def check_heads(heads: int, kv_heads: int, head_dim: int, where: str) -> None:
    if heads % kv_heads:
        raise JaxLLMError(f"{where}: num_key_value_heads {kv_heads} must divide num_attention_heads {heads}.")
    if head_dim % 2 or not head_dim:
        raise JaxLLMError(f"{where}: head_dim is {head_dim}, but RoPE needs a positive even size.")
    if head_dim > MAX_HEAD_DIM:  # only one that was not stated can be
        raise JaxLLMError(
            f"{where}: hidden_size over num_attention_heads makes head_dim {head_dim}, and the limit is {MAX_HEAD_DIM}."
        )
