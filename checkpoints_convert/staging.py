"""Making a checkpoint appear whole or not at all, and keeping whatever else its folder holds."""

import os
import pathlib
import shutil
from collections.abc import Iterator, Set
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from etils.epath import Path

from checkpoints_convert.contents import MARKER, MARKERS, is_checkpoint, is_marked, names_in, parts_of
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.locks import exclusive
from checkpoints_convert.paths import in_bucket
from checkpoints_convert.space import check_space

_MOVING = ".moving"  # in a target that is filled entry by entry, this file lists those still to delete
_MOVERS = 32


def check_target(target: Path, arriving: Set[str] = frozenset(), *, overwrite: bool) -> None:
    """`arriving` are names that will be written into it."""
    if not target.exists() or (target.is_dir() and not names_in(target)):
        return
    if not _half_moved(target):
        if not overwrite:
            raise CheckpointError(f"{target} already exists. Choose another path, or replace it with --overwrite.")
        if not is_checkpoint(target):
            raise CheckpointError(
                f"{target} is not a checkpoint (a {MARKER} beside its weights, and no training run), "
                "so --overwrite will not replace it. Choose another path."
            )
    if taken := (names_in(target) & arriving) - parts_of(target):
        raise CheckpointError(
            f"{target} holds {some_of(taken)}, which jaxllm did not write and would replace. Move that away first."
        )


@contextmanager
def staged(target: Path, needed_bytes: int, *, overwrite: bool) -> Iterator[Path]:
    """Yields a path at which to create a folder. If the body succeeds, that folder becomes `target`."""
    target = Path(target)
    workspace = target.parent / f".{target.name}.partial"
    new = workspace / "new"
    with exclusive(target, "partial"):
        overwrite = overwrite or _half_moved(target)
        try:
            _clear(workspace, target)  # what a killed run left
            check_target(target, overwrite=overwrite)
            workspace.mkdir(parents=True, exist_ok=True)
            check_space({target: needed_bytes})
            yield new
            check_target(target, names_in(new), overwrite=overwrite)
            for path in () if in_bucket(new) else (*pathlib.Path(new).rglob("*"), new):
                sync(path)
            leaving = parts_of(target)
            # Whatever else the target holds never leaves it, not even for a moment.
            if in_bucket(target) or leaving != names_in(target) or not _swapped(new, target, workspace / "old"):
                target.mkdir(parents=True, exist_ok=True)
                (target / _MOVING).write_text("\n".join(leaving))
                _move_entries(new, target)
        finally:
            _clear(workspace, target)


def sync(path: Path | pathlib.Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def remove(path: Path) -> None:
    """A file, a link or a whole folder, if it is there."""
    if path.is_dir() and (in_bucket(path) or not pathlib.Path(path).is_symlink()):
        path.rmtree(missing_ok=True)
    else:
        path.unlink(missing_ok=True)


def _half_moved(target: Path) -> bool:
    """Whether a killed run was filling the target, which then needs no --overwrite to be written again."""
    return (target / _MOVING).exists() and not is_marked(target)


def _swapped(new: Path, target: Path, old: Path) -> bool:
    """Renames whole folders. A mounted bucket refuses to, and so does a target that is a mount point."""
    try:
        if target.exists():
            pathlib.Path(target).rename(old)
        pathlib.Path(new).rename(target)
    except OSError:
        if old.exists():
            pathlib.Path(old).rename(target)
        return False
    sync(target.parent)
    return True


def _move_entries(new: Path, target: Path) -> None:
    """One at a time, so the target lacks its marker until the last has arrived. It can go on after a kill."""
    marker = next(name for name in MARKERS if (new / name).exists())
    remove(target / marker)
    with ThreadPoolExecutor(_MOVERS) as pool:
        list(pool.map(lambda name: remove(target / name), (target / _MOVING).read_text().splitlines()))
        (target / _MOVING).write_text("")
        list(pool.map(lambda name: _move(new / name, target / name), names_in(new) - {marker}))
    _move(new / marker, target / marker)
    remove(target / _MOVING)


def _move(path: Path, to: Path) -> None:
    if to.is_dir():  # which an interrupted move began
        for name in names_in(path):
            _move(path / name, to / name)
    elif in_bucket(path):
        path.rename(to)
    else:  # a folder that cannot be renamed goes file by file
        shutil.move(path, to, copy_function=shutil.move)


def _clear(workspace: Path, target: Path) -> None:
    """Empties the workspace, from whichever point a run has reached, and leaves the target whole."""
    old, new = workspace / "old", workspace / "new"
    if (target / _MOVING).exists() and is_marked(new):
        _move_entries(new, target)
    elif is_marked(target):
        remove(target / _MOVING)
    if old.exists() and (new.exists() or not target.exists()):  # stopped between the two renames
        pathlib.Path(old).rename(target)
    elif old.exists():
        old.rename(workspace / "discarded")  # so that half-deleted remains are never taken for the old target
    remove(workspace)
