import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm import decode, init_cache, prefill
from jaxllm.analysis.reference import run_reference
from tests.support.checkpoints import random_ids
from tests.support.models import assert_close, load, refused, with_kernels

IDS = random_ids(4, 32)
ROWS = np.arange(4)


@pytest.fixture(scope="module")
def model(plamo):
    return load(plamo).model


@pytest.fixture(scope="module")
def expected(plamo):
    return run_reference(plamo, IDS).logits


@pytest.fixture
def cache(model):
    return init_cache(model, 4, 24)


def test_every_decode_step_equals_a_pass_without_a_cache(model, cache, expected):
    lengths = np.array([3, 4, 5, 9])
    logits, cache = prefill(model, cache, IDS[:, :9], lengths)
    for position in (lengths + step for step in range(13)):
        assert_close(logits, expected[ROWS, position - 1])
        logits, cache = decode(model, cache, IDS[ROWS, position])
    assert cache.lengths.tolist() == [16, 17, 18, 22]


@pytest.mark.parametrize("chunk_size", [1, 3, 4, 8])
def test_chunks_equal_one_prefill(model, cache, expected, chunk_size):
    logits, cache = prefill(model, cache, IDS[:, :19], chunk_size=chunk_size)
    assert_close(logits, expected[:, 18])
    assert_close(decode(model, cache, IDS[:, 19])[0], expected[:, 19])


@pytest.mark.parametrize("seed", range(3))
def test_seeded_appends_over_lengths_chunks_windows_and_meshes(plamo, seed):
    rng = np.random.default_rng(seed)
    window, chunk_size = int(rng.integers(2, 14)), int(rng.integers(2, 9))
    lm = load(plamo, window=window, mesh=["tp=1", "tp=8", "dp=4,tp=2"][seed])
    model, expected = with_kernels(lm.model, query_block=4, key_block=4), run_reference(plamo, IDS, window).logits
    cache, held = init_cache(model, 4, 32), np.zeros(4, int)
    while held.min() < 32:
        lengths = np.minimum(rng.integers(0, 11, 4), 32 - held)
        tokens = np.stack([np.roll(row, -start)[:10] for row, start in zip(IDS, held, strict=True)])
        logits, cache = prefill(model, cache, tokens, lengths, chunk_size=chunk_size)
        held += lengths
        assert_close(np.asarray(logits)[lengths > 0], expected[ROWS, held - 1][lengths > 0])


def test_padding_is_known_from_lengths_and_an_empty_row_is_untouched(model, cache, expected):
    _, cache = prefill(model, cache, IDS[:, :6])
    before = jax.tree.map(lambda half: np.array(half[:, 0]), cache.rings)
    tokens = np.where(np.arange(3) < np.array([[0], [1], [2], [3]]), IDS[:, 6:9], -100)
    logits, cache = prefill(model, cache, tokens, ROWS)
    assert_close(logits[1:], expected[ROWS, 5 + ROWS][1:])
    assert jax.tree.all(jax.tree.map(lambda old, new: np.array_equal(old, new[:, 0]), before, cache.rings))


def test_a_row_that_would_overflow_is_left_as_it_is_and_gets_nan(model, cache, expected):
    _, cache = prefill(model, cache, IDS[:, :16], [16, 16, 2, 2])
    tokens = np.stack([IDS[0, 16:25], IDS[1, 16:25], IDS[2, 2:11], IDS[3, 2:11]])
    logits, cache = prefill(model, cache, tokens, [9, 8, 9, 9])
    assert np.isnan(logits).all(axis=1).tolist() == [True, False, False, False]
    held = np.array([16, 24, 11, 11])
    logits, cache = decode(model, cache, IDS[ROWS, held])
    assert np.isnan(logits[1]).all()
    assert_close(np.delete(logits, 1, 0), np.delete(expected[ROWS, held], 1, 0))
    assert cache.lengths.tolist() == [17, 24, 12, 12]


def test_a_bad_id_on_the_device_marks_its_row_and_harms_nothing(model, cache, expected):
    logits, cache = decode(model, cache, jnp.array([304, -1, *IDS[2:, 0]]))
    assert np.isnan(logits).all(axis=1).tolist() == [True, True, False, False]
    held = np.array([0, 0, 1, 1])
    assert_close(decode(model, cache, IDS[ROWS, held])[0], expected[ROWS, held])


def test_inside_a_users_jit_and_scan(model, expected):
    @jax.jit
    def run(model, ids):
        _, cache = prefill(model, init_cache(model, 4, 24), ids[:, :5], jnp.full(4, 5))
        return jax.lax.scan(lambda cache, tokens: decode(model, cache, tokens)[::-1], cache, ids[:, 5:12].T)[1]

    assert_close(run(model, IDS), expected[:, 5:12].swapaxes(0, 1))


def test_the_cache_is_consumed(model, cache):
    decode(model, cache, IDS[:, 0])
    assert all(half.is_deleted() for half in jax.tree.leaves(cache.rings))
    with refused("consumed by an earlier call"):
        decode(model, cache, IDS[:, 0])


@pytest.mark.parametrize(
    ("tokens", "lengths", "message"),
    [
        (np.full((4, 2), 304), None, "304 is out of range"),
        (np.full((4, 2), -1), None, "-1 is out of range"),
        (np.zeros((4, 2)), None, "must be integers"),
        (IDS[0], None, r"shape \[batch, time\]"),
        (IDS[:3, :2], None, "3 rows, and the cache has 4"),
        ([[1], [1, 2], [1], [1]], None, "differ in length"),
        (IDS[:, :2], [1, 1, 1, 3], "from 0 to 2"),
        (IDS[:, :25], None, "25 tokens.*24"),
    ],
)
def test_bad_input_is_refused_and_keeps_the_cache(model, cache, tokens, lengths, message):
    with refused(message):
        prefill(model, cache, tokens, lengths)
    assert cache.lengths.tolist() == [0] * 4


@pytest.mark.parametrize(
    ("batch", "length", "message"), [(0, 8, "batch_size"), (1, 1025, "1025.*1024"), (10**9, 1024, "does not fit")]
)
def test_bad_cache_sizes(model, batch, length, message):
    with refused(message):
        init_cache(model, batch, length)
