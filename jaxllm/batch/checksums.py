"""Checksums of a model in memory, which may differ from its files. They are the same on any mesh, stacked or not."""

import hashlib
import json
import re
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from dataclasses import fields, is_dataclass
from functools import partial
from pathlib import Path
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, UInt32

import jaxllm
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.changes import without_sown
from jaxllm.model.decoder import Decoder
from jaxllm.model.edits import find_edits
from jaxllm.model.parameters import flat_arrays

_LIBRARIES = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), f"{Path(jaxllm.__file__).parent}/")
_BOOKKEEPING = ("__", "_pytree__", "_object__", "_abc_")  # that Python and NNX add to objects and classes
_IN_STACK = re.compile(r"blocks\.(\d+)(.*)")
_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


def digest(*parts: Any, length: int = 8) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:length]


def checksum_of_weights(model: Decoder) -> str:
    """Of every array, with each value's path, layer and position. All hosts must call it."""
    values, mesh = without_sown(model).values(), model.backend.mesh
    with on_mesh(mesh):
        arrays = flat_arrays(jax.tree.map(_as_on_any_mesh, values, is_leaf=lambda x: isinstance(x, Quantized)))
    stacked = {path: x for path, x in arrays.items() if _IN_STACK.fullmatch(path) and np.ndim(x)}
    others = {path: x for path, x in arrays.items() if path not in stacked}
    with on_mesh(mesh):
        sums = jax.device_get(jax.jit(_sums, out_shardings=sharding_for(mesh))(stacked, others))
    parts = {path: (np.shape(x), int(sums[path])) for path, x in others.items()}
    for path, x in stacked.items():
        for name, total in zip(_by_layer(model, path), sums[path].tolist(), strict=False):
            parts[name] = (np.shape(x)[1:], total)
    return digest(parts, length=16)


def checksum_of_structure(model: Decoder, origin: Origin) -> str | None:
    """Of how the model differs from what its config describes, if it does. So a stock model's holds in any release."""
    contents = _Contents(model)
    edits = {
        name: (edit.change, contents.of(edit.value))
        for edit in find_edits(model, origin.description.spec)
        for name in _by_layer(model, edit.path)
    }
    return digest(edits, origin.description.switched) if edits or origin.description.switched else None


def _by_layer(model: Decoder, path: str) -> list[str]:
    """A path in a stack stands for one in each of its layers."""
    if match := _IN_STACK.fullmatch(path):
        return [f"layer {layer}{match[2]}" for layer in model.spec.stacks[int(match[1])].layers]
    return [path]


def _as_on_any_mesh(value: Any) -> Any:
    return value.in_blocks(value.form.block) if isinstance(value, Quantized) else value


def _sums(stacked: dict[str, Array], others: dict[str, Array]) -> dict[str, UInt32[Array, "..."]]:
    return jax.tree.map(jax.vmap(_sum), stacked) | jax.tree.map(_sum, others)


def _sum(array: Array) -> UInt32[Array, ""]:
    """A sum of integers is the same in any order, so the devices may share it."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.floating):
        array = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
    position = jnp.uint32(0)
    for axis, size in enumerate(array.shape):
        position = position * size + jax.lax.broadcasted_iota(jnp.uint32, array.shape, axis)
    return _mixed(array.astype(jnp.uint32) ^ _mixed(position + 1)).sum(dtype=jnp.uint32)


def _mixed(bits: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finalizer."""
    bits = (bits ^ bits >> 16) * np.uint32(0x85EBCA6B)
    bits = (bits ^ bits >> 13) * np.uint32(0xC2B2AE35)
    return bits ^ bits >> 16


