"""Giving a placed decoder its values. Each goes straight to its shards, and is never whole on one device."""

import zlib
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from checkpoints_convert.blocks import Shape
from checkpoints_convert.mapping import Leaf, Weights
from jaxllm.checkpoints.mapping import PREFIX
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.model.decoder import Decoder
from jaxllm.model.norm import RMSNorm
from jaxllm.model.parameters import named_parameters

_READERS = 4  # the host holds one shard for each


def fill_from(model: Decoder, weights: Weights) -> None:
    parameters = {PREFIX + path: parameter for path, parameter in named_parameters(model).items()}

    def read_shard(leaf: Leaf, bounds: tuple[tuple[int, ...], ...], devices: list[jax.Device]) -> list[Array]:
        shard = weights.read_leaf(leaf, tuple(slice(start, stop) for start, stop, _ in bounds), model.dtype)
        return jax.block_until_ready([jax.device_put(shard, device) for device in devices])

    pool = ThreadPoolExecutor(_READERS)
    try:
        reads = []
        for leaf in weights.leaves:
            if leaf.path not in parameters:
                continue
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
    """Values that depend on the seed, not on the mesh. Gains vary too, or a missing one would not show."""
    norms = (node for _, node in nnx.iter_graph(model) if isinstance(node, RMSNorm))
    offsets = {id(norm.weight): norm.spec.offset for norm in norms}
    for path, parameter in named_parameters(model).items():
        empty, offset = parameter.get_value(), offsets.get(id(parameter), 0.0)
        if len(parameter.axes) > 1:
            centre, radius = 0.0, (3 / empty.shape[-1]) ** 0.5
        else:
            centre, radius = 0.0 if offset else 1.0, 0.2 * (offset or 1.0)
        entropy = np.array([seed, zlib.crc32(path.encode())], np.uint32)
        parameter.set_value(_uniform(entropy, centre, radius, empty.shape, empty.dtype, empty.sharding))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _uniform(
    entropy: UInt32[Array, "2"],
    centre: float,
    radius: float,
    shape: Shape,
    dtype: jnp.dtype,
    sharding: NamedSharding,
) -> Float[Array, "..."]:
    key = jax.random.wrap_key_data(entropy, impl="threefry2x32")
    values = jax.random.uniform(key, shape, jnp.float32, centre - radius, centre + radius)
    return jax.lax.with_sharding_constraint(values.astype(dtype), sharding)
