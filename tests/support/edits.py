"""Edits of the kind that a researcher makes, written on the public interface alone."""

from contextlib import contextmanager

import jax
import numpy as np
from flax import nnx

import jaxllm


class SquaredMLP(nnx.Module):
    """Its weights are plain arrays to it, as in any NNX module."""

    def __init__(self, layers, dim, seed=0):
        rng = np.random.default_rng(seed)
        first, second = (jax.numpy.asarray(x, "float32") for x in rng.normal(0, 0.2, (2, layers, 16, dim)))
        self.first = nnx.Param(first, kind="matrix", axes=("mlp", "embed"))
        self.second = nnx.Param(second)

    def __call__(self, x, backend):
        return jax.nn.relu(x @ self.first[...].T) ** 2 @ self.second[...]


class Sowing(jaxllm.MLP):
    def __call__(self, x, backend):
        self.sow(nnx.Intermediate, "inputs", x)
        return super().__call__(x, backend)


def edited(lm, seed=0):
    """Replaces the MLP of the first stack, and adds a value head."""
    model = lm.model
    model.blocks[0].mlp = SquaredMLP(len(model.spec.stacks[0].layers), model.spec.dim, seed)
    model.value_head = nnx.Linear(model.spec.dim, 1, rngs=nnx.Rngs(seed))
    return lm


def greedy_without_cache(lm, prompt, count):
    ids = np.array([prompt + [0] * count])
    for position in range(len(prompt), ids.shape[1]):
        ids[0, position] = np.asarray(lm.logits(ids))[0, position - 1].argmax()
    return ids[0, len(prompt) :].tolist()


@contextmanager
def counting_compiles():
    """Lowering is counted, since the persistent cache may spare the compiler."""
    events = []

    def listen(event, _, **details):
        if event.endswith("jaxpr_to_mlir_module_duration"):
            events.append(details.get("fun_name"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield events
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)