class _Contents:
    """Digests of what a user put into a model: its attributes, its code, and the values which that code reads.

    A library's code goes by its name.
    """

    def __init__(self, model: Decoder) -> None:
        # The weights have their own checksum. Each value is kept, so that no other gets its id.
        self._known: dict[int, tuple[Any, str]] = {id(x): (x, "weight") for x in jax.tree.leaves(model)}

    def of(self, value: Any) -> str:
        if isinstance(value, str | bytes | int | float | None):
            return repr(value)
        if id(value) not in self._known:
            self._known[id(value)] = value, "circle"
            self._known[id(value)] = value, digest(*map(self.of, self._parts(value)), length=16)
        return self._known[id(value)][1]

    def _parts(self, value: Any) -> Iterator[Any]:
        yield type(value).__name__
        if isinstance(value, nnx.Variable):
            yield value.get_value()
        elif isinstance(value, jax.Array):
            yield from (value.shape, int(_sum(value)))
        elif isinstance(value, np.ndarray):
            yield from (value.shape, hashlib.sha256(value.tobytes()).digest())
        elif isinstance(value, Mapping):
            yield sorted((self.of(key), self.of(item)) for key, item in value.items())
        elif isinstance(value, set | frozenset):
            yield sorted(map(self.of, value))
        elif isinstance(value, list | tuple):
            yield from value
        elif isinstance(value, partial):
            yield from (value.func, value.args, value.keywords)
        elif isinstance(value, MethodType):
            yield from (value.__func__, value.__self__)
        elif isinstance(value, staticmethod | classmethod | property):
            yield value.fget if isinstance(value, property) else value.__func__
        elif isinstance(value, CodeType):
            yield from (value.co_code, value.co_consts, value.co_names)
        elif isinstance(value, FunctionType):
            yield from _function_parts(value)
        elif isinstance(value, ModuleType):
            yield value.__name__
        elif isinstance(value, type):
            yield from ((x.__name__, _members(x) if _is_users(x) else None) for x in value.__mro__[:-1])
        elif not isinstance(value, Backend):  # which says only where the model runs
            yield from _object_parts(value)


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield function.__name__
    if _is_users(function):
        yield from (function.__code__, function.__defaults__, function.__kwdefaults__)
        names = _names(function.__code__)
        read = {name: function.__globals__[name] for name in names if name in function.__globals__}
        yield read
        modules = {key: vars(x) for key, x in read.items() if isinstance(x, ModuleType) and _is_users(x)}
        yield {key: {name: x[name] for name in names if name in x} for key, x in modules.items()}
    if hasattr(function, "__wrapped__") and not _is_users(function):
        yield function.__wrapped__
    else:
        yield [cell.cell_contents for cell in function.__closure__ or () if _is_filled(cell)]


def _object_parts(value: Any) -> Iterator[Any]:
    if is_dataclass(value):
        yield from (type(value), {field.name: getattr(value, field.name) for field in fields(value) if field.compare})
    elif hasattr(value, "__wrapped__"):  # by jit or custom_jvp
        yield value.__wrapped__
    elif isinstance(value, nnx.Module) or (hasattr(value, "__dict__") and _is_users(type(value))):
        yield from (type(value), _members(value))
    else:
        yield _ADDRESS.sub("", repr(value))


def _members(owner: Any) -> dict[str, Any]:
    members = vars(owner).items()
    return {name: x for name, x in members if isinstance(x, FunctionType) or not name.startswith(_BOOKKEEPING)}


def _names(code: CodeType) -> set[str]:
    return {*code.co_names}.union(*(_names(x) for x in code.co_consts if isinstance(x, CodeType)))


def _is_filled(cell: CellType) -> bool:
    return cell != CellType()


def _is_users(code: FunctionType | type | ModuleType) -> bool:
    """Whether it lies outside the installed packages. A notebook's code has no file."""
    if isinstance(code, FunctionType):
        return not code.__code__.co_filename.startswith((*_LIBRARIES, "<frozen"))
    name = code.__name__ if isinstance(code, ModuleType) else code.__module__
    if name in sys.builtin_module_names:
        return False
    return not (getattr(sys.modules.get(name), "__file__", None) or "").startswith(_LIBRARIES)
