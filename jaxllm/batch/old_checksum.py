"""The checksum of a model in memory that results before format 4 have. It sees no position and no structure."""

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.sharding import on_mesh
from jaxllm.kernels.low_rank import LowRank
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import flat_arrays


def old_checksum(model: Decoder, origin: Origin) -> str:
    """All hosts must call it."""
    values, source, total = model.values(), origin.source, 0
    adapted = {path: value for path, value in values.items() if isinstance(value, LowRank)}
    with on_mesh(model.backend.mesh):
        # That release merged adapters as it read them, so those that are still the source's are read so again.
        if adapted and source and all(origin.loaded.get(path) is x for path, x in flat_arrays(adapted).items()):
            merged = source.open_weights().mapped_as(tensor_mapping(origin.description), source.folder, {})
            for path in adapted:
                fresh = Decoder(model.spec, model.backend, model.dtype, model.storage)
                fill_from(fresh, merged, origin.description, only=path)
                total += int(_summed_bits(jax.tree.leaves(fresh.values()[path])))
                del values[path]
        total += int(_summed_bits(jax.tree.leaves(values)))
    return f"{total % 2**32:08x}"


@jax.jit
def _summed_bits(arrays: list[Array]) -> UInt32[Array, ""]:
    total = jnp.uint32(0)
    for array in arrays:
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        total += ((bits ^ bits >> 16) * (bits >> 15 | 1)).sum(dtype=jnp.uint32)
    return total
