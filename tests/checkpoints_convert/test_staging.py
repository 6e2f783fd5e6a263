"""The target appears whole or not at all."""

import errno
import fcntl
import os
import shutil
import socket
import stat
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from etils import epath

import jaxllm
from checkpoints_convert import locks
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.staging import staged
from jaxllm.checkpoints.opening import open_source
from tests.support.checkpoints import bits, edit_json, read_tensors, write_llama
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
    ((workspace := target.with_name(".target.partial")) / "new").mkdir(parents=True)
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


STRANGERS = (".git/HEAD", "my-run/checkpoints/1/x", "README.md", "train.py", "params.yaml", "expected.safetensors")


def add_strangers(folder):
    for name in STRANGERS:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(name)


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def refuse_to_rename_folders(monkeypatch):
    def rename(path, to, real=os.rename):
        if os.path.isdir(path) and str(path).count(".partial") + str(to).count(".partial") == 1:  # noqa: PTH112
            raise OSError(errno.EMFILE, "Too many open files")  # as a mounted bucket answers
        real(path, to)

    monkeypatch.setattr(os, "rename", rename)


@pytest.mark.parametrize("case", ["plain", "first release", "mounted bucket"])
def test_overwrite_deletes_the_old_checkpoint_and_nothing_else(plamo, tmp_path, monkeypatch, case):
    llama = write_llama(tmp_path / "llama")
    expected = files_in(jaxllm.convert(llama, tmp_path / "fresh"))
    if case == "mounted bucket":
        refuse_to_rename_folders(monkeypatch)
    add_strangers(target := jaxllm.convert(plamo, tmp_path / "target"))
    if case == "first release":
        edit_json(target / "jaxllm.json", files=None)
    jaxllm.convert(llama, target, overwrite=True)
    assert files_in(target) == {*expected, *STRANGERS}
    assert [(target / name).read_text() for name in STRANGERS] == list(STRANGERS)
    assert open_source(target).fingerprint == open_source(llama).fingerprint
    assert sorted(path.name for path in tmp_path.iterdir()) == ["fresh", "llama", "target"]


def test_overwrite_keeps_or_refuses_a_file_of_the_user_s_with_the_same_name(folder, tmp_path):
    for name in ("README.md", "LICENSE"):
        (folder / name).write_text("old")
    target = jaxllm.convert(folder, tmp_path / "target")
    (target / "README.md").write_text("edited")
    (folder / "LICENSE").write_text("new")
    with pytest.warns(UserWarning, match="README.md is kept"):
        jaxllm.convert(folder, target, overwrite=True)
    assert [(target / name).read_text() for name in ("README.md", "LICENSE")] == ["edited", "new"]
    (target / "model.safetensors").write_text("mine")
    with refused("holds model.safetensors, which jaxllm did not write"):
        jaxllm.export(folder, target, overwrite=True)
    edit_json(target / "jaxllm.json", weights="run")
    with refused("not a checkpoint"):
        jaxllm.convert(folder, target, overwrite=True)


class Killed(BaseException):
    pass


@pytest.mark.parametrize("strangers", [set(), set(STRANGERS)])
def test_a_kill_at_any_point_of_an_overwrite_leaves_one_whole_checkpoint(plamo, tmp_path, monkeypatch, strangers):
    old = jaxllm.export(plamo, tmp_path / "old")
    if strangers:
        add_strangers(old)
    new = jaxllm.export(write_llama(tmp_path / "llama"), tmp_path / "new")
    outcomes = []
    for allowed in range(100):
        calls, target = iter(range(allowed)), shutil.copytree(old, tmp_path / f"{allowed}/target")

        def dying(real, calls=calls):
            def call(*arguments, **options):
                if next(calls, None) is None:
                    raise Killed  # and so does every later call, which a dead process would not make
                return real(*arguments, **options)

            return call

        with monkeypatch.context() as patch:
            for name in ("rename", "unlink", "rmdir"):
                patch.setattr(os, name, dying(getattr(os, name)))
            try:
                jaxllm.export(new, target, overwrite=True, progress=False)
                break
            except Killed:
                pass
        assert files_in(target) >= strangers
        # With the target moved away, a later run may bring back only a whole checkpoint.
        for place, moved in (
            (shutil.copytree(target.parent, tmp_path / f"{allowed}-moved"), True),
            (target.parent, False),
        ):
            if moved:
                shutil.rmtree(place / "target", ignore_errors=True)
            with pytest.raises((Killed, CheckpointError)), staged(place / "target", 0, overwrite=False):
                raise Killed
            found = files_in(place / "target") - {*STRANGERS}
            assert found in (files_in(old) - {*STRANGERS}, files_in(new)) or (moved and not found)
        outcomes.append(files_in(target) == files_in(old))
    assert False in outcomes and len(outcomes) > 5


@pytest.mark.parametrize("write", [jaxllm.convert, jaxllm.export])
def test_a_reader_that_overlaps_an_overwrite_is_refused(tmp_path, write):
    llama = write_llama(tmp_path / "llama")
    source = open_source(target := write(llama, tmp_path / "target"))
    weights = source.open_weights()
    leaf = weights.leaves[0]
    read = lambda: weights.read_leaf(leaf, (slice(0, 1), slice(0, 1)), weights.dtype(leaf))  # noqa: E731
    assert read().shape == (1, 1)
    write(llama, target, overwrite=True)
    for use in (read, lambda: load(source)):
        with pytest.raises((CheckpointError, jaxllm.JaxLLMError), match="has changed since the checkpoint was opened"):
            use()


def test_the_lock_is_one_that_nfs_shares_between_machines(plamo, tmp_path, monkeypatch):
    def flock(file, operation, real=fcntl.flock):
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode) and file.writable():
            real(file, operation)

    monkeypatch.setattr(fcntl, "flock", flock)
    test_a_second_converter_is_turned_away(plamo, tmp_path)


def test_without_locks_a_lease_turns_a_second_writer_away(plamo, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(fcntl, "flock", flock)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.6)
    with pytest.warns(UserWarning, match="cannot be locked"):
        with locks.exclusive(tmp_path / "target", "partial"):
            (lease,) = tmp_path.glob(".*.lease")
            claim = lease.read_text()
            with refused("Another process is writing"):
                jaxllm.export(plamo, tmp_path / "target")
        lease.write_text(claim.replace(socket.gethostname(), "a-killed-machine"))
        assert (jaxllm.export(plamo, tmp_path / "target") / "config.json").exists()
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


@pytest.mark.parametrize(
    ("kind", "options", "is_local"),
    [
        ("nfs", "rw,nolock,local_lock=all", True),
        ("lustre", "rw,localflock", True),
        ("fuse.gcsfuse", "rw", True),
        ("nfs4", "rw,local_lock=none", False),
        ("fuseblk", "rw", False),
    ],
)
def test_a_lease_serves_where_a_lock_stays_on_its_machine(tmp_path, monkeypatch, kind, options, is_local):
    mounts = [("/", "fuse", "rw"), (str(tmp_path), kind, options), (f"{tmp_path}/tar", "fuse", "rw")]
    mounts = [SimpleNamespace(mountpoint=at, fstype=kind, opts=options) for at, kind, options in mounts]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: mounts)
    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.6)
    with locks.exclusive(tmp_path / "target"):
        assert bool([*tmp_path.glob(".*.lease")]) == is_local
        if is_local:
            monkeypatch.setattr(fcntl, "flock", lambda *_: None)  # as on another machine
        with pytest.raises(CheckpointError, match="Another process"), locks.exclusive(tmp_path / "target"):
            pass
    assert not [*tmp_path.iterdir()]
