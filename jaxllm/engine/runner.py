"""The engine's side of the device: its state there, and the few compiled programs that advance it."""

from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.stages import Compiled, Lowered, Traced
from jaxtyping import Array

from jaxllm.devices.cache_size import Frames
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import sharding_for
from jaxllm.engine import steps
from jaxllm.engine.sampling import Candidates, RowOptions, Sampled
from jaxllm.engine.scheduler import Copies, Entry, Step
from jaxllm.engine.step_shapes import Reach
from jaxllm.engine.steps import NO_TOKEN, Slots, Vocabulary
from jaxllm.engine.tables import PageTables
from jaxllm.kernels.fallback import compile_with_fallback
from jaxllm.kernels.ring import Extent, Span
from jaxllm.model.cache import allocate, placeholder, pool_shapes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.positionwise import check_positionwise
from jaxllm.requests.options import SamplingOptions

_IDLE = SamplingOptions()
_NO_PAGES = Reach()
OFFSETS_AT_ONCE = 256  # for each row
COPIES_AT_ONCE = 64

Kind = Literal["prefill", "first_token", "score", "decode", "verify"]
SteeringKind = Literal["copy_pages", "fork", "feed", "offset", "choose", "rank"]
_DECODE_KINDS = ("decode", "verify", "feed", "choose", "rank")


class Program(NamedTuple):
    kind: Kind | SteeringKind
    rows: int = 1
    width: int = 1
    pictures: bool = False
    reach: Reach = _NO_PAGES  # of a pass through the layers


class Results(NamedTuple):
    """The first two are [rows, steps], and are not ready until they are read."""

    sampled: Any = None
    scores: Any = None  # of the tokens that follow those of a prefill
    candidates: Any = None  # for beams
    chunk: Array | None = None  # something to wait for, if there is none of those
    guesses: int = 0  # that were checked


# Compiled programs hold no weights, so runners of the same structure and shapes can share them.
Library = dict[Hashable, dict[Program, Compiled]]


