"""Full-size programs lowered for a TPU that is not there. No TPU compiler runs.

So a copy cannot be counted here. Instead, each test holds in place a structure that keeps that compiler from copying
weights or cache on every step.
"""

import functools
import json
from collections import Counter
from typing import NamedTuple

import jax
import pytest
from flax import nnx
from jax.stages import Lowered

from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.ring_shape import TPU_LANES
from jaxllm.model.decoder import Decoder
from jaxllm.spec import LatentAttentionSpec
from jaxllm.spec.lora import Lora
from jaxllm.spec.storage import PLAIN, Storage
from tests.support.compressed_tensors import at_full_size
from tests.support.dataflow import Dataflow, routes, sources
from tests.support.full_size import (
    PAGES,
    abstract_tpus,
    as_published,
    cache_of,
    lower_for_tpu,
    placed,
    trace_decode,
    trace_engine,
    trace_prefill,
    trace_step,
    trace_tower,
    trace_training_step,
)

MEGABLOX = "kernel"  # the name that JAX gives its grouped products
COMPRESSED = ("FP8 by row", "asymmetric W4A16", "NVFP4")
MODELS = {
    "plamo3": ("plamo3-31b", abstract_tpus("v6e", tp=8), PLAIN),
    "plamo3 over dp": ("plamo3-31b", abstract_tpus("v6e", dp=2, tp=4), PLAIN),
    "plamo3 in int8": ("plamo3-31b", abstract_tpus("v5e", tp=4), Storage(quantize="int8", int8_cache=True)),
    "plamo3 in w8a8": ("plamo3-31b", abstract_tpus("v6e", dp=2, tp=4), Storage(quantize="w8a8")),
    "plamo3 in fp8": ("plamo3-31b", abstract_tpus("v7x", tp=8), Storage(quantize="fp8")),
    "plamo3 in int4": ("plamo3-31b", abstract_tpus("v6e", tp=4), Storage(quantize="int4")),
    "experts in w8a8": ("qwen3-30b-a3b", abstract_tpus("v5e", tp=4), Storage(quantize="w8a8")),
    "plamo3 on v7x": ("plamo3-31b", abstract_tpus("v7x", tp=8), PLAIN),
    "gemma4": ("gemma4-31b", abstract_tpus("v6e", tp=8), PLAIN),
    "experts": ("gemma4-26b-a4b", abstract_tpus("v6e", tp=8), PLAIN),
    "e2b": ("gemma4-e2b", abstract_tpus("v6e", tp=4), PLAIN),
    "e4b": ("gemma4-e4b", abstract_tpus("v6e", dp=2, tp=4), PLAIN),
    "narrow heads": ("llama3.2-1b", abstract_tpus("v5e", tp=4), PLAIN),
    "gemma3": ("gemma3-27b", abstract_tpus("v6e", tp=8), PLAIN),
    "mistral": ("mistral-7b", abstract_tpus("v6e", tp=8), PLAIN),
    "qwen2": ("qwen2.5-7b", abstract_tpus("v6e", tp=4), PLAIN),
    "qwen3": ("qwen3-8b", abstract_tpus("v6e", tp=8), PLAIN),
    "mixtral": ("mixtral-8x7b", abstract_tpus("v5e", tp=16), PLAIN),
    "qwen3 experts": ("qwen3-235b-a22b", abstract_tpus("v6e", tp=32), PLAIN),
    "gpt-oss": ("gpt-oss-120b", abstract_tpus("v6e", tp=16), PLAIN),
    "gpt-oss in MXFP4": ("gpt-oss-120b", abstract_tpus("v6e", tp=4), as_published("gpt-oss-120b")),
    **{
        f"plamo3 in {x}": (
            "plamo3-31b",
            abstract_tpus("v6e", tp=4),
            as_published("plamo3-31b", quantization_config=at_full_size(x)),
        )
        for x in COMPRESSED
    },
    "deepseek in FP8": ("deepseek-v3", abstract_tpus("v6e", tp=32), as_published("deepseek-v3")),
    "deepseek": ("deepseek-v3", abstract_tpus("v6e", tp=64), PLAIN),
    "deepseek over fsdp": ("deepseek-v3", abstract_tpus("v6e", fsdp=8, tp=8), PLAIN),
}
AFTER_THE_LAYERS = ("head", "final_norm", "adjust", "sample", "score", "rank", "reset", "copy_pages")
PROGRAMS = {
    "decode": trace_decode,
    "prefill": trace_prefill,
    "lone reply": lambda model: trace_step(model, 1),
    "drafts": lambda model: trace_step(model, 4, draft_tokens=3),
    "mixed": lambda model: trace_step(model, 2048),
    "images": lambda model: trace_step(model, 1120, images=True),
    **{kind: functools.partial(trace_engine, kind=kind, size=8) for kind in AFTER_THE_LAYERS},
}
# The kernels in one trip of the scan. In a prefill, a local layer attends over its ring and over the chunk apart.
RING_KERNELS = {
    ("plamo3", "decode"): {"decode_attention": 8},
    ("plamo3", "prefill"): {"prefill_attention": 2 * 7 + 1},
    ("plamo3 on v7x", "decode"): {"decode_attention": 64},  # stacks would be retiled there, so each layer stands alone
    ("gemma4", "decode"): {"decode_attention": 6},
    ("plamo3 in int8", "prefill"): {"prefill_attention": 2 * 7 + 1},
    ("e2b", "prefill"): {"prefill_attention": 2 * (2 * 4 + 1)},
    ("e2b", "decode"): {"decode_attention": 5 + 5},  # the layers that share a cache have a scan of their own
    ("e4b", "decode"): {"decode_attention": 6 + 6},
    ("narrow heads", "decode"): {"decode_attention": 1},
    ("gemma3", "decode"): {"decode_attention": 6 + 1},  # the last two layers have a scan of their own
    ("mistral", "decode"): {"decode_attention": 1},
    ("qwen2", "decode"): {"decode_attention": 1},
    ("qwen3", "decode"): {"decode_attention": 1},
    ("mixtral", "decode"): {"decode_attention": 1, MEGABLOX: 3},
    ("qwen3 experts", "decode"): {"decode_attention": 1, MEGABLOX: 3},
    ("gpt-oss", "decode"): {"decode_attention": 2, MEGABLOX: 3 * 2},
    ("deepseek", "decode"): {"decode_attention": 1 + 1, MEGABLOX: 3},  # its dense layers have a scan of their own
    ("deepseek over fsdp", "decode"): {"decode_attention": 1 + 1, MEGABLOX: 3},
}


