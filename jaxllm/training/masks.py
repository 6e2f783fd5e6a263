"""Telling optimizers which parameters are matrices, by their declared kind.

Rank would not do, since a stack of gains has two axes. But optax shows a mask only paths and arrays, so the kind
has to reach it by the path.
"""

from collections.abc import Callable
from typing import Any

import optax
from flax import nnx

from jaxllm.model.parameters import declaration, joined
from jaxllm.spec.parameter import Kind

# nnx.Optimizer shows a mask the variables when it starts, and only their arrays when it updates.
_KINDS_SEEN: dict[tuple[str, ...], dict[str, Kind]] = {}


class DeclaredPath(str):
    """A key of `TrainState.params`. It is an ordinary string that also knows its parameter's kind."""

    kind: Kind

    @classmethod
    def of(cls, path: str, kind: Kind) -> "DeclaredPath":
        declared = cls(path)
        declared.kind = kind
        return declared


def decay_mask(params: Any) -> Any:
    """Gives True for matrices and embeddings, as in `optax.adamw(..., mask=decay_mask)`.

    `params` is a state's dict by path, an `nnx.State`, or a model.
    """
    return _map_kinds(lambda kind: kind in ("matrix", "embedding"), params)


def matrix_axes(params: Any) -> Any:
    """Serves `optax.contrib.muon(..., muon_weight_dimension_numbers=matrix_axes)`.

    Each layer's and each expert's matrix is treated alone. Embeddings, the head and gains are left to Adam.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return _map_kinds(lambda kind: axes if kind == "matrix" else None, params)


def _map_kinds(function: Callable[[Kind], Any], params: Any) -> Any:
    if isinstance(params, nnx.Module):
        params = nnx.state(params, nnx.Param)
    if not isinstance(params, nnx.State):
        return {path: function(path.kind if isinstance(path, DeclaredPath) else _by_name(path)) for path in params}
    nodes = {joined(path): node for path, node in nnx.to_flat_state(params)}
    if all(isinstance(node, nnx.Variable) for node in nodes.values()):
        _KINDS_SEEN[tuple(nodes)] = {path: declaration(node).kind for path, node in nodes.items()}
    kinds = _KINDS_SEEN.get(tuple(nodes)) or {path: _by_name(path) for path in nodes}
    return nnx.map_state(lambda path, _: function(kinds[joined(path)]), params)


def _by_name(path: str) -> Kind:
    """A plain string carries no declaration. Released programs may pass one, so it keeps the meaning that it had."""
    if path.rsplit(".", 1)[-1] in ("weight", "scale", "scales", "bias"):
        return "gain"
    return "matrix" if path.startswith("blocks.") else "embedding"
