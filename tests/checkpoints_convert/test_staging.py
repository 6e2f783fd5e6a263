"""The target appears whole or not at all."""

import errno
import shutil
import subprocess
import sys

import pytest
from etils import epath

import jaxllm
from checkpoints_convert.staging import staged
from tests.support.checkpoints import bits, read_tensors, write_llama
from tests.support.models import load, refused


@pytest.fixture
def target(tmp_path):
    return jaxllm.export(write_llama(tmp_path / "earlier"), tmp_path / "out" / "target")


def test_an_existing_target_is_replaced_only_when_asked(plamo, target):
    with refused("already exists.*--overwrite"):
        jaxllm.convert(plamo, target)
    assert load(target).model.spec.window is None
    jaxllm.convert(plamo, target, overwrite=True)
    assert load(target).model.spec.window == 4
    assert not (target / "model.safetensors").exists()
    assert list(target.parent.iterdir()) == [target]


def test_overwrite_spares_the_source_and_folders_that_are_not_checkpoints(plamo, folder, tmp_path):
    for path in (folder, tmp_path):
        with refused("would replace the source"):
            jaxllm.convert(folder, path, overwrite=True)
    (tmp_path / "config.json").write_text("{}")  # as any project may have
    with refused("not a checkpoint"):
        jaxllm.convert(plamo, tmp_path, overwrite=True)
    load(folder)


def test_a_full_disk_is_foreseen(plamo, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path, real=shutil.disk_usage: real(path)._replace(free=1000))
    with refused("Not enough disk space"):
        jaxllm.convert(plamo, tmp_path / "target")
    assert not list(tmp_path.iterdir())


def test_a_disk_that_fills_midway_keeps_the_old_target(plamo, target, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = bits(read_tensors(target))
    monkeypatch.setattr(epath.Path, "write_bytes", no_space)
    with refused("No space left"):
        jaxllm.convert(plamo, target, overwrite=True)
    assert bits(read_tensors(target)) == before
    assert list(target.parent.iterdir()) == [target]


def test_a_killed_converter_leaves_nothing_that_loads_and_the_next_cleans_up(plamo, tmp_path):
    script = (
        "import os, sys, jaxllm, etils.epath as epath;"
        "epath.Path.write_bytes = lambda *_: os._exit(9); jaxllm.export(*sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, plamo, tmp_path / "target"]).returncode == 9
    (remains,) = tmp_path.rglob("model.safetensors")
    for path in (tmp_path / "target", remains.parent):
        with pytest.raises(jaxllm.JaxLLMError):
            load(path)
    assert [jaxllm.export(plamo, tmp_path / "target")] == list(tmp_path.iterdir())


def test_a_kill_between_the_two_renames_loses_nothing(plamo, target):
    (workspace := target.with_name(".target.partial")).mkdir()
    target.rename(workspace / "old")
    with refused("already exists"):
        jaxllm.convert(plamo, target)
    load(target)


def test_a_second_converter_is_turned_away(plamo, tmp_path):
    with staged(tmp_path / "target", 0, overwrite=False) as folder:
        shutil.copytree(plamo, folder)
        with refused("Another process is writing"):
            jaxllm.convert(plamo, tmp_path / "target", overwrite=True)
    load(tmp_path / "target")
