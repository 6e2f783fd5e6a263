"""Matmuls with weights, and the protocol of a weight that is more than one array."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple, NoReturn, Self

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int, Shaped

from jaxllm.errors import JaxLLMError
from jaxllm.kernels import cpu_bfloat16, native
from jaxllm.kernels.backend import Backend, precision_for
from jaxllm.spec import Activation


class CompositeWeight(ABC):
    """A pytree that takes the place of a matrix of [outputs, inputs], or of a stack of those.

    The functions below take one of these or a plain array, so their callers need not tell the two apart.
    """

    why_no_array: ClassVar[str]

    def _refuse_array_use(self, _: object) -> NoReturn:
        raise JaxLLMError(self.why_no_array)

    __getitem__ = __add__ = __radd__ = __sub__ = __mul__ = __rmul__ = __truediv__ = _refuse_array_use

    @property
    @abstractmethod
    def shape(self) -> tuple[int, ...]: ...

    @abstractmethod
    def as_array(self, dtype: DTypeLike) -> Float[Array, "*stack outputs inputs"]: ...

    @abstractmethod
    def rows(
        self, ids: Int[Array, "*batch"], take: Callable[[Array, Array], Array], dtype: DTypeLike
    ) -> Float[Array, "*batch inputs"]:
        """`take` looks rows up in one array."""

    @abstractmethod
    def partitioned(self, spec: Sequence[Any]) -> "CompositeWeight":
        """The same tree, with a PartitionSpec for each array. `spec` has the mesh axes that split each dimension."""

    @classmethod
    @abstractmethod
    def matmuls(
        cls, x: Float[Array, "*batch inputs"], weights: Sequence[Self], backend: Backend, dtype: DTypeLike
    ) -> list[Float[Array, "*batch _"]]:
        """`x @ weight.T` for each of the weights."""

    def gated_matmul(
        self, x: Float[Array, "*batch inputs"], up: Self, activation: Activation, backend: Backend
    ) -> Float[Array, "*batch outputs"] | None:
        """As the function of that name, with this weight as the gate."""
        return None

    @abstractmethod
    def expert_matmul(self, x: Array, product: Callable[[Array, Any], Array], pick: Callable[[Array], Array]) -> Array:
        """`product` multiplies inputs by their experts in a stack of matrices.

        `pick` takes a stack with a vector for each expert, and lays those out as the products are.
        """


class Layer(NamedTuple):
    """`stack[index]`, for a kernel that reads it in place. There is no gradient through one."""

    stack: Shaped[Array, "stack *shape"]
    index: Int[Array, ""]  # type: ignore[assignment]


Weight = Shaped[Array, "outputs inputs"] | CompositeWeight | Layer


def as_array(weight: Any) -> Any:
    """A composite weight comes in float32."""
    return weight.as_array(jnp.float32) if isinstance(weight, CompositeWeight) else weight


def rows_of(
    weight: Any, ids: Int[Array, "*batch"], take: Callable[[Array, Array], Array], dtype: DTypeLike
) -> Float[Array, "*batch inputs"]:
    return weight.rows(ids, take, dtype) if isinstance(weight, CompositeWeight) else take(weight, ids).astype(dtype)


def partitioned(weight: Any, spec: Sequence[Any]) -> Any:
    return weight.partitioned(spec) if isinstance(weight, CompositeWeight) else PartitionSpec(*spec)


def expert_matmul(
    x: Array, weight: Any, product: Callable[[Array, Any], Array], pick: Callable[[Array], Array]
) -> Array:
    return weight.expert_matmul(x, product, pick) if isinstance(weight, CompositeWeight) else product(x, weight)


def in_place(weight: Any, backend: Backend) -> Any:
    """A matrix that is in no stack, for the kernel that reads stacks, if there is one."""
    if backend.products == "xla":
        return weight

    def stacked(x: Array | Layer) -> Array | Layer:
        return x if isinstance(x, Layer) or x.ndim != 2 else Layer(x[None], jnp.int32(0))

    return jax.tree.map(stacked, weight, is_leaf=lambda x: isinstance(x, Layer))


def sliced_out(weight: Any, backend: Backend) -> Any:
    """A weight with no `Layer` in it, for a use that no kernel serves."""

    def sliced(x: Array | Layer) -> Array:
        return cpu_bfloat16.layer_of(x.stack, x.index, backend) if isinstance(x, Layer) else x

    return jax.tree.map(sliced, weight, is_leaf=lambda x: isinstance(x, Layer))


def linears(
    x: Float[Array, "*batch inputs"], weights: Sequence[Any], backend: Backend, dtype: DTypeLike | None = None
) -> list[Float[Array, "*batch _"]]:
    """`linear` with several weights of one layer. The CPU kernel takes them in one call, and so prepares `x` once."""
    first, dtype = weights[0], dtype or x.dtype
    if all(type(weight) is type(first) for weight in weights):
        if isinstance(first, CompositeWeight):
            return first.matmuls(x, weights, backend, dtype)
        if isinstance(first, Layer) and all(layer.stack.dtype == first.stack.dtype for layer in weights):
            return list(native.products(x, [layer.stack for layer in weights], first.index, dtype))
    return [linear(x, weight, backend, dtype) for weight in weights]


def gated_matmul(
    x: Float[Array, "*batch inputs"], gate: Any, up: Any, activation: Activation, backend: Backend
) -> Float[Array, "*batch outputs"] | None:
    """`activation(x @ gate.T) * (x @ up.T)`, if one kernel does all of that for these weights."""
    if type(gate) is not type(up):
        return None
    if isinstance(gate, Layer) and gate.stack.dtype == up.stack.dtype == x.dtype:
        return native.products(x, [gate.stack, up.stack], gate.index, x.dtype, activation=activation)[0]
    return gate.gated_matmul(x, up, activation, backend) if isinstance(gate, CompositeWeight) else None


def linear(
    x: Float[Array, "*batch inputs"], weight: Weight, backend: Backend, dtype: DTypeLike | None = None
) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T` in `dtype`, which defaults to that of `x`. A master weight is first narrowed to match `x`."""
    dtype = dtype or x.dtype
    if isinstance(weight, CompositeWeight | Layer):
        return linears(x, [weight], backend, dtype)[0]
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
