"""Paths of checkpoints, which may be folders or lie in a bucket."""

import os
import pathlib

from etils.epath import Path

from checkpoints_convert.errors import CheckpointError

_SCHEMES = ("gs://", "s3://")  # those that both epath and TensorStore know


def as_path(location: str | os.PathLike[str]) -> Path:
    text = os.fspath(location)
    if "://" in text and not text.startswith(_SCHEMES):
        raise CheckpointError(f"{text} is not a folder, a hub id, or a bucket path ({', '.join(_SCHEMES)}).")
    return Path(text).expanduser()


def in_bucket(path: Path) -> bool:
    """A bucket has no memory mapping, lock or atomic rename."""
    return os.fspath(path).startswith(_SCHEMES)


def resolved(path: Path) -> Path:
    """Absolute, with links followed, which epath's own `resolve` does not do."""
    return path if in_bucket(path) else Path(pathlib.Path(path).resolve())
