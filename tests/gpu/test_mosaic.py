"""The Mosaic GPU kernels in JAX's interpreter, where a read out of bounds raises and unwritten memory holds NaN."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.families import describe
from jaxllm.kernels import attention_mosaic, mosaic, quantized_mosaic, trials
from jaxllm.kernels.choose import portable_backend
from jaxllm.spec.storage import Storage
from tests.support import attention, experts, pages
from tests.support.checkpoints import PLAMO
from tests.support.quantized import check_matmul

pytestmark = pytest.mark.gpu_compile


@pytest.fixture
def backend(monkeypatch):
    kernels, launch = [], mosaic.kernel
    monkeypatch.setattr(mosaic, "kernel", lambda *x, **y: kernels.append(1) or launch(*x, **y))
    quantized_mosaic.matmul.clear_cache()  # or a kernel that an earlier test traced would not be counted
    yield replace(portable_backend(build_mesh({}, jax.devices())), attention=("mosaic",), experts=("mosaic",))
    assert kernels


@pytest.mark.parametrize(
    "case",
    [
        {"dim": 64, "window": None, "capacity": 256, "heads": (2, 2), "chunk": 100, "total": 200},
        {"dim": 128, "window": 70, "capacity": 128, "heads": (3, 1), "chunk": 50, "total": 200},
        {"dim": 256, "window": 64, "capacity": 64, "heads": (2, 1), "chunk": 40, "total": 100, "value_dim": 64},
        {"dim": 512, "window": None, "capacity": 128, "heads": (2, 1), "chunk": 32, "total": 70},
    ],
    ids=str,
)
def test_attention_over_a_ring(backend, case):
    attention.check(backend, seed=2, dtype=jnp.bfloat16, **case)


@pytest.mark.parametrize(
    "case",
    [
        {"dim": 64, "window": None, "heads": (2, 2), "total": 330},
        {"dim": 128, "window": 70, "heads": (3, 1), "int8": True, "has_sinks": True, "image": range(130, 200)},
        {"dim": 64, "value_dim": 512, "latent": True, "window": None, "heads": (2, 1), "int8": True},
    ],
    ids=str,
)
def test_attention_over_pages(backend, case):
    case = {"total": 210, "page_size": 64, "widths": (64, 1)} | case
    pages.check_pages(backend, seed=2, dtype=jnp.bfloat16, **case)


@pytest.mark.parametrize(
    "case",
    [
        {"dim": 64, "window": 70, "heads": (8, 1), "image": range(50, 90), "total": 100},
        {"dim": 64, "window": None, "heads": (6, 2), "row_width": 3, "int8": True, "has_sinks": True, "total": 270},
    ],
    ids=str,
)
def test_a_ragged_step(backend, case):
    pages.check_ragged(backend, page_size=64, tile=16, dtype=jnp.bfloat16, **case)


@pytest.mark.parametrize("lengths", [[262144], [100_000, *[300] * 511], [4096] * 8, [0] * 4, [70_000] * 20 + [1] * 9])
def test_splits_cover_each_tiles_keys_once_and_share_them_evenly(lengths):
    ends, busy = np.repeat(lengths, 64).reshape(-1, 64), 33
    splits, by_tile = jax.device_get(attention_mosaic._split(jnp.asarray(0 * ends), jnp.asarray(ends), 32, busy))
    blocks = -(-np.array(lengths) // 64)
    for tile, own in enumerate(by_tile):
        tiles, firsts, counts = (x[own[own < len(splits.tiles)]] for x in splits)
        assert set(tiles) == ({tile} if blocks[tile] else set())
        assert [*firsts, blocks[tile]] == [0, *np.cumsum(counts)]
    assert splits.block_counts.sum() == blocks.sum()
    assert splits.block_counts.max() <= 2 * -(-blocks.sum() // busy)


def test_attention_passes_its_trial(backend):
    spec = describe(PLAMO | {"head_dim": 64, "num_attention_heads": 2, "num_key_value_heads": 1}, "test").spec
    assert trials.checked_backend(backend, spec, jnp.bfloat16, Storage(int8_cache=True)) == backend


def test_attention_within_a_picture(backend):
    attention.check_picture(backend, 64, jnp.bfloat16, capacity=64)


def test_attention_over_packed_documents_has_a_gradient(backend):
    attention.check_packed(backend, 0, 33, 100, dim=64, rows=1, dtype=jnp.bfloat16, has_sinks=True)


def test_experts_and_their_gradient(backend):
    experts.check(backend, dtype=jnp.bfloat16, biased=True, dim=320, width=128, time=40, count=4)


@pytest.fixture
def dequantizing(backend):
    return replace(backend, attention=(), matmuls=("dequant",))


@pytest.mark.parametrize(
    ("form", "block", "tokens"),
    [
        ("INT4", (1, 32), 1),
        ("INT4", (1, 64), 130),
        ("INT4", (1, 512), 9),
        ("asymmetric INT4", (1, 128), 20),
        ("NVFP4", (1, 16), 3),
        ("MXFP4", None, 8),
        ("FP8", (128, 128), 33),
    ],
    ids=str,
)
def test_a_quantized_matmul_and_its_gradient(dequantizing, form, block, tokens):
    check_matmul(dequantizing, form, block, tokens)


@pytest.mark.parametrize(("axes", "share"), [(("mlp", "embed"), (128, 512)), (("embed", "mlp"), (256, 256))], ids=str)
def test_each_device_gives_the_dequant_kernel_its_own_share(monkeypatch, axes, share):
    """XLA stands in for the kernel: the interpreter's last check on one device trips over the others' barriers."""
    shapes = []

    def in_xla(x, weight, dtype, interpret):
        shapes.append(weight.shape)
        return (x @ weight.as_array(jnp.float32).T).astype(dtype)

    monkeypatch.setattr(quantized_mosaic, "matmul", in_xla)
    backend = replace(portable_backend(build_mesh({"tp": 2}, jax.devices())), matmuls=("dequant",))
    check_matmul(backend, "INT4", (1, 32), 5, axes)
    assert set(shapes) == {share}


@pytest.mark.parametrize("form", ["MXFP4", "INT4", "INT8", "FP8 by row"])
def test_quantized_experts(dequantizing, monkeypatch, form):
    inputs, launch = set(), quantized_mosaic.tiled_matmul
    monkeypatch.setattr(
        quantized_mosaic, "tiled_matmul", lambda x, *y, **z: inputs.add(x.shape[-1]) or launch(x, *y, **z)
    )
    assert experts.check_quantized(dequantizing, form, jnp.bfloat16, dim=128, width=64, time=9) == "mosaic"
    assert inputs == {128, 64}  # on the way in, and on the way out


def test_a_dequant_kernel_with_wrong_answers_fails_its_trial(dequantizing, monkeypatch):
    spec, storage, right = describe(PLAMO, "test").spec, Storage("int4"), quantized_mosaic.matmul
    assert trials.checked_backend(dequantizing, spec, jnp.bfloat16, storage).matmuls == ("dequant",)
    monkeypatch.setattr(quantized_mosaic, "matmul", lambda *x, **y: 1.1 * right(*x, **y))
    with pytest.warns(RuntimeWarning, match="the dequant kernel failed"):
        assert not trials.checked_backend(dequantizing, spec, jnp.bfloat16, storage).matmuls
