"""What a batch job's results depend on: the noise of each line, and the model that wrote them."""

import json
import os
import shutil
from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pytest
from flax import nnx

import jaxllm
from jaxllm.batch.checksums import checksum_of_structure, checksum_of_weights
from jaxllm.batch.job import Job
from tests.support import checkpoints
from tests.support.adapters import random_factors, write_peft
from tests.support.checkpoints import edit_json, edit_tensors, read_tensors
from tests.support.edits import edited
from tests.support.jobs import write_jsonl
from tests.support.models import load, refused

SIZE = {"max_length": 64, "max_batch_size": 1}
# So hot that the noise alone chooses the tokens.
NOISE = {"temperature": 1e6, "max_new_tokens": 6, "ignore_eos": True, "seed": 0}
SCALE = 2


@pytest.fixture(scope="module")
def lm(plamo):
    return load(plamo, **SIZE)


def replies(path):
    return [tuple(json.loads(line)["token_ids"]) for line in path.read_bytes().splitlines()]


def begun(model, output, record=None, **options):
    """Opens the job without running it, writes its first result if there is none, and gives the count it found."""
    record = record or {"prompt": [1, 2, 3]}
    with Job(model, {"": record}, output, options) as job:
        if not job.done:
            job._file.append(record)
        return job.done


