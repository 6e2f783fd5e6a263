"""Real text that every machine has, Python's own library, for the training experiments."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np


def library_files() -> list[Path]:
    return sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))


def byte_batches(steps: int, batch_size: int = 8, length: int = 128) -> Iterator[np.ndarray]:
    """The same random windows of its bytes on every call."""
    text = np.frombuffer(b"".join(path.read_bytes() for path in library_files()), np.uint8)
    for starts in np.random.default_rng(0).integers(0, len(text) - length, (steps, batch_size, 1)):
        yield text[starts + np.arange(length)]
