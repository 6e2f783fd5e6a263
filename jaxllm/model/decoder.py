"""The whole model: embedding, a scan for each segment of layers, and the head."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.devices.sharding import constrain, on_mesh, to_ambient_mesh, to_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.low_rank import base_of
from jaxllm.kernels.matmul import in_place, linear
from jaxllm.kernels.ring import PageTable, Ring, Span
from jaxllm.model.attachments import ActivationSizes, Provenance, StepSettings
from jaxllm.model.block import Block
from jaxllm.model.changes import with_own_settings
from jaxllm.model.context import Context, document_starts, whole_rows
from jaxllm.model.embedding import looked_up
from jaxllm.model.layer import Layer
from jaxllm.model.microbatches import forward_in_parts
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import RMSNorm
from jaxllm.model.parameters import declare, named_arrays, value_of, with_values
from jaxllm.model.per_layer_input import PerLayerEmbedding
from jaxllm.model.positionwise import check_positionwise
from jaxllm.model.rope import Rotation
from jaxllm.model.segments import Forward, run_layers
from jaxllm.model.soundness import USE_OVERRIDES, check_sound, check_stateless_ends
from jaxllm.spec import ModelSpec
from jaxllm.spec.lora import Lora
from jaxllm.spec.storage import PLAIN, Storage

_LONG_CHUNK = 256  # tokens; below it, a second collective costs more than splitting the norms saves


class Pictures(NamedTuple):
    """What takes the place of some tokens."""

    embeddings: Float[Array, "batch time dim"]
    ahead: Int[Any, "batch time"]  # how many tokens of its picture follow each, or -1 for text


class Decoder(BaseModule):
    """`blocks[i]` holds every layer of `spec.stacks[i]`, along the first axis of each of its parameters."""

    embedding: nnx.Param
    head: nnx.Param  # absent where the embedding serves as the head

    def __init__(self, spec: ModelSpec, backend: Backend, dtype: DTypeLike, storage: Storage = PLAIN) -> None:
        spec, parameters = storage.stacked(spec), storage.parameters(spec)
        self.spec = spec
        self.backend = backend
        self.storage = storage
        self.stated_dtype = jnp.dtype(dtype) if parameters["embedding"].form else None  # else the embedding has it
        self.provenance = Provenance()
        self.lora: Lora | None = None  # the adapters that are being trained
        self.step_settings: StepSettings | None = None
        if spec.per_layer_embedding:
            self.per_layer_embedding = PerLayerEmbedding(spec.per_layer_embedding)
        self.blocks = nnx.List([Block(block) for block, _ in spec.stacks])
        self.final_norm = RMSNorm(spec.final_norm)
        declare(self, parameters, backend.mesh, dtype)

    def __init_subclass__(cls, **options: Any) -> None:
        for name in ("__call__", "hidden_states"):
            if getattr(cls, name) is not getattr(Decoder, name):
                raise JaxLLMError(
                    f"{cls.__name__} overrides {name}, which the loss and the engine never call. "
                    "Override embed or logits, or give the method another name."
                )
        super().__init_subclass__(**options)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "spec" and "spec" in vars(self) and built_from(value) != built_from(self.spec):
            raise JaxLLMError(f"Of a model's spec, only logit_cap and embedding_scale can be changed. {USE_OVERRIDES}")
        super().__setattr__(name, value)

    def __deepcopy__(self, memo: Any = None) -> Self:
        """NNX would try to copy the devices too."""
        return with_own_settings(self.with_values(deepcopy(self.values(), memo)))

    @property
    def dtype(self) -> jnp.dtype:
        """The dtype of the activations. Wider weights are narrowed as each matmul uses them."""
        if self.step_settings:
            return self.step_settings.dtype
        if self.stated_dtype is not None:
            return self.stated_dtype
        return jax.dtypes.canonicalize_dtype(base_of(self.embedding.get_value()).dtype)

    def values(self) -> dict[str, Any]:
        """Every array of the model, by its path."""
        return {path: value_of(node) for path, node in named_arrays(self).items()}

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """A copy of this model, edits and all, that holds `values` at their paths and shares its other arrays."""
        return with_values(self, values)

    def layer(self, number: int) -> Layer:
        """A read-only copy of that layer, which takes the residual stream before it and gives the one after it."""
        check_sound(self)
        return Layer.of(self, number)

    def __call__(
        self, tokens: Int[Array, "batch time"], pictures: Pictures | None = None
    ) -> Float[Array, "batch time vocab"]:
        """Gives the logits at every position, without a cache."""
        with on_mesh(self.backend.mesh):
            logits = self.logits(self.forward(self._as_input(tokens), pictures=pictures).hidden)
        return to_ambient_mesh(logits)

    def hidden_states(
        self, tokens: Int[Array, "batch time"], segment_ids: Int[Array, "batch time"] | None = None
    ) -> Float[Array, "batch time dim"]:
        """Gives the residual stream after the final norm. A run of equal `segment_ids` is one document."""
        with on_mesh(self.backend.mesh):
            tokens = self._as_input(tokens)
            documents = None if segment_ids is None else document_starts(self._as_input(segment_ids))
            hidden = self.final_norm(self.forward(tokens, whole_rows(tokens.shape, documents)).hidden)
        return to_ambient_mesh(hidden)

    def _as_input(self, ids: Int[Any, "batch time"]) -> Int[Array, "batch time"]:
        return to_mesh(jnp.asarray(ids), self.backend.mesh)

    def forward(
        self,
        tokens: Int[Array, "batch time"],
        span: Span | None = None,
        rings: Sequence[Ring] = (),
        pictures: Pictures | None = None,
        *,
        tables: Sequence[PageTable] = (),
        dtype: DTypeLike | None = None,
        remat: bool | None = None,
    ) -> Forward:
        """The one forward pass. With `rings` it continues the rows that `span` names; without, it starts anew.

        With `tables`, which has a page table for each kind of page, the rings are the arrays of `page_layout`.
        `dtype` is that of the arithmetic. A gradient keeps each layer's matmuls or, with `remat`, only its input.
        Both default to the settings of the training step that the model is in.
        """
        check_sound(self)
        settings = self.step_settings or StepSettings(self.dtype, remat=False)
        remat = settings.remat if remat is None else remat
        run = partial(_run, rings=rings, tables=tables, dtype=dtype or settings.dtype, remat=remat)
        span = span or whole_rows(tokens.shape)
        inputs = (tokens, span, pictures)
        if rings:
            check_stateless_ends(self)
            result = run(self, *inputs)
            # Last, since the other checks name their faults more exactly. A pool has no length, so its engine checks.
            if not tables:
                check_positionwise(self, max(ring.page_size for ring in rings))
            return result
        if settings.accumulation > 1:
            result = forward_in_parts(run, self, inputs, settings.accumulation)
        else:
            result = run(self, *inputs)
        if settings.records_sizes:
            earlier = self.activation_sizes.get_value() if hasattr(self, "activation_sizes") else ()
            self.activation_sizes: ActivationSizes = ActivationSizes((*earlier, result.mean_squares))
        return result

    @jax.named_scope("embed")
    def embed(
        self, tokens: Int[Array, "batch time"], dtype: DTypeLike, *, cached: bool
    ) -> Float[Array, "batch time dim"]:
        x = looked_up(self.embedding.get_value(), tokens, dtype, self.backend, in_loop=cached)
        return x * jnp.asarray(self.spec.embedding_scale, x.dtype)

    @jax.named_scope("head")
    def logits(self, hidden: Float[Array, "batch time dim"], *, fast: bool = False) -> Float[Array, "batch time vocab"]:
        """Applies the final norm and the head. `fast` allows a kernel that has no gradient."""
        weight = getattr(self, "head", self.embedding).get_value()
        weight = in_place(weight, self.backend) if fast else weight
        logits = linear(self.final_norm(hidden), weight, self.backend, jnp.float32)
        if cap := self.spec.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        return constrain(logits[..., : self.spec.vocab_size], self.backend.mesh, "batch", None, "vocab")


def built_from(spec: ModelSpec) -> ModelSpec:
    """The spec without the fields that the forward pass reads afresh, and that shape no module."""
    return replace(spec, logit_cap=None, embedding_scale=1.0)


def _run(
    model: Decoder,
    tokens: Int[Array, "batch time"],
    span: Span,
    pictures: Pictures | None,
    *,
    rings: Sequence[Ring],
    tables: Sequence[PageTable],
    dtype: DTypeLike,
    remat: bool,
) -> Forward:
    if not rings:  # a part of a batch has its own row numbers
        span = span._replace(rows=jnp.arange(len(tokens), dtype=jnp.int32))
    x = model.embed(tokens, dtype, cached=bool(rings)).astype(dtype)
    if pictures:
        span = span._replace(ahead=jnp.maximum(pictures.ahead, 0))
        x = jnp.where(pictures.ahead[..., None] < 0, x, pictures.embeddings)
    if span.ragged:  # the CPU's matmuls skip the rows of zeros at the end
        x = jnp.where(jnp.arange(x.shape[1])[:, None] < span.lengths[:, None, None], x, 0)
    per_layer_inputs = None
    if model.spec.per_layer_embedding:
        per_layer_inputs = model.per_layer_embedding(tokens, x, model.backend, cached=bool(rings))
    return run_embedded(model, x, per_layer_inputs, span, rings, tables=tables, remat=remat)


def run_embedded(
    model: Decoder,
    x: Float[Array, "batch time dim"],
    per_layer_inputs: Float[Array, "layers batch time width"] | None,
    span: Span,
    rings: Sequence[Ring],
    *,
    tables: Sequence[PageTable] = (),
    remat: bool = False,
) -> Forward:
    """The forward pass from the first layer on."""
    time, spec, mesh = x.shape[1], model.spec, model.backend.mesh
    positions = span.positions(time)
    if span.documents is not None:
        positions -= span.documents
    ropes = [block.attention.rope for block, _ in spec.stacks]
    rotations = {rope: Rotation.at(positions, rope) for rope in dict.fromkeys(ropes)}
    time_axis = "time" if rings and time >= _LONG_CHUNK and mesh.shape["tp"] > 1 else None
    contexts = [Context(model.backend, span, rotations[rope], time_axis, jnp.int32(0)) for rope in ropes]
    x = constrain(x, mesh, "batch", time_axis, None)
    keeps_state = not (rings or model.step_settings)
    blocks = list(model.blocks)
    return run_layers(blocks, contexts, spec, x, per_layer_inputs, rings, tables, remat=remat, keeps_state=keeps_state)
