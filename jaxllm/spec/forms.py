"""The forms that a quantized matrix can take, one class each. Their methods take NumPy's arrays and JAX's alike.

A weight is `(value of its code - zero point) * factor`. A block of the matrix shares a zero point and a factor.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, NamedTuple, cast

import ml_dtypes
import numpy as np
from jaxtyping import Float, Float32, Int32, Shaped, UInt32

WHOLE = 2**40  # a block's side that spans the matrix
Block = tuple[int, int]  # rows and columns
Shape = tuple[int, ...]
MatmulKernel = Literal["fp8", "int8", "dequant"]  # the last dequantizes a matrix as it reads, on Hopper
Codes = Shaped[Any, "*rows bytes"]
Values = Float[Any, "*rows inputs"]
Scales = Shaped[Any, "*blocks"]


class QuantizedInputs(NamedTuple):
    """An input is `(number - zero point) * scale`."""

    numbers: Shaped[Any, "*tokens inputs"]
    scales: Float32[Any, "*tokens 1"]
    zero_points: Int32[Any, "*tokens 1"] | None = None


@dataclass(frozen=True)
class Form(ABC):
    block: Block = (1, WHOLE)
    scale_dtype: str = "float32"
    has_zero_points: bool = False
    quantizes_inputs: bool = False  # whether each token's inputs take this form too, on a chip that multiplies in it

    name: ClassVar[str]
    largest: ClassVar[float]  # the size of the largest value that has both signs
    codes_a_byte: ClassVar[int] = 1  # the lower half of a byte comes first
    # As bytes, FP8 escapes a user's arithmetic on every float of a model. Nor does a CPU widen a stack to slice it.
    code_dtype: ClassVar[str] = "uint8"
    zero: ClassVar[int] = 0  # the byte whose values are zeros
    has_global_scale: ClassVar[bool] = False
    exact_dtype: ClassVar[str] = "F32"  # holds every weight
    unit: ClassVar[float] = 1  # what `short_floats` divides a value by

    @abstractmethod
    def values(self, codes: Codes, dtype: Any) -> Values:
        """The codes' own values, which BF16 holds exactly."""

    @abstractmethod
    def short_floats(self, codes: Codes) -> list[Float[Any, "*rows bytes"]]:
        """For each place in a byte, the values there over `unit`, in 16 bits. A GPU makes these without a slow cast."""

    def scales_for(self, x: Float32[Any, "*rows inputs"]) -> Scales:
        """Those that `codes` rounds these weights with. Only a form that `quantize` makes has the two."""
        raise NotImplementedError

    def codes(self, x: Float32[Any, "*rows inputs"], scales: Scales) -> Codes:
        raise NotImplementedError

    def factors(self, scales: Scales, global_scale: Scales | None = None) -> Float32[Any, "*blocks"]:
        return scales.astype(np.float32)

    def scales_near(self, factors: Float32[Any, "*blocks"]) -> Scales:
        """The inverse of `factors`, with a global scale of 1."""
        return factors.astype(self.scale_dtype)

    @property
    def matmul(self) -> MatmulKernel | None:
        """The kernel that multiplies quantized inputs by it, if it takes those."""
        return cast(MatmulKernel, self.name.lower()) if self.quantizes_inputs else None

    @property
    def has_plain_codes(self) -> bool:
        """Whether a kernel can take the codes for a matrix of numbers, and leave the scales to its results."""
        return self.codes_a_byte == 1 and self.block[1] == WHOLE

    @property
    def dtypes(self) -> dict[str, str]:
        """Of the arrays that make up a matrix, by their names."""
        dtypes = {"codes": self.code_dtype, "scales": self.scale_dtype}
        if self.has_zero_points:
            dtypes["zero_points"] = "int8"
        if self.has_global_scale:
            dtypes["global_scale"] = "float32"
        return dtypes

    @property
    def held_dtypes(self) -> dict[str, str]:
        """The same, with the arrays that devices derive from those."""
        return self.dtypes

    def block_of(self, part: str) -> Block:
        """The weights that share one entry of that array."""
        blocks = {"codes": (1, self.codes_a_byte), "global_scale": (WHOLE, WHOLE), "row_sums": (1, WHOLE)}
        return blocks.get(part, self.block)

    def shape_of(self, part: str, shape: Shape) -> Shape:
        """That array's shape in a matrix of `shape`. The blocks at its far edges may be short."""
        *stack, rows, columns = shape
        block_rows, block_columns = self.block_of(part)
        return (*stack, -(-rows // block_rows), -(-columns // block_columns))


class EightBitForm(Form):
    """A code is a number of a type that some chips multiply."""

    number_dtype: ClassVar[str]

    def numbers(self, codes: Codes) -> Shaped[Any, "*rows inputs"]:
        return codes.view(self.number_dtype)

    def values(self, codes: Codes, dtype: Any) -> Values:
        return self.numbers(codes).astype(dtype)

    def scales_for(self, x: Float32[Any, "*rows inputs"]) -> Float32[Any, "*rows 1"]:
        return abs(x).max(axis=-1, keepdims=True) / self.largest

    def codes(self, x: Float32[Any, "*rows inputs"], scales: Float32[Any, "*rows 1"]) -> Codes:
        return self._nearest(x / (scales + (scales == 0))).astype(self.number_dtype).view(self.code_dtype)

    def quantized_inputs(self, x: Float32[Any, "*tokens inputs"]) -> QuantizedInputs:
        scales = self.scales_for(x)
        return QuantizedInputs(self.numbers(self.codes(x, scales)), scales)

    @abstractmethod
    def _nearest(self, x: Values) -> Values:
        """What a cast would not do by itself."""


class Int8Form(EightBitForm):
    name = "INT8"
    largest = 127
    code_dtype = number_dtype = "int8"

    def short_floats(self, codes: Codes) -> list[Values]:
        return [codes.astype(ml_dtypes.bfloat16)]

    @property
    def held_dtypes(self) -> dict[str, str]:
        return self.dtypes | ({"row_sums": "int32"} if self.quantizes_inputs else {})

    def quantized_inputs(self, x: Float32[Any, "*tokens inputs"]) -> QuantizedInputs:
        """A token's outliers often have one sign, so a zero point nearly halves its scale."""
        lowest, highest = x.min(axis=-1, keepdims=True, initial=0), x.max(axis=-1, keepdims=True, initial=0)
        scales = (highest - lowest) / 255
        divisors = scales + (scales == 0)
        zero_points = -128 - (lowest / divisors).round()
        numbers = ((x / divisors).round() + zero_points).clip(-128, 127)
        return QuantizedInputs(numbers.astype(np.int8), scales, zero_points.astype(np.int32))

    def _nearest(self, x: Values) -> Values:
        return x.round()


class Fp8Form(EightBitForm):
    name = "FP8"
    largest = 448
    number_dtype = "float8_e4m3fn"
    unit = 2.0**8

    def short_floats(self, codes: Codes) -> list[Values]:
        """The same bits in a float16, whose sign and subnormals work alike. The code for NaN is not heeded."""
        return [((codes.view(np.int8).astype(np.int16) * 128) & ~0x4000).view(np.float16)]

    def _nearest(self, x: Values) -> Values:
        return x.clip(-self.largest, self.largest)  # a cast makes NaN of what is too large


class Int4Form(Form):
    """A code is its value plus 8."""

    name = "INT4"
    largest = 7
    codes_a_byte = 2
    zero = 0x88
    _PEAK_STEPS = (8, 7, 7.3, 7.6, 7.8, 8.2, 8.4, 8.7)  # how many steps from zero a block's largest weight may lie

    def scales_for(self, x: Float32[Any, "*rows inputs"]) -> Scales:
        """The best of a few for each block. Large weights count for more, since clipping those harms a model most."""
        xp = x.__array_namespace__()
        by_place = x.reshape(-1, self.block[1]).T.copy()  # NumPy is slow along a short last axis
        lowest, highest, sizes = by_place.min(axis=0), by_place.max(axis=0), abs(by_place)
        peaks = xp.where(highest > -lowest, highest, lowest)
        candidates, errors = [], []
        for steps in self._PEAK_STEPS:
            scales = (-peaks / steps).astype(self.scale_dtype)  # of either sign, so that the peak gets the code for -8
            factors = self.factors(scales)
            missed = self._nearest(by_place, factors) * factors - by_place
            candidates.append(scales)
            errors.append(xp.einsum("pb,pb,pb->b", missed, missed, sizes))
        best = xp.stack(errors).argmin(axis=0, keepdims=True)
        return xp.take_along_axis(xp.stack(candidates), best, axis=0).reshape(*x.shape[:-1], -1)

    def codes(self, x: Float32[Any, "*rows inputs"], scales: Scales) -> Codes:
        values = self._nearest(x.reshape(*scales.shape, -1), self.factors(scales)[..., None])
        codes = (values + 8).astype(np.uint8).reshape(x.shape)
        return codes[..., ::2] | codes[..., 1::2] << 4

    @staticmethod
    def _nearest(x: Values, factors: Values) -> Values:
        return (x / (factors + (factors == 0))).round().clip(-8, 7)

    def values(self, codes: Codes, dtype: Any) -> Values:
        return ((_halves_of_bytes(codes) & 15).astype(np.int32) - 8).astype(dtype)

    def short_floats(self, codes: Codes) -> list[Values]:
        """In the BF16 for 128, the lowest bit stands for 1."""
        pairs = codes.astype(np.uint16)
        return [((half & 15) | 0x4300).view(ml_dtypes.bfloat16) - 136 for half in (pairs, pairs >> 4)]


class Fp4Form(Form):
    """The codes are E2M1."""

    largest = 6
    codes_a_byte = 2
    unit = 2.0**14

    def values(self, codes: Codes, dtype: Any) -> Values:
        small, _ = self.as_float16(_halves_of_bytes(codes))
        return (small * self.unit).astype(dtype)

    def short_floats(self, codes: Codes) -> list[Values]:
        """The same bits in a float16, whose sign and subnormals work alike."""
        pairs = codes.astype(np.uint16)
        return [((half & 0x0E00) | (half * 8 & 0x8000)).view(np.float16) for half in (pairs * 512, pairs * 32)]

    @staticmethod
    def as_float16(words: UInt32[Any, "*shape"]) -> list[Float32[Any, "*shape"]]:
        """The code at the bottom of each half of a word, read as in `short_floats`."""
        bits = (words & 0x00070007) << 9 | (words & 0x00080008) << 12
        return [half.astype(np.uint16).view(np.float16).astype(np.float32) for half in (bits, bits >> 16)]


@dataclass(frozen=True)
class Mxfp4Form(Fp4Form):
    """A scale is the exponent of a power of two, plus 127. 255 stands for NaN."""

    block: Block = (1, 32)
    scale_dtype: str = "uint8"

    name = "MXFP4"
    exact_dtype = "BF16"

    def factors(self, scales: Scales, global_scale: Scales | None = None) -> Float32[Any, "*blocks"]:
        is_special = (scales == 0) | (scales == 255)  # a subnormal and NaN, which both have this bit of a fraction
        return (scales.astype(np.uint32) << 23 | is_special.astype(np.uint32) << 22).view(np.float32)

    def scales_near(self, factors: Float32[Any, "*blocks"]) -> Scales:
        return ((factors * 2**0.5).view(np.uint32) >> 23).astype(np.uint8)


@dataclass(frozen=True)
class Nvfp4Form(Fp4Form):
    """A scale is E4M3, and the matrix's global scale divides it."""

    block: Block = (1, 16)
    scale_dtype: str = "uint8"

    name = "NVFP4"
    has_global_scale = True

    def factors(self, scales: Scales, global_scale: Scales | None = None) -> Float32[Any, "*blocks"]:
        return scales.view(ml_dtypes.float8_e4m3fn).astype(np.float32) / global_scale

    def scales_near(self, factors: Float32[Any, "*blocks"]) -> Scales:
        return factors.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


INT8 = Int8Form()


def _halves_of_bytes(codes: Codes) -> UInt32[Any, "*rows inputs"]:
    """A word for each code, which has it in the lowest four bits."""
    return (codes[..., None].astype(np.uint32) >> np.array([0, 4], np.uint32)).reshape(*codes.shape[:-1], -1)