def mixed(layers):
    return {"decode_attention": layers, "prefill_attention": layers}


# Over pages a step writes first, so each layer has one call for the replies and one for the prompts.
PAGED_KERNELS = {
    ("plamo3", "lone reply"): {"decode_attention": 8},
    ("plamo3", "mixed"): mixed(8),
    ("plamo3 over dp", "mixed"): mixed(8),
    ("plamo3 over dp", "drafts"): {"prefill_attention": 8},
    ("plamo3 in int8", "lone reply"): {"decode_attention": 8},
    ("plamo3 in int8", "mixed"): mixed(8),
    ("experts", "lone reply"): {"decode_attention": 6, MEGABLOX: 3 * 6},
    ("experts", "images"): mixed(6) | {MEGABLOX: 3 * 6},
    ("e2b", "mixed"): mixed(5 + 5),
    ("gemma3", "lone reply"): {"decode_attention": 6 + 1},  # whose stacks each lie in several frames
    ("qwen2", "mixed"): mixed(1),
    ("gpt-oss", "mixed"): mixed(2) | {MEGABLOX: 3 * 2},
    ("deepseek", "mixed"): mixed(1 + 1) | {MEGABLOX: 3},
}
KERNELS = RING_KERNELS | PAGED_KERNELS
WITHOUT_BLOCKS = [("plamo3 over dp", kind) for kind in AFTER_THE_LAYERS]
MOVES = {"dynamic_slice", "slice", "reshape", "transpose", "convert"}


