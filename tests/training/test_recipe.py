"""A recipe's optimizer, against the textbook's equations in NumPy."""

import math
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.training.job import Job
from jaxllm.training.recipe import Recipe
from jaxllm.training.start import Start
from tests.support.checkpoints import LLAMA


def job(*, from_checkpoint=False, lora=None, **keys):
    recipe = Recipe(model="unused", data="unused", **keys)
    return Job(recipe, Start(SimpleNamespace(source=from_checkpoint), None, lora=lora), None, None, 8, 2)


def rate_at(update, peak, warmup, steps, decay):
    """Updates count from 0. The first already moves, and the one after the warm-up has the peak."""
    if update < warmup:
        return peak * (update + 1) / (warmup + 1)
    done = min((update - warmup) / (steps - warmup), 1)
    left = {"cosine": (1 + math.cos(math.pi * done)) / 2, "linear": 1 - done, "none": 1}[decay]
    return peak * (0.1 + 0.9 * left)


@pytest.mark.parametrize("decay", ["cosine", "linear", "none"])
@pytest.mark.parametrize(("given", "warmup"), [(None, 5), (0, 0), (30, 30)])
def test_the_schedule(decay, given, warmup):
    schedule = job(steps=100, learning_rate=0.5, warmup_steps=given, decay=decay).schedule()
    expected = [rate_at(update, 0.5, warmup, 100, decay) for update in range(110)]
    np.testing.assert_allclose(schedule(np.arange(110)), expected, rtol=1e-5)


def test_the_default_peaks():
    kinds = ({}, {"from_checkpoint": True}, {"from_checkpoint": True, "lora": training.Lora()})
    assert [float(job(steps=100, **kind).schedule()(5)) for kind in kinds] == pytest.approx([1e-3, 1e-5, 2e-4])


@pytest.fixture(scope="module")
def params():
    lm = jaxllm.random_model(LLAMA | {"num_hidden_layers": 2}, mesh="tp=1")
    return training.init_state(lm, optax.identity()).params


def updated(optimizer, params, each_gradients):
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradients in each_gradients:
        updates, state = update(gradients, state, params)
        params = optax.apply_updates(params, updates)
    return params


@pytest.mark.parametrize("clip_norm", [1.0, 0.0])
def test_adamw_clips_the_whole_gradient_and_decays_only_matrices(params, clip_norm):
    rng = np.random.default_rng(0)
    # Their norms are about 0.2, 200 and 2, so clipping changes the moments unequally.
    each = [{path: np.float32(rng.normal(0, size, x.shape)) for path, x in params.items()} for size in (1e-3, 1, 1e-2)]
    keys = {"steps": 4, "learning_rate": 0.1, "warmup_steps": 1, "weight_decay": 0.3, "clip_norm": clip_norm}
    actual = updated(job(**keys).optimizer(), params, each)

    for path, start in params.items():
        weight, first, second = np.asarray(start, np.float64), 0.0, 0.0
        for update, gradients in enumerate(each):
            norm = math.sqrt(sum(np.square(x, dtype=np.float64).sum() for x in gradients.values()))
            gradient = np.float64(gradients[path]) * (min(1, clip_norm / norm) if clip_norm else 1)
            first = 0.9 * first + 0.1 * gradient
            second = 0.95 * second + 0.05 * gradient**2
            direction = first / (1 - 0.9 ** (update + 1)) / (np.sqrt(second / (1 - 0.95 ** (update + 1))) + 1e-8)
            decay = 0 if "norm" in path else 0.3
            weight = weight - rate_at(update, 0.1, 1, 4, "cosine") * (direction + decay * weight)
        np.testing.assert_allclose(actual[path], weight, rtol=0, atol=1e-5, err_msg=path)


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
def test_without_a_gradient_only_what_is_decayed_shrinks(params, optimizer):
    keys = {"steps": 4, "learning_rate": 0.1, "warmup_steps": 0, "weight_decay": 0.3, "optimizer": optimizer}
    actual = updated(job(**keys).optimizer(), params, [optax.tree.zeros_like(params)])
    for path, start in params.items():
        decays = "norm" not in path and (optimizer == "adamw" or path.startswith("blocks."))
        np.testing.assert_allclose(actual[path], start * (0.97 if decays else 1), rtol=1e-6, err_msg=path)
