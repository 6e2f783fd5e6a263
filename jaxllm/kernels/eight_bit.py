"""Matmuls with 8-bit codes whose scales apply to the result. Where the chip can, the inputs are quantized too."""

import math
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.devices.mesh_rules import shard_count
from jaxllm.kernels import native
from jaxllm.kernels.backend import Backend, left_out
from jaxllm.kernels.matmul import Layer, in_place, linear, sliced_out
from jaxllm.spec import Activation
from jaxllm.spec.forms import EightBitForm, Fp8Form

if TYPE_CHECKING:
    from jaxllm.kernels.quantized import Quantized

_MOST_INPUTS = 2**16  # with more, a sum in int32 could overflow
_CUBLAS_ROWS = 16
Weights = Sequence["Quantized"]  # of one form


def quantizes_inputs(x: Float[Any, "*batch inputs"], weight: "Quantized", backend: Backend) -> bool:
    """It does not depend on the number of tokens, so that a token gets the same arithmetic in any step."""
    kernel = weight.form.matmul
    has_kernel = kernel in backend.matmuls and kernel not in left_out.value and not weight.lacks_row_sums
    fills_words = x.shape[-1] % 4 == 0
    return has_kernel and x.dtype == jnp.bfloat16 and fills_words and x.shape[-1] <= _MOST_INPUTS


def matmuls(
    x: Float[Array, "*batch inputs"], weights: Weights, backend: Backend, dtype: DTypeLike
) -> list[Float[Array, "*batch _"]]:
    if backend.mesh.shape["tp"] > 1 and any(weight.scales.shape[-1] > 1 for weight in weights):
        return [_shard_by_shard(x, weight, backend, dtype) for weight in weights]
    if quantizes_inputs(x, weights[0], backend):
        return _with_quantized_inputs(backend, dtype, x, lax.stop_gradient(weights))
    return _with_plain_inputs(x, weights, backend, dtype)


def natively(
    x: Float[Array, "*batch inputs"],
    weights: Weights,
    backend: Backend,
    dtype: DTypeLike,
    activation: Activation | None = None,
) -> list[Float[Array, "*batch _"]]:
    """In the CPU kernel, which takes weights whose arrays are `Layer`s."""
    codes, scales = [weight.codes.stack for weight in weights], [weight.scales.stack for weight in weights]
    row_sums = [weight.row_sums.stack for weight in weights] if quantizes_inputs(x, weights[0], backend) else []
    return list(native.products(x, codes, weights[0].codes.index, dtype, scales, row_sums, activation=activation))


def _shard_by_shard(
    x: Float[Array, "*batch inputs"], weight: "Quantized", backend: Backend, dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    """Each device scales its own share of a token's inputs. A common scale would take a collective, and int32 sums."""
    return weight.shard_by_shard(lambda x, own: matmuls(x, [own], backend, dtype)[0], x, backend.mesh, (None, "tp"))


def _with_plain_inputs(
    x: Float[Array, "*batch inputs"], weights: Weights, backend: Backend, dtype: DTypeLike
) -> list[Float[Array, "*batch _"]]:
    if isinstance(weights[0].codes, Layer):
        return natively(x, weights, backend, dtype)
    results = []
    for weight in weights:
        matrix, scales = weight.numbers, weight.scales[:, 0]
        if backend.platform == "gpu" and isinstance(weight.form, Fp8Form):  # XLA fuses no cast from FP8 on Ampere
            matrix, scales = weight.form.short_floats(weight.codes)[0], scales * weight.form.unit
        results.append((linear(x, matrix, backend, _dtype_of_sums(backend, dtype)) * scales).astype(dtype))
    return results


@partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _with_quantized_inputs(
    backend: Backend, dtype: DTypeLike, x: Float[Array, "*batch inputs"], weights: Weights
) -> list[Float[Array, "*batch _"]]:
    if backend.products == "native":
        return natively(x, in_place(weights, backend), backend, dtype)
    form = weights[0].form
    assert isinstance(form, EightBitForm)
    numbers, scales, zero_points = form.quantized_inputs(x.astype(jnp.float32))
    results = []
    for weight in weights:
        if zero_points is None:
            sums = _fp8_matmul(numbers, weight.numbers, backend, _dtype_of_sums(backend, dtype))
        else:
            sums = jnp.einsum("...i,oi->...o", numbers, weight.numbers, preferred_element_type=jnp.int32)
            sums -= zero_points * weight.row_sums[:, 0]
        results.append((sums * scales * weight.scales[:, 0]).astype(dtype))
    return results


@_with_quantized_inputs.defjvp
def _straight_through(
    backend: Backend, dtype: DTypeLike, primals: tuple[Array, Weights], tangents: tuple[Array, Any]
) -> tuple[list[Array], list[Array]]:
    """Rounding has no useful derivative, so the gradient is that of the matmul without it."""
    (x, weights), (dx, _) = primals, tangents
    results = _with_quantized_inputs(backend, dtype, x, weights)
    return results, _with_plain_inputs(dx, sliced_out(weights, backend), backend, dtype)


def _fp8_matmul(
    x: Float[Array, "*batch inputs"], weight: Float[Array, "outputs inputs"], backend: Backend, dtype: DTypeLike
) -> Float[Array, "*batch outputs"]:
    multiply = partial(jnp.einsum, "...i,oi->...o", preferred_element_type=dtype)
    is_local = bool(jax.sharding.get_abstract_mesh().manual_axes)
    groups = 1 if is_local else shard_count(backend.mesh.shape, "batch", len(x))
    if backend.platform != "gpu" or math.prod(x.shape[:-1]) > groups:
        return multiply(x, weight)
    # For a lone token XLA would not call cuBLASLt, and would widen the weight.
    padded = jnp.pad(x[..., None, :], [(0, 0)] * (x.ndim - 1) + [(0, _CUBLAS_ROWS - 1), (0, 0)])
    return multiply(padded, weight)[..., 0, :]


def _dtype_of_sums(backend: Backend, dtype: DTypeLike) -> DTypeLike:
    """Only a CPU asks for float32: elsewhere, devices that split the inputs would exchange twice the bytes."""
    return jnp.float32 if backend.platform == "cpu" else dtype
