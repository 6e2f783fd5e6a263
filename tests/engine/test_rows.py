"""The parts that manage the cache as a row for each sequence. The other files here hold for any layout of the cache."""

import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.sharding import build_mesh
from jaxllm.engine.openings import Openings, shared_length
from jaxllm.engine.prefixes import PREFIX_BLOCK, Rows
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.sequence import Scored, Sequence
from jaxllm.engine.step_shapes import STRIDE, Shape, StepShapes, is_light
from jaxllm.model.decoder import Decoder
from jaxllm.requests.options import SamplingOptions
from jaxllm.requests.request import Prompt, Request
from tests.support.chips import SETTINGS


def sequence_of(ids, limit):
    """It stops at id 0."""
    return Sequence(Request(Prompt(ids), SamplingOptions(), frozenset({0})), 0, limit, None, None)


def gpu_shapes(max_length, light=False):
    return StepShapes.of(SETTINGS["gpu"](build_mesh({}, jax.devices())), 8, max_length, 0, 0, light=light)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("filling", [False, True])
def test_every_query_finds_its_own_prefix_in_a_simulated_ring(seed, filling):
    """A slot of the ring holds the whole prefix that wrote it. Replies stop early, so rows run past what they keep."""
    rng, window, capacity, groups = random.Random(seed), 20, 20 + (96, 40, 0)[seed % 3], 1 + seed % 2
    count, texts, reused = groups * (2 + seed // 2), [[]], 0
    prefills = (Shape(1, 16), Shape(1, 48), *[Shape(2, 8)] * filling)
    shapes = StepShapes(prefills, 64, 1024, decode_rows=(1, 2), stride=4, bounds=(1024,) * filling)
    scheduler = Scheduler(Rows(count, groups, [(window, capacity)], reuse=True), shapes)
    rings = [{} for _ in range(count)]
    for _ in range(400):
        if len(scheduler.running) < 2 * groups and rng.random() < 0.5:
            text = rng.choice(texts[-4:])[:400]
            prompt = text[: len(text) - rng.choice([0, 3, 50])] + rng.choices(range(1, 99), k=rng.choice([1, 9, 90]))
            scheduler.add([sequence_of(prompt, rng.randrange(70))])
        for step in scheduler.plan(decode=True):
            for source, target, length, kind, _ in step.copies:
                assert source * groups // count == target * groups // count
                before = {row: rings[row].copy() for row in (source, target)}
                for giver, taker in [(source, target), *[(target, source)] * (kind == "swap")]:
                    rings[taker] |= {at: held for at, held in before[giver].items() if at < length}
            if filling and not step.prefill:
                assert max(entry.slot % (count // groups) for entry in step.entries) < len(step.entries) // groups
            assert len({entry.slot for entry in step.entries}) == len(step.entries)
            for slot, sequence, start, length, _ in step.entries:
                for position in range(start, start + length):
                    prefix = None if sequence.done else tuple(sequence.ids[: position + 1].tolist())
                    rings[slot][position % capacity] = prefix
                    for seen in range(max(position - window + 1, 0), position if prefix else 0):
                        assert rings[slot][seen % capacity] == prefix[: seen + 1]
                    if prefix and position >= len(sequence.prompt) - 1:
                        sequence.accept(Scored(rng.randrange(40), 0.0, {}))
                if sequence and sequence.done:
                    texts.append(sequence.ids.tolist())
                    reused += sequence.cached_tokens
                    assert sequence.cached_tokens % PREFIX_BLOCK == 0
    assert reused > 500


def test_openings_agree_with_a_comparison_of_every_row():
    rng, openings, texts = np.random.default_rng(0), Openings(12), [np.zeros(0, int)] * 12
    for _ in range(500):
        row, other = rng.integers(12, size=2)
        texts[row], wanted = (rng.choice([-7, 1, 256], rng.integers(6)) for _ in range(2))
        openings.put(row, texts[row])
        openings.swap(row, other)
        texts[row], texts[other] = texts[other], texts[row]
        every = np.array([shared_length(text, wanted) for text in texts])
        for reach in (1, 3, 12):
            rows, shared, beyond = openings.nearest(wanted, reach)
            assert len(rows) <= 2 * reach
            assert shared.tolist() == every[rows].tolist()
            assert beyond == np.delete(every, rows).max(initial=0)


def test_a_prefix_is_found_behind_many_nearer_rows_that_have_overwritten_it():
    rows, opening = Rows(400, 1, [(20, 100)], reuse=True), [*range(64)]

    def assigned(prompt):
        sequence = sequence_of(prompt, 9)
        return sequence, rows.assign(sequence, rows.groups)

    first, kept = assigned(opening)
    first.num_computed += rows.advance(kept, 0, 64)
    for number in range(399):
        sequence, row = assigned([*opening, 100 + number, *[7] * 199])
        assert sequence.cached_tokens == 64
        assert rows.take_copies() == [(kept, row, 64, "copy", 0)]
        while sequence.prompt_remaining:
            sequence.num_computed += rows.advance(row, sequence.num_computed, sequence.prompt_remaining)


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
    scheduler, steps = Scheduler(Rows(8, 1, [], reuse=False), gpu_shapes(8192, light=True)), []
    for length, limit in ((5, 60), (7000, 9)):
        scheduler.add([sequence_of([7] * length, limit)])
    while new := list(scheduler.plan(decode=True)):
        steps += [step for step in new if not step.prefill]
    assert {(len(step.entries), step.width) for step in steps} == {(1, STRIDE), (8, 1)}
    assert {step.entries[0].length for step in steps[:-1] if step.width == STRIDE} == {STRIDE}


def test_a_gpus_bounds_are_whole_tiles_and_under_twice_the_longest_row():
    shapes = gpu_shapes(100_000)
    assert all(n <= shapes.decode_extent(n).longest < max(2 * n, 513) for n in range(1, 100_001, 7))
    shapes = gpu_shapes(601)
    assert (shapes.decode_extent(600).longest, shapes.prefill_extent(shapes.prefills[-1]).longest) == (640, 640)
