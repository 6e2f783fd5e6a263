"""What every module of the decoder has in common."""

from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.errors import JaxLLMError
from jaxllm.kernels import matmul
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.low_rank import base_of
from jaxllm.spec import BlockSpec


class BaseModule(nnx.Module):
    """A module names its parameters in annotations. The model gives it those that the spec declares."""

    @classmethod
    def replacing(cls, old: nnx.Module) -> Self:
        """An instance of this subclass with the attributes of `old`. The two share their arrays."""
        if not issubclass(cls, type(old)):
            raise JaxLLMError(f"{cls.__name__} cannot replace a {type(old).__name__}, since it is no subclass of that.")
        new = object.__new__(cls)
        vars(new).update(vars(nnx.clone(old)))
        return new

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        if isinstance(old, nnx.Param):
            value = _in_place_of(old, value)
        elif isinstance(old, nnx.Module) and callable(value) and not isinstance(value, nnx.Module):
            value = nnx.static(value)  # NNX would take a function in a module's place for an array
        elif old is None and is_stock(self) and not isinstance(value, nnx.Module):
            self._refuse_field_of_spec(name)
        super().__setattr__(name, value)

    def _refuse_field_of_spec(self, name: str) -> None:
        spec = vars(self).get("spec")
        specs = [spec, *spec.parts.values()] if isinstance(spec, BlockSpec) else [spec]
        is_field = any(name in getattr(each, "__dataclass_fields__", ()) for each in specs)
        is_parameter = name in type(self).__annotations__
        if is_field and not is_parameter:
            raise JaxLLMError(
                f"{type(self).__name__} reads {name} from its spec, so that attribute would change nothing. "
                "Use random_model's overrides, or a subclass."
            )


def _in_place_of(old: nnx.Param, value: Any) -> Any:
    """An array takes on the old parameter's declaration and dtype, and a bare `nnx.Param` its declaration."""
    if isinstance(value, jax.Array | np.ndarray):
        return old.replace(jnp.asarray(value, getattr(base_of(old.get_value()), "dtype", None)))
    if isinstance(value, nnx.Param) and "kind" not in value.get_metadata():
        value.set_metadata(**(old.get_metadata() | value.get_metadata(exclude_required=True)))
    return value


def is_stock(module: object) -> bool:
    """Whether the module is of one of our own classes. A user's subclass is not."""
    return type(module).__module__.startswith(f"{__package__}.")


def linear(x: Float[Array, "*batch inputs"], weight: nnx.Param, backend: Backend) -> Float[Array, "*batch outputs"]:
    """`x @ weight.T` in the dtype of `x`, also if the weight is narrow, has an adapter or is a float32 master copy."""
    return matmul.linear(x, weight.get_value() if isinstance(weight, nnx.Variable) else weight, backend)
