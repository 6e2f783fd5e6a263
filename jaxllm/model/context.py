"""What a layer needs to know besides its input."""

from typing import NamedTuple

from jaxtyping import Array, Int

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.blockwise import Span
from jaxllm.model.rope import Rotation
from jaxllm.spec import RopeSpec


class Context(NamedTuple):
    backend: Backend
    span: Span
    rotations: dict[RopeSpec, Rotation]
    layer: Int[Array, ""]  # its index in its stack
