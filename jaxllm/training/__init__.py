"""Training with any optax optimizer, on the model code that inference uses."""

from typing import TYPE_CHECKING, Any

from jaxllm.lazy import find_export

if TYPE_CHECKING:
    from jaxllm.spec.lora import Lora
    from jaxllm.training.by_layer import per_layer
    from jaxllm.training.losses import Teacher, loss
    from jaxllm.training.masks import decay_mask, matrix_axes
    from jaxllm.training.predictions import Predictions, map_predictions, token_logprobs
    from jaxllm.training.state import TrainState, init_state
    from jaxllm.training.step import Step, make_step
    from jaxllm.training.store import restore, save

__all__ = [
    "Lora",
    "Predictions",
    "Step",
    "Teacher",
    "TrainState",
    "decay_mask",
    "init_state",
    "loss",
    "make_step",
    "map_predictions",
    "matrix_axes",
    "per_layer",
    "restore",
    "save",
    "token_logprobs",
]

_EXPORTS = {
    "spec.lora": ("Lora",),
    "training.by_layer": ("per_layer",),
    "training.losses": ("Teacher", "loss"),
    "training.masks": ("decay_mask", "matrix_axes"),
    "training.predictions": ("Predictions", "map_predictions", "token_logprobs"),
    "training.state": ("TrainState", "init_state"),
    "training.step": ("Step", "make_step"),
    "training.store": ("restore", "save"),
}


def __getattr__(name: str) -> Any:
    return find_export(__name__, _EXPORTS, name)


def __dir__() -> list[str]:
    return __all__
