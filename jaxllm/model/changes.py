"""Carrying what a module does to itself, such as `sow`, out of the scans and `jit`s that it runs in."""

import gc
from collections.abc import Callable
from copy import deepcopy
from functools import cache, wraps
from typing import Any, TypeVar

import jax
from flax import nnx

from jaxllm.errors import JaxLLMError
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.model.attachments import ActivationSizes
from jaxllm.model.parameters import Module, assign, named_arrays, value_of

Tree = TypeVar("Tree")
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


def with_own_settings(tree: Tree) -> Tree:
    """Copies a module, or each in a tree, if it has attributes that can change in place, such as lists.

    A `jit` keeps its argument's static attributes as its key, so it would miss a change to one that they share.
    """

    def is_module(node: Any) -> bool:
        return _is_module(node.__class__)

    def own(node: Any) -> Any:
        return _with_copied_settings(node) if is_module(node) and _has_mutable(node) else node

    return jax.tree.map(own, tree, is_leaf=is_module)


def _with_copied_settings(module: Module) -> Module:
    copy = nnx.clone(module)
    for _, part in list(nnx.iter_modules(copy)):
        vars(part).update({name: _copied(value) for name, value in vars(part).items() if _is_mutable(value)})
    return copy


def _has_mutable(module: nnx.Module) -> bool:
    """It runs before each call, and `nnx.iter_modules` takes milliseconds."""
    return any(_has_mutable(x) if _is_module(x.__class__) else _is_mutable(x) for x in vars(module).values())


def _is_mutable(value: Any) -> bool:
    """Python gives no hash to what is compared by its contents and can change, nor to what holds such a thing."""
    if not _is_setting(value.__class__):
        return False
    try:
        hash(value)
    except TypeError:
        return True
    return False


@cache
def _is_module(kind: Any) -> bool:
    return issubclass(kind, nnx.Module)


@cache
def _is_setting(kind: Any) -> bool:
    """Whether it could be one of a user's. Arrays are no part of a key, and the libraries' own values never change."""
    is_data = issubclass(kind, nnx.Pytree | nnx.Variable | jax.core.Tracer) or hasattr(kind, "__array__")
    return not is_data and not kind.__module__.startswith(("jaxllm.", "flax."))


def _copied(value: Any) -> Any:
    """A deep copy of only the mutable parts, so that it equals the original even if that holds functions."""
    shared, seen, parts = {}, set(), [value]
    while parts:
        if not _is_mutable(part := parts.pop()):
            shared[id(part)] = part
        elif id(part) not in seen:
            seen.add(id(part))
            parts += gc.get_referents(part)
    return deepcopy(value, shared)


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
