"""What Gemma 4 E2B and E4B add to Gemma 4: per-layer inputs, and last layers that share earlier ones' KV caches."""

import re
from dataclasses import replace
from typing import Annotated

from pydantic import Field, NonNegativeInt

from jaxllm.errors import JaxLLMError
from jaxllm.families.description import DecoderConfig, Description
from jaxllm.families.tensors import under
from jaxllm.limits import MAX_HEAD_DIM
from jaxllm.spec import AttentionSpec, BlockSpec, MLPSpec, PerLayerEmbeddingSpec, PerLayerInputSpec, segments_of

_MODEL_TENSORS = {
    "per_layer_embedding.table": "embed_tokens_per_layer.weight",
    "per_layer_embedding.projection": "per_layer_model_projection.weight",
    "per_layer_embedding.norm.weight": "per_layer_projection_norm.weight",
}
_LAYER_TENSORS = {
    "per_layer_input.gate": "per_layer_input_gate.weight",
    "per_layer_input.down": "per_layer_projection.weight",
    "per_layer_input.post_norm.weight": "post_per_layer_input_norm.weight",
}
_WHY_BLIND = "jaxllm runs only the text of Gemma 4 E2B and E4B, and neither their vision tower nor their audio tower"


class Config(DecoderConfig):
    """The defaults are those of transformers."""

    hidden_size_per_layer_input: Annotated[int, Field(ge=0, le=MAX_HEAD_DIM)] | None = 256
    vocab_size_per_layer_input: NonNegativeInt | None = 262_144
    num_kv_shared_layers: NonNegativeInt = 0
    use_double_wide_mlp: bool = False  # in the layers that share a cache


def extended(plain: Description, config: Config, root: str, where: str) -> Description:
    """`plain` describes the model as if it had neither feature. Its tensors' names begin with `root`."""
    spec, first_shared = plain.spec, config.num_hidden_layers - config.num_kv_shared_layers
    if first_shared < 1:
        raise JaxLLMError(f"{where}: num_kv_shared_layers is {config.num_kv_shared_layers}, so no layer makes keys.")
    layers = list(spec.layers[:first_shared])
    layers += [_sharing(block, layers, config, where) for block in spec.layers[first_shared:]]
    if width := config.hidden_size_per_layer_input:
        _check_vocabulary(config, where)
        part = PerLayerInputSpec(width, "gelu_tanh", spec.final_norm)
        layers = [replace(block, per_layer_input=part) for block in layers]
        spec = replace(spec, per_layer_embedding=PerLayerEmbeddingSpec(width, spec.final_norm))

    # The releases store keys' and values' weights for the sharing layers too, which nothing reads.
    sharing = range(first_shared, len(layers))
    unused = (rf"{re.escape(root)}\.layers\.{layer}\.self_attn\.(k_proj|v_proj|k_norm)\.weight" for layer in sharing)
    return replace(
        plain,
        spec=replace(spec, segments=segments_of(layers)),
        model_tensors=plain.model_tensors | {path: f"{root}.{name}" for path, name in _MODEL_TENSORS.items()},
        layer_tensors=[table | under(root + ".layers.{layer}", _LAYER_TENSORS) for table in plain.layer_tensors],
        carried="|".join([plain.carried, *unused]),
        why_blind=_WHY_BLIND,
        vocabulary_keys=("vocab_size", "vocab_size_per_layer_input"),
    )


def _sharing(block: BlockSpec, owners: list[BlockSpec], config: Config, where: str) -> BlockSpec:
    """The layer, made to share the cache of the last of `owners` that is local or global as it is."""
    assert isinstance(block.attention, AttentionSpec)
    window, count = block.attention.window, config.num_kv_shared_layers
    kind = "local" if window else "global"
    alike = [layer for layer, owner in enumerate(owners) if owner.attention.window == window]
    if not alike:
        raise JaxLLMError(f"{where}: num_kv_shared_layers is {count}, which leaves no {kind} layer to make keys.")
    if owners[alike[-1]].attention != block.attention:
        raise JaxLLMError(
            f"{where}: per_layer_config gives layer {alike[-1]} other heads than one that shares its keys."
        )
    mlp = MLPSpec(config.intermediate_size * (2 if config.use_double_wide_mlp else 1), "gelu_tanh")
    return replace(block, attention=replace(block.attention, shared_with=alike[-1]), mlp=mlp)


def _check_vocabulary(config: Config, where: str) -> None:
    if config.vocab_size_per_layer_input != config.vocab_size:
        raise JaxLLMError(
            f"{where}: vocab_size_per_layer_input is {config.vocab_size_per_layer_input}, and must equal vocab_size, "
            f"{config.vocab_size}. A model without per-layer inputs states a hidden_size_per_layer_input of 0."
        )
