"""Random weights, each drawn by its declared initialiser and made straight on its shards."""

import zlib
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from jaxllm.kernels.quantized import Quantized, reblocked
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, held_dtype, named_parameters
from jaxllm.model.vision import VisionTower
from jaxllm.spec import split_path
from jaxllm.spec.forms import WHOLE, Codes, Form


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
        return jax.lax.with_sharding_constraint(Quantized.of(values, empty.form).in_blocks(empty.block), shardings)
    return jax.lax.with_sharding_constraint(values, shardings)


@partial(jax.jit, static_argnums=(2, 3))
def _random_codes(entropy: UInt32[Array, "layers 2"], radius: float, empty: Quantized, shardings: Any) -> Quantized:
    """Random codes, and scales that give about the variance of a uniform distribution of that radius."""
    form, shape = empty.form, (empty.shape[0] // len(entropy), *empty.shape[1:])
    every_code = _usable(form, np.arange(256, dtype=np.uint8)[:, None], np)
    own_radius = np.sqrt(3 * np.mean(form.values(every_code, np.float32) ** 2))
    spread = 0 if form.block[0] == WHOLE else 0.3  # the parts of a fused matrix may share such a scale

    def of_layer(key: Array) -> dict[str, Array]:
        keys = dict(zip(form.dtypes, jax.random.split(key, len(form.dtypes)), strict=True))
        blocks = form.shape_of("scales", shape)
        factors = jax.random.uniform(keys["scales"], blocks, minval=1 - spread, maxval=1 + spread) * radius / own_radius
        parts = {"codes": _usable(form, jax.random.bits(keys["codes"], form.shape_of("codes", shape), jnp.uint8), jnp)}
        if form.has_zero_points:
            parts["zero_points"] = jax.random.randint(keys["zero_points"], blocks, -1, 2, jnp.int8)
        if form.has_global_scale:
            parts["global_scale"] = jnp.full(form.shape_of("global_scale", shape), own_radius / radius, jnp.float32)
            factors *= parts["global_scale"]
        parts["scales"] = form.scales_near(factors)
        for name in parts.keys() & {"scales", "zero_points"}:  # from the stored blocks to those that the devices hold
            parts[name] = reblocked(parts[name], form.block, empty.block, shape)
        return parts

    drawn = jax.vmap(of_layer)(jax.random.wrap_key_data(entropy, impl="threefry2x32"))
    matrix = Quantized(form, **{name: x.reshape(empty.parts[name].shape) for name, x in drawn.items()})
    return jax.lax.with_sharding_constraint(matrix.with_row_sums(), shardings)


def _usable(form: Form, bits: Codes, xp: Any) -> Codes:
    """Zeros in place of NaN, and of the value that has no opposite, which would shift the mean."""
    sizes = abs(form.values(bits.view(form.code_dtype)[..., None], np.float32)).max(axis=-1)
    return xp.where(sizes <= form.largest, bits, np.uint8(form.zero)).view(form.code_dtype)
