import codecs
import json
import shutil
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import orbax.checkpoint as ocp
import pytest

import jaxllm
from checkpoints_convert import orbax_io, safetensors_io
from jaxllm.analysis.reference import run_reference
from tests.support.checkpoints import (
    bits,
    edit_json,
    edit_tensors,
    random_ids,
    read_tensors,
    write_llama,
    write_plamo,
)
from tests.support.models import assert_close, load, refused

DOWN = "model.layers.layers.2.mlp.down_proj.weight"


def round_trip(source, tmp_path):
    return jaxllm.export(jaxllm.convert(source, tmp_path / "変換 済み"), tmp_path / "書き 出し")


@pytest.mark.parametrize("dtype", [ml_dtypes.bfloat16, np.float16, np.float32])
def test_round_trip_is_bit_identical_across_blocks_chunks_and_files(tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(orbax_io, "MAX_CHUNK_BYTES", 3000)
    monkeypatch.setattr(safetensors_io, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(safetensors_io, "FILE_BYTES", 40_000)
    source = write_plamo(tmp_path / "元 の", dtype=dtype, shards=3, vocab_size=203, tie_word_embeddings=False)
    exported = round_trip(source, tmp_path)
    assert bits(read_tensors(exported)) == bits(read_tensors(source))
    assert len(list(exported.glob("*.safetensors"))) > 1
    load(exported)


def test_tensors_that_are_not_run_and_mixed_dtypes_survive(tmp_path):
    source = write_llama(tmp_path / "source", tie_word_embeddings=True)
    odd = {
        "model.layers.0.self_attn.rotary_emb.inv_freq": np.array(0.5, np.float32),
        "model.layers.1.self_attn.rotary_emb.inv_freq": np.array([-0.0], np.float16),
        "lm_head.weight": np.zeros((96, 64), np.float16),
        "model.layers.1.input_layernorm.weight": np.linspace(0, 1, 64, dtype=np.float32),
    }
    edit_tensors(source, odd)
    assert bits(read_tensors(round_trip(source, tmp_path))) == bits(read_tensors(source))


def test_side_files_travel_and_other_weights_do_not(folder, tmp_path):
    for name in ("chat_template.jinja", "modeling_plamo.py", "LICENSE", "generation_config.json"):
        (folder / name).write_text("{}")
    expected = {path.name: path.read_bytes() for path in folder.iterdir()}
    (folder / "expected.safetensors").write_text("not read")
    exported = round_trip(folder, tmp_path)
    actual = {path.name: path.read_bytes() for path in exported.iterdir()}
    assert actual.keys() == {*expected, "jaxllm.json"}
    assert json.loads(actual["config.json"]) == json.loads(expected.pop("config.json"))
    assert all(actual[name] == data for name, data in expected.items() if name != "model.safetensors")


def test_the_window_is_recorded_and_can_still_be_overridden(plamo, tmp_path):
    converted = jaxllm.convert(plamo, tmp_path / "orbax", window=7)
    exported = jaxllm.export(converted, tmp_path / "exported")
    assert [load(path).model.spec.window for path in (plamo, converted, exported)] == [4, 7, 7]
    assert load(converted, window=3).model.spec.window == 3


def test_plain_orbax_restores_it_whole_and_sharded(plamo, tmp_path):
    converted, down = jaxllm.convert(plamo, tmp_path / "orbax"), read_tensors(plamo)[DOWN]
    tree = ocp.StandardCheckpointer().restore(converted)
    assert tree["params"]["blocks"]["0"]["mlp"]["down"][1].tobytes() == down.tobytes()
    sharding = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()[:2]), "x"), jax.P("x"))
    target = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding), tree)
    restored = ocp.StandardCheckpointer().restore(converted, target)["params"]["embedding"]
    assert restored.sharding == sharding
    assert np.array_equal(restored, tree["params"]["embedding"])


def test_a_checkpoint_written_by_format_1_still_opens(tmp_path):
    stored, ids = Path(__file__).parent / "format_1", random_ids(1, 9, vocab=16)
    assert_close(load(stored / "orbax").logits(ids), run_reference(stored / "safetensors", ids).logits)
    assert bits(read_tensors(jaxllm.export(stored / "orbax", tmp_path))) == bits(read_tensors(stored / "safetensors"))


def test_a_checkpoint_written_by_format_2_still_opens():
    stored = load(Path(__file__).parent / "format_2").model
    fresh = load(Path(__file__).parent / "format_1" / "safetensors", quantize="int8").model
    assert all(map(np.array_equal, jax.tree.leaves(stored), jax.tree.leaves(fresh)))


