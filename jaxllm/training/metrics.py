"""A run's figures, as JSONL and for TensorBoard."""

import json
from contextlib import suppress
from functools import cache
from typing import Any

import jax.numpy as jnp
from etils.epath import Path
from jax.sharding import Mesh

from checkpoints_convert.paths import in_bucket
from jaxllm.errors import optional_import
from jaxllm.hardware import Hardware
from jaxllm.kernels.choose import portable_backend
from jaxllm.kernels.rates import flop_rate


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


@cache
def peak_flop_rate(mesh: Mesh, dtype: jnp.dtype) -> float:
    """Of the whole mesh: the maker's figure for a known chip, and else what a large product reaches here."""
    hardware = Hardware.of(mesh.local_devices[0].device_kind, mesh.size, mesh.size)
    return hardware.chip.flop_rate * mesh.size if hardware else flop_rate(portable_backend(mesh), dtype)
