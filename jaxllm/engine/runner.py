"""The engine's side of the devices: its state there, and the compiled programs that advance it."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax.stages import Compiled, Lowered, Traced
from jaxtyping import Array

from jaxllm.devices.cache_size import Frames
from jaxllm.devices.mesh_rules import batch_groups
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import sharding_for
from jaxllm.engine import penalties, programs, sampling
from jaxllm.engine.batch import BatchLayout
from jaxllm.engine.buckets import Bucket
from jaxllm.engine.penalties import PenaltyState, PenaltyTracker
from jaxllm.engine.sampling import RowOptions, Vocabulary
from jaxllm.kernels.fallback import compile_with_fallback
from jaxllm.model.cache import allocate, placeholder, pool_shapes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.positionwise import check_positionwise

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
        """What it consumes and gives back: a model's pools, or the penalties."""
        if self.kind in ("forward", "copy_pages"):
            return self.model
        return _PENALTIES if self.kind in ("adjust", "rank", "reset") else None


# Compiled programs hold no weights, so runners of the same structure and shapes can share them.
ProgramCache = dict[Hashable, Compiled]


class Runner:
    def __init__(
        self,
        models: Sequence[Decoder],
        largest: Bucket,
        slots: int,
        vocabulary: Vocabulary,
        checked_length: int,
        cache: ProgramCache,
    ) -> None:
        """`slots` is for each group of devices. A user's modules are tried on a row of `checked_length`."""
        self._models, self._largest, self._vocabulary, self._cache = models, largest, vocabulary, cache
        self._checked_length, self._backend = checked_length, models[0].backend
        self.groups = batch_groups(self._backend.mesh.shape)
        # Flattened once: doing it on every call costs as much as a small model's step.
        self._flat = [jax.tree.flatten(model) for model in models]
        self._signatures = [(tree, *((x.shape, x.dtype, x.sharding) for x in leaves)) for leaves, tree in self._flat]
        # The scheduler numbers the draft's pools and kinds of pages after the model's.
        layouts = [page_layout(model.spec) for model in models]
        self.pools = [list(x) for x in _numbered(layout.pools for layout in layouts)]
        self._kinds = _numbered(layout.kinds for layout in layouts)
        self._layouts: dict[Program, BatchLayout] = {}
        self._by_slot = (self.groups, slots, models[0].spec.vocab_size)
        self._slot_tokens = self._empty(self._by_slot[:2], jnp.int32, "batch", None)
        self.last_tokens: Array | None = None  # that each slot sampled, which the next step feeds

    def resize(self, frames: Frames) -> None:
        """Frees the state. The next step has an empty cache of this size, and programs for that."""
        self._frames = [tuple(self.groups * int(frames[pool]) for pool in own) for own in self.pools]
        self._shapes: dict[Any, Any] = dict(enumerate(map(pool_shapes, self._models, self._frames)))
        by_id = (self._empty(self._by_slot, x, "batch", None, "vocab") for x in (jnp.int32, jnp.float32))
        self._shapes[_PENALTIES] = PenaltyState(*by_id)
        self._states: dict[Any, Any] = {}
        self._programs: dict[Program, Compiled] = {}
        self.penalties = PenaltyTracker(self._by_slot, self._largest.row_width)

    @property
    def has_state(self) -> bool:
        """A program that fails takes its state with it, since that is donated."""
        return all(state is not None for state in self._states.values())

    def layout(self, program: Program) -> BatchLayout:
        if program not in self._layouts:
            self._layouts[program] = BatchLayout(program.size, self._kinds[program.model], self._backend.page_size)
        return self._layouts[program]

    def compile(self, wanted: Iterable[Program]) -> None:
        """Compiles those that are new, side by side, and allocates the state."""
        keys = {program: self._key(program) for program in wanted if program not in self._programs}
        new = {key: partial(self._lower, program) for program, key in keys.items() if key not in self._cache}
        self._cache |= {key: x.compiled for key, x in compile_with_fallback(self._backend, new).items()}
        if self.last_tokens is None:
            self.last_tokens = allocate(self._slot_tokens)
        for program, key in keys.items():
            if program.state is not None and program.state not in self._states:
                self._states[program.state] = allocate(self._shapes[program.state])
            self._programs[program] = self._cache[key]

    def run(self, program: Program, *inputs: Any) -> Any:
        """Queues it, and returns at once."""
        if program not in self._programs:
            self.compile([program])
        weights = self._flat[program.model][0] if program.reads_weights else []
        if program.state is None:
            return self._programs[program](weights, None, *inputs)[0]
        state, self._states[program.state] = self._states[program.state], None
        result, self._states[program.state] = self._programs[program](weights, state, *inputs)
        return result

    def trace(self, program: Program) -> Traced:
        function, inputs, result = self._definition(program)
        weights, tree = self._flat[program.model] if program.reads_weights else ([], None)
        state = self._shapes.get(program.state)

        def run(weights: list[Array], state: Any, *inputs: Any) -> tuple[Any, Any]:
            model: list[Any] = [jax.tree.unflatten(tree, weights)] if tree else []
            outputs = function(*model, state, *inputs) if state else (function(*model, *inputs), None)
            if program.kind == "forward":
                check_positionwise(model[0], self._checked_length)
            return outputs

        run.__name__ = program.kind  # which a profile shows
        shardings = jax.tree.map(lambda x: x.sharding, (result, state))
        options = dict(self._backend.decode_options + self._backend.engine_only_options)
        jitted = jax.jit(run, donate_argnums=1, out_shardings=shardings, compiler_options=options)
        return jitted.trace(weights, state, *inputs)

    def _definition(self, program: Program) -> tuple[Callable[..., Any], list[Any], Any]:
        """The function, its inputs after the model and the state, and where its result is to lie."""
        model, groups, size = self._models[program.model], self.groups, program.size
        hidden = self._empty((groups, self._largest.tokens, model.spec.dim), model.dtype, "batch", None, None)
        readable = self._empty((), jnp.int32)  # by every host
        if program.kind == "forward":
            layout, images = self.layout(program), None
            if size.has_images:
                embeddings = self._empty((groups, size.tokens, model.spec.dim), model.dtype)
                images = Pictures(embeddings, self._empty((groups, size.tokens), jnp.int32))
            inputs = [self._empty((groups, layout.size), jnp.int32, "batch", None), self._slot_tokens, images]
            return partial(programs.forward, layout=layout, most_tokens=self._largest.tokens), inputs, hidden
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

    def _lower(self, program: Program) -> Lowered:
        return self.trace(program).lower()

    def _by_group(self, x: Any) -> Any:
        return self._empty(x.shape, x.dtype, "batch", *[None] * (x.ndim - 1))

    def _empty(self, shape: tuple[int, ...], dtype: Any, *axes: str | None) -> Any:
        return placeholder(shape, dtype, sharding_for(self._backend.mesh, shape, axes))


def _numbered(lists: Iterable[list[Any]]) -> list[dict[int, Any]]:
    """Each list's items, by a number that goes on from one list to the next."""
    numbered = list[dict[int, Any]]()
    for own in lists:
        numbered.append(dict(enumerate(own, sum(map(len, numbered)))))
    return numbered
