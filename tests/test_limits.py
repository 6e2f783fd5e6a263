"""Absurd sizes and deep nesting are refused by name, and the largest real models are not."""

import json

import pytest
from etils.epath import Path

import jaxllm
from checkpoints_convert.parsing import MAX_DEPTH, MAX_DIGITS, parse_json
from jaxllm.checkpoints.opening import open_config
from jaxllm.media.layout import Sight
from jaxllm.server import protocol
from jaxllm.training.recipe import read_recipe
from tests.support.checkpoints import EXPERTS, GEMMA, LLAMA, PLAMO, edit_json, write_seeing_gemma
from tests.support.models import refused

SIZES = ["vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"]
SIZES += ["num_key_value_heads", "head_dim", "max_position_embeddings"]
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4, "original_max_position_embeddings": 4096}


def nested(depth):
    return "[" * depth + "1" + "]" * depth


# Python's own parsers give up on the first of each pair, and read the second.
EXCESSES = {
    "deep": (nested(100_000), "nested over 100 levels"),
    "less deep": (nested(300), "nested over 100 levels"),
    "long": ("1" * 5000, "over 300 digits"),
    "less long": ("-" + "1" * 400, "over 300 digits"),
}
each_excess = pytest.mark.parametrize(("value", "reason"), EXCESSES.values(), ids=EXCESSES)


@pytest.mark.parametrize(
    ("config", "keys"),
    [
        (LLAMA, []),
        (PLAMO, ["window_size", "sliding_window", "sliding_window_pattern", "initial_context_length"]),
        (GEMMA | EXPERTS, ["sliding_window", "global_head_dim", "num_experts", "moe_intermediate_size"]),
    ],
)
def test_an_absurd_size_is_named(config, keys):
    for key in SIZES + keys:
        for size in (10**12, 10**5000):
            with refused(f"{key}.* less than or equal to"):
                open_config(config | {key: size})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 2**20, "head_dim": None}, "hidden_size over num_attention_heads"),
        ({"rope_scaling": YARN | {"factor": 1e308}}, "factor is"),
        ({"rope_scaling": YARN | {"factor": "1e8"}}, "factor makes a context"),
        ({"rope_scaling": YARN | {"beta_fast": 1e-320}}, "beta_fast is"),
        ({"rope_scaling": YARN | {"rope_theta": 1e300}}, "rope_theta is"),
        ({"rope_scaling": YARN | {"original_max_position_embeddings": 10**200}}, "original_max_position_embeddings"),
    ],
)
def test_sizes_that_follow_from_others_are_limited_too(changes, message):
    with refused(message):
        open_config(LLAMA | changes)


def test_thousands_of_layers_must_repeat():
    assert len(open_config(PLAMO | {"num_hidden_layers": 4096}).spec.layers) == 4096
    with refused("4,096 do not repeat"):
        open_config(PLAMO | {"num_hidden_layers": 4096, "sliding_window_pattern": 4096})


def test_the_largest_real_sizes_pass():
    sizes = dict(zip(SIZES, (262_144, 18_432, 73_728, 160, 128, 128, 576, 10_485_760), strict=True))
    experts = {"num_experts": 2048, "top_k_experts": 8, "layer_types": None}
    for config in (LLAMA | sizes, PLAMO | sizes, GEMMA | EXPERTS | sizes | experts):
        spec = open_config(config).spec
        assert (len(spec.layers), spec.context_length) == (160, 10_485_760)


def test_an_absurd_tower_or_processor_is_named(tmp_path):
    config = json.loads((write_seeing_gemma(tmp_path) / "config.json").read_text())
    for key in ("num_hidden_layers", "head_dim", "patch_size", "pooling_kernel_size", "position_embedding_size"):
        absurd = config | {"vision_config": config["vision_config"] | {key: 10**9}}
        assert f"{key} is 1000000000" in open_config(absurd).why_blind
    for key in ("max_soft_tokens", "num_frames"):
        with refused(f"processor_config.json: {key} is"):
            Sight.of(open_config(config).tower.spec, {"video_processor": {key: 10**9}}, None)
    coarse = config | {"vision_config": config["vision_config"] | {"patch_size": 256, "pooling_kernel_size": 32}}
    with refused("patch_size and pooling_kernel_size resize"):
        Sight.of(open_config(coarse).tower.spec, {}, None)


