"""How a model's layers lie in pages, and how large its cache is, at full size and by arithmetic."""

import math

import numpy as np
import pytest

from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.cache_size import CacheOptions, PageCosts, cache_size
from jaxllm.devices.costs import ONE_DEVICE, Workload, cache_bytes_held
from jaxllm.devices.hardware import GIB
from jaxllm.devices.page_layout import page_layout
from jaxllm.families.presets import preset_names

SPECS = {name: open_config(name).spec for name in preset_names()}


def sized(preset, gib, *, draft=None, on_cpu=False, **given):
    pages = PageCosts.of([(SPECS[name], Workload(1, 1)) for name in (preset, draft) if name], ONE_DEVICE, 64, 1)
    return cache_size(SPECS[preset], pages, ONE_DEVICE, gib * GIB, CacheOptions(**given), on_cpu=on_cpu)


@pytest.mark.parametrize("preset", SPECS)
@pytest.mark.parametrize("unstacked", [False, True])
def test_each_layer_has_a_place_of_its_own_and_little_is_wasted(preset, unstacked):
    spec = SPECS[preset].unstacked() if unstacked else SPECS[preset]
    layout = page_layout(spec)
    assert (layout.kinds, layout.pools) == (page_layout(SPECS[preset]).kinds, page_layout(SPECS[preset]).pools)
    places = [
        (kind, first + n) for x, (kind, first) in layout.stacks.items() for n in range(len(spec.stacks[x].layers))
    ]
    assert len(set(places)) == len(places)
    assert {*map(layout.array_of, layout.stacks)} == {*range(len(layout.arrays))}
    assert all(n < layout.kinds[kind].frames * layout.pools[layout.kinds[kind].pool].layers for kind, n in places)
    pages = PageCosts.of([(spec, Workload(1, 1))], ONE_DEVICE, 64, 1)
    assert 1 <= pages.bytes_in(pages.frames_for(1)) / (64 * cache_bytes_held(spec, Workload(1, 1))) <= 1.05


def test_plamos_local_and_global_pages_share_one_pool():
    layout = page_layout(SPECS["plamo3-31b"])
    assert [pool.layers for pool in layout.pools] == [8]
    assert layout.kinds == [(0, 2048, 7), (0, None, 1)]


@pytest.mark.parametrize("preset", ["plamo3-31b", "qwen3-32b"])
@pytest.mark.parametrize("gib", [0.5, 3, 12, 60])
def test_max_length_is_the_context_or_the_most_that_fits(preset, gib):
    cache, context = sized(preset, 100, cache_bytes=gib * GIB), SPECS[preset].context_length
    assert 0.98 * gib * GIB < cache.bytes <= gib * GIB
    assert sized(preset, 100, cache_bytes=gib * GIB, max_length=cache.max_length)
    assert cache.max_length == context or not sized(preset, 100, cache_bytes=gib * GIB, max_length=cache.max_length + 1)


def test_a_long_default_context_leaves_gemma_most_of_its_local_pages():
    default, short = sized("gemma4-31b", 13), sized("gemma4-31b", 13, max_length=4096)
    assert 50_000 < default.max_length < SPECS["gemma4-31b"].context_length
    assert default.tokens >= 0.74 * short.tokens
    assert sized("gemma4-31b", 13, max_length=100_000).max_length == 100_000


def test_any_cache_fits_its_room_and_holds_one_sequence_of_max_length():
    rng = np.random.default_rng(0)
    for _ in range(300):
        preset, draft = rng.choice(list(SPECS)), rng.choice([None, "plamo3-610m"])
        gib = math.inf if rng.random() < 0.05 else 2 ** rng.uniform(-3, 8)
        given = {
            "max_length": int(rng.integers(1, SPECS[preset].context_length)),
            "max_batch_size": int(2 ** rng.uniform(0, 12)),
            "cache_bytes": 2 ** rng.uniform(25, 36),
            "prefix_bytes": 2 ** rng.uniform(0, 32),
        }
        given = {name: value for name, value in given.items() if rng.random() < 0.4}
        if cache := sized(preset, gib, draft=draft, on_cpu=rng.random() < 0.5, **given):
            assert cache.bytes <= gib * GIB
            assert (cache.pages.frames_for(cache.max_length) <= cache.frames).all()
            assert (cache.modest_frames > 0).all() and (cache.modest_frames <= cache.frames).all()
            assert cache.max_length == given.get("max_length", cache.max_length)


def test_a_cache_is_no_larger_than_its_batch_can_use():
    assert sized("qwen3-32b", 60, max_batch_size=3, max_length=640).tokens == 3 * 640
    assert sized("qwen3-32b", 60, max_batch_size=3, max_length=640, prefix_bytes=GIB / 4).tokens == 3 * 640 + 1024


@pytest.mark.parametrize("gib", [1, 2, 4])
def test_a_tight_device_keeps_room_for_the_tower_and_the_sampler(gib):
    spec, tower = SPECS["llama3.1-8b"], 0.2 * GIB
    pages = PageCosts.of([(spec, Workload(1, 1))], ONE_DEVICE, 64, 1)
    cache = cache_size(spec, pages, ONE_DEVICE, gib * GIB, CacheOptions(), tower_bytes=tower)
    assert cache.max_length >= 4096
    assert cache.bytes + cache.working_bytes + tower <= gib * GIB


@pytest.mark.parametrize("on_cpu", [False, True])
def test_a_draft_leaves_slots_for_the_widest_search(on_cpu):
    pages = PageCosts.of([(SPECS["plamo3-31b"], Workload(1, 1))], ONE_DEVICE, 64, 1)
    cache = cache_size(SPECS["plamo3-31b"], pages, ONE_DEVICE, 12 * GIB, CacheOptions(), draft_tokens=15, on_cpu=on_cpu)
    assert cache.slots == 32


def test_a_cpu_keeps_memory_for_other_programs():
    assert sized("qwen3-32b", 1000, on_cpu=True).tokens == 65_536
    assert sized("qwen3-32b", 20, on_cpu=True).bytes <= 10 * GIB
