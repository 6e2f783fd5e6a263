"""The token cache. Its entries spell the data, so only their owner can read them, and unused ones are deleted.

One process builds an entry while the others wait, and it appears whole or not at all.
"""

import fcntl
import hashlib
import json
import os
import pathlib
import re
import shutil
import socket
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from etils.epath import Path
from filelock import BaseFileLock, FileLock, Timeout

from checkpoints_convert.locks import has_local_locks, lease_on
from checkpoints_convert.paths import as_path, in_bucket
from checkpoints_convert.staging import sync
from jaxllm import data, files, text
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError, brief

FORMAT_VERSION = 1
_DEFAULT_GIB = 20
_UNUSED_SECONDS = 30 * 24 * 3600
_SUMMARY = "summary.json"  # an entry's users hold a shared lock on it, and set its access time
_SOURCES = "sources.json"  # the data files of an entry's last use
_NAME = re.compile("[0-9a-f]{24}")
_PARTIAL_NAME = re.compile(rf"\.({_NAME.pattern})\.partial.*")
_FILE_NAME = re.compile(r"(tokens-\d+|sequences|(training|held)-(spans|ends))\.bin|summary\.json|sources\.json")
_DAMAGED = (OSError, ValueError, KeyError, TypeError)
Summary = dict[str, Any]


class Entry:
    """A folder of the cache, and what its builder said of it. It is not deleted while this object lives."""

    def __init__(self, folder: pathlib.Path) -> None:
        """Raises one of `_DAMAGED` if the folder is absent or damaged."""
        descriptor = os.open(folder / _SUMMARY, os.O_RDONLY)
        weakref.finalize(self, os.close, descriptor)
        with suppress(OSError):  # where there are no locks, `trim` deletes nothing
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        stored = json.loads((folder / _SUMMARY).read_bytes())
        if any((folder / name).stat().st_size != size for name, size in stored["sizes"].items()):
            raise ValueError
        self.folder = folder
        self.summary: Summary = stored["summary"]


def cache_root(given: str | None) -> pathlib.Path:
    """Without a cache folder of the user's, the tokens last as long as this process."""
    if location := given or os.environ.get("JAXLLM_TOKEN_CACHE"):
        with as_refusals(f"write {location}"):
            if in_bucket(as_path(location)):
                raise JaxLLMError(f"token_cache must be a folder, since {location} cannot be memory-mapped.")
        root = pathlib.Path(location).expanduser()  # it may hold other things, so its own mode stays
    else:
        root = _default_root() or pathlib.Path(files.scratch_folder())
    for folder in _entries(root):  # earlier releases left theirs open to all
        with suppress(OSError):
            _make_private(folder)
    return root


def cache_limit() -> float:
    """In bytes."""
    given = os.environ.get("JAXLLM_TOKEN_CACHE_GIB") or _DEFAULT_GIB
    with suppress(ValueError):
        if float(given) >= 0:
            return float(given) * 2**30
    raise JaxLLMError(f"JAXLLM_TOKEN_CACHE_GIB must be a number of GiB, not {brief(given)}.")


def cached(root: pathlib.Path, key: Any, sources: Sequence[Path], build: Callable[[pathlib.Path], Summary]) -> Entry:
    """The entry for `key`, which stems from the files `sources`. One that is absent or damaged is built first.

    The name also covers the format and the code that reads data, so no release opens what another made differently.
    It covers the user too, who cannot read another's entry in a shared folder.
    """
    name = hashlib.sha256(json.dumps([FORMAT_VERSION, _code_digest(), os.getuid(), key]).encode()).hexdigest()[:24]
    try:
        entry = Entry(root / name)
    except _DAMAGED:
        with as_refusals(f"write the tokens to {root} (--token-cache names another folder)"):
            entry = _built(root / name, build)
    with suppress(OSError):  # the cache may be read-only
        _note_use(entry.folder, sources)
    return entry


def trim(root: pathlib.Path, limit: float) -> None:
    """Deletes entries whose data has changed or that are long unused, then the least recently used past `limit`.

    Nothing is lost but time: a run that resumes reads its data in any case, and makes the same tokens again.
    """
    if has_local_locks(root.resolve()):  # an entry that another machine uses would look unused
        return
    sizes, used = {}, {}
    for folder in _entries(root):
        with suppress(OSError):
            used[folder] = (folder / _SUMMARY).stat().st_atime
            sizes[folder] = sum(path.stat().st_size for path in folder.iterdir())
    outdated = {x for x in sizes if used[x] < time.time() - _UNUSED_SECONDS or _sources_changed(x)}
    total = sum(sizes.values())
    for folder in sorted(sizes, key=lambda folder: (folder not in outdated, used[folder])):
        if (folder in outdated or total > limit) and _delete_unless_used(folder):
            total -= sizes[folder]
    for path in root.glob(".*.partial*"):  # of a process that was killed
        if match := _PARTIAL_NAME.fullmatch(path.name):
            with suppress(OSError), _build_lock(root / match[1]).acquire(timeout=0):
                shutil.rmtree(path)


