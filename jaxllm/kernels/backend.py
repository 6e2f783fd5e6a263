"""Where a model runs, and with which kernels."""

from collections.abc import Container
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.sharding import AbstractDevice, Mesh
from jax.typing import DTypeLike

from jaxllm.devices.page_layout import PAGE_SIZE
from jaxllm.devices.ring_shape import TPU_LANES
from jaxllm.spec.forms import MatmulKernel

COSTLY = "costly"  # names the results that a gradient keeps, unless it is to recompute everything


# "xla" is the portable path, which serves every case that no listed kernel does.
AttentionKernel = Literal["xla", "native", "pallas", "splash", "dense", "cudnn", "mosaic"]
ExpertKernel = Literal["xla", "megablox", "chosen", "all", "mosaic"]
# These may fail on a chip, so they get a trial and a fallback. The tests run the others, which are C++ or plain XLA.
FALLIBLE_KERNELS = ("pallas", "splash", "megablox", "cudnn", "mosaic", "dense", "fp8", "int8", "dequant")
LISTING_KERNELS = ("native", "mosaic")  # which take a ragged step's tokens as one list
CompilerOptions = tuple[tuple[str, Any], ...]

# Kernels that the program being traced must not choose. It is part of the key of JAX's caches.
left_out = jax.make_user_context(())


@dataclass(frozen=True)
class Backend:
    mesh: Mesh
    query_block: int  # attention works on this many queries and keys at a time
    key_block: int
    prefill_chunks: tuple[int, int]  # tokens that `jaxllm.prefill` takes at a time: of a short prompt, and at most
    token_buckets: tuple[int, ...] = (1, 8, 32, 64, 256)  # of the engine's steps; the last is their budget
    step_overhead: int = 16  # what a step costs besides its tokens, chiefly to read the weights, in tokens
    prompt_tile: int = 64  # tokens of a prompt in one entry of attention
    sampler_buckets: tuple[int, ...] = (1, 8, 16, 32)  # rows of logits at a time
    scored_rows: int = 32  # the same for a prompt that is scored
    page_size: int = PAGE_SIZE  # tokens
    writes_whole_pages: bool = False  # a scatter by token and head is reported to be slow on TPU
    attention: tuple[AttentionKernel, ...] = ()  # the first that serves a case is used
    experts: tuple[ExpertKernel, ...] = ()
    matmuls: tuple[MatmulKernel, ...] = ()
    products: Literal["xla", "native"] = "xla"  # with weights, in a step that has a cache
    widest_cudnn_head: int = 128
    expert_tiles: int = 1  # how many the XLA loop multiplies in one step
    fixed_loops: bool = False  # a GPU waits for the host on each trip of a loop that ends at run time
    compiler_options: CompilerOptions = ()  # for every program
    decode_only_options: CompilerOptions = ()
    engine_only_options: CompilerOptions = ()
    small_step_options: CompilerOptions = ()
    fp8_step_options: CompilerOptions = ()

    @property
    def decode_options(self) -> CompilerOptions:
        """All the compiler options of a decode step."""
        return self.compiler_options + self.decode_only_options

    @property
    def kernels(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*self.attention, *self.experts, *self.matmuls)))

    @property
    def fallible_kernels(self) -> tuple[str, ...]:
        return tuple(kernel for kernel in self.kernels if kernel in FALLIBLE_KERNELS)

    @property
    def platform(self) -> str:
        return device_of(self.mesh).platform

    @property
    def attention_name(self) -> str:
        """The name that reports show. It leaves out splash, which only training uses."""
        return "+".join(kernel for kernel in self.attention if kernel != "splash") or "xla"

    @property
    def head_lanes(self) -> int:
        """The multiple to which heads are padded."""
        # A TPU stores narrower heads transposed, and would copy the whole cache back for the kernel.
        return TPU_LANES if {"pallas", "splash"} & {*self.attention} else 1

    def without(self, names: Container[str]) -> "Backend":
        """This back end without the kernels and the compiler options of those names."""

        def kept(options: CompilerOptions) -> CompilerOptions:
            return tuple(option for option in options if option[0] not in names)

        return replace(
            self,
            attention=tuple(kernel for kernel in self.attention if kernel not in names),
            experts=tuple(kernel for kernel in self.experts if kernel not in names),
            matmuls=tuple(kernel for kernel in self.matmuls if kernel not in names),
            compiler_options=kept(self.compiler_options),
            decode_only_options=kept(self.decode_only_options),
            engine_only_options=kept(self.engine_only_options),
            small_step_options=kept(self.small_step_options),
            fp8_step_options=kept(self.fp8_step_options),
        )


def device_of(mesh: Mesh) -> AbstractDevice:
    """The kind of device in a mesh. An abstract mesh has one too, so tests can lower for a TPU that is not there."""
    return mesh.abstract_mesh.abstract_device


def precision_for(dtype: DTypeLike) -> jax.lax.Precision:
    """Accelerators round the operands of a float32 product unless told not to."""
    return jax.lax.Precision.HIGHEST if dtype == jnp.float32 else jax.lax.Precision.DEFAULT


def default_precision_for(dtype: DTypeLike) -> AbstractContextManager[Any]:
    """The same, for products inside kernels that take no such argument."""
    return jax.default_matmul_precision(precision_for(dtype).name.lower())
