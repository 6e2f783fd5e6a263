import os

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.devices import hosts
from jaxllm.engine.compiler import enable_compile_cache


@pytest.fixture
def default_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    settings = {"jax_compilation_cache_dir": None, "jax_persistent_cache_min_compile_time_secs": 0}
    before = {name: jax.config.values[name] for name in settings}
    for name, value in settings.items():
        jax.config.update(name, value)
    yield tmp_path / "jaxllm/xla"
    for name, value in before.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def test_a_truncated_entry_is_compiled_again(default_folder):
    enable_compile_cache()
    assert jax.jit(lambda x: 3 * x + 1)(2) == 7
    (entry,) = default_folder.glob("jit*lambda*")
    os.truncate(entry, 10)
    with pytest.warns(UserWarning, match="Error reading persistent compilation cache"):
        assert jax.jit(lambda x: 3 * x + 1)(2) == 7


def test_nothing_is_written_to_a_read_only_cache(default_folder, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)  # root may write anywhere
    enable_compile_cache()
    assert jax.jit(lambda x: 5 * x + 1)(2) == 11
    assert (jax.config.values["jax_compilation_cache_dir"], [*default_folder.iterdir()]) == (str(default_folder), [])


def test_without_a_cache_folder_a_warning_says_so(default_folder, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with pytest.warns(UserWarning, match="will not be kept"):
        enable_compile_cache()
    assert jax.config.values["jax_compilation_cache_dir"] is None


def test_several_hosts_get_no_default_cache(default_folder, monkeypatch):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    enable_compile_cache()
    assert (jax.config.values["jax_compilation_cache_dir"], default_folder.exists()) == (None, False)
