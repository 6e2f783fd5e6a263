"""Giving a placed model its values. Each goes straight to its shards, and is never whole on one device."""

import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from checkpoints_convert.blocks import Shape
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.checkpoints.quantized import Narrowed, stored_leaves
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.kernels.int8 import Quantized, quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import named_parameters
from jaxllm.model.vision import VisionTower

_READERS = 4  # the host holds one shard for each
Bounds = tuple[tuple[int, ...], ...]


def fill_from(model: Decoder | VisionTower, weights: Weights, description: Any) -> None:
    """From a Description or a Tower. The model's layers may be stacked otherwise than the checkpoint's."""
    description, parameters = replace(description, spec=model.spec), named_parameters(model)
    leaves = tensor_mapping(description)
    paths = [leaf.path.removeprefix(PREFIX) for leaf in leaves]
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


def fill_randomly(model: Decoder | VisionTower, seed: int) -> None:
    """Values that depend on the seed, not on mesh or stacking. Gains vary too, or a missing one would not show."""
    for path, parameter in named_parameters(model).items():
        layout = model.spec.parameters[path]
        centre, radius = layout.init
        names = [path]
        if path.startswith("blocks."):
            _, place, name = path.split(".", 2)
            names = [f"{layer}.{name}" for layer in model.spec.stacks[int(place)].layers]
        entropy = np.array([[seed, zlib.crc32(name.encode())] for name in names], np.uint32)
        shardings = jax.tree.map(lambda empty: empty.sharding, parameter.get_value())
        parameter.set_value(_uniform(entropy, centre, radius, layout.shape, model.dtype, shardings))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _uniform(
    entropy: UInt32[Array, "layers 2"],
    centre: float,
    radius: float,
    shape: Shape,
    dtype: jnp.dtype,
    shardings: NamedSharding | Quantized,
) -> Float[Array, "..."] | Quantized:
    keys, part = jax.random.wrap_key_data(entropy, impl="threefry2x32"), (shape[0] // len(entropy), *shape[1:])
    values = jax.vmap(lambda key: jax.random.uniform(key, part, jnp.float32, centre - radius, centre + radius))(keys)
    values = values.reshape(shape).astype(dtype)
    return jax.lax.with_sharding_constraint(
        quantized(values) if isinstance(shardings, Quantized) else values, shardings
    )
