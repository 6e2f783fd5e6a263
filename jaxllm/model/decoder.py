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

from jaxllm.kernels.backend import COSTLY, Backend
from jaxllm.kernels.blockwise import Ring, Span
from jaxllm.kernels.matmul import linear, scan_stacks
from jaxllm.model.block import Block
from jaxllm.model.context import Context
from jaxllm.model.norm import RMSNorm
from jaxllm.model.parameters import declare, indexed_leaves, named_parameters
from jaxllm.model.rope import Rotation
from jaxllm.shapes import parameter_layouts
from jaxllm.sharding import constrain, sharding_for
from jaxllm.spec import ModelSpec

_KEEP_PRODUCTS = policies.save_from_both_policies(
    policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(COSTLY)
)
Rings = list[Ring | None]
Carry = tuple[Float[Array, "batch time dim"], Rings]


class Forward(NamedTuple):
    hidden: Float[Array, "batch time dim"]  # before the final norm
    rings: list[Ring]
    block_outputs: Float[Array, "layers batch time dim"]  # costs nothing under jit unless it is used


class Decoder(nnx.Module):
    """`blocks[i]` holds every layer of `spec.stacks[i]`, along the first axis of each of its parameters."""

    def __init__(self, spec: ModelSpec, backend: Backend, dtype: DTypeLike) -> None:
        """Its parameters have a shape, a dtype and a sharding, which is enough to compile. A loader fills them."""
        self.spec, self.backend = spec, backend
        self.embedding = declare()
        self.blocks = nnx.List([Block(block) for block, _ in spec.stacks])
        self.final_norm = RMSNorm(spec.final_norm)
        if spec.head_rows:
            self.head = declare()
        layouts = parameter_layouts(spec)
        for path, parameter in named_parameters(self).items():
            shape, axes = layouts[path]
            parameter.set_value(jax.ShapeDtypeStruct(shape, dtype, sharding=sharding_for(backend.mesh, shape, axes)))

    @property
    def dtype(self) -> jnp.dtype:
        return self.embedding.get_value().dtype

    def values(self) -> dict[str, Any]:
        return {path: parameter.get_value() for path, parameter in named_parameters(self).items()}

    def head_values(self) -> dict[str, Any]:
        """All that `logits` reads."""
        values = self.values()
        return {path: values[path] for path in ("final_norm.weight", "head" if self.spec.head_rows else "embedding")}

    def with_values(self, values: Mapping[str, Any]) -> "Decoder":
        """Another decoder like this one, which holds those values and no others."""
        model = Decoder(self.spec, self.backend, self.dtype)
        parameters = named_parameters(model)
        for path, value in values.items():
            parameters[path].set_value(value)
        return model

    def __call__(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time vocab"]:
        """Logits at every position, without a cache."""
        return self.logits(self.forward(tokens).hidden)

    def forward(
        self,
        tokens: Int[Array, "batch time"],
        span: Span | None = None,
        rings: Sequence[Ring] = (),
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
        positions = span.starts[:, None] + jnp.arange(time)
        if span.documents is not None:
            positions -= span.documents
        ropes = dict.fromkeys(block.attention.rope for block, _ in self.spec.stacks)
        context = partial(Context, self.backend, span, {rope: Rotation.at(positions, rope) for rope in ropes})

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

        x, blocks, length = self.embed(tokens, dtype or self.dtype), list(self.blocks), len(self.spec.period)
        held: Rings = list(rings) or [None] * len(blocks)
        # Slicing out a layer's experts would read all of them. A gradient, or fsdp's gather, does so anyway.
        in_place = bool(rings) and self.backend.mesh.shape["fsdp"] == 1
        outputs = []
        for part in (slice(length), slice(length, None)):  # the period, then the tail
            if blocks[part]:
                whole = indexed_leaves(blocks[part]) if in_place else ()
                (x, held[part]), stacked = scan_stacks(run_period, (x, held[part]), blocks[part], self.backend, whole)
                outputs.append(stacked.reshape(-1, *x.shape))
        return Forward(x, [ring for ring in held if ring is not None], jnp.concatenate(outputs))

    @jax.named_scope("embed")
    def embed(self, tokens: Int[Array, "batch time"], dtype: DTypeLike) -> Float[Array, "batch time dim"]:
        # An id out of range gives NaN, where JAX would silently read another row.
        x = self.embedding.get_value().at[tokens].get(mode="fill", wrap_negative_indices=False).astype(dtype)
        return constrain(x * jnp.asarray(self.spec.embedding_scale, x.dtype), self.backend.mesh, "batch", None, None)

    @jax.named_scope("head")
    def logits(self, hidden: Float[Array, "batch time dim"]) -> Float[Array, "batch time vocab"]:
        weight = self.head if self.spec.head_rows else self.embedding
        logits = linear(self.final_norm(hidden), weight.get_value(), self.backend, jnp.float32)
        if cap := self.spec.logit_cap:
            logits = cap * jnp.tanh(logits / cap)
        return constrain(logits[..., : self.spec.vocab_size], self.backend.mesh, "batch", None, "vocab")
