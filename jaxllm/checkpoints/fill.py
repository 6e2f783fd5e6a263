"""Giving a placed decoder its values. Each goes straight to its shards, and is never whole on one device."""

import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from checkpoints_convert.blocks import Shape
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.families.description import Description
from jaxllm.model.decoder import Decoder
from jaxllm.model.norm import RMSNorm
from jaxllm.model.parameters import named_parameters
from jaxllm.shapes import parameter_layouts

_READERS = 4  # the host holds one shard for each


def fill_from(model: Decoder, weights: Weights, description: Description) -> None:
    """The model's layers may be stacked otherwise than the checkpoint's."""
    parameters = {PREFIX + path: parameter for path, parameter in named_parameters(model).items()}

    def read_shard(leaf: Leaf, bounds: tuple[tuple[int, ...], ...], devices: list[jax.Device]) -> list[Array]:
        shard = weights.read_leaf(leaf, tuple(slice(start, stop) for start, stop, _ in bounds), model.dtype)
        return jax.block_until_ready([jax.device_put(shard, device) for device in devices])

    pool = ThreadPoolExecutor(_READERS)
    try:
        reads = []
        for leaf in tensor_mapping(replace(description, spec=model.spec)):
            sharding, holders = parameters[leaf.path].get_value().sharding, defaultdict(list)
            for device, index in sharding.addressable_devices_indices_map(leaf.shape).items():
                holders[tuple(part.indices(size) for part, size in zip(index, leaf.shape, strict=True))].append(device)
            reads.append((leaf, sharding, [pool.submit(read_shard, leaf, *item) for item in holders.items()]))
        with as_refusals("read the weights"):
            for leaf, sharding, futures in reads:
                shards = [shard for future in futures for shard in future.result()]
                parameters[leaf.path].set_value(jax.make_array_from_single_device_arrays(leaf.shape, sharding, shards))
    finally:
        pool.shutdown(cancel_futures=True)


def fill_randomly(model: Decoder, seed: int) -> None:
    """Values that depend on the seed, not on mesh or stacking. Gains vary too, or a missing one would not show."""
    norms = (node for _, node in nnx.iter_graph(model) if isinstance(node, RMSNorm))
    offsets = {id(norm.weight): norm.spec.offset for norm in norms}
    for path, parameter in named_parameters(model).items():
        empty, offset = parameter.get_value(), offsets.get(id(parameter), 0.0)
        if parameter_layouts(model.spec)[path].is_matrix:
            centre, radius = 0.0, (3 / empty.shape[-1]) ** 0.5
        else:
            centre, radius = 0.0 if offset else 1.0, 0.2 * (offset or 1.0)
        names = [path]
        if path.startswith("blocks."):
            _, place, name = path.split(".", 2)
            names = [f"{layer}.{name}" for layer in model.spec.stacks[int(place)].layers]
        entropy = np.array([[seed, zlib.crc32(name.encode())] for name in names], np.uint32)
        parameter.set_value(_uniform(entropy, centre, radius, empty.shape, empty.dtype, empty.sharding))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _uniform(
    entropy: UInt32[Array, "layers 2"],
    centre: float,
    radius: float,
    shape: Shape,
    dtype: jnp.dtype,
    sharding: NamedSharding,
) -> Float[Array, "..."]:
    keys, part = jax.random.wrap_key_data(entropy, impl="threefry2x32"), (shape[0] // len(entropy), *shape[1:])
    values = jax.vmap(lambda key: jax.random.uniform(key, part, jnp.float32, centre - radius, centre + radius))(keys)
    return jax.lax.with_sharding_constraint(values.reshape(shape).astype(dtype), sharding)
