"""Unstacked execution, and how memory grows with the context."""

import numpy as np

import jaxllm
from jaxllm.analysis.compiling import compile_step
from jaxllm.analysis.reference import run_reference
from jaxllm.model.cache import cache_shapes
from tests.support.checkpoints import LLAMA, PLAMO, random_ids, write_plamo
from tests.support.models import assert_close, cached_logits, load, shard_bytes

IDS = random_ids(2, 12)


def test_unstacked_from_either_format_equals_the_reference(tmp_path):
    source = write_plamo(tmp_path / "source", num_hidden_layers=5)
    expected = run_reference(source, IDS).logits[:, 6:]
    for location in (source, jaxllm.convert(source, tmp_path / "orbax")):
        model = load(location, mesh="tp=2", unstacked=True).model
        assert [block.mlp.up.get_value().shape[0] for block in model.blocks] == [1] * 5
        assert_close(cached_logits(model, IDS, prefilled=7), expected)


def test_random_weights_do_not_depend_on_stacking():
    stacked, apart = (jaxllm.random_model(LLAMA, mesh="tp=1", unstacked=flag).model for flag in (False, True))
    assert np.array_equal(stacked.blocks[0].mlp.up.get_value()[2:], apart.blocks[2].mlp.up.get_value())


def test_a_longer_prefill_needs_only_its_global_cache_more():
    config = PLAMO | {"window_size": 2048, "max_position_embeddings": 2**18, "head_dim": 64}
    model = jaxllm.random_model(config, mesh="tp=1").model
    temporaries, local, full = {}, {}, {}
    for length in (2**12, 2**18):
        temporaries[length] = compile_step(jaxllm.prefill, model, (1, length), length).memory_analysis()
        local[length], full[length] = map(shard_bytes, cache_shapes(model, 1, length).rings)
    assert (local[2**18], full[2**18]) == (local[2**12], 64 * full[2**12])
    growth = temporaries[2**18].temp_size_in_bytes - temporaries[2**12].temp_size_in_bytes
    assert growth < full[2**18] / 100