class Runner:
    """Each method queues a step and returns at once."""

    def __init__(
        self,
        model: Decoder,
        slots: int,
        checked_length: int,
        vocabulary: Vocabulary,
        library: Library,
        earlier: Sequence[Decoder] = (),
    ) -> None:
        """A user's modules are tried on a row of `checked_length`.

        The scheduler counts the pools and the kinds of pages of the `earlier` models first.
        """
        self._model, self._slots, self._vocabulary, self._library = model, slots, vocabulary, library
        self._checked_length = checked_length
        # Flattened once: doing it on every call costs as much as a small model's step.
        self._weights, self._structure = jax.tree.flatten(model)
        weights = tuple((weight.shape, weight.dtype, weight.sharding) for weight in self._weights)
        self._signature = (self._structure, weights, slots, vocabulary)  # all that programs depend on, but the pools
        layouts = [page_layout(each.spec) for each in earlier]
        self._tables = PageTables(model, first_kind=sum(len(layout.kinds) for layout in layouts))
        first_pool = sum(len(layout.pools) for layout in layouts)
        self._pools = range(first_pool, first_pool + len(page_layout(model.spec).pools))
        self._no_offsets: dict[int, Array] = {}  # zeros, by the rows of a step

    def resize(self, frames: Frames) -> None:
        """Frees the cache. The next step has an empty one of this size, and programs for that."""
        totals = tuple(self._tables.groups * int(frames[pool]) for pool in self._pools)
        slots = self._slots
        pools = pool_shapes(self._model, totals)
        self._shapes = Slots(pools, self._by_id(slots, jnp.bool), self._empty((slots,), jnp.int32))
        self._state: Slots | None = None
        self._programs = self._library.setdefault((self._signature, totals), {})

    @property
    def has_state(self) -> bool:
        return self._state is not None

    def compile(self, programs: Iterable[Program]) -> None:
        """Compiles those that are new, side by side."""
        new = {program: partial(self._lower, program) for program in programs if program not in self._programs}
        executables = compile_with_fallback(self._model.backend, new)
        self._programs |= {program: executable.compiled for program, executable in executables.items()}
        self._state = self._state or allocate(self._shapes)
        for rows in {program.rows for program in self._programs if program.kind == "offset"} - {*self._no_offsets}:
            self._no_offsets[rows] = allocate(self._by_id(rows, jnp.float32))

    def prefill(self, step: Step, pictures: Pictures | None = None, *, scoring: bool) -> Results:
        """Gives the first token of each prompt that ends here and, with `scoring`, the scores that were asked for."""
        (entries, width, reach, *_), sampled, scores = step, None, None
        last, hidden = self._run("prefill", entries, _tokens(entries, width), *[pictures] * bool(pictures), reach=reach)
        if scoring and any(entry.sequence and entry.sequence.needs_scores for entry in entries):
            scores = self._run("score", entries, hidden, _tokens(entries, width, ahead=1))
        if any(entry.samples for entry in entries):
            in_prompt = np.zeros((len(entries), self._model.spec.vocab_size), bool)
            for row, entry in zip(in_prompt, entries, strict=True):
                if entry.sequence and entry.samples:
                    row[entry.sequence.prompt + [token.id for token in entry.sequence.reply]] = True
            ending = [entry if entry.samples else Entry() for entry in entries]
            sampled = self._run("first_token", ending, last, in_prompt)
        return Results(sampled, scores, chunk=last)

    def decode(self, step: Step) -> Results:
        return Results(self._run("decode", step.entries, _tokens(step.entries, step.width), reach=step.reach))

    def verify(self, step: Step, guesses: list[list[int]]) -> Results:
        tokens = _tokens(step.entries, step.width)
        for row, own in zip(tokens, guesses, strict=True):
            row[1 : 1 + len(own)] = own
        pairs = zip(step.entries, guesses, strict=True)
        entries = [entry._replace(length=min(entry.length, 1 + len(own))) for entry, own in pairs]
        return Results(self._run("verify", entries, tokens, reach=step.reach), guesses=sum(map(len, guesses)))

    def feed(self, step: Step) -> Array:
        """Begins a steered step, and gives what `choose` needs to end it."""
        return self._run("feed", step.entries, _tokens(step.entries, 1), reach=step.reach)

    def choose(self, step: Step, hidden: Array) -> Results:
        """The sequences must have been given every token before this step's."""
        entries, size = step.entries, self._model.spec.vocab_size
        sequences = {
            row: entry.sequence for row, entry in enumerate(entries) if entry.sequence and not entry.sequence.done
        }
        steerings = {row: sequence.steering for row, sequence in sequences.items() if sequence.steering}
        mask = np.full((len(entries), -(-size // 8)), 255, np.uint8)
        for row, steering in steerings.items():
            steering.restrict(mask[row])
        inputs = (hidden, mask, self._offsets(entries, {row: own.offsets for row, own in steerings.items()}))
        searching = {bool(sequence.search) for sequence in sequences.values()}
        sampled = self._run("choose", entries, *inputs) if False in searching else None
        candidates = self._run("rank", entries, *inputs) if True in searching else None
        return Results(sampled, candidates=candidates, chunk=hidden)

    def copy(self, copies: Copies) -> None:
        """Makes those of its own pools, and those of the sampler's state."""
        if any(copies.frames):
            lists = [[x[1:] for x in of_group if x.pool == pool] for of_group in copies.frames for pool in self._pools]
            for start in range(0, max(map(len, lists)), COPIES_AT_ONCE):
                moves = np.stack([_some_moves(pairs, start, padding=-1) for pairs in lists])
                self._launch(Program("copy_pages"), [Entry()], moves.reshape(len(copies.frames), -1, *moves.shape[1:]))
        for start in range(0, len(copies.slots), COPIES_AT_ONCE):
            self._launch(Program("fork"), [Entry()], _some_moves(copies.slots, start, padding=self._slots)[None])

    def trace(self, program: Program) -> Traced:
        (kind, rows, width, pictures, reach), model = program, self._model

        def run(weights: list[Array], state: Slots, places: Array, *inputs: Any) -> tuple[Any, Slots]:
            own = jax.tree.unflatten(self._structure, weights)
            span = Span(*places)._replace(extent=Extent(reach.longest))
            result = getattr(steps, kind)(own, self._vocabulary, state, span, *inputs)
            if reach.listed:
                check_positionwise(own, self._checked_length)
            return result

        run.__name__ = kind  # which a profile shows
        tokens, last = self._empty((rows, width), jnp.int32), self._empty((rows, 1, model.spec.dim), model.dtype)
        hidden = self._empty((rows, width, model.spec.dim), model.dtype, "batch", "time", None)
        mask, offsets = self._empty((rows, -(-model.spec.vocab_size // 8)), jnp.uint8), self._by_id(rows, jnp.float32)
        inputs: tuple[Any, ...] = {
            "copy_pages": (self._empty((self._tables.groups, len(self._pools), COPIES_AT_ONCE, 2), jnp.int32),),
            "fork": (self._empty((1, COPIES_AT_ONCE, 2), jnp.int32),),
            "first_token": (last, self._by_id(rows, jnp.bool)),
            "score": (hidden, tokens),
            "offset": (tokens, self._empty(tokens.shape, jnp.float32), offsets),
            "choose": (last, mask, offsets),
            "rank": (last, mask, offsets),
        }.get(kind, (tokens,))
        if pictures:
            inputs = (tokens, Pictures(self._empty(hidden.shape, model.dtype), tokens))
        if reach.listed:
            inputs = (self._tables.placeholders(rows, width, reach), *inputs)
        options = jax.tree.map(lambda x: self._empty(x.shape, x.dtype), RowOptions.of([_IDLE] * rows))
        readable = self._empty((), jnp.int32)  # by every host
        result = {"prefill": (last, hidden), "feed": last, "offset": offsets}.get(kind, readable)
        outputs = jax.tree.map(lambda x: x.sharding, (result, self._shapes))
        flags = model.backend.decode_options if kind in _DECODE_KINDS else model.backend.compiler_options
        flags += model.backend.engine_only_options
        jitted = jax.jit(run, donate_argnums=1, out_shardings=outputs, compiler_options=dict(flags))
        return jitted.trace(self._weights, self._shapes, self._empty((3, rows), jnp.int32), options, *inputs)

    def _lower(self, program: Program) -> Lowered:
        return self.trace(program).lower()

    def _offsets(self, entries: list[Entry], by_row: dict[int, dict[int, float]]) -> Array:
        """What to add to each row's logits, as an array on the devices."""
        parts = -(-max(map(len, by_row.values()), default=0) // OFFSETS_AT_ONCE)
        ids = np.full((len(entries), parts * OFFSETS_AT_ONCE), self._model.spec.vocab_size, np.int32)
        values = np.zeros(ids.shape, np.float32)
        for row, own in by_row.items():
            ids[row, : len(own)], values[row, : len(own)] = [*own], [*own.values()]
        if len(entries) not in self._no_offsets:
            self.compile([Program("offset", len(entries), OFFSETS_AT_ONCE)])
        offsets = self._no_offsets[len(entries)]
        for start in range(0, ids.shape[1], OFFSETS_AT_ONCE):
            part = np.s_[:, start : start + OFFSETS_AT_ONCE]
            offsets = self._run("offset", entries, ids[part], values[part], offsets)
        return offsets

    def _run(self, kind: Any, entries: list[Entry], *inputs: Any, reach: Reach = _NO_PAGES) -> Any:
        rows, width = inputs[0].shape[:2]
        program = Program(kind, rows, width, isinstance(inputs[-1], Pictures), reach)
        tables = [self._tables.of(entries, width, reach)] if reach.listed else []
        return self._launch(program, entries, *tables, *inputs)

    def _launch(self, program: Program, entries: list[Entry], *inputs: Any) -> Any:
        if program not in self._programs:
            self.compile([program])
        places = np.array([(entry.slot, entry.start, entry.length) for entry in entries], np.int32).T
        options = RowOptions.of([entry.sequence.options if entry.sequence else _IDLE for entry in entries])
        # A stop id that ends a prompt must not rest the row that feeds it.
        options.ignore_eos[[bool(x.sequence and x.start < len(x.sequence.prompt)) for x in entries]] = True
        # The state is donated. If a call fails it stays unset, and the next step starts from a fresh one.
        state, self._state = self._state or allocate(self._shapes), None
        result, self._state = self._programs[program](self._weights, state, places, options, *inputs)
        return jax.copy_to_host_async(result) if isinstance(result, Sampled | Candidates) else result

    def _by_id(self, rows: int, dtype: Any) -> Any:
        return self._empty((rows, self._model.spec.vocab_size), dtype, "vocab")

    def _empty(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        return placeholder(shape, dtype, sharding_for(self._model.backend.mesh, shape, axes))


def _some_moves(pairs: list[tuple[int, int]], start: int, padding: int) -> np.ndarray:
    some = pairs[start : start + COPIES_AT_ONCE]
    return np.array(some + [(padding, padding)] * (COPIES_AT_ONCE - len(some)), np.int32)


def _tokens(entries: list[Entry], width: int, ahead: int = 0) -> np.ndarray:
    """Those that the host knows."""
    tokens = np.full((len(entries), width), NO_TOKEN, np.int32)
    for row, entry in zip(tokens, entries, strict=True):
        if entry.sequence:
            known = entry.sequence.known_tokens(entry.start + ahead, entry.length)
            row[: len(known)] = np.maximum(known, 0)  # any id will do under a picture
    return tokens
