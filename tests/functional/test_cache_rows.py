"""What a script can do to the rows of a cache, and the sampler that it can call."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxllm
from jaxllm.analysis.reference import run_reference
from tests.support.checkpoints import PLAMO, random_ids
from tests.support.models import assert_close, load, refused

IDS, LENGTHS = random_ids(4, 9), np.array([9, 2, 6, 7])


@pytest.fixture(scope="module")
def model(plamo):
    return load(plamo).model


def shardings(cache):
    return [x.sharding.shard_shape(x.shape) for x in jax.tree.leaves(cache)]


@pytest.mark.parametrize(
    ("mesh", "in_jit"), [("dp=2,tp=4", True), pytest.param("fsdp=4,tp=2", False, marks=pytest.mark.slow)]
)
def test_rows_are_forked_emptied_inserted_and_rested(plamo, mesh, in_jit):
    model = load(plamo, mesh=mesh).model
    _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 4, 16), IDS, LENGTHS)
    _, short = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 3), IDS[2:3, :3])  # shorter than the window

    def edit(cache, short, rows, mask, row):
        return cache.take(rows).reset(mask).insert(row, short)

    edited = (jax.jit(edit) if in_jit else edit)(cache, short, [2, 0, 0, 3], np.arange(4) == 1, 3)
    assert (shardings(edited), edited.lengths.tolist()) == (shardings(cache), [6, 0, 9, 3])
    rested, edited = jaxllm.decode(model, edited, [-1, 5, 6, 999], active=[False, True, True, False])
    logits, edited = jaxllm.decode(model, edited, [7] * 4)
    texts = [[*IDS[2, :6], 7], [5, 7], [*IDS[0], 6, 7], [*IDS[2, :3], 7]]
    assert_close(logits, np.stack([run_reference(plamo, [text]).logits[0, -1] for text in texts]))
    assert not np.asarray(rested)[[0, 3]].any()
    assert cache.take([1]).lengths.tolist() == [2]  # the source is still whole


def test_a_row_that_does_not_exist_is_refused_or_marked(model):
    cache, one = jaxllm.init_cache(model, 2, 8), jaxllm.init_cache(model, 1, 8)
    for action in (lambda: cache.take([0, 2]), lambda: cache.take([-1]), lambda: cache.insert(2, one)):
        with refused("Row -?[12] is out of range"):
            action()
    with refused("mask must be a boolean for each of the 2 rows"):
        cache.reset([0, 1])
    with refused("active must be a boolean"):
        jaxllm.decode(model, cache, [1, 2], active=[True])
    logits, _ = jaxllm.decode(model, cache.take(jnp.array([1, 2])), [1, 2])
    assert np.isnan(logits).all(axis=1).tolist() == [False, True]
    assert cache.take([0, 1]).insert(jnp.int32(-1), cache.take(jnp.array([9, 9]))).lengths.tolist() == [0, 0]
    cache.reset([True, False])
    with refused("consumed"):
        cache.take([0])


@pytest.mark.parametrize(
    ("changes", "options"),
    [({"window_size": 6}, {}), ({"num_hidden_layers": 2}, {}), ({}, {"kv_dtype": "int8"}), ({}, {"mesh": "tp=2"})],
    ids=str,
)
def test_another_models_cache_is_refused(model, changes, options):
    other = jaxllm.random_model(PLAMO | changes, **{"mesh": "tp=1", "dtype": "float32", **options}).model
    with refused("Make it with init_cache and this model"):
        jaxllm.decode(model, jaxllm.init_cache(other, 1, 8), [1])
    with refused("another model, dtype or mesh"):
        jaxllm.init_cache(model, 2, 8).insert(0, jaxllm.init_cache(other, 1, 8))


def test_sample_draws_from_the_filtered_distribution():
    logits, count = np.log(np.float32([0.1, 0.4, 0.05, 0.3, 0.15])), 4000
    tokens = jaxllm.sample(np.tile(logits, (count, 1)), jax.random.key(0), temperature=0.5, top_p=0.9)
    counts, expected = np.bincount(tokens, minlength=5), count * np.array([16, 9, 2.25]) / 27.25
    assert counts[[0, 2]].sum() == 0
    assert ((counts[[1, 3, 4]] - expected) ** 2 / expected).sum() < 13.8  # chi-squared, 2 degrees, p = 0.001


def test_sample_takes_traced_options_for_each_row_and_marks_bad_rows():
    logits = np.float32([[0, 1, 9], [0, 1, 9], [0, np.nan, 9]])
    sample = jax.jit(partial(jaxllm.sample, allowed=[True, True, False]))
    options = {"temperature": np.float32([0, 99, 1]), "top_k": np.int32([0, 1, 0])}
    assert sample(logits, jax.random.PRNGKey(1), **options).tolist() == [1, 1, -1]
    for bad in ({"top_p": 0}, {"temperature": [1, -1, 1]}, {"top_k": [1, 2]}, {"allowed": [1, 1, 0]}):
        with refused(next(iter(bad))):
            jaxllm.sample(logits, jax.random.key(0), **bad)
    with refused("key must be one key"):
        jaxllm.sample(logits, 0)


def test_sample_keeps_to_a_users_mesh_with_explicit_axes():
    logits, key = np.random.default_rng(0).normal(size=(4, 16)), jax.random.key(0)
    expected = jaxllm.sample(logits, key, top_p=0.9).tolist()
    with jax.set_mesh(jax.make_mesh((4, 2), ("x", "y"))):
        assert jaxllm.sample(jax.device_put(logits, jax.P("x", "y")), key, top_p=0.9).tolist() == expected
