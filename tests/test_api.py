import os
import subprocess
import sys

import jax
import numpy as np
import psutil
import pytest

import jaxllm
from jaxllm.devices import hosts
from jaxllm.engine import placement
from jaxllm.families.presets import config_path
from jaxllm.kernels.native import build
from tests.support.checkpoints import LLAMA, PLAMO, write_llama
from tests.support.models import load, refused


def test_every_public_name_resolves():
    assert all(callable(getattr(jaxllm, name)) for name in jaxllm.__all__)


def test_a_lone_host_needs_no_private_module_of_jax(monkeypatch):
    for name in ("distributed", "xla_bridge"):
        monkeypatch.delattr(jax._src, name)
        monkeypatch.setitem(sys.modules, f"jax._src.{name}", None)  # so importing it fails
    jaxllm.init_hosts()
    assert (hosts.count(), hosts.is_first(), hosts.from_first(lambda: 7)) == (1, True, 7)


def test_the_tiny_preset_generates_from_ids():
    lm = jaxllm.random_model("plamo3-tiny", mesh="tp=1", max_batch_size=1, max_length=32)
    completion = lm.generate([1, 42, 7], max_new_tokens=5, ignore_eos=True)
    assert (len(completion.token_ids), completion.text, lm.tokenizer) == (5, "", None)
    for call in (lambda: lm.generate("text"), lambda: lm.stream([1]), lambda: lm.generate([1], stop="x")):
        with refused("no tokenizer"):
            call()


def test_random_weights_depend_on_the_seed_and_not_the_mesh():
    def weights(**options):
        return np.concatenate([np.ravel(x) for x in jax.tree.leaves(jaxllm.random_model(LLAMA, **options).model)])

    assert np.array_equal(weights(mesh="tp=1"), weights(mesh="fsdp=2,tp=4"))
    assert not np.array_equal(weights(mesh="tp=1"), weights(mesh="tp=1", seed=1))


def test_a_model_too_large_is_refused_before_its_weights_are_opened(tmp_path):
    assert psutil.virtual_memory().total < 800e9
    (tmp_path / "config.json").write_bytes(config_path("llama3.1-405b").read_bytes())
    with refused(r"does not fit.*GiB for bfloat16 weights.*more devices"):
        jaxllm.load(tmp_path)


@pytest.mark.parametrize(
    ("native", "stored", "expected"),
    [(True, "bfloat16", "bfloat16"), (False, "bfloat16", "float32"), (True, "float16", "float32")],
)
def test_default_dtype_on_cpu(tmp_path, monkeypatch, native, stored, expected):
    monkeypatch.setattr(placement, "cpu_features", lambda: ["avx2"])
    monkeypatch.setattr(build, "available", lambda: native)
    monkeypatch.setattr(placement, "_FITS_IN_CPU_CACHE", 0)
    assert jaxllm.load(write_llama(tmp_path, torch_dtype=stored), mesh="tp=1").model.dtype == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "float16"}, "dtype must be"),
        ({"dtype": "fast"}, "dtype must be"),
        ({"max_length": 2000}, "2000.*1024"),
        ({"max_batch_size": 0}, "max_batch_size"),
        ({"cache_gib": 0}, "cache_gib must be a positive"),
        ({"cache_gib": "2"}, "cache_gib must be a positive"),
        ({"cache_gib": 1e-7}, "cache_gib is 1e-07, and one request needs"),
        ({"cache_gib": 1e-4, "max_length": 1024}, "Raise cache_gib, or lower max_length"),
        ({"cache_gib": 10**5}, "does not fit.*Lower cache_gib"),
        ({"prefix_cache_gib": -1}, "prefix_cache_gib must be"),
        ({"window": 0}, "window"),
        ({"revision": "main"}, "applies to hub ids"),
    ],
)
def test_bad_load_options(plamo, options, message):
    with refused(message):
        load(plamo, **options)


def test_bad_presets_and_ids(plamo):
    with refused("Presets: .*plamo3-610m"):
        jaxllm.random_model("plamo3-1t")
    lm = load(plamo)
    with refused("304 is out of range"):
        lm.logits([[PLAMO["vocab_size"]]])
    with refused("1025.*1024"):
        lm.logits([[0] * 1025])


@pytest.mark.slow
def test_inference_from_safetensors_stays_light_and_keeps_its_programs(plamo, tmp_path):
    script = (
        "import sys, jaxllm; jaxllm.load(sys.argv[1], mesh='tp=1').logits([[1, 2]]);"
        "assert not {'orbax.checkpoint', 'tensorstore', 'torch'} & set(sys.modules)"
    )
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    subprocess.run([sys.executable, "-c", script, plamo], env=environment | {"XDG_CACHE_HOME": tmp_path}, check=True)
    assert any((tmp_path / "jaxllm" / "xla").iterdir())
