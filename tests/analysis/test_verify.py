import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import tensorstore as ts
from safetensors.numpy import save_file

import jaxllm
from jaxllm.analysis import verify
from jaxllm.analysis.reference import run_reference
from jaxllm.families import plamo3
from jaxllm.kernels import native
from tests.support import checkpoints

IDS = checkpoints.random_ids(1, verify.TOKENS)


@pytest.fixture
def first_failure(run):
    def climb(model, *flags, mesh="tp=1"):
        code, out, _ = run("verify", model, "--mesh", mesh, "--json", *flags)
        failure = json.loads(out)["first_failure"]
        assert code == bool(failure)
        return failure and (failure["rung"], failure["where"], *failure["notes"])

    return climb


@pytest.fixture
def expected(plamo, tmp_path):
    save_file({"input_ids": IDS, **run_reference(plamo, IDS)._asdict()}, tmp_path / "expected.safetensors")
    return tmp_path / "expected.safetensors"


@pytest.mark.slow
def test_a_sound_checkpoint_passes_every_rung_that_can_run(run, plamo, expected):
    code, out, _ = run("verify", plamo, "--mesh", "tp=1", "--expected", expected)
    *rungs, verdict = (line.split()[:2] for line in out.splitlines())
    assert (code, verdict) == (0, ["Passed."])
    assert [name for name, status in rungs if status != "ok"] == ["mesh", "vision", "transformers"]


@pytest.mark.exhaustive
def test_experts_on_a_mesh_from_a_checkpoint_whose_original_is_gone(first_failure, tmp_path):
    one_layer = {"num_hidden_layers": 1, "layer_types": ["full_attention"]}
    source = checkpoints.write_gemma(tmp_path / "source", **checkpoints.EXPERTS, **one_layer)
    converted = jaxllm.convert(source, tmp_path / "orbax")
    shutil.rmtree(source)
    assert first_failure(converted, mesh="dp=2,tp=2") is None


@pytest.mark.slow
def test_a_wrong_offset_is_located(first_failure, plamo, monkeypatch):
    def faulty(attention, *rest, **options):
        block = original(attention, *rest, **options)
        return block if attention.window else replace(block, post_mlp_norm=block.post_attention_norm)

    original = plamo3.BlockSpec
    monkeypatch.setattr(plamo3, "BlockSpec", faulty)
    rung, where, note = first_failure(plamo)
    assert (rung, where) == ("float32", "block 1")  # the first global one
    assert "config" in note


@pytest.mark.exhaustive
def test_a_window_that_is_one_too_long_is_located(first_failure, tmp_path, monkeypatch):
    monkeypatch.setattr(plamo3, "_sees_one_more_key", lambda *_: True)
    monkeypatch.setattr(verify.Ladder, "_check_whole", lambda *_: None)  # for speed
    assert first_failure(checkpoints.write_plamo(tmp_path, window_size=30, num_hidden_layers=1)) == (
        "window",
        "block 0",
    )


@pytest.mark.slow
def test_swapped_tensors_are_located(first_failure, plamo, folder, expected, tmp_path):
    names = [f"model.layers.layers.2.mixer.{part}_norm.weight" for part in "qk"]
    tensors = checkpoints.read_tensors(folder)
    checkpoints.edit_tensors(folder, {names[0]: tensors[names[1]], names[1]: tensors[names[0]]})
    assert first_failure(folder, "--source", plamo) == (
        "float32",
        "block 2",
        f"Unlike the original: {', '.join(names)}.",
    )
    assert first_failure(folder, "--expected", expected) == ("expected", "block 2")


@pytest.mark.slow
def test_a_corrupted_converted_weight_is_located(first_failure, plamo, tmp_path):
    converted = jaxllm.convert(plamo, tmp_path / "orbax")
    array = converted / "params.blocks.1.mlp.down"
    ts.open({"driver": "zarr3", "kvstore": f"file://{array}/"}).result()[1, 5, 7] = 0.5  # with a good checksum
    assert first_failure(converted) == (
        "float32",
        "block 3",
        "Unlike the original: model.layers.layers.3.mlp.down_proj.weight.",
    )
    chunk = array / "c/0/0/0"
    chunk.write_bytes(b"??" + chunk.read_bytes()[2:])
    rung, where, note = first_failure(converted)
    assert (rung, where, "mlp.down is damaged" in note) == ("float32", "block 1", True)


def test_damage_that_the_probe_does_not_touch_is_found(first_failure, plamo, folder, tmp_path):
    name = "model.embed_tokens.weight"
    embedding = checkpoints.read_tensors(folder)[name].copy()
    embedding[303] = np.nan
    checkpoints.edit_tensors(folder, {name: embedding})
    assert first_failure(folder) == ("float32", "the embedding", f"Not finite: {name}.")
    assert first_failure(folder, "--source", plamo) == ("float32", "the embedding", f"Unlike the original: {name}.")


@pytest.mark.exhaustive
def test_a_kernel_that_fails_is_located(first_failure, tmp_path, monkeypatch):
    monkeypatch.setattr(native, "attend", lambda *_: 1 / 0)
    monkeypatch.setattr(verify.Ladder, "_check_whole", lambda *_: None)
    model = checkpoints.write_llama(tmp_path, num_hidden_layers=1, head_dim=6)  # a shape that nothing has traced
    assert first_failure(model) == ("kernels", "block 0", "ZeroDivisionError: division by zero")


def test_bad_arguments(run, plamo, tmp_path):
    np.savez(tmp_path / "a.npz", input_ids=IDS, logits=np.zeros((1, 3, 304), "f4"))
    np.savez(tmp_path / "b.npz", logits=np.array([{}]))
    for flags, message in (
        (("--against", "vllm"), "takes transformers"),
        (("--expected", tmp_path / "a.npz"), "logits must be float32 of shape [1, 24, 304]"),
        (("--expected", tmp_path / "b.npz"), "Cannot read"),
        (("--source", checkpoints.write_llama(tmp_path / "llama")), "other shapes"),
    ):
        assert message in run("verify", plamo, *flags)[0]
    assert (
        "is quantized" in run("verify", jaxllm.convert(plamo, tmp_path / "int8", quantize="int8"), "--source", plamo)[0]
    )
