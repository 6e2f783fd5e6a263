"""Reading the weights of a training run: a step's own, or its adapters merged into their base."""

import hashlib

import numpy as np
from etils.epath import Path

from checkpoints_convert.blocks import Index
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights
from checkpoints_convert.orbax_io import read_array
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.families.description import Description
from jaxllm.shapes import LORA_A, LORA_B, Lora

_WIDE = np.dtype(np.float32)


class MergedWeights(Weights):
    """`base`, with `scale * b @ a` added as each block is read. The sums are float32, so nothing is rounded away."""

    def __init__(self, base: Weights, description: Description, lora: Lora, folder: Path) -> None:
        layouts, leaves = lora.layouts(description.spec), tensor_mapping(description)
        factors = {PREFIX + path: read_array(folder, Leaf(PREFIX + path, x.shape, ())) for path, x in layouts.items()}
        self._base, self._scale = base, lora.scale
        self._factors = {
            leaf: (factors[leaf.path + LORA_A], factors[leaf.path + LORA_B])
            for leaf in leaves
            if leaf.path + LORA_A in factors
        }
        wide = {name: TensorInfo("F32", base.tensors[name].shape) for leaf in self._factors for name in leaf.tensors}
        super().__init__(leaves, description.carried, base.tensors | wide, folder)

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self.leaves:  # the same tensors, stacked another way
            return super().read_leaf(leaf, index, dtype)
        if leaf not in self._factors:
            return self._base.read_leaf(leaf, index, dtype)
        (a, b), (layers, rows, columns) = self._factors[leaf], index
        change = self._scale * b[layers, rows] @ a[layers, :, columns]
        return (self._base.read_leaf(leaf, index, _WIDE) + change).astype(dtype)


def fingerprint(weights: Weights) -> str:
    """Of a row of every matrix in the blocks. It tells bases apart, and is the same in either format."""
    digest = hashlib.sha256()
    for leaf in weights.leaves:
        if leaf.stacked and len(leaf.shape) == 3:
            digest.update(weights.read_leaf(leaf, (slice(0, 1), slice(0, 1), slice(0, leaf.shape[2])), _WIDE).tobytes())
    return digest.hexdigest()
