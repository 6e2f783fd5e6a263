"""Any block of a leaf can be read from tensors, and any block of a tensor from leaves. NumPy's slicing is the judge."""

import numpy as np
import pytest

from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights
from checkpoints_convert.views import View

F32 = np.dtype(np.float32)


class FromTensors(Weights):
    def read_tensor(self, name, index):
        return self.arrays[name][index]


class FromLeaves(Weights):
    def read_leaf(self, leaf, index, dtype):
        return self.arrays[leaf][index]


def random_layout(rng):
    """Tensors by name, and the arrays of the leaves that share them out."""
    stacked = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    shape = rng.integers(1, 5, rng.integers(1, 5)).tolist()
    axis, count = -int(rng.integers(1, len(shape) + 1)), int(rng.integers(1, 4))
    if rng.integers(2):
        shape[axis] *= count
        shares = [slice(start, None, count) for start in range(count)]
    else:
        ends = np.cumsum([0, *rng.integers(1, 4, count)]).tolist()
        shape[axis] = ends[-1]
        shares = [slice(ends[n], ends[n + 1], 1) for n in range(count)]
    transposed = len(shape) > 1 and bool(rng.integers(2))

    whole = rng.standard_normal((*stacked, *shape), np.float32)
    stored = whole.swapaxes(-1, -2) if transposed else whole
    tensors = {f"tensor{entry}": stored[entry] for entry in np.ndindex(stacked)}
    leaves = {}
    for share in shares:
        array = np.moveaxis(np.moveaxis(whole, axis, 0)[share], 0, axis)
        view = View(axis, share.start, share.step, transposed)
        leaves[Leaf(f"leaf{share.start}", array.shape, tuple(tensors), len(stacked), view)] = array
    return tensors, leaves


def blocks(rng, shape):
    yield tuple(slice(0, size) for size in shape)
    for _ in range(3):
        yield tuple(slice(*sorted(rng.choice(size + 1, 2, replace=False).tolist())) for size in shape)


@pytest.mark.parametrize("source", [FromTensors, FromLeaves])
def test_every_block_reads_alike_in_both_directions(source):
    rng = np.random.default_rng(0)
    for _ in range(150):
        tensors, leaves = random_layout(rng)
        infos = {name: TensorInfo("F32", tensor.shape) for name, tensor in tensors.items()}
        weights = source(list(leaves), "", infos, "The layout")  # which checks the shapes that the leaves imply
        weights.arrays = tensors | leaves
        for leaf, array in leaves.items():
            for index in blocks(rng, array.shape):
                np.testing.assert_array_equal(weights.read_leaf(leaf, index, F32), array[index], strict=True)
        for name, tensor in tensors.items():
            for index in blocks(rng, tensor.shape):
                np.testing.assert_array_equal(weights.read_tensor(name, index), tensor[index], strict=True)


@pytest.mark.parametrize("shape", [(), (0,), (0, 3), (3, 0)])
@pytest.mark.parametrize("source", [FromTensors, FromLeaves])
def test_a_carried_tensor_may_be_a_scalar_or_empty(source, shape):
    tensor, whole = np.full(shape, 7, F32), tuple(slice(0, size) for size in shape)
    weights = source([], ".*", {"odd": TensorInfo("F32", shape)}, "The layout")
    weights.arrays = {"odd": tensor, weights.leaves[0]: tensor}
    for read in (weights.read_tensor("odd", whole), weights.read_leaf(weights.leaves[0], whole, F32)):
        np.testing.assert_array_equal(read, tensor, strict=True)
