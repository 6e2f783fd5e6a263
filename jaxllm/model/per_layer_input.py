"""Per-layer inputs: making them from the tokens, and the part of a layer that reads its own."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from jaxllm.devices.sharding import constrain
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import in_place, linear
from jaxllm.model.context import CANNOT_RUN_ALONE, Context
from jaxllm.model.embedding import looked_up
from jaxllm.model.mlp import gated
from jaxllm.model.module import BaseModule
from jaxllm.model.norm import RMSNorm
from jaxllm.spec import PerLayerEmbeddingSpec, PerLayerInputSpec


class PerLayerEmbedding(BaseModule):
    table: nnx.Param
    projection: nnx.Param

    def __init__(self, spec: PerLayerEmbeddingSpec) -> None:
        self.spec = spec
        self.norm = RMSNorm(spec.norm)

    @jax.named_scope("per_layer_embedding")
    def __call__(
        self,
        tokens: Int[Array, "batch time"],
        embedded: Float[Array, "batch time dim"],
        backend: Backend,
        *,
        cached: bool,
    ) -> Float[Array, "layers batch time width"]:
        width, dim = self.spec.width, embedded.shape[-1]

        def by_layer(x: Float[Array, "batch time all"]) -> Float[Array, "layers batch time width"]:
            x = constrain(x, backend.mesh, "batch", None, None)
            return jnp.moveaxis(x.reshape(*tokens.shape, -1, width), 2, 0).astype(jnp.float32)

        # A training step has a loop too, and this table is half of the model.
        rows = looked_up(self.table.get_value(), tokens, embedded.dtype, backend, in_loop=True)
        projection = in_place(self.projection.get_value(), backend) if cached else self.projection.get_value()
        projected = self.norm(by_layer(linear(embedded, projection, backend)) * dim**-0.5)
        return ((projected + by_layer(rows) * width**0.5) * 0.5**0.5).astype(embedded.dtype)


class PerLayerInput(BaseModule):
    gate: nnx.Param
    down: nnx.Param

    def __init__(self, spec: PerLayerInputSpec) -> None:
        self.activation = spec.activation
        self.post_norm = RMSNorm(spec.post_norm)

    @jax.named_scope("per_layer_input")
    def __call__(self, x: Float[Array, "batch time dim"], context: Context) -> Float[Array, "batch time dim"]:
        if context.per_layer_input is None:
            raise JaxLLMError(f"This layer has a per-layer input, which comes from the tokens. {CANNOT_RUN_ALONE}")
        gate = linear(x, self.gate.get_value(), context.backend)
        hidden = context.split(gated(self.activation, gate, context.per_layer_input))
        return self.post_norm(context.split(linear(hidden, self.down.get_value(), context.backend)))
