"""Random weights, each drawn by its declared initialiser and made straight on its shards."""

import zlib
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from jaxllm.kernels.quantized import Quantized, random_parts, reblocked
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
        empty, declared = parameter.get_value(), declaration(parameter)
        shardings = jax.tree.map(lambda part: part.sharding, empty)
        if isinstance(empty, Quantized) and not model.storage.quantize:
            parameter.set_value(_random_codes(entropy, declared.init.radius, empty, shardings))
        else:
            dtype = held_dtype(declared, model.dtype)
            parameter.set_value(_uniform(entropy, *declared.init, empty, dtype, shardings))


@partial(jax.jit, static_argnums=(3, 4, 5))
def _uniform(
    entropy: UInt32[Array, "layers 2"],
    centre: float,
    radius: float,
    empty: jax.ShapeDtypeStruct | Quantized,
    dtype: jnp.dtype,
    shardings: NamedSharding | Quantized,
) -> Float[Array, "..."] | Quantized:
    keys = jax.random.wrap_key_data(entropy, impl="threefry2x32")
    part = (empty.shape[0] // len(entropy), *empty.shape[1:])
    values = jax.vmap(lambda key: jax.random.uniform(key, part, jnp.float32, centre - radius, centre + radius))(keys)
    values = values.reshape(empty.shape).astype(dtype)
    if isinstance(empty, Quantized):
        matrix = Quantized.of(values, empty.form, empty.axes).in_blocks(empty.block)
        return jax.lax.with_sharding_constraint(matrix, shardings)
    return jax.lax.with_sharding_constraint(values, shardings)


@partial(jax.jit, static_argnums=(2, 3))
def _random_codes(entropy: UInt32[Array, "layers 2"], radius: float, empty: Quantized, shardings: Any) -> Quantized:
    form, shape = empty.form, (empty.shape[0] // len(entropy), *empty.shape[1:])

    def of_layer(key: Array) -> dict[str, Array]:
        parts = random_parts(key, form, shape, radius)
        for name in parts.keys() & {"scales", "zero_points"}:  # from the stored blocks to those that the devices hold
            parts[name] = reblocked(parts[name], form.block, empty.block, shape)
        return parts

    drawn: dict[str, Any] = jax.vmap(of_layer)(jax.random.wrap_key_data(entropy, impl="threefry2x32"))
    matrix = replace(empty, **{name: x.reshape(empty.parts[name].shape) for name, x in drawn.items()})
    return jax.lax.with_sharding_constraint(matrix.with_row_sums(), shardings)
