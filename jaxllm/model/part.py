"""What every module of the decoder has in common."""

from typing import Any, Self

import jax
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.errors import JaxLLMError
from jaxllm.kernels import matmul
from jaxllm.kernels.backend import Backend


class Part(nnx.Module):
    """A part names its parameters in annotations. The model gives it those that the spec declares."""

    @classmethod
    def replacing(cls, old: nnx.Module) -> Self:
        """An instance of this subclass with the attributes of `old`. The two share their arrays."""
        if not issubclass(cls, type(old)):
            raise JaxLLMError(f"{cls.__name__} cannot replace a {type(old).__name__}, since it is no subclass of that.")
        new: Any = nnx.clone(old)
        object.__setattr__(new, "__class__", cls)
        return new

    def __setattr__(self, name: str, value: Any) -> None:
        """An array or a bare `nnx.Param` that takes a parameter's place keeps that parameter's declaration."""
        old = vars(self).get(name)
        if isinstance(old, nnx.Param):
            if isinstance(value, jax.Array | np.ndarray):
                value = old.replace(value)
            elif isinstance(value, nnx.Param) and "kind" not in value.get_metadata():
                own = value.get_metadata(exclude_required=True)
                value.set_metadata(**(old.get_metadata() | own))
        elif isinstance(old, nnx.Module) and callable(value) and not isinstance(value, nnx.Module):
            value = nnx.static(value)  # NNX would take a function in a module's place for an array
        super().__setattr__(name, value)


def is_stock(module: object) -> bool:
    """Whether the module is of one of our own classes. A user's subclass is not."""
    return type(module).__module__.startswith(f"{__package__}.")


def linear(x: Float[Array, "*batch inputs"], weight: nnx.Param, backend: Backend) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T` in the dtype of `x`, also where the weight is int8, has an adapter or is a float32 master copy."""
    return matmul.linear(x, weight.get_value() if isinstance(weight, nnx.Variable) else weight, backend)
