"""Full-size programs through the real GPU compiler, for cards that are not there. Nothing here runs."""

import json
import math
import re
from collections import Counter
from dataclasses import replace

import jax.numpy as jnp
import pytest

from jaxllm import functional
from jaxllm.analysis.compiling import model_on_hardware, trace_training
from jaxllm.checkpoints.opening import open_config
from jaxllm.devices.costs import Workload
from jaxllm.devices.hardware import Hardware
from jaxllm.devices.sharding import sharding_for
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.cache import cache_shapes, placeholder
from jaxllm.model.parameters import main_array
from jaxllm.spec import Segment
from jaxllm.spec.lora import Lora
from jaxllm.spec.storage import PLAIN, Storage
from tests.support.checkpoints import PLAMO
from tests.support.compressed_tensors import SCHEMES, at_full_size
from tests.support.full_size import MAX_LENGTH, PAGES, as_published, buckets_of, pools_of, trace_engine, trace_step
from tests.support.gpu_programs import compile_once
from tests.support.models import shard_bytes

pytestmark = pytest.mark.gpu_compile

LITTLE = 64e6  # bytes that a whole model's decode step may copy
OUTSIDE_LAYERS = 10  # launches, for the embedding, RoPE's tables and the head, which weigh more at reduced depth
# The aim is 30 launches a layer. One of the 26B-A4B has a router, experts and four more norms beside its MLP.
LAUNCHES = 30
# One of DeepSeek-V3 has seven matmuls in its attention, three rounds of choosing, and experts beside an MLP.
MORE_LAUNCHES = {"gemma4-26b-a4b": 34, "deepseek-v3": 54}
INT8 = Storage(quantize="int8")
INT8_CACHE = Storage(int8_cache=True)
MXFP4, FP8 = map(as_published, ("gpt-oss-20b", "deepseek-v3"))


