"""Telling one model's weights from another's, whichever format holds them."""

import hashlib
import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from checkpoints_convert.blocks import Index, tiles
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.changes import MergedWeights

_WIDE = np.dtype(np.float32)
_TILE = (4096, 4096)  # of a matrix. Stored fingerprints depend on it.
_READERS = 4


def fingerprint(weights: Weights) -> str:
    """Of every value, since a fine-tune may change a single layer, expert or token."""
    if isinstance(weights, MergedWeights):  # whose sums round differently from one processor to another
        total = hashlib.sha256(fingerprint(weights.base).encode())
        for name, change in sorted(weights.changes.items()):
            total.update(name.encode())
            for array in change.arrays():
                total.update(b"" if array is None else np.ascontiguousarray(array, _WIDE).data)
        return total.hexdigest()

    def of_tile(leaf: Leaf, index: Index) -> bytes:
        return hashlib.sha256(np.ascontiguousarray(weights.read_leaf(leaf, index, _WIDE)).data).digest()

    digest = hashlib.sha256()
    with ThreadPoolExecutor(_READERS) as pool:
        for leaf in sorted(weights.leaves, key=lambda leaf: leaf.path):
            rank = len(leaf.shape)
            tile = ((1,) * rank + _TILE)[len(_TILE) :]
            digest.update(b"".join(pool.map(of_tile, itertools.repeat(leaf), tiles(leaf.shape, tile))))
    return digest.hexdigest()


def first_rows_fingerprint(weights: Weights) -> str:
    """What the first release stored. It covers one row of each matrix, in the first layer of each stack."""
    digest = hashlib.sha256()
    for leaf in weights.leaves:
        if leaf.stacked and len(leaf.shape) == 3:
            digest.update(weights.read_leaf(leaf, (slice(0, 1), slice(0, 1), slice(0, leaf.shape[2])), _WIDE).tobytes())
    return digest.hexdigest()
