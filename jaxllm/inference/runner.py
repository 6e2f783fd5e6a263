"""The engine's side of the device: its state there, and the few compiled programs that advance it."""

from collections.abc import Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Traced
from jaxtyping import Array

from jaxllm.devices.sharding import sharding_for
from jaxllm.inference import steps
from jaxllm.inference.options import SamplingOptions
from jaxllm.inference.prefixes import Copy
from jaxllm.inference.sampling import RowOptions, Sampled
from jaxllm.inference.scheduler import Entry, Step
from jaxllm.inference.steps import NO_TOKEN, Slots, Vocabulary
from jaxllm.kernels.ring import Extent, Span
from jaxllm.model.cache import allocate, cache_shapes, placeholder
from jaxllm.model.decoder import Decoder, Pictures

_IDLE = SamplingOptions()
_UNKNOWN = Extent()


class Program(NamedTuple):
    kind: Literal["prefill", "first_token", "score", "decode", "verify", "copy", "swap"]
    rows: int = 1
    width: int = 1
    pictures: bool = False
    extent: Extent = _UNKNOWN


class Results(NamedTuple):
    """The first two are [rows, steps], and are not ready until they are read."""

    sampled: Any = None
    scores: Any = None  # of the tokens that follow those of a prefill
    chunk: Array | None = None  # something to wait for, if there is neither
    guesses: int = 0  # that were checked


# Compiled programs hold no weights, so runners of the same structure and shapes can share them.
Library = dict[Hashable, dict[Program, Compiled]]


