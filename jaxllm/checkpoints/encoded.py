"""An MXFP4 or FP8 checkpoint, seen in two ways: as the wide tensors that it stands for, and as it is stored."""

import numpy as np

from checkpoints_convert.blocks import Index
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import DTYPES, FLOATS, Weights
from jaxllm.checkpoints.encoded_matrix import EncodedMatrix
from jaxllm.checkpoints.mapping import encoded_mapping, encoded_names, tensor_mapping
from jaxllm.families.description import Description
from jaxllm.spec.encoding import MXFP4_BLOCK_BYTES, Encoding


class Decoded(Weights):
    """It reads like a checkpoint that is not encoded. MXFP4 reads as BF16 and FP8 as float32, so nothing is rounded."""

    def __init__(self, stored: Weights, description: Description, where: object, *, strict: bool = True) -> None:
        assert description.encoding
        self._stored, self._encoding = stored, description.encoding
        self._wide = _wide_tensors(stored.tensors, self._encoding)
        parts = {part for name in self._wide for part in encoded_names(name, self._encoding)}
        others = {name: info for name, info in stored.tensors.items() if name not in parts}
        for name, info in others.items():
            if strict and info.dtype not in FLOATS:  # only a carried one can be
                raise CheckpointError(f"{where}: tensor {name} is {info.dtype}, and has no scales that fit it.")
        super().__init__(tensor_mapping(description), description.carried, others | self._wide, where, strict=strict)
        self.as_stored = stored

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf.tensors[0] in self._wide:
            return super().read_leaf(leaf, index, dtype)
        return self._stored.read_leaf(leaf, index, dtype)

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        if name not in self._wide:
            return self._stored.read_tensor(name, index)
        matrix, dtype = EncodedMatrix.of_tensor(self._stored, name, self._encoding), DTYPES[self._wide[name].dtype]
        if self._encoding.is_mxfp4:
            return matrix.widened((*index[:-2], index[-1], index[-2]), dtype).swapaxes(-1, -2)
        return matrix.widened(index, dtype)


class AsStored(Weights):
    """`wide`, with the codes and the scales of each encoded tensor in its place. The others may have been changed."""

    def __init__(self, wide: Weights, description: Description) -> None:
        assert wide.as_stored and description.encoding
        self._readers: dict[str, Weights] = {}
        for name in wide.tensors:
            parts = encoded_names(name, description.encoding)
            is_encoded = all(part in wide.as_stored.tensors for part in parts)
            self._readers |= dict.fromkeys(parts, wide.as_stored) if is_encoded else {name: wide}
        tensors = {name: reader.tensors[name] for name, reader in self._readers.items()}
        super().__init__(encoded_mapping(description), ".*", tensors, "The checkpoint")

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        return self._readers[name].read_tensor(name, index)


def _wide_tensors(stored: dict[str, TensorInfo], encoding: Encoding) -> dict[str, TensorInfo]:
    """The tensors that have both codes and scales, in dtypes and shapes that fit each other."""
    found = {}
    for name in (stored_name.removesuffix("_blocks") for stored_name in stored):
        codes, scales = map(stored.get, encoded_names(name, encoding))
        if codes and scales and (wide := _wide_tensor(codes, scales, encoding)):
            found[name] = wide
    return found


def _wide_tensor(codes: TensorInfo, scales: TensorInfo, encoding: Encoding) -> TensorInfo | None:
    if min(len(codes.shape), len(scales.shape)) < 2:
        return None
    if encoding.is_mxfp4:
        *leading, outputs, blocks = scales.shape
        fits = codes.dtype == scales.dtype == "U8" and codes.shape == (*scales.shape, MXFP4_BLOCK_BYTES)
        return TensorInfo("BF16", (*leading, blocks * encoding.block[1], outputs)) if fits else None
    fits = codes.dtype == "F8_E4M3" and scales.dtype in FLOATS and scales.shape == encoding.blocks_in(codes.shape)
    return TensorInfo("F32", codes.shape) if fits else None
