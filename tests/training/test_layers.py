"""Layers by their number, though each trained array stacks several."""

import json

import jax
import numpy as np
import optax
import pytest

from jaxllm import training
from tests.support.checkpoints import random_ids, write_plamo
from tests.support.models import assert_close, cached_logits, load, refused

IDS = random_ids(2, 10)
SGD = optax.sgd(1.0)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """Its stacks hold the layers 0 and 2, 1 and 3, and 4."""
    return write_plamo(tmp_path_factory.mktemp("five"), num_hidden_layers=5)


def changed_layers(before, after):
    def differs(number):
        pairs = zip(*(jax.tree.leaves(model.layer(number)) for model in (before, after)), strict=True)
        return any(np.any(old != new) for old, new in pairs)

    return [number for number in range(5) if differs(number)]


@pytest.mark.parametrize("unstacked", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_per_layer_freezes_just_the_layers_that_it_names(source, unstacked):
    lm = load(source, unstacked=unstacked)
    trains = training.per_layer(lm.model, [False, True, True, False, True], others=0)
    optimizer = optax.chain(SGD, optax.stateless(lambda updates, _: optax.tree.mul(updates, trains)))
    state, _ = training.make_step(optimizer)(training.init_state(lm, optimizer), IDS)
    assert changed_layers(lm.model, state.model) == [1, 2, 4]
    assert_close(state.params["embedding"], lm.model.embedding[...], 0)


def test_per_layer_follows_adapters_and_checks_its_values(source):
    state = training.init_state(load(source), SGD, lora=training.Lora(2, targets="mlp.up", layers=[3, 0, 1]))
    for model in (state, state.model):
        spread = training.per_layer(model, np.arange(5) / 2)
        assert spread.keys() == state.params.keys()
        assert spread["blocks.0.mlp.up.lora_a"].tolist() == [[[0]]]
        assert spread["blocks.1.mlp.up.lora_b"].tolist() == [[[0.5]], [[1.5]]]
    for values in ([1, 2], "abcde"):
        with refused("one number for each of the 5 layers"):
            training.per_layer(state, values)


@pytest.mark.exhaustive
@pytest.mark.parametrize("unstacked", [False, True])
def test_lora_on_chosen_layers_trains_saves_and_merges_only_those(source, tmp_path, unstacked):
    lm, lora = load(source, unstacked=unstacked), training.Lora(2, layers=[2, 4])
    state, metrics = training.make_step(SGD, per_layer_norms=True)(training.init_state(lm, SGD, lora=lora), IDS)
    assert np.flatnonzero(metrics["layer_grad_norms"]).tolist() == [2, 4]
    assert {len(value) for value in state.params.values()} == {1}
    logits = np.asarray(jax.jit(lambda model: model(IDS))(state.model))
    assert_close(cached_logits(state.model, IDS, 8), logits[:, 7:])
    training.save(state, tmp_path / "run")
    assert json.loads((tmp_path / "run" / "jaxllm.json").read_text())["format_version"] == 3
    for merged in (lm.with_weights(state), load(tmp_path / "run")):
        assert changed_layers(lm.model, merged.model) == [2, 4]
        assert_close(merged.logits(IDS), logits)
    with refused("other adapters"):
        training.restore(training.init_state(lm, SGD, lora=training.Lora(2, layers=[0, 4])), tmp_path / "run")


@pytest.mark.parametrize(("layers", "message"), [([5], "names layer 5.*0 to 4"), ([], "one or more"), ([-1], "from 0")])
def test_bad_layers(source, layers, message):
    with refused(message):
        training.init_state(load(source), SGD, lora=training.Lora(layers=layers))