class Program(NamedTuple):
    model: Decoder
    lowered: Lowered
    flow: Dataflow

    @property
    def cache_arrays(self):
        return jax.tree.leaves(cache_of(self.model).rings)

    @property
    def cache(self):
        return self.flow.arguments_like(self.cache_arrays)

    @property
    def pools(self):
        return [array for array in self.flow.arguments if len(array.shape) > 3 and array.shape[1] == PAGES]

    @property
    def is_latent(self):
        """Then one matrix is used a head at a time, on the queries and on their results."""
        return isinstance(self.model.spec.layers[0].attention, LatentAttentionSpec)

    def block_weights(self, axes):
        """Of the matrices. A stack of the experts' biases has three axes too, and so has one of a row's scales."""
        nodes = jax.tree.leaves(self.model.blocks, is_leaf=lambda node: isinstance(node, nnx.Param))
        kinds, arrays = zip(*((n.kind, x) for n in nodes for x in jax.tree.leaves(n) if x.ndim == axes), strict=True)
        return [
            x
            for x, kind in zip(self.flow.arguments_like(arrays), kinds, strict=True)
            if kind == "matrix" and x.shape[-1] > 8
        ]


@functools.cache
def program_for(model_name, program_name):
    preset, mesh, storage = MODELS[model_name]
    model = placed(preset, mesh, storage=storage)
    lowered = lower_for_tpu(PROGRAMS[program_name](model))
    return Program(model, lowered, Dataflow(lowered))


def over(cases):
    return pytest.mark.parametrize("case", cases, ids=", ".join)


def kernel_counts(flow):
    return Counter(kernel.attributes["kernel_name"] for kernel in flow.kernels())


def written(array):
    """The one scatter that updates a cache array."""
    scatters = [reader for reader in array.readers if reader.name == "scatter"]
    assert len(scatters) == 1, f"The cache goes to {routes(array, MOVES)}."
    return scatters[0]


@over(KERNELS)
def test_the_scan_writes_out_one_period_with_its_kernels(case):
    assert kernel_counts(program_for(*case).flow) == KERNELS[case]


@over(KERNELS)
def test_a_weight_is_sliced_once_and_goes_straight_to_its_product(case):
    """A nested scan would slice it twice. An int8 weight is widened last, so that the product can absorb that."""
    program = program_for(*case)
    widening = ("convert",) if program.model.storage.quantize else ()
    found = {route for stack in program.block_weights(axes=3) for route in routes(stack, MOVES)}
    by_head = {("dynamic_slice", "reshape", "reshape", "dot_general")} if program.is_latent else set()
    assert found == {("dynamic_slice", "reshape", *widening, "dot_general"), *by_head}


@over(KERNELS)
def test_a_barrier_stands_between_the_products_and_the_split_into_heads(case):
    program, stops = program_for(*case), {"dot_general", "optimization_barrier"}
    nearest = sources([value for kernel in program.flow.kernels("attention") for value in kernel.inputs], stops)
    if program.is_latent:
        absorbing = {op for op in nearest if op.name == "dot_general"}
        nearest = nearest - absorbing | sources([x for op in absorbing for x in op.inputs], stops)
    assert {op.name for op in nearest} == {"optimization_barrier"}
    assert max(len(shape) for barrier in nearest for shape in barrier.input_shapes) == 3  # batch, time and features


@over(RING_KERNELS)
def test_the_cache_rides_in_the_carry_and_a_scatter_that_indexes_the_heads_writes_it(case):
    program = program_for(*case)
    for array in program.cache:
        scatter = written(array)
        assert scatter.outputs[0] in program.flow.results
        # Only the last axis is a slice: one head's key or value, or its line of int8 scales.
        indexed = list(range(len(array.shape) - 1))
        assert f"inserted_window_dims = {indexed}" in scatter.attributes["scatter_dimension_numbers"]


@over(RING_KERNELS)
def test_attention_reads_the_whole_stack_of_the_cache_where_it_lies(case):
    for array in program_for(*case).cache:
        versions = (array, written(array).outputs[0])
        readers = [(reader, version) for version in versions for reader in version.readers]
        is_scales = len(array.shape) == 4
        assert {reader.name for reader, _ in readers} == {"scatter", "kernel", *["gather"] * is_scales}
        reads = [(reader, version) for reader, version in readers if reader.name == "kernel"]
        assert len(reads) == 1 or program_for(*case).model.spec.lenders
        assert all(is_held_in_hbm(kernel, version) for kernel, version in reads)
        # A narrower last axis would be stored transposed, and copied back for the kernel.
        assert array.shape[-1] % TPU_LANES == 0


