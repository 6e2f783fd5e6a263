"""A run's figures, as JSONL and for TensorBoard."""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

import jax.numpy as jnp
from etils.epath import Path
from jax.sharding import Mesh

from checkpoints_convert.parsing import parse_json
from checkpoints_convert.paths import in_bucket
from jaxllm.devices.hardware import Hardware
from jaxllm.errors import optional_import
from jaxllm.kernels.choose import portable_backend
from jaxllm.kernels.rates import flop_rate

_SECONDS_BETWEEN_FLUSHES = 30


class MetricsLog:
    """A log that cannot be written is given up with a note, since the run is worth more than its log."""

    def __init__(self, folder: Path, first_step: int, note: Callable[[str], None]) -> None:
        self._note, self._logs = note, dict[Path, _Lines | _Board]()
        for path, kind in ((folder / "metrics.jsonl", _Lines), (folder / "tensorboard", _Board)):
            with self._writing(path):
                self._logs[path] = kind(path, first_step)

    def write(self, step: int, figures: dict[str, float]) -> None:
        for path, log in list(self._logs.items()):
            with self._writing(path):
                log.write(step, figures)

    def flush(self) -> None:
        for path, log in list(self._logs.items()):
            with self._writing(path):
                log.flush()

    def close(self) -> None:
        for path, log in list(self._logs.items()):
            with self._writing(path):
                log.close()

    @contextmanager
    def _writing(self, path: Path) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a bucket's client raises errors of its own
            self._logs.pop(path, None)
            self._note(f"Cannot write {path}, so training goes on without it: {error}")


class _Lines:
    def __init__(self, path: Path, first_step: int) -> None:
        """Drops what an interrupted run logged after its last checkpoint, since those steps are taken again."""
        self._path, self._lines = path, []
        for line in path.read_text().splitlines() if path.exists() else ():
            with suppress(ValueError, LookupError, TypeError):  # such as a torn last line
                if parse_json(line)["step"] < first_step:
                    self._lines.append(line + "\n")
        self._rewrite()

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._lines.append(json.dumps({"step": step, **figures}) + "\n")
        if not in_bucket(self._path):
            with self._path.open("a") as file:
                file.write(self._lines[-1])

    def flush(self) -> None:
        if in_bucket(self._path):  # where a file cannot be appended to
            self._rewrite()

    close = flush

    def _rewrite(self) -> None:
        (new := self._path.parent / ".metrics.partial").write_text("".join(self._lines))
        new.replace(self._path)


class _Board:
    """tensorboardX's SummaryWriter queues for a thread, and blocks for good once a failed write has ended that."""

    def __init__(self, folder: Path, first_step: int) -> None:
        self._events: Any = optional_import("tensorboardX.proto.event_pb2", "train")
        folder.mkdir(exist_ok=True)
        self._writer = optional_import("tensorboardX.event_file_writer", "train").EventsWriter(str(folder / "events"))
        self._flushed = time.monotonic()
        self._add(first_step, session_log={"status": "START"})  # TensorBoard then forgets this step and later ones

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._add(step, summary={"value": [{"tag": name, "simple_value": value} for name, value in figures.items()]})
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            self.flush()

    def flush(self) -> None:
        self._writer.flush()
        self._flushed = time.monotonic()

    def close(self) -> None:
        self._writer.close()

    def _add(self, step: int, **content: Any) -> None:
        self._writer.write_event(self._events.Event(wall_time=time.time(), step=step, **content))


@cache
def peak_flop_rate(mesh: Mesh, dtype: jnp.dtype) -> float:
    """The whole mesh's rate: the maker's figure for a known chip, and else what a large matmul reaches here."""
    hardware = Hardware.of(mesh.local_devices[0].device_kind, mesh.size, mesh.size)
    return hardware.chip.flop_rate * mesh.size if hardware else flop_rate(portable_backend(mesh), dtype)
