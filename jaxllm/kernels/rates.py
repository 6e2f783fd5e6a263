"""What the devices really reach on one large sum or product, by XLA or by a kernel of ours, whichever is faster."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxllm.kernels.backend import Backend
from jaxllm.kernels.matmul import in_place, linear
from jaxllm.sharding import build_mesh, sharding_for

_COLUMNS = 4096
_SAMPLE_SECONDS = 1.0  # a CPU starts slowly, and a shared one loses a core for tenths of a second


def memory_rate(backend: Backend) -> float:
    """Bytes a second, over the whole mesh."""
    rows = (2**30 if backend.platform in ("cpu", "gpu") else 2**28) // (4 * _COLUMNS)  # far past any cache
    readers = (lambda _, weight, __: weight.sum(), _by_kernel)
    return 4 * rows * _COLUMNS * _best_rate(backend, readers, ((1, _COLUMNS), (rows, _COLUMNS)), jnp.float32)


def flop_rate(backend: Backend, dtype: DTypeLike) -> float:
    side = 2048 if backend.platform == "cpu" else 8192
    products = (linear,) if backend.products == "xla" else (linear, _by_kernel)
    return 2 * side**3 * _best_rate(backend, products, ((side, side),) * 2, dtype)


def _by_kernel(x: Array, weight: Array, backend: Backend) -> Array:
    return linear(x, in_place(weight, backend), backend)


def _best_rate(
    backend: Backend, functions: tuple[Callable[..., Array], ...], shapes: tuple[tuple[int, int], ...], dtype: DTypeLike
) -> float:
    """Calls a second."""
    one, on_cpu = replace(backend, mesh=build_mesh({}, backend.mesh.local_devices[:1])), backend.platform == "cpu"
    inputs = [jax.jit(partial(_varied, shape, dtype), out_shardings=sharding_for(one.mesh))() for shape in shapes]
    programs = [partial(jax.jit(function, static_argnums=2), *inputs, one) for function in functions]
    seconds = _best_seconds(programs, 2 if on_cpu else 20)
    # A host's CPU devices share its cores.
    return (jax.process_count() if on_cpu else backend.mesh.size) / seconds


def _best_seconds(programs: Sequence[Callable[[], Array]], calls: int) -> float:
    """For one call of the fastest. Several are queued at once, so that starting one is not counted."""
    for program in programs:
        program().block_until_ready()  # compiles
    rounds: list[float] = []
    while len(rounds) < 3 * len(programs) or sum(rounds) < _SAMPLE_SECONDS * len(programs):
        for program in programs:  # in turns, so that no slow spell takes all of one's rounds
            start = time.perf_counter()
            for _ in range(calls):
                result = program()
            result.block_until_ready()
            rounds.append(time.perf_counter() - start)
    return min(rounds) / calls


def _varied(shape: tuple[int, int], dtype: DTypeLike) -> Float[Array, "rows columns"]:
    """Constants draw less power, and so would run faster."""
    return ((jnp.arange(shape[0])[:, None] * 7919 + jnp.arange(shape[1]) * 104729) % 1021 / 1021 - 0.5).astype(dtype)
