"""Making a folder appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from checkpoints_convert.errors import CheckpointError


def check_target(target: Path, *, overwrite: bool) -> None:
    if not target.exists() or (target.is_dir() and not any(target.iterdir())):
        return
    if not overwrite:
        raise CheckpointError(f"{target} already exists. Choose another path, or replace it with --overwrite.")
    if not (target / "config.json").is_file():
        raise CheckpointError(
            f"{target} is not a checkpoint (it has no config.json), so --overwrite will not delete it. "
            "Choose another path."
        )


@contextmanager
def staged(target: Path, needed_bytes: int, *, overwrite: bool) -> Iterator[Path]:
    """Yields a path at which to create a folder. If the body succeeds, that folder becomes `target`."""
    workspace = target.with_name(f".{target.name}.partial")
    new, old = workspace / "new", workspace / "old"
    with _locked(workspace, target):
        try:
            _clear(workspace, target)  # what a killed run left
            check_target(target, overwrite=overwrite)
            if (free := shutil.disk_usage(workspace).free) < needed_bytes:
                raise CheckpointError(
                    f"Not enough disk space for {target}: it needs {needed_bytes:,} bytes and {free:,} are free."
                )
            yield new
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


def _clear(workspace: Path, target: Path) -> None:
    if (workspace / "old").exists() and not target.exists():  # stopped between the two renames
        (workspace / "old").rename(target)
    for path in workspace.iterdir():
        shutil.rmtree(path)


@contextmanager
def _locked(workspace: Path, target: Path) -> Iterator[None]:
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


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
