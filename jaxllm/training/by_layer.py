"""Going between layer numbers and the trained arrays, each of which stacks several layers."""

from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Shaped

from jaxllm.errors import JaxLLMError, brief
from jaxllm.language_model import LanguageModel
from jaxllm.model.decoder import Decoder
from jaxllm.training.state import TrainState, model_and_origin
from jaxllm.training.structure import Structure


def per_layer(
    model: Decoder | LanguageModel | TrainState, values: Shaped[Any, " layers"], *, others: float = 1
) -> dict[str, Any]:
    """Spreads one value for each layer into a dict that broadcasts against `state.params`.

    The parameters outside the layers, such as the embedding, get `others`. For adapters, pass the state or its model.
    """
    if isinstance(model, TrainState):
        structure = model.structure
    else:
        decoder, origin = model_and_origin(model)
        structure = Structure(decoder, origin.description.spec, decoder.lora)
    array = values if isinstance(values, Array) else np.asarray(values)
    count = len(structure.stacked.spec.layers)
    if array.shape != (count,) or not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.number, jnp.bool)):
        raise JaxLLMError(f"per_layer needs one number for each of the {count} layers, not {brief(values)}.")

    spread: dict[str, Any] = {}
    for path, declared in structure.trained.items():
        layers = structure.layers_of(path)
        if layers is None:
            spread[path] = np.asarray(bool(others) if array.dtype == bool and others in (0, 1) else others)
        else:
            spread[path] = array[np.array(layers)].reshape(-1, *[1] * (len(declared.shape) - 1))
    return spread


def layer_norms(structure: Structure, gradients: Mapping[str, Array]) -> Float32[Array, " layers"]:
    """The L2 norm of each layer's share of the gradients."""
    squares = jnp.zeros(len(structure.stacked.spec.layers), jnp.float32)
    for path, gradient in gradients.items():
        if layers := structure.layers_of(path):
            each = jnp.square(gradient).sum(axis=tuple(range(1, gradient.ndim)))
            squares = squares.at[np.array(layers)].add(each)
    return jnp.sqrt(squares)
