"""Grouped matrix products on TPU, through megablox. The functions are those of `grouped_xla`."""

from functools import partial

import jax.numpy as jnp
from jax.experimental.pallas.ops.tpu.megablox.gmm import gmm, tgmm
from jaxtyping import Array, Float, Int

from jaxllm.devices.ring_shape import TPU_LANES
from jaxllm.kernels.backend import Backend, default_precision_for
from jaxllm.kernels.grouped_xla import Groups

_BLOCK_BYTES = 2**21  # of a matrix; two such buffers and the rest then fit 16 MB of VMEM


def product(
    x: Float[Array, "rows inputs"],
    stack: Float[Array, "stack experts _ _"],
    groups: Groups,
    mean_size: float,
    backend: Backend,
    *,
    backward: bool,
) -> Float[Array, "rows outputs"]:
    # A slice would be copied, so the kernel gets every layer's experts, with no rows for those of the others.
    matrices = stack.reshape(-1, *stack.shape[2:])
    sizes = jnp.zeros(stack.shape[:2], jnp.int32).at[groups.layer].set(groups.sizes).ravel()
    outputs, inputs = stack.shape[3:1:-1] if backward else stack.shape[2:]
    # A TPU stores a matrix transposed if that saves padding, and would copy the stack back for the kernel.
    stored_transposed = stack.shape[3] % TPU_LANES != 0 and stack.shape[2] % TPU_LANES == 0
    tiling = _tiling(mean_size, inputs, outputs, x.dtype.itemsize)
    kernel = partial(gmm, transpose_rhs=backward == stored_transposed, interpret=backend.platform != "tpu")
    with default_precision_for(x.dtype):
        y = kernel(_pad(x, tiling), matrices.mT if stored_transposed else matrices, sizes, x.dtype, tiling)
    return jnp.where(jnp.arange(len(x))[:, None] < groups.sizes.sum(), y[: len(x)], 0)  # it leaves those unwritten


def outer_products(
    left: Float[Array, "rows outputs"],
    right: Float[Array, "rows inputs"],
    sizes: Int[Array, " experts"],
    mean_size: float,
    backend: Backend,
) -> Float[Array, "experts outputs inputs"]:
    tiling = _tiling(mean_size, left.shape[1], right.shape[1], itemsize=4)  # it accumulates in float32
    with default_precision_for(left.dtype):
        return tgmm(
            _pad(left, tiling).T, _pad(right, tiling), sizes, left.dtype, tiling, interpret=backend.platform != "tpu"
        )


def _tiling(mean_size: float, inputs: int, outputs: int, itemsize: int) -> tuple[int, int, int]:
    """Rows, inputs and outputs a step. The wider side of the matrix is cut until a block is small enough."""
    block = [inputs, outputs]
    while block[0] * block[1] * itemsize > _BLOCK_BYTES:
        wider = block.index(max(block))
        block[wider] = -(-block[wider] // (2 * TPU_LANES)) * TPU_LANES
    return 16 if mean_size <= 4 else 128 if mean_size <= 256 else 256, block[0], block[1]


def _pad(x: Float[Array, "rows dim"], tiling: tuple[int, int, int]) -> Float[Array, "padded dim"]:
    return jnp.pad(x, ((0, -len(x) % tiling[0]), (0, 0)))
