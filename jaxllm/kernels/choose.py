"""The one place that picks kernels: those that a mesh has, and which of them serves each case."""

import os
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.devices.cache_size import LOGITS_AT_ONCE
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.ring_shape import TPU_LANES
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.backend import AttentionKernel, Backend, CompilerOptions, ExpertKernel, device_of, left_out
from jaxllm.kernels.expert_mlp import ExpertWeights
from jaxllm.kernels.low_rank import LowRank
from jaxllm.kernels.native import build
from jaxllm.kernels.quantized import Quantized
from jaxllm.kernels.ring import Chunk, Ring, Span
from jaxllm.kernels.settings import with_user_settings
from jaxllm.spec import ModelSpec
from jaxllm.spec.forms import MatmulKernel
from jaxllm.spec.storage import Storage

# From TPU7 on, the weights that a loop reads are otherwise retiled, and so copied, before it: a prefill's loop too.
_NO_RETILING = ("xla_tpu_control_large_2nd_minor_layout_for_x16", "false")
# Overlapping a product with its reduce-scatter, window by window, would first copy the layer's weight.
_NO_WINDOWS = ("xla_tpu_enable_windowed_einsum_for_reduce_scatter", "false")
# XLA would use half the width for the work between the kernels.
_WIDE_VECTORS = ("xla_cpu_prefer_vector_width", 512)
# Between the CPU kernels, handing a small array to XLA's own threads takes longer than the work on it.
_ONE_THREAD = (
    ("xla_disable_hlo_passes", "cpu-parallel-task-assigner"),
    ("xla_cpu_experimental_ynn_fusion_type", "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"),
)
# Merging the Q, K and V products would concatenate, and so copy, their weights on every step.
_NO_MERGING = ("xla_gpu_dot_merger_threshold_mb", 0)
# On a card, CUB would sort the logits. A CUDA graph cannot hold its call, so the host would wait inside every step.
_NO_CUB = ("xla_gpu_enable_cub_radix_sort", False)
# This lets a matrix product read part of the cache in place. From JAX 0.12 on, it does so by default.
# With this option, JAX 0.10.2 does not finish compiling even four layers.
_FUSING_SLICES = ("xla_gpu_experimental_gemm_fusion_v2", True)
# These are XLA's own defaults and the collectives, each of which would otherwise end a CUDA graph.
# NCCL inside graphs is reported to hang long training runs, so only decode and the engine, which gain most, have it.
_IN_GRAPHS = "CONDITIONAL,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,DYNAMIC_SLICE_FUSION,FUSION,COLLECTIVES"
_ONE_GRAPH = ("xla_gpu_enable_command_buffer", _IN_GRAPHS)
# XLA counts a pool that several layers write as two. It would warn of a lack of memory, and compute things twice.
_NO_REMAT = ("xla_disable_hlo_passes", "rematerialization")
# Triton would split a matmul's sum into a batch, which cuBLASLt does not take in FP8, and which costs a launch.
_NO_TRITON = ("xla_gpu_enable_triton_gemm", False)

_LEAST_CAPABILITY: dict[MatmulKernel, float] = {"fp8": 8.9, "int8": 8}
_CHIP_BUCKETS = (1, 8, 64, 128, 192, 256, 512, 1024, 2048)  # closest where the matmuls begin to bound a step
_SMALL_STEP = 2**19  # values of the residual stream, times the threads that wait while one works on them
_MOSAIC_BLOCK = 64  # must divide a page, and both sides of an expert
_MOSAIC_HEADS = {64, 128, 256, 512}
_LONGEST_DENSE_CHUNK = 8  # tokens, over pages: a sequence's last one and its draft tokens
_UNEQUAL_CUDNN_HEAD = (192, 128)  # a key's and a value's width in latent attention, which cuDNN 9.10 added
_LONGEST_CUDNN_MASK = 16384  # tokens; the mask of one row then takes 512 MiB
_MOST_TOKENS_FOR_ALL_EXPERTS = 256  # up to here, multiplying by a matrix takes no longer than reading it
_READS_FOR_A_WIDENING = 4  # on an H100, reading a quantized matrix so often costs about as much as widening it once


def portable_backend(mesh: Mesh) -> Backend:
    return Backend(mesh, query_block=256, key_block=256, prefill_chunks=(64, 512))


