"""The engine's side of the devices: its state there, and the compiled programs that advance it."""

import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered, Traced
from jaxtyping import Array

from jaxllm.devices.cache_size import Frames
from jaxllm.devices.mesh_rules import batch_groups
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.engine import penalties, programs, sampling
from jaxllm.engine.batch import BatchLayout
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.compiler import Compiler, has_failed, wait_for
from jaxllm.engine.penalties import PenaltyState, PenaltyTracker
from jaxllm.engine.sampling import RowOptions, Vocabulary
from jaxllm.kernels import native
from jaxllm.kernels.backend import Backend, CompilerOptions
from jaxllm.kernels.choose import step_options
from jaxllm.model.cache import allocate, placeholder, pool_shapes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.positionwise import check_positionwise, edited_parts

COPIES_AT_ONCE = 64
Kind = Literal["forward", "copy_pages", "head", "final_norm", "sample", "score", "adjust", "rank", "reset"]
_PENALTIES = "penalties"


class Program(NamedTuple):
    kind: Kind
    size: Any = 0  # the bucket of a forward pass, or else the rows of each group
    model: int = 0  # 1 for the draft

    @property
    def reads_weights(self) -> bool:
        return self.kind in ("forward", "copy_pages", "head", "final_norm")

    @property
    def state(self) -> int | str | None:
        """What it consumes and gives back: a model's pools and output, or the penalties."""
        if self.kind in ("forward", "copy_pages"):
            return self.model
        return _PENALTIES if self.kind in ("adjust", "rank", "reset") else None


class Definition(NamedTuple):
    """A program's function and shapes. It holds no array, so it keeps no memory while it waits to be compiled."""

    name: str
    backend: Backend
    model_tree: Any
    weights: list[Any]
    state: Any
    function: Callable[..., Any]
    inputs: list[Any]
    result: Any
    options: CompilerOptions
    checked_length: int  # of the row on which a user's modules are tried, or 0

    def trace(self) -> Traced:
        def run(weights: list[Array], state: Any, *inputs: Any) -> tuple[Any, Any]:
            model: list[Any] = [jax.tree.unflatten(self.model_tree, weights)] if self.model_tree else []
            outputs = self.function(*model, state, *inputs) if state else (self.function(*model, *inputs), None)
            if self.checked_length:
                check_positionwise(model[0], self.checked_length)
            return outputs

        run.__name__ = self.name  # which a profile shows
        shardings = jax.tree.map(lambda x: x.sharding, (self.result, self.state))
        jitted = jax.jit(run, donate_argnums=1, out_shardings=shardings, compiler_options=dict(self.options))
        return jitted.trace(self.weights, self.state, *self.inputs)

    def lower(self) -> Lowered:
        with on_mesh(self.backend.mesh):
            return self.trace().lower()


