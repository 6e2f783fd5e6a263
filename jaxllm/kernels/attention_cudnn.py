"""cuDNN's fused attention. It has no query offset, so it serves only tokens with nothing before them."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.kernels.backend import Backend

IMPLEMENTATION: Literal["cudnn", "xla"] = "cudnn"  # JAX's other one takes the same arguments, and runs anywhere


def applies(queries: Float[Array, "batch time heads dim"], backend: Backend) -> bool:
    _, time, _, dim = queries.shape
    hopper = float(getattr(backend.mesh.devices.flat[0], "compute_capability", 0)) >= 9
    return queries.dtype == jnp.bfloat16 and time > 1 and dim % 8 == 0 and dim <= (256 if hopper else 128)


def attend(
    queries: Float[Array, "batch time heads dim"],
    keys: Float[Array, "batch time kv_heads dim"],
    values: Float[Array, "batch time kv_heads dim"],
    window: int | None,
    scale: float,
) -> Float[Array, "batch time heads dim"]:
    """Causal attention within a chunk. Padding is on the right, where no real query looks."""
    time = queries.shape[1]
    # Its window leaves out the current token, and must be shorter than the chunk.
    local = (window - 1, 0) if window and window < time else None
    return jax.nn.dot_product_attention(
        queries,
        keys,
        values,
        scale=scale,
        is_causal=True,
        local_window_size=local,
        implementation=IMPLEMENTATION,
    )
