"""What a layer needs to know besides its input."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from jaxtyping import Array, Float, Int

from jaxllm.devices.sharding import constrain
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.ring import Span
from jaxllm.spec import RopeSpec


class Context(NamedTuple):
    backend: Backend
    span: Span
    rotations: Mapping[RopeSpec, Any]  # each turns queries and keys when it is called
    time_axis: str | None  # "time" splits the residual stream by position, so each device normalises only its share
    layer: Int[Array, ""]  # its index in its stack

    def split(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        """Laid out as the residual stream is."""
        return constrain(x, self.backend.mesh, "batch", self.time_axis, None)

    def whole(self, x: Float[Array, "batch time dim"]) -> Float[Array, "batch time dim"]:
        """With every position on each device, for products with its share of the weights."""
        return constrain(self.split(x), self.backend.mesh, "batch", None, None) if self.time_axis else x