@over(PAGED_KERNELS)
def test_pages_are_written_in_place_and_then_read_where_they_lie(case):
    program = program_for(*case)
    spec, is_int8 = program.model.spec, program.model.storage.int8_cache
    assert len(program.pools) == len(page_layout(spec).arrays) * (4 if is_int8 else 2)
    for pool in program.pools:
        assert pool.shape[-1] % TPU_LANES == 0
        # A layer writes its replies by token, except for their scales, and then its prompts by page.
        writes_by_page = [len(pool.shape) == 4, *[True] * (case[1] in ("mixed", "images"))]
        reads = []
        while pool not in program.flow.results:  # the layers that share a pool write it in turn
            for by_page in writes_by_page:
                scatter, indexed = written(pool), [0, 1, 2] if by_page else [0, 1, 2, 3]
                assert scatter.attributes["unique_indices"] == "true"
                assert f"inserted_window_dims = {indexed}" in scatter.attributes["scatter_dimension_numbers"]
                # A gather takes out the pages that are written. Unless a write waits for each read, XLA copies.
                others = {reader for reader in pool.readers if reader is not scatter}
                assert [reader.name for reader in others - {*reads}] == ["gather"] * by_page
                assert others <= earlier_reads(scatter)
                pool, reads = scatter.outputs[0], []
            reads = [reader for reader in pool.readers if reader.name == "kernel"]
            assert reads
            assert all(is_held_in_hbm(kernel, pool) for kernel in reads)


def earlier_reads(operation):
    """All that it waits for."""
    found, last = set(), {operation}
    while last := sources([value for each in last for value in each.inputs], until={"gather", "kernel"}) - found:
        found |= last
    return found


def is_held_in_hbm(kernel, array):
    """Left free, XLA may move a small stack into VMEM and back for every layer."""
    config = json.loads(kernel.attributes["backend_config"])["custom_call_config"]
    return {"operand_index": kernel.inputs.index(array), "color": 0} in config.get("input_memory_space_colors", [])


@over([("plamo3", "prefill"), ("plamo3 in int8", "prefill")])
def test_a_ring_that_is_read_before_it_is_written_makes_the_write_wait(case):
    """If the two could run in either order, XLA would copy the ring to keep them apart."""
    cache = program_for(*case).cache
    early_reads = [(array, reader) for array in cache for reader in array.readers if reader.name == "kernel"]
    assert early_reads
    for array, kernel in early_reads:
        assert kernel in sources(written(array).inputs, until={"kernel", "optimization_barrier"})


def test_a_shared_ring_is_written_after_the_last_layer_has_read_it():
    cache = program_for("e2b", "prefill").cache
    early_reads = {array: {reader for reader in array.readers if reader.name == "kernel"} for array in cache}
    shared = {array: kernels for array, kernels in early_reads.items() if len(kernels) > 1}
    assert [len(kernels) for kernels in shared.values()] == [1 + 4, 1 + 4]  # of the local keys, and of their values
    for array, kernels in shared.items():
        before, nearest = set(), sources(written(array).inputs, until={"kernel"})
        while nearest:
            before |= nearest
            nearest = sources([x for kernel in nearest for x in kernel.inputs], until={"kernel"}) - before
        assert kernels <= before


@over([case for case, kernels in KERNELS.items() if MEGABLOX in kernels])
def test_megablox_reads_every_layers_experts_as_the_tpu_stores_them(case):
    for stack in program_for(*case).block_weights(axes=4):
        # A TPU stores a matrix transposed if that saves padding. Then it is the transpose that moves nothing.
        turn = ("transpose",) if stack.shape[-1] % TPU_LANES and not stack.shape[-2] % TPU_LANES else ()
        assert routes(stack, MOVES) == {("reshape", *turn, "kernel")}


