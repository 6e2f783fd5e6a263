"""A script's engine takes much memory only while its requests need it, and only what is free."""

import gc
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import optax
import pytest

from jaxllm import training
from jaxllm.devices import memory
from jaxllm.devices.costs import USABLE
from tests.support.checkpoints import random_ids
from tests.support.engine import LAUNCH
from tests.support.models import load, refused

CAPACITY = 40e6  # bytes
MANY = random_ids(64, 5).tolist()
# Each may run to the end of the context, and stops at once.
UNBOUNDED = {"max_new_tokens": 1000, "min_new_tokens": 2, "stop_token_ids": list(range(270)), "logprobs": 0}


@pytest.fixture
def in_use(monkeypatch):
    """A small device, which holds the arrays that are made from now on. Gives their bytes at each launch."""
    gc.collect()
    earlier, launch, seen = jax.live_arrays(), getattr(*LAUNCH), []

    def held(_=None):
        others = {id(x) for x in earlier}
        return sum(x.nbytes for x in jax.live_arrays() if id(x) not in others)

    monkeypatch.setattr(memory, "device_capacity", lambda _: CAPACITY)
    monkeypatch.setattr(memory, "memory_in_use", held)
    monkeypatch.setattr("jaxllm.engine.placement.is_on_cpu", lambda _: False)
    monkeypatch.setattr(*LAUNCH, lambda *inputs: seen.append(held()) or launch(*inputs))
    return held, seen


@pytest.fixture
def lm(plamo, in_use):
    return load(plamo)


def test_the_whole_cache_is_taken_for_a_large_call_and_given_back(lm, in_use):
    held, seen = in_use
    alone = lm.generate(MANY[0], **UNBOUNDED)
    modest = held()
    assert lm.generate(MANY, **UNBOUNDED)[0].token_ids == alone.token_ids
    assert 0.8 * CAPACITY < max(seen) <= USABLE * CAPACITY
    assert held() < modest < 0.4 * CAPACITY


def test_a_script_that_generates_and_trains_fits(lm, in_use):
    held, seen = in_use
    optimizer = optax.adam(1e-3)
    state, step = training.init_state(lm, optimizer), training.make_step(optimizer)
    activations = jax.numpy.zeros(int(0.4 * CAPACITY), "int8")
    for _ in range(2):
        policy = lm.with_weights(state)
        replies = policy.generate(MANY, **UNBOUNDED)
        assert held() < activations.nbytes + 0.1 * CAPACITY
        state, _ = step(state, {"input_ids": [x + y.token_ids[:2] for x, y in zip(MANY, replies, strict=True)]})
    assert 0.75 * CAPACITY < max(seen) <= CAPACITY


def test_a_stream_goes_on_when_another_call_makes_the_cache_grow(lm):
    options = {"max_new_tokens": 40, "temperature": 1, "seed": 1, "ignore_eos": True}
    stream = lm.stream("abc", **options)
    first = next(stream)
    lm.generate(MANY, **UNBOUNDED)
    assert first + "".join(stream) == lm.generate("abc", **options).text
    assert lm._engine.statistics.preemptions >= 1


def test_a_paused_stream_keeps_only_what_it_needs_itself(lm, in_use):
    held, _ = in_use
    stream = lm.stream("abc", max_new_tokens=40, ignore_eos=True)
    next(stream)
    lm.generate(MANY, **UNBOUNDED)
    for prompt in MANY[:12]:
        lm.generate(prompt, **UNBOUNDED)
        assert held() < 0.4 * CAPACITY
    assert "".join(stream)


def test_scoring_many_texts_needs_no_large_cache(lm, in_use):
    lm.score(random_ids(40, 400).tolist())
    assert max(in_use[1]) < 0.4 * CAPACITY


def test_an_interrupt_while_the_cache_grows_leaves_no_stale_prefix(lm, monkeypatch):
    prompt = random_ids(1, 200)[0].tolist()
    expected = lm.generate(prompt, max_new_tokens=9)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(memory, "memory_in_use", mock.Mock(side_effect=KeyboardInterrupt))
        lm.generate(MANY, **UNBOUNDED)
    assert lm.generate(prompt, max_new_tokens=9) == expected


def test_a_stream_may_be_closed_by_a_thread_that_a_step_waits_for(lm, monkeypatch):
    stream, launch = lm.stream("abc", max_new_tokens=40, ignore_eos=True), getattr(*LAUNCH)
    next(stream)
    pool = ThreadPoolExecutor(1)
    monkeypatch.setattr(*LAUNCH, lambda *inputs: pool.submit(stream.close).result(timeout=30) or launch(*inputs))
    assert len(lm.generate(MANY, **UNBOUNDED)) == len(MANY)


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 4}], ids=str)
def test_a_search_fits_the_one_group_of_devices_that_runs_it(plamo, options):
    search = {"num_beams": 4, "max_new_tokens": 20, "ignore_eos": True}
    split, whole = (load(plamo, mesh=mesh, max_length=128, **options) for mesh in ("dp=4", "tp=1"))
    assert split.generate([5] * 60, **search) == whole.generate([5] * 60, **search)


def test_max_length_shrinks_to_fit_unless_it_was_given(plamo, monkeypatch):
    monkeypatch.setattr(memory, "device_capacity", lambda _: 1e6)
    lm = load(plamo)
    assert 512 <= lm.max_length < 1024
    assert len(lm.generate([5] * (lm.max_length - 2), ignore_eos=True).token_ids) == 2
    with refused("does not fit.*Lower max_length"):
        load(plamo, max_length=1024)


def test_beams_that_outgrow_the_cache_are_refused_and_harm_no_other_request(plamo):
    costs = load(plamo)._engine.placement.cache.pages
    lm = load(plamo, cache_gib=costs.bytes_in(costs.frames_for(128)) / 2**30)
    engine = lm._engine
    plain, wide = engine.groups_for(["a", "b"], [{"max_new_tokens": 9}, {"num_beams": 8, "ignore_eos": True}])
    with engine.running([plain, wide]), refused("does not fit in the KV cache.*raise cache_gib"):
        engine.result(wide)
    assert plain.first.completion() == lm.generate("a", max_new_tokens=9)
