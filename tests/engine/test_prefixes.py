"""Prefix reuse, on a real model. test_scheduling.py has what the scheduler alone decides."""

import gc

import jax
import numpy as np
import pytest

from jaxllm.analysis.reference import run_reference
from tests.support import checkpoints
from tests.support.engine import finished
from tests.support.models import assert_close, load

SIZE = {"max_batch_size": 4, "max_length": 400}


def ids(length, seed):
    return checkpoints.random_ids(1, length, seed=seed)[0].tolist()


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"mesh": "dp=2,tp=2", "kv_dtype": "int8"}, marks=pytest.mark.exhaustive),
    ],
)
def test_reuse_gives_the_tokens_of_a_cold_run_far_past_the_window(plamo, options):
    warm, cold = load(plamo, **SIZE, **options), load(plamo, prefix_cache_gib=0, **SIZE, **options)

    def cached(prompt, count=45):
        settings = {"max_new_tokens": count, "ignore_eos": True, "repetition_penalty": 1.2, "logprobs": 0}
        (sequence,) = finished(warm._engine, [prompt], settings)
        actual, expected = sequence.completion(), cold.generate(prompt, **settings)
        assert actual.token_ids == expected.token_ids
        assert_close(actual.logprobs, expected.logprobs, 2e-2 if options else 1e-4)  # rounding to int8 may flip
        return sequence.cached_tokens, prompt + actual.token_ids

    count, chat = cached(ids(150, 0), 120)
    assert count == 0
    assert cached(chat + ids(5, 1))[0] == 256  # the next turn
    assert cached(chat[:125] + ids(9, 2))[0] == 64  # the first answer is dropped, after the window has passed it
    system = ids(130, 3)
    assert [cached(system + ids(200, seed), 3)[0] for seed in range(4, 8)] == [0, 128, 128, 128]


@pytest.fixture(scope="module")
def poisoned(tmp_path_factory):
    """Token 303 is NaN and 302 is infinite. Neither is ever sampled."""
    folder = checkpoints.write_plamo(tmp_path_factory.mktemp("poisoned"), tie_word_embeddings=False)
    embedding = checkpoints.read_tensors(folder)["model.embed_tokens.weight"].copy()
    embedding[303], embedding[302] = np.nan, np.inf
    checkpoints.edit_tensors(folder, {"model.embed_tokens.weight": embedding})
    checkpoints.edit_json(folder / "generation_config.json", suppress_tokens=[302, 303])
    return folder


@pytest.mark.slow
def test_a_prefix_stays_sound_when_what_follows_it_is_nan(poisoned):
    engine, shared = load(poisoned, prefix_cache_gib=1, max_batch_size=2, max_length=80)._engine, list(range(64))
    bad, good = finished(engine, [[*shared, 303, 4], [*shared, 7]], {"max_new_tokens": 1, "logprobs": 0})
    logprobs = good.completion().logprobs
    assert ("not finite" in str(bad.error), good.cached_tokens) == (True, 64)
    assert_close(logprobs, jax.nn.log_softmax(run_reference(poisoned, [good.prompt]).logits[0, -1]).max())


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({}, marks=pytest.mark.slow),
        pytest.param({"kv_dtype": "int8", "draft": "lookup"}, marks=pytest.mark.exhaustive),
    ],
)
def test_a_request_that_is_not_finite_harms_no_neighbour_and_no_later_one(poisoned, options):
    engine = load(poisoned, prefix_cache_gib=1, max_batch_size=2, max_length=128, **options)._engine

    def replies(*prompts):
        sequences = finished(engine, prompts, {"max_new_tokens": 9, "ignore_eos": True})
        return [None if sequence.error else sequence.completion().token_ids for sequence in sequences]

    long, short = [7, 8, 9] * 22, [5, 6]  # the short one reuses no prefix, and so takes over pages that were poisoned
    after_long, after_short = replies(long, short)
    assert after_long and after_short
    for token in (302, 303):
        bad = [*long, token, *[8] * 30]
        assert replies(bad, long, *[bad] * 20) == [None, after_long, *[None] * 20]
        assert replies(long, *[short] * 20) == [after_long, *[after_short] * 20]


def test_the_budget_bounds_the_memory_for_prefixes(plamo):
    def bytes_held(gib):
        gc.collect()
        lm = load(plamo, **SIZE, prefix_cache_gib=gib)
        before = jax.live_arrays()
        lm.generate([5], max_new_tokens=1)
        return sum(x.nbytes for x in jax.live_arrays()) - sum(x.nbytes for x in before)

    assert 0.5 < (bytes_held(2**-10) - bytes_held(1e-9)) / 2**20 < 1.01  # the sampler's state takes a little too
