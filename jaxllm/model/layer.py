"""One layer of a model, by its number."""

from dataclasses import dataclass, field
from numbers import Integral
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float

from jaxllm.devices.sharding import on_mesh, to_ambient_mesh, to_mesh
from jaxllm.errors import JaxLLMError, brief
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.kernels.matmul import as_array
from jaxllm.model.block import Block
from jaxllm.model.changes import without_sown
from jaxllm.model.context import Context, whole_rows
from jaxllm.model.parameters import named_arrays, value_of
from jaxllm.model.rope import Rotation
from jaxllm.spec import RopeSpec

if TYPE_CHECKING:
    from jaxllm.model.decoder import Decoder

_STATIC = {"static": True}


class ReadOnly:
    """Shows a module of a layer, with its parameters as arrays. An edit would reach only a copy, so it is refused."""

    def __init__(self, module: nnx.Module) -> None:
        vars(self)["_module"] = module

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._module, name)
        return ReadOnly(value) if isinstance(value, nnx.Module) else as_array(value_of(value))

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return nnx.clone(self._module)(*arguments, **options)

    def __setattr__(self, name: str, _: object = None) -> NoReturn:
        raise JaxLLMError(f"model.layer gives a copy, so {name} cannot be edited there. Edit model.blocks instead.")

    __delattr__ = __setattr__


@jax.tree_util.register_dataclass
@dataclass(eq=False)
class Layer(ReadOnly):
    """A copy of one layer's weights, which can be called alone."""

    _module: Block
    _backend: Backend = field(metadata=_STATIC)
    _rope: RopeSpec = field(metadata=_STATIC)

    def __init__(self, _module: Block, _backend: Backend, _rope: RopeSpec) -> None:
        vars(self).update(_module=_module, _backend=_backend, _rope=_rope)

    @classmethod
    def of(cls, model: "Decoder", number: int) -> "Layer":
        count = len(model.spec.layers)
        if isinstance(number, bool) or not isinstance(number, Integral) or not -count <= int(number) < count:
            raise JaxLLMError(f"The model has layers 0 to {count - 1}, and no layer {brief(number)}.")
        place, entry = model.spec.place_of(int(number) % count)
        with on_mesh(model.backend.mesh):
            block = jax.tree.map(lambda stack: stack[entry], without_sown(model.blocks[place]))
        return cls(block, model.backend, model.spec.stacks[place].block.attention.rope)

    @property
    def backend(self) -> Backend:
        return self._backend

    @property
    def params(self) -> dict[str, Any]:
        """The layer's arrays, by paths such as `mlp.gate`."""
        return {path: as_array(value_of(node)) for path, node in named_arrays(self._module).items()}

    def __call__(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        """Gives the residual stream after this layer from the one before it. Each row starts at position 0."""
        if jnp.ndim(x) != 3:
            raise JaxLLMError(f"A layer takes an array of shape [batch, time, dim], not {list(jnp.shape(x))}.")
        with on_mesh(self._backend.mesh):
            y = _run(self, to_mesh(x, self._backend.mesh))
        return to_ambient_mesh(y)


@FallbackJit
def _run(layer: Layer, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
    batch, time, _ = x.shape
    rotate = Rotation.at(jnp.broadcast_to(jnp.arange(time), (batch, time)), layer._rope)
    context = Context(layer._backend, whole_rows((batch, time)), rotate, None, jnp.int32(0))
    return layer._module(x, None, context)[0].astype(x.dtype)