@pytest.mark.parametrize("name", ["gpt-oss in MXFP4", "deepseek in FP8"])
def test_encoded_experts_are_sliced_out_one_at_a_time_before_they_are_decoded(name):
    program = program_for(name, "decode")
    assert kernel_counts(program.flow) == {"decode_attention": 2}
    for stack in program.block_weights(axes=4):
        (flattening,) = stack.readers
        assert flattening.name == "reshape"
        assert {(read.name, read.outputs[0].shape[0]) for read in flattening.outputs[0].readers} == {
            ("dynamic_slice", 1)
        }


@pytest.mark.parametrize("scheme", [*COMPRESSED, "int4"])
def test_compressed_tensors_are_sliced_out_a_layer_at_a_time(scheme):
    program = program_for(f"plamo3 in {scheme}", "decode")
    assert kernel_counts(program.flow) == {"decode_attention": 8}
    assert {reader.name for stack in program.block_weights(axes=3) for reader in stack.readers} == {"dynamic_slice"}


@pytest.mark.parametrize(
    ("name", "program", "types", "count"),
    [
        ("plamo3 in w8a8", "mixed", "i8 i8 i32", 7 * 8),
        ("plamo3 in fp8", "lone reply", "f8E4M3FN f8E4M3FN bf16", 7 * 64),
        ("experts in w8a8", "mixed", "i8 i8 i32", 7),
        ("plamo3 in FP8 by row", "decode", "f8E4M3FN f8E4M3FN bf16", 0),  # on a v6e
    ],
)
def test_every_matmul_of_a_layer_is_in_8_bits_where_the_chip_has_that(name, program, types, count):
    operations = program_for(name, program).flow.operations
    assert sum(op.name == "dot_general" and op.types == types.split() for op in operations) == count


def test_copying_a_page_keeps_its_read_apart_from_its_write():
    for array in program_for("plamo3 over dp", "copy_pages").pools:
        assert routes(array, MOVES) == {("dynamic_slice", "optimization_barrier"), ("dynamic_update_slice",)}


@over([*KERNELS, *WITHOUT_BLOCKS])
def test_the_cache_is_donated_and_the_weights_are_not(case):
    (weights, state, *_), _ = program_for(*case).lowered.args_info
    assert (state is None) == (case[1] in ("head", "final_norm", "sample", "score"))
    assert all(array.donated for array in jax.tree.leaves(state))
    assert not any(array.donated for array in jax.tree.leaves(weights))


@pytest.mark.parametrize(
    ("chip", "retiles"), [("v5e", False), ("v6e", False), ("v7x", True), ("v7", True), ("v8t", True)]
)
def test_the_compiler_options_that_stop_copies(chip, retiles):
    options = dict(placed("plamo3-31b", abstract_tpus(chip, tp=8)).backend.compiler_options)
    assert options["xla_tpu_enable_windowed_einsum_for_reduce_scatter"] == "false"
    assert options.get("xla_tpu_control_large_2nd_minor_layout_for_x16") == ("false" if retiles else None)


@pytest.mark.parametrize(
    ("preset", "lora", "experts"),
    [
        ("plamo3-31b", None, False),
        ("plamo3-31b", Lora(16), False),
        ("gemma4-26b-a4b", None, True),
        ("gemma4-e2b", Lora(16), False),
        ("gpt-oss-20b", None, True),
        ("deepseek-v3", Lora(16), True),
    ],
)
def test_a_training_step_has_its_kernels_and_donates_its_state(preset, lora, experts):
    lowered = lower_for_tpu(trace_training_step(placed(preset, abstract_tpus(fsdp=8)), preset, lora))
    names = set(kernel_counts(Dataflow(lowered)))
    assert {name.split("_")[2] for name in names if name.startswith("splash_mha_")} == {"fwd", "dq", "dkv"}
    assert (MEGABLOX in names) == experts
    (state, frozen, *_), _ = lowered.args_info
    assert {array.donated for array in jax.tree.leaves(state)} == {True}
    assert not any(array.donated for array in jax.tree.leaves(frozen))


def test_the_vision_tower_has_its_kernel():
    lowered = lower_for_tpu(trace_tower(placed("gemma4-31b", abstract_tpus(tp=8)), "gemma4-31b"))
    assert kernel_counts(Dataflow(lowered)) == {"prefill_attention": 1}
