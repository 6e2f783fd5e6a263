"""Full-size models through the real TPU compiler, with no TPU. Nothing here runs on one."""

import json
import math
import os
import re

import jax
import jax.numpy as jnp
import pytest

import jaxllm
from jaxllm.analysis import compiling, tpu_compile
from jaxllm.analysis.plan import Plan
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.costs import Workload
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.sharding import sharding_for
from jaxllm.families.presets import config_path
from jaxllm.model.cache import cache_shapes, placeholder
from jaxllm.model.vision import VisionTower
from jaxllm.spec.lora import Lora
from jaxllm.spec.storage import PLAIN, Storage
from tests.support.collectives import COLLECTIVE, exchanged_shapes
from tests.support.full_size import pools_of, trace_engine, trace_step
from tests.support.models import shard_bytes, with_kernels

pytestmark = pytest.mark.tpu_compile
TOPOLOGIES = ("v5e-8", "v6e-8")
# All 64 layers, in periods of two, which compile four times sooner. `make tpu-table` has the real period.
SHORT_PERIOD = json.loads(config_path("plamo3-31b").read_text()) | {"sliding_window_pattern": 2}


@pytest.fixture(autouse=True)
def started_by_make():
    assert os.environ.get("TPU_SKIP_MDS_QUERY") == "1", "start these with `make test-tpu-compile`"


def placed(config, hardware, dtype=jnp.bfloat16, unstacked=None, storage=PLAIN, **sizes):
    spec = open_config(config).spec
    return compiling.model_on_hardware(spec, Hardware.parse(hardware), sizes or {"tp": 8}, dtype, unstacked, storage)


def compile_step(step, model, *shape):
    compiled = compiling.compile_step(step, model, shape, 8192)
    if step is jaxllm.decode:
        assert tpu_compile.copied_bytes(compiled, model, cache_shapes(model, shape[0], 8192).rings) == 0
    return compiled, shard_bytes(cache_shapes(model, shape[0], 8192).rings)


def kernels(compiled):
    return re.findall(r'%(\w+_attention|gmm)\S* = .*custom_call_target="tpu_custom_call"', compiled.as_text())


def collectives_in_blocks(compiled):
    """Those of the computation that holds the attention kernels, which is the scan's body, and all the others."""
    computations = compiled.as_text().split("\n}\n")
    (body,) = (text for text in computations if '"tpu_custom_call"' in text)
    return COLLECTIVE.findall(body), COLLECTIVE.findall("".join(text for text in computations if text is not body))


@pytest.mark.parametrize("hardware", TOPOLOGIES)
def test_plamo3_31b_decode(hardware):
    model = placed("plamo3-31b", hardware)
    compiled, cache_bytes = compile_step(jaxllm.decode, model, 8)
    memory, weights = compiled.memory_analysis(), 2 * sum(math.prod(leaf.shape) for leaf in jax.tree.leaves(model))
    assert kernels(compiled) == ["decode_attention"] * 8
    assert memory.argument_size_in_bytes - cache_bytes == pytest.approx(weights / 8, rel=0.01)
    assert memory.alias_size_in_bytes >= cache_bytes
    assert memory.temp_size_in_bytes < 64e6
    # The one outside the blocks is the embedding's.
    assert collectives_in_blocks(compiled) == (["all-reduce"] * 2 * 8, ["all-reduce"])


@pytest.mark.parametrize("hardware", TOPOLOGIES)
def test_plamo3_31b_prefill(hardware):
    compiled, cache_bytes = compile_step(jaxllm.prefill, placed("plamo3-31b", hardware), 1, 8192)
    # A local layer attends over its ring and over the chunk, and the global one over its cache.
    assert kernels(compiled) == ["prefill_attention"] * (2 * 7 + 1)
    assert compiled.memory_analysis().alias_size_in_bytes >= cache_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < 128e6


