"""Grouped matrix products on Hopper, through Pallas Mosaic GPU. The functions are those of `grouped_xla`.

Each group is padded to whole tiles of rows, so that a program reads one expert. JAX's own pipeline fetches every
block, so the kernel has no barrier of its own.
"""

import math
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float, Int

from jaxllm.kernels import mosaic, quantized_mosaic
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.grouped_xla import Groups, Tiles, likely_most, outer_products, rows_or_zeros
from jaxllm.kernels.mosaic import LINES, Ref
from jaxllm.kernels.quantized import Quantized

__all__ = ["outer_products", "product"]

_INPUT_BLOCK = 64
_WIDEST_OUTPUT = 256


# Without a jit of its own, the kernel would be traced and lowered anew for each matrix of each layer.
@partial(jax.jit, static_argnames=("mean_size", "backend", "backward"))
def product(
    x: Float[Array, "rows inputs"],
    stack: Float[Array, "stack experts _ _"] | Quantized,
    groups: Groups,
    mean_size: float,
    backend: Backend,
    *,
    backward: bool,
) -> Float[Array, "rows outputs"]:
    is_read_quantized = isinstance(stack, Quantized) and not backward and stack.suits_dequant_kernel(backend, x.dtype)
    if isinstance(stack, Quantized) and not is_read_quantized:
        of_layer = jax.tree.map(lambda array: lax.dynamic_slice_in_dim(array, groups.layer, 1), stack)
        stack = of_layer.dequantized_for(x)
        groups = groups._replace(layer=jnp.int32(0))
    rows, interpret = len(x), backend.platform != "gpu"
    size = quantized_mosaic.tile_size(likely_most(mean_size)) if is_read_quantized else LINES
    tiles = Tiles.of(groups.sizes, size)
    most_tiles = min(rows, len(groups.sizes) + rows // size)
    experts, places = tiles.contents(jnp.arange(most_tiles), rows)
    chosen = jnp.where(jnp.arange(most_tiles) < tiles.total, groups.layer * len(groups.sizes) + experts, -1)
    matrices = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stack)
    inputs = (rows_or_zeros(x, places), matrices, chosen.astype(jnp.int32))
    if is_read_quantized:
        padded = quantized_mosaic.tiled_matmul(*inputs, x.dtype, interpret=interpret)
    else:
        padded = _tiled_matmul(*inputs, backward=backward, interpret=interpret)
    # Scattering the rows themselves would take nearly as long as the product.
    place_of_row = jnp.full(rows, places.size).at[places.ravel()].set(jnp.arange(places.size), mode="drop")
    return rows_or_zeros(padded, place_of_row)


def _tiled_matmul(
    x: Float[Array, "tiles lines inputs"],
    stack: Float[Array, "matrices _ _"],
    matrices: Int[Array, " tiles"],
    *,
    backward: bool,
    interpret: bool,
) -> Float[Array, "tiles*lines outputs"]:
    outputs = stack.shape[2 if backward else 1]
    columns = math.gcd(outputs, _WIDEST_OUTPUT)
    call = mosaic.kernel(
        partial(_kernel, columns, backward),
        jax.ShapeDtypeStruct((len(x) * LINES, outputs), x.dtype),
        {"tile": len(x), "slab": outputs // columns},
        interpret=interpret,
    )
    return call(matrices, x.reshape(-1, x.shape[2]), stack)


def _kernel(columns: int, backward: bool, matrices: Ref, x: Ref, stack: Ref, output: Ref) -> None:
    tile, slab = lax.axis_index("tile"), lax.axis_index("slab")
    row_spec = plgpu.BlockSpec((LINES, _INPUT_BLOCK), lambda step: (tile, step), delay_release=1)
    if backward:
        matrix_spec = plgpu.BlockSpec((_INPUT_BLOCK, columns), lambda step: (step, slab), delay_release=1)
    else:
        matrix_spec = plgpu.BlockSpec((columns, _INPUT_BLOCK), lambda step: (slab, step), delay_release=1)

    def multiply(total: Ref) -> Array:
        def add(_: Any, rows: Ref, matrix: Ref) -> None:
            plgpu.wgmma(total, rows, matrix if backward else matrix.transpose((1, 0)))
            plgpu.wgmma_wait(1)  # the blocks of the step before are about to be overwritten

        steps = (x.shape[1] // _INPUT_BLOCK,)
        pipeline = plgpu.emit_pipeline(add, grid=steps, in_specs=[row_spec, matrix_spec], max_concurrent_steps=4)
        pipeline(x, stack.at[matrices[tile]])
        return total[...]

    def store(_: Any, block: Ref) -> None:
        block[...] = pl.run_scoped(multiply, plgpu.ACC((LINES, columns), jnp.float32)).astype(block.dtype)

    @pl.when(matrices[tile] >= 0)
    def _if_it_holds_rows() -> None:
        output_spec = plgpu.BlockSpec((LINES, columns), lambda _: (tile, slab))
        plgpu.emit_pipeline(store, grid=(1,), out_specs=[output_spec])(output)
