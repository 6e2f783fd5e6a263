"""Products with weights, and the loop that hands out stacked weights a layer at a time."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxllm.kernels import cpu_bfloat16
from jaxllm.kernels.backend import Backend, precision_for

Carry = TypeVar("Carry")
Weights = TypeVar("Weights")


class LowRank(NamedTuple):
    """The matrix `base + b @ a`, which is never formed."""

    base: Float[Array, "outputs inputs"]
    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]


def linear(
    x: Float[Array, "*batch inputs"],
    weight: Float[Array, "outputs inputs"] | LowRank,
    backend: Backend,
    dtype: DTypeLike | None = None,
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T` in `dtype`, which defaults to that of `x`. A master weight is first narrowed to match `x`."""
    if isinstance(weight, LowRank):
        return linear(x, weight.base, backend, dtype) + linear(linear(x, weight.a, backend), weight.b, backend, dtype)
    dtype, weight = dtype or x.dtype, weight.astype(x.dtype)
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


def scan_stacks(
    body: Callable[[Carry, Weights, Int[Array, ""]], tuple[Carry, Any]],
    carry: Carry,
    stacks: Weights,
    backend: Backend,
    whole: Sequence[bool] = (),
) -> tuple[Carry, Any]:
    """`lax.scan` over the leading axis of `stacks`, with the index as the body's third argument.

    The leaves that `whole` marks reach the body unsliced.
    """
    leaves, structure = jax.tree.flatten(stacks)
    kept = {at for at, flag in enumerate(whole) if flag}
    by_hand = {at for at, leaf in enumerate(leaves) if cpu_bfloat16.applies(backend, leaf.dtype)} - kept
    scanned = {at: leaf for at, leaf in enumerate(leaves) if at not in kept | by_hand}

    def step(carry: Carry, inputs: tuple[dict[int, Array], Int[Array, ""]]) -> tuple[Carry, Any]:
        sliced, index = inputs
        sliced = sliced | {at: cpu_bfloat16.take_layer(leaves[at], index) for at in sorted(by_hand)}
        return body(carry, jax.tree.unflatten(structure, [sliced.get(*item) for item in enumerate(leaves)]), index)

    return jax.lax.scan(step, carry, (scanned, jnp.arange(len(leaves[0]), dtype=jnp.int32)))
