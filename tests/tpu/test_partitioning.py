"""Full-size programs split over 8 CPU devices, from shapes alone.

The partitioner is the one that a TPU uses, so bytes a device, aliasing and collectives carry over. Temporaries do not.
"""

import math
from collections import Counter

import jax
import pytest

from jaxllm.devices.sharding import build_mesh
from jaxllm.spec.storage import PLAIN
from tests.support.collectives import COLLECTIVE, exchanged_shapes
from tests.support.full_size import (
    as_published,
    cache_of,
    placed,
    pools_of,
    trace_decode,
    trace_engine,
    trace_step,
    trace_training_step,
)
from tests.support.models import shard_bytes

PERIOD = 8  # blocks in the scan's body


def on_cpus(preset="plamo3-31b", storage=PLAIN, **sizes):
    return placed(preset, build_mesh(sizes, jax.devices()), storage=storage)


def parameter_count(model):
    return sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model))


def collectives(compiled):
    """Those of the scan's body, which is the computation with the most, and all the others."""
    by_computation = sorted(map(COLLECTIVE.findall, compiled.as_text().split("\n}\n")), key=len)
    *others, body = map(Counter, by_computation)
    return body, sum(others, Counter())


def assert_holds_its_share_and_updates_the_cache_in_place(compiled, model, rings):
    memory = compiled.memory_analysis()
    assert shard_bytes(rings) == sum(2 * math.prod(array.shape) for array in jax.tree.leaves(rings)) / 8
    assert memory.alias_size_in_bytes >= shard_bytes(rings)
    weights = 2 * parameter_count(model) / model.backend.mesh.shape["tp"]
    assert memory.argument_size_in_bytes - shard_bytes(rings) == pytest.approx(weights, rel=0.01)


def test_decode_has_two_all_reduces_a_block_and_one_for_the_embedding():
    model = on_cpus(tp=8)
    compiled = trace_decode(model).lower().compile()
    assert_holds_its_share_and_updates_the_cache_in_place(compiled, model, cache_of(model).rings)
    assert collectives(compiled) == ({"all-reduce": 2 * PERIOD}, {"all-reduce": 1})


def test_a_step_exchanges_only_the_residual_stream():
    model = on_cpus(dp=2, tp=4)
    compiled = trace_step(model, 32).lower().compile()
    assert_holds_its_share_and_updates_the_cache_in_place(compiled, model, pools_of(model))
    assert collectives(compiled) == ({"all-reduce": 2 * PERIOD}, {"all-reduce": 1})
    assert max(map(math.prod, exchanged_shapes(compiled))) == 32 * model.spec.dim


@pytest.mark.parametrize("kind", ["head", "adjust", "sample", "score"])
def test_the_vocabulary_stays_split(kind):
    model = on_cpus(dp=2, tp=4)
    compiled = trace_engine(model, kind, 8).lower().compile()
    assert all(max(shape, default=1) <= model.spec.dim for shape in exchanged_shapes(compiled))


def test_a_long_chunk_is_split_by_position_between_the_products():
    model = on_cpus(tp=8)
    compiled = trace_step(model, 256).lower().compile()
    assert_holds_its_share_and_updates_the_cache_in_place(compiled, model, pools_of(model))
    # The CPU compiler makes each reduce-scatter as an all-reduce and a slice.
    assert collectives(compiled)[0] == {"all-reduce": 2 * PERIOD, "all-gather": 2 * PERIOD}
    assert max(map(math.prod, exchanged_shapes(compiled))) == 256 * model.spec.dim


@pytest.mark.slow
def test_experts_stay_on_their_devices():
    model = on_cpus("gemma4-26b-a4b", tp=8)
    compiled = trace_decode(model).lower().compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= shard_bytes(cache_of(model).rings)
    assert shard_bytes(model) == pytest.approx(2 * parameter_count(model) / 8, rel=0.01)
    assert max(map(math.prod, exchanged_shapes(compiled))) == 8 * model.spec.dim  # one token a row


@pytest.mark.slow
@pytest.mark.parametrize(("storage", "itemsize"), [(PLAIN, 2), (as_published("deepseek-v3"), 1)], ids=["BF16", "FP8"])
def test_under_fsdp_decode_moves_the_tokens_and_not_the_experts(storage, itemsize):
    model = on_cpus("deepseek-v3", storage, fsdp=4, tp=2)
    compiled = trace_decode(model).lower().compile()
    assert shard_bytes(model) == pytest.approx(itemsize * parameter_count(model) / 8, rel=0.01)
    assert max(map(math.prod, exchanged_shapes(compiled))) == model.spec.vocab_size * model.spec.dim / 2  # the head


@pytest.mark.slow
def test_the_per_layer_table_is_split_and_only_its_rows_move():
    model = on_cpus("gemma4-e2b", fsdp=4, tp=2)
    assert shard_bytes(model.per_layer_embedding.table) == 2 * 262144 * 35 * 256 / 8
    compiled = trace_decode(model).lower().compile()
    assert max(map(math.prod, exchanged_shapes(compiled))) <= model.spec.vocab_size * model.spec.dim / 2  # the head


def test_copying_a_page_exchanges_nothing():
    model = on_cpus(dp=2, tp=4)
    compiled = trace_engine(model, "copy_pages").lower().compile()
    assert compiled.memory_analysis().alias_size_in_bytes >= shard_bytes(pools_of(model))
    assert not COLLECTIVE.search(compiled.as_text())


@pytest.mark.slow
def test_training_splits_the_weights_and_both_moments_and_updates_them_in_place():
    model = on_cpus(fsdp=8)
    memory = trace_training_step(model, "plamo3-31b").lower().compile().memory_analysis()
    share = pytest.approx(3 * 4 * parameter_count(model) / 8, rel=0.01)  # three arrays of float32
    assert memory.argument_size_in_bytes == share
    assert memory.alias_size_in_bytes == share