def preferred_backend(mesh: Mesh) -> Backend:
    platform = device_of(mesh).platform
    if platform == "tpu":
        return tpu_backend(mesh)
    if platform == "gpu":
        return gpu_backend(mesh, float(mesh.devices.flat[0].compute_capability))
    # Several CPU devices only stand in for accelerators, and would share the kernels' threads.
    if mesh.size > 1 or not build.available():
        return portable_backend(mesh)
    wide = (_WIDE_VECTORS,) if "avx512f" in build.cpu_features() else ()
    backend = replace(portable_backend(mesh), attention=("native",), products="native", compiler_options=wide)
    matmuls: tuple[MatmulKernel, ...] = ("int8",) if build.has_vnni() else ()
    return with_user_settings(replace(backend, matmuls=matmuls, small_step_options=_ONE_THREAD))


def tpu_backend(mesh: Mesh) -> Backend:
    hardware = Hardware.of(device_of(mesh).device_kind, mesh.size, mesh.size)
    backend = Backend(
        mesh,
        query_block=128,
        key_block=512,
        prefill_chunks=(128, 1024),
        token_buckets=_CHIP_BUCKETS,
        step_overhead=128,
        prompt_tile=TPU_LANES,
        sampler_buckets=(8, 32, LOGITS_AT_ONCE),
        scored_rows=LOGITS_AT_ONCE,
        page_size=TPU_LANES,  # a page's int8 scales then fill a tile's width
        writes_whole_pages=True,
        attention=("splash", "pallas"),
        experts=("megablox",),
        matmuls=tuple(hardware.chip.speed_ups) if hardware else (),
        compiler_options=(_NO_WINDOWS, _NO_RETILING) if _retiles(mesh) else (_NO_WINDOWS,),
    )
    return with_user_settings(backend)


def gpu_backend(mesh: Mesh, capability: float) -> Backend:
    """`capability` is NVIDIA's number for the card: 8.x for Ampere and Ada, 9.0 for Hopper, and more for Blackwell."""
    use = os.environ.get("JAXLLM_MOSAIC") or "auto"
    if use not in ("auto", "off", "decode"):
        raise JaxLLMError(f"JAXLLM_MOSAIC must be auto, off or decode, not {use!r}.")
    options: CompilerOptions = (_NO_MERGING, _NO_CUB)
    if (0, 11, 2) <= jax.__version_info__ < (0, 12):
        options += (_FUSING_SLICES,)
    backend = Backend(
        mesh,
        query_block=1024,  # each step of an XLA loop is several launches here, so the steps are large
        key_block=1024,
        prefill_chunks=(128, 2048),
        token_buckets=_CHIP_BUCKETS,
        step_overhead=128,
        prompt_tile=16,
        sampler_buckets=(8, 32, LOGITS_AT_ONCE),
        scored_rows=LOGITS_AT_ONCE,
        attention=("dense", "cudnn"),
        experts=("chosen", "all"),
        matmuls=tuple(kernel for kernel, least in _LEAST_CAPABILITY.items() if capability >= least),
        widest_cudnn_head=256 if capability >= 9 else 128,
        expert_tiles=32,
        fixed_loops=True,
        compiler_options=options,
        engine_only_options=(_NO_REMAT,),
        fp8_step_options=(_NO_TRITON,),
        decode_only_options=(_ONE_GRAPH,) if mesh.size > 1 else (),
    )
    has_mosaic = capability == 9 and use != "off"
    return with_user_settings(_with_mosaic(backend, for_decode=use == "decode") if has_mosaic else backend)


def _with_mosaic(backend: Backend, *, for_decode: bool) -> Backend:
    backend = replace(backend, experts=(*backend.experts, "mosaic"), matmuls=(*backend.matmuls, "dequant"))
    if for_decode:
        return replace(backend, attention=("cudnn", "mosaic", "dense"))
    # Mosaic's attention has not been timed beside the others, so over rings it serves only what would be a loop.
    return replace(backend, attention=(*backend.attention, "mosaic"))


def without_unused_matmuls(backend: Backend, storage: Storage, dtype: DTypeLike) -> Backend:
    """They would get a trial, and be suspected of any program that fails to compile."""
    used = {*storage.matmuls, "dequant"} if storage.quantized_as and dtype == jnp.bfloat16 else set()
    return backend.without({*backend.matmuls} - used)


def step_options(backend: Backend, spec: ModelSpec, storage: Storage, tokens: int) -> CompilerOptions:
    """The further compiler options for the layers of an engine's step. Experts leave XLA much work in any step."""
    if any(block.experts for block, _ in spec.stacks):
        return ()
    if "fp8" in backend.matmuls and {form.matmul for form in storage.distinct_forms} == {"fp8"}:
        return backend.fp8_step_options  # only Triton widens any other form as it reads
    is_small = backend.small_step_options and tokens * spec.dim * build.thread_count() <= _SMALL_STEP
    return backend.small_step_options if is_small else ()


