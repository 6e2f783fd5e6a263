"""Reading the weights of a training run: a step's own, or its adapters merged into their base."""

import numpy as np
from etils.epath import Path

from checkpoints_convert.blocks import Index
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights
from checkpoints_convert.zarr_io import open_array, read_part
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.families.description import Description
from jaxllm.spec.lora import LORA_A, LORA_B, Adapted, Lora

_WIDE = np.dtype(np.float32)


class MergedWeights(Weights):
    """`base`, with `scale * b @ a` added as each block is read. The sums are float32, so nothing is rounded away."""

    def __init__(self, base: Weights, description: Description, lora: Lora, folder: Path) -> None:
        def read_factor(path: str, adapted: Adapted) -> np.ndarray:
            """A layer without an adapter gets zeros."""
            shape, place = declared[path].shape, folder / (PREFIX + path)
            whole = np.zeros((adapted.matrix.shape[0], *shape[1:]), _WIDE)
            whole[adapted.entries] = read_part(open_array(place, shape), place)
            return whole

        declared, leaves = lora.parameters(description.spec), tensor_mapping(description)
        by_path = {leaf.path.removeprefix(PREFIX): leaf for leaf in leaves}
        self.base, self.scale = base, lora.scale
        self.factors = {
            by_path[path]: (read_factor(path + LORA_A, adapted), read_factor(path + LORA_B, adapted))
            for path, adapted in lora.adapted(description.spec).items()
        }
        wide = {name: TensorInfo("F32", base.tensors[name].shape) for leaf in self.factors for name in leaf.tensors}
        tensors = base.tensors | wide
        if description.spec.head_rows is None:  # a spare head that differs would untie the merged model
            tensors.pop(description.model_tensors["head"], None)
        super().__init__(leaves, description.carried, tensors, folder)

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self.leaves:  # the same tensors, stacked another way
            return super().read_leaf(leaf, index, dtype)
        if leaf not in self.factors:
            return self.base.read_leaf(leaf, index, dtype)
        (a, b), (layers, rows, columns) = self.factors[leaf], index
        change = self.scale * b[layers, rows] @ a[layers, :, columns]
        return (self.base.read_leaf(leaf, index, _WIDE) + change).astype(dtype)