class Runner:
    def __init__(
        self,
        models: Sequence[Decoder],
        largest: Bucket,
        slots: int,
        vocabulary: Vocabulary,
        checked_length: int,
        compiler: Compiler,
    ) -> None:
        """`slots` is for each group of devices. A user's modules are tried on a row of `checked_length`."""
        self._models, self._largest, self._vocabulary, self._compiler = models, largest, vocabulary, compiler
        self._checked_length, self._backend = checked_length, models[0].backend
        self.groups = batch_groups(self._backend.mesh.shape)
        # Flattened once: doing it on every call costs as much as a small model's step.
        self._flat = [jax.tree.flatten(model) for model in models]
        self._signatures = [(tree, *map(_without_values, leaves)) for leaves, tree in self._flat]
        # The scheduler numbers the draft's pools and kinds of pages after the model's.
        layouts = [page_layout(model.spec) for model in models]
        self.pools = [list(x) for x in _numbered(layout.pools for layout in layouts)]
        self._kinds = _numbered(layout.kinds for layout in layouts)
        self._layouts: dict[Program, BatchLayout] = {}
        self._by_slot = (self.groups, slots, models[0].spec.vocab_size)
        self._slot_tokens = self._empty(self._by_slot[:2], jnp.int32, "batch", None)
        self.last_tokens: Array | None = None  # that each slot sampled, which the next step feeds
        self.waited_seconds = 0.0  # for the compiler

    def resize(self, frames: Frames) -> None:
        """Frees the state. The next step has an empty cache of this size, and programs for that."""
        self._frames = [tuple(self.groups * int(frames[pool]) for pool in own) for own in self.pools]
        self._shapes: dict[Any, Any] = {}
        for number, (model, own) in enumerate(zip(self._models, self._frames, strict=True)):
            hidden = self._empty((self.groups, self._largest.tokens, model.spec.dim), model.dtype, "batch", None, None)
            self._shapes[number] = programs.ModelState(pool_shapes(model, own), hidden)
        by_id = (self._empty(self._by_slot, x, "batch", None, "vocab") for x in (jnp.int32, jnp.float32))
        self._shapes[_PENALTIES] = PenaltyState(*by_id)
        self._states: dict[Any, Any] = {}
        self._programs: dict[Program, Future[Compiled]] = {}
        self.penalties = PenaltyTracker(self._by_slot, self._largest.row_width)

    @property
    def has_state(self) -> bool:
        """A program that fails takes its state with it, since that is donated."""
        return all(state is not None for state in self._states.values())

    def hidden(self, model: int) -> Array:
        """The output of that model's latest forward pass, until its next."""
        return self._states[model].hidden

    def layout(self, program: Program) -> BatchLayout:
        if program not in self._layouts:
            self._layouts[program] = BatchLayout(program.size, self._kinds[program.model], self._backend.page_size)
        return self._layouts[program]

    def compile(self, wanted: Iterable[Program]) -> None:
        """Begins to compile those that are new or have failed, in order, and meanwhile allocates the state."""
        new = [program for program in dict.fromkeys(wanted) if not self._is_submitted(program)]
        lowerings = {self._key(program): self.definition(program).lower for program in new}
        self._programs |= zip(new, self._compiler.submit(self._backend, lowerings), strict=True)
        if self.last_tokens is None:
            self.last_tokens = allocate(self._slot_tokens)
        zeros = native.zeros if self._backend.products == "native" else jnp.zeros
        for state in dict.fromkeys(program.state for program in new):
            if state is not None and state not in self._states:
                self._states[state] = allocate(self._shapes[state], zeros)

    def _is_submitted(self, program: Program) -> bool:
        return program in self._programs and not has_failed(self._programs[program])

    def is_compiled(self, program: Program) -> bool:
        return program in self._programs and self._programs[program].done() and self._is_submitted(program)

    @property
    def num_compiling(self) -> int:
        return sum(not future.done() for future in list(self._programs.values()))

    def compiled(self, program: Program) -> Compiled:
        """Waits for it."""
        if self.is_compiled(program):
            return self._programs[program].result()
        start = time.perf_counter()
        try:
            self.compile([program])
            return wait_for(self._programs[program])
        finally:
            self.waited_seconds += time.perf_counter() - start

    def run(self, program: Program, *inputs: Any) -> Any:
        """Queues it, and returns at once."""
        compiled = self.compiled(program)
        weights = self._flat[program.model][0] if program.reads_weights else []
        if program.state is None:
            return compiled(weights, None, *inputs)[0]
        state, self._states[program.state] = self._states[program.state], None
        result, self._states[program.state] = compiled(weights, state, *inputs)
        return result

    def definition(self, program: Program) -> Definition:
        tree, *weights = self._signatures[program.model] if program.reads_weights else [None]
        backend, state = self._backend, self._shapes.get(program.state)
        options, checked_length = backend.decode_options + backend.engine_only_options, 0
        if program.kind == "forward":
            model = self._models[program.model]
            # XLA copies the weights of a user's module, which takes all its threads.
            if not any(edited_parts(block, "") for block in model.blocks):
                options += step_options(backend, model.spec, model.storage, program.size.tokens)
            checked_length = self._checked_length
        parts = self._function(program)
        return Definition(program.kind, backend, tree, weights, state, *parts, options, checked_length)

    def _function(self, program: Program) -> tuple[Callable[..., Any], list[Any], Any]:
        """The function, its inputs after the model and the state, and where its result is to lie."""
        model, groups, size = self._models[program.model], self.groups, program.size
        hidden = self._shapes[program.model].hidden
        readable = self._empty((), jnp.int32)  # by every host
        if program.kind == "forward":
            layout, images = self.layout(program), None
            if size.has_images:
                embeddings = self._empty((groups, size.tokens, model.spec.dim), model.dtype)
                images = Pictures(embeddings, self._empty((groups, size.tokens), jnp.int32))
            inputs = [self._empty((groups, layout.size), jnp.int32, "batch", None), self._slot_tokens, images]
            return partial(programs.forward, layout=layout), inputs, readable
        if program.kind == "copy_pages":
            moves = self._empty((groups, len(self.pools[program.model]), COPIES_AT_ONCE, 2), jnp.int32)
            return programs.copy_pages, [moves], None
        vocab_size = model.spec.vocab_size
        if program.kind == "reset":
            by_id = [self._empty((vocab_size,), dtype) for dtype in (jnp.int32, jnp.float32)]
            return penalties.reset, [self._empty((groups,), jnp.int32), *by_id], None
        indices = self._empty((groups, size), jnp.int32, "batch", None)
        logits = self._empty((groups * size, vocab_size), jnp.float32, "batch", "vocab")
        options = self._empty((groups * size, len(RowOptions._fields)), jnp.uint32, "batch", None)
        adjustments = jax.tree.map(self._by_group, self.penalties.empty(size))
        adjusting = [logits, options, adjustments, self._slot_tokens]
        settings: dict[str, Any] = {"vocabulary": self._vocabulary, "backend": self._backend}
        sample, rank = partial(sampling.sample, **settings), partial(penalties.rank, **settings)
        definitions: dict[str, tuple[Callable[..., Any], list[Any], Any]] = {
            "head": (programs.head, [hidden, indices], logits),
            "final_norm": (programs.final_norm, [hidden, indices], readable),
            "sample": (sample, [logits, logits, options, self._slot_tokens], (readable, self._slot_tokens)),
            "score": (partial(sampling.score, backend=self._backend), [logits, options], readable),
            "adjust": (penalties.adjust, adjusting, logits),
            "rank": (rank, adjusting, readable),
        }
        return definitions[program.kind]

    def _key(self, program: Program) -> Hashable:
        signature = self._signatures[program.model] if program.reads_weights else None
        return program, signature, self._frames[program.state] if isinstance(program.state, int) else None

    def _by_group(self, x: Any) -> Any:
        return self._empty(x.shape, x.dtype, "batch", *[None] * (x.ndim - 1))

    def _empty(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        return placeholder(shape, dtype, sharding_for(self._backend.mesh, shape, axes))


def _without_values(array: Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(
        array.shape, array.dtype, sharding=array.sharding, weak_type=jax.typeof(array).weak_type
    )


def _numbered(lists: Iterable[list[Any]]) -> list[dict[int, Any]]:
    """Each list's items, by a number that goes on from one list to the next."""
    numbered = list[dict[int, Any]]()
    for own in lists:
        numbered.append(dict(enumerate(own, sum(map(len, numbered)))))
    return numbered
