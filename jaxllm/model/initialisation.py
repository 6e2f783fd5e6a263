"""Random weights, each drawn by its declared initialiser and made straight on its shards."""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from jaxllm.kernels.int8 import Quantized, quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, held_dtype, named_parameters
from jaxllm.model.vision import VisionTower
from jaxllm.spec import split_path


def fill_randomly(model: Decoder | VisionTower, seed: int) -> None:
    """The values depend on the seed, and not on the mesh or on how the layers are stacked."""
    for path, parameter in named_parameters(model).items():
        place, name = split_path(path)
        names = [name] if place is None else [f"{layer}.{name}" for layer in model.spec.stacks[place].layers]
        entropy = np.array([[seed, zlib.crc32(name.encode())] for name in names], np.uint32)
        shardings = jax.tree.map(lambda empty: empty.sharding, parameter.get_value())
        declared = declaration(parameter)
        dtype = held_dtype(declared, model.dtype)
        parameter.set_value(_uniform(entropy, *declared.init, declared.shape, dtype, shardings))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _uniform(
    entropy: UInt32[Array, "layers 2"],
    centre: float,
    radius: float,
    shape: tuple[int, ...],
    dtype: jnp.dtype,
    shardings: NamedSharding | Quantized,
) -> Float[Array, "..."] | Quantized:
    keys, part = jax.random.wrap_key_data(entropy, impl="threefry2x32"), (shape[0] // len(entropy), *shape[1:])
    values = jax.vmap(lambda key: jax.random.uniform(key, part, jnp.float32, centre - radius, centre + radius))(keys)
    values = values.reshape(shape).astype(dtype)
    return jax.lax.with_sharding_constraint(
        quantized(values) if isinstance(shardings, Quantized) else values, shardings
    )