def shallow(preset, layers=2, repeats=1):
    """The preset at its full width, with the last layers of the period that repeats most."""
    description = open_config(preset)
    if description.spec.lenders:  # half of the layers make keys, and the others share them
        config, types = description.portable_config, ["sliding_attention", "full_attention"] * (layers // 2)
        depth = {"num_hidden_layers": layers, "num_kv_shared_layers": layers // 2, "layer_types": types}
        return open_config(config | {"text_config": config["text_config"] | depth})
    longest = max(description.spec.segments, key=lambda segment: segment.repeats)
    period = (longest.period * layers)[-layers:]
    return replace(description, spec=replace(description.spec, segments=(Segment(period, repeats),)))


def placed(description, hardware="h100", storage=PLAIN, unstacked=None):
    cards = Hardware.parse(hardware)
    return model_on_hardware(description.spec, cards, {"tp": cards.devices}, jnp.bfloat16, unstacked, storage)


def decode(model, rows):
    """Through the jit that `jaxllm.decode` calls."""
    tokens = placeholder((rows,), jnp.int32, sharding_for(model.backend.mesh))
    inputs = (model, cache_shapes(model, rows, MAX_LENGTH), tokens)
    jitted = functional._jitted(functional._decode, model.backend.decode_options, ())
    return compile_once(lambda: jitted.lower(*inputs), model.backend)


def step(model, tokens, **options):
    return compile_once(lambda: trace_step(model, tokens, **options).lower(), model.backend)


def moves_of_pools(program):
    return [move for move in program.moves for source in move.sources if source[1:2] == (PAGES,)]


def assert_one_graph(program):
    assert (program.cuda_graphs, program.outside_graphs, program.unknown_loops) == (1, [], [])


def copied_weights(program, model):
    """The moves that read one of the blocks' matrices, as it is stored or turned."""

    def sizes(shape):
        return sorted(size for size in shape if size > 1)

    values = (value for path, value in model.values().items() if path.startswith("blocks."))
    arrays = (value.codes if isinstance(value, Quantized) else main_array(value) for value in values)
    shards = [sizes(x.sharding.shard_shape(x.shape)) for x in arrays]
    matrices = [shard for shard in shards if len(shard) > 1]
    biases = [sizes(x.shape) for x in model.spec.parameters.values() if x.kind == "bias"]

    def copies(move, source):
        # The experts' biases have the shape of a matrix. Gathering a few of their rows writes less than a copy does.
        is_gather_of_biases = sizes(source) in biases and move.bytes < math.prod(source)
        return sizes(source) in matrices and not is_gather_of_biases

    return [move for move in program.moves if any(copies(move, source) for source in move.sources)]


def widened_matrices(program, model):
    """The results in 16 or 32 bits that have as many values as a device's share of a quantized matrix."""
    quantized = (value for value in model.values().values() if isinstance(value, Quantized))
    sizes = {math.prod(x.codes.sharding.shard_shape(x.shape)) for x in quantized}
    entry = program.compiled.as_text().partition("\nENTRY")[2]
    results = re.findall(r"[ (](?:bf16|f16|f32|s32)\[([\d,]+)\]", entry)
    return {shape for shape in results if math.prod(map(int, shape.split(","))) in sizes}


def kernels(program):
    text = program.compiled.as_text()
    return {name for name in ("cudnn", "mosaic") if re.search(f'custom_call_target="[^"]*{name}', text)}


@pytest.mark.parametrize("rows", [1, 8])
def test_the_whole_31b_decodes_in_one_graph(rows):
    program = decode(placed(open_config("plamo3-31b")), rows)
    assert_one_graph(program)
    assert program.launches <= 30 * 64
    assert program.copied_bytes < LITTLE
    assert program.compiled.as_text().startswith("HloModule jit_decode")


@pytest.mark.parametrize(
    ("preset", "hardware", "storage", "rows"),
    [
        ("plamo3-31b", "h100-8", PLAIN, 8),
        ("plamo3-31b", "h100", INT8, 1),
        ("plamo3-31b", "a100", PLAIN, 8),
        ("gemma4-31b", "h100", PLAIN, 1),
        ("gemma4-31b", "h100", PLAIN, 8),
        ("gemma4-26b-a4b", "h100", PLAIN, 1),
        ("gemma4-26b-a4b", "h100", PLAIN, 8),
        ("gemma4-e2b", "h100", PLAIN, 1),
        ("gemma4-e4b", "h100", PLAIN, 8),
        ("gemma3-27b", "h100", PLAIN, 8),
        ("mistral-7b", "h100", PLAIN, 8),
        ("qwen2.5-7b", "h100", PLAIN, 8),
        ("qwen3-8b", "h100", PLAIN, 8),
        ("mixtral-8x7b", "h100-2", PLAIN, 1),
        ("qwen3-30b-a3b", "h100", PLAIN, 8),
        ("gpt-oss-20b", "h100", PLAIN, 1),
        ("gpt-oss-20b", "h100", MXFP4, 1),
        ("deepseek-v3", "h100-8", PLAIN, 1),
        ("deepseek-v3", "h100-8", FP8, 1),
    ],
)
def test_decode_at_reduced_depth(preset, hardware, storage, rows):
    model = placed(shallow(preset, 4), hardware, storage)
    program = decode(model, rows)
    assert_one_graph(program)
    assert not copied_weights(program, model)
    assert program.launches <= MORE_LAUNCHES.get(preset, LAUNCHES) * 4 + OUTSIDE_LAYERS
    assert program.copied_bytes < LITTLE * 4 / len(open_config(preset).spec.layers)


def test_a_scan_copies_weights_and_the_portable_path_waits():
    """Which shows that the checks above can fail."""
    model = placed(shallow("plamo3-31b", 1, repeats=2), unstacked=False)
    model.backend = replace(model.backend, attention=())
    program = decode(model, 1)
    assert copied_weights(program, model)
    assert program.copied_bytes > LITTLE
    assert program.host_waits > 0
    assert program.cuda_graphs > 1


@pytest.mark.parametrize(
    ("tokens", "hardware", "launches"), [(1, "h100", 26), (2048, "h100", 19), (2048, "h100-8", 24)]
)
def test_a_step_of_the_whole_31b_is_one_graph_that_copies_neither_weights_nor_pool(tokens, hardware, launches):
    model = placed(open_config("plamo3-31b"), hardware)
    program = step(model, tokens, max_length=2**18)
    assert_one_graph(program)
    assert not copied_weights(program, model)
    assert not moves_of_pools(program)
    assert program.launches <= launches * 64
    assert program.compiled.as_text().startswith("HloModule jit_forward")


@pytest.mark.parametrize(
    ("quantize", "hardware", "tokens"),
    [
        *((quantize, "h100", tokens) for quantize in ("fp8", "w8a8") for tokens in (1, 8, 256, 2048)),
        ("fp8", "h100-8", 1),
        ("fp8", "h100-8", 2048),
        ("fp8", "b200", 8),
        ("fp8", "a100", 8),
    ],
)
def test_a_step_in_8_bits_is_one_graph_that_widens_no_matrix(quantize, hardware, tokens):
    model = placed(shallow("plamo3-31b"), hardware, Storage(quantize, int8_cache=True))
    program = step(model, tokens)
    assert_one_graph(program)
    assert not copied_weights(program, model)
    assert not widened_matrices(program, model)
    text = program.compiled.as_text()
    assert text.count('"__cublas$lt$matmul$f8"') == 2 * 7 * (quantize == "fp8" and hardware != "a100")
    assert {*re.findall(r"= \(?(\w+)\[\S*5120\]\S* (?:all-reduce|reduce-scatter)", text)} <= {"bf16"}


@pytest.mark.parametrize(
    ("preset", "form", "hardware", "tokens"),
    [
        *(("plamo3-31b", "int4", "h100", tokens) for tokens in (1, 8, 256, 2048)),
        *(("gpt-oss-20b", "MXFP4", "h100", tokens) for tokens in (1, 8, 256, 2048)),
        *(("gpt-oss-20b", form, "h100", tokens) for form in ("fp8", "int8", "int4") for tokens in (8, 2048)),
        ("plamo3-31b", "int4", "h100-8", 8),
        ("plamo3-31b", "asymmetric W4A16", "h100", 2048),
        ("plamo3-31b", "NVFP4", "h100", 8),
    ],
)
def test_hopper_widens_no_matrix_and_no_expert(preset, form, hardware, tokens):
    if form in SCHEMES:
        storage = as_published(preset, quantization_config=at_full_size(form))
    else:
        storage = MXFP4 if form == "MXFP4" else Storage(form)
    model = placed(shallow(preset, 1), hardware, storage)
    program = step(model, tokens)
    assert_one_graph(program)
    assert not widened_matrices(program, model)


def test_partial_sums_that_happen_to_have_a_matrixs_size():
    """The output projection's two sums for each of 256 tokens have as many values as the key matrix."""
    model = placed(shallow("gpt-oss-20b", 1), "h100", Storage("int4"))
    program = step(model, 256)
    assert_one_graph(program)
    assert widened_matrices(program, model) == {"2,256,2880"}
    entry = program.compiled.as_text().partition("\nENTRY")[2]
    assert re.findall(r"= (\w+)\[2,256,2880\]\S* ([\w-]+)", entry) == [("f32", "custom-call")]


def test_a_form_that_is_widened_is_seen_to_be():
    model = placed(shallow("plamo3-31b", 1), "a100", Storage("int4"))
    assert widened_matrices(step(model, 256), model)


def test_a_lone_token_does_not_gather_the_embedding():
    program = step(placed(shallow("plamo3-31b"), "h100-8"), 1)
    assert program.compiled.memory_analysis().temp_size_in_bytes < LITTLE


def test_a_server_has_at_most_ten_buckets():
    model = placed(open_config("gemma4-31b"))
    assert len(buckets_of(model, max_length=2**18, image_tokens=1120)) <= 10


@pytest.mark.parametrize(
    ("preset", "storage", "most"),
    [
        ("gemma4-26b-a4b", INT8, LITTLE),
        ("gpt-oss-20b", MXFP4, 12e6),
        ("qwen3-30b-a3b-fp8", as_published("qwen3-30b-a3b-fp8"), 12e6),
    ],
)
def test_a_lone_reply_keeps_no_widened_matrix(preset, storage, most):
    program = step(placed(shallow(preset, 1), storage=storage), 1)
    assert program.unknown_loops == []
    assert program.compiled.memory_analysis().temp_size_in_bytes < most


def test_a_write_that_waits_for_the_sharing_layers_copies_no_ring():
    model = placed(shallow("gemma4-e4b", 4))
    compiled = decode(model, 8)
    assert compiled.unknown_loops == []
    assert not copied_weights(compiled, model)
    smallest = min(math.prod(ring.keys.shape) for ring in cache_shapes(model, 8, MAX_LENGTH).rings)
    of_rings = [move for move in compiled.moves if any(len(shape) == 5 and shape[1] == 8 for shape in move.sources)]
    assert not [move for move in of_rings if move.bytes >= 2 * smallest]


@pytest.mark.parametrize(
    ("preset", "hardware", "tokens"),
    [
        ("plamo3-31b", "h100", 256),
        ("plamo3-31b", "a100", 8),
        ("plamo3-31b", "a100", 2048),
        ("gemma4-e4b", "h100", 384),
    ],
)
def test_layers_that_share_a_pool_write_it_in_place_in_one_graph(preset, hardware, tokens):
    model, frames = placed(shallow(preset, 4), hardware), 20_000
    program, pools = step(model, tokens, frames=frames), pools_of(model, frames)
    assert program.compiled.memory_analysis().temp_size_in_bytes < min(shard_bytes(pool.keys) for pool in pools) / 2
    assert_one_graph(program)


def test_a_pool_that_fills_the_card_is_not_taken_for_two(capfd):
    trace_step(placed(shallow("plamo3-31b")), 8, frames=250_000).lower().compile()  # 66 GB
    assert "rematerialization" not in capfd.readouterr().err


def test_copying_pages_copies_no_pool():
    model = placed(shallow("plamo3-31b", 4))
    assert trace_engine(model, "copy_pages").lower().compile().memory_analysis().temp_size_in_bytes < 1e6


def test_the_sampler_is_one_graph():
    model = placed(shallow("plamo3-31b", 1), "h100-8")
    assert_one_graph(compile_once(lambda: trace_engine(model, "sample", 8).lower(), model.backend))


def test_the_head_is_not_copied():
    model = placed(shallow("plamo3-31b", 1))
    assert trace_engine(model, "head", 8).lower().compile().memory_analysis().temp_size_in_bytes < LITTLE


@pytest.mark.parametrize(
    ("preset", "hardware", "storage", "tokens", "options"),
    [
        ("plamo3-31b", "h100", INT8_CACHE, 128, {}),
        ("plamo3-31b", "h100-8", PLAIN, 8, {}),
        ("gemma4-26b-a4b", "h100", PLAIN, 8, {}),
        ("gemma4-26b-a4b", "h100", PLAIN, 512, {}),
        ("gemma4-31b", "h100", INT8_CACHE, 384, {"images": True}),
        ("gemma4-e4b", "h100", PLAIN, 8, {"draft_tokens": 3}),
        ("gpt-oss-20b", "h100", PLAIN, 1, {}),
        ("deepseek-v3", "h100-8", INT8_CACHE, 8, {}),
    ],
    ids=str,
)
def test_hopper_reads_pages_where_they_lie_in_one_graph(preset, hardware, storage, tokens, options):
    model = placed(shallow(preset, 4 if preset == "gemma4-e4b" else 2), hardware, storage)
    program = step(model, tokens, **options)
    assert_one_graph(program)
    assert kernels(program) == {"mosaic"}
    assert not moves_of_pools(program)
    assert "images" in options or not copied_weights(program, model)


@pytest.mark.parametrize(
    ("preset", "hardware", "storage", "tokens", "options", "fused"),
    [
        ("plamo3-31b", "a100", PLAIN, 128, {}, set()),
        ("plamo3-31b", "b200", INT8_CACHE, 64, {"draft_tokens": 3}, set()),
        ("plamo3-31b", "a100", PLAIN, 512, {"prompts": True}, {"cudnn"}),
        ("gemma4-31b", "a100", PLAIN, 512, {"prompts": True}, set()),  # whose heads are too wide for cuDNN there
    ],
    ids=str,
)
def test_other_cards_read_pages_without_waiting_for_the_host(preset, hardware, storage, tokens, options, fused):
    model = placed(shallow(preset), hardware, storage)
    program = step(model, tokens, **options)
    assert (kernels(program), program.host_waits) == (fused, 0)
    assert not copied_weights(program, model)


def test_cudnn_does_not_copy_a_long_sequence_for_all_the_entries_at_once():
    program = step(placed(shallow("plamo3-31b"), "a100"), 512, prompts=True, max_length=2**18)
    one_copy = 2**18 * 4096
    assert program.host_waits == 0
    assert program.compiled.memory_analysis().temp_size_in_bytes < 2 * one_copy


def test_a_lora_step_is_fused_and_copies_no_weight():
    description, work = shallow("plamo3-31b"), Workload(1, 4096, train=True, lora=Lora(16))
    model = placed(description)
    program = compile_once(lambda: trace_training(model, description, work).lower(), model.backend)
    assert kernels(program) == {"cudnn"}
    assert not [scope for scope in program.unknown_loops if "attention" in scope]
    assert len(program.unknown_loops) == 1  # the loss's, over the chunks that hold targets
    assert not copied_weights(program, model)


def test_sinks_cost_cudnn_a_second_call_only_in_the_gradient():
    description, work = shallow("gpt-oss-20b", 1), Workload(1, 1024, train=True, lora=Lora(16))
    model = placed(description)
    program = compile_once(lambda: trace_training(model, description, work).lower(), model.backend)
    calls = Counter(re.findall(r'custom_call_target="__cudnn\$fmha\w*?(Backward|)"', program.compiled.as_text()))
    assert calls == {"": 3, "Backward": 2}  # the forward pass, its recomputation, and the one for the mean score
    assert not [scope for scope in program.unknown_loops if "attention" in scope]


@pytest.mark.parametrize(("storage", "rows"), [(PLAIN, 64), (INT8, 8)])
def test_latent_attention_neither_slices_nor_widens_its_absorbed_matrix(storage, rows):
    model = placed(shallow("deepseek-v3", 1), "h100-8", storage)
    program = decode(model, rows)
    assert_one_graph(program)
    assert not copied_weights(program, model)


def test_latent_attention_trains_with_cudnn():
    description, work = shallow("deepseek-v3", 1), Workload(1, 1024, train=True, lora=Lora(16))
    model = placed(description, "h100-8")
    program = compile_once(lambda: trace_training(model, description, work).lower(), model.backend)
    assert "cudnn" in kernels(program)
    assert not [scope for scope in program.unknown_loops if "attention" in scope]


def test_mosaic_can_serve_decode(monkeypatch):
    monkeypatch.setenv("JAXLLM_MOSAIC", "decode")
    program = decode(placed(shallow("gemma4-31b")), 8)
    assert_one_graph(program)
    assert kernels(program) == {"mosaic"}


@pytest.mark.filterwarnings("error:Error reading persistent")
def test_plan_prints_the_compilers_counts_each_time(run, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PLAMO | {"num_hidden_layers": 1}))
    arguments = ("plan", tmp_path / "config.json", "--hardware", "h100", "--max-length", 128, "--compile")
    figures = json.loads(run(*arguments, "--json")[1])["compiler"]
    assert (figures["decode"]["cuda_graphs"], figures["decode"]["host_waits"]) == (1, 0)
    assert figures["prefill"]["total"] > figures["prefill"]["arguments"] > 0
    assert re.search(r"compiler, decode .* copied .* host waits 0, CUDA graphs 1, launches", run(*arguments)[1])
