"""Folders in the token cache. One process builds each while the others wait, and it appears whole or not at all."""

import hashlib
import json
import os
import pathlib
import shutil
import sys
import tempfile
from collections.abc import Callable
from functools import cache
from importlib.metadata import version
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from checkpoints_convert.paths import as_path, in_bucket
from checkpoints_convert.staging import sync
from jaxllm import text
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError
from jaxllm.files import cache_folder, scratch_folder

FORMAT_VERSION = 1
_SUMMARY = "summary.json"
Summary = dict[str, Any]


def cache_root(given: str | None) -> pathlib.Path:
    """Without a cache folder of the user's, the tokens last as long as this process."""
    if location := given or os.environ.get("JAXLLM_TOKEN_CACHE"):
        with as_refusals(f"write {location}"):
            if in_bucket(as_path(location)):
                raise JaxLLMError(f"token_cache must be a folder, since {location} cannot be memory-mapped.")
        return pathlib.Path(location).expanduser()
    try:
        folder = cache_folder("tokens")
    except (OSError, RuntimeError):
        return pathlib.Path(scratch_folder())
    return folder if os.access(folder, os.W_OK) else pathlib.Path(scratch_folder())


def cached(root: pathlib.Path, key: Any, build: Callable[[pathlib.Path], Summary]) -> tuple[pathlib.Path, Summary]:
    """The folder for `key`, and what `build` said of it. One that is absent or damaged is built first.

    The name also covers the format and the code that reads data, so no release opens what another made differently.
    """
    name = hashlib.sha256(json.dumps([FORMAT_VERSION, _code_digest(), key]).encode()).hexdigest()[:24]
    folder = root / name
    if (summary := _summary(folder)) is not None:
        return folder, summary
    with as_refusals(f"write the tokens to {root} (--token-cache names another folder)"):
        root.mkdir(parents=True, exist_ok=True)
        lock = FileLock(root / f".{name}.lock")
        try:
            lock.acquire(timeout=5)
        except Timeout:
            print(f"Waiting for another process that is writing {folder}.", file=sys.stderr)
            lock.acquire()
        try:
            os.listdir(root)  # noqa: PTH208  (it makes NFS ask its server again)
            summary = _summary(folder)
            return folder, _built(folder, build) if summary is None else summary
        finally:
            lock.release()


def mapped(path: pathlib.Path, dtype: Any, *, writable: bool = False) -> np.ndarray:
    if not path.stat().st_size:  # which cannot be mapped
        return np.empty(0, dtype)
    return np.asarray(np.memmap(path, dtype, "r+" if writable else "r"))


def _built(folder: pathlib.Path, build: Callable[[pathlib.Path], Summary]) -> Summary:
    for remains in (folder, *folder.parent.glob(f".{folder.name}.partial*")):
        shutil.rmtree(remains, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f".{folder.name}.partial", dir=folder.parent) as workspace:
        new = pathlib.Path(workspace, "new")
        new.mkdir()
        summary = build(new)
        sizes = {path.name: path.stat().st_size for path in new.iterdir()}
        (new / _SUMMARY).write_text(json.dumps({"format_version": FORMAT_VERSION, "sizes": sizes, "summary": summary}))
        for path in new.iterdir():
            sync(path)
        new.rename(folder)
    return json.loads(json.dumps(summary))


def _summary(folder: pathlib.Path) -> Summary | None:
    try:
        stored = json.loads((folder / _SUMMARY).read_bytes())
        is_whole = all((folder / name).stat().st_size == size for name, size in stored["sizes"].items())
        return stored["summary"] if is_whole else None
    except (OSError, ValueError, KeyError, TypeError):
        return None


@cache
def _code_digest() -> str:
    folders = (pathlib.Path(__file__).parent, pathlib.Path(text.__file__).parent)
    sources = b"".join(path.read_bytes() for folder in folders for path in sorted(folder.glob("*.py")))
    return hashlib.sha256(sources + version("tokenizers").encode()).hexdigest()
