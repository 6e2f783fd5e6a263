from functools import partial

import jax
import numpy as np
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.engine.sampling import RowOptions, Vocabulary, filtered, sample
from jaxllm.kernels.choose import portable_backend, preferred_backend
from jaxllm.requests.generation_config import generation_defaults
from jaxllm.requests.options import SamplingOptions
from tests.support.models import assert_close, refused


def probabilities(logits, options):
    """By sorting, one filter after another."""
    order = np.argsort(-logits)
    weights = np.exp((logits[order] - logits.max()).astype(float) / options.temperature)
    weights[options.top_k or len(weights) :] = 0
    if options.top_p < 1:
        weights[(np.cumsum(weights) - weights) / weights.sum() >= options.top_p] = 0
    weights[weights < options.min_p] = 0
    return (weights / weights.sum())[np.argsort(order)]


def packed(rows):
    return RowOptions.packed([RowOptions.of(options) for options in rows])


def draw(logits, rows, suppressed=()):
    logits = np.broadcast_to(np.float32(logits), (len(rows), len(logits)))
    backend = portable_backend(build_mesh({}, jax.devices()))
    program = jax.jit(partial(sample, vocabulary=Vocabulary(logits.shape[1], frozenset(suppressed)), backend=backend))
    return np.asarray(program(logits, logits, packed(rows), np.zeros((1, 1), np.int32))[0].tokens)


@pytest.mark.parametrize("bits", [1, 4])
def test_filters_equal_a_sort(bits):
    rng = np.random.default_rng(0)
    logits = rng.normal(0, 3, (200, 500)).astype(np.float32)
    rows = [
        SamplingOptions(
            temperature=rng.choice([0.7, 1, 2]),
            top_k=rng.choice([0, 1, 7, 499, 900]),
            top_p=rng.choice([1e-9, 0.3, 0.9, 1]),
            min_p=rng.choice([0, 0.05, 1]),
        )
        for _ in logits
    ]
    actual = np.asarray(jax.nn.softmax(filtered(logits, RowOptions.unpacked(packed(rows)), bits)))
    expected = np.stack([probabilities(*pair) for pair in zip(logits, rows, strict=True)])
    assert np.array_equal(actual > 0, expected > 0)
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_draws_follow_the_distribution():
    logits, count = np.array([2.0, 1.0, 0.5, 0.0, -1.0]), 4000
    rows = [SamplingOptions(temperature=1.5, top_k=4, seed=seed << 32 * (seed % 2)) for seed in range(count)]
    counts, expected = np.bincount(draw(logits, rows), minlength=5), count * probabilities(logits, rows[0])
    assert counts[4] == 0
    assert ((counts - expected)[:4] ** 2 / expected[:4]).sum() < 16.3  # chi-squared, 3 degrees, p = 0.001


def test_a_suppressed_id_is_never_drawn():
    rows = [SamplingOptions(temperature=temperature) for temperature in (1e-40, 1e30)]
    assert draw([9.0, 0.0], rows, suppressed=[0]).tolist() == [1, 1]


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": 1.5},
        {"max_new_tokens": -1},
        {"seed": -1},
        {"stop": [""]},
        {"logprobs": 21},
        {"max_tokens": 5},
    ],
)
def test_bad_options_are_named(options):
    with refused(next(iter(options))):
        SamplingOptions().updated(options)


def test_defaults_come_from_the_checkpoint():
    stated = {"eos_token_id": [1, 16], "temperature": 0.6, "top_p": 0.9, "top_k": None}
    defaults = generation_defaults(stated | {"do_sample": True}, {"eos_token_id": 2}, 3)
    assert defaults.stop_ids == {1, 2, 3, 16}
    assert defaults.options.updated({"top_k": 5, "top_p": None}) == SamplingOptions(temperature=0.6, top_p=0.9, top_k=5)
    assert generation_defaults(stated, {}, None).options.temperature == 0


def test_asking_for_a_filter_asks_for_sampling():
    assert SamplingOptions().updated({"top_p": 0.9}).temperature == 1
    assert SamplingOptions().updated({"top_p": 0.9, "temperature": 0}).temperature == 0


def test_a_setting_that_is_not_applied_is_reported():
    with pytest.warns(UserWarning, match="num_beams"):
        generation_defaults({"num_beams": 4, "typical_p": 1.0}, {}, None)


def test_the_cpu_kernels_draw_what_xla_draws():
    logits = np.random.default_rng(0).normal(size=(6, 1003)).astype(np.float32)
    rows = [RowOptions(temperature=n % 3, top_k=n, seed_low=n, alternatives=1, slot=n) for n in range(5)]
    inputs = (logits, logits[::-1].copy(), RowOptions.packed([*rows, None]), np.zeros((1, 8), np.int32))
    mesh = build_mesh({}, jax.devices()[:1])
    assert preferred_backend(mesh).products == "native"
    native, portable = (
        jax.jit(partial(sample, vocabulary=Vocabulary(1000), backend=backend(mesh)))(*inputs)
        for backend in (preferred_backend, portable_backend)
    )
    jax.tree.map(partial(assert_close, tolerance=1e-5), native, portable)
