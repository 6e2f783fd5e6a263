"""The gated MLP that every kernel for experts computes. The kernels differ in how they reach a token's experts."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.matmul import CompositeWeight, expert_matmul
from jaxllm.kernels.quantized import Quantized

Combine = Callable[[Array, Array], Array]  # of the results of `gate` and `up`
Stack = Array | Quantized  # of matrices that a kernel multiplies by


class ExpertWeights(NamedTuple):
    """The weights of one layer, or of a whole stack of them, which is then read in place."""

    gate: Float[Array, "*stack experts width dim"] | CompositeWeight
    up: Float[Array, "*stack experts width dim"] | CompositeWeight
    down: Float[Array, "*stack experts dim width"] | CompositeWeight


class ExpertBiases(NamedTuple):
    """The biases of one layer, if it has any."""

    gate: Float[Array, "experts width"] | None = None
    up: Float[Array, "experts width"] | None = None
    down: Float[Array, "experts dim"] | None = None


NO_BIASES = ExpertBiases()


class ExpertMLP(NamedTuple):
    """What one device holds of the experts of `layer`, which is an entry of the stacked `weights`."""

    weights: ExpertWeights
    biases: ExpertBiases
    layer: Int[Array, ""]
    combine: Combine
    by_dim: tuple[str, ...] = ()  # the mesh axes that split the model's width, in the tokens and in the weights

    def __call__(self, x: Array, product: Callable[[Array, Stack], Array], pick: Callable[[Array], Array]) -> Array:
        """`product` multiplies inputs by their experts in a stack of matrices.

        `pick` takes a vector for each expert, and lays those out as the products are.
        """

        def linear(inputs: Array, weight: Any, bias: Array | None, summed: tuple[str, ...] = ()) -> Array:
            y = lax.psum(expert_matmul(inputs, weight, product, lambda stack: pick(self.of_layer(stack))), summed)
            return (y if bias is None else y + pick(bias)).astype(x.dtype)

        gate = linear(x, self.weights.gate, self.biases.gate, self.by_dim)
        up = linear(x, self.weights.up, self.biases.up, self.by_dim)
        return linear(self.combine(gate, up), self.weights.down, self.biases.down)

    def of_layer(self, stack: Stack) -> Any:
        return jax.tree.map(lambda array: array[0 if len(array) == 1 else self.layer], stack)
