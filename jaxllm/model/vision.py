"""The vision tower: patches, a scan over the decoder's own kind of block, pooling, and the projection into text."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, UInt8

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.cpu_bfloat16 import take_rows
from jaxllm.kernels.matmul import in_place, linear
from jaxllm.kernels.ring import Span
from jaxllm.model.block import Block
from jaxllm.model.context import Context
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import unit_rms
from jaxllm.model.parameters import declare, in_place_leaves
from jaxllm.model.rope import Rotation
from jaxllm.model.scan import scan_stacks
from jaxllm.spec import VisionSpec
from jaxllm.spec.storage import PLAIN


class GridRotation(NamedTuple):
    by_column: Rotation
    by_row: Rotation

    def __call__(self, x: Float[Array, "batch time heads dim"]) -> Float[Array, "batch time heads dim"]:
        first, second = jnp.split(x, 2, axis=-1)
        return jnp.concatenate([self.by_column(first), self.by_row(second)], axis=-1)


class VisionTower(BaseModule):
    patches: nnx.Param
    positions: nnx.Param
    centre: nnx.Param  # this and the gain exist only where the spec is standardized
    gain: nnx.Param
    projection: nnx.Param

    def __init__(self, spec: VisionSpec, backend: Backend, dtype: DTypeLike) -> None:
        self.spec = spec
        self.backend = backend
        self.dtype = jnp.dtype(dtype)
        self.storage = PLAIN
        self.blocks = nnx.List([Block(spec.block)])
        declare(self, spec.parameters, backend.mesh, dtype)

    @jax.named_scope("vision")
    def __call__(
        self, pixels: UInt8[Array, "patches values"], places: Int[Array, "patches 2"], count: Int[Array, ""]
    ) -> Float[Array, "tokens output_dim"]:
        """Encodes one picture, whose first `count` patches are real. Those that pool into one token are neighbours."""
        return self.tokens(self.mix(self.blocks[0], self.embed(pixels, places), places, count))

    def embed(
        self, pixels: UInt8[Array, "patches values"], places: Int[Array, "patches 2"]
    ) -> Float[Array, "1 patches dim"]:
        centred = (2 * (pixels[None] / 255 - 0.5)).astype(self.dtype)
        x = linear(centred, in_place(self.patches.get_value(), self.backend), self.backend)
        tables = zip(self.positions.get_value(), places.T, strict=True)
        return x + sum(take_rows(table, place) for table, place in tables)

    def mix(
        self, stack: Block, x: Float[Array, "1 patches dim"], places: Int[Array, "patches 2"], count: Int[Array, ""]
    ) -> Float[Array, "1 patches dim"]:
        """Runs each layer of `stack`, with every real patch seeing all the others."""
        backend, rope = self.backend, self.spec.block.attention.rope
        zero = jnp.zeros(1, jnp.int32)
        span = Span(zero, zero, count[None], ahead=jnp.maximum(count - 1 - jnp.arange(len(places)), 0)[None])
        rotate = GridRotation(*(Rotation.at(place[None], rope) for place in places.T))

        def run_block(x: Array, block: Block, layer: Int[Array, ""]) -> tuple[Array, None]:
            return block(x, None, Context(backend, span, rotate, None, layer))[0], None

        whole = in_place_leaves(stack, matrices=backend.products == "native")
        return scan_stacks(run_block, x, stack, backend, whole)[0]

    def tokens(self, x: Float[Array, "1 patches dim"]) -> Float[Array, "tokens output_dim"]:
        """Pools the patches, and projects them into the text model's width."""
        spec, backend = self.spec, self.backend
        pooled = x.reshape(-1, spec.pool**2, spec.dim).astype(jnp.float32).mean(axis=1) * spec.dim**0.5
        if spec.standardized:
            pooled = (pooled - self.centre.get_value()) * self.gain.get_value()
        normed = unit_rms(pooled, spec.block.pre_mlp_norm.epsilon).astype(self.dtype)
        return linear(normed, in_place(self.projection.get_value(), backend), backend)