def test_one_seed_gives_each_line_its_own_noise_which_survives_a_resume(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.batch.job._QUEUED", 2)
    prompts, output = ["a", "b", "a", "a", *[{"prompt": "a", "seed": 0}] * 2], tmp_path / "out.jsonl"
    whole = replies(jaxllm.generate_file(lm, prompts, output, **NOISE))
    assert len({*whole[:4]}) == 4
    assert whole[0] == whole[4] == whole[5] == tuple(lm.generate("a", **NOISE).token_ids)
    assert whole == [tuple(reply.token_ids) for reply in lm.generate(prompts, **NOISE)]
    output.write_bytes(b"".join(output.read_bytes().splitlines(True)[:3]))
    assert replies(jaxllm.generate_file(lm, prompts, output, **NOISE)) == whole


def test_the_checksum_of_weights_sees_positions_and_not_the_mesh(plamo, lm):
    stock, values = checksum_of_weights(lm.model), lm.model.values()
    assert checksum_of_weights(load(plamo, mesh="dp=2,tp=4", unstacked=True).model) == stock
    gate, up = "blocks.0.mlp.gate", "blocks.0.mlp.up"
    changes = [{gate: np.flip(values[gate], axis)} for axis in range(3)] + [{gate: values[up], up: values[gate]}]
    assert len({stock, *(checksum_of_weights(lm.model.with_values(x)) for x in changes)}) == 5


def test_the_checksum_of_structure_sees_code_and_the_values_that_it_reads(lm, monkeypatch):
    def checksum(mlp, stack=0):
        model = nnx.clone(lm.model)
        model.blocks[stack].mlp = mlp
        return checksum_of_structure(model, lm._origin)

    def scaled(factor):
        return lambda x, backend: x * factor

    def subclass(activation):
        class Own(jaxllm.MLP):
            def __call__(self, x, backend):
                return activation(super().__call__(x, backend)) * SCALE

        return Own.replacing(lm.model.blocks[0].mlp)

    def variants():
        mlps = [lambda x, backend: x + 1, lambda x, backend: x - 1, *map(scaled, (1, 2, np.ones(3), np.zeros(3)))]
        mlps += map(subclass, (jax.nn.relu, jax.nn.gelu, partial(jax.nn.gelu, approximate=False), jax.numpy.tanh))
        return [*map(checksum, mlps), checksum(scaled(1), stack=1)]

    assert checksum_of_structure(lm.model, lm._origin) is None
    first = variants()
    assert (len({*first}), variants()) == (len(first), first)
    monkeypatch.setitem(globals(), "SCALE", 3)
    assert checksum(subclass(jax.nn.relu)) not in first


def test_another_structure_cannot_go_on_with_a_file(plamo, tmp_path):
    output, own = tmp_path / "out.jsonl", edited(load(plamo, **SIZE))
    assert [begun(own, output), begun(edited(load(plamo, **SIZE)), output)] == [0, 1]
    own.model.spec = replace(own.model.spec, logit_cap=3.0)
    with refused('was made with {"structure"'):
        begun(own, output)

    small = partial(jaxllm.random_model, plamo / "config.json", mesh="tp=1", **SIZE)
    begun(small(), tmp_path / "random.jsonl")
    with refused('was made with {"structure"'):
        begun(small(overrides={"embedding_scale": 50.0}), tmp_path / "random.jsonl")


def test_a_tokenizer_counts_as_it_was_loaded(folder, tmp_path):
    earlier = load(folder, **SIZE)
    edit_json(folder / "tokenizer_config.json", add_bos_token=False)
    begun(earlier, tmp_path / "out.jsonl")
    with refused("loaded_text_settings"):
        begun(load(folder, **SIZE), tmp_path / "out.jsonl")


def test_results_for_images_depend_on_the_vision_tower(tmp_path):
    source, output = checkpoints.write_seeing_gemma(tmp_path / "model"), tmp_path / "out.jsonl"
    options = {"images": checkpoints.random_image(50, 50), "max_length": 900}
    assert [begun(source, output, {"prompt": "a"}, **options) for _ in range(2)] == [0, 1]
    name, tensor = next(x for x in read_tensors(source).items() if "vision_tower" in x[0] and "down_proj" in x[0])
    edit_tensors(source, {name: -tensor})
    with refused("vision_weights"):
        begun(source, output, {"prompt": "a"}, **options)


def format_3_models(root):
    """Release 0.1.0 wrote a line of results_format_3.jsonl with each, in a working folder that has `safetensors`."""
    shutil.copytree(root / "tests/checkpoints/format_1/safetensors", "safetensors")
    factors = random_factors("model.layers.layers.0.mlp.down_proj", 8, 8)
    adapter = write_peft(root.cwd() / "adapter", "safetensors", factors)
    return ["safetensors", load("safetensors", **SIZE), load(adapter, dtype="bfloat16", **SIZE)]


def test_results_of_format_3_go_on(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lines = request.path.with_name("results_format_3.jsonl").read_text().splitlines(True)
    models, output = format_3_models(request.config.rootpath), tmp_path / "out.jsonl"
    # The line has "temprature" in place of "note". That is now refused, and may be renamed.
    prompts = [{"prompt": [1, 2, 3], "note": 1}, [4, 5]]
    for model, line in zip(models, lines, strict=True):
        output.write_text(line)
        assert begun(model, output, dict(prompts[0]), max_new_tokens=2) == 1
    with refused('was made with {"dtype".*"weights"'):
        begun(models[1], output, dict(prompts[0]), max_new_tokens=2)
    output.write_text(lines[1])
    for _ in range(2):
        jaxllm.generate_file(models[1], prompts, output, max_new_tokens=2)
    assert output.read_text().startswith(lines[1]) and len(replies(output)) == 2


def test_results_that_were_begun_at_the_old_default_length_go_on(folder, tmp_path):
    edit_json(folder / "config.json", max_position_embeddings=8192)
    output = tmp_path / "out.jsonl"
    job = Job(folder, {"": {"prompt": [1, 2, 3]}}, output, {})
    old = job._settings(output)._as_recorded_by(3) | {"max_length": 4096}
    write_jsonl(output, {"settings": old, "prompt": [1, 2, 3], "text": "", "token_ids": [4], "finish_reason": "stop"})
    assert [begun(folder, output), begun(folder, output, max_length=4096)] == [1, 1]
    with refused('was made with {"max_length": 4096}'):
        begun(folder, output, max_length=64)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"temprature": 0.7}, 'Did you mean "temperature"'),
        ({"sampling_params": {"temperature": 1}}, "is not read"),
        ({"system": "Be brief."}, "needs a chat"),
        ({"documents": [{"text": "b"}]}, "needs a chat"),
    ],
)
def test_a_key_that_was_meant_for_the_model_is_never_only_copied(lm, tmp_path, record, message):
    with refused(message):
        jaxllm.generate_file(lm, [{"prompt": "a"} | record], tmp_path / "out.jsonl")


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o644])
def test_results_are_as_private_as_their_prompts(lm, tmp_path, request, mode):
    request.addfinalizer(partial(os.umask, os.umask(0o022)))
    write_jsonl(tmp_path / "in.jsonl", {"prompt": "a"}).chmod(mode)
    output = jaxllm.generate_file(lm, tmp_path / "in.jsonl", tmp_path / "out.jsonl", max_new_tokens=1)
    assert output.stat().st_mode & 0o777 == mode
