"""Noticing that a checkpoint was replaced while it was being read."""

import pathlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress

from etils.epath import Path

from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.paths import in_bucket

Guard = Callable[[], AbstractContextManager[object]]  # goes around each read


def watch(path: Path, when: str = "since the checkpoint was opened") -> Guard:
    """A guard that refuses once the file is no longer as it is now."""
    before = _stamp(path)

    @contextmanager
    def guard() -> Iterator[None]:
        try:
            yield
        finally:  # after the read, and also as the cause of one that failed
            if _stamp(path) != before:
                raise CheckpointError(f"{path} has changed {when}. Open it again.")

    return guard


def _stamp(path: Path) -> tuple[int, float] | None:
    try:
        if in_bucket(path):
            return (remote := path.stat()).length, remote.mtime
        local = pathlib.Path(path)
        if local.is_file():
            with suppress(OSError):
                local.open("rb").close()  # which makes NFS ask its server, and not its cache
        return (status := local.stat()).st_size, status.st_mtime_ns  # epath has only whole seconds
    except FileNotFoundError:
        return None
