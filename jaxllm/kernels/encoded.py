"""Matrices held as MXFP4 or block FP8, and the two products that read one without widening it first."""

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Shaped, UInt8, UInt32

from jaxllm.errors import JaxLLMError
from jaxllm.kernels.blockwise import product

HOW_TO_EDIT = "Put an array in its place, or edit the wide copy that `jaxllm convert --dtype` makes."
_HALF_TO_FP4 = 2.0**14  # a code's bits, placed in a float16, give its value divided by this


class Encoded(NamedTuple):
    """The matrix is its codes' values, each times the scale of its block. Every block is whole.

    MXFP4 has two codes in a byte, the lower half first, and its scales are exponents. FP8 has float32 scales.
    Its codes are bytes too, or a user's arithmetic on every float of a model would take them for weights. XLA's CPU
    compiler would also widen a whole stack of FP8 to slice it.
    """

    codes: UInt8[Any, "*stack outputs bytes"]
    scales: Shaped[Any, "*stack output_blocks input_blocks"]

    def _refuse_arithmetic(self, _: object) -> NoReturn:
        raise JaxLLMError(f"This weight is codes and scales, and takes no arithmetic. {HOW_TO_EDIT}")

    __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse_arithmetic  # type: ignore[misc]

    @property
    def is_mxfp4(self) -> bool:
        return bool(self.scales.dtype == jnp.uint8)

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.codes.shape[:-1], self.codes.shape[-1] * (2 if self.is_mxfp4 else 1))

    @property
    def block(self) -> tuple[int, int]:
        return self.shape[-2] // self.scales.shape[-2], self.shape[-1] // self.scales.shape[-1]

    def unscaled(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        """The codes' own values, which BF16 holds exactly."""
        if not self.is_mxfp4:
            return self.codes.view(jnp.float8_e4m3fn).astype(dtype)
        codes = self.codes[..., None].astype(jnp.uint32) >> jnp.array([0, 4], jnp.uint32)
        return (_from_half(_as_halves(codes)) * _HALF_TO_FP4).reshape(self.shape).astype(dtype)

    def row_scales(self) -> Float32[Array, "*stack outputs input_blocks"]:
        scales = _powers_of_two(self.scales) if self.is_mxfp4 else self.scales
        return scales.repeat(self.block[0], axis=-2)

    def widened(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        return (self.unscaled(jnp.float32) * self.row_scales().repeat(self.block[1], axis=-1)).astype(dtype)

    def with_scales_of_shape(self, shape: tuple[int, ...]) -> "Encoded":
        """The same matrix in the blocks of another mesh. Each of those lies within one stored block, as ours do."""
        scales = self.scales
        for axis in (-2, -1):
            if scales.shape[axis] != shape[axis]:
                scales = scales.take(jnp.arange(shape[axis]) * scales.shape[axis] // shape[axis], axis=axis)
        return Encoded(self.codes, scales)


def product_by_blocks(x: Float[Array, "rows inputs"], matrix: Encoded) -> Float32[Array, "rows outputs"]:
    """`x @ matrix.T`, as a matmul for each run of inputs that shares its scales. It suits a few rows."""
    blocks = matrix.scales.shape[-1]
    unscaled = matrix.unscaled(x.dtype).reshape(matrix.shape[0], blocks, -1)
    parts = product("rbi,obi->bro", x.reshape(len(x), blocks, -1), unscaled)
    return (parts * matrix.row_scales().T[:, None]).sum(axis=0)


def product_as_sum(
    x: Float32[Array, "*batch 1 inputs"], stack: Encoded, pick: Callable[[Array], Array]
) -> Float32[Array, "*batch outputs"]:
    """Each row of `x` times a matrix of its own, transposed. `pick` gathers those from each array of the stack.

    A GPU runs it as one kernel, which decodes as it reads.
    """
    matrices = Encoded(pick(stack.codes), pick(stack.scales))
    if not stack.is_mxfp4 or stack.block[1] % 8:
        return (x * matrices.widened(jnp.float32)).sum(axis=-1)
    # Decoding bounds the speed. So a word's eight codes are read at once, decoded in pairs, and scaled once.
    # If the bytes became words only after the gather, XLA would copy them.
    words = pick(lax.bitcast_convert_type(stack.codes.reshape(*stack.shape[:-1], -1, 4), jnp.uint32))
    total = jnp.float32(0)
    for place in range(4):
        halves = _as_halves(words >> 4 * place)
        total += _from_half(halves) * x[..., place::8]
        total += _from_half(halves >> 16) * x[..., place + 4 :: 8]
    return (total * matrices.row_scales().repeat(stack.block[1] // 8, axis=-1)).sum(axis=-1) * _HALF_TO_FP4


def _as_halves(words: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """The code at the bottom of each half of a word becomes a float16, whose sign and subnormals work alike."""
    return (words & 0x00070007) << 9 | (words & 0x00080008) << 12


def _from_half(words: UInt32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    return lax.bitcast_convert_type(words.astype(jnp.uint16), jnp.float16).astype(jnp.float32)


def _powers_of_two(exponents: UInt8[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """An exponent of 255 stands for NaN. One of 0 gives zero, as XLA makes of any number that small."""
    powers = lax.bitcast_convert_type(exponents.astype(jnp.uint32) << 23, jnp.float32)
    return jnp.where(exponents == 255, jnp.nan, powers)
