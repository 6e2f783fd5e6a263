"""A matrix with an adapter beside it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import CompositeWeight, as_array, expert_matmul, linear, linears, partitioned, rows_of
from jaxllm.spec.lora import Update


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class LowRank(CompositeWeight):
    """The matrix `scales[:, None] * base + b @ a`, which a matmul never forms."""

    base: Any  # an array, or a quantized matrix
    a: Float[Any, "*stack rank inputs"]
    b: Float[Any, "*stack outputs rank"]
    scales: Float32[Any, "*stack outputs"] | None = None  # only DoRA has them

    why_no_array = "This weight has an adapter, so it is no array. Put one in its place, or load in float32."

    @property
    def update(self) -> Update:
        return Update(self.a, self.b, self.scales)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.base.shape)

    def as_array(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]:
        base = as_array(self.base).astype(jnp.float32)
        if self.scales is not None:
            base *= self.scales[..., None]
        return (base + jnp.matmul(self.b, self.a, precision="highest", preferred_element_type=jnp.float32)).astype(
            dtype
        )

    def rows(
        self, ids: Int[Array, "*batch"], take: Callable[[Array, Array], Array], dtype: DTypeLike
    ) -> Float[Array, "*batch inputs"]:
        scales = None if self.scales is None else take(self.scales, ids)
        return LowRank(rows_of(self.base, ids, take, jnp.float32), self.a, take(self.b, ids), scales).as_array(dtype)

    def partitioned(self, spec: Sequence[Any]) -> "LowRank":
        """Each of the adapter's arrays is split along the axes that it shares with the matrix."""
        *stack, outputs, inputs = spec
        a = PartitionSpec(*stack, None, inputs)
        b = PartitionSpec(*stack, outputs, None)
        scales = None if self.scales is None else PartitionSpec(*stack, outputs)
        return LowRank(partitioned(self.base, spec), a, b, scales)

    @classmethod
    def matmuls(
        cls, x: Float[Array, "*batch inputs"], weights: Sequence[Self], backend: Backend, dtype: DTypeLike
    ) -> list[Float[Array, "*batch _"]]:
        # DoRA's scales are close to 1, so they would not move a result that is already rounded.
        of_bases = dtype if all(weight.scales is None for weight in weights) else jnp.float32
        bases = linears(x, [weight.base for weight in weights], backend, of_bases)
        reduced = linears(x, [weight.a for weight in weights], backend)
        results = []
        for weight, y, z in zip(weights, bases, reduced, strict=True):
            scaled = y if weight.scales is None else y * weight.scales
            results.append((scaled + linear(z, weight.b, backend, dtype)).astype(dtype))
        return results

    def expert_matmul(self, x: Array, product: Callable[[Array, Any], Array], pick: Callable[[Array], Array]) -> Array:
        y = expert_matmul(x, self.base, product, pick)
        y = y if self.scales is None else y * pick(self.scales)
        return y + product(product(x, self.a).astype(x.dtype), self.b)


def base_of(weight: Any) -> Any:
    """A weight without its adapter, if it has one."""
    return weight.base if isinstance(weight, LowRank) else weight
