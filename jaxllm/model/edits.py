"""Naming the ways in which a model's structure differs from the one that its config describes."""

from collections.abc import Iterator
from typing import Any

from flax import nnx

from jaxllm.model.changes import without_sown
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, named_arrays
from jaxllm.spec import ModelSpec

# These say where and how a model runs, and change nothing that a checkpoint holds.
_NOT_STRUCTURE = {"backend", "storage", "int8_dtype", "provenance", "lora", "step_settings"}


def edits_of(model: Decoder, spec: ModelSpec) -> list[str]:
    """A clause for each edit, such as "value_head is added". New values in the same places are no edit."""
    model = without_sown(model)
    stock = Decoder(spec.stacked_like(model.spec), model.backend, "float32")
    edits = list(_differences(model, stock, ""))
    return edits or [f"{path} is shared" for path in sorted(stock.spec.parameters.keys() - named_arrays(model).keys())]


def _differences(own: Any, stock: Any, path: str) -> Iterator[str]:
    if isinstance(own, nnx.Variable) and isinstance(stock, nnx.Variable):
        if declaration(own).shape != declaration(stock).shape:
            yield f"{path} has shape {list(declaration(own).shape)}"
    elif type(own) is not type(stock):
        yield f"{path or 'the model'} is a {type(own).__name__}"
    elif isinstance(own, nnx.Module):
        yield from _differing_attributes(own, stock, f"{path}." if path else "")
    elif own != stock:
        yield f"{path} is {own!r}" if isinstance(own, str) else f"{path} is changed"


def _differing_attributes(own: nnx.Module, stock: nnx.Module, prefix: str) -> Iterator[str]:
    for name in sorted({*vars(own), *vars(stock)}):
        if name.startswith("_pytree__") or (not prefix and name in _NOT_STRUCTURE):
            continue
        if name not in vars(stock):
            yield f"{prefix}{name} is added"
        elif name not in vars(own):
            yield f"{prefix}{name} is removed"
        else:
            yield from _differences(vars(own)[name], vars(stock)[name], prefix + name)
