"""The code that serves a bucket, run on folders."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from etils import epath

import jaxllm
from checkpoints_convert import locks, safetensors_io, staging
from tests.support.checkpoints import EXPERTS, bits, read_tensors, write_gemma
from tests.support.models import load, refused
from tests.support.waiting import until


@pytest.fixture(autouse=True)
def as_if_in_a_bucket(monkeypatch):
    for module in (locks, safetensors_io, staging):
        monkeypatch.setattr(module, "in_bucket", lambda path: True)
    monkeypatch.setattr(np, "memmap", None)
    monkeypatch.setattr(staging, "_swapped", None)
    monkeypatch.setattr(safetensors_io, "BLOCK_BYTES", 300)


def test_ranged_reads_and_moves_keep_every_bit(tmp_path):
    source = write_gemma(tmp_path / "source", shards=2, **EXPERTS)
    exported = jaxllm.export(jaxllm.convert(source, tmp_path / "orbax"), tmp_path / "exported")
    assert bits(read_tensors(exported)) == bits(tensors := read_tensors(source))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["exported", "orbax", "source"]
    down = load(source, mesh="fsdp=2,tp=4").model.blocks[1].experts.down.get_value()
    assert np.array_equal(down[1], tensors["model.layers.3.experts.down_proj"])


def test_a_run_killed_while_moving_leaves_nothing_that_loads_and_the_next_recovers(plamo, tmp_path, monkeypatch):
    target, kind = jaxllm.export(plamo, tmp_path / "target"), type(epath.Path())
    with refused("already exists"):
        jaxllm.export(plamo, target)

    def rename(path, to, real=kind.rename):
        if path.name == "model.safetensors":
            raise KeyboardInterrupt
        return real(path, to)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(kind, "rename", rename)
        jaxllm.export(plamo, target, overwrite=True)
    with refused("no config.json"):
        load(target)
    assert bits(read_tensors(jaxllm.export(plamo, target))) == bits(read_tensors(plamo))
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


def test_a_second_writer_is_turned_away_and_a_killed_one_is_not_in_the_way(
    plamo, tmp_path, tmp_path_factory, monkeypatch
):
    uploads = tmp_path_factory.mktemp("uploads")
    renewal_intervals = []

    class RecordingEvent(threading.Event):
        def wait(self, timeout):
            renewal_intervals.append(timeout)
            return super().wait(timeout)

    def upload(path, text):
        """A bucket replaces an object in one step, whereas a file is empty while it is rewritten."""
        (uploads / path.name).write_text(text)
        (uploads / path.name).replace(path)

    def until_renewed(term):
        """Stands for a term, so that the result does not depend on how busy the machine is."""
        before = claim.read_text()
        until(lambda: claim.read_text() != before)
        assert max(renewal_intervals) < term

    monkeypatch.setattr(locks, "_LEASE_SECONDS", 0.1)
    with monkeypatch.context() as patch:
        patch.setattr(type(epath.Path()), "write_text", upload)
        patch.setattr(locks, "threading", SimpleNamespace(Event=RecordingEvent, Thread=threading.Thread))
        patch.setattr(locks, "time", SimpleNamespace(sleep=until_renewed))
        with locks.exclusive(tmp_path / "target", "partial"):
            (claim,) = tmp_path.iterdir()
            with refused("Another process is writing"):
                jaxllm.export(plamo, tmp_path / "target")
            assert [*tmp_path.iterdir()] == [claim]
    claim.write_text("left by a killed writer")
    jaxllm.export(plamo, tmp_path / "target")
    assert [path.name for path in tmp_path.iterdir()] == ["target"]


def test_an_unknown_scheme_is_not_taken_for_a_folder(plamo):
    with refused("bucket path"):
        jaxllm.export(plamo, "nothing://here")
