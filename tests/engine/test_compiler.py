import gc
import os
import subprocess
import sys
import threading
import weakref

import jax
import pytest
from jax.experimental.compilation_cache import compilation_cache

from jaxllm.devices import hosts
from jaxllm.engine.compiler import enable_compile_cache
from jaxllm.engine.runner import Definition
from tests.support.engine import finished, programs_run, wait_until_compiled
from tests.support.models import load

SIZE = {"max_batch_size": 2, "max_length": 40}
PROMPT, OPTIONS = [5, 6, 7], {"max_new_tokens": 4, "ignore_eos": True}


@pytest.fixture
def only_three_compile(monkeypatch):
    """The first three programs to be lowered are let through. Gives their names, and an event that lets the rest."""
    lowered, others, lower = [], threading.Event(), Definition.lower

    def held_up(definition):
        if len(lowered) < 3:
            lowered.append(definition.name)
        else:
            assert others.wait(60), "a request waited for a program that it does not need"
        return lower(definition)

    monkeypatch.setattr(Definition, "lower", held_up)
    yield lowered, others
    others.set()


@pytest.mark.warm_up
def test_the_first_token_waits_for_one_bucket_and_a_script_never_takes_another(plamo, only_three_compile):
    (lowered, others), lm = only_three_compile, load(plamo, **SIZE)
    engine = lm._engine
    (group,) = engine.groups_for([PROMPT], [OPTIONS])
    with engine.running([group]), programs_run() as programs:
        engine.step()
        assert (len(group.first.reply), lowered) == (1, ["forward", "head", "sample"])
        assert engine.num_compiling
        threading.Timer(0.2, others.set).start()
        engine.wait(group.first)
    assert len(programs) == 4
    wait_until_compiled(lm)


@pytest.mark.warm_up
def test_a_server_answers_with_its_largest_bucket_until_the_others_are_compiled(plamo, only_three_compile):
    (_, others), lm = only_three_compile, load(plamo, **SIZE)
    lm._engine.take_whole_cache(serving=True)

    def replies():
        with programs_run() as programs:
            return [x.completion() for x in finished(lm._engine, [PROMPT, PROMPT[1:]], OPTIONS)], programs

    early, stand_ins = replies()
    others.set()
    wait_until_compiled(lm)
    late, own = replies()
    assert early == late
    assert (len(stand_ins), stand_ins & own) == (3, set())


@pytest.mark.warm_up
def test_programs_that_wait_keep_no_engine_alive(plamo, only_three_compile):
    lm = load(plamo, **SIZE)
    lm.generate(PROMPT, max_new_tokens=1)
    runner, weight = weakref.ref(lm._engine._dispatcher.runner), weakref.ref(lm.model.embedding[...])
    waiting = list(runner()._programs.values())
    del lm
    gc.collect()
    assert (runner(), weight()) == (None, None)
    only_three_compile[1].set()
    assert all(future.result() for future in waiting)


@pytest.mark.warm_up
def test_a_program_that_failed_is_tried_again(plamo, monkeypatch):
    lm = load(plamo, **SIZE)
    with monkeypatch.context() as patched:
        patched.setattr(Definition, "lower", lambda _: 1 / 0)
        with pytest.raises(Exception, match="by zero"):
            lm.generate(PROMPT, **OPTIONS)
        wait_until_compiled(lm)
    assert len(lm.generate(PROMPT, **OPTIONS).token_ids) == 4


def test_the_callers_matmul_precision_reaches_the_programs(plamo, monkeypatch):
    seen, lower = set(), Definition.lower
    monkeypatch.setattr(Definition, "lower", lambda x: seen.add(jax.config.jax_default_matmul_precision) or lower(x))
    with jax.default_matmul_precision("highest"):
        load(plamo, **SIZE).generate(PROMPT, max_new_tokens=1)
    assert seen == {"highest"}


@pytest.mark.slow
def test_a_script_ends_cleanly_while_programs_are_compiling_and_can_generate_at_exit(plamo):
    script = (
        "import atexit, sys; atexit.register(lambda: lm.generate([[1] * 40, [2]], max_new_tokens=2));"
        "import jaxllm; lm = jaxllm.load(sys.argv[1], mesh='tp=1'); lm.generate([1, 2], max_new_tokens=1);"
        "assert lm._engine.num_compiling"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, plamo], capture_output=True, text=True, timeout=200, check=False
    )
    assert (result.returncode, result.stderr) == (0, "")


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