def test_absurd_tokenizers_are_named(folder, tmp_path):
    edit_json(folder / "tokenizer_config.json", break_around_repeated_chars_threshold=10**12)
    with refused("break_around_repeated_chars_threshold is"):
        jaxllm.load_tokenizer(folder)
    model = {"type": "WordLevel", "unk_token": "a", "vocab": {"a": 0, "b": 4 * 10**9}}
    edit_json(tmp_path / "tokenizer.json", version="1.0", model=model)
    with refused("tokenizer.json: vocab spans 4,000,000,001 ids"):
        jaxllm.load_tokenizer(tmp_path)


def test_absurd_recipes_and_options_are_named(plamo):
    required = {"model": "a", "data": "b"}
    for key in ("steps", "warmup_steps", "batch_size", "seq_length", "accumulation", "lora_rank", "window"):
        with refused(f"{key} is 1000000000000"):
            read_recipe(None, required | {key: 10**12})
    with refused("batch_size times seq_length"):
        read_recipe(None, required | {"batch_size": 10**6, "seq_length": 10**6})
    for key in ("window", "max_batch_size"):
        with refused(f"{key} is 1000000000000, and the limit"):
            jaxllm.load(plamo, **{key: 10**12})
    with refused("Cannot read mesh"):
        jaxllm.load(plamo, mesh="tp=" + "9" * 5000)


def test_the_limits_of_json_are_exact():
    for text in (nested(MAX_DEPTH), "9" * MAX_DIGITS, json.dumps("[" * 999 + "1" * 999)):
        assert parse_json(text) == json.loads(text)
    for text in (nested(MAX_DEPTH + 1), "1" + "0" * MAX_DIGITS):
        with pytest.raises(ValueError, match="over"):
            parse_json(text)


@each_excess
@pytest.mark.parametrize(
    "name",
    [
        "config.json",
        "generation_config.json",
        "tokenizer_config.json",
        "tokenizer.jsonl",
        "jaxllm.json",
        "model.safetensors",
        "model.safetensors.index.json",
    ],
)
def test_each_file_of_a_checkpoint_is_named(folder, name, value, reason):
    data = f'{{"extra": {value}}}'.encode()
    if "index" in name:
        (folder / "model.safetensors").unlink()
    (folder / name).write_bytes(len(data).to_bytes(8, "little") + data if name == "model.safetensors" else data)
    with refused(f"{name}.*{reason}"):
        jaxllm.load(folder, mesh="tp=1")


@each_excess
def test_prompts_data_recipes_and_bodies_are_named(run, plamo, tmp_path, value, reason):
    lines, recipe = tmp_path / "lines.jsonl", tmp_path / "recipe.toml"
    lines.write_text(f'{{"messages": [{{"role": "user", "content": "a", "extra": {value}}}]}}')
    recipe.write_text(f"steps = {value}")
    for arguments, where in (
        (["generate", plamo, "--prompt-file", lines], "lines.jsonl, line 1"),
        (["train", "--model", plamo, "--data", lines], "lines.jsonl, line 1"),
        (["train", recipe], "recipe.toml"),
    ):
        message = run(*arguments)[0]
        assert where in message and reason in message and "\n" not in message
    with pytest.raises(protocol.ApiError) as refusal:
        protocol.parse(protocol.ChatBody, lines.read_bytes())
    assert refusal.value.status == 400 and reason in refusal.value.body["error"]["message"]


@pytest.mark.parametrize(
    "text", ["a" + ".a" * 10**5 + " = 1", "[a" + ' . "\\""' * 10**5 + "]", "steps = 0x" + "f" * 9999], ids=len
)
def test_what_only_toml_can_spell(tmp_path, text):
    (tmp_path / "recipe.toml").write_text(text)
    with refused("recipe.toml is not valid TOML: it"):
        read_recipe(Path(tmp_path / "recipe.toml"), {})


@pytest.mark.parametrize("shape", [["a", 10**15], [10**200], [2] * 1000, None])
def test_a_header_with_an_absurd_shape_is_named(folder, shape):
    header = json.dumps({"a": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    with refused("model.safetensors is truncated or corrupt"):
        jaxllm.load(folder, mesh="tp=1")
