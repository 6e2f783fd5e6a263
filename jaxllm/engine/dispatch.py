"""Turning a planned step into work on the devices: for the model, its draft and its vision tower."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Array

from jaxllm.engine.buckets import Bucket, Buckets
from jaxllm.engine.compiler import Compiler
from jaxllm.engine.demand import Demand
from jaxllm.engine.pages import FrameCopy
from jaxllm.engine.placement import Placement
from jaxllm.engine.runner import COPIES_AT_ONCE, Kind, Program, Runner
from jaxllm.engine.sampling import RowOptions, Vocabulary
from jaxllm.engine.scheduler import LogitsRow, Step, TokenChunk
from jaxllm.engine.sequence import Sequence
from jaxllm.engine.speculation import look_up
from jaxllm.engine.vision import ImageEncoder
from jaxllm.requests.prepare import RequestBuilder

_LONGEST_DEFAULT_CHECK = 8192  # tokens; to try a user's module on a whole context would take gigabytes
_DRAFT = 1
Chunks = list[list[TokenChunk]]  # by group of devices


class Readout(NamedTuple):
    """What one program gives for some rows of a step. It is not ready until it is read."""

    kind: Kind
    rows: list[LogitsRow | None]  # None for padding
    arrays: Any


class Launched(NamedTuple):
    chunks: list[TokenChunk]  # with their draft tokens
    readouts: list[Readout]
    done: Array  # something to wait for, if there is no readout


class Dispatcher:
    def __init__(
        self,
        placement: Placement,
        builder: RequestBuilder,
        image_encoder: ImageEncoder,
        draft_tokens: int,
        compiler: Compiler,
    ) -> None:
        """Draft tokens come from the placement's second model, or else by lookup."""
        self.placement, self.draft_tokens, self._image_encoder = placement, draft_tokens, image_encoder
        models, cache = placement.models, placement.cache
        self.budgets = {builder.sight.image_tokens, builder.sight.frame_tokens} if builder.sight else set()
        self.buckets = Buckets.of(models, cache, draft_tokens, max(self.budgets, default=0))
        size = builder.tokenizer.vocab_size if builder.tokenizer else models[0].spec.vocab_size
        vocabulary = Vocabulary(size, builder.defaults.suppressed_ids)
        checked = placement.given.max_length or min(cache.max_length, _LONGEST_DEFAULT_CHECK)
        self.runner = Runner(models, self.buckets.all[-1], cache.group_slots, vocabulary, checked, compiler)
        self._sampler_buckets = models[0].backend.sampler_buckets
        self._scored_rows = models[0].backend.scored_rows
        self.runner.resize(cache.modest_frames)
        self._is_serving = False

    def compile(self, demand: Demand, first: Step | None = None) -> None:
        """Begins with the programs of the `first` step, and returns. Without one, it waits for all."""
        programs = self._programs_for(demand)
        if first:
            rows = max(sum(chunk.samples for chunk in own) for own in first.chunks)
            self.runner.compile(self._programs_of(next(self.buckets_for(first.chunks)), rows) + programs)
        else:
            self._compile_and_wait(programs, programs)

    def start_serving(self, demand: Demand) -> None:
        """Waits for the largest bucket, which stands in for the others until they are compiled.

        A script's steps wait for their own programs instead, so that its rounding does not depend on the clock.
        """
        largest = [bucket for bucket in self.buckets.all if not bucket.has_images][-1]
        self._compile_and_wait(self._programs_of(largest, 1), self._programs_for(demand))
        self._is_serving = True

    def _compile_and_wait(self, awaited: list[Program], others: list[Program]) -> None:
        self.runner.compile(awaited + others)
        for program in awaited:
            self.runner.compiled(program)

    def _programs_for(self, demand: Demand) -> list[Program]:
        """All that the requests can need, from the smallest up."""
        sequences, width = min(demand.sequences, self.placement.cache.group_slots), 1 + self.draft_tokens
        tokens = sequences * max(demand.longest_prompt, width)
        listed = sequences * self.buckets.pages_in(demand.longest)
        has_images = "images" in demand.needs and bool(self.budgets)
        most = Bucket(tokens, sequences, 2 * sequences, demand.longest, listed, has_images)
        rows = sorted({self._sampler_bucket(count) for count in range(1, sequences * width + 1)})
        models = range(len(self.placement.models))
        buckets = self.buckets.needed_for(most)
        programs = self._programs_of(buckets[0], rows[0])
        programs += [_forward(bucket, model) for bucket in buckets[1:] for model in models]
        programs += [Program("head", size, model) for size in rows for model in models]
        kinds: list[Any] = ["sample", *sorted(demand.needs & {"adjust", "rank"})]
        programs += [Program(kind, size) for kind in kinds for size in rows]
        further = {
            "adjust": [Program("reset")],
            "forks": [Program("copy_pages", model=model) for model in models],
            "score": [Program("head", self._scored_rows), Program("score", self._scored_rows)],
            "final_norm": [Program("final_norm", self._scored_rows)],
        }
        return programs + [x for need, own in further.items() if need in demand.needs for x in own]

    def _programs_of(self, bucket: Bucket, rows: int) -> list[Program]:
        """Those of one step of plain text."""
        models, size = range(len(self.placement.models)), self._sampler_bucket(rows)
        by_model = [(_forward(bucket, model), Program("head", size, model)) for model in models]
        return [*chain(*by_model), Program("sample", size)]

    def compile_tower(self, budgets: set[int]) -> None:
        self._image_encoder.compile(budgets, self.runner.groups, self.buckets.all[-1].tokens)

    def copy_pages(self, copies: list[list[FrameCopy]]) -> None:
        for model, pools in enumerate(self.runner.pools) if any(copies) else ():
            lists = [[x[1:] for x in of_group if x.pool == pool] for of_group in copies for pool in pools]
            for start in range(0, max(map(len, lists)), COPIES_AT_ONCE):
                moves = np.full((len(lists), COPIES_AT_ONCE, 2), -1, np.int32)
                for row, pairs in zip(moves, lists, strict=True):
                    row[: len(pairs[start:])] = np.reshape(pairs[start : start + COPIES_AT_ONCE], (-1, 2))
                self.runner.run(Program("copy_pages", model=model), moves.reshape(len(copies), -1, *moves.shape[1:]))

    def dispatch(self, step: Step, catch_up: Callable[[], None]) -> Launched:
        """Follows `copy_pages`. If a mask depends on earlier results, `catch_up` reads them while the layers run."""
        chunks = self._with_drafts(step.chunks) if self.draft_tokens else step.chunks
        done, listed = self._run_layers(chunks), [chunk for own in chunks for chunk in own]
        if any(chunk.samples and chunk.sequence.waits_for_host for chunk in listed):
            catch_up()
        return Launched(listed, list(self._readouts(chunks)), done)

    def _with_drafts(self, groups: Chunks) -> Chunks:
        drafts = self._drafted(groups) if len(self.placement.models) > 1 else None

        def with_drafts(chunk: TokenChunk) -> TokenChunk:
            own = look_up(chunk.sequence.ids, chunk.length - 1) if drafts is None else drafts[chunk.sequence]
            return chunk._replace(length=1 + len(own), drafts=tuple(own))

        return [[x if x.is_prompt or x.length == 1 else with_drafts(x) for x in own] for own in groups]

    def _drafted(self, groups: Chunks) -> dict[Sequence, list[int]]:
        """The draft decodes one token at a time. Its last pass only fills its cache, in case all are accepted."""
        readouts = list[Readout]()

        def one_token(chunk: TokenChunk, ahead: int) -> TokenChunk:
            if chunk.is_prompt:
                return chunk._replace(samples=False)
            return chunk._replace(start=chunk.start + ahead, length=1, samples=ahead + 1 < chunk.length)

        for ahead in range(1 + self.draft_tokens):
            fed = [[one_token(x, ahead) for x in own if ahead < (1 if x.is_prompt else x.length)] for own in groups]
            if any(fed):
                self._run_layers(fed, _DRAFT)
                readouts += self._readouts(fed, _DRAFT)
        drafts = defaultdict(list)
        for _, rows, sampled in readouts:
            for row, token in zip(rows, np.asarray(sampled.tokens).tolist(), strict=True):
                if row:
                    drafts[row.chunk.sequence].append(token)
        return drafts

    def _run_layers(self, groups: Chunks, model: int = 0) -> Array:
        placed = [
            (group, index + at, picture)
            for group, own in enumerate(groups)
            for chunk, index in _with_indices(own)
            for at, picture in chunk.sequence.pictures_in(chunk.start, chunk.length)
        ]
        program = self._chosen(_forward(x, model) for x in self.buckets_for(groups, has_images=bool(placed)))
        bucket = program.size
        images = self._image_encoder.see(placed, len(groups), bucket.tokens) if bucket.has_images else None
        return self.runner.run(program, self.runner.layout(program).pack(groups), self.runner.last_tokens, images)

    def buckets_for(self, groups: Chunks, *, has_images: bool = False) -> Iterator[Bucket]:
        """Those that hold the step, the cheapest first."""
        chunks = [chunk for own in groups for chunk in own]
        needed = Bucket(
            tokens=max(sum(chunk.length for chunk in own) for own in groups),
            rows=max(sum(not chunk.is_prompt for chunk in own) for own in groups),
            tiles=any(chunk.is_prompt for chunk in chunks),
            longest=max(chunk.end for chunk in chunks),
            listed=max(sum(self.buckets.pages_in(chunk.end) for chunk in own) for own in groups),
            has_images=has_images,
        )

        def tiles_in(bucket: Bucket) -> int:
            return max(sum(len(bucket.tile_starts(x.start, x.length)) for x in own if x.is_prompt) for own in groups)

        return (x for x in self.buckets.all if x.holds(needed) and tiles_in(x) <= x.tiles)

    def _chosen(self, suited: Iterator[Program]) -> Program:
        """The first, unless a server has compiled a later one and not yet that."""
        best = next(suited)
        if not self._is_serving or self.runner.is_compiled(best) or not self.runner.num_compiling:
            return best
        return next(filter(self.runner.is_compiled, suited), best)

    def _readouts(self, groups: Chunks, model: int = 0) -> Iterator[Readout]:
        wanted: dict[Any, list[list[LogitsRow]]] = defaultdict(lambda: [[] for _ in groups])
        for group, own in enumerate(groups):
            for chunk, index in _with_indices(own):
                for kind, positions in chunk.outputs(is_draft=model == _DRAFT):
                    wanted[kind][group] += (LogitsRow(chunk, at, index + at - chunk.start) for at in positions)
        for kind, by_group in sorted(wanted.items(), key=lambda pair: pair[0] != "score"):  # a reply may end at once
            while most := max(map(len, by_group)):
                size = self._scored_rows
                if kind in ("sample", "rank"):
                    size = self._chosen(Program(kind, self._sampler_bucket(count)) for count in (most, 1)).size
                rows = [row for own in by_group for row in (own[:size] + [None] * size)[:size]]
                yield Readout(kind, rows, jax.copy_to_host_async(self._run_on(kind, rows, model)))
                by_group = [own[size:] for own in by_group]

    def _run_on(self, kind: Kind, rows: list[LogitsRow | None], model: int) -> Any:
        runner, size = self.runner, len(rows) // self.runner.groups
        hidden = runner.hidden(model)
        indices = np.array([row.place if row else hidden.shape[1] for row in rows], np.int32).reshape(-1, size)
        if kind == "final_norm":
            return runner.run(Program(kind, size), hidden, indices)
        scores = logits = runner.run(Program("head", size, model), hidden, indices)
        options = RowOptions.packed([row and row.record(scoring=kind == "score") for row in rows])
        if kind == "score":
            return runner.run(Program(kind, size), logits, options)
        if kind == "rank" or any(row and row.chunk.sequence.adjusts_logits(row.generated) for row in rows):
            adjustments = runner.penalties.adjustments(rows, partial(runner.run, Program("reset")))
            inputs = (logits, options, adjustments, runner.last_tokens)
            if kind == "rank":
                return runner.run(Program(kind, size), *inputs)
            scores = runner.run(Program("adjust", size), *inputs)
        sampled, runner.last_tokens = runner.run(Program(kind, size), logits, scores, options, runner.last_tokens)
        return sampled

    def _sampler_bucket(self, rows: int) -> int:
        return next((size for size in self._sampler_buckets if size >= rows), self._sampler_buckets[-1])


def _forward(bucket: Bucket, model: int) -> Program:
    """A draft sees only text."""
    return Program("forward", bucket._replace(has_images=False) if model else bucket, model)


def _with_indices(chunks: list[TokenChunk]) -> Iterator[tuple[TokenChunk, int]]:
    """Each with the index of its first token in the step's list."""
    index = 0
    for chunk in chunks:
        yield chunk, index
        index += chunk.length
