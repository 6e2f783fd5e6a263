"""Random weights, each drawn by its declared initialiser and made straight on its shards."""

import zlib
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding
from jaxtyping import Array, Float, UInt32

from jaxllm.kernels.encoded import Encoded
from jaxllm.kernels.int8 import Quantized, quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.parameters import declaration, held_dtype, named_parameters
from jaxllm.model.vision import VisionTower
from jaxllm.spec import split_path
from jaxllm.spec.encoding import Encoding

_LARGEST_FP8 = 448
_FP4_RADIUS = 5.07  # the uniform distribution of this radius has the variance of MXFP4's sixteen codes


def fill_randomly(model: Decoder | VisionTower, seed: int) -> None:
    """The values depend on the seed, and not on the mesh or on how the layers are stacked."""
    for path, parameter in named_parameters(model).items():
        place, name = split_path(path)
        names = [name] if place is None else [f"{layer}.{name}" for layer in model.spec.stacks[place].layers]
        entropy = np.array([[seed, zlib.crc32(name.encode())] for name in names], np.uint32)
        empty, declared = parameter.get_value(), declaration(parameter)
        if isinstance(empty, Encoded):
            parameter.set_value(_encoded(entropy, declared.init.radius, model.storage.encoding, empty))
        else:
            shardings = jax.tree.map(lambda part: part.sharding, empty)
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


@partial(jax.jit, static_argnums=(2, 3))
def _encoded(entropy: UInt32[Array, "layers 2"], radius: float, encoding: Encoding, empty: Encoded) -> Encoded:
    """Random codes, and scales that give about the variance of a uniform distribution of that radius."""

    def of_layer(key: Array) -> Encoded:
        for_codes, for_scales = jax.random.split(key)
        factors = jax.random.uniform(for_scales, encoding.blocks_in(empty.shape[1:]), minval=0.7, maxval=1.3)
        if empty.is_mxfp4:
            codes = jax.random.bits(for_codes, empty.codes.shape[1:], jnp.uint8)
            scales = 127 + jnp.round(jnp.log2(factors * radius / _FP4_RADIUS))
        else:
            values = jax.random.uniform(for_codes, empty.shape[1:], minval=-_LARGEST_FP8, maxval=_LARGEST_FP8)
            codes = values.astype(jnp.float8_e4m3fn).view(jnp.uint8)
            scales = factors * radius / _LARGEST_FP8
        for axis in (-2, -1):  # from the stored blocks to those that the devices hold
            scales = scales.repeat(encoding.block[axis] // empty.block[axis], axis=axis)
        *_, rows, columns = empty.scales.shape
        return Encoded(codes, scales[..., :rows, :columns].astype(empty.scales.dtype))

    drawn = jax.vmap(of_layer)(jax.random.wrap_key_data(entropy, impl="threefry2x32"))
    return jax.lax.with_sharding_constraint(drawn, empty.codes.sharding)