def mapped(path: pathlib.Path, dtype: Any, *, writable: bool = False) -> np.ndarray:
    if not path.stat().st_size:  # which cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r+" if writable else "r"))


def _default_root() -> pathlib.Path | None:
    try:
        root = files.cache_folder("tokens")
    except (OSError, RuntimeError):
        return None
    with suppress(OSError):
        root.chmod(root.stat().st_mode & 0o700)
    return root if os.access(root, os.W_OK) else None


def _build_lock(folder: pathlib.Path) -> BaseFileLock:
    return lease_on(folder) if has_local_locks(folder.resolve()) else FileLock(folder.with_name(f".{folder.name}.lock"))


def _built(folder: pathlib.Path, build: Callable[[pathlib.Path], Summary]) -> Entry:
    folder.parent.mkdir(0o700, parents=True, exist_ok=True)
    lock = _build_lock(folder)
    try:
        lock.acquire(timeout=5)
    except Timeout:
        print(f"Waiting for another process that is writing {folder}.", file=sys.stderr)
        lock.acquire()
    try:
        os.listdir(folder.parent)  # noqa: PTH208  (it makes NFS ask its server again)
        with suppress(*_DAMAGED):
            return Entry(folder)
        _write(folder, build)
        return Entry(folder)
    finally:
        lock.release()


def _write(folder: pathlib.Path, build: Callable[[pathlib.Path], Summary]) -> None:
    for remains in (folder, *folder.parent.glob(f".{folder.name}.partial*")):
        shutil.rmtree(remains, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial", dir=folder.parent) as workspace:
        new = pathlib.Path(workspace, "new")
        new.mkdir(0o700)
        summary = build(new)
        sizes = {path.name: path.stat().st_size for path in new.iterdir()}
        (new / _SUMMARY).write_text(json.dumps({"format_version": FORMAT_VERSION, "sizes": sizes, "summary": summary}))
        (new / _SOURCES).touch()
        with suppress(OSError):  # some file systems have no modes
            _make_private(new)
        for path in new.iterdir():
            sync(path)
        new.rename(folder)


def _entries(root: pathlib.Path) -> Iterator[pathlib.Path]:
    """This user's, of any release. Whatever else is in the folder is left alone."""
    for folder in root.glob("*"):
        with suppress(OSError):
            if _NAME.fullmatch(folder.name) and not folder.is_symlink() and folder.stat().st_uid == os.getuid():
                names = [path.name for path in folder.iterdir()]
                if _SUMMARY in names and all(map(_FILE_NAME.fullmatch, names)):
                    yield folder


def _make_private(folder: pathlib.Path) -> None:
    for path in (folder, *folder.iterdir()):
        if (mode := path.stat().st_mode) & 0o077:
            path.chmod(mode & 0o700)


def _note_use(folder: pathlib.Path, sources: Sequence[Path]) -> None:
    summary = folder / _SUMMARY
    os.utime(summary, ns=(time.time_ns(), summary.stat().st_mtime_ns))
    local = [str(pathlib.Path(path).absolute()) for path in sources if not in_bucket(path)]
    noted = json.dumps({"host": socket.gethostname(), "files": {name: _stamp(name) for name in local}})
    if (folder / _SOURCES).read_text() != noted:
        (folder / _SOURCES).write_text(noted)


def _sources_changed(folder: pathlib.Path) -> bool:
    """Only the host that read them can tell."""
    try:
        noted = json.loads((folder / _SOURCES).read_bytes())
        return noted["host"] == socket.gethostname() and any(_stamp(x) != stamp for x, stamp in noted["files"].items())
    except _DAMAGED:
        return False


def _stamp(name: str) -> list[int] | None:
    try:
        status = pathlib.Path(name).stat()
    except FileNotFoundError:
        return None
    return [status.st_size, status.st_mtime_ns]


def _delete_unless_used(folder: pathlib.Path) -> bool:
    lock, doomed = _build_lock(folder), folder.with_name(f".{folder.name}.partial-deleted")
    try:
        with lock.acquire(timeout=0):
            # NFS gives an exclusive lock only on a file that is open for writing.
            with (folder / _SUMMARY).open("r+b") as summary:
                fcntl.flock(summary, fcntl.LOCK_EX | fcntl.LOCK_NB)
                folder.rename(doomed)
            shutil.rmtree(doomed, ignore_errors=True)
            pathlib.Path(lock.lock_file).unlink(missing_ok=True)
    except OSError:  # filelock's Timeout is one
        return False
    return True


@cache
def _code_digest() -> str:
    folders = (pathlib.Path(file).parent for file in (__file__, data.__file__, text.__file__))
    paths = [pathlib.Path(files.__file__), *(path for folder in folders for path in sorted(folder.rglob("*.py")))]
    sources = b"".join(path.read_bytes() for path in paths)
    return hashlib.sha256(sources + version("tokenizers").encode()).hexdigest()
