"""Giving a placed model its values. Each goes straight to its shards, and is never whole on one device."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.quantized import Narrowed, stored_leaves
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import named_parameters
from jaxllm.model.vision import VisionTower

_READERS = 4  # the host holds one shard for each
Bounds = tuple[tuple[int, ...], ...]


def fill_from(model: Decoder | VisionTower, weights: Weights, description: Any, only: str | None = None) -> None:
    """Reads the weights that a Description or a Tower names, or `only` the one at that path.

    The model's layers may be stacked otherwise than the checkpoint's.
    """
    description, parameters = replace(description, spec=model.spec), named_parameters(model)
    wanted = {path: leaf for path, leaf in leaves_by_path(description).items() if only in (None, path)}
    paths, leaves = list(wanted), list(wanted.values())
    empties, structure = jax.tree.flatten([parameters[path].get_value() for path in paths])
    if model.storage.int8_weights:
        weights, leaves = Narrowed(weights, description), stored_leaves(description)

    def read_shard(leaf: Leaf, dtype: np.dtype, bounds: Bounds, devices: list[jax.Device]) -> list[Array]:
        shard = weights.read_leaf(leaf, tuple(slice(start, stop) for start, stop, _ in bounds), dtype)
        return jax.block_until_ready([jax.device_put(shard, device) for device in devices])

    pool = ThreadPoolExecutor(_READERS)
    try:
        reads = []
        for leaf, empty in zip(leaves, empties, strict=True):
            holders = defaultdict(list)
            for device, index in empty.sharding.addressable_devices_indices_map(leaf.shape).items():
                holders[tuple(part.indices(size) for part, size in zip(index, leaf.shape, strict=True))].append(device)
            reads.append([pool.submit(read_shard, leaf, empty.dtype, *item) for item in holders.items()])
        with as_refusals("read the weights"):
            shards = [[shard for future in futures for shard in future.result()] for futures in reads]
    finally:
        pool.shutdown(cancel_futures=True)
    arrays = (
        jax.make_array_from_single_device_arrays(x.shape, x.sharding, own)
        for x, own in zip(empties, shards, strict=True)
    )
    for path, value in zip(paths, jax.tree.unflatten(structure, arrays), strict=True):
        parameters[path].set_value(value)
