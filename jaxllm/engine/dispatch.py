"""Turning a planned step into work on the devices: for the model, its draft and its vision tower."""

from collections.abc import Callable
from dataclasses import replace

import jax

from jaxllm.devices.cache_size import Frames
from jaxllm.engine.placement import Placement
from jaxllm.engine.runner import OFFSETS_AT_ONCE, Library, Program, Results, Runner
from jaxllm.engine.scheduler import Step
from jaxllm.engine.speculation import look_up
from jaxllm.engine.step_shapes import Shape, StepShapes, bounds_up_to
from jaxllm.engine.steps import Vocabulary
from jaxllm.engine.vision import ImageEncoder
from jaxllm.requests.prepare import RequestBuilder

_LONGEST_DEFAULT_CHECK = 8192  # tokens; to try a user's module on a whole context would take gigabytes


class Dispatcher:
    def __init__(
        self, placement: Placement, builder: RequestBuilder, image_encoder: ImageEncoder, guesses: int, library: Library
    ) -> None:
        """`guesses` is how many a step checks. They come from the placement's second model, or else by lookup."""
        self.placement = placement
        (model, *drafts), cache = placement.models, placement.cache
        self.groups = cache.groups
        self.speculates = guesses > 0
        self.budgets = {builder.sight.image_tokens, builder.sight.frame_tokens} if builder.sight else set()
        self.shapes = StepShapes.of(placement.models, cache, guesses, max(self.budgets, default=0))
        size = builder.tokenizer.vocab_size if builder.tokenizer else model.spec.vocab_size
        vocabulary = Vocabulary(size, builder.defaults.suppressed_ids, builder.defaults.stop_ids)
        checked = placement.given.max_length or min(cache.max_length, _LONGEST_DEFAULT_CHECK)
        self._runner, self._image_encoder = Runner(model, cache.slots, checked, vocabulary, library), image_encoder
        # A draft never rests at a stop id, which may be a wrong guess.
        unstopped = replace(vocabulary, stop=frozenset())
        self._drafters = [Runner(draft, cache.slots, checked, unstopped, library, earlier=[model]) for draft in drafts]
        self._decodes: list[Program] = []  # that have been compiled
        self.resize(cache.modest_frames)

    @property
    def has_cache(self) -> bool:
        """A program that fails takes the cache with it, since the cache is donated."""
        return all(runner.has_state for runner in (self._runner, *self._drafters))

    def resize(self, frames: Frames) -> None:
        for runner in (self._runner, *self._drafters):
            runner.resize(frames)

    def compile_text(self, longest_prompt: int, longest: int, at_once: int, *, scoring: bool) -> None:
        """Compiles the steps for up to `at_once` sequences, of which none grows beyond `longest`."""
        shapes = self.shapes
        short = shapes.prefills[0]
        needed = [x for x in shapes.prefills if x.width <= short.width or x.suits(longest_prompt)]
        prefills = [x for shape in needed if shape.rows == 1 or at_once > 1 for x in self._prefills(shape, longest)]
        shared = [*prefills, *(Program("first_token", program.rows) for program in prefills)]
        most_rows = shapes.decode_rows_for(min(at_once, shapes.decode_rows[-1]))
        decodes = self._decodes = [
            Program("decode", self.groups * rows, shapes.stride_for(rows), reach=shapes.decode_reach(rows, pages))
            for rows in shapes.decode_rows
            for pages in map(shapes.pages_in, bounds_up_to(rows * longest))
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
        forks = [Program("copy_pages"), Program("fork")]
        programs = [*forks, *(program._replace(kind="feed", width=1) for program in self._decodes)]
        for rows in {program.rows for program in self._decodes}:
            programs += [Program("offset", rows, OFFSETS_AT_ONCE), Program("choose", rows), Program("rank", rows)]
        self._runner.compile(programs)
        for drafter in self._drafters:
            drafter.compile(forks)

    def compile_tower(self, budgets: set[int]) -> None:
        self._image_encoder.compile(budgets, self.groups, self.shapes.picture_width)

    def compile_pictures(self, longest: int, *, scoring: bool) -> None:
        prefills = self._prefills(Shape(1, self.shapes.picture_width), longest)
        scores = [Program("score", self.groups, self.shapes.picture_width)] * scoring
        self._runner.compile([*(program._replace(pictures=True) for program in prefills), *scores])
        for drafter in self._drafters:  # which sees only text
            drafter.compile(prefills)

    def make_copies(self, step: Step) -> None:
        for runner in (self._runner, *self._drafters):
            runner.copy(step.copies)

    def dispatch(self, step: Step, catch_up: Callable[[], None]) -> Results:
        """Follows `make_copies`. A steered step calls `catch_up` to read all earlier results, once it is queued."""
        if step.prefill:
            return self._prefill(step)
        if step.steered:
            for drafter in self._drafters:  # only to keep its cache whole, for a later sequence to go on from
                drafter.decode(step._replace(width=self.shapes.stride))
            hidden = self._runner.feed(step)
            catch_up()
            return self._runner.choose(step, hidden)
        if not self.speculates:
            return self._runner.decode(step)
        if any(guesses := self._guesses(step)) or self._drafters:
            return self._runner.verify(step, guesses)
        entries = [entry._replace(length=min(entry.length, 1)) for entry in step.entries]
        return self._runner.decode(step._replace(entries=entries, width=1))

    def _prefills(self, shape: Shape, longest: int) -> list[Program]:
        reaches = dict.fromkeys(self.shapes.prefill_reach(shape.rows, bound) for bound in bounds_up_to(longest))
        return [Program("prefill", self.groups * shape.rows, shape.width, reach=reach) for reach in reaches]

    def _prefill(self, step: Step) -> Results:
        shape = Shape(len(step.entries) // self.groups, step.width)
        for drafter in self._drafters:
            drafter.prefill(step, scoring=False)
        own = (x.sequence.pictures_in(x.start, x.length) if x.sequence else [] for x in step.entries)
        placed = [(row, *picture) for row, pictures in enumerate(own) for picture in pictures]
        # Only the program with pictures has their width.
        seeing = placed or shape not in self.shapes.prefills
        pictures = self._image_encoder.see(placed, len(step.entries), step.width) if seeing else None
        return self._runner.prefill(step, pictures, scoring=True)

    def _guesses(self, step: Step) -> list[list[int]]:
        if not self._drafters:
            return [look_up(entry.sequence.ids, entry.length - 1) if entry.sequence else [] for entry in step.entries]
        # The draft's last step only fills its cache, in case every guess is right.
        drafted = jax.device_get(self._drafters[0].decode(step).sampled).tokens.tolist()
        return [row[: max(entry.length - 1, 0)] for row, entry in zip(drafted, step.entries, strict=True)]
