"""A model without its values, and which of its arrays are trained. It lets a training state rebuild the model."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, Int

from checkpoints_convert.errors import some_of
from jaxllm.devices.sharding import sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.low_rank import LowRank
from jaxllm.kernels.matmul import as_array
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, is_declared, is_trainable, named_parameters
from jaxllm.model.stacking import restacked, restacked_value, shapes_of
from jaxllm.spec import ModelSpec, split_path
from jaxllm.spec.lora import LORA_A, LORA_B, TOKEN_ROWS, Lora
from jaxllm.spec.parameter import Parameters
from jaxllm.spec.storage import Forms
from jaxllm.training.masks import note_kinds

Arrays = dict[str, Array]  # by paths such as `blocks.0.mlp.gate`


class Structure:
    """What is trained is stacked as the config says, so that a run is stored alike on every chip.

    The exception is a model whose layers were edited one by one, which keeps them apart. Adapters leave the frozen
    arrays as they are, stacked or not, so that they can share them with the loaded model.
    """

    def __init__(self, model: Decoder, configured: ModelSpec, lora: Lora | None) -> None:
        own = shapes_of(model)
        own.lora = own.step_settings = None
        if not lora:  # every weight becomes float32
            own.storage = replace(own.storage, forms=Forms())
            own.stated_dtype = None
        self.lora = lora
        self.stacked = restacked(own, configured)  # its paths are those of the trained arrays
        self.runs_as = own if lora else self.stacked  # its paths are those of the frozen arrays
        parameters = named_parameters(self.stacked)
        base = _base_parameters(parameters, self.stacked.spec)
        self.adapters: Parameters = lora.parameters(self.stacked.spec, base) if lora else {}
        self.adapted = lora.adapted(self.stacked.spec, base) if lora else {}
        # Parameters that a user added have no values worth freezing, so they are trained beside the adapters.
        self.copied = [path for path, node in parameters.items() if is_trainable(node) and not (lora and path in base)]
        self.trained = {path: declaration(parameters[path]) for path in self.copied} | self.adapters

        mesh = model.backend.mesh
        self._shapes: dict[str, Any] = self.stacked.values()
        for path, factor in self.adapters.items():
            sharding = sharding_for(mesh, factor.shape, factor.axes)
            self._shapes[path] = jax.ShapeDtypeStruct(factor.shape, jnp.float32, sharding=sharding)
        leaves, tree = jax.tree.flatten(nnx.split(self.runs_as))
        self._identity = (tuple(leaves), lora, self.stacked.spec, tree)

    def __eq__(self, other: object) -> bool:
        """States of equal structures share a compiled step."""
        return self is other or (isinstance(other, Structure) and self._identity == other._identity)

    def __hash__(self) -> int:
        return len(self.trained)

    @property
    def frozen_paths(self) -> list[str]:
        copied = {*self.copied}
        return [path for path in self.runs_as.values() if self._stacked_path(path)[0] not in copied]

    def inform_masks(self) -> None:
        """Has `decay_mask` and `matrix_axes` go by this model's declarations."""
        note_kinds({path: parameter.kind for path, parameter in self.trained.items()})

    def layers_of(self, path: str) -> list[int] | None:
        """The numbers of the layers along a trained array's first axis, or None for one outside the layers."""
        place, _ = split_path(path)
        if place is None:
            return None
        layers = self.stacked.spec.stacks[place].layers
        if self.lora and path in self.adapters:
            return [layers[entry] for entry in self.lora.entries(layers)]
        return list(layers)

    def shardings(self, tree: Any) -> Any:
        """An array under a parameter's name and of its shape, such as a moment, is split as it is. Others are whole."""

        def of(path: tuple[Any, ...], leaf: Any) -> NamedSharding:
            for key in path:
                named = self._shapes.get(getattr(key, "key", ""))
                if named is not None and named.shape == leaf.shape:
                    return named.sharding
            return sharding_for(self.stacked.backend.mesh)

        return jax.tree.map_with_path(of, tree)

    def assemble(self, params: Mapping[str, Array], frozen: Mapping[str, Any]) -> Decoder:
        if unknown := params.keys() ^ self.trained.keys():
            raise JaxLLMError(f"params and the model differ in {some_of(unknown)}. Edit before init_state.")
        values = dict(frozen)
        for path in self.runs_as.values():
            stacked_path, entries = self._stacked_path(path)
            if path not in frozen:
                values[path] = restacked_value(params, self.stacked.spec, self.runs_as.spec, path)
            elif stacked_path in self.adapted:
                values[path] = self._with_adapter(frozen[path], params, stacked_path, entries)
            elif self.lora and path + TOKEN_ROWS in self.adapters:
                values[path] = _with_rows(frozen[path], np.array(self.lora.tokens), params[path + TOKEN_ROWS])
        model = self.runs_as.with_values(values)
        model.lora = self.lora
        return model

    def _stacked_path(self, path: str) -> tuple[str, range]:
        """The stacked array that holds an array of the running model, and that array's entries in it."""
        place, name = split_path(path)
        if place is None:
            return path, range(0)
        layers = self.runs_as.spec.stacks[place].layers
        stack, first = self.stacked.spec.place_of(layers[0])
        return f"blocks.{stack}.{name}", range(first, first + len(layers))

    def _with_adapter(self, base: Any, params: Mapping[str, Array], path: str, entries: range) -> Array | LowRank:
        assert self.lora
        chosen = self.adapted[path].entries
        held = [entry for entry in chosen if entry in entries]
        if not held:
            return base
        first = chosen.index(held[0])

        def for_each_layer(factor: Array) -> Array:
            """The scan runs every layer of a stack alike, so one without an adapter gets zeros."""
            own = factor[first : first + len(held)]
            if len(held) == len(entries):
                return own
            places = jnp.array([entries.index(entry) for entry in held])
            return jnp.zeros((len(entries), *own.shape[1:]), own.dtype).at[places].set(own)

        a, b = for_each_layer(params[path + LORA_A]), for_each_layer(params[path + LORA_B])
        b = b * self.lora.scale
        if isinstance(base, LowRank):  # it was loaded with an adapter, which stays frozen
            return replace(base, a=jnp.concatenate([base.a, a], axis=-2), b=jnp.concatenate([base.b, b], axis=-1))
        return LowRank(base, a, b)


def _with_rows(table: Any, ids: Int[np.ndarray, " tokens"], rows: Float[Array, "tokens dim"]) -> Array | LowRank:
    if not isinstance(table, LowRank):
        table = as_array(table)
        return table.at[ids].set(rows.astype(table.dtype), unique_indices=True)
    scales = None if table.scales is None else table.scales.at[ids].set(1)
    return LowRank(_with_rows(table.base, ids, rows), table.a, table.b.at[ids].set(0), scales)


def _base_parameters(parameters: Mapping[str, nnx.Param], spec: ModelSpec) -> Parameters:
    """Finds those that came with the model, also inside a wrapper. A copy beside its original is an addition."""
    base = {}
    for path, node in parameters.items():
        if is_declared(node):
            place, _ = split_path(path)
            home = node.declared.name if place is None else f"blocks.{place}.{node.declared.name}"
            if path in spec.parameters or (home in spec.parameters and home not in parameters):
                base[path] = declaration(node)
    return base
