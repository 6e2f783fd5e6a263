"""Matmuls with weights, in each form that a weight can take."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, cast

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int, Shaped

from jaxllm.errors import JaxLLMError
from jaxllm.kernels import cpu_bfloat16, native
from jaxllm.kernels.backend import Backend, precision_for
from jaxllm.kernels.encoded import Encoded, product_by_blocks
from jaxllm.kernels.int8 import Quantized
from jaxllm.spec.lora import Update


class LowRank(NamedTuple):
    """The matrix `scales[:, None] * base + b @ a`, which a matmul never forms."""

    base: Float[Array, "*stack outputs inputs"] | Quantized | Encoded
    a: Float[Array, "*stack rank inputs"]
    b: Float[Array, "*stack outputs rank"]
    scales: Float32[Array, "*stack outputs"] | None = None  # only DoRA has them

    def _refuse_array_use(self, _: object) -> NoReturn:
        raise JaxLLMError("This weight has an adapter, so it is no array. Put one in its place, or load in float32.")

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse_array_use  # type: ignore[misc]

    @property
    def update(self) -> Update:
        return Update(self.a, self.b, self.scales)

    def merged(self) -> Float32[Array, "*stack outputs inputs"]:
        is_quantized = isinstance(self.base, Quantized | Encoded)
        base = self.base.widened(jnp.float32) if is_quantized else self.base.astype(jnp.float32)  # type: ignore[union-attr]
        if self.scales is not None:
            base *= self.scales[..., None]
        return base + jnp.matmul(self.b, self.a, precision="highest", preferred_element_type=jnp.float32)


def base_of(weight: Any) -> Any:
    """A weight without its adapter, if it has one."""
    return weight.base if isinstance(weight, LowRank) else weight


class Layer(NamedTuple):
    """`stack[index]`, for a kernel that reads it in place. There is no gradient through one."""

    stack: Shaped[Array, "stack *shape"]
    index: Int[Array, ""]  # type: ignore[assignment]


Weight = Shaped[Array, "outputs inputs"] | LowRank | Quantized | Encoded | Layer


def in_place(weight: Weight, backend: Backend) -> Weight:
    """A matrix that is in no stack, for the kernel that reads stacks, if there is one."""
    if backend.products == "xla":
        return weight
    return jax.tree.map(lambda x: Layer(x[None], jnp.int32(0)) if x.ndim == 2 else x, weight)


def sliced_out(weight: Weight, backend: Backend) -> Weight:
    """A weight with no `Layer` in it, for a use that no kernel serves."""

    def sliced(x: Array | Layer) -> Array:
        return cpu_bfloat16.layer_of(x.stack, x.index, backend) if isinstance(x, Layer) else x

    return jax.tree.map(sliced, weight, is_leaf=lambda x: isinstance(x, Layer))


def linears(
    x: Float[Array, "*batch inputs"], weights: Sequence[Weight], backend: Backend
) -> list[Float[Array, "*batch _"]]:
    """`linear` with several weights of one layer. The CPU kernel takes them in one call, and so prepares `x` once."""
    adapted = [weight for weight in weights if isinstance(weight, LowRank) and weight.scales is None]
    if len(adapted) == len(weights):
        bases = linears(x, [weight.base for weight in adapted], backend)
        reduced = linears(x, [weight.a for weight in adapted], backend)
        return [y + linear(z, weight.b, backend) for y, z, weight in zip(bases, reduced, adapted, strict=True)]
    layers = [weight.values if isinstance(weight, Quantized) else weight for weight in weights]
    stacks = [layer.stack for layer in layers if isinstance(layer, Layer)]
    if len(stacks) < len(layers) or len({stack.dtype for stack in stacks}) > 1:
        return [linear(x, weight, backend) for weight in weights]
    dtype = jnp.float32 if stacks[0].dtype == jnp.int8 else x.dtype  # until it is scaled
    pairs = zip(native.products(x, stacks, cast(Layer, layers[0]).index, dtype), weights, strict=True)
    return [(y * weight.scales if isinstance(weight, Quantized) else y).astype(x.dtype) for y, weight in pairs]


def linear(
    x: Float[Array, "*batch inputs"], weight: Weight, backend: Backend, dtype: DTypeLike | None = None
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T` in `dtype`, which defaults to that of `x`. A master weight is first narrowed to match `x`."""
    dtype = dtype or x.dtype
    if isinstance(weight, LowRank):
        update = linear(linear(x, weight.a, backend), weight.b, backend, dtype)
        if weight.scales is None:
            return linear(x, weight.base, backend, dtype) + update
        # The scales are close to 1, so they would not move a result that is already rounded.
        return (linear(x, weight.base, backend, jnp.float32) * weight.scales + update).astype(dtype)
    if isinstance(weight, Quantized):
        # Only a CPU asks for float32: elsewhere, devices that split the inputs would exchange twice the bytes.
        product = linear(x, weight.values, backend, jnp.float32 if backend.platform == "cpu" else dtype)
        return (product * weight.scales).astype(dtype)
    if isinstance(weight, Encoded):
        return _encoded_linear(x, weight, backend, dtype)
    if isinstance(weight, Layer):
        return native.products(x, [weight.stack], weight.index, dtype)[0]
    weight = weight.astype(x.dtype)
    if backend.platform == "cpu" and weight.dtype == jnp.float32 and weight.shape[0] > weight.shape[1]:
        return _widening(x, weight).astype(dtype)
    if not cpu_bfloat16.applies(backend, weight.dtype):
        precision = precision_for(weight.dtype)
        return jnp.einsum("...i,oi->...o", x, weight, precision=precision, preferred_element_type=dtype)
    # The CPU's BF16 kernel needs a float32 result and two rows. Otherwise the weight is widened first.
    rows = x.reshape(-1, x.shape[-1])
    padded = jnp.pad(rows, ((0, 1), (0, 0))) if len(rows) == 1 else rows
    product = jnp.einsum("bi,oi->bo", padded, weight, preferred_element_type=jnp.float32)
    return product[: len(rows)].reshape(*x.shape[:-1], -1).astype(dtype)