def scanning_copies_weights(mesh: Mesh) -> bool:
    """A GPU copies each layer's slice of a stack. From TPU7 on, a user's `jit` lacks our options, and retiles it."""
    return device_of(mesh).platform == "gpu" or _retiles(mesh)


def attention_kernel(
    backend: Backend,
    queries: Float[Array, "batch time heads dim"],
    chunk: Chunk,
    ring: Ring | None,
    span: Span,
) -> AttentionKernel:
    """The first of the back end's kernels that serves these shapes."""
    _, time, _, dim = queries.shape
    key_dim, value_dim = chunk.keys.shape[3], chunk.values.shape[3]
    latent = dim > key_dim
    narrow = queries.dtype == jnp.bfloat16
    paged = span.table is not None
    packed = span.documents is not None
    masked = packed or span.ahead is not None
    cudnn_values = not latent and (dim == value_dim or (dim, value_dim) == _UNEQUAL_CUDNN_HEAD)
    cudnn_head = cudnn_values and dim % 8 == 0 and dim <= backend.widest_cudnn_head
    cudnn_mask = time % 8 == 0 and time <= _LONGEST_CUDNN_MASK
    cudnn_ring = ring is None or ring.page_size % 8 == 0
    mosaic_head = _suits_mosaic(dim, key_dim, value_dim)
    serves: dict[AttentionKernel, bool] = {
        "native": dim % 2 == 0 and (ring is not None or span.ahead is not None),  # it has no gradient
        "pallas": not packed,
        "splash": packed,
        "dense": ring is not None and time <= (_LONGEST_DENSE_CHUNK if paged else 1),
        "cudnn": narrow and time > 1 and cudnn_head and cudnn_ring and (cudnn_mask or not masked),
        "mosaic": narrow and mosaic_head and (ring is None or ring.page_size % _MOSAIC_BLOCK == 0),
    }
    # Mosaic reads pages where they lie. A GPU's other kernels copy them first, and need a program for each bound.
    kernels = sorted(backend.attention, key=lambda kernel: not (paged and kernel == "mosaic"))
    return next((kernel for kernel in kernels if serves[kernel] and kernel not in left_out.value), "xla")


def reads_pages_in_place(backend: Backend, spec: ModelSpec, dtype: DTypeLike) -> bool:
    """Whether attention costs what the sequences hold. Otherwise it costs what a step's bounds allow."""
    if not backend.fixed_loops:
        return True
    heads = (block.attention.head_shapes() for block, _ in spec.stacks)
    return "mosaic" in backend.attention and dtype == jnp.bfloat16 and all(_suits_mosaic(*dims) for _, *dims in heads)


def _suits_mosaic(query_dim: int, key_dim: int, value_dim: int) -> bool:
    is_latent = query_dim > key_dim
    return {key_dim, value_dim} <= _MOSAIC_HEADS and (not is_latent or key_dim == _MOSAIC_BLOCK)


def expert_kernel(
    backend: Backend, tokens: int, active: int, shape: tuple[int, int, int], weights: ExpertWeights, dtype: DTypeLike
) -> ExpertKernel:
    """The first of the back end's kernels that serves so many tokens on a device, which each choose `active`.

    `shape` is the number of experts, and what a device holds of an expert's width and of the model's.
    `dtype` is that of the tokens.
    """
    count, width, dim = shape
    quantized = [weight for weight in weights if isinstance(weight, Quantized)]
    has_blocks = not all(weight.form.has_plain_codes for weight in quantized)
    is_adapted = any(isinstance(weight, LowRank) for weight in weights)
    has_whole_tiles = width % _MOSAIC_BLOCK == 0 and dim % _MOSAIC_BLOCK == 0
    suits_mosaic = dtype == jnp.bfloat16 and not is_adapted and has_whole_tiles
    stays_quantized = suits_mosaic and all(weight.suits_dequant_kernel(backend, dtype) for weight in quantized)
    is_grouped_early = has_blocks and stays_quantized and "mosaic" in {*backend.experts} - {*left_out.value}
    is_widened = has_blocks and not is_grouped_early  # by the kernel for all experts
    serves: dict[ExpertKernel, bool] = {
        "megablox": not (quantized or is_adapted),
        "chosen": tokens * active <= count * (_READS_FOR_A_WIDENING if is_widened else 1),
        "all": tokens <= _MOST_TOKENS_FOR_ALL_EXPERTS and not is_grouped_early,
        "mosaic": suits_mosaic,
    }
    return next((kernel for kernel in backend.experts if serves[kernel] and kernel not in left_out.value), "xla")


def _retiles(mesh: Mesh) -> bool:
    """On these chips XLA gives 16-bit arrays larger tiles by default, as JAX's `tpu_info` says."""
    return re.match("TPU[78]", device_of(mesh).device_kind) is not None
