"""Reading any part of an MXFP4 or FP8 matrix on the host: as codes, as scales, or exactly widened."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import ml_dtypes
import numpy as np

from checkpoints_convert.blocks import Index, blocks_of, index_shape
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.mapping import encoded_leaves, encoded_names
from jaxllm.spec.encoding import MXFP4_BLOCK_BYTES, Encoding

Read = Callable[[Index], np.ndarray]
_BYTES = np.arange(256, dtype=np.uint8)
# For each byte, the values of the codes in it.
_VALUES = {
    "FP8": _BYTES[:, None].view(ml_dtypes.float8_e4m3fn).astype(np.float32),
    "MXFP4": np.stack([_BYTES & 15, _BYTES >> 4], axis=1).view(ml_dtypes.float4_e2m1fn).astype(np.float32),
}
_WIDENED_AT_ONCE = 2**21


class EncodedMatrix(NamedTuple):
    """A matrix of [outputs, inputs], or a stack of them."""

    encoding: Encoding
    codes: Read  # its last axis counts bytes
    scales: Read

    @classmethod
    def of_tensor(cls, stored: Weights, name: str, encoding: Encoding) -> "EncodedMatrix":
        """`name` is that of the tensor in a checkpoint that is not encoded."""
        codes, scales = encoded_names(name, encoding)
        return cls._as_stored(encoding, partial(stored.read_tensor, codes), partial(stored.read_tensor, scales))

    @classmethod
    def of_leaf(cls, stored: Weights, leaf: Leaf, encoding: Encoding) -> "EncodedMatrix":
        def reader(part: Leaf) -> Read:
            dtype = stored.dtype(part)
            return lambda index: stored.read_leaf(part, index, dtype)

        codes, scales = encoded_leaves(leaf, encoding)
        return cls._as_stored(encoding, reader(codes), reader(scales))

    @classmethod
    def _as_stored(cls, encoding: Encoding, codes: Read, scales: Read) -> "EncodedMatrix":
        if not encoding.is_mxfp4:
            return cls(encoding, codes, scales)

        def flat_codes(index: Index) -> np.ndarray:
            blocks, within = _covering(index[-1], MXFP4_BLOCK_BYTES)
            whole = codes((*index[:-1], blocks, slice(0, MXFP4_BLOCK_BYTES)))
            return whole.reshape(*whole.shape[:-2], -1)[..., within]

        return cls(encoding, flat_codes, scales)

    def stored_codes(self, index: Index) -> np.ndarray:
        """A part of the codes, in the shape that a checkpoint gives them."""
        if not self.encoding.is_mxfp4:
            return self.codes(index)
        *outer, blocks, within = index
        flat = self.codes((*outer, slice(blocks.start * MXFP4_BLOCK_BYTES, blocks.stop * MXFP4_BLOCK_BYTES)))
        return flat.reshape(*flat.shape[:-1], -1, MXFP4_BLOCK_BYTES)[..., within]

    def scales_in_blocks(self, block: tuple[int, int], index: Index) -> np.ndarray:
        """A part of the scales that blocks of another size have. Each takes the scale of its first value."""
        sizes = zip(index[-2:], block, self.encoding.block, strict=True)
        rows, columns = (np.arange(part.start, part.stop) * size // own for part, size, own in sizes)
        read = self.scales((*index[:-2], slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)))
        if block == self.encoding.block:
            return read
        return read.take(rows - rows[0], axis=-2).take(columns - columns[0], axis=-1)

    def widened(self, index: Index, dtype: np.dtype) -> np.ndarray:
        """The products are float32, which holds those of MXFP4 exactly and defines those of FP8."""
        result = np.empty(index_shape(index), dtype)
        for within, own in blocks_of(index, _WIDENED_AT_ONCE):
            covering, wanted = _covering(own[-1], self.encoding.codes_a_byte)
            codes = self.codes((*own[:-1], covering)).view(np.uint8)
            values = _VALUES[self.encoding.name].take(codes, axis=0).reshape(*codes.shape[:-1], -1)[..., wanted]
            with np.errstate(over="ignore", invalid="ignore"):
                result[within] = values * self._factors(own)
        return result

    def _factors(self, index: Index) -> np.ndarray:
        """The scale of each value."""
        width = self.encoding.block[1]
        blocks, wanted = _covering(index[-1], width)
        scales = self.scales_in_blocks((1, width), (*index[:-1], blocks))
        if self.encoding.is_mxfp4:
            scales = scales.view(ml_dtypes.float8_e8m0fnu)
        return scales.astype(np.float32).repeat(width, axis=-1)[..., wanted]


def _covering(part: slice, size: int) -> tuple[slice, slice]:
    """The runs of `size` that hold a part of an axis, and where the part lies within those."""
    runs = slice(part.start // size, -(-part.stop // size))
    return runs, slice(part.start - runs.start * size, part.stop - runs.start * size)
