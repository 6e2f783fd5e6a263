"""The engine's side of the device: its state there, and the few compiled programs that advance it."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered
from jaxtyping import Array, Bool, Float, Int

from jaxllm.inference.functional import run_chunk
from jaxllm.inference.options import SamplingOptions
from jaxllm.inference.sampling import RowOptions, Sampled, sample
from jaxllm.inference.scheduler import Step
from jaxllm.kernels.blockwise import Ring, Span
from jaxllm.model.cache import allocate, cache_shapes, placeholder
from jaxllm.model.decoder import Decoder
from jaxllm.sharding import constrain, sharding_for

_FROM_DEVICE = -1  # in place of a token: the slot's last sample, which the host has not seen yet
_IDLE = SamplingOptions()


class Slots(NamedTuple):
    rings: list[Ring]
    seen: Bool[Array, "slots vocab"]  # for the repetition penalty
    last_tokens: Int[Array, " slots"]


def _slot_shapes(model: Decoder, slots: int, max_length: int) -> Slots:
    everywhere = sharding_for(model.backend.mesh)
    return Slots(
        cache_shapes(model, slots, max_length).rings,
        placeholder((slots, model.spec.vocab_size), jnp.bool, everywhere),
        placeholder((slots,), jnp.int32, everywhere),
    )


class Runner:
    def __init__(self, model: Decoder, slots: int, max_length: int, allowed: Bool[np.ndarray, " vocab"]) -> None:
        self._model, self._allowed = model, allowed
        # Flattened once: doing it on every call costs as much as a small model's step.
        self._weights, self._structure = jax.tree.flatten(model)
        self._everywhere = sharding_for(model.backend.mesh)
        self._shapes = _slot_shapes(model, slots, max_length)
        self._state: Slots | None = None
        self._forward: dict[tuple[int, int], Compiled] = {}
        self._sample: dict[int, Compiled] = {}

    def compile(self, shapes: set[tuple[int, int]]) -> None:
        """Compiles the steps of these (rows, width), side by side."""
        options: dict[str, Any] = dict(self._model.backend.compiler_options)
        with ThreadPoolExecutor() as pool:
            forward = {shape: pool.submit(self.lower_forward(*shape).compile, options) for shape in shapes}
            samplers = {rows: pool.submit(self.lower_sample(rows).compile) for rows in {rows for rows, _ in shapes}}
        self._forward = {shape: future.result() for shape, future in forward.items()}
        self._sample = {rows: future.result() for rows, future in samplers.items()}

    def dispatch(self, step: Step) -> Sampled:
        """Queues a step and returns at once. The result is not ready until it is read."""
        rows = len(step.entries)
        tokens = np.full((rows, step.width), _FROM_DEVICE, np.int32)
        for row, (_, request, start, length, _) in enumerate(step.entries):
            if request and step.prefill:
                tokens[row, :length] = request.prompt[start : start + length]
        places = np.array([(entry.slot, entry.start, entry.length) for entry in step.entries], np.int32).T
        options = RowOptions.of([e.request.options if e.request and e.samples else _IDLE for e in step.entries])
        # The state is donated. If a call fails it stays unset, and the next step starts from a fresh one.
        state, self._state = self._state or allocate(self._shapes), None
        logits, state = self._forward[rows, step.width](self._weights, state, tokens, places)
        sampled, last_tokens = self._sample[rows](logits, state.seen, state.last_tokens, places, options)
        self._state = state._replace(last_tokens=last_tokens)
        jax.copy_to_host_async(sampled)
        return sampled

    def lower_forward(self, rows: int, width: int) -> Lowered:
        def forward(weights: list[Array], state: Slots, tokens: Array, places: Array) -> tuple[Array, Slots]:
            return _forward(jax.tree.unflatten(self._structure, weights), state, tokens, Span(*places))

        kept = jax.tree.map(lambda shape: shape.sharding, self._shapes)
        program = jax.jit(forward, donate_argnums=1, out_shardings=(self._logits(rows).sharding, kept))
        return program.lower(self._weights, self._shapes, self._integers(rows, width), self._integers(3, rows))

    def lower_sample(self, rows: int) -> Lowered:
        def choose(
            logits: Array, seen: Array, last: Array, places: Array, options: RowOptions
        ) -> tuple[Sampled, Array]:
            slots, starts, lengths = places
            logits = constrain(logits, self._model.backend.mesh, "batch", None)
            sampled = sample(logits, jnp.asarray(self._allowed), seen[slots], starts + lengths, options)
            return sampled, last.at[slots].set(jnp.where(lengths > 0, sampled.tokens, last[slots]))

        options = jax.tree.map(lambda x: placeholder(x.shape, x.dtype, self._everywhere), RowOptions.of([_IDLE] * rows))
        arguments = (
            self._logits(rows),
            self._shapes.seen,
            self._shapes.last_tokens,
            self._integers(3, rows),
            options,
        )
        return jax.jit(choose, out_shardings=self._everywhere).lower(*arguments)

    def _integers(self, *shape: int) -> Any:
        return placeholder(shape, jnp.int32, self._everywhere)

    def _logits(self, rows: int) -> Any:
        shape = (rows, self._model.spec.vocab_size)
        return placeholder(shape, jnp.float32, sharding_for(self._model.backend.mesh, shape, ("batch", "vocab")))


def _forward(
    model: Decoder, state: Slots, tokens: Int[Array, "rows width"], span: Span
) -> tuple[Float[Array, "rows vocab"], Slots]:
    tokens = jnp.where(tokens == _FROM_DEVICE, state.last_tokens[span.rows, None], tokens)
    last, rings = run_chunk(model, state.rings, tokens, span)
    # Rings need no clearing for a new request, since attention goes by position. This does.
    new_request = (span.starts == 0) & (span.lengths > 0)
    seen = state.seen.at[span.rows].set(state.seen[span.rows] & ~new_request[:, None])
    real = jnp.arange(tokens.shape[1]) < span.lengths[:, None]
    seen = seen.at[span.rows[:, None], jnp.where(real, tokens, seen.shape[1])].set(True, mode="drop")
    return model.logits(last)[:, 0], state._replace(rings=rings, seen=seen)
