"""Telling optimizers which parameters are matrices, by their declared kind.

Rank would not do, since a stack of gains has two axes. But optax shows a mask nothing but paths and arrays, so the
kinds of each model that goes into training are noted here, under that model's paths.
"""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import optax
from flax import nnx

from jaxllm.model.parameters import declaration, joined
from jaxllm.spec.parameter import Kind

_NOTED: dict[frozenset[str], Mapping[str, Kind]] = {}


def decay_mask(params: Any) -> Any:
    """Gives True for matrices and embeddings, as in `optax.adamw(..., mask=decay_mask)`.

    `params` is a state's dict by path, an `nnx.State` or a model, and the result has the same structure.
    """
    return _map_kinds(lambda kind: kind in ("matrix", "embedding"), params)


def matrix_axes(params: Any) -> Any:
    """Serves `optax.contrib.muon(..., muon_weight_dimension_numbers=matrix_axes)`.

    Each layer's and each expert's matrix is treated alone. Embeddings, the head and gains are left to Adam.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return _map_kinds(lambda kind: axes if kind == "matrix" else None, params)


def note_kinds(kinds: Mapping[str, Kind]) -> None:
    """Call this just before an optimizer sees these parameters, since another model may have the same paths."""
    _NOTED.pop(frozenset(kinds), None)  # so that the newest is last
    _NOTED[frozenset(kinds)] = kinds


def _map_kinds(function: Callable[[Kind], Any], params: Any) -> Any:
    if isinstance(params, nnx.Module):
        return jax.tree.map(lambda node: function(_kind_of(node)), params, is_leaf=_is_variable)
    if not isinstance(params, nnx.State):
        return {path: function(kind) for path, kind in _noted_kinds(params).items()}
    nodes = {joined(path): node for path, node in nnx.to_flat_state(params)}
    # nnx.Optimizer shows a mask the variables when it starts, and only their arrays when it updates.
    if all(map(_is_variable, nodes.values())):
        _note_variables(nodes)
    kinds = _noted_kinds(nodes)
    return nnx.map_state(lambda path, _: function(kinds[joined(path)]), params)


def _note_variables(variables: Mapping[str, nnx.Variable]) -> None:
    kinds = {path: _kind_of(variable) for path, variable in variables.items()}
    if _NOTED.get(frozenset(kinds), kinds) != kinds:
        warnings.warn(
            "An earlier model has the same parameters with other kinds, and its nnx.Optimizer would now go by these. "
            "To keep both, give each optimizer the mask of its own nnx.state(model, nnx.Param).",
            stacklevel=4,
        )
    note_kinds(kinds)


def _noted_kinds(paths: Iterable[str]) -> dict[str, Kind]:
    """The paths may also be only some of a model's."""
    wanted = frozenset(paths)
    kinds = _NOTED.get(wanted) or next((x for noted, x in reversed(_NOTED.items()) if wanted <= noted), None)
    return {path: kinds[path] if kinds else _by_name(path) for path in paths}


def _by_name(path: str) -> Kind:
    """A released program may pass paths that are of no model, and those keep the meaning that they had."""
    if path.rsplit(".", 1)[-1] in ("weight", "scale", "scales", "bias"):
        return "gain"
    return "matrix" if path.startswith("blocks.") else "embedding"


def _is_variable(node: object) -> bool:
    return isinstance(node, nnx.Variable)


def _kind_of(node: object) -> Kind:
    return declaration(node).kind if isinstance(node, nnx.Variable) else "other"
