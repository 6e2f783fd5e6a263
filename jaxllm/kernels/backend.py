"""Where a model runs, and with which kernels."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, Mesh
from jax.typing import DTypeLike

from jaxllm.shapes import TPU_LANES

COSTLY = "costly"  # names the results that a gradient keeps, unless it is to recompute everything


@dataclass(frozen=True)
class Backend:
    mesh: Mesh
    attention: Literal["xla", "pallas", "cudnn", "native"]
    query_block: int  # attention works on this many queries and keys at a time
    key_block: int
    prefill_chunks: tuple[int, int]  # tokens a prefill step takes: of a short prompt, and of a long one
    products: Literal["xla", "native"] = "xla"  # with weights, in a step that has a cache
    packed_attention: Literal["xla", "splash"] = "xla"  # of documents that share a row, in training
    experts: Literal["xla", "megablox"] = "xla"
    expert_tiles: int = 1  # how many the XLA loop multiplies in one step
    compiler_options: tuple[tuple[str, Any], ...] = ()

    @property
    def platform(self) -> str:
        return device_of(self.mesh).platform

    @property
    def head_lanes(self) -> int:
        """The multiple to which heads are padded."""
        # A TPU stores narrower heads transposed, and would copy the whole cache back for the kernel.
        return TPU_LANES if self.attention == "pallas" else 1


def device_of(mesh: Mesh) -> AbstractDevice:
    """The kind of device in a mesh. An abstract mesh has one too, so tests can lower for a TPU that is not there."""
    return mesh.abstract_mesh.abstract_device


def precision_for(dtype: DTypeLike) -> jax.lax.Precision:
    """Accelerators round the operands of a float32 product unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def default_precision_for(dtype: DTypeLike) -> AbstractContextManager[Any]:
    """The same, for products inside kernels that take no such argument."""
    return jax.default_matmul_precision(precision_for(dtype).name.lower())
