"""Any change to the weights shows, and no change of format does."""

import numpy as np
import optax
import pytest

import jaxllm
from jaxllm import training
from jaxllm.checkpoints import fingerprint
from jaxllm.checkpoints.opening import open_source
from tests.support import checkpoints
from tests.support.checkpoints import edit_tensors, read_tensors
from tests.support.models import load, refused


def nudge(folder, name):
    values = read_tensors(folder)[name].copy()
    values.flat[-1] += 1
    edit_tensors(folder, {name: values})


def test_the_last_value_of_each_tensor_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(fingerprint, "_TILE", (40, 24))
    folder = checkpoints.write_gemma(tmp_path / "source", **checkpoints.EXPERTS)
    seen = [open_source(folder).fingerprint]
    assert open_source(jaxllm.convert(folder, tmp_path / "orbax", dtype="float32")).fingerprint == seen[0]
    for name in read_tensors(folder):
        if ".layers." not in name or ".layers.3." in name:
            nudge(folder, name)
            seen.append(open_source(folder).fingerprint)
    assert len(set(seen)) == len(seen) > 15


def test_stored_fingerprints_stay_valid(request):
    stored = open_source(request.config.rootpath / "tests/checkpoints/format_1/orbax")
    assert (stored.first_rows_fingerprint[:16], stored.fingerprint[:16]) == ("6e4d52ac13daba51", "112f0eab5dbedccc")


@pytest.mark.parametrize("name", ["model.embed_tokens.weight", "model.layers.1.mlp.down_proj.weight"])
def test_adapters_notice_a_base_whose_first_layer_is_the_same(tmp_path, name):
    base = checkpoints.write_llama(tmp_path / "base", dtype=np.float32)
    fresh = lambda: training.init_state(load(base), optax.sgd(1), lora=training.Lora(1))  # noqa: E731
    training.save(fresh(), tmp_path / "run")
    nudge(base, name)
    with refused("has changed since"):
        load(tmp_path / "run")
    with refused("trained on other weights"):
        training.restore(fresh(), tmp_path / "run")
