"""Times attention over pages beside attention over rings: python experiments/benchmarks/paged_attention.py

It runs on one device of any kind, downloads nothing, and gives one line of JSON for each case. A time is that of one
global layer, with its write. On a GPU it times each kernel that serves the case, and elsewhere the one that is chosen.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.ring_shape import ring_capacity
from jaxllm.devices.sharding import build_mesh
from jaxllm.kernels.attention import attention
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.choose import attention_kernel, preferred_backend
from jaxllm.kernels.cpu_bfloat16 import storage_dtype, to_storage
from jaxllm.kernels.ring import Chunk, Extent, PageTable, Ring, Span
from jaxllm.spec import AttentionPart

LAYERS = 8  # with a cache each, so that the processor's own caches hold little of them
HOST_BYTES = 2**34  # stands for the memory of a device that does not tell
TILE = 128  # tokens of a prompt in one entry


class Case(NamedTuple):
    starts: list[int]  # the tokens that each sequence holds
    width: int  # and those that it gains


def cases(long: int) -> dict[str, Case]:
    chats = np.random.default_rng(0).lognormal(5.5, 0.7, 256).clip(8, 2047).astype(int).tolist()
    decodes = {f"decode, {rows} chats": Case(chats[:rows], 1) for rows in (8, 64, 256)}
    return {
        "decode, 1 x 4,095": Case([4095], 1),
        **decodes,
        f"decode, 63 chats and 1 x {long - 1:,}": Case([*chats[:63], long - 1], 1),
        "prefill, 512 after 0": Case([0], 512),
        "prefill, 2,048 after 2,048": Case([2048], 2048),
    }


def over_rings(case: Case) -> tuple[Span, int, int]:
    """The span, and the number and size of the pages."""
    starts = jnp.array(case.starts)
    capacity = ring_capacity(max(case.starts) + case.width)
    span = Span(jnp.arange(len(starts)), starts, jnp.full_like(starts, case.width), extent=Extent(in_order=True))
    return span, len(starts), capacity


def over_pages(case: Case, page_size: int, tile: int) -> tuple[Span, int, int]:
    counts = [-(-(start + case.width) // page_size) for start in case.starts]
    shuffled = np.split(np.random.default_rng(0).permutation(sum(counts)), np.cumsum(counts)[:-1])
    starts = jnp.array([start + step for start in case.starts for step in range(0, case.width, tile)])
    lists = [own.tolist() for own in shuffled for _ in range(0, case.width, tile)]
    table = jax.device_put(PageTable.of(lists, [0] * len(lists), sum(map(len, lists))))
    extent = Extent(max(counts) * page_size)
    return Span(starts * 0, starts, jnp.full_like(starts, tile), extent=extent, table=table), sum(counts), page_size


def timer(
    backend: Backend, layer: AttentionPart, layout: tuple[Span, int, int], int8: bool
) -> tuple[str, Callable[[], float]] | None:
    """The kernel's name and a function that times it, unless the cache is too large."""
    span, pages, page_size = layout
    kv_heads, query_dim, *dims = layer.head_shapes()
    slots, tokens = (1, pages, kv_heads, page_size), (len(span.starts), int(span.lengths[0]))
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", HOST_BYTES)
    if LAYERS * np.prod(slots) * sum(dims) * 2 > memory // 3:  # rings may be needed for two kernels at once
        return None

    def normal(*shape: int) -> jax.Array:
        return jax.random.normal(jax.random.key(0), shape, jnp.bfloat16)

    stored = jnp.int8 if int8 else storage_dtype(backend, jnp.bfloat16)
    held = [to_storage(normal(*slots, dim + -dim % backend.head_lanes), stored) for dim in dims]
    ring = Ring(held[0], held[1], (jnp.ones(slots),) * 2 if int8 else ())
    rings = [jax.tree.map(jnp.copy, ring) for _ in range(LAYERS)]
    queries, keys, values = normal(*tokens, layer.heads, query_dim), *(normal(*tokens, kv_heads, dim) for dim in dims)

    @partial(jax.jit, donate_argnums=0, compiler_options=dict(backend.compiler_options))
    def run(rings: list[Ring], span: Span, queries: jax.Array, *chunk: jax.Array) -> tuple[jax.Array, list[Ring]]:
        written = []
        for ring in rings:
            options: dict[str, Any] = {"window": None, "scale": query_dim**-0.5, "backend": backend}
            output, ring = attention(queries, *chunk, ring, jnp.int32(0), span, **options)
            queries = queries.at[..., : output.shape[3]].set(output)
            written.append(ring)
        return queries, written

    def seconds(calls: int = 4) -> float:
        nonlocal rings
        start = time.perf_counter()
        for _ in range(calls):
            output, rings = run(rings, span, queries, keys, values)
        output.block_until_ready()
        return (time.perf_counter() - start) / calls / LAYERS

    seconds(1)
    return attention_kernel(backend, queries, Chunk(keys, values), rings[0], span), seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="plamo3-31b", help="A preset or a config, for the shapes of its heads.")
    parser.add_argument("--long", type=int, default=32768, help="The tokens of the long sequence.")
    parser.add_argument("--int8", action="store_true", help="Use the int8 cache.")
    parser.add_argument("--page-size", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    layer = open_config(args.model).spec.layers[-1].attention
    chosen = preferred_backend(build_mesh({}, jax.devices()[:1]))
    backends = [chosen]
    if "mosaic" in chosen.attention:
        backends = [chosen.without({"mosaic"}), replace(chosen, attention=("mosaic",))]
    page_size = args.page_size or chosen.page_size
    for name, case in cases(args.long).items():
        timers = {}
        for backend in backends:
            # cuDNN copies the pages of each entry, so it takes a prompt as one.
            tile = case.width if "cudnn" in backend.attention else min(case.width, max(TILE, page_size))
            for cache, layout in {"rings": over_rings(case), "pages": over_pages(case, page_size, tile)}.items():
                if found := timer(backend, layer, layout, args.int8):
                    timers[f"{found[0]} over {cache}, ms"] = found[1]
        rounds = [[seconds() for seconds in timers.values()] for _ in range(args.rounds)]
        medians = (round(1e3 * statistics.median(times), 4) for times in zip(*rounds, strict=True))
        print(json.dumps({"case": name, **dict(zip(timers, medians, strict=True))}), flush=True)


if __name__ == "__main__":
    main()
