"""A script's engine takes much memory only while its requests need it, and only what is free."""

import gc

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
    assert lm._engine.statistics.preemptions == 1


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
