"""One update, jitted and sharded, for any optax optimizer."""

from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.stages import Lowered, Traced
from jaxtyping import Array, Float

from jaxllm.devices.costs import Workload, device_memory
from jaxllm.devices.dtypes import parse_dtype
from jaxllm.devices.memory import device_capacity
from jaxllm.devices.sharding import on_mesh, to_mesh
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.kernels.backend import Backend, default_precision_for
from jaxllm.training.batch import Batch, Given, checked_batch
from jaxllm.training.losses import Teacher, summed_loss
from jaxllm.training.state import Parameters, TrainState

Metrics = dict[str, Array]


def make_step(
    optimizer: optax.GradientTransformation,
    *,
    dtype: Any = None,
    accumulation: int = 1,
    remat: bool | None = None,
    teacher: Teacher | None = None,
) -> "Step":
    """Gives `step(state, batch) -> (state, metrics)`, which consumes the state that it is given.

    `dtype` is that of the arithmetic: by default BF16, or float32 on CPU. `accumulation` runs the batch in that many
    parts, to the same result. `remat` recomputes each layer in the backward pass; by default, where memory is short.
    """
    parsed = None if dtype is None else parse_dtype(dtype)
    return Step(optimizer, parsed, positive_int("accumulation", accumulation), remat, teacher)


def default_dtype(backend: Backend) -> jnp.dtype:
    return jnp.dtype(jnp.float32 if backend.platform == "cpu" else jnp.bfloat16)


def _compiler_options(state: TrainState, batch: Given) -> tuple[tuple[str, Any], ...]:
    """A GPU's keep it from copying weights. Only the outermost `jit` can give options."""
    if state.backend.platform != "gpu":
        return ()
    nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, batch)))
    return () if nested else state.backend.compiler_options


class Step:
    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        dtype: jnp.dtype | None,
        accumulation: int,
        remat: bool | None,
        teacher: Teacher | None,
    ) -> None:
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._dtype, self._accumulation, self._remat, self._teacher = dtype, accumulation, remat, teacher
        self._update = cache(lambda options: jax.jit(self._updated, donate_argnums=0, compiler_options=dict(options)))
        self._evaluate = cache(lambda options: jax.jit(self._evaluated, compiler_options=dict(options)))

    def __call__(self, state: TrainState, batch: Given) -> tuple[TrainState, Metrics]:
        """The metrics are `loss`, `targets`, `grad_norm`, and whether the loss and the new weights are `finite`."""
        with on_mesh(state.backend.mesh):
            # The frozen weights travel apart, since the loaded model shares them and they must not be donated.
            # The id is left out, so that another run does not compile the step again.
            new, metrics = self._update(_compiler_options(state, batch))(
                replace(state, frozen={}, run_id=""), state.frozen, self._checked(state, batch), self._teacher
            )
        return replace(new, frozen=state.frozen, run_id=state.run_id), metrics

    def evaluate(self, state: TrainState, batch: Given) -> Metrics:
        """The batch's `loss` and its number of `targets`. Nothing is updated or consumed."""
        with on_mesh(state.backend.mesh):
            evaluate = self._evaluate(_compiler_options(state, batch))
            return evaluate(replace(state, run_id=""), self._checked(state, batch), self._teacher)

    def lower(self, state: TrainState, batch: Batch) -> Lowered:
        return self.trace(state, batch).lower()

    def trace(self, state: TrainState, batch: Batch) -> Traced:
        update = self._update(_compiler_options(state, batch))
        return update.trace(replace(state, frozen={}, run_id=""), state.frozen, batch, self._teacher)

    def _checked(self, state: TrainState, given: Given) -> Batch:
        if not isinstance(state.step, jax.core.Tracer) and state.step.is_deleted():
            raise JaxLLMError("This state was consumed by an earlier step. Use the state that the step returned.")
        batch = checked_batch(given, state.origin.description.spec)
        if len(batch.input_ids) % self._accumulation:
            raise JaxLLMError(f"accumulation {self._accumulation} must divide the batch's {len(batch.input_ids)} rows.")
        return Batch(*(to_mesh(part, state.backend.mesh) for part in batch))

    def _updated(
        self, state: TrainState, frozen: Parameters, batch: Batch, teacher: Teacher | None
    ) -> tuple[TrainState, Metrics]:
        whole = replace(state, frozen=frozen)

        def value_of(params: Parameters) -> Float[Array, ""]:
            return self._evaluated(replace(whole, params=params), batch, teacher)["loss"]

        value, gradients = self._over_parts(whole, batch, teacher, differentiate=True)
        # Line searches and plateau schedules ask for the extras, and other optimizers ignore them.
        extras = {"value": value, "grad": gradients, "value_fn": value_of}
        updates, opt_state = self._optimizer.update(gradients, state.opt_state, state.params, **extras)
        parts = (state.step + 1, optax.apply_updates(state.params, updates), opt_state)
        step, params, opt_state = state.constrained(parts)
        finite = jnp.stack([jnp.isfinite(x).all() for x in (value, *params.values())]).all()
        metrics = {
            "loss": value,
            "targets": batch.predicts.sum(),
            "grad_norm": optax.tree.norm(gradients),
            "finite": finite,
        }
        return replace(state, step=step, params=params, opt_state=opt_state), state.constrained(metrics)

    def _evaluated(self, state: TrainState, batch: Batch, teacher: Teacher | None) -> Metrics:
        return {"loss": self._over_parts(state, batch, teacher, differentiate=False), "targets": batch.predicts.sum()}

    def _over_parts(self, state: TrainState, batch: Batch, teacher: Teacher | None, *, differentiate: bool) -> Any:
        """The loss, and perhaps its gradient. Each part is divided by the whole batch's targets, not by its own."""
        if teacher:
            teacher.check(state.model)
        rows, time = batch.input_ids.shape
        count, dtype = self._accumulation, self._dtype or default_dtype(state.backend)
        work = Workload(rows // count, time, dtype.itemsize, train=True, lora=state.lora, remat=False)
        remat = self._needs_remat(state, work) if self._remat is None else self._remat
        targets = jnp.maximum(batch.predicts.sum(), 1)

        def share(params: Parameters, part: Batch) -> Float[Array, ""]:
            return summed_loss(replace(state, params=params).model, part, teacher, dtype, remat=remat) / targets

        def of_part(part: Batch) -> Any:
            with default_precision_for(dtype):
                result = (jax.value_and_grad(share) if differentiate else share)(state.params, part)
            return state.constrained(result)

        if count == 1:
            return of_part(batch)
        # Rows are dealt out in turn, so that each part is spread over the devices as the whole is.
        parts = Batch(*(x.reshape(-1, count, time).swapaxes(0, 1) for x in batch))
        zeros = (jnp.float32(0), optax.tree.zeros_like(state.params)) if differentiate else jnp.float32(0)
        return jax.lax.scan(lambda total, part: (optax.tree.add(total, of_part(part)), None), zeros, parts)[0]

    def _needs_remat(self, state: TrainState, work: Workload) -> bool:
        """With a wide margin, since running out of memory costs more than a third of the FLOPs does."""
        mesh = state.backend.mesh
        needed = device_memory(state.origin.description.spec, mesh.shape, work)
        return self._teacher is not None or not needed.fits(device_capacity(mesh) * 0.6)
