"""Several prompts in a prefill step, and decode steps no larger than they must be, with an accelerator's settings."""

from itertools import pairwise

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.sharding import build_mesh
from jaxllm.inference.options import SamplingOptions
from jaxllm.inference.prefixes import Rows
from jaxllm.inference.request import Request
from jaxllm.inference.runner import Runner
from jaxllm.inference.scheduler import Scheduler
from jaxllm.inference.step_shapes import STRIDE, StepShapes, is_light
from jaxllm.media.layout import Shown
from jaxllm.model.decoder import Decoder
from tests.support import checkpoints
from tests.support.chips import SETTINGS, load_as
from tests.support.models import assert_close, load

each_chip = pytest.mark.parametrize("chip", SETTINGS)


def shapes_for(chip, slots=64, max_length=8192):
    return StepShapes.of(SETTINGS[chip](build_mesh({}, jax.devices())), slots, max_length, 0, 0)


def planned(chip, prompts, limits, slots=64, reuse=False):
    """Every step that the scheduler plans for these prompts."""
    scheduler, steps = Scheduler(Rows(slots, 1, [], reuse=reuse), shapes_for(chip, slots)), []
    for prompt, limit in zip(prompts, limits, strict=True):
        scheduler.add(Request(Shown(prompt), SamplingOptions(), limit, frozenset(), None))
    while new := list(scheduler.plan(decode=True)):
        steps += new
    return steps


def prompts_of(lengths):
    return [checkpoints.random_ids(1, length, seed=seed)[0].tolist() for seed, length in enumerate(lengths)]


@each_chip
@pytest.mark.parametrize("slots", [8, 64])
@pytest.mark.parametrize(("length", "most"), [(40, 8), (500, 40)])
def test_64_prompts_take_few_prefill_steps(chip, slots, length, most):
    steps = planned(chip, prompts_of([length] * 64), [16] * 64, slots)
    assert sum(step.prefill for step in steps) <= most


@each_chip
def test_steps_have_few_shapes_and_freeze_no_stream(chip):
    rng, shapes = np.random.default_rng(0), shapes_for(chip)
    steps = planned(chip, prompts_of(np.exp(rng.uniform(0, 8.5, 200)).astype(int)), rng.integers(1, 99, 200))
    assert {(len(step.entries), step.width) for step in steps if step.prefill} <= set(shapes.prefills)
    assert len(shapes.prefills) <= 6
    assert max(rows * width for rows, width in shapes.prefills) <= 2048
    streams = set()
    for step, following in pairwise(steps):
        fed = [entry for entry in step.entries if entry.samples]
        streams |= {x.request for x in fed}
        streams -= {x.request for x in fed if x.start + x.length - len(x.request.prompt) + 1 >= x.request.limit}
        if step.prefill and streams:
            assert not following.prefill
            assert streams == {entry.request for entry in following.entries} - {None}


@each_chip
def test_three_that_run_on_pay_for_four_rows(chip):
    steps = planned(chip, prompts_of([40] * 64), [99 if row in (5, 40, 63) else 9 for row in range(64)])
    with_three = [x for x in steps if not x.prefill and sum(entry.length > 0 for entry in x.entries) == 3]
    assert {len(step.entries) for step in with_three} == {4}


@pytest.mark.parametrize(
    ("preset", "max_length", "cards", "light"),
    [
        ("gemma4-26b-a4b", 8192, 1, True),
        ("gemma4-26b-a4b", 131072, 1, False),
        ("gemma4-26b-a4b", 8192, 2, False),
        ("plamo3-31b", 4096, 1, False),
    ],
)
def test_a_model_is_light_if_its_layers_and_their_cache_are_small(preset, max_length, cards, light):
    backend = SETTINGS["gpu"](build_mesh({"tp": cards}, jax.devices()))
    assert is_light(Decoder(open_config(preset).spec, backend, jnp.dtype("bfloat16")), max_length) == light


def test_a_lone_row_of_a_light_model_takes_whole_strides_on_a_gpu():
    shapes = StepShapes.of(SETTINGS["gpu"](build_mesh({}, jax.devices())), 8, 8192, 0, 0, light=True)
    scheduler, steps = Scheduler(Rows(8, 1, [], reuse=False), shapes), []
    for prompt, limit in zip(prompts_of([5, 7000]), [60, 9], strict=True):
        scheduler.add(Request(Shown(prompt), SamplingOptions(), limit, frozenset(), None))
    while new := list(scheduler.plan(decode=True)):
        steps += [step for step in new if not step.prefill]
    assert {(len(step.entries), step.width) for step in steps} == {(1, STRIDE), (8, 1)}
    assert {step.entries[0].length for step in steps[:-1] if step.width == STRIDE} == {STRIDE}


def test_a_gpu_reads_less_than_twice_the_longest_row():
    shapes = shapes_for("gpu", max_length=100_000)
    assert all(n <= shapes.decode_extent(n).longest < max(2 * n, 513) for n in range(1, 100_001, 7))


def test_a_gpus_bounds_are_whole_tiles():
    shapes = shapes_for("gpu", max_length=601)
    assert (shapes.decode_extent(600).longest, shapes.prefill_extent(shapes.prefills[-1]).longest) == (640, 640)


@each_chip
def test_prompts_that_share_a_prefix_wait_for_it_and_then_share_steps(chip):
    system, *questions = prompts_of([300] + [20] * 8)
    steps = [x for x in planned(chip, [system + own for own in questions], [4] * 8, reuse=True) if x.prefill]
    assert sum(entry.length for step in steps for entry in step.entries) == 256 + 8 * (44 + 20)
    assert len(steps) <= 5


@each_chip
def test_the_first_request_asks_for_every_program_that_later_ones_run(chip, plamo, monkeypatch):
    lm, asked = load_as(chip, plamo, monkeypatch, max_batch_size=2, max_length=64), []
    compile_when_run = Runner.compile
    monkeypatch.setattr(Runner, "compile", lambda runner, x: asked.append(x) or compile_when_run(runner, x))
    lm.generate(prompts_of([3, 40, 5]), max_new_tokens=6, ignore_eos=True)
    warm_up, *when_run = asked
    assert when_run and {program for (program,) in when_run} <= set(warm_up)


@pytest.mark.exhaustive
@each_chip
def test_each_reply_equals_running_alone(chip, plamo, monkeypatch):
    """The replies end at different times, so on a GPU the rows move, and the longer ones pass a bound."""
    lm, alone = load_as(chip, plamo, monkeypatch, max_batch_size=64, max_length=600), load(plamo, max_batch_size=1)
    for length, most in ((40, 8), (500, 40)):
        prompts, before = prompts_of([length] * 64), lm._engine.statistics.prefill_steps
        common = {"temperature": 1.0, "repetition_penalty": 1.3, "top_p": 0.9, "ignore_eos": True, "logprobs": 0}
        options = [common | {"seed": row, "max_new_tokens": 24 if row % 29 == 5 else 4} for row in range(64)]
        requests = lm._engine.intake.prepare(prompts, options)
        with lm._engine.running(requests):
            replies = [lm._engine.wait(request) for request in requests]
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
