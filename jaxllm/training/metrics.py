"""A run's figures, as JSONL and for TensorBoard."""

import json
import time
from contextlib import suppress
from typing import Any

import jax
import jax.numpy as jnp
from etils.epath import Path
from jax.sharding import Mesh

from checkpoints_convert.paths import in_bucket
from jaxllm.errors import optional_import
from jaxllm.hardware import Hardware


class MetricsLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        """Drops what an interrupted run logged after its last checkpoint, since those steps are taken again."""
        self._path, self._lines = folder / "metrics.jsonl", []
        for line in self._path.read_text().splitlines() if self._path.exists() else ():
            with suppress(ValueError):  # a torn last line
                if json.loads(line)["step"] < first_step:
                    self._lines.append(line + "\n")
        self._rewrite()
        writer: Any = optional_import("tensorboardX", "train").SummaryWriter
        self._board = writer(str(folder / "tensorboard"), purge_step=first_step, flush_secs=30)

    def write(self, step: int, figures: dict[str, float]) -> None:
        self._lines.append(json.dumps({"step": step, **figures}) + "\n")
        if not in_bucket(self._path):
            with self._path.open("a") as file:
                file.write(self._lines[-1])
        for name, value in figures.items():
            self._board.add_scalar(name, value, step)

    def flush(self) -> None:
        if in_bucket(self._path):  # where a file cannot be appended to
            self._rewrite()
        self._board.flush()

    def close(self) -> None:
        self.flush()
        self._board.close()

    def _rewrite(self) -> None:
        (new := self._path.parent / ".metrics.partial").write_text("".join(self._lines))
        new.replace(self._path)


def peak_flop_rate(mesh: Mesh, dtype: jnp.dtype) -> float:
    """Of the whole mesh: the maker's figure for a known chip, and else what a large product reaches here."""
    device = jax.local_devices()[0]
    if hardware := Hardware.of(device.device_kind, mesh.size, mesh.size):
        return hardware.chip.flop_rate * mesh.size
    size = 1024 if device.platform == "cpu" else 8192
    x, seconds = jnp.ones((size, size), dtype, device=device), []
    for _ in range(4):
        start = time.perf_counter()
        (x @ x).block_until_ready()
        seconds.append(time.perf_counter() - start)
    # A host's CPU devices share its cores.
    return 2 * size**3 / min(seconds) * (jax.process_count() if device.platform == "cpu" else mesh.size)
