"""What holds for the engine's steps on an accelerator, whatever their shapes. The devices are simulated."""

import cProfile
import gc
import weakref
from collections import defaultdict
from functools import cache

import numpy as np
import pytest

from experiments.benchmarks.simulation import PRICES, Pass, Simulation
from jaxllm.devices import costs
from jaxllm.engine.groups import SequenceGroup
from jaxllm.media.images import Picture
from jaxllm.requests.request import Prompt, SharedSeed

BLOCK = 64  # tokens, in which prefixes are matched
TOKEN_BUDGET = 2048
each_hardware = pytest.mark.parametrize("hardware", PRICES)


@cache
def _simulation(hardware, **options):
    overrides = {"num_hidden_layers": 8}
    return Simulation(
        "plamo3-31b", hardware, overrides=overrides, **{"max_batch_size": 64, "max_length": 8192} | options
    )


def simulated(hardware="h100", **options):
    """A new engine for a period of PLaMo 3 31B, and the list to which its passes are added."""
    simulation, passes = _simulation(hardware, **options), []
    simulation.restart()
    simulation.on_pass = passes.append
    return simulation, passes


def ids(length, seed):
    return np.random.default_rng(seed).integers(1000, 2000, length).tolist()


def prompts_of(lengths):
    return [ids(length, seed) for seed, length in enumerate(lengths)]


def started(engine, prompt, limit, cache_scope=0):
    request = engine.builder.prepare(prompt, {"max_new_tokens": limit}, SharedSeed(0), cache_scope=cache_scope)
    engine.add([group := SequenceGroup(request, engine.builder)])
    return group


def run_all(engine, prompts, limits):
    groups = [started(engine, prompt, int(limit)) for prompt, limit in zip(prompts, limits, strict=True)]
    for group in groups:
        engine.result(group)
    return [group.first for group in groups]


def with_prompts(passes):
    return [work for work in passes if any(chunk.is_prompt for chunk in work.chunks)]


@pytest.fixture(scope="module", params=PRICES)
def varied(request):
    """200 prompts of 1 to 5,000 tokens have run."""
    (simulation, passes), rng = simulated(request.param), np.random.default_rng(0)
    prompts = prompts_of(np.exp(rng.uniform(0, 8.5, 200)).astype(int))
    return run_all(simulation.engine, prompts, rng.integers(1, 99, 200)), passes, simulation.programs, simulation.engine


def test_each_token_is_computed_once_and_in_order(varied):
    sequences, passes, *_ = varied
    computed = defaultdict(int)
    for chunk in (chunk for work in passes for chunk in work.chunks):
        assert chunk.start == computed[chunk.sequence]
        computed[chunk.sequence] += chunk.length
    assert computed == {sequence: len(sequence.prompt) + sequence.limit - 1 for sequence in sequences}


def test_a_stream_never_waits_for_more_than_one_budget_of_prompts(varied):
    _, passes, *_ = varied
    prompt_tokens, at_last_turn = 0, {}
    for work in passes:
        for chunk in work.chunks:
            assert chunk.is_prompt or prompt_tokens - at_last_turn[chunk.sequence] <= TOKEN_BUDGET
        prompt_tokens += sum(chunk.length for chunk in work.chunks if chunk.is_prompt)
        at_last_turn |= dict.fromkeys((chunk.sequence for chunk in work.chunks), prompt_tokens)


def test_steps_keep_to_the_budget_and_to_few_programs(varied):
    _, passes, programs, _ = varied
    assert max(work.tokens for work in passes) <= TOKEN_BUDGET
    assert len(programs) <= 9


@each_hardware
def test_replies_share_the_steps_of_prompts(hardware):
    simulation, passes = simulated(hardware)
    reply, _ = run_all(simulation.engine, prompts_of([5, 8000]), [9, 1])
    assert len(passes) == 9
    assert all(reply in [chunk.sequence for chunk in work.chunks] for work in passes)


@each_hardware
@pytest.mark.parametrize("shares_prefix", [False, True])
def test_a_short_prompt_does_not_wait_for_long_ones(hardware, shares_prefix):
    simulation, passes = simulated(hardware, max_length=2**17)
    engine = simulation.engine
    for seed in range(3):
        started(engine, ids(100_000, 0 if shares_prefix else seed), 9)
    engine.step()
    engine.result(started(engine, ids(12, 9), 1))
    assert len(passes) <= 3  # the last of which was queued before the reply was read


