"""Gradient accumulation for any loss: the layers run on a few rows at a time, and the loss sees all the rows.

Adding up the losses of the parts would be wrong for a loss that compares rows or counts targets.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Shaped

from jaxllm.errors import JaxLLMError
from jaxllm.model.changes import Changes, Watch, apply_changes, without_sown
from jaxllm.model.parameters import Module, named_arrays
from jaxllm.model.segments import Forward
from jaxllm.spec import split_path


def check_divides(accumulation: int, rows: int) -> None:
    if rows % accumulation:
        raise JaxLLMError(f"accumulation {accumulation} must divide the batch's {rows} rows.")


def dealt_out(x: Shaped[Array, "rows *shape"], count: int) -> Shaped[Array, "parts _ *shape"]:
    """Rows are dealt out in turn, so that each part is spread over the devices as the whole batch is."""
    check_divides(count, len(x))
    return x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1)


def forward_in_parts(run: Callable[..., Forward], model: Module, inputs: tuple[Any, ...], count: int) -> Forward:
    """`run(model, *inputs)`, in `count` parts. The backward pass runs each part again, so it holds one at a time."""

    @jax.checkpoint
    def run_part(part: tuple[Any, ...]) -> tuple[Forward, Changes]:
        copy = without_sown(model)
        watch = Watch(copy)
        return run(copy, *part), watch.changes()

    parts, sown = jax.lax.map(run_part, jax.tree.map(lambda x: dealt_out(x, count), inputs))
    existing = named_arrays(model)
    apply_changes(model, {path: _appended(path, existing.get(path), new) for path, new in sown.items()})
    return Forward(_gathered(parts.hidden, 0), [], _gathered(parts.block_outputs, 1), _gathered(parts.mean_squares, 1))


def _gathered(parts: Shaped[Array, "parts *shape"], axis: int) -> Shaped[Array, "..."]:
    """Undoes `dealt_out`, for a result that has its rows on `axis`."""
    x = jnp.moveaxis(parts, 0, axis + 1)
    return x.reshape(*x.shape[:axis], -1, *x.shape[axis + 2 :])


def _appended(path: str, earlier: nnx.Variable | None, sown: nnx.Variable) -> nnx.Variable:
    """A sown value keeps an axis for the parts, since we cannot know which of its axes holds the rows, if any."""
    if split_path(path)[0] is not None:
        sown = jax.tree.map(lambda x: x.swapaxes(0, 1), sown)  # the layers stay first
    if earlier is None or not jax.tree.leaves(earlier):
        return sown
    if not isinstance(earlier.get_value(), tuple):
        raise JaxLLMError(f"With accumulation, {path} cannot be combined over two forward passes. Pop it between them.")
    return sown.replace(earlier.get_value() + sown.get_value())
