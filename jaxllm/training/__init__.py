"""Training with any optax optimizer, on the model code that inference uses."""

from jaxllm.shapes import Lora
from jaxllm.training.loss import Teacher, loss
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
