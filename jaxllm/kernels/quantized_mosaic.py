"""Matmuls with a quantized matrix on Hopper, through Pallas Mosaic GPU. The codes are dequantized in registers.

Only the left operand can come from registers, so a program computes the transposed result. That also lets a tile
have as few as 8 tokens. JAX's own pipeline fetches every block, so the kernel has no barrier of its own.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from jaxllm.kernels import mosaic
from jaxllm.kernels.mosaic import LINES, Ref
from jaxllm.kernels.quantized import Quantized

_FEWEST_TOKENS, _MOST_TOKENS = 8, 128  # in a tile
_MULTIPROCESSORS = 132
_MOST_SPLITS = 8


class _Tiling(NamedTuple):
    """What one program takes. It goes through its share of each row of codes in `steps` of so many `bytes`."""

    tokens: int
    outputs: int
    bytes: int
    steps: int


def tile_size(tokens: int) -> int:
    return min(max(pl.next_power_of_2(tokens), _FEWEST_TOKENS), _MOST_TOKENS)


# Without a jit of its own, the kernel would be traced and lowered anew for each matrix of each layer.
@partial(jax.jit, static_argnames=("dtype", "interpret"))
def matmul(
    x: Float[Array, "*batch inputs"], weight: Quantized, dtype: DTypeLike, *, interpret: bool
) -> Float[Array, "*batch outputs"]:
    *batch, inputs = x.shape
    tokens = math.prod(batch)
    size = tile_size(tokens)
    tiles = jnp.pad(x.reshape(tokens, inputs), ((0, -tokens % size), (0, 0))).reshape(-1, size, inputs)
    stack = jax.tree.map(lambda array: array[None], weight)
    return tiled_matmul(tiles, stack, None, dtype, interpret=interpret)[:tokens].reshape(*batch, -1)


def tiled_matmul(
    x: Float[Array, "tiles size inputs"],
    stack: Quantized,
    matrices: Int[Array, " tiles"] | None,
    dtype: DTypeLike,
    *,
    interpret: bool,
) -> Float[Array, "tiles*size outputs"]:
    """Each tile times that matrix of the stack transposed, by default the first. One with -1 is left unwritten."""
    (tiles, size, _), (_, outputs, row_bytes) = x.shape, stack.codes.shape
    # The codes in the lower halves of the bytes meet the even inputs, and the others the odd ones.
    by_place = x.reshape(tiles * size, row_bytes, -1).transpose(2, 0, 1)
    tiling = _tiling(tiles, size, stack)
    splits = row_bytes // (tiling.steps * tiling.bytes)
    call = mosaic.kernel(
        partial(_kernel, tiling, interpret),
        jax.ShapeDtypeStruct((splits, tiles * size, outputs), dtype if splits == 1 else jnp.float32),
        {"split": splits, "slab": outputs // tiling.outputs, "tile": tiles},
        interpret=interpret,
    )
    return call(by_place, stack, matrices).sum(axis=0).astype(dtype)


def _tiling(tiles: int, size: int, stack: Quantized) -> _Tiling:
    """It follows from what a multiprocessor holds, and has not been tuned on a card."""
    (_, outputs, row_bytes), block_rows = stack.codes.shape, stack.block[0]
    # A full tile is bound by reading the inputs, so it takes more outputs. Small ones hide latency by their number.
    most_outputs, most_bytes, busy = (2 * LINES, 64, 1) if size == _MOST_TOKENS else (LINES, 128, 3)
    slab = math.gcd(most_outputs, outputs if block_rows == 1 else block_rows)
    step_bytes = math.gcd(most_bytes, row_bytes)
    steps, programs = row_bytes // step_bytes, tiles * outputs // slab
    # A small matrix would leave most of the card idle, so several programs share each of its rows.
    wanted = min(pl.cdiv(busy * _MULTIPROCESSORS, programs), _MOST_SPLITS)
    splits = max(count for count in range(1, wanted + 1) if steps % count == 0)
    return _Tiling(size, slab, step_bytes, steps // splits)


class _Slab(NamedTuple):
    """The rows of one matrix that a program reads. The arrays of `stack` are references to global memory."""

    stack: Any
    matrix: Int[Array, ""] | int
    number: Int[Array, ""]
    tiling: _Tiling

    @property
    def has_row_scales(self) -> bool:
        """Those wait for the sums."""
        return self.stack.scales.shape[2] == 1

    def dequantized(self, codes: Shaped[Array, "outputs bytes"], step: Array) -> list[Float[Array, "outputs bytes"]]:
        """The weights at each place in a byte, without what `scaled` applies."""
        places = self.stack.form.short_floats(codes)
        if self.stack.form.has_zero_points:
            zero_points = self._for_each_byte(self._zero_points, step)
            places = [values - zero_points for values in places]
        if not self.has_row_scales:
            factors = self._for_each_byte(self._factors, step)
            places = [values * factors for values in places]
        return [values.astype(jnp.bfloat16) for values in places]

    def scaled(self, sums: Float32[Array, "outputs tokens"]) -> Float32[Array, "outputs tokens"]:
        form = self.stack.form
        if self.has_row_scales:
            sums *= mosaic.along_lines(self._factors(0).astype(jnp.float32), sums.shape)
        return sums * (form.unit / self.stack.global_scale[self.matrix, 0, 0] if form.has_global_scale else form.unit)

    def _for_each_byte(self, of_block: Callable[[Array], Array], step: Array) -> Float[Array, "outputs bytes"]:
        shape = (self.tiling.outputs, self.tiling.bytes)
        block_bytes = self.stack.block[1] // self.stack.form.codes_a_byte
        first, _ = mosaic.divide(step * self.tiling.bytes, block_bytes)
        result = mosaic.along_lines(of_block(first), shape)
        for later in range(1, self.tiling.bytes // block_bytes):
            is_later = lax.broadcasted_iota(jnp.int32, shape, 1) >= later * block_bytes
            result = jnp.where(is_later, mosaic.along_lines(of_block(first + later), shape), result)
        return result

    def _factors(self, block: Array | int) -> Float[Array, "*outputs"]:
        """BF16 scales stay so, since a GPU multiplies two of those at once."""
        scales = self._column(self.stack.scales, block)
        return scales if scales.dtype == jnp.bfloat16 else self.stack.form.factors(scales, global_scale=1)

    def _zero_points(self, block: Array) -> Float[Array, "*outputs"]:
        return self._column(self.stack.zero_points, block).astype(jnp.float32).astype(jnp.bfloat16)

    def _column(self, part: Ref, block: Array | int) -> Shaped[Array, "*outputs"]:
        """A scalar, if a block has several rows."""
        first, block_rows = self.number * self.tiling.outputs, self.stack.block[0]
        if block_rows > 1:
            return part[self.matrix, mosaic.divide(first, block_rows)[0], block]
        return mosaic.load_by_line(part.at[self.matrix, pl.ds(first, self.tiling.outputs), block])


def _kernel(tiling: _Tiling, interpret: bool, x: Ref, stack: Any, matrices: Ref | None, output: Ref) -> None:
    tile, number, split = map(lax.axis_index, ("tile", "slab", "split"))
    slab = _Slab(stack, 0 if matrices is None else matrices[tile], number, tiling)
    first = split * tiling.steps

    def multiply(total: Ref) -> Float32[Array, "outputs tokens"]:
        def add(index: tuple[Array], inputs: Ref, codes: Ref) -> None:
            for place, weights in enumerate(slab.dequantized(codes[...], first + index[0])):
                mosaic.accumulate(total, weights, inputs.at[place].transpose((1, 0)), interpret=interpret)
            plgpu.wgmma_wait(0)  # the next step overwrites the registers

        specs = [
            plgpu.BlockSpec((x.shape[0], tiling.tokens, tiling.bytes), lambda step: (0, tile, first + step)),
            plgpu.BlockSpec((tiling.outputs, tiling.bytes), lambda step: (number, first + step)),
        ]
        pipeline = plgpu.emit_pipeline(add, grid=(tiling.steps,), in_specs=specs, max_concurrent_steps=4)
        pipeline(x, stack.codes.at[slab.matrix])
        return total[...]

    def store(_: Any, block: Ref) -> None:
        sums = pl.run_scoped(multiply, plgpu.ACC((tiling.outputs, tiling.tokens), jnp.float32))
        mosaic.store_transposed(block, slab.scaled(sums).astype(block.dtype))

    @pl.when(slab.matrix >= 0)
    def _if_it_holds_tokens() -> None:
        output_spec = plgpu.BlockSpec((tiling.tokens, tiling.outputs), lambda _: (tile, number))
        plgpu.emit_pipeline(store, grid=(1,), out_specs=[output_spec])(output.at[split])
