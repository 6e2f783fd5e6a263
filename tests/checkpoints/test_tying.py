"""Each way in which other tools save a head that the config ties."""

import json

import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.analysis.reference import run_reference
from jaxllm.checkpoints import convert, opening
from tests.support import checkpoints
from tests.support.adapters import write_lora_run
from tests.support.checkpoints import HEAD, HEAD_SAVINGS, bits, edit_tensors, read_tensors, write_tied
from tests.support.models import assert_close, load, refused

IDS = checkpoints.random_ids(1, 9)


@pytest.mark.parametrize("saving", HEAD_SAVINGS)
@pytest.mark.parametrize("write", [checkpoints.write_llama, checkpoints.write_gemma])
def test_the_stored_head_is_used_and_travels(tmp_path, write, saving):
    folder, embedding, head = write_tied(write, tmp_path / "source", saving)
    plain = write(tmp_path / "plain", tie_word_embeddings=False)
    edit_tensors(plain, {"model.embed_tokens.weight": embedding, HEAD: head})
    expected = run_reference(plain, IDS).logits
    exported = jaxllm.export(converted := jaxllm.convert(folder, tmp_path / "orbax"), tmp_path / "exported")
    for each in (folder, converted, exported):
        lm = load(each)
        assert_close(lm.logits(IDS), expected)
        assert (lm.model.spec.head_rows is None) == (saving != "differs")
    assert_close(run_reference(folder, IDS).logits, expected)
    assert json.loads((exported / "config.json").read_text())["tie_word_embeddings"] == (saving != "differs")


def test_a_head_of_another_shape_is_named(tmp_path):
    folder, _, head = write_tied(checkpoints.write_llama, tmp_path, "differs")
    edit_tensors(folder, {HEAD: head[:-1]})
    with refused("lm_head.weight is"):
        load(folder)


def test_plamo_keeps_its_tie_as_its_publisher_does(folder):
    edit_tensors(folder, {HEAD: -read_tensors(folder)["model.embed_tokens.weight"]})
    assert opening.open_source(folder).description.spec.head_rows is None


@pytest.mark.parametrize(("saving", "quantize"), [("differs", None), ("differs", "int8"), ("equal", "int8")])
def test_a_conversion_of_the_first_release_gets_its_head_back(tmp_path, monkeypatch, saving, quantize):
    folder, _, head = write_tied(checkpoints.write_llama, tmp_path / "source", saving)
    with monkeypatch.context() as patch:
        patch.setattr(convert, "as_its_files_say", lambda opened: opened)
        converted = jaxllm.convert(folder, tmp_path / "orbax", quantize=quantize)
    assert (converted / "carried.lm_head.weight").is_dir()
    model = load(converted).model
    assert (model.spec.head_rows is None) == (saving == "equal")
    if not quantize:
        assert np.array_equal(model.head.get_value(), head)


def test_adapters_of_the_first_release_keep_the_tie_that_they_were_trained_with(tmp_path, monkeypatch):
    folder, *_ = write_tied(checkpoints.write_llama, tmp_path / "source", "differs")
    with monkeypatch.context() as patch:
        patch.setattr(opening, "as_its_files_say", lambda opened: opened)
        training.save(training.init_state(load(folder), optax.sgd(1), lora=training.Lora(1)), tmp_path / "run")
    with refused("ties lm_head otherwise"):
        load(tmp_path / "run", base=folder)
    base = json.loads((manifest := tmp_path / "run/jaxllm.json").read_text())["base"]
    checkpoints.edit_json(manifest, base=base | {"whole_fingerprint": None})
    exported = read_tensors(jaxllm.export(tmp_path / "run", tmp_path / "exported", dtype="bfloat16"))
    assert bits(exported) == bits({name: x for name, x in read_tensors(folder).items() if name != HEAD})


def test_an_int8_checkpoint_stays_tied_in_its_export(tmp_path):
    source, *_ = write_tied(checkpoints.write_llama, tmp_path / "source", "equal")
    exported = jaxllm.export(jaxllm.convert(source, tmp_path / "int8", quantize="int8"), tmp_path / "exported")
    assert HEAD not in read_tensors(exported)


@pytest.mark.parametrize("converted", [False, True])
def test_rows_of_a_head_that_peft_would_tie_are_not_exported_as_an_adapter(tmp_path, converted):
    base, *_ = write_tied(checkpoints.write_llama, tmp_path / "source", "differs")
    base = jaxllm.convert(base, tmp_path / "orbax") if converted else base
    write_lora_run(base, tmp_path / "run", rank=2, tokens=[3])
    with refused("PEFT would not follow"):
        jaxllm.export(tmp_path / "run", tmp_path / "adapter", adapter=True)
