"""Reading any part of a quantized matrix on the host: as its form's arrays, or as its exact weights."""

from collections.abc import Mapping
from functools import cache
from typing import NamedTuple

import numpy as np

from checkpoints_convert.blocks import Index, blocks_of, index_shape
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.packing import Read, covering
from jaxllm.errors import JaxLLMError
from jaxllm.spec.forms import Block, Form

_FLOAT32 = np.dtype(np.float32)
_BLOCK_VALUES = 2**20  # in float32 at a time
_SEARCHED_VALUES = 2**17  # the same, where several passes should find them in the cache


class Grid(NamedTuple):
    """An array with an entry for each block of a matrix."""

    read: Read
    block: Block
    first_row: int = 0  # where the matrix begins, if the array is that of a larger, fused one

    def in_blocks(self, block: Block, index: Index) -> np.ndarray:
        """A part of the array that blocks of another size have. Each takes the entry of its first weight."""
        if block == self.block and not self.first_row:
            return self.read(index)
        *stack, rows, columns = index
        own_rows = (np.arange(rows.start, rows.stop) * block[0] + self.first_row) // self.block[0]
        own_columns = np.arange(columns.start, columns.stop) * block[1] // self.block[1]
        read = self.read((*stack, *(slice(int(own[0]), int(own[-1]) + 1) for own in (own_rows, own_columns))))
        return read.take(own_rows - own_rows[0], axis=-2).take(own_columns - own_columns[0], axis=-1)


class Matrix(NamedTuple):
    """A matrix of [outputs, inputs], or a stack of them. It may be stored, on the devices, or made as it is read."""

    form: Form
    parts: Mapping[str, Grid]

    def dequantized(self, index: Index, dtype: np.dtype) -> np.ndarray:
        """The arithmetic is float32, which defines the weights."""
        result, table = np.empty(index_shape(index), dtype), _values_by_byte(self.form)
        for within, own in blocks_of(index, _BLOCK_VALUES):
            of_bytes, wanted = covering(own[-1], self.form.codes_a_byte)
            codes = self.parts["codes"].read((*own[:-1], of_bytes)).view(np.uint8)
            values = table.take(codes, axis=0).reshape(*codes.shape[:-1], -1)[..., wanted]
            with np.errstate(all="ignore"):
                result[within] = self._scaled(values, own)
        return result

    def _scaled(self, values: np.ndarray, index: Index) -> np.ndarray:
        width = self.parts["scales"].block[1]
        blocks, wanted = covering(index[-1], width)
        others = (item for item in self.parts.items() if item[0] != "codes")
        by_row = {name: grid.in_blocks((1, width), (*index[:-1], blocks)) for name, grid in others}

        def for_each_weight(array: np.ndarray) -> np.ndarray:
            return array if array.shape[-1] == 1 else array.repeat(width, axis=-1)[..., wanted]

        if "zero_points" in by_row:
            values -= for_each_weight(by_row.pop("zero_points"))
        return values * for_each_weight(self.form.factors(**by_row))


def quantized_as_read(weights: Weights, leaf: Leaf, form: Form) -> Matrix:
    """The nearest matrix in a form whose blocks lie within a row. Only a few rows are ever in float32."""
    width = min(form.block[1], leaf.shape[-1])
    # The codes need the scales too, and so does each device or chunk that has a part of a block.
    kept = np.empty(form.shape_of("scales", leaf.shape), form.scale_dtype)
    is_kept = np.zeros(kept.shape, bool)

    def pieces(index: Index) -> list[tuple[Index, Index]]:
        """Of an index of the scales."""
        return list(blocks_of(index, max(_SEARCHED_VALUES // width, index_shape(index)[-1])))

    def weights_of(index: Index) -> np.ndarray:
        return weights.read_leaf(leaf, (*index[:-1], slice(index[-1].start * width, index[-1].stop * width)), _FLOAT32)

    def scales_of(index: Index, x: np.ndarray | None = None) -> np.ndarray:
        if not is_kept[index].all():
            x = weights_of(index) if x is None else x
            if not np.isfinite(x).all():
                place = np.argwhere(~np.isfinite(x))[0] + [part.start for part in index]
                name = leaf.tensor_at(tuple(place[: leaf.stacked]))
                raise JaxLLMError(f"Tensor {name} holds NaN or infinity, so it cannot be quantized.")
            kept[index] = form.scales_for(x)
            is_kept[index] = True
        return kept[index]

    def scales(index: Index) -> np.ndarray:
        for _, own in reversed(pieces(index)):  # another thread is making the codes, from the first rows on
            scales_of(own)
        return kept[index]

    def codes(index: Index) -> np.ndarray:
        result = np.empty(index_shape(index), form.code_dtype)
        blocks, wanted = covering(index[-1], width // form.codes_a_byte)
        for within, own in pieces((*index[:-1], blocks)):
            x = weights_of(own)
            result[within[:-1]] = form.codes(x, scales_of(own, x))[..., wanted]
        return result

    return Matrix(form, {"codes": Grid(codes, form.block_of("codes")), "scales": Grid(scales, form.block)})


@cache
def _values_by_byte(form: Form) -> np.ndarray:
    return np.asarray(form.values(np.arange(256, dtype=np.uint8)[:, None].view(form.code_dtype), _FLOAT32))
