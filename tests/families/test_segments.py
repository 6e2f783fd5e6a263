"""Checkpoints are stored in their model's segments, so the groups that are pinned here must never change."""

import random
from dataclasses import replace

import pytest

from jaxllm.checkpoints.opening import open_config
from jaxllm.spec import MLPSpec, segments_of
from tests.support.checkpoints import LLAMA, PLAMO

SPEC = open_config(LLAMA).spec


def layers_spelt(letters):
    return [replace(SPEC.layers[0], mlp=MLPSpec(ord(letter))) for letter in letters]


def spelling(segments):
    return [("".join(chr(block.mlp.width) for block in period), repeats) for period, repeats in segments]


@pytest.mark.parametrize(
    "groups",
    [
        [("a", 1)],
        [("a", 32)],
        [("a", 3), ("b", 58)],
        [("a", 1), ("b", 26)],
        [("ab", 12)],
        [("aaaaab", 4), ("a", 2)],
        [("aaaab", 3), ("ccccd", 4)],
        [("abc", 1), ("d", 2), ("ab", 1)],
    ],
    ids=str,
)
def test_layers_that_repeat_are_found(groups):
    layers = layers_spelt("".join(period * repeats for period, repeats in groups))
    assert spelling(segments_of(layers)) == groups


def test_every_layer_is_in_the_one_stack_that_has_its_block():
    rng = random.Random(0)
    for _ in range(200):
        runs = ("".join(rng.choices("abc", k=rng.randint(1, 3))) * rng.randint(1, 4) for _ in range(rng.randint(1, 4)))
        layers = layers_spelt("".join(runs))
        spec = replace(SPEC, segments=segments_of(layers))
        assert list(spec.layers) == layers
        held = [(layer, stack.block) for stack in spec.stacks for layer in stack.layers]
        assert sorted(held, key=lambda pair: pair[0]) == list(enumerate(layers))


@pytest.mark.parametrize(
    ("layers", "stacks"),
    [(2, [[0], [1]]), (3, [[0], [1], [2]]), (8, [[0, 3], [1, 4], [2, 5], [6], [7]])],
)
def test_plamo_keeps_a_stack_for_each_layer_after_its_last_period(layers, stacks):
    spec = open_config(PLAMO | {"sliding_window_pattern": 3, "num_hidden_layers": layers}).spec
    assert [list(stack.layers) for stack in spec.stacks] == stacks
