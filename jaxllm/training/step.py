"""One update, jitted and sharded, for any optax optimizer and any loss."""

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
from jaxllm.errors import JaxLLMError, brief, positive_int
from jaxllm.kernels.backend import Backend, CompilerOptions, default_precision_for
from jaxllm.kernels.fallback import FallbackJit
from jaxllm.model.attachments import StepSettings
from jaxllm.model.changes import with_own_settings
from jaxllm.spec.lora import Lora
from jaxllm.training.batch import Given
from jaxllm.training.by_layer import layer_norms
from jaxllm.training.losses import Teacher
from jaxllm.training.objectives import CrossEntropy, CustomLoss, Loss, Measured, Metrics
from jaxllm.training.state import TrainState
from jaxllm.training.structure import Arrays


def make_step(
    optimizer: optax.GradientTransformation,
    *,
    loss: Loss | None = None,
    dtype: Any = None,
    accumulation: int = 1,
    remat: bool | None = None,
    teacher: Teacher | None = None,
    per_layer_norms: bool = False,
) -> "Step":
    """Gives `step(state, batch) -> (state, metrics)`, which consumes the state that it is given.

    `loss(model, batch)` gives a scalar and a dict of metrics. By default, the loss is the cross-entropy.
    `dtype` is that of the arithmetic: by default BF16, or float32 on CPU. `accumulation` runs the batch in that many
    parts, to the same result. `remat` recomputes each layer in the backward pass; by default, where memory is short.
    `per_layer_norms` adds the size of each layer's gradient and output to the metrics.
    """
    if loss is not None and not callable(loss):
        raise JaxLLMError(f"loss must be a function of the model and the batch, not {brief(loss)}.")
    if loss is not None and teacher:
        raise JaxLLMError("teacher is for the default loss. In your own, call training.loss(..., teacher=...).")
    return Step(
        optimizer,
        CrossEntropy() if loss is None else CustomLoss(loss),
        None if dtype is None else parse_dtype(dtype),
        positive_int("accumulation", accumulation),
        remat,
        teacher,
        per_layer_norms,
    )


def default_dtype(backend: Backend) -> jnp.dtype:
    return jnp.dtype(jnp.float32 if backend.platform == "cpu" else jnp.bfloat16)


def _compiler_options(state: TrainState, batch: Given) -> CompilerOptions:
    """A GPU's options keep it from copying weights. Only the outermost `jit` can give options."""
    if state.backend.platform != "gpu":
        return ()
    nested = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves((state, batch)))
    return () if nested else state.backend.compiler_options


