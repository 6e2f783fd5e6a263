"""The GPU's attention, on CPU. The dense kernel runs as it is, and a stand-in takes cuDNN's calls."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels import choose, trials
from jaxllm.kernels.ring import Chunk, PageTable, Ring, Span
from tests.support.attention import backend_for, check, check_packed, check_picture
from tests.support.checkpoints import GEMMA
from tests.support.gpu import gpu_settings, standing_in_for_cudnn
from tests.support.models import refused

# With a window the ring wraps, and it may have slack. `longest` leaves slots and a row unread.
RINGS = [
    {"window": None, "capacity": 48, "dim": 64},
    {"window": None, "capacity": 64, "dim": 128, "longest": 40, "int8": True},
    {"window": 8, "capacity": 8, "dim": 256, "longest": 40},
    {"window": 13, "capacity": 24, "dim": 64, "heads": (3, 1), "has_sinks": True},
]


@pytest.fixture
def cudnn():
    with standing_in_for_cudnn():
        yield backend_for("cudnn", widest_cudnn_head=256)


@pytest.mark.parametrize("case", [*RINGS, {"window": 1, "capacity": 8, "dim": 512}], ids=str)
def test_dense(case):
    check(backend_for("dense"), seed=0, chunk=1, total=40, **case)


@pytest.mark.parametrize("case", RINGS, ids=str)
def test_cudnn_for_first_and_later_chunks(cudnn, case):
    check(cudnn, seed=1, chunk=11, total=40, dtype=jnp.bfloat16, **case)


@pytest.mark.parametrize(("window", "packed", "has_sinks"), [(None, True, False), (5, True, True), (5, False, True)])
def test_cudnn_for_packed_documents_and_their_gradient(cudnn, window, packed, has_sinks):
    check_packed(cudnn, 0, window, 40, packed=packed, dtype=jnp.bfloat16, has_sinks=has_sinks)


def test_cudnn_and_the_masked_product_pass_their_trials(cudnn):
    spec = describe(GEMMA | {"use_bidirectional_attention": "vision"}, "test").spec
    backend = replace(cudnn, attention=("dense", "cudnn"), prefill_chunks=(16, 16), page_size=8)
    assert trials.checked_backend(backend, spec, jnp.bfloat16) == backend


def test_cudnn_for_a_picture(cudnn):
    check_picture(cudnn, dtype=jnp.bfloat16, capacity=8)


@pytest.mark.parametrize(
    ("capability", "mosaic", "time", "dim", "cache", "expected"),
    [
        (8.0, "", 1, 512, "int8", "dense"),
        (8.0, "", 2048, 128, "int8", "cudnn"),
        (8.0, "", 2048, 256, "bfloat16", "xla"),
        (9.0, "", 1, 128, "bfloat16", "dense"),
        (9.0, "", 2048, 256, "bfloat16", "cudnn"),
        (9.0, "", 2048, 512, "bfloat16", "mosaic"),
        (9.0, "", 2048, 512, "int8", "mosaic"),
        (9.0, "off", 2048, 512, "bfloat16", "xla"),
        (9.0, "decode", 1, 128, "bfloat16", "mosaic"),
        (9.0, "decode", 1, 128, "int8", "mosaic"),
        (10.0, "", 2048, 512, "bfloat16", "xla"),
    ],
)
def test_which_kernel_serves(monkeypatch, capability, mosaic, time, dim, cache, expected):
    monkeypatch.setenv("JAXLLM_MOSAIC", mosaic)
    backend = gpu_settings(build_mesh({}, jax.devices()), capability)
    tokens, half = (
        jax.ShapeDtypeStruct((1, time, 8, dim), jnp.bfloat16),
        jax.ShapeDtypeStruct((1, 1, 8, 1024, dim), cache),
    )
    ring = Ring(half, half, (half, half) if cache == "int8" else ())
    assert choose.attention_kernel(backend, tokens, Chunk(tokens, tokens), ring, Span(None, None, None)) == expected


@pytest.mark.parametrize(
    ("capability", "time", "dim", "dtype", "expected"),
    [
        (9.0, 1, 128, "bfloat16", "mosaic"),
        (9.0, 128, 128, "bfloat16", "mosaic"),
        (9.0, 1, 96, "bfloat16", "dense"),
        (9.0, 1, 128, "float32", "dense"),
        (8.0, 5, 128, "bfloat16", "dense"),
        (8.0, 128, 128, "bfloat16", "cudnn"),
        (8.0, 128, 256, "bfloat16", "xla"),
        (10.0, 1, 128, "bfloat16", "dense"),
    ],
)
def test_which_kernel_serves_pages(capability, time, dim, dtype, expected):
    backend = gpu_settings(build_mesh({}, jax.devices()), capability)
    tokens, half = (jax.ShapeDtypeStruct(shape, dtype) for shape in ((1, time, 8, dim), (1, 9, 8, 64, dim)))
    span = Span(None, None, None, table=PageTable(None, None))
    assert choose.attention_kernel(backend, tokens, Chunk(tokens, tokens), Ring(half, half), span) == expected


@pytest.mark.parametrize(
    ("dims", "expected"), [((192, 192, 128), "cudnn"), ((192, 64, 128), "mosaic"), ((512, 256, 256), "xla")]
)
def test_a_latent_never_goes_to_a_kernel_that_would_take_it_for_a_plain_value(monkeypatch, dims, expected):
    monkeypatch.setenv("JAXLLM_MOSAIC", "decode")
    backend = gpu_settings(build_mesh({}, jax.devices()), 9.0)
    queries, *chunk = (jax.ShapeDtypeStruct((1, 64, 8, dim), jnp.bfloat16) for dim in dims)
    assert choose.attention_kernel(backend, queries, Chunk(*chunk), None, Span(None, None, None)) == expected


def test_a_misspelled_setting_is_refused(monkeypatch):
    monkeypatch.setenv("JAXLLM_MOSAIC", "1")
    with refused("JAXLLM_MOSAIC must be auto, off or decode, not '1'"):
        gpu_settings(build_mesh({}, jax.devices()))