@pytest.mark.parametrize(("preset", "products"), [("gemma4-31b", 0), ("gemma4-26b-a4b", 3 * 6)])
def test_gemma4(preset, products):
    model = placed(preset, "v6e-8")
    compiled, cache_bytes = compile_step(jaxllm.decode, model, 8)
    assert sorted(kernels(compiled)) == ["decode_attention"] * 6 + ["gmm"] * products
    assert compiled.memory_analysis().alias_size_in_bytes >= cache_bytes
    assert compiled.memory_analysis().temp_size_in_bytes < 32e6
    # A prefill is slow to compile, so it has the real widths and a shorter period.
    config = json.loads(config_path(preset).read_text())
    config["text_config"] |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    compiled, _ = compile_step(jaxllm.prefill, placed(config, "v6e-8"), 1, 128)
    assert sorted(kernels(compiled)) == ["gmm"] * (products // 3) + ["prefill_attention"] * 3


def test_gemma4_sees():
    config = json.loads(config_path("gemma4-31b").read_text())
    config["text_config"] |= {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2}
    model = placed(config, "v6e-8")
    assert model.spec.layers[0].attention.two_way
    assert sorted(kernels(step(model, 1024, images=True))) == ["decode_attention"] * 3 + ["prefill_attention"] * 3
    tower = VisionTower(open_config(config).tower.spec, model.backend, model.dtype)
    shapes = (((2520, 768), jnp.uint8), ((2520, 2), jnp.int32), ((), jnp.int32))
    inputs = (placeholder(*shape, sharding_for(model.backend.mesh)) for shape in shapes)
    compiled = jax.jit(VisionTower.__call__).lower(tower, *inputs).compile(dict(model.backend.compiler_options))
    assert kernels(compiled) == ["prefill_attention"]
    assert shard_bytes(tower.blocks) < 1.01 * 2 * sum(math.prod(x.shape) for x in jax.tree.leaves(tower.blocks)) / 8
    assert compiled.memory_analysis().temp_size_in_bytes < 64e6


def test_the_planner_is_near_the_compiler_at_the_whole_context():
    plan = Plan.of(open_config("plamo3-31b"), Hardware.parse("v6e-8"), Workload(1, 262144))
    model = placed("plamo3-31b", "v6e-8", **plan.sizes)
    compiled = compiling.compile_step(jaxllm.decode, model, (1,), 262144)
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    assert plan.figures()["device_bytes"]["total"] == pytest.approx(total, rel=0.1)
    assert tpu_compile.copied_bytes(compiled, model, cache_shapes(model, 1, 262144).rings) == 0


def test_tpu7x_runs_unstacked_because_scanning_copies_weights_there():
    config = SHORT_PERIOD | {"num_hidden_layers": 4}
    # As inside a user's own jit, where the compiler gets no options of ours.
    scanned, chosen = (
        with_kernels(placed(config, "tpu7x-8", unstacked=flag), compiler_options=()) for flag in (False, None)
    )
    compiled = compiling.compile_step(jaxllm.decode, scanned, (8,), 8192)
    assert (
        tpu_compile.copied_bytes(compiled, scanned, cache_shapes(scanned, 8, 8192).rings)
        > shard_bytes(scanned.blocks) / 2
    )
    compiled, _ = compile_step(jaxllm.decode, chosen, 8)
    assert kernels(compiled) == ["decode_attention"] * 4
    compiled, _ = compile_step(jaxllm.prefill, placed(config | {"num_hidden_layers": 2}, "tpu7x-8"), 1, 2048)
    assert compiled.memory_analysis().temp_size_in_bytes < shard_bytes(chosen.blocks) / 8


def test_plamo3_31b_trains_adapters_with_a_sequence_a_chip():
    hardware, sizes, lora = "v6e-8", {"fsdp": 8}, Lora(16)
    work = Workload(sizes["fsdp"], 4096, train=True, lora=lora)
    compiled = compiling.compile_training(placed(SHORT_PERIOD, hardware, **sizes), open_config(SHORT_PERIOD), work)
    memory = compiled.memory_analysis()
    assert memory.argument_size_in_bytes + memory.temp_size_in_bytes < Hardware.parse(hardware).chip.memory
    assert {"fwd", "dq", "dkv"} == set(re.findall(r"%splash_mha_([a-z]+)", compiled.as_text()))


def step(model, tokens, **options):
    return trace_step(model, tokens, **options).lower().compile()


@pytest.mark.parametrize(("draft_tokens", "kernel"), [(0, "decode_attention"), (3, "prefill_attention")])
def test_a_step_of_replies_copies_nothing(draft_tokens, kernel):
    model = placed(SHORT_PERIOD, "v6e-8")
    compiled = step(model, 1, draft_tokens=draft_tokens)
    assert kernels(compiled) == [kernel] * 2
    assert compiled.memory_analysis().temp_size_in_bytes < 16e6
    assert tpu_compile.copied_bytes(compiled, model, pools_of(model)) == 0
    assert max(map(max, exchanged_shapes(compiled))) <= model.spec.dim < model.spec.vocab_size // 8


def test_copying_a_page_and_scoring_hold_little():
    model = placed(SHORT_PERIOD, "v6e-8", dp=2, tp=4)
    for program in (("copy_pages",), ("head", 128), ("score", 128)):
        assert trace_engine(model, *program).lower().compile().memory_analysis().temp_size_in_bytes < 32e6


def test_a_long_chunk_is_split_by_position_between_the_products():
    compiled = step(placed(SHORT_PERIOD, "v6e-8"), 1024)
    # Each block has two reduce-scatters, which the compiler makes as fused all-reduces, and two all-gathers.
    assert len(re.findall(r"calls=%all-reduce-scatter", compiled.as_text())) >= 4
    assert sorted(collectives_in_blocks(compiled)[0]) == ["all-gather"] * 4
    assert compiled.memory_analysis().temp_size_in_bytes < 16e6  # a layer's down projection is 33 MB


def test_int8_plamo3_31b_fits_four_v5e_chips_and_is_never_widened():
    # One layer's gate in BF16 is 66 MB on each device.
    model = placed("plamo3-31b", "v5e-4", storage=Storage(quantize="int8"), tp=4)
    compiled = step(model, 8)
    assert compiled.memory_analysis().argument_size_in_bytes < 0.6 * Hardware.parse("v5e-4").chip.memory
    assert compiled.memory_analysis().temp_size_in_bytes < 16e6
    assert tpu_compile.copied_bytes(compiled, model, pools_of(model)) == 0


def test_an_int8_cache_and_an_int8_prefill_widen_nothing():
    model = placed(SHORT_PERIOD, "v5e-4", storage=Storage(quantize="int8", int8_cache=True), tp=4)
    for tokens in (8, 1024):
        assert step(model, tokens).memory_analysis().temp_size_in_bytes < 32e6


@pytest.mark.parametrize(
    ("preset", "options"),
    [
        ("plamo3-610m", {"dtype": jnp.float32, "dp": 2, "tp": 4}),
        ("llama3.1-8b", {"dp": 4, "tp": 2}),
        ("llama3.2-1b", {}),
    ],
)
def test_other_head_layouts_decode_without_copies(preset, options):
    compiled, _ = compile_step(jaxllm.decode, placed(preset, "v5e-8", **options), 8)
    assert kernels(compiled)
    assert compiled.memory_analysis().temp_size_in_bytes < 64e6
