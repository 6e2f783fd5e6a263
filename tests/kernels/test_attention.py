"""Every back end against attention with a whole mask, over seeded lengths, chunks, windows and blocks."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.families import describe
from jaxllm.kernels import attention_cudnn, attention_pallas, choose
from jaxllm.kernels.attention import attention
from jaxllm.kernels.blockwise import Ring, Span, Tiling
from jaxllm.kernels.cpu_bfloat16 import storage_dtype
from jaxllm.kernels.int8 import quantized
from jaxllm.sharding import build_mesh
from tests.support.checkpoints import PLAMO
from tests.support.models import assert_close
from tests.support.tpu_interpreter import on_simulated_tpu

SPEC = describe(PLAMO, "test").spec


def backend_for(name, **changes):
    return replace(choose.preferred_backend(build_mesh({}, jax.devices())), attention=name, **changes)


def dense(q, k, v, window):
    k, v = (np.repeat(x, q.shape[2] // k.shape[2], axis=2) for x in (k, v))
    distance = np.arange(q.shape[1])[:, None] - np.arange(q.shape[1])
    scores = np.einsum("bqhd,bkhd->bhqk", q, k, optimize=True) / np.sqrt(q.shape[-1])
    weights = np.exp(scores) * ((distance >= 0) & (distance < (window or np.inf)))
    return np.einsum("bhqk,bkhd->bqhd", weights / weights.sum(-1, keepdims=True), v, optimize=True)


def check(
    backend, *, seed, window, capacity, chunk, total, heads=(4, 2), dim=16, dtype=jnp.float32, cached=True, int8=False
):
    """Feeds two of three rows, full of stale junk, at different speeds, in chunks and in single steps."""
    rng, tolerance = np.random.default_rng(seed), 1e-5 if dtype == jnp.float32 else 3e-2
    inputs = [rng.normal(size=(2, total + chunk, n, dim)).astype(dtype) for n in (heads[0], heads[1], heads[1])]
    stored = [inputs[0], *(np.asarray(quantized(x).widened(jnp.float32)) if int8 else x for x in inputs[1:])]
    expected = dense(*(x.astype(np.float64) for x in stored), window)
    options = {"window": window, "scale": dim**-0.5, "backend": backend}
    rows, starts = np.array([2, 0], np.int32), np.zeros(2, np.int32)
    if not cached:
        span = Span(np.arange(2, dtype=np.int32), starts, starts + total + chunk)
        return assert_close(attention(*inputs, None, np.int32(0), span, **options)[0], expected, tolerance)
    shape = (2, 3, heads[1], capacity, dim + -dim % backend.head_lanes)
    stale = [np.full(shape, value, dtype).view(storage_dtype(backend, dtype)) for value in (np.nan, 99)]
    scales = tuple(np.full(shape[:-1], value, np.float32) for value in (np.nan, 99))
    ring = before = Ring(*[np.full(shape, 99, np.int8)] * 2, scales) if int8 else Ring(*stale)
    while starts.min() < total:
        width = 1 if starts.any() and rng.random() < 0.5 else chunk
        lengths = np.minimum(rng.integers(0, 2 * width, 2).clip(max=width), total - starts).astype(np.int32)
        pieces = [np.stack([x[row, start : start + width] for row, start in enumerate(starts)]) for x in inputs]
        output, ring = attention(*pieces, ring, np.int32(1), Span(rows, starts, lengths), **options)
        output, ring = jax.device_get((output, ring))
        for row, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            assert_close(output[row, :length], expected[row, start : start + length], tolerance)
        starts = starts + lengths
    for half, old in zip(ring[:2], before[:2], strict=True):
        assert np.array_equal(half[0], old[0], equal_nan=True)
        assert np.array_equal(half[1, 1], old[1, 1], equal_nan=True)


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
@pytest.mark.parametrize("seed", range(6))
def test_seeded_cases(name, seed):
    rng = np.random.default_rng(seed)
    window = [None, 1, 4, 5, 8, 13][seed]
    query_block, key_block = (int(n) for n in rng.choice([2, 4, 8], 2))
    case = {
        "seed": seed,
        "window": window,
        "capacity": -(-(window or 40) // key_block) * key_block,
        "chunk": int(rng.integers(2, 20)),
        "total": 40,
        "heads": [(4, 2), (3, 1), (2, 2)][seed % 3],
        "int8": seed in (2, 5),
    }
    backend = backend_for(name, query_block=query_block, key_block=key_block)
    check(backend, **case)
    if name != "native" and not case["int8"]:
        check(backend, **case, cached=False)


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
def test_bfloat16_at_the_default_block_sizes(name):
    check(backend_for(name), seed=0, window=257, capacity=384, chunk=300, total=700, dtype=jnp.bfloat16)


@pytest.mark.parametrize(("window", "capacity", "int8"), [(None, 16, False), (5, 8, False), (5, 8, True)])
def test_pallas_on_a_simulated_tpu(window, capacity, int8):
    backend = backend_for("pallas", query_block=4, key_block=4)
    with on_simulated_tpu():
        check(backend, seed=0, window=window, capacity=capacity, chunk=7, total=16, int8=int8)


@pytest.mark.parametrize("int8", [False, True])
def test_pallas_takes_the_heads_in_several_steps_if_they_are_large(monkeypatch, int8):
    monkeypatch.setattr(attention_pallas, "_STEP_BYTES", 1)
    backend = backend_for("pallas", query_block=2, key_block=6)  # sizes of its own, so that no earlier trace is reused
    with on_simulated_tpu():
        check(backend, seed=1, window=None, capacity=6, chunk=2, total=5, int8=int8)


@pytest.mark.parametrize("dim", [64, 72, 128, 256, 512])
def test_head_sizes(dim):
    check(backend_for("xla"), seed=dim, window=4, capacity=4, chunk=6, total=6, dim=dim, cached=False)
    check(backend_for("native"), seed=dim, window=70, capacity=128, chunk=50, total=150, dim=dim)


@pytest.mark.parametrize("window", [None, 5])
def test_the_cudnn_route_with_its_arguments_run_by_xla(monkeypatch, window):
    monkeypatch.setattr(attention_cudnn, "IMPLEMENTATION", "xla")
    for cached in (True, False):
        case = {"window": window, "capacity": window or 24, "chunk": 8, "total": 24, "cached": cached}
        check(backend_for("cudnn"), seed=1, dtype=jnp.bfloat16, **case)


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
def test_the_tokens_of_an_image_see_each_other_but_not_past_the_window(name):
    """Text, five image tokens and text, with a window of 3. Equal scores make the output show the keys seen."""
    seen = [range(1), range(6), range(6), range(1, 6), range(2, 6), range(3, 6), range(4, 7)]
    one, zeros, backend = (
        np.zeros(1, np.int32),
        np.zeros((1, 7, 2, 8), "f4"),
        backend_for(name, query_block=2, key_block=2),
    )
    span = Span(one, one, one + 7, ahead=np.array([[0, 4, 3, 2, 1, 0, 0]], np.int32))
    empty = np.zeros((1, 1, 1, 4, 8 + -8 % backend.head_lanes), "f4")
    for ring in (None, Ring(empty, empty)):
        inputs = (zeros, zeros[:, :, :1], np.eye(7, 8, dtype="f4")[None, :, None], ring, one[0], span)
        output = np.asarray(attention(*inputs, window=3, scale=1.0, backend=backend)[0])
        assert [np.flatnonzero(line).tolist() for line in output[0, :, 1]] == list(map(list, seen))


def test_work_follows_the_window_and_the_tokens_held():
    span = Span(jnp.arange(3), jnp.array([5, 100_000, 70]), jnp.array([1, 1, 0]))
    for window, expected in ((None, [1, 196, 0]), (2048, [1, 5, 0])):
        _, counts = Tiling(1, 1, 512, window, 1.0).visits(span, span.starts + span.lengths, 1)
        assert counts[:, 0].tolist() == expected


def test_temporary_memory_is_linear_in_the_length():
    def temporaries(time):
        x, one = jax.ShapeDtypeStruct((1, time, 2, 16), jnp.float32), np.zeros(1, np.int32)
        options = {"window": None, "scale": 1.0, "backend": backend_for("xla")}
        compiled = attention.lower(x, x, x, None, one[0], Span(one, one, one + time), **options).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    short, long = temporaries(8192), temporaries(16384)
    assert long <= 2.1 * short
    assert long < 16384**2 / 8


def test_a_working_kernel_is_kept():
    backend = backend_for("pallas", prefill_chunks=(8, 8))
    assert choose.checked_backend(backend, SPEC, jnp.float32) == backend


def test_a_kernel_that_cannot_run_falls_back_and_says_why():
    with pytest.warns(RuntimeWarning, match="cudnn kernel failed: .+"):
        assert choose.checked_backend(backend_for("cudnn"), SPEC, jnp.bfloat16).attention == "xla"


def test_an_option_that_the_compiler_does_not_know_is_dropped():
    known = backend_for("xla", compiler_options=(choose._NO_MERGING,))
    assert choose.checked_backend(known, SPEC, jnp.float32) == known
    with pytest.warns(RuntimeWarning, match="compiler refused"):
        assert not choose.checked_backend(
            backend_for("xla", compiler_options=(("no_such", 1),)), SPEC, jnp.float32
        ).compiler_options


def test_a_kernel_with_wrong_answers_falls_back(monkeypatch):
    monkeypatch.setattr(attention_cudnn, "attend", lambda queries, *_: queries)
    with pytest.warns(RuntimeWarning, match="differs from the portable path"):
        assert (
            choose.checked_backend(backend_for("cudnn", prefill_chunks=(8, 8)), SPEC, jnp.bfloat16).attention == "xla"
        )


@pytest.mark.accelerator
@pytest.mark.parametrize("window", [None, 2048, 2049])
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float32])
def test_kernels_on_this_accelerator(window, dtype):
    backend = choose.preferred_backend(build_mesh({}, jax.devices()))
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    case = {"window": window, "capacity": 2304 if window else 3072, "chunk": 512, "total": 2600, "heads": (8, 1)}
    for cached in (True, False):
        check(backend, seed=0, dim=128, dtype=dtype, cached=cached, **case)
    check(backend, seed=0, dim=128, dtype=dtype, int8=True, **case)
