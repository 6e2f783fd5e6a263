"""What a decoder carries besides its structure and its weights."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import jax.numpy as jnp
from flax import nnx


@dataclass(frozen=True)
class Provenance:
    """Where a model came from, so that a run that starts from a copy of the module can be saved with its tokenizer.

    All provenances are equal, so that two checkpoints of one architecture are trees of one structure. The price is
    that a `jit` which has seen both may give one the other's. So this is only a hint, which `ORIGINS` overrules.
    """

    origin: Any = field(default=None, compare=False, repr=False)


ORIGINS: WeakKeyDictionary[nnx.Module, Any] = WeakKeyDictionary()  # of the modules that we have handed out
# The checkpoints that were loaded, by spec. A provenance can be wrong only where there are several.
CHECKPOINTS: defaultdict[Any, set[Any]] = defaultdict(set)


def attach_origin(model: Any, origin: Any) -> None:
    model.provenance = Provenance(origin)
    ORIGINS[model] = origin
    CHECKPOINTS[origin.description.spec].add((origin.folder, origin.source and origin.source.step))


@dataclass(frozen=True)
class StepSettings:
    """How a training step has the model compute. They travel on the model, so that they hold in any loss."""

    dtype: jnp.dtype
    remat: bool
    accumulation: int = 1
    records_sizes: bool = False


class ActivationSizes(nnx.Variable):
    """The mean square of each layer's output, for each forward pass. A user who pops sown values does not get it."""