def test_configs_saved_on_windows(folder, plamo, tmp_path):
    for path in folder.glob("*.json*"):
        path.write_bytes(codecs.BOM_UTF8 + path.read_bytes().replace(b"\n", b"\r\n"))
    lm, clean = load(round_trip(folder, tmp_path)), load(plamo)
    assert lm.model.spec == clean.model.spec
    assert lm.tokenizer.encode("ab野家") == clean.tokenizer.encode("ab野家")


def truncate(path):
    path.write_bytes(path.read_bytes()[:-10])


def reshard(folder, **weight_map):
    (folder / "model.safetensors").unlink()
    write_plamo(folder, shards=2)
    index = folder / "model.safetensors.index.json"
    edit_json(index, weight_map=json.loads(index.read_text())["weight_map"] | weight_map)
    return folder


SOURCE_FAULTS = {
    "Shard .*00002-of-00002.safetensors is missing": lambda f: next(reshard(f).glob("model-00002*")).unlink(),
    "model.safetensors is truncated": lambda f: truncate(f / "model.safetensors"),
    r"model.safetensors is truncated or corrupt \(0 bytes": lambda f: (f / "model.safetensors").write_text(""),
    "Git LFS pointer": lambda f: (f / "model.safetensors").write_text("version https://git-lfs"),
    f"missing tensors: {DOWN}": lambda f: edit_tensors(f, {DOWN: None}),
    "unexpected tensors: bias": lambda f: edit_tensors(f, {"bias": np.zeros(1, np.float32)}),
    rf"{DOWN} is \[48, 32\], not \[32, 48\]": lambda f: edit_tensors(f, {DOWN: np.zeros((48, 32), np.float32)}),
    f"{DOWN} is I8.*quantized": lambda f: edit_tensors(f, {DOWN: np.zeros((32, 48), np.int8)}),
    "only pickled weights": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    r"'\.\./x.safetensors', which is outside": lambda f: reshard(f, x="../x.safetensors"),
    "'/x.safetensors', which is outside": lambda f: reshard(f, x="/x.safetensors"),
    "no config.json": lambda f: (f / "config.json").unlink(),
    "config.json is not valid JSON": lambda f: truncate(f / "config.json"),
    "model_type is 'gpt2'": lambda f: edit_json(f / "config.json", model_type="gpt2"),
    "neither an existing folder nor a hub id": shutil.rmtree,
}


@pytest.mark.parametrize("message", SOURCE_FAULTS)
def test_a_bad_source_is_named_and_nothing_is_written(folder, tmp_path, message):
    SOURCE_FAULTS[message](folder)
    with refused(message):
        load(folder)
    with refused(message):
        jaxllm.convert(folder, tmp_path / "target")
    assert {path.name for path in tmp_path.iterdir()} <= {"source"}


def flip_a_bit(path):
    data = path.read_bytes()
    path.write_bytes(bytes([data[0] ^ 1]) + data[1:])


CHUNK = "params.blocks.0.mlp.up/c/1/0/0"
CONVERTED_FAULTS = {
    "lost chunk": ("mlp.up is damaged", lambda f: (f / CHUNK).unlink()),
    "short chunk": ("mlp.up is damaged", lambda f: truncate(f / CHUNK)),
    "flipped bit": ("mlp.up is damaged", lambda f: flip_a_bit(f / CHUNK)),
    "lost leaf": ("embedding is missing", lambda f: shutil.rmtree(f / "params.embedding")),
    "no manifest": ("without jaxllm.json", lambda f: (f / "jaxllm.json").unlink()),
    "newer": ("format version 6.*Upgrade", lambda f: edit_json(f / "jaxllm.json", format_version=6, weights="new")),
}


@pytest.mark.parametrize("fault", CONVERTED_FAULTS)
def test_a_damaged_or_newer_checkpoint_is_refused(plamo, tmp_path, fault):
    message, damage = CONVERTED_FAULTS[fault]
    damage(converted := jaxllm.convert(plamo, tmp_path / "orbax"))
    with refused(message):
        load(converted)
    with refused(message):
        jaxllm.export(converted, tmp_path / "exported")
    assert list(tmp_path.iterdir()) == [converted]


@pytest.mark.parametrize("write", [jaxllm.convert, jaxllm.export])
@pytest.mark.parametrize(("dtype", "value"), [("float16", -1e5), ("bfloat16", 3.4e38)])
def test_a_value_that_the_dtype_cannot_hold_is_refused(folder, tmp_path, write, dtype, value):
    edit_tensors(folder, {DOWN: np.full((32, 48), value, np.float32)})
    with refused(f"{DOWN} holds .*infinity in {dtype}"):
        write(folder, tmp_path / "target", dtype=dtype)
    assert not (tmp_path / "target").exists()
