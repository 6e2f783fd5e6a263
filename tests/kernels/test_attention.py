"""Every back end against attention with a whole mask, over seeded lengths, chunks, windows and blocks."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels import attention_cudnn, attention_pallas, choose, trials
from jaxllm.kernels.attention import attention
from jaxllm.kernels.blockwise import Tiling
from jaxllm.kernels.ring import Span
from tests.support.attention import backend_for, check, check_picture
from tests.support.checkpoints import PLAMO
from tests.support.gpu import like_cudnn
from tests.support.pages import check_pages, check_ragged
from tests.support.tpu_interpreter import on_simulated_tpu

SPEC = describe(PLAMO, "test").spec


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
        "has_sinks": seed in (0, 3, 5),
    }
    backend = backend_for(name, query_block=query_block, key_block=key_block)
    check(backend, **case)
    if name != "native" and not case["int8"]:
        check(backend, **case, cached=False)


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
def test_bfloat16_at_the_default_block_sizes(name):
    check(backend_for(name), seed=0, window=257, capacity=384, chunk=300, total=700, dtype=jnp.bfloat16)


@pytest.mark.parametrize(
    ("window", "capacity", "int8"),
    [(None, 16, False), pytest.param(5, 8, False, marks=pytest.mark.exhaustive), (5, 8, True)],
)
def test_pallas_on_a_simulated_tpu(window, capacity, int8):
    backend = backend_for("pallas", query_block=4, key_block=4)
    with on_simulated_tpu():
        check(backend, seed=0, window=window, capacity=capacity, chunk=7, total=16, int8=int8)


@pytest.mark.exhaustive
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


@pytest.mark.parametrize("name", ["xla", "pallas", "native", "dense"])
def test_values_may_be_narrower_than_keys(name):
    backend = backend_for(name, query_block=4, key_block=4)
    check(backend, seed=3, window=5, capacity=8, chunk=6, total=20, dim=144, value_dim=8)


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize("name", ["xla", "pallas", "native", "dense"])
def test_a_latent_serves_as_value_and_as_part_of_the_key(name, int8):
    backend = backend_for(name, query_block=4, key_block=4)
    case = {"heads": (32, 1), "dim": 8, "value_dim": 20, "latent": True, "int8": int8}
    check(backend, seed=3, window=None, capacity=20, chunk=6, total=14, **case)


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
def test_the_tokens_of_an_image_see_each_other_but_not_past_the_window(name):
    check_picture(backend_for(name, query_block=2, key_block=2))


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
    assert trials.checked_backend(backend, SPEC, jnp.float32) == backend


def test_a_kernel_that_is_wrong_only_over_pages_falls_back(monkeypatch):
    monkeypatch.setattr(attention_pallas, "page_of", lambda rows, table, entry, *_: rows[entry])
    backend = backend_for("pallas", prefill_chunks=(8, 8), page_size=4)
    with pytest.warns(RuntimeWarning, match="pallas kernel failed: it differs"):
        assert trials.checked_backend(backend, SPEC, jnp.float32).attention == ()


def test_a_kernel_that_cannot_run_falls_back_and_says_why():
    with pytest.warns(RuntimeWarning, match="cudnn kernel failed: .+"):
        assert trials.checked_backend(backend_for("cudnn"), SPEC, jnp.bfloat16).attention == ()


def test_an_option_that_the_compiler_does_not_know_is_dropped():
    known = backend_for("xla", compiler_options=(choose._NO_MERGING,))
    assert trials.checked_backend(known, SPEC, jnp.float32) == known
    with pytest.warns(RuntimeWarning, match="compiler refused"):
        assert not trials.checked_backend(
            backend_for("xla", compiler_options=(("no_such", 1),)), SPEC, jnp.float32
        ).compiler_options


def test_a_kernel_with_wrong_answers_falls_back(monkeypatch):
    # It would be right for a first chunk without a window.
    monkeypatch.setattr(attention_cudnn, "fused", lambda *inputs, **_: like_cudnn(*inputs, causal=True))
    with pytest.warns(RuntimeWarning, match="differs from the portable path"):
        assert trials.checked_backend(backend_for("cudnn", prefill_chunks=(8, 8)), SPEC, jnp.bfloat16).attention == ()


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
    check(backend, seed=0, dim=64, value_dim=512, latent=True, dtype=dtype, **case)


@pytest.mark.accelerator
@pytest.mark.parametrize("mosaic", ["auto", "off"])
@pytest.mark.parametrize(
    "case",
    [
        {"window": None, "dim": 128},
        {"window": 300, "dim": 128, "int8": True},
        {"window": 128, "dim": 64, "has_sinks": True},
        {"window": 512, "dim": 256, "image": range(300, 580)},
        {"window": None, "dim": 512, "int8": True},
        {"window": None, "dim": 64, "value_dim": 512, "latent": True},
        {"window": None, "dim": 64, "value_dim": 512, "latent": True, "int8": True},
    ],
    ids=str,
)
def test_pages_on_this_accelerator(monkeypatch, mosaic, case):
    monkeypatch.setenv("JAXLLM_MOSAIC", mosaic)
    backend = choose.preferred_backend(build_mesh({}, jax.devices()))
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    sizes = {"total": 1500, "page_size": backend.page_size, "widths": (128, 1, 4), "heads": (8, 1)}
    check_pages(backend, seed=0, dtype=jnp.bfloat16, **sizes, **case)
    sizes = {"total": 880, "page_size": backend.page_size, "tile": backend.prompt_tile, "heads": (8, 1)}
    check_ragged(backend, dtype=jnp.bfloat16, **sizes, **case)


@pytest.mark.accelerator
@pytest.mark.parametrize("mosaic", ["auto", "decode"])
@pytest.mark.parametrize("dim", [64, 128, 256, 512])
def test_head_sizes_and_pictures_on_this_accelerator(monkeypatch, mosaic, dim):
    monkeypatch.setenv("JAXLLM_MOSAIC", mosaic)
    backend = choose.preferred_backend(build_mesh({}, jax.devices()))
    assert backend.platform != "cpu", "JAX sees no TPU or GPU"
    case = {"seed": dim, "dim": dim, "dtype": jnp.bfloat16, "chunk": 256, "total": 1000, "heads": (8, 2)}
    case["has_sinks"] = dim == 64
    check(backend, window=256, capacity=256, **case)
    check(backend, window=None, capacity=2048, longest=1024, **case)
    check_picture(backend, dim, jnp.bfloat16, capacity=128)
