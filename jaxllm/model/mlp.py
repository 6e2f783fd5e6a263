"""The gated feed-forward layer."""

from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.devices.sharding import constrain
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import gated_matmul, linear, linears
from jaxllm.model.module import BaseModule
from jaxllm.spec import Activation

_ACTIVATIONS: dict[Activation, Callable[[Array], Array]] = {
    "silu": jax.nn.silu,
    "gelu_tanh": partial(jax.nn.gelu, approximate=True),
}


def gated(activation: Activation, gate: Float[Array, "*shape"], up: Float[Array, "*shape"]) -> Float[Array, "*shape"]:
    """A user may also have set the activation to a function of their own."""
    function = activation if callable(activation) else _ACTIVATIONS[activation]
    return (function(gate.astype(jnp.float32)) * up).astype(up.dtype)


class MLP(BaseModule):
    gate: nnx.Param
    up: nnx.Param
    down: nnx.Param

    def __init__(self, activation: Activation) -> None:
        self.activation = activation

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "batch time dim"], backend: Backend) -> Float[Array, "batch time dim"]:
        hidden = constrain(self._hidden(x, backend), backend.mesh, "batch", None, "mlp")
        return linear(hidden, self.down.get_value(), backend)

    def _hidden(self, x: Float[Array, "batch time dim"], backend: Backend) -> Float[Array, "batch time width"]:
        gate, up = weights = [self.gate.get_value(), self.up.get_value()]
        if not callable(self.activation) and (fused := gated_matmul(x, gate, up, self.activation, backend)) is not None:
            return fused
        return gated(self.activation, *linears(x, weights, backend))
