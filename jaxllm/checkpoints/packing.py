"""The tensors that stand for a quantized matrix under each convention, and how each holds one of its form's arrays."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import numpy as np

from checkpoints_convert.blocks import Index, Shape, index_shape
from checkpoints_convert.errors import CheckpointError
from jaxllm.spec.forms import WHOLE, Form, Int4Form, Nvfp4Form
from jaxllm.spec.schemes import Scheme

Read = Callable[[Index], np.ndarray]


class Packing:
    """How a tensor holds an array of [..., rows, columns]. This one holds it as it is."""

    row_axis: int | None = -2  # of the tensor, unless it packs several rows together

    def packed_shape(self, shape: Shape) -> Shape:
        return shape

    def unpacked_shape(self, shape: Shape) -> Shape:
        """Only codes are asked, since they give the shape of a matrix that no config describes."""
        return shape

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        return tensor(index)

    def pack(self, array: Read, index: Index) -> np.ndarray:
        return array(index)


class _Vector(Packing):
    """It leaves out the axis of the array's one column."""

    row_axis = -1

    def packed_shape(self, shape: Shape) -> Shape:
        return shape[:-1]

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        return tensor(index[:-1])[..., None]

    def pack(self, array: Read, index: Index) -> np.ndarray:
        return array((*index, slice(0, 1)))[..., 0]


class _Runs(Packing):
    """Each 16 bytes of a row lie along an axis of their own."""

    row_axis = -3

    def packed_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // 16, 16)

    def unpacked_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], shape[-2] * 16)

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        runs, within = covering(index[-1], 16)
        whole = tensor((*index[:-1], runs, slice(0, 16)))
        return whole.reshape(*whole.shape[:-2], -1)[..., within]

    def pack(self, array: Read, index: Index) -> np.ndarray:
        *outer, runs, within = index
        flat = array((*outer, _times(runs, 16)))
        return flat.reshape(*flat.shape[:-1], -1, 16)[..., within]


class _Words(Packing):
    """Four bytes of a row are an int32."""

    def packed_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // 4)

    def unpacked_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] * 4)

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        words, within = covering(index[-1], 4)
        return np.ascontiguousarray(tensor((*index[:-1], words))).view(np.uint8)[..., within]

    def pack(self, array: Read, index: Index) -> np.ndarray:
        return np.ascontiguousarray(array((*index[:-1], _times(index[-1], 4)))).view(np.int32)


class _WordsOfInt8(_Words):
    """A byte is its value plus 128."""

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        return super().unpack(tensor, index) ^ 0x80

    def pack(self, array: Read, index: Index) -> np.ndarray:
        return super().pack(lambda own: array(own).view(np.uint8) ^ 0x80, index)


