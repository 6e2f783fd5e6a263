"""The rungs of `verify`, how each measures an error, and the record of what they found."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from jaxtyping import Float

Values = Float[np.ndarray, "... dim"]
WIDE_LIMIT = 1e-4
NARROW_LIMIT = 0.05  # BF16 rounds by 0.3%, some tens of times a block
# FP8 rounds by 3%, four times a block, and attention and the gate each multiply two such results.
EIGHT_BIT_LIMIT = 0.15
RUNGS = (
    "float32",  # each block, alone, against the NumPy reference
    "cache",  # a prefill and then single steps
    "window",  # the first local block, and the first that shares a cache, past the edge of the real window
    "chunks",  # a prefill in chunks
    "batch",  # rows of unlike lengths, padded
    "mesh",  # split over the devices
    "bfloat16",  # in BF16
    "kernels",  # this device's own kernels
    "whole",  # the model as load makes it
    "vision",  # the tower, a part at a time and whole
    "transformers",  # the logits against transformers'
    "expected",  # the logits against the saved ones
)


@dataclass
class Rung:
    name: str
    skipped: str | None = None  # why
    error: float | None = None  # the one nearest to its limit, or the first over it
    limit: float = WIDE_LIMIT
    where: str | None = None
    failed: bool = False
    notes: list[str] = field(default_factory=list)

    def record(self, where: str, error: float, limit: float = WIDE_LIMIT) -> None:
        if not self.failed and not (self.error is not None and error / limit <= self.error / self.limit):
            self.error, self.limit, self.where, self.failed = error, limit, where, not error <= limit

    @contextmanager
    def failing_on_error(self, where: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a compiler or driver may raise anything
            self.record(where, math.nan)
            self.notes.append(f"{type(error).__name__}: {str(error)[:500]}")

    def figures(self) -> dict[str, Any]:
        status = "FAILED" if self.failed else "skipped" if self.error is None else "ok"
        error = self.error if self.error is not None and math.isfinite(self.error) else None
        notes = [self.skipped or "an earlier rung failed"] if status == "skipped" else self.notes
        return {
            "rung": self.name,
            "status": status,
            "error": error,
            "limit": self.limit,
            "where": self.where,
            "notes": notes,
        }


def block_error(actual: Values, wanted: Values, before: Values) -> float:
    """The worst token's, relative to what the block added. A large residual would otherwise hide it."""
    added = np.maximum(_norm(wanted - before), 0.01 * _norm(wanted))
    return float((_norm(actual - wanted) / added).max())


def narrow_error(actual: Values, wanted: Values, before: Values | None = None) -> float:
    """That of three tokens in four, since rounding may send a token to another expert."""
    size = _norm(wanted) if before is None else np.maximum(_norm(wanted), _norm(before))
    errors = _norm(actual - wanted) / size
    return float(np.quantile(errors, 0.75)) if np.isfinite(errors).all() else math.nan


def largest_error(actual: Values, wanted: Values) -> float:
    """Relative to the largest value, if that is above 1: float32's error grows with it."""
    return float(np.abs(actual - wanted).max() / max(np.abs(wanted).max(), 1))


def _norm(x: Values) -> Float[np.ndarray, "..."]:
    return np.maximum(np.linalg.norm(x.astype(np.float64), axis=-1), 1e-30)
