"""Giving a placed model its values. Each goes straight to its shards, and is never whole on one device."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array

from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.changes import MergedWeights, update_of_leaf
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.packing import Read
from jaxllm.checkpoints.quantized import part_readers
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.devices.sharding import on_mesh
from jaxllm.kernels.low_rank import LowRank
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import named_parameters, sharding_of, shardings_like
from jaxllm.model.vision import VisionTower
from jaxllm.spec.lora import Update

_READERS = 4  # the host holds one shard for each
Bounds = tuple[tuple[int, ...], ...]


def fill_from(model: Decoder | VisionTower, weights: Weights, description: Any, only: str | None = None) -> None:
    """Reads the weights that a Description or a Tower names, or `only` the one at that path.

    The model's layers may be stacked otherwise than the checkpoint's. Adapters stay apart where a merge would round.
    """
    updates: dict[str, Update] = {}
    if isinstance(weights, MergedWeights) and not model.storage.merges_exactly(model.dtype.itemsize):
        with as_refusals("read the weights"):
            weights, updates = weights.apart()
    description, parameters = replace(description, spec=model.spec), named_parameters(model)
    wanted = {path: leaf for path, leaf in leaves_by_path(description).items() if only in (None, path)}
    declared = [parameters[path].get_value() for path in wanted]
    empties, structure = jax.tree.flatten([*map(without_derived, declared)])
    readers = [
        read for leaf, value in zip(wanted.values(), declared, strict=True) for read in readers_of(weights, leaf, value)
    ]

    def read_shard(read: Read, bounds: Bounds, devices: list[jax.Device]) -> list[Array]:
        shard = read(tuple(slice(start, stop) for start, stop, _ in bounds))
        return jax.block_until_ready([jax.device_put(shard, device) for device in devices])

    pool = ThreadPoolExecutor(_READERS)
    try:
        reads = []
        for read, empty in zip(readers, empties, strict=True):
            holders = defaultdict(list)
            for device, index in empty.sharding.addressable_devices_indices_map(empty.shape).items():
                holders[tuple(part.indices(size) for part, size in zip(index, empty.shape, strict=True))].append(device)
            reads.append([pool.submit(read_shard, read, *item) for item in holders.items()])
        with as_refusals("read the weights"):
            shards = [[shard for future in futures for shard in future.result()] for futures in reads]
    finally:
        pool.shutdown(cancel_futures=True)
    arrays = (
        jax.make_array_from_single_device_arrays(x.shape, x.sharding, own)
        for x, own in zip(empties, shards, strict=True)
    )
    for path, empty, value in zip(wanted, declared, jax.tree.unflatten(structure, arrays), strict=True):
        value = with_derived(value, empty)
        if update := update_of_leaf(wanted[path], updates):
            value = _with_adapter(value, update, model.dtype, sharding_of(parameters[path], model.backend.mesh))
        parameters[path].set_value(value)


def without_derived(empty: Any) -> Any:
    """A parameter with just the arrays that are read."""
    return replace(empty) if isinstance(empty, Quantized) else empty  # `replace` drops the row sums


def with_derived(value: Any, empty: Any) -> Any:
    """What was read for `empty`, with the arrays that the devices make of that."""
    if not isinstance(empty, Quantized) or empty.row_sums is None:
        return value
    with on_mesh(empty.row_sums.sharding.mesh):
        row_sums = _row_sums(value, empty.row_sums.sharding)
    return Quantized.holding(value.form, **value.parts, row_sums=row_sums, axes=value.axes)


@partial(jax.jit, static_argnums=1)
def _row_sums(matrix: Quantized, sharding: NamedSharding) -> Array:
    return jax.lax.with_sharding_constraint(matrix.with_row_sums().row_sums, sharding)


def _with_adapter(base: Any, update: Update, dtype: DTypeLike, of_matrix: NamedSharding) -> LowRank:
    def put(array: np.ndarray, sharding: NamedSharding) -> Array:
        return jax.make_array_from_callback(array.shape, sharding, array.__getitem__)

    adapted = LowRank(base, update.a.astype(dtype), update.b.astype(dtype), update.scales)
    return LowRank(base, *jax.tree.map(put, adapted.update, shardings_like(adapted, of_matrix).update))


def readers_of(weights: Weights, leaf: Leaf, empty: Any) -> list[Read]:
    """For each stored array of a parameter that has no values yet, a function that reads any part of it."""
    if isinstance(empty, Quantized):
        return part_readers(weights, leaf, empty.form, {name: empty.block_of(name) for name in empty.parts})
    return [lambda index: weights.read_leaf(leaf, index, empty.dtype)]
