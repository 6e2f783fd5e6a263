"""What training holds on the devices, and what optimizers need to know about it."""

import secrets
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Int

from jaxllm.api import LanguageModel
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import LowRank
from jaxllm.kernels.trials import checked_for_training
from jaxllm.model.decoder import Decoder
from jaxllm.spec import ModelSpec
from jaxllm.spec.lora import LORA_A, LORA_B, Lora

Parameters = dict[str, Array]  # by paths such as `blocks.0.mlp.gate`
_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """`step`, `params`, `opt_state` and `model` are public. `params` are the trained arrays, in float32."""

    step: Int[Array, ""]
    params: Parameters
    opt_state: optax.OptState
    frozen: Parameters
    origin: Origin = field(metadata=_STATIC)
    backend: Backend = field(metadata=_STATIC)
    lora: Lora | None = field(metadata=_STATIC)
    run_id: str = field(default="", metadata=_STATIC)  # a run's folder takes no state of another
    unstacked: bool = field(default=False, metadata=_STATIC)  # whether `frozen` has arrays for each layer

    @property
    def model(self) -> Decoder:
        """The model as it stands, for `loss`, `prefill` and `decode`. The next step consumes its trained arrays."""
        spec, params = self.origin.description.spec, self.params
        if self.unstacked:
            spec, params = spec.unstacked(), _unstacked(params, spec)
        values: dict[str, Any] = self.frozen | params
        for path in self.frozen:
            if self.lora and path + LORA_A in values:
                a, b = values.pop(path + LORA_A), values.pop(path + LORA_B)
                values[path] = LowRank(values[path], a, b * self.lora.scale)
        return Decoder(spec, self.backend, jnp.float32).with_values(values)

    def constrained(self, tree: Any) -> Any:
        shardings = trained_shardings(tree, self.origin.description.spec, self.backend.mesh, self.lora)
        return jax.lax.with_sharding_constraint(tree, shardings)


def trained_shardings(tree: Any, spec: ModelSpec, mesh: Mesh, lora: Lora | None) -> Any:
    """An array under a parameter's name and of its shape, such as a moment, is split as it is. Others are whole."""
    layouts = lora.parameters(spec) if lora else spec.parameters

    def of(path: tuple[Any, ...], leaf: Any) -> Any:
        named = (layouts.get(getattr(key, "key", "")) for key in path)
        return sharding_for(mesh, *next((x[:2] for x in named if x and x.shape == leaf.shape), ()))

    return jax.tree.map_with_path(of, tree)


def init_state(
    lm: LanguageModel, optimizer: optax.GradientTransformation, *, lora: Lora | None = None, seed: int = 0
) -> TrainState:
    """Float32 copies of the weights, or new adapters for them, and the optimizer's state. `lm` stays usable."""
    if not isinstance(lm, LanguageModel):
        raise JaxLLMError(f"init_state takes what load or random_model returned, not a {type(lm).__name__}.")
    model = lm.model
    if model.storage.int8_weights:
        raise JaxLLMError("Training needs weights that are not quantized. Load the original, without quantize.")
    backend = checked_for_training(model.backend, model.spec)
    return new_state(model, lm._origin, backend, optimizer, lora, seed)


def new_state(
    model: Decoder,
    origin: Origin,
    backend: Backend,
    optimizer: optax.GradientTransformation,
    lora: Lora | None,
    seed: int,
) -> TrainState:
    """A model without values gives a state without them, which is enough to compile.

    What is trained is always stacked. Adapters share the model's own arrays, whether those are stacked or not.
    """
    spec = origin.description.spec
    values: dict[str, Any] = model.values()
    unstacked = model.spec != spec
    layouts = lora.parameters(spec) if lora else {}

    def create(copied: Parameters) -> tuple[Array, Parameters, optax.OptState, Parameters]:
        copied = _stacked(copied, spec) if unstacked else copied
        scalars = {path: value for path, value in copied.items() if path.endswith(".scale")}  # which are not trained
        params = {path: jnp.array(value, jnp.float32) for path, value in copied.items() if path not in scalars}
        for path, (shape, *_) in layouts.items():
            key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()))
            radius = shape[-1] ** -0.5 if path.endswith(LORA_A) else 0.0  # so that the model starts unchanged
            params[path] = jax.random.uniform(key, shape, jnp.float32, -radius, radius)
        return jnp.int32(0), params, optimizer.init(params), scalars

    copied = {} if lora else values
    with on_mesh(backend.mesh):
        shapes = jax.eval_shape(create, copied)
        shardings = trained_shardings(shapes, spec, backend.mesh, lora)
        if isinstance(values["embedding"], jax.Array):
            parts = jax.jit(create, out_shardings=shardings)(copied)
        else:
            parts = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
    step, params, opt_state, scalars = parts
    frozen, run_id = values if lora else scalars, secrets.token_hex(8)
    return TrainState(step, params, opt_state, frozen, origin, backend, lora, run_id, unstacked and lora is not None)


def _stacked(by_layer: Parameters, spec: ModelSpec) -> Parameters:
    """The arrays of `spec.unstacked()`, joined into those of `spec`."""
    if not by_layer:
        return {}
    paths = spec.parameters
    return {path: jnp.concatenate([by_layer[part] for part in _layer_paths(path, spec)]) for path in paths}


def _unstacked(stacked: Parameters, spec: ModelSpec) -> Parameters:
    by_layer: Parameters = {}
    for path, value in stacked.items():
        parts = _layer_paths(path, spec)
        by_layer.update(zip(parts, jnp.split(value, len(parts)), strict=True))
    return by_layer


def _layer_paths(path: str, spec: ModelSpec) -> list[str]:
    """Where the layers of a stacked array lie in the unstacked model."""
    if not path.startswith("blocks."):
        return [path]
    _, place, name = path.split(".", 2)
    return [f"blocks.{layer}.{name}" for layer in spec.stacks[int(place)].layers]


def decay_mask(params: Mapping[str, Any]) -> dict[str, bool]:
    """True for matrices, as in `optax.adamw(..., mask=decay_mask)`. Rank would not do: a stacked gain has two axes."""
    return {path: path.rsplit(".", 1)[-1] not in ("weight", "scale", "scales") for path in params}


def matrix_axes(params: Mapping[str, Any]) -> dict[str, Any]:
    """For `optax.contrib.muon(..., muon_weight_dimension_numbers=matrix_axes)`.

    Each layer's and each expert's matrix is treated alone. Embeddings, the head and gains are left to Adam.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=-1, output_axis=-2)
    return {
        path: axes if matrix and path.startswith("blocks.") else None for path, matrix in decay_mask(params).items()
    }