def _encoded_linear(
    x: Float[Array, "*batch inputs"], weight: Encoded, backend: Backend, dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    codes, scales = weight
    if isinstance(codes, Layer):
        return native.encoded_product(x, Encoded(codes.stack, scales.stack), codes.index).astype(dtype)
    # With more rows, the blocks' partial results would take more bytes than the widened matrix does.
    if 2 * math.prod(x.shape[:-1]) > weight.block[1]:
        return linear(x, widened_for(x, weight), backend, dtype)
    rows = x.reshape(-1, x.shape[-1]).astype(cpu_bfloat16.batched_dtype(backend, x.dtype))
    return product_by_blocks(rows, weight).reshape(*x.shape[:-1], -1).astype(dtype)


def widened_for(x: Float[Array, "..."], weight: Encoded) -> Float[Array, "*stack outputs inputs"]:
    """The matrix in the dtype of `x`, made no earlier than `x` is. Otherwise a loop might keep every layer's."""
    tied, _ = jax.lax.optimization_barrier((weight, jax.lax.stop_gradient(x)))
    return tied.widened(x.dtype)


def with_bias(y: Float[Array, "*batch outputs"], bias: Float[Array, " outputs"]) -> Float[Array, "*batch outputs"]:
    """The sum is float32, so that the bias's gradient, which adds up every token's, is too."""
    return (y + bias.astype(jnp.float32)).astype(y.dtype)


@jax.custom_jvp
def _widening(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"]
) -> Float[Array, "*batch outputs"]:
    return jnp.einsum("...i,oi->...o", x, weight)


@_widening.defjvp
def _widening_jvp(primals: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    # For a weight's gradient the CPU compiler transposes the wide cotangent, and fuses the activation's derivative into
    # that, unvectorised. This has it transpose the narrow input instead; without the barriers it would undo that.
    (x, weight), (dx, dw) = primals, tangents
    columns = jax.lax.optimization_barrier(x.reshape(-1, x.shape[-1]).T)
    by_weight = jnp.einsum("ib,io->bo", columns, jax.lax.optimization_barrier(dw.T)).reshape(*x.shape[:-1], -1)
    return jnp.einsum("...i,oi->...o", x, weight), jnp.einsum("...i,oi->...o", dx, weight) + by_weight
