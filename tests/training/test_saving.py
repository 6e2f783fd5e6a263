"""A run's steps, when disks and files fail."""

import errno
import io
import os
import pathlib
import time
from dataclasses import replace

import jax
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from etils import epath

import jaxllm
from checkpoints_convert import staging
from jaxllm import training
from jaxllm.checkpoints import manifest
from jaxllm.checkpoints.manifest import saved_steps
from jaxllm.devices import hosts
from jaxllm.training import arrays, saver, store
from jaxllm.training.metrics import MetricsLog
from tests.support.checkpoints import edit_json, write_llama
from tests.support.models import load, refused

QUERY = "params.blocks.0.attention.query"


@pytest.fixture(scope="module")
def state(tmp_path_factory):
    lm = load(write_llama(tmp_path_factory.mktemp("llama")), mesh="dp=2,fsdp=2,tp=2")
    noise = optax.GradientTransformation(lambda _: jax.random.key(7), None)
    return training.init_state(lm, optax.chain(optax.adam(0.1, mu_dtype="bfloat16"), noise))


def at(state, step):
    return replace(state, step=state.step + step)


def first_chunk(array):
    return min(path for path in (array / "c").rglob("*") if path.is_file())


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[3] ^= 4
    path.write_bytes(data)


def test_every_array_comes_back_and_plain_orbax_reads_it(state, tmp_path, monkeypatch):
    monkeypatch.setattr(arrays, "_CHUNK_BYTES", 4000)
    training.save(state, tmp_path / "run")
    blank = replace(state, params=jax.tree.map(lambda x: x * 0, state.params))
    for ours, back in zip(*map(jax.tree.leaves, (state, training.restore(blank, tmp_path / "run"))), strict=True):
        assert (back.dtype, bool((ours == back).all())) == (ours.dtype, True)
        assert back.sharding.is_equivalent_to(ours.sharding, ours.ndim)
    tree = ocp.PyTreeCheckpointer().restore(tmp_path / "run/checkpoints/0/state")
    assert np.array_equal(tree["params"]["embedding"], state.params["embedding"])


DAMAGE = {
    "flipped bit": lambda step: flip_a_bit(first_chunk(step / QUERY)),
    "lost chunk": lambda step: first_chunk(step / QUERY).unlink(),
    "short chunk": lambda step: os.truncate(first_chunk(step / QUERY), 5),
    "empty array description": lambda step: (step / QUERY / "zarr.json").write_text(""),
    "wrong shape": lambda step: edit_json(step / QUERY / "zarr.json", shape=[999, 64, 64]),
    "flipped moment": lambda step: flip_a_bit(first_chunk(next(step.glob("optimizer*nu.embedding")))),
    "lost metadata": lambda step: (step / "_METADATA").unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_step_gives_one_line_that_names_the_good_one(state, tmp_path, damage):
    for step in (2, 4, 6):
        training.save(at(state, step), run := tmp_path / "run")
    for step in (4, 6):
        DAMAGE[damage](run / f"checkpoints/{step}/state")
    line = r"\AStep 6 cannot be read\. .* Step 2 shows no damage.*\Z"
    with refused(line):
        training.restore(state, run)
    if damage not in ("flipped moment", "lost metadata"):  # which an export does not read
        with refused(line):
            jaxllm.export(run, tmp_path / "exported")
    assert (training.restore(state, run, step=2).step, saved_steps(run)) == (2, [2, 4, 6])


def test_a_failed_save_is_raised_by_the_next_check_and_prunes_nothing(state, tmp_path, monkeypatch):
    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with store.checkpoints(state, tmp_path / "run", keep=1) as steps:
        steps.save(at(state, 1))
        steps.wait()
        monkeypatch.setattr(saver, "write_metadata", no_space)
        steps.save(at(state, 2))
        with refused("Step 2 was not saved.*No space left"):
            for _ in range(3000):
                steps.check()
                time.sleep(0.02)
    assert [path.name for path in (tmp_path / "run/checkpoints").iterdir()] == ["1"]


@pytest.mark.parametrize("bucket", [False, True])
def test_a_step_that_is_half_pruned_does_not_count(state, tmp_path, monkeypatch, bucket):
    def interrupted(path):
        if path.is_dir():
            raise OSError("interrupted")
        staging.remove(path)

    for module in (saver, manifest):
        monkeypatch.setattr(module, "in_bucket", lambda _: bucket)
    training.save(at(state, 1), run := tmp_path / "run")
    with monkeypatch.context() as patch, refused("Cannot prune"), store.checkpoints(state, run, keep=1) as steps:
        patch.setattr(saver, "remove", interrupted)
        steps.save(at(state, 2))
    assert saved_steps(run) == [2]
    training.save(at(state, 3), run)
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["2", "3"]


def test_places_that_cannot_hold_a_run_are_refused_at_once(state, tmp_path, monkeypatch):
    def no_rename(*_):
        raise OSError(errno.EMFILE, "Too many open files")  # as a mounted bucket answers

    monkeypatch.setattr(pathlib.Path, "rename", no_rename)
    with refused("cannot be renamed.*gs://"):
        training.save(state, tmp_path / "run")
    assert not list(tmp_path.iterdir())
    monkeypatch.setattr(store, "as_path", None)  # so that nothing can reach for the address
    for use in (training.save, training.restore):
        with refused("cannot be kept at s3://"):
            use(state, "s3://")


def test_a_new_run_is_waited_for_while_the_file_system_remembers_it_as_absent(tmp_path, monkeypatch):
    answers = iter([False, False, True])
    monkeypatch.setattr(type(epath.Path()), "exists", lambda _: next(answers, False))
    store._check_shared(epath.Path(tmp_path))
    monkeypatch.setattr(hosts, "_SECONDS_UNSEEN", 0)
    with refused("not visible here"):
        store._check_shared(epath.Path(tmp_path))
    assert not list(tmp_path.iterdir())


def test_a_source_that_was_replaced_is_not_mixed_into_a_run_but_an_edited_config_is_no_obstacle(tmp_path):
    source = write_llama(tmp_path / "source")
    state = training.init_state(load(source), optax.sgd(1))
    edit_json(source / "config.json", note="edited")
    training.save(state, tmp_path / "run")
    jaxllm.export(tmp_path / "run", source, overwrite=True)
    with refused("has changed since"):
        training.save(state, tmp_path / "another")


@pytest.mark.parametrize("full", ["tensorboard", "metrics.jsonl"])
def test_a_log_that_cannot_be_written_is_given_up_with_one_note(tmp_path, monkeypatch, full):
    if full == "tensorboard":
        monkeypatch.setattr("tensorboardX.record_writer.open_file", lambda _: io.FileIO("/dev/full", "w"))
    notes = []
    log = MetricsLog(epath.Path(tmp_path), 1, notes.append)
    if full == "metrics.jsonl":
        (tmp_path / full).unlink()
        (tmp_path / full).symlink_to("/dev/full")
    for step in range(1, 401):
        log.write(step, {"loss": 1.0})
    log.close()
    assert [f"{full}, so training goes on" in note for note in notes] == [True]
    other = tmp_path / "metrics.jsonl" if full == "tensorboard" else next((tmp_path / "tensorboard").iterdir())
    assert other.read_bytes().count(b"loss") == 400