class _BytePerCode(Packing):
    """Each value of four bits is an int8."""

    def packed_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] * 2)

    def unpacked_shape(self, shape: Shape) -> Shape:
        return (*shape[:-1], shape[-1] // 2)

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        values = tensor((*index[:-1], _times(index[-1], 2)))
        if values.min() < -8 or values.max() > 7:
            raise CheckpointError("config.json says that the weights have 4 bits, and some are outside -8 to 7.")
        return _two_to_a_byte(values)

    def pack(self, array: Read, index: Index) -> np.ndarray:
        pairs, within = covering(index[-1], 2)
        return _one_to_a_byte(array((*index[:-1], pairs)))[..., within]


class _WordsOfRows(Packing):
    """The four-bit values of eight rows are an int32. The last one is filled up with zero bits."""

    row_axis = None

    def packed_shape(self, shape: Shape) -> Shape:
        return (*shape[:-2], -(-shape[-2] // 8), shape[-1])

    def unpack(self, tensor: Read, index: Index) -> np.ndarray:
        words, within = covering(index[-2], 8)
        by_column = np.ascontiguousarray(tensor((*index[:-2], words, index[-1])).mT)
        return _one_to_a_byte(by_column.view(np.uint8)).mT[..., within, :]

    def pack(self, array: Read, index: Index) -> np.ndarray:
        *stack, words, columns = index_shape(index)
        values = array((*index[:-2], _times(index[-2], 8), index[-1])).mT
        by_column = np.full((*stack, columns, 8 * words), -8, np.int8)
        by_column[..., : values.shape[-1]] = values
        return _two_to_a_byte(by_column).view(np.int32).mT


class Part(NamedTuple):
    """One tensor of a quantized matrix."""

    suffix: str  # to the matrix's name
    dtypes: tuple[str, ...] = ()  # by default, any float
    packing: Packing = Packing()
    size: int | None = None  # of a vector that is none of the form's arrays, and that only travels along
    is_sibling: bool = False  # whether the suffix takes the place of "weight"

    def shape_for(self, array: Shape) -> Shape:
        return (*array[:-2], self.size) if self.size else self.packing.packed_shape(array)

    def name_for(self, matrix: str) -> str:
        return (matrix.removesuffix("weight") if self.is_sibling else matrix) + self.suffix


@cache
def parts_for(scheme: Scheme) -> dict[str, Part]:
    """By the names of the form's arrays, for those that hold one."""
    form, convention, of_inputs = scheme
    if convention == "jaxllm":  # these names exist only while the checkpoint is open
        return {"codes": Part(".values", ("I8",)), "scales": Part(".scales", ("F32",), _Vector())}
    if convention == "gpt-oss":
        return {"codes": Part("_blocks", ("U8",), _Runs()), "scales": Part("_scales", ("U8",))}
    if convention == "deepseek":
        return {"codes": Part("", ("F8_E4M3",)), "scales": Part("_scale_inv")}
    parts = _parts_of_weights(form, is_packed=convention == "packed")
    for name in of_inputs:
        parts[name] = Part(name, ("I8",) if name == "input_zero_point" else (), size=1, is_sibling=True)
    return parts


def is_shared_out(scheme: Scheme, part: str) -> bool:
    """Whether its tensor has a row for each output. Each share of a fused matrix has the whole of any other."""
    own = parts_for(scheme)[part]
    return not own.size and own.packing.row_axis is not None and scheme.form.block_of(part)[0] == 1


def _parts_of_weights(form: Form, *, is_packed: bool) -> dict[str, Part]:
    """In compressed-tensors."""
    if isinstance(form, Nvfp4Form):
        return {
            "codes": Part("_packed", ("U8",)),
            "scales": Part("_scale", ("F8_E4M3",)),
            "global_scale": Part("_global_scale", packing=_Vector()),
        }
    scales = Part("_scale", packing=_Vector() if form.block == (WHOLE, WHOLE) else Packing())
    is_int4 = isinstance(form, Int4Form)
    if not (is_packed or is_int4):
        return {"codes": Part("", ("I8" if form.code_dtype == "int8" else "F8_E4M3",)), "scales": scales}
    if is_packed:
        words = _Words() if is_int4 else _WordsOfInt8()
        parts = {"codes": Part("_packed", ("I32",), words), "shape": Part("_shape", ("I64", "I32"), size=2)}
        zero_points = Part("_zero_point", ("I32",), _WordsOfRows())
    else:
        parts = {"codes": Part("", ("I8",), _BytePerCode())}
        zero_points = Part("_zero_point", ("I8",))
    return parts | {"scales": scales} | ({"zero_points": zero_points} if form.has_zero_points else {})


def covering(part: slice, size: int) -> tuple[slice, slice]:
    """The runs of `size` that hold a part of an axis, and where the part lies within those."""
    runs = slice(part.start // size, -(-part.stop // size))
    return runs, slice(part.start - runs.start * size, part.stop - runs.start * size)


def _times(part: slice, factor: int) -> slice:
    return slice(part.start * factor, part.stop * factor)


def _two_to_a_byte(values: np.ndarray) -> np.ndarray:
    codes = (values + 8).view(np.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4


def _one_to_a_byte(codes: np.ndarray) -> np.ndarray:
    return np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1).view(np.int8) - 8
