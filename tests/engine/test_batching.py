"""Whatever else runs beside a request, its replies are those that it gets alone."""

import random
from dataclasses import replace

import pytest

from jaxllm.engine import placement, scheduler
from jaxllm.kernels import choose
from tests.support import checkpoints
from tests.support.chips import SETTINGS, load_as
from tests.support.models import assert_close, load
from tests.support.steering import SCHEMAS

MAX_LENGTH = 160
KINDS = [
    {},
    {"temperature": 1.2, "top_p": 0.9},
    {"temperature": 1, "top_k": 5, "repetition_penalty": 1.4},
    {"presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {40: 3}},
    {"temperature": 1, "stop_token_ids": list(range(20, 60)), "min_new_tokens": 2},
    {"temperature": 1, "n": 3},
    {"temperature": 1, "n": 5},
    {"num_beams": 2, "n": 2},
    {"temperature": 1, "json_schema": SCHEMAS[0]},
    {"regex": "[xy]{2,9}z", "stop": "yy"},
    {"max_new_tokens": 0},  # it is only scored
    {"temperature": 1, "n": 2, "repetition_penalty": 1.4, "logprobs": 2},  # it is scored too
]


def prompts_of(lengths):
    return [checkpoints.random_ids(1, length, seed=seed)[0].tolist() for seed, length in enumerate(lengths)]


def drawn_requests(rng, count):
    """Every kind, in turn. Prompts share prefixes, pass the window, and sometimes leave the reply little room."""
    stems = prompts_of([MAX_LENGTH] * 3)
    for number in range(count):
        stem = rng.choice(stems)[: rng.choice([0, 3, 70, 130, MAX_LENGTH - 12])]
        prompt = stem + rng.choices(range(20, 200), k=rng.randint(2, 8))
        options = {"seed": number, "logprobs": 1, "max_new_tokens": rng.randint(2, 40)}
        yield prompt, options | KINDS[number % len(KINDS)]


def group_for(engine, prompt, options):
    return engine.groups_for([prompt], [options], scored=not options["max_new_tokens"] or options["logprobs"] == 2)[0]


def assert_a_mix_equals_each_alone(engine, alone, seed, count):
    """Requests arrive between steps, and some are cancelled on their way."""
    rng = random.Random(seed)
    requests, groups = list(drawn_requests(rng, count)), []
    rng.shuffle(requests)
    doomed = {}  # each with the tokens after which it is cancelled

    def step():
        engine.step()
        for group, tokens in doomed.items():
            if group.first.num_computed >= tokens:
                engine.cancel(group.sequences)

    for number, (prompt, options) in enumerate(requests):
        groups.append(group_for(engine, prompt, options))
        engine.add(groups[-1:])
        if number % 3 == 0:
            engine.add([extra := group_for(engine, prompt, options | {"max_new_tokens": 24})])
            doomed[extra] = rng.choice([0, 1, len(prompt) + 2])
        for _ in range(rng.choice([0, 1, 6])):
            step()
    while not all(group.done for group in (*groups, *doomed)):
        step()
    for group, (prompt, options) in zip(groups, requests, strict=True):
        expected = group_for(alone, prompt, options)
        with alone.running([expected]):
            alone.result(expected)
        for actual, wanted in zip(group.choices, expected.choices, strict=True):
            assert_equal_replies(actual, wanted)
    engine.step()
    assert (engine.num_running, engine.num_waiting, engine.frames_in_use) == (0, 0, 0)
    assert engine.statistics.preemptions >= count // 2
    assert any(group.first.error and group.first.num_computed for group in doomed)
    assert any(group.first.cached_tokens for group in groups)


def assert_equal_replies(actual, expected):
    mine, theirs = actual.completion(), expected.completion()
    assert (mine.token_ids, mine.text, mine.finish_reason) == (theirs.token_ids, theirs.text, theirs.finish_reason)
    assert_close(mine.logprobs + actual.scores().logprobs, theirs.logprobs + expected.scores().logprobs)


def with_small_pages(chip, source, monkeypatch, tokens, **options):
    """Each group of devices holds `tokens` in pages of 4, so that replies soon cross a page."""
    monkeypatch.setattr(scheduler, "_HEADROOM", -8)  # so that prompts are preempted too
    settings = {"cpu": choose.preferred_backend, **SETTINGS}[chip]
    with monkeypatch.context() as patch:
        patch.setattr(placement, "preferred_backend", lambda mesh: replace(settings(mesh), page_size=4))
        costs = load(source, **options)._engine.placement.cache.pages
        return load(source, cache_gib=costs.bytes_in(costs.frames_for(tokens)) / 2**30, **options)


@pytest.mark.parametrize(
    ("chip", "options", "count"),
    [
        ("cpu", {}, 24),
        pytest.param("cpu", {"mesh": "dp=2,tp=4", "draft": "lookup"}, 66, marks=pytest.mark.slow),
        pytest.param("cpu", {"draft": "itself", "unstacked": True}, 44, marks=pytest.mark.exhaustive),
        pytest.param("gpu", {}, 66, marks=pytest.mark.exhaustive),
        pytest.param("tpu", {}, 66, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_a_mix_of_every_kind_of_request_in_a_small_cache_equals_each_alone(plamo, monkeypatch, chip, options, count):
    options = {name: plamo if value == "itself" else value for name, value in options.items()}
    lm = with_small_pages(chip, plamo, monkeypatch, MAX_LENGTH, max_length=MAX_LENGTH, max_batch_size=16, **options)
    alone = load(plamo, max_batch_size=4, max_length=MAX_LENGTH, prefix_cache_gib=0)
    assert_a_mix_equals_each_alone(lm._engine, alone._engine, seed=count, count=count)


@pytest.mark.exhaustive
@pytest.mark.parametrize("chip", SETTINGS)
def test_64_replies_at_once_equal_running_alone(chip, plamo, monkeypatch):
    """The replies end at different times, and on a GPU the longer ones pass a bound."""
    lm, alone = load_as(chip, plamo, monkeypatch, max_batch_size=64, max_length=600), load(plamo, max_batch_size=1)
    for length, most in ((40, 8), (500, 40)):
        prompts, before = prompts_of([length] * 64), lm._engine.statistics.prefill_steps
        common = {"temperature": 1.0, "repetition_penalty": 1.3, "top_p": 0.9, "ignore_eos": True, "logprobs": 0}
        options = [common | {"seed": row, "max_new_tokens": 24 if row % 29 == 5 else 4} for row in range(64)]
        replies = lm.generate([{"prompt": prompt, **own} for prompt, own in zip(prompts, options, strict=True)])
        assert lm._engine.statistics.prefill_steps - before <= most
        for reply, prompt, own in zip(replies, prompts, options, strict=True):
            expected = alone.generate(prompt, **own)
            assert reply.token_ids == expected.token_ids
            assert_close(reply.logprobs, expected.logprobs)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "options", [{"mesh": "dp=2,tp=2", "prefix_cache_gib": 0.002, "draft": "lookup"}, {"unstacked": True}], ids=str
)
def test_the_gpus_settings_with_other_options(plamo, monkeypatch, options):
    prompts = prompts_of([3, 40, 41, 100, 7, 12, 64, 65, 30])
    prompts.append(prompts[3] + [5])
    lm, alone = load_as("gpu", plamo, monkeypatch, max_length=128, **options), load(plamo, max_batch_size=1)
    settings = {"max_new_tokens": 25, "ignore_eos": True}
    assert lm.generate(prompts, **settings) == alone.generate(prompts, **settings)
    for actual, expected in zip(lm.score(prompts), alone.score(prompts), strict=True):
        assert_close(actual.logprobs, expected.logprobs)