@each_hardware
def test_a_long_prompt_does_not_starve_among_short_ones(hardware):
    simulation, passes = simulated(hardware, max_length=2**15)
    long, *_ = run_all(simulation.engine, prompts_of([20_000] + [300] * 200), [1] * 201)
    fed = [next((x.length for x in work.chunks if x.sequence is long), 0) for work in passes]
    assert sum(fed[: 20_000 // (TOKEN_BUDGET // 2) + 1]) == 20_000


@each_hardware
def test_each_step_delivers_one_token_of_a_stream(hardware):
    engine, lengths = simulated(hardware)[0].engine, []
    group = started(engine, ids(5, 0), 9)
    while not group.done:
        engine.step()
        lengths.append(len(group.first.reply))
    assert lengths == list(range(10))


def test_nothing_stays_in_use(varied):
    *_, engine = varied
    engine.step()
    assert (engine.num_running, engine.num_waiting, engine.frames_in_use) == (0, 0, 0)


@each_hardware
@pytest.mark.parametrize("slots", [8, 64])
@pytest.mark.parametrize(("length", "most"), [(40, 10), (500, 40)])
def test_64_prompts_take_few_steps(hardware, slots, length, most):
    simulation, passes = simulated(hardware, max_batch_size=slots)
    run_all(simulation.engine, prompts_of([length] * 64), [16] * 64)
    assert len(passes) <= most + 64 // slots * 15  # those of the replies


@each_hardware
def test_three_that_run_on_do_not_pay_for_all_that_have_ended(hardware):
    simulation, passes = simulated(hardware)
    run_all(simulation.engine, prompts_of([40] * 64), [99 if number in (5, 40, 63) else 9 for number in range(64)])
    assert max(work.tokens for work in passes[-60:]) <= 8


@each_hardware
def test_the_next_step_is_queued_while_the_devices_are_busy(hardware):
    simulation, _ = simulated(hardware)
    were_idle = []
    simulation.on_pass = lambda _: were_idle.append(simulation.busy_until <= simulation.now)
    run_all(simulation.engine, prompts_of([5, 3000]), [30, 20])
    assert len(were_idle) >= 30 and not any(were_idle[1:])


@each_hardware
def test_prompts_that_share_a_prefix_compute_it_once_and_then_share_steps(hardware):
    simulation, passes = simulated(hardware, prefix_cache_gib=1)
    system, *questions = prompts_of([300] + [20] * 8)
    sequences = run_all(simulation.engine, [system + own for own in questions], [4] * 8)
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [300 // BLOCK * BLOCK] * 7
    computed = sum(chunk.length for work in passes for chunk in work.chunks if chunk.is_prompt)
    assert computed == 8 * 320 - sum(sequence.cached_tokens for sequence in sequences)
    assert len(with_prompts(passes)) <= 5


def seen_by_the_second(first, second, *, scopes=(0, 0), images=(), together=False):
    """The cached tokens and the cost of each pass, which is all that a client can tell of another's prompt."""
    simulation, passes = simulated(prefix_cache_gib=1, max_batch_size=2, max_length=1024, window=20)
    engine = simulation.engine
    earlier = started(engine, Prompt(first, images), 1, scopes[0])
    if not together:
        engine.result(earlier)
    later = started(engine, Prompt(second, images), 1, scopes[1])
    engine.result(later)
    engine.result(earlier)
    return later.first.cached_tokens, [work._replace(chunks=[x[1:] for x in work.chunks]) for work in passes]


@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("length", [60, 140, 400])
def test_a_guess_shows_nothing_until_it_completes_a_block(length, together):
    secret = ids(length, 0)

    @cache
    def guess(right, scopes=(0, 0)):
        return seen_by_the_second(secret, secret[:right] + [303] * (length - right), scopes=scopes, together=together)

    for right in range(length):
        assert guess(right) == guess(right - right % BLOCK)
    assert guess(length, scopes=(1, 2)) == guess(length, scopes=(0, 2**62)) == guess(0)
    assert (guess(length, scopes=(7, 7)) == guess(0)) == (length < BLOCK)


def test_a_hit_ends_on_a_block_and_outside_every_image():
    def cached(*places):
        images = tuple((start, Picture(np.zeros((4, 4, 3), np.uint8), 70, tokens)) for start, tokens in places)
        return seen_by_the_second(ids(200, 0), ids(200, 0), images=images)[0]

    assert [cached((132, 60)), cached((135, 60)), cached((100, 60), (165, 30))] == [192, 128, 64]


def test_a_cancelled_sequence_is_freed_at_once_and_leaves_its_prefix():
    simulation, passes = simulated(prefix_cache_gib=1e-9, max_batch_size=1)
    engine = simulation.engine
    running, survivor, waiting = (started(engine, ids(70, 0), 99) for _ in range(3))
    engine.step()
    references = [weakref.ref(group.first) for group in (running, waiting)]
    passes.clear()
    gc.disable()  # a cycle would keep its images and its grammar until the next full collection
    try:
        engine.cancel([running.first, waiting.first])
        del running, waiting
        engine.step()
        assert [reference() for reference in references] == [None, None]
    finally:
        gc.enable()
    assert survivor.first.cached_tokens == BLOCK


@pytest.mark.parametrize("gib", [0, 1e-9])
def test_the_hosts_work_to_admit_a_request_does_not_grow_with_those_that_run(gib):
    def calls_to_admit(count):
        engine = simulated(max_batch_size=count, max_length=128, prefix_cache_gib=gib)[0].engine
        groups = [started(engine, [*range(BLOCK), number, 0], 9) for number in range(count)]
        with cProfile.Profile() as profile:
            while engine.num_waiting:
                engine.step(decode=False)
        assert [group.first.cached_tokens for group in groups] == [0] + [BLOCK * bool(gib)] * (count - 1)
        return sum(entry.callcount for entry in profile.getstats())

    assert calls_to_admit(1000) < 11 * calls_to_admit(100)


@each_hardware
def test_memory_decides_how_many_run_and_a_preempted_sequence_keeps_its_turn(hardware):
    simulation, passes = simulated(hardware, max_batch_size=None, max_length=2048, cache_gib=0.25)
    engine = simulation.engine
    sequences = run_all(engine, prompts_of([100] * 200), [400] * 200)
    decoded = [[x.sequence for x in work.chunks if x.start >= x.sequence.prefill_length] for work in passes]
    assert engine.cache_tokens // 500 < max(map(len, decoded)) < engine.cache_tokens // 100
    assert engine.statistics.preemptions > 0
    last_pass = {sequence: number for number, each in enumerate(decoded) for sequence in each}
    ends = [last_pass[sequence] for sequence in sequences]
    assert (np.maximum.accumulate(ends) - ends).max() <= 16  # a shorter prompt may pass, while both are prefilled


def test_a_long_sequence_holds_only_its_window_in_the_local_layers():
    simulation, _ = simulated(max_length=2**16)
    engine = simulation.engine
    group = started(engine, ids(2**15, 0), 99)
    while len(group.first.reply) < 9:
        engine.step()
    assert engine.frames_in_use == (2**15 // BLOCK + 1) + 7 * (2048 // BLOCK + 1)


def test_replies_share_their_prompts_pages():
    engine = simulated()[0].engine
    engine.add(groups := engine.groups_for([ids(1000, 0)], [{"n": 50, "max_new_tokens": 9, "temperature": 1}]))
    while not groups[0].choices[-1].reply:
        engine.step()
    assert engine.frames_in_use == 8 * (1000 // BLOCK + 50)


def test_a_long_prompt_does_not_flush_the_prefix_cache():
    """Its local pages would fill the cache three times."""
    engine = simulated(max_length=2**16, cache_gib=0.6)[0].engine
    chat, long = prompts_of([3000, 60_000])
    cached = [run_all(engine, [prompt], [2])[0].cached_tokens for prompt in (chat, long, chat, long)]
    assert cached == [0, 0, 3000 // BLOCK * BLOCK, 60_000 // BLOCK * BLOCK]


def test_a_shared_prefix_far_behind_the_window_is_kept_from_its_second_use():
    engine = simulated(max_length=2**15, cache_gib=0.5)[0].engine
    system, *documents = prompts_of([640] + [20_000] * 4)
    assert [run_all(engine, [system + own], [2])[0].cached_tokens for own in documents][2:] == [640, 640]


def test_sequences_that_share_more_pages_than_a_table_lists_take_turns():
    simulation, passes = simulated(max_length=2**17)
    document = ids(100_000, 0)
    run_all(simulation.engine, [[*document, 5 + number] for number in range(40)], [99] * 40)
    assert max(sum(not x.is_prompt for x in work.chunks) for work in passes) == 2**21 // 100_096


def test_thousands_of_replies_take_turns_within_the_budget():
    simulation, passes = simulated(max_batch_size=3000, max_length=128)
    run_all(simulation.engine, prompts_of([2] * 3000), [99] * 3000)
    assert max(work.tokens for work in passes) <= TOKEN_BUDGET
    assert max(sum(not x.is_prompt for x in work.chunks) for work in passes) == TOKEN_BUDGET // 2


def test_a_failure_in_a_prompts_prefill_leaves_no_sibling_waiting():
    engine = simulated(max_batch_size=4)[0].engine
    engine.add(groups := engine.groups_for([ids(5000, 0)], [{"n": 6, "max_new_tokens": 3, "temperature": 1}]))
    engine.step()
    groups[0].first.fail("Its logits are not finite.")
    for _ in range(20):
        engine.step()
    assert groups[0].done
    assert engine.frames_in_use == 0


@pytest.mark.parametrize(("rows", "step_seconds"), [(1, 0.0242), (8, 0.0271)])
def test_the_h100s_prices_give_the_times_that_they_were_fitted_to(rows, step_seconds):
    """On the card, prompts of 4,096 tokens took two chunks, and decode read rings of 4,608."""
    simulation = Simulation("plamo3-31b", "h100")
    spec = simulation.engine.builder.spec
    ring = costs.cache_bytes_read(spec, costs.Workload(1, 4608))
    for start in (0, 2048):
        flops = 2048 * (costs.attention_flops(spec, start) + costs.attention_flops(spec, 2048) / 2)
        simulation.queue(Pass([], 2048, 1, ring, flops))
    prefill_seconds = simulation.busy_until
    simulation.queue(Pass([], rows, rows, rows * ring))
    assert prefill_seconds == pytest.approx(0.466, rel=0.02)
    assert simulation.busy_until - prefill_seconds == pytest.approx(step_seconds, rel=0.02)
