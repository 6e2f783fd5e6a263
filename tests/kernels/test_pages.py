"""Every attention kernel over a pool of pages. Mosaic GPU's tests are in `tests/gpu`."""

import itertools

import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.kernels import attention_cudnn
from jaxllm.kernels.attention import attention
from jaxllm.kernels.blockwise import WorkList
from jaxllm.kernels.ring import Extent, PageTable, Span
from tests.support.attention import Inputs, backend_for, stale_ring
from tests.support.gpu import standing_in_for_cudnn
from tests.support.models import assert_close
from tests.support.pages import check_pages, check_ragged
from tests.support.tpu_interpreter import on_simulated_tpu

CASES = {
    "global": {"window": None, "heads": (3, 1), "value_dim": 8},
    "window and sinks": {"window": 6, "has_sinks": True, "int8": True},
    "image": {"window": 11, "image": range(9, 22)},
    "latent": {"window": None, "heads": (16, 1), "dim": 8, "value_dim": 20, "latent": True, "int8": True},
}


@pytest.mark.parametrize("name", ["xla", "pallas", "native", "dense"])
@pytest.mark.parametrize("case", CASES)
def test_seeded_cases(name, case):
    check_pages(backend_for(name, query_block=4, key_block=8), seed=len(case), total=30, **CASES[case])


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
@pytest.mark.parametrize(("case", "row_width"), [("window and sinks", 3), ("image", 1), ("latent", 1)])
def test_a_ragged_step(name, case, row_width):
    check_ragged(backend_for(name, query_block=4, key_block=8), total=27, row_width=row_width, **CASES[case])


@pytest.mark.parametrize("image", [None, range(17, 36)])
def test_a_ragged_step_with_the_kernels_that_copy_pages(image):
    backend = backend_for("cudnn", attention=("dense", "cudnn"), fixed_loops=True)
    with standing_in_for_cudnn():
        check_ragged(backend, window=11, total=48, page_size=8, tile=16, image=image, dtype=jnp.bfloat16)


def test_a_ragged_step_on_a_simulated_tpu():
    with on_simulated_tpu():
        check_ragged(backend_for("pallas", query_block=8, key_block=8), total=27, **CASES["image"])


@pytest.mark.parametrize("name", ["xla", "pallas", "native"])
def test_bfloat16_at_the_real_sizes(name):
    page_size = 128 if name == "pallas" else 64
    case = {"page_size": page_size, "widths": (128, 1), "dtype": jnp.bfloat16, "dim": 64, "heads": (3, 1)}
    check_pages(backend_for(name), seed=0, window=300, total=650, **case)


@pytest.mark.parametrize("name", ["xla", "pallas"])
def test_a_page_may_be_larger_than_a_block_of_keys(name):
    check_pages(backend_for(name, key_block=4), seed=0, window=9, total=30, page_size=8, widths=(8, 1), int8=True)


@pytest.mark.parametrize("case", ["window and sinks", "image"])
def test_a_loop_of_fixed_length_visits_every_page(case):
    backend = backend_for("xla", query_block=4, key_block=4, fixed_loops=True)
    check_pages(backend, seed=1, total=30, **CASES[case])


@pytest.mark.parametrize(
    "case",
    [
        {"window": None},
        {"window": 11, "has_sinks": True, "int8": True},
        {"window": 11, "image": range(17, 36)},
        {"window": None, "image": range(17, 36)},
    ],
    ids=str,
)
def test_cudnn(case):
    with standing_in_for_cudnn():
        check_pages(backend_for("cudnn"), seed=2, total=50, page_size=8, widths=(16, 3), dtype=jnp.bfloat16, **case)


def test_cudnn_copies_long_sequences_one_at_a_time(monkeypatch):
    monkeypatch.setattr(attention_cudnn, "_MOST_COPIED", 64)
    case = {"window": 11, "image": range(17, 36), "page_size": 8, "widths": (16, 3), "dtype": jnp.bfloat16}
    with standing_in_for_cudnn():
        check_pages(backend_for("cudnn"), seed=2, total=50, **case)


def test_pallas_on_a_simulated_tpu():
    backend = backend_for("pallas", query_block=4, key_block=8)
    with on_simulated_tpu():
        check_pages(backend, seed=0, window=6, total=12, widths=(8, 1), int8=True)


@pytest.mark.parametrize("name", ["xla", "pallas", "native", "dense"])
@pytest.mark.parametrize("fault", [np.nan, np.finfo("f").max])
def test_a_value_that_is_or_becomes_not_finite_stays_in_its_own_sequence(name, fault):
    backend, inputs = backend_for(name, key_block=8), Inputs.random(np.random.default_rng(0), 3, 8)
    expected = inputs.expected(None)
    inputs.arrays[2][1] = fault
    zeros = np.zeros(3, np.int32)
    span = Span(zeros, zeros, zeros + 8, extent=Extent(8), table=PageTable.of([[2], [0], [1]], zeros, 5))
    ring = stale_ring(backend, inputs, 3, 8)
    output, _ = attention(*inputs.arrays, ring, jnp.int32(1), span, **inputs.options(None, backend))
    assert_close(output[::2], expected[::2], 1e-5)
    assert not (np.abs(output[1]) < 1e38).any()


@pytest.mark.parametrize("name", ["xla", "pallas", "native", "dense"])
def test_a_full_table_of_uneven_sequences_and_padding(name):
    """Padding has the start that its place last held, and no pages."""
    backend, inputs = backend_for(name, key_block=8), Inputs.random(np.random.default_rng(0), 4, 41)
    lengths, options = np.array([40, 0, 1, 9], np.int32), inputs.options(None, backend)
    lists = [list(range(11)), [], [11], [12, 13, 14]]
    span = Span(0 * lengths, 0 * lengths, lengths, extent=Extent(41), table=PageTable.of(lists, [0] * 4, 15))
    pool = stale_ring(backend, inputs, 15, 4)
    _, pool = attention(*(x[:, :40] for x in inputs.arrays), pool, jnp.int32(1), span, **options)
    is_real = lengths > 0
    span = span._replace(starts=np.where(is_real, lengths, 30), lengths=is_real.astype(np.int32))
    output, _ = attention(*(x[range(4), lengths, None] for x in inputs.arrays), pool, jnp.int32(1), span, **options)
    assert_close(output[is_real, 0], inputs.expected(None)[range(4), lengths][is_real], 1e-5)


def test_the_bound_on_a_windows_blocks_is_tight():
    span = Span(None, None, None, extent=Extent(1000))
    for size, time, window in itertools.product((1, 4, 8), (1, 2, 7), (1, 4, 5, 13)):
        seen = (range(start - window + 1, start + time) for start in range(100, 100 + size))
        assert span.most_blocks(size, time, window) == max(len({key // size for key in keys}) for keys in seen)


def test_a_work_list_skips_owners_without_work():
    owners, numbers, begins = WorkList.of(jnp.array([0, 2, 0, 0, 1, 3]), 8)
    assert owners.tolist() == [1, 1, 4, 5, 5, 5, 5, 5]
    assert numbers.tolist() == [0, 1, 0, 0, 1, 2, 3, 4]
    assert begins.tolist() == [0, 0, 2, 2, 2, 3]