class Step:
    """What `make_step` returns. Calling it and `evaluate` are public."""

    def __init__(
        self,
        optimizer: optax.GradientTransformation,
        objective: CrossEntropy | CustomLoss,
        dtype: jnp.dtype | None,
        accumulation: int,
        remat: bool | None,
        teacher: Teacher | None,
        per_layer_norms: bool,
    ) -> None:
        self._optimizer = optax.with_extra_args_support(optimizer)
        self._objective: Any = objective
        self._dtype = dtype
        self._accumulation = accumulation
        self._remat = remat
        self._teacher = teacher
        self._per_layer_norms = per_layer_norms
        self._update = cache(lambda flags: FallbackJit(self._updated, donate_argnums=0, compiler_options=dict(flags)))
        self._evaluate = cache(lambda flags: FallbackJit(self._evaluated, compiler_options=dict(flags)))

    def __call__(self, state: TrainState, batch: Given) -> tuple[TrainState, Metrics]:
        """The metrics are `loss`, `grad_norm`, and whether the loss and the new weights are `finite`.

        The default loss adds its number of `targets`, and your own loss adds its metrics.
        """
        with on_mesh(state.backend.mesh):
            update, checked = self._update(_compiler_options(state, batch)), self._checked(state, batch)
            teacher = with_own_settings(self._teacher)
            # The frozen weights travel apart, since the loaded model shares them and they must not be donated.
            # The id is left out, so that another run does not compile the step again.
            new, metrics = update(replace(state, frozen={}, run_id=""), state.frozen, checked, teacher)
        return replace(new, frozen=state.frozen, run_id=state.run_id), metrics

    def evaluate(self, state: TrainState, batch: Given) -> Metrics:
        """Gives the metrics that need no gradient. Nothing is updated or consumed."""
        with on_mesh(state.backend.mesh):
            evaluate = self._evaluate(_compiler_options(state, batch))
            return evaluate(replace(state, run_id=""), self._checked(state, batch), with_own_settings(self._teacher))

    def lower(self, state: TrainState, batch: Any) -> Lowered:
        return self.trace(state, batch).lower()

    def trace(self, state: TrainState, batch: Any) -> Traced:
        """The batch is not checked, so it may have shapes for values."""
        update = self._update(_compiler_options(state, batch))
        return update.trace(replace(state, frozen={}, run_id=""), state.frozen, batch, self._teacher)

    def _checked(self, state: TrainState, given: Given) -> Any:
        if not isinstance(state, TrainState):
            raise JaxLLMError(f"A step takes the state that init_state returned, not a {type(state).__name__}.")
        state.check_unconsumed()
        batch = self._objective.checked(given, state.origin.description.spec, self._accumulation)
        return jax.tree.map(lambda x: to_mesh(x, state.backend.mesh), with_own_settings(batch))

    def _updated(
        self, state: TrainState, frozen: Arrays, batch: Any, teacher: Teacher | None
    ) -> tuple[TrainState, Metrics]:
        whole = replace(state, frozen=frozen)

        def value_of(params: Arrays) -> Float[Array, ""]:
            return self._measured(replace(whole, params=params), batch, teacher, differentiate=False).loss

        measured = self._measured(whole, batch, teacher, differentiate=True)
        gradients = measured.gradients
        assert gradients is not None
        state.structure.inform_masks()
        # Line searches and plateau schedules ask for the extras, and other optimizers ignore them.
        extras = {"value": measured.loss, "grad": gradients, "value_fn": value_of}
        updates, opt_state = self._optimizer.update(gradients, state.opt_state, state.params, **extras)
        parts = (state.step + 1, optax.apply_updates(state.params, updates), opt_state)
        step, params, opt_state = state.constrained(parts)

        metrics = _reported(measured)
        metrics["grad_norm"] = optax.tree.norm(gradients)
        metrics["finite"] = jnp.stack([jnp.isfinite(x).all() for x in (measured.loss, *params.values())]).all()
        if self._per_layer_norms:
            metrics["layer_grad_norms"] = layer_norms(state.structure, gradients)
        return replace(state, step=step, params=params, opt_state=opt_state), state.constrained(metrics)

    def _evaluated(self, state: TrainState, batch: Any, teacher: Teacher | None) -> Metrics:
        return state.constrained(_reported(self._measured(state, batch, teacher, differentiate=False)))

    def _measured(self, state: TrainState, batch: Any, teacher: Teacher | None, *, differentiate: bool) -> Measured:
        dtype = self._dtype or default_dtype(state.backend)
        remat = self._needs_remat(state, batch, dtype) if self._remat is None else self._remat
        settings = StepSettings(dtype, remat, self._accumulation, self._per_layer_norms)
        with default_precision_for(dtype):
            return self._objective.measure(state, batch, teacher, settings, differentiate=differentiate)

    def _needs_remat(self, state: TrainState, batch: Any, dtype: jnp.dtype) -> bool:
        """It leaves a wide margin, since running out of memory costs more than a third of the FLOPs does."""
        shape = self._objective.token_shape(batch)
        if self._teacher is not None or shape is None:
            return True
        rows, time = shape
        # The cost model knows only the config's matrices, which an edited model's adapters may not match.
        lora = state.lora and Lora(state.lora.rank)
        rows, storage = max(rows // self._accumulation, 1), state.structure.runs_as.storage
        work = Workload(rows, time, dtype.itemsize, train=True, lora=lora, remat=False, storage=storage)
        mesh = state.backend.mesh
        return not device_memory(state.origin.description.spec, mesh.shape, work).fits(device_capacity(mesh) * 0.6)


def _reported(measured: Measured) -> Metrics:
    metrics = jax.tree.map(jnp.asarray, measured.metrics) | {"loss": measured.loss}
    if measured.mean_squares is not None:
        metrics["layer_activation_norms"] = jnp.sqrt(measured.mean_squares)
    return metrics
