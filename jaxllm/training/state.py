"""What training holds on the devices."""

import secrets
import warnings
import zlib
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Int

from jaxllm.checkpoints.in_memory import all_edits, unlike_source
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.sharding import on_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.trials import checked_for_training
from jaxllm.language_model import LanguageModel
from jaxllm.model.attachments import CHECKPOINTS, ORIGINS, attach_origin
from jaxllm.model.changes import with_own_settings
from jaxllm.model.decoder import Decoder
from jaxllm.model.embedding import looked_up
from jaxllm.model.handover import held_like, is_deleted, on_its_mesh
from jaxllm.model.stacking import restacked_value
from jaxllm.spec.lora import TOKEN_ROWS, Lora
from jaxllm.spec.parameter import Parameter
from jaxllm.training.structure import Arrays, Structure

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class TrainState:
    """`step`, `params`, `opt_state` and `model` are public. `params` are the trained arrays, in float32."""

    step: Int[Array, ""]
    params: Arrays
    opt_state: optax.OptState
    frozen: Arrays
    structure: Structure = field(metadata=_STATIC)
    origin: Origin = field(metadata=_STATIC)
    backend: Backend = field(metadata=_STATIC)
    run_id: str = field(default="", metadata=_STATIC)  # a run's folder takes no state of another
    # Adapters are saved without their base, except for these frozen arrays, which the checkpoint does not have.
    changed: tuple[str, ...] = field(default=(), metadata=_STATIC)

    @property
    def model(self) -> Decoder:
        """The model as it stands, for a loss, `prefill` and `decode`. The next step consumes its trained arrays.

        Each access builds a new module. To train an edit of it, give that module to `init_state`.
        """
        self.check_unconsumed()
        model = with_own_settings(self.structure.assemble(self.params, self.frozen))
        model.backend = self.backend
        attach_origin(model, self.origin)
        return model

    @property
    def lora(self) -> Lora | None:
        return self.structure.lora

    @property
    def edits(self) -> list[str]:
        """The ways in which the model differs from the one that its config, and an adapter's base, describe."""
        declared = self.structure.runs_as.spec.parameters
        replaced = [f"{path} is not the checkpoint's" for path in self.changed if path in declared]
        return all_edits(self.structure.stacked, self.origin) + replaced

    def check_unconsumed(self) -> None:
        if is_deleted(self.step):
            raise JaxLLMError("This state was consumed by an earlier step. Use the state that the step returned.")
        if any(map(is_deleted, jax.tree.leaves(self.frozen))):
            raise JaxLLMError("Adapters share their frozen weights with the loaded model, and those were donated.")

    def constrained(self, tree: Any) -> Any:
        return jax.lax.with_sharding_constraint(tree, self.structure.shardings(tree))


def init_state(
    lm: LanguageModel | Decoder, optimizer: optax.GradientTransformation, *, lora: Lora | None = None, seed: int = 0
) -> TrainState:
    """Makes float32 copies of the weights, or new adapters for them, and the optimizer's state.

    `lm` is what `load` returned, or its model, which you may have edited. It stays usable, and later edits to it do
    not reach the state. Weights that were published quantized are dequantized for the copies, but not under adapters.
    """
    model, origin = model_and_origin(lm)
    if lm is model and model not in ORIGINS:
        origin = _confirmed(origin, model, lora)
    if model.storage.quantize:
        raise JaxLLMError("Training needs weights that are not quantized. Load the original, without quantize.")
    model = held_like(model, model) if model.lora else on_its_mesh(model)  # a step consumes `lora`'s arrays
    return new_state(model, origin, checked_for_training(model.backend, model.spec), optimizer, lora, seed)


def model_and_origin(given: LanguageModel | Decoder) -> tuple[Decoder, Origin]:
    if isinstance(given, LanguageModel):
        return given.model, given._origin
    if isinstance(given, Decoder) and given.provenance.origin:
        return given, ORIGINS.get(given) or given.provenance.origin
    raise JaxLLMError(
        f"Training takes what load or random_model returned, or its model, not a {type(given).__name__}. "
        "To train a module of your own beside the model, make it an attribute of the model."
    )


def _confirmed(hinted: Origin, copy: Decoder, lora: Lora | None) -> Origin:
    """Among several checkpoints of one spec, only an array that a copy still holds tells which it is of."""
    if not hinted.source or len(CHECKPOINTS[hinted.description.spec]) == 1:
        return hinted
    loaded = {id(array) for array in hinted.loaded.values()}
    if any(id(value) in loaded for value in copy.values().values()):
        return hinted
    untraced = "This copy of a model cannot be traced to one of the checkpoints that were loaded"
    advice = "Give init_state lm.with_weights(model), with the lm that it is a copy of."
    if lora:  # which would be refused only when it is saved
        raise JaxLLMError(f"{untraced}, and adapters need a base. {advice}")
    warnings.warn(f"{untraced}, so its run will have no tokenizer or vision tower. {advice}", stacklevel=3)
    return Origin(hinted.description)


def new_state(
    model: Decoder,
    origin: Origin,
    backend: Backend,
    optimizer: optax.GradientTransformation,
    lora: Lora | None,
    seed: int,
) -> TrainState:
    """A model without values gives a state without them, which is enough to compile."""
    structure = Structure(model, origin.description.spec, lora)
    structure.inform_masks()
    values = model.values()

    def create(values: Arrays) -> tuple[Array, Arrays, optax.OptState, Arrays]:
        def stacked(path: str) -> Array:
            return restacked_value(values, model.spec, structure.stacked.spec, path, plain=True)

        params: Arrays = {}
        for path, declared in structure.trained.items():
            if not lora or path not in structure.adapters:
                params[path] = jnp.array(stacked(path), jnp.float32)
            elif path.endswith(TOKEN_ROWS):
                table = values[path.removesuffix(TOKEN_ROWS)]
                params[path] = looked_up(table, jnp.array(lora.tokens), jnp.float32, backend, in_loop=False)
            else:
                params[path] = _drawn(path, declared, seed)
        constants = {} if lora else {path: stacked(path) for path in structure.frozen_paths}
        return jnp.int32(0), params, optimizer.init(params), constants

    with on_mesh(backend.mesh):
        shapes = jax.eval_shape(create, values)
        shardings = structure.shardings(shapes)
        if isinstance(jax.tree.leaves(values["embedding"])[0], jax.Array):
            parts = jax.jit(create, out_shardings=shardings)(values)
        else:
            parts = jax.tree.map(lambda x, s: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=s), shapes, shardings)
    step, params, opt_state, constants = parts
    frozen = {path: values[path] for path in structure.frozen_paths} if lora else constants
    has_base = lora and origin.source and not origin.source.step
    changed = tuple(unlike_source(model, frozen, origin)) if has_base else ()
    return TrainState(step, params, opt_state, frozen, structure, origin, backend, secrets.token_hex(8), changed)


def _drawn(path: str, declared: Parameter, seed: int) -> Array:
    key = jax.random.fold_in(jax.random.key(seed), zlib.crc32(path.encode()))
    centre, radius = declared.init
    return jax.random.uniform(key, declared.shape, jnp.float32, centre - radius, centre + radius)
