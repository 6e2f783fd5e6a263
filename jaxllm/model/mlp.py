"""The gated feed-forward layer."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import linear
from jaxllm.model.parameters import declare
from jaxllm.sharding import constrain


class MLP(nnx.Module):
    def __init__(self, dim: int, width: int) -> None:
        self.gate = declare((width, dim), ("mlp", "embed"))
        self.up = declare((width, dim), ("mlp", "embed"))
        self.down = declare((dim, width), ("embed", "mlp"))

    @jax.named_scope("mlp")
    def __call__(self, x: Float[Array, "batch time dim"], backend: Backend) -> Float[Array, "batch time dim"]:
        gate, up = linear(x, self.gate.get_value(), backend), linear(x, self.up.get_value(), backend)
        hidden = (jax.nn.silu(gate.astype(jnp.float32)) * up).astype(x.dtype)
        hidden = constrain(hidden, backend.mesh, "batch", None, "mlp")
        return constrain(linear(hidden, self.down.get_value(), backend), backend.mesh, "batch", None, None)
