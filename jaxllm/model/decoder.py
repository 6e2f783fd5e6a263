"""The whole model: embedding, a scan over the attention period, and the head."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax import checkpoint_policies as policies
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.devices.sharding import constrain
from jaxllm.kernels import cpu_bfloat16
from jaxllm.kernels.backend import COSTLY, Backend
from jaxllm.kernels.int8 import Quantized
from jaxllm.kernels.matmul import in_place, linear
from jaxllm.kernels.ring import Ring, Span
from jaxllm.model.block import Block
from jaxllm.model.context import Context
from jaxllm.model.norm import RMSNorm
from jaxllm.model.parameters import declare, give_shapes, indexed_leaves, named_parameters
from jaxllm.model.rope import Rotation
from jaxllm.model.scan import scan_stacks
from jaxllm.spec import ModelSpec
from jaxllm.spec.storage import PLAIN, Storage

_KEEP_PRODUCTS = policies.save_from_both_policies(
    policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(COSTLY)
)
_LONG_CHUNK = 256  # tokens; below it, a second collective costs more than splitting the norms saves
Rings = list[Ring | None]
Carry = tuple[Float[Array, "batch time dim"], Rings]


class Pictures(NamedTuple):
    """What takes the place of some tokens."""

    embeddings: Float[Array, "batch time dim"]
    ahead: Int[Any, "batch time"]  # how many tokens of its picture follow each, or -1 for text


class Forward(NamedTuple):
    hidden: Float[Array, "batch time dim"]  # before the final norm
    rings: list[Ring]
    block_outputs: Float[Array, "layers batch time dim"]  # costs nothing under jit unless it is used


class Decoder(nnx.Module):
    """`blocks[i]` holds every layer of `spec.stacks[i]`, along the first axis of each of its parameters."""

    def __init__(self, spec: ModelSpec, backend: Backend, dtype: DTypeLike, storage: Storage = PLAIN) -> None:
        self.spec, self.backend, self.storage = spec, backend, storage
        self.embedding = declare()
        self.blocks = nnx.List([Block(block) for block, _ in spec.stacks])
        self.final_norm = RMSNorm(spec.final_norm)
        if spec.head_rows:
            self.head = declare()
        give_shapes(self, spec.parameters, backend.mesh, dtype, int8=storage.int8_weights)

    @property
    def dtype(self) -> jnp.dtype:
        return self.final_norm.weight.get_value().dtype

    def values(self) -> dict[str, Any]:
        return {path: parameter.get_value() for path, parameter in named_parameters(self).items()}

    def head_values(self) -> dict[str, Any]:
        """All that `logits` reads."""
        values = self.values()
        return {path: values[path] for path in ("final_norm.weight", "head" if self.spec.head_rows else "embedding")}

    def with_values(self, values: Mapping[str, Any]) -> "Decoder":
        """Another decoder like this one, which holds those values and no others."""
        model = Decoder(self.spec, self.backend, self.dtype, self.storage)
        parameters = named_parameters(model)
        for path, value in values.items():
            parameters[path].set_value(value)
        return model

    def __call__(
        self, tokens: Int[Array, "batch time"], pictures: Pictures | None = None
    ) -> Float[Array, "batch time vocab"]:
        """Logits at every position, without a cache."""
        return self.logits(self.forward(tokens, pictures=pictures).hidden)

    def forward(
        self,
        tokens: Int[Array, "batch time"],
        span: Span | None = None,
        rings: Sequence[Ring] = (),
        pictures: Pictures | None = None,
        *,
        dtype: DTypeLike | None = None,
        remat: bool = False,
    ) -> Forward:
        """The one forward pass. With `rings` it continues the rows that `span` names; without, it starts anew.

        `dtype` is that of the arithmetic, if the weights are wider. A gradient keeps each layer's products or, with
        `remat`, only its input.
        """
        batch, time = tokens.shape
        if span is None:
            rows = jnp.arange(batch, dtype=jnp.int32)
            span = Span(rows, jnp.zeros_like(rows), jnp.full_like(rows, time))
        if pictures:
            span = span._replace(ahead=jnp.maximum(pictures.ahead, 0))
        positions = span.starts[:, None] + jnp.arange(time)
        if span.documents is not None:
            positions -= span.documents
        ropes = dict.fromkeys(block.attention.rope for block, _ in self.spec.stacks)
        rotations = {rope: Rotation.at(positions, rope) for rope in ropes}
        time_axis = "time" if rings and time >= _LONG_CHUNK and self.backend.mesh.shape["tp"] > 1 else None
        context = partial(Context, self.backend, span, rotations, time_axis)

        @partial(jax.checkpoint, policy=None if remat else _KEEP_PRODUCTS)
        def run_block(block: Block, x: Array, ring: Ring | None, layer: Array) -> tuple[Array, Ring | None]:
            return block(x, ring, context(layer))

        # The blocks of a period are written out and the cache rides in the carry. A nested scan would copy
        # the weights on every step, and a cache passed as scan inputs and outputs would be copied too.
        def run_period(carry: Carry, blocks: list[Block], layer: Int[Array, ""]) -> tuple[Carry, Array]:
            x, rings = carry
            written, outputs = [], []
            for block, ring in zip(blocks, rings, strict=True):
                x, ring = run_block(block, x, ring, layer)
                written.append(ring)
                outputs.append(x)
            return (x, written), jnp.stack(outputs)

        x, blocks, length = (
            self.embed(tokens, dtype or self.dtype, cached=bool(rings)),
            list(self.blocks),
            len(self.spec.period),
        )
        if pictures:
            x = jnp.where(pictures.ahead[..., None] < 0, x, pictures.embeddings)
        x = constrain(x, self.backend.mesh, "batch", time_axis, None)
        held: Rings = list(rings) or [None] * len(blocks)
        # Slicing out a layer's experts would read all of them. A gradient, or fsdp's gather, does so anyway.
        unsliced = bool(rings) and self.backend.mesh.shape["fsdp"] == 1
        outputs = []
        for part in (slice(length), slice(length, None)):  # the period, then the tail
            if blocks[part]:
                whole = indexed_leaves(blocks[part], matrices=self.backend.products == "native") if unsliced else ()
                (x, held[part]), stacked = scan_stacks(run_period, (x, held[part]), blocks[part], self.backend, whole)
                outputs.append(stacked.reshape(-1, *x.shape))
        return Forward(x, [ring for ring in held if ring is not None], jnp.concatenate(outputs))

    @jax.named_scope("embed")
    def embed(
        self, tokens: Int[Array, "batch time"], dtype: DTypeLike, *, cached: bool
    ) -> Float[Array, "batch time dim"]:
        def take(table: Array) -> Array:
            as_bits = cached and cpu_bfloat16.applies(self.backend, table.dtype)
            return (cpu_bfloat16.take_rows_in_loop if as_bits else cpu_bfloat16.take_rows)(table, tokens)

        rows = jax.tree.map(take, self.embedding.get_value())
        x = rows.widened(dtype) if isinstance(rows, Quantized) else rows.astype(dtype)
        return x * jnp.asarray(self.spec.embedding_scale, x.dtype)

    @jax.named_scope("head")
    def logits(self, hidden: Float[Array, "batch time dim"], *, fast: bool = False) -> Float[Array, "batch time vocab"]:
        """`fast` allows a kernel that has no gradient."""
        weight = (self.head if self.spec.head_rows else self.embedding).get_value()
        weight = in_place(weight, self.backend) if fast else weight
        logits = linear(self.final_norm(hidden), weight, self.backend, jnp.float32)
        if cap := self.spec.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        return constrain(logits[..., : self.spec.vocab_size], self.backend.mesh, "batch", None, "vocab")
