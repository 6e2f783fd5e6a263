import os
import warnings

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.devices import hosts
from jaxllm.inference.compile_cache import enable_compile_cache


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


def test_a_truncated_entry_is_replaced(default_folder):
    enable_compile_cache()
    for _ in range(2):
        with warnings.catch_warnings(action="error"):
            assert jax.jit(lambda x: 3 * x + 1)(2) == 7
        (entry,) = default_folder.glob("jit*lambda*")
        assert entry.stat().st_size > 10
        os.truncate(entry, 10)


def test_several_hosts_get_no_default_cache(default_folder, monkeypatch):
    monkeypatch.setattr(hosts, "count", lambda: 2)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    enable_compile_cache()
    assert (jax.config.values["jax_compilation_cache_dir"], default_folder.exists()) == (None, False)
