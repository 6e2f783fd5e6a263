"""Looking tokens up in a table."""

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.devices.mesh_rules import shard_count
from jaxllm.kernels import cpu_bfloat16
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import CompositeWeight, rows_of


def looked_up(
    table: Float[Array, "vocab width"] | CompositeWeight,
    tokens: Int[Array, "batch *time"],
    dtype: DTypeLike,
    backend: Backend,
    *,
    in_loop: bool,
) -> Float[Array, "batch *time width"]:
    """With `in_loop`, a CPU does not widen a BF16 table ahead of a loop that the call is in."""

    def take(array: Array, ids: Array) -> Array:
        as_bits = in_loop and cpu_bfloat16.applies(backend, array.dtype)
        return (cpu_bfloat16.take_rows_in_loop if as_bits else cpu_bfloat16.take_rows)(array, ids)

    if backend.mesh.shape["tp"] > 1 and tokens.size == shard_count(backend.mesh.shape, "batch", len(tokens)):
        # XLA makes a slice of a lone id, and would gather the whole table from the devices for that.
        return rows_of(table, jnp.stack([tokens, tokens], axis=-1), take, dtype)[..., 0, :]
    return rows_of(table, tokens, take, dtype)