class Runner:
    """Each method queues a step and returns at once."""

    def __init__(
        self, model: Decoder, rows: int, max_length: int, vocabulary: Vocabulary, library: Library | None = None
    ) -> None:
        self._model, self._vocabulary = model, vocabulary
        # Flattened once: doing it on every call costs as much as a small model's step.
        self._weights, self._structure = jax.tree.flatten(model)
        self._shapes = Slots(
            cache_shapes(model, rows, max_length).rings,
            self._empty((rows, model.spec.vocab_size), jnp.bool, "vocab"),
            self._empty((rows,), jnp.int32),
        )
        self._state: Slots | None = None
        shapes = tuple((weight.shape, weight.dtype, weight.sharding) for weight in self._weights)
        signature = (self._structure, shapes, rows, max_length, vocabulary)
        self._programs = {} if library is None else library.setdefault(signature, {})

    @property
    def local_rings(self) -> list[tuple[int, int]]:
        """The window and the capacity of each."""
        windows = (block.attention.window for block, _ in self._model.spec.stacks)
        return [(window, x.keys.shape[3]) for window, x in zip(windows, self._shapes.rings, strict=True) if window]

    def compile(self, programs: Iterable[Program]) -> None:
        """Compiles those that are new, side by side."""
        options: dict[str, Any] = dict(self._model.backend.compiler_options)
        new = [program for program in dict.fromkeys(programs) if program not in self._programs]
        with ThreadPoolExecutor() as pool:
            futures = {program: pool.submit(self.trace(program).lower().compile, options) for program in new}
        self._programs |= {program: future.result() for program, future in futures.items()}
        self._state = self._state or allocate(self._shapes)

    def prefill(self, step: Step, extent: Extent, pictures: Pictures | None = None, *, scoring: bool) -> Results:
        """Gives the first token of each prompt that ends here and, with `scoring`, the scores that were asked for."""
        (entries, width, *_), sampled, scores = step, None, None
        last, hidden = self._run(
            "prefill", entries, _tokens(entries, width), *[pictures] * bool(pictures), extent=extent
        )
        if scoring and any(entry.request and entry.request.scored for entry in entries):
            scores = self._run("score", entries, hidden, _tokens(entries, width, ahead=1))
        if any(entry.samples for entry in entries):
            in_prompt = np.zeros((len(entries), self._model.spec.vocab_size), bool)
            for row, entry in zip(in_prompt, entries, strict=True):
                if entry.request and entry.samples:
                    row[entry.request.prompt] = True
            ending = [entry if entry.samples else Entry(entry.slot) for entry in entries]
            sampled = self._run("first_token", ending, last, in_prompt)
        return Results(sampled, scores, last)

    def decode(self, step: Step, extent: Extent) -> Results:
        return Results(self._run("decode", step.entries, _tokens(step.entries, step.width), extent=extent))

    def verify(self, step: Step, guesses: Sequence[Sequence[int]], extent: Extent) -> Results:
        tokens = _tokens(step.entries, step.width)
        for row, own in zip(tokens, guesses, strict=True):
            row[1 : 1 + len(own)] = own
        pairs = zip(step.entries, guesses, strict=True)
        entries = [entry._replace(length=min(entry.length, 1 + len(own))) for entry, own in pairs]
        return Results(self._run("verify", entries, tokens, extent=extent), guesses=sum(map(len, guesses)))

    def copy(self, copy: Copy) -> None:
        kind = "swap" if copy.both_ways else "copy"
        self._run(kind, [Entry(copy.target, length=copy.length)], np.full((1, 1), copy.source, np.int32))

    def trace(self, program: Program) -> Traced:
        (kind, rows, width, pictures, extent), model = program, self._model

        def run(weights: list[Array], state: Slots, places: Array, *inputs: Any) -> tuple[Any, Slots]:
            own = jax.tree.unflatten(self._structure, weights)
            return getattr(steps, kind)(own, self._vocabulary, state, Span(*places)._replace(extent=extent), *inputs)

        run.__name__ = kind  # which a profile shows
        tokens, last = self._empty((rows, width), jnp.int32), self._empty((rows, 1, model.spec.dim), model.dtype)
        hidden = self._empty((rows, width, model.spec.dim), model.dtype, "batch", "time", None)
        in_prompt = self._empty((rows, model.spec.vocab_size), jnp.bool, "vocab")
        inputs = {"first_token": (last, in_prompt), "score": (hidden, tokens)}.get(kind, (tokens,))
        if pictures:
            inputs = (tokens, Pictures(self._empty(hidden.shape, model.dtype), tokens))
        options = jax.tree.map(lambda x: self._empty(x.shape, x.dtype), RowOptions.of([_IDLE] * rows))
        result = (last, hidden) if kind == "prefill" else self._empty((), jnp.int32)  # which every host can read
        outputs = jax.tree.map(lambda x: x.sharding, (result, self._shapes))
        jitted = jax.jit(run, donate_argnums=1, out_shardings=outputs)
        return jitted.trace(self._weights, self._shapes, self._empty((3, rows), jnp.int32), options, *inputs)

    def _run(self, kind: Any, entries: list[Entry], *inputs: Any, extent: Extent = _UNKNOWN) -> Any:
        rows, width = inputs[0].shape[:2]
        program = Program(kind, rows, width, isinstance(inputs[-1], Pictures), extent)
        if program not in self._programs:
            self.compile([program])
        places = np.array([(entry.slot, entry.start, entry.length) for entry in entries], np.int32).T
        options = RowOptions.of([entry.request.options if entry.request else _IDLE for entry in entries])
        # The state is donated. If a call fails it stays unset, and the next step starts from a fresh one.
        state, self._state = self._state or allocate(self._shapes), None
        result, self._state = self._programs[program](self._weights, state, places, options, *inputs)
        return jax.copy_to_host_async(result) if isinstance(result, Sampled) else result

    def _empty(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        return placeholder(shape, dtype, sharding_for(self._model.backend.mesh, shape, axes))


def _tokens(entries: list[Entry], width: int, ahead: int = 0) -> np.ndarray:
    """Those that the host knows."""
    tokens = np.full((len(entries), width), NO_TOKEN, np.int32)
    for row, entry in zip(tokens, entries, strict=True):
        if entry.request:
            known = entry.request.ids[entry.start + ahead :][: entry.length]
            row[: len(known)] = np.maximum(known, 0)  # any id will do under a picture
    return tokens
