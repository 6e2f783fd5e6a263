"""Writing a run's steps in the background, so that each appears whole or not at all."""

import pathlib
import threading
from collections.abc import Iterator
from concurrent import futures
from contextlib import contextmanager, suppress

import jax
from etils.epath import Path
from jaxtyping import Array

from checkpoints_convert.contents import COMMIT_FILE, names_in
from checkpoints_convert.orbax_io import write_metadata
from checkpoints_convert.paths import in_bucket
from checkpoints_convert.staging import remove, sync
from jaxllm.checkpoints.manifest import STATE_ITEM, STEPS_FOLDER, saved_steps
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError
from jaxllm.model.parameters import flat_arrays
from jaxllm.training.arrays import HostCopy, copy_to_host, write_copies
from jaxllm.training.state import TrainState
from jaxllm.training.structure import Arrays

Keys = tuple[str, ...]  # an array's place in the Orbax tree. Joined by dots, they name its folder.
_UNFINISHED = ".orbax-checkpoint-tmp"
_CHANNEL = "saving"
_SECONDS_FOR_QUICK_FAULTS = 1  # a disk that is full or read-only says so at once


def stored_arrays(state: TrainState) -> dict[Keys, Array]:
    stored_frozen = state.changed if state.lora else state.frozen
    params = named_as_stored({path: state.frozen[path] for path in stored_frozen}, state) | state.params
    arrays: dict[Keys, Array] = {("step",): state.step}
    arrays |= {("params", *path.split(".")): value for path, value in params.items()}
    for path, moment in jax.tree.leaves_with_path(state.opt_state):
        arrays["optimizer", jax.tree_util.keystr(path, simple=True, separator=".") or "state"] = moment
    return arrays


def named_as_stored(frozen: Arrays, state: TrainState) -> Arrays:
    """An adapter's factors lie under the path of their matrix, so a frozen matrix that has some goes beside them."""
    adapted = {path.rpartition(".")[0] for path in state.structure.adapters}
    return {f"{path}.base" if path in adapted else path: array for path, array in flat_arrays(frozen).items()}


class Saver:
    """Every host makes the same calls. A save has no time limit, since a lost host is caught by its heartbeat."""

    def __init__(self, run: Path, keep: int | None) -> None:
        self._run, self._steps, self._keep = run, run / STEPS_FOLDER, keep
        self._saving: futures.Future[None] | None = None

    def save(self, state: TrainState) -> None:
        """Returns soon after the arrays are copied to the host."""
        self.wait()
        step = int(state.step)
        hosts.from_first(lambda: self._make_way(step))
        copies = {keys: copy_to_host(array) for keys, array in stored_arrays(state).items()}
        self._saving = saving = futures.Future[None]()

        def write() -> None:
            try:
                self._write(step, copies)
            except BaseException as error:
                saving.set_exception(error)
            else:
                saving.set_result(None)

        threading.Thread(target=write, daemon=True).start()  # so that a second Ctrl-C need not wait for it
        futures.wait([saving], _SECONDS_FOR_QUICK_FAULTS)

    def check(self) -> None:
        """Raises if the last save has failed. It does not wait for one that is under way."""
        if self._saving and all(hosts.gather(self._saving.done())):
            self.wait()

    def wait(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            saving.result()

    def _make_way(self, step: int) -> None:
        with as_refusals(f"write {self._run}"):
            steps = saved_steps(self._run)
            if steps and step <= steps[-1]:
                raise JaxLLMError(f"{self._run} already holds step {steps[-1]}, so step {step} needs another folder.")
            for name in names_in(self._steps):  # what a killed save or pruning left
                if _UNFINISHED in name or (name.isdecimal() and int(name) not in steps):
                    remove(self._steps / name)

    def _write(self, step: int, copies: dict[Keys, HostCopy]) -> None:
        folder = self._steps / (str(step) if in_bucket(self._run) else f"{step}{_UNFINISHED}")
        try:
            with _on_every_host(f"write {folder}"):
                write_copies({folder / STATE_ITEM / ".".join(keys): copy for keys, copy in copies.items()})
            with _on_every_host(f"write {folder}"):
                if hosts.is_first():
                    write_metadata(copies, folder / STATE_ITEM)
                    self._commit(folder, step)
        except JaxLLMError as error:
            if hosts.is_first():
                with suppress(Exception):  # the disk may be full, and the next save would clear it anyway
                    remove(folder)
            raise JaxLLMError(f"Step {step} was not saved. {error}") from None
        with _on_every_host(f"prune {self._steps}"):
            if hosts.is_first() and self._keep:
                self._prune(self._keep)

    def _commit(self, folder: Path, step: int) -> None:
        (folder / COMMIT_FILE).write_text("")
        if not in_bucket(folder):
            for path in (*(folder / STATE_ITEM).iterdir(), folder / STATE_ITEM, folder):
                sync(path)
            pathlib.Path(folder).rename(self._steps / str(step))
            sync(self._steps)

    def _prune(self, keep: int) -> None:
        """A step stops counting as saved before any of it is deleted."""
        for step in saved_steps(self._run)[:-keep]:
            folder = self._steps / str(step)
            if in_bucket(folder):
                remove(folder / COMMIT_FILE)
            else:
                folder = folder.rename(self._steps / f"{step}{_UNFINISHED}")
            remove(folder)


@contextmanager
def _on_every_host(action: str) -> Iterator[None]:
    """Any fault at all is shared, or the other hosts' threads would wait for this one."""
    with hosts.together(_CHANNEL):
        try:
            with as_refusals(action):
                yield
        except JaxLLMError:
            raise
        except Exception as error:
            raise JaxLLMError(f"Cannot {action}: {error!r}") from error
