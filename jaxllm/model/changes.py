"""Carrying what a module does to itself, such as `sow`, out of the scans and `jit`s that it runs in."""

from collections.abc import Callable
from copy import copy as shallow_copy
from functools import cache, wraps
from typing import Any

import jax
from flax import nnx

from jaxllm.errors import JaxLLMError
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.model.attachments import ActivationSizes
from jaxllm.model.parameters import Module, assign, named_arrays, value_of

Changes = dict[str, Any]  # variables that are new or have a new value, by path


class Watch:
    """Notes a module's arrays before a call, to tell afterwards which ones the call changed."""

    def __init__(self, module: nnx.Module) -> None:
        self._module = module
        self._before = {path: jax.tree.leaves(node) for path, node in named_arrays(module).items()}

    def changes(self) -> Changes:
        now = named_arrays(self._module)
        return {path: node for path, node in now.items() if not self._is_unchanged(path, jax.tree.leaves(node))}

    def refuse_state(self, changes: Changes, where: str = "") -> None:
        """Refuses any change but a sown value, for callers that have nowhere to keep it."""
        for path, node in changes.items():
            if path in self._before and not isinstance(node, nnx.Intermediate):
                raise JaxLLMError(
                    f"{where}{path} changes when the model runs, and a loss or a pass with a KV cache would lose that "
                    "change. Only values sown as nnx.Intermediate may change. For dropout, call model.eval()."
                )

    def _is_unchanged(self, path: str, leaves: list[Any]) -> bool:
        return path in self._before and list(map(id, leaves)) == list(map(id, self._before[path]))


def apply_changes(module: nnx.Module, changes: Changes) -> None:
    if not changes:
        return
    existing = named_arrays(module)
    for path, node in changes.items():
        is_new = path not in existing
        assign(module, path, existing.get(path), node if is_new else value_of(node))


def without_sown(module: Module) -> Module:
    """A copy that shares the module's arrays, and has none of the values that earlier calls have sown."""
    copy = nnx.clone(module)
    for _, part in list(nnx.iter_modules(copy)):
        for name, value in list(vars(part).items()):
            if isinstance(value, nnx.Intermediate | ActivationSizes):
                delattr(part, name)
    return copy


def with_own_settings(module: Module) -> Module:
    """The module, or a copy if it has attributes that can change in place, such as lists.

    A `jit` keeps its argument's static attributes as its key, so it would miss a change to one that they share.
    """
    if not _has_mutable(module):
        return module
    copy = nnx.clone(module)
    for _, part in list(nnx.iter_modules(copy)):
        vars(part).update({name: _copied(value) for name, value in vars(part).items()})
    return copy


def _has_mutable(value: Any) -> bool:
    """It runs before each call, so it goes by types, which is quicker than `nnx.iter_modules`."""
    if _is_module(value.__class__):
        return any(map(_has_mutable, vars(value).values()))
    return any(map(_has_mutable, value)) if type(value) is tuple else _is_mutable(value.__class__)


@cache
def _is_module(kind: Any) -> bool:
    return issubclass(kind, nnx.Module)


@cache
def _is_mutable(kind: Any) -> bool:
    """Python gives no hash to what is compared by its contents and can change. Arrays are no part of a key."""
    is_data = issubclass(kind, nnx.Pytree | nnx.Variable | jax.core.Tracer) or hasattr(kind, "__array__")
    return kind.__hash__ is None and not is_data


def _copied(value: Any) -> Any:
    """Unlike a deep copy, it equals the original even if that holds functions or other objects."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    return shallow_copy(value) if _is_mutable(value.__class__) else value


def jit_keeping_changes(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    """`jax.jit` for a function whose first argument is a model, which gets the changes that the call made."""

    @wraps(function)
    def watched(module: nnx.Module, *arguments: Any) -> tuple[Any, Changes]:
        watch = Watch(module)
        return function(module, *arguments), watch.changes()

    jitted = FallbackJit(watched, **options)

    def call(module: nnx.Module, *arguments: Any) -> Any:
        result, changes = jitted(with_own_settings(module), *arguments)
        apply_changes(module, changes)
        return result

    return call
