"""Turning a planned step into work on the devices: for the model, its draft and its vision tower."""

from collections.abc import Callable
from dataclasses import replace

import jax

from jaxllm.devices.mesh_rules import shard_count
from jaxllm.engine.placement import Placement
from jaxllm.engine.runner import OFFSETS_AT_ONCE, Library, Program, Results, Runner
from jaxllm.engine.scheduler import Step
from jaxllm.engine.speculation import look_up
from jaxllm.engine.step_shapes import Shape, StepShapes, is_light
from jaxllm.engine.steps import Vocabulary
from jaxllm.engine.vision import ImageEncoder
from jaxllm.kernels.ring import Extent
from jaxllm.requests.prepare import RequestBuilder


class Dispatcher:
    def __init__(
        self, placement: Placement, builder: RequestBuilder, image_encoder: ImageEncoder, guesses: int, library: Library
    ) -> None:
        """`guesses` is how many a step checks. They come from the placement's second model, or else by lookup."""
        self.placement = placement
        (model, *drafts), slots, max_length, spare_rows, _ = placement
        self.rows, self.reuses = slots + (spare_rows or 0), spare_rows is not None
        self.groups = shard_count(model.backend.mesh.shape, "batch", slots)
        self.speculates = guesses > 0
        self.budgets = {builder.sight.image_tokens, builder.sight.frame_tokens} if builder.sight else set()
        largest_picture = max(self.budgets, default=0)
        at_once, light = slots // self.groups, is_light(model, max_length)
        self.shapes = StepShapes.of(model.backend, at_once, max_length, guesses, largest_picture, light=light)
        size = builder.tokenizer.vocab_size if builder.tokenizer else model.spec.vocab_size
        vocabulary = Vocabulary(size, builder.defaults.suppressed_ids, builder.defaults.stop_ids)
        self._runner, self._image_encoder = Runner(model, self.rows, max_length, vocabulary, library), image_encoder
        # A draft never rests at a stop id, which may be a wrong guess.
        unstopped = replace(vocabulary, stop=frozenset())
        self._drafters = [Runner(draft, self.rows, max_length, unstopped, library) for draft in drafts]
        self._decodes: list[Program] = []  # that have been compiled

    @property
    def local_rings(self) -> list[tuple[int, int]]:
        return [ring for runner in (self._runner, *self._drafters) for ring in runner.local_rings]

    @property
    def has_cache(self) -> bool:
        """A program that fails takes the cache with it, since the cache is donated."""
        return all(runner.has_state for runner in (self._runner, *self._drafters))

    def compile_text(self, longest_prompt: int, at_once: int, *, scoring: bool) -> None:
        """Compiles the steps for up to `at_once` prompts."""
        shapes = self.shapes
        short = shapes.prefills[0]
        needed = [x for x in shapes.prefills if x.width <= short.width or x.suits(longest_prompt)]
        prefills = [self._prefill_program(shape) for shape in needed if shape.rows == 1 or at_once > 1]
        shared = [*prefills, *(Program("first_token", program.rows) for program in prefills)]
        shared += [Program("copy")] if self.reuses else []
        shared += [Program("swap")] if shapes.bounds and self.rows > self.groups else []
        most_rows = shapes.decode_rows_for(min(at_once, shapes.decode_rows[-1]))
        decodes = self._decodes = [
            Program("decode", self.groups * rows, shapes.stride_for(rows), extent=shapes.decode_extent(bound))
            for rows in shapes.decode_rows
            for bound in shapes.bounds or [0]
            if rows <= most_rows
        ]
        for drafter in self._drafters:
            drafter.compile(decodes + shared)
        own = decodes
        if self.speculates:
            own = [program._replace(kind="verify") for program in decodes]
            own += [] if self._drafters else [program._replace(width=1) for program in decodes]
        scores = [Program("score", program.rows, program.width) for program in prefills if scoring]
        self._runner.compile(own + shared + scores)

    def compile_steering(self) -> None:
        """Compiles the forks, and the steps in which the host has a say, for the shapes of `compile_text`."""
        programs = [Program("fork"), *(program._replace(kind="feed", width=1) for program in self._decodes)]
        for rows in {program.rows for program in self._decodes}:
            programs += [Program("offset", rows, OFFSETS_AT_ONCE), Program("choose", rows), Program("rank", rows)]
        self._runner.compile(programs)
        for drafter in self._drafters:
            drafter.compile([Program("fork")])

    def compile_pictures(self, budgets: set[int], *, scoring: bool) -> None:
        shape = (self.groups, self.shapes.picture_width)
        self._image_encoder.compile(budgets, *shape)
        self._runner.compile([Program("prefill", *shape, pictures=True), *[Program("score", *shape)] * scoring])
        for drafter in self._drafters:  # which sees only text
            drafter.compile([Program("prefill", *shape)])

    def make_copies(self, step: Step) -> None:
        for runner in (self._runner, *self._drafters):
            for copy in step.copies:
                runner.copy(copy)

    def dispatch(self, step: Step, catch_up: Callable[[], None]) -> Results:
        """Follows `make_copies`. A steered step calls `catch_up` to read all earlier results, once it is queued."""
        if step.prefill:
            return self._prefill(step)
        extent = self.shapes.decode_extent(max(entry.start + entry.length for entry in step.entries))
        if step.steered:
            for drafter in self._drafters:  # only to keep its cache whole, for a later sequence to go on from
                drafter.decode(step._replace(width=self.shapes.stride), extent)
            hidden = self._runner.feed(step, extent)
            catch_up()
            return self._runner.choose(step, hidden)
        if not self.speculates:
            return self._runner.decode(step, extent)
        if any(guesses := self._guesses(step, extent)) or self._drafters:
            return self._runner.verify(step, guesses, extent)
        entries = [entry._replace(length=min(entry.length, 1)) for entry in step.entries]
        return self._runner.decode(step._replace(entries=entries, width=1), extent)

    def _prefill_program(self, shape: Shape) -> Program:
        return Program("prefill", self.groups * shape.rows, shape.width, extent=self.shapes.prefill_extent(shape))

    def _prefill(self, step: Step) -> Results:
        shape = Shape(len(step.entries) // self.groups, step.width)
        extent = self.shapes.prefill_extent(shape)
        for drafter in self._drafters:
            drafter.prefill(step, extent, scoring=False)
        own = (x.sequence.pictures_in(x.start, x.length) if x.sequence else [] for x in step.entries)
        placed = [(row, *picture) for row, pictures in enumerate(own) for picture in pictures]
        # Only the program with pictures has their width.
        seeing = placed or shape not in self.shapes.prefills
        pictures = self._image_encoder.see(placed, len(step.entries), step.width) if seeing else None
        return self._runner.prefill(step, extent, pictures, scoring=True)

    def _guesses(self, step: Step, extent: Extent) -> list[list[int]]:
        if not self._drafters:
            return [look_up(entry.sequence.ids, entry.length - 1) if entry.sequence else [] for entry in step.entries]
        # The draft's last step only fills its cache, in case every guess is right.
        drafted = jax.device_get(self._drafters[0].decode(step, extent).sampled).tokens.tolist()
        return [row[: max(entry.length - 1, 0)] for row, entry in zip(drafted, step.entries, strict=True)]
