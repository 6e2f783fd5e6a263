"""Naming the ways in which a model's structure differs from the one that its config describes."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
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
    elif type(own) is type(stock) and (isinstance(own, nnx.Module) or is_dataclass(own)):
        yield from _differing_attributes(own, stock, f"{path}." if path else "")
    elif type(own) is not type(stock) or own != stock:
        yield f"{path or 'the model'} is {_described(own)}"


def _described(value: Any) -> str:
    """The words stay the same from one process to the next, so they hold no address."""
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, nnx.Module) or not hasattr(value, "__name__"):
        return f"a {type(value).__name__}"
    return f"the function {value.__name__}"


def _differing_attributes(own: Any, stock: Any, prefix: str) -> Iterator[str]:
    ours, theirs = _attributes(own), _attributes(stock)
    for name in sorted({*ours, *theirs} - (set() if prefix else _NOT_STRUCTURE)):
        if name not in theirs:
            yield f"{prefix}{name} is added"
        elif name not in ours:
            yield f"{prefix}{name} is removed"
        else:
            yield from _differences(ours[name], theirs[name], prefix + name)


def _attributes(part: Any) -> dict[str, Any]:
    if isinstance(part, nnx.Module):
        return {name: value for name, value in vars(part).items() if not name.startswith("_pytree__")}
    return {field.name: getattr(part, field.name) for field in fields(part)}
