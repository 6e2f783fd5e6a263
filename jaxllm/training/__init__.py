"""Training with any optax optimizer, on the model code that inference uses."""

from typing import TYPE_CHECKING, Any

from jaxllm.lazy import find_export

if TYPE_CHECKING:
    from jaxllm.spec.lora import Lora
    from jaxllm.training.losses import Teacher, loss
    from jaxllm.training.state import TrainState, decay_mask, init_state, matrix_axes
    from jaxllm.training.step import make_step
    from jaxllm.training.store import restore, save

__all__ = [
    "Lora",
    "Teacher",
    "TrainState",
    "decay_mask",
    "init_state",
    "loss",
    "make_step",
    "matrix_axes",
    "restore",
    "save",
]

_EXPORTS = {
    "spec.lora": ("Lora",),
    "training.losses": ("Teacher", "loss"),
    "training.state": ("TrainState", "decay_mask", "init_state", "matrix_axes"),
    "training.step": ("make_step",),
    "training.store": ("restore", "save"),
}


def __getattr__(name: str) -> Any:
    return find_export(__name__, _EXPORTS, name)


def __dir__() -> list[str]:
    return __all__
