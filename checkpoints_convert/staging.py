"""Making a folder appear whole or not at all."""

import fcntl
import os
import pathlib
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, suppress

from etils.epath import Path

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.paths import in_bucket

MARKER = "config.json"  # nothing loads without it, so it is written last
_MOVERS = 32


def check_target(target: Path, *, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())) or _half_moved(target):
        return
    if not overwrite:
        raise CheckpointError(f"{target} already exists. Choose another path, or replace it with --overwrite.")
    names = [path.name for path in target.iterdir()] if target.is_dir() else []
    if MARKER not in names or not any(name == "_METADATA" or name.endswith(".safetensors") for name in names):
        raise CheckpointError(
            f"{target} is not a checkpoint (a {MARKER} beside its weights), so --overwrite will not delete it. "
            "Choose another path."
        )


def staged(target: Path, needed_bytes: int, *, overwrite: bool) -> AbstractContextManager[Path]:
    """Yields a path at which to create a folder. If the body succeeds, that folder becomes `target`."""
    if in_bucket(target):
        return _staged_in_bucket(target, overwrite=overwrite)
    return _staged_on_disk(pathlib.Path(target), needed_bytes, overwrite=overwrite)


@contextmanager
def exclusive(target: Path) -> Iterator[None]:
    """Refuses a second process that would write into the folder `target`. A bucket has no such lock."""
    if in_bucket(target):
        yield
        return
    lock = pathlib.Path(target.parent, f".{target.name}.lock")
    with _locked(lock, pathlib.Path(target)):
        try:
            yield
        finally:
            lock.rmdir()


def _workspace(target: Path) -> Path:
    return target.parent / f".{target.name}.partial"


def _half_moved(target: Path) -> bool:
    """Whether a killed run was moving a finished checkpoint to `target`, which so holds nothing of value."""
    return in_bucket(target) and (_workspace(target) / MARKER).exists() and not (target / MARKER).exists()


@contextmanager
def _staged_in_bucket(target: Path, *, overwrite: bool) -> Iterator[Path]:
    """Objects move one at a time, so the target lacks its marker until the last has arrived."""
    new = _workspace(target)
    if _half_moved(target):
        target.rmtree(missing_ok=True)
    new.rmtree(missing_ok=True)
    try:
        check_target(target, overwrite=overwrite)
        yield new
    except BaseException:
        new.rmtree(missing_ok=True)
        raise
    (target / MARKER).unlink(missing_ok=True)
    target.rmtree(missing_ok=True)
    target.mkdir(parents=True, exist_ok=True)
    (target / ".moving").write_bytes(b"")  # in a bucket, a folder exists only while it holds something
    with ThreadPoolExecutor(_MOVERS) as pool:
        list(pool.map(lambda path: path.rename(target / path.name), [p for p in new.iterdir() if p.name != MARKER]))
    (target / ".moving").unlink()
    (new / MARKER).rename(target / MARKER)
    new.rmtree(missing_ok=True)


@contextmanager
def _staged_on_disk(target: pathlib.Path, needed_bytes: int, *, overwrite: bool) -> Iterator[Path]:
    workspace = _workspace(target)
    new, old = workspace / "new", workspace / "old"
    with _locked(workspace, target):
        try:
            _clear(workspace, target)  # what a killed run left
            check_target(target, overwrite=overwrite)
            if (free := shutil.disk_usage(workspace).free) < needed_bytes:
                raise CheckpointError(
                    f"Not enough disk space for {target}: it needs {needed_bytes:,} bytes and {free:,} are free."
                )
            yield Path(new)
            for path in (*new.rglob("*"), new):
                _sync(path)
            check_target(target, overwrite=overwrite)
            if target.exists():
                target.rename(old)
            new.rename(target)
            _sync(target.parent)
        finally:
            _clear(workspace, target)
            workspace.rmdir()


def _clear(workspace: pathlib.Path, target: pathlib.Path) -> None:
    if (workspace / "old").exists() and not target.exists():  # stopped between the two renames
        (workspace / "old").rename(target)
    for path in workspace.iterdir():
        shutil.rmtree(path)


@contextmanager
def _locked(workspace: pathlib.Path, target: pathlib.Path) -> Iterator[None]:
    """The system drops the lock when its process dies, which tells a live run from a killed one."""
    workspace.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(workspace, os.O_RDONLY)
    try:
        held = False
        with suppress(BlockingIOError, FileNotFoundError):
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = os.path.samestat(os.fstat(descriptor), workspace.stat())
        if not held:
            raise CheckpointError(f"Another process is writing {target}. Wait for it, or choose another path.")
        yield
    finally:
        os.close(descriptor)


def _sync(path: pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
