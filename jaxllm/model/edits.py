"""Naming the ways in which a model's structure differs from the one that its config describes."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any, NamedTuple

from flax import nnx

from jaxllm.model.changes import without_sown
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, named_arrays
from jaxllm.spec import ModelSpec

# These say where and how a model runs, and change nothing that a checkpoint holds.
_NOT_STRUCTURE = {"backend", "storage", "stated_dtype", "provenance", "lora", "step_settings"}


class Edit(NamedTuple):
    path: str
    change: str  # such as "is added"
    value: Any = None  # what the model now has there


def edits_of(model: Decoder, spec: ModelSpec) -> list[str]:
    """A clause for each edit, such as "value_head is added"."""
    return [f"{edit.path or 'the model'} {edit.change}" for edit in find_edits(model, spec)]


def find_edits(model: Decoder, spec: ModelSpec) -> list[Edit]:
    """New values in the same places are no edit."""
    model = without_sown(model)
    stock = Decoder(spec.stacked_like(model.spec), model.backend, "float32")
    edits = list(_differences(model, stock, ""))
    shared = sorted(stock.spec.parameters.keys() - named_arrays(model).keys())
    return edits or [Edit(path, "is shared") for path in shared]


def _differences(own: Any, stock: Any, path: str) -> Iterator[Edit]:
    if isinstance(own, nnx.Variable) and isinstance(stock, nnx.Variable):
        if declaration(own).shape != declaration(stock).shape:
            yield Edit(path, f"has shape {list(declaration(own).shape)}")
    elif type(own) is type(stock) and (isinstance(own, nnx.Module) or is_dataclass(own)):
        yield from _differing_attributes(own, stock, f"{path}." if path else "")
    elif type(own) is not type(stock) or own != stock:
        yield Edit(path, f"is {_described(own)}", own)


def _described(value: Any) -> str:
    """The words stay the same from one process to the next, so they hold no address."""
    if isinstance(value, str | int | float | None):
        return repr(value)
    if isinstance(value, nnx.Module) or not hasattr(value, "__name__"):
        return f"a {type(value).__name__}"
    return f"the function {value.__name__}"


def _differing_attributes(own: Any, stock: Any, prefix: str) -> Iterator[Edit]:
    ours, theirs = _attributes(own), _attributes(stock)
    for name in sorted({*ours, *theirs} - (set() if prefix else _NOT_STRUCTURE)):
        if name not in theirs:
            yield Edit(prefix + name, "is added", ours[name])
        elif name not in ours:
            yield Edit(prefix + name, "is removed")
        else:
            yield from _differences(ours[name], theirs[name], prefix + name)


def _attributes(part: Any) -> dict[str, Any]:
    if isinstance(part, nnx.Module):
        return {name: value for name, value in vars(part).items() if not name.startswith("_pytree__")}
    return {field.name: getattr(part, field.name) for field in fields(part)}
