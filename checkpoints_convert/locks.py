"""Keeping a second writer away from a folder."""

import fcntl
import os
import pathlib
import secrets
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import IO, TYPE_CHECKING

import psutil
from etils.epath import Path

from checkpoints_convert.contents import names_in
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.paths import in_bucket

if TYPE_CHECKING:
    from filelock import BaseFileLock

_LEASE_SECONDS = 30  # where there are no locks, a writer that is silent for this long counts as killed
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock"}  # options of NFS and Lustre


@contextmanager
def exclusive(target: Path, purpose: str = "run") -> Iterator[None]:
    """Refuses a second process that would write `target` for the same purpose."""
    path = Path(target).parent / f".{target.name}.{purpose}.lock"
    path.parent.mkdir(parents=True, exist_ok=True)
    with _bucket_lease(path) if in_bucket(path) else _lock_file(pathlib.Path(path)) as is_ours:
        if not is_ours:
            raise CheckpointError(f"Another process is writing {target}. Wait for it, or choose another path.")
        yield


@contextmanager
def _lock_file(path: pathlib.Path) -> Iterator[bool]:
    """The system drops the lock when its process dies, which tells a live writer from a killed one."""
    # NFS shows a lock to other machines only if it is on a file that is open for writing.
    with path.open("ab") as file, locked(file, path) as is_locked:
        is_ours = is_locked and _still_has_its_name(file)
        try:
            yield is_ours
        finally:
            if is_ours:
                path.unlink(missing_ok=True)


@contextmanager
def _bucket_lease(path: Path) -> Iterator[bool]:
    """Each writer keeps rewriting an object of its own. It lists the others' only then, so of two, one sees both."""
    own = path.with_name(f"{path.name}-{secrets.token_hex(8)}")
    released = threading.Event()

    def renew() -> None:
        while not released.wait(_LEASE_SECONDS / 6):
            with suppress(Exception):  # a bucket's client raises errors of its own, and the next turn may succeed
                own.write_text(secrets.token_hex(8))

    def others() -> dict[str, str]:
        claims = {}
        for name in names_in(path.parent) - {own.name}:
            if name.startswith(f"{path.name}-"):
                with suppress(FileNotFoundError):
                    claims[name] = (path.parent / name).read_text()
        return claims

    own.write_text("")
    renewing = threading.Thread(target=renew, daemon=True)
    renewing.start()
    try:
        is_ours = True
        if before := others():
            time.sleep(_LEASE_SECONDS)
            for name, text in others().items():
                if text == before.get(name):
                    (path.parent / name).unlink(missing_ok=True)
                elif name in before:  # a later one sees ours, and gives way
                    is_ours = False
        yield is_ours
    finally:
        released.set()
        renewing.join()
        own.unlink(missing_ok=True)


@contextmanager
def locked(file: IO[bytes], path: str | os.PathLike[str]) -> Iterator[bool]:
    """Yields False if another process holds the lock of `file`, which was opened at `path`."""
    real = pathlib.Path(path).resolve()
    with ExitStack() as stack:
        try:
            is_ours = take_lock(file)
        except OSError as error:
            warnings.warn(
                f"{path} cannot be locked ({error.strerror}), so a lease file keeps other writers away. "
                f"A killed writer's lease may take {_LEASE_SECONDS} s to expire.",
                stacklevel=2,
            )
            is_ours = _take_lease(real, stack)
        else:
            if is_ours and has_local_locks(real):
                is_ours = _take_lease(real, stack)
        yield is_ours


def has_local_locks(path: pathlib.Path) -> bool:
    """Whether other machines may share its file system and not see its locks. FUSE mounts buckets, among others."""
    around = [mount for mount in psutil.disk_partitions(all=True) if path.is_relative_to(mount.mountpoint)]
    if not around:
        return False
    mount = max(reversed(around), key=lambda x: len(x.mountpoint))  # of two at one place, the later hides the other
    return mount.fstype.split(".")[0] == "fuse" or not _LOCAL_LOCKS.isdisjoint(mount.opts.split(","))


def take_lock(file: IO[bytes]) -> bool:
    """The system's lock, which lasts until the file is closed. Raises OSError on a file system that has none."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def lease_on(path: pathlib.Path) -> "BaseFileLock":
    import filelock

    return filelock.SoftFileLease(path.with_name(f".{path.name.lstrip('.')}.lease"), lease_duration=_LEASE_SECONDS)


def _take_lease(path: pathlib.Path, stack: ExitStack) -> bool:
    """Its holder keeps renewing it, so only watching it for a whole term tells a live writer from a killed one."""
    import filelock

    try:
        stack.enter_context(lease_on(path).acquire(timeout=1.5 * _LEASE_SECONDS))
    except filelock.Timeout:
        return False
    return True


def _still_has_its_name(file: IO[bytes]) -> bool:
    """The last holder may have removed the file between our opening and our locking it."""
    try:
        return os.path.samestat(os.fstat(file.fileno()), pathlib.Path(file.name).stat())
    except FileNotFoundError:
        return False
