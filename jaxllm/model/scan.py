"""The loop that hands out stacked weights a layer at a time."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int

from jaxllm.kernels import cpu_bfloat16
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import Layer

Carry = TypeVar("Carry")
Weights = TypeVar("Weights")


def scan_stacks(
    body: Callable[[Carry, Weights, Int[Array, ""]], tuple[Carry, Any]],
    carry: Carry,
    stacks: Weights,
    backend: Backend,
    whole: Sequence[bool] = (),
) -> tuple[Carry, Any]:
    """`lax.scan` over the leading axis of `stacks`, with the index as the body's third argument.

    The leaves that `whole` marks reach the body unsliced, as `Layer`s.
    """
    leaves, structure = jax.tree.flatten(stacks)
    kept = {at for at, flag in enumerate(whole) if flag}
    by_hand = {at for at, leaf in enumerate(leaves) if cpu_bfloat16.applies(backend, leaf.dtype)} - kept
    scanned = {at: leaf for at, leaf in enumerate(leaves) if at not in kept | by_hand}

    def step(carry: Carry, inputs: tuple[dict[int, Array], Int[Array, ""]]) -> tuple[Carry, Any]:
        sliced, index = inputs
        sliced = sliced | {at: cpu_bfloat16.take_layer(leaves[at], index) for at in sorted(by_hand)}
        own = [Layer(leaf, index) if at in kept else sliced[at] for at, leaf in enumerate(leaves)]
        return body(carry, jax.tree.unflatten(structure, own), index)

    return jax.lax.scan(step, carry, (scanned, jnp.arange(len(leaves[0]), dtype=jnp.int32)))
