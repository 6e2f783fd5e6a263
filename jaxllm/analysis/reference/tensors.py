"""Reading source tensors by name, and the layers that every family names alike."""

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
from jaxtyping import Float

from jaxllm.analysis.reference.equations import Hidden, unit_rms
from jaxllm.analysis.reference.files import Read

Config = dict[str, Any]
_ROWS = 2048


class Tensors:
    offset = 0.0  # of a norm's gain
    default_epsilon = 1e-6

    def __init__(self, config: Config, read: Read) -> None:
        self.config, self._read = config, read
        self.epsilon = config.get("rms_norm_eps", self.default_epsilon)

    def tensor(self, name: str, rows: slice = slice(0, 2**31)) -> Float[np.ndarray, "..."]:
        return self._read(name, rows).astype(np.float64)

    def has(self, name: str) -> bool:
        try:
            self.tensor(name, slice(0, 1))
        except KeyError:
            return False
        return True

    def project(self, x: Hidden, name: str) -> Hidden:
        blocks = (self.tensor(f"{name}.weight", slice(at, at + _ROWS)) for at in itertools.count(0, _ROWS))
        return np.concatenate([x @ rows.T for rows in itertools.takewhile(len, blocks)], axis=-1)

    def mlp(self, x: Hidden, name: str, activation: Callable[[Hidden], Hidden]) -> Hidden:
        gate = self.project(x, f"{name}.gate_proj")
        up = self.project(x, f"{name}.up_proj")
        return self.project(activation(gate) * up, f"{name}.down_proj")

    def norm(self, x: Hidden, name: str, offset: float | None = None) -> Hidden:
        return unit_rms(x, self.epsilon) * ((offset or self.offset) + self.tensor(f"{name}.weight"))
