"""What a layer needs to know besides its input."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from jaxllm.devices.sharding import constrain
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.ring import Span
from jaxllm.model.loans import Loan

CANNOT_RUN_ALONE = "So it cannot be called alone. lm.block_outputs gives every layer's output."


@dataclass(frozen=True, eq=False, repr=False)  # nnx.tabulate cannot show an argument that is a named tuple
class Context:
    """A user's module passes this on. Only `backend` is public."""

    backend: Backend
    span: Span
    rotate: Any  # a function that applies RoPE to queries or keys
    time_axis: str | None  # "time" splits the residual stream by position, so each device normalises only its share
    layer: Int[Array, ""]  # the layer's entry in its stack
    attended: list[bool] = field(default_factory=list)  # for each attention that has run, whether it had a KV cache
    per_layer_input: Float[Array, "batch time width"] | None = None
    borrowed: Loan | None = None  # if the layer shares an earlier one's KV cache
    lent: list[Loan] | None = None  # if later layers share its stack's, its attention adds a loan here
    frame_layer: Int[Array, ""] | None = None  # with pages, the layer's entry in the array that holds it

    @property
    def cache_layer(self) -> Int[Array, ""]:
        return self.layer if self.frame_layer is None else self.frame_layer

    def split(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        """Shards `x` as the residual stream is sharded."""
        return constrain(x, self.backend.mesh, "batch", self.time_axis, None)

    def whole(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        """Gives each device every position, for matmuls with its share of the weights."""
        return constrain(self.split(x), self.backend.mesh, "batch", None, None) if self.time_axis else x


def whole_rows(shape: tuple[int, ...], documents: Int[Array, "batch time"] | None = None) -> Span:
    """The span of a pass without a cache, in which every row starts at position 0 and has no padding."""
    batch, time = shape
    rows = jnp.arange(batch, dtype=jnp.int32)
    return Span(rows, jnp.zeros_like(rows), jnp.full_like(rows, time), documents)


def document_starts(segment_ids: Int[Array, "batch time"]) -> Int[Array, "batch time"]:
    """For each token, the index at which its document begins. A run of equal ids is one document."""
    begins = jnp.diff(segment_ids, prepend=segment_ids[:, :1]) != 0
    return jax.lax.cummax(jnp.where(begins, jnp.arange(begins.shape[1], dtype=jnp.int32), 0), axis=1)
