"""Turning a planned step into work on the devices: for the model, its draft and its vision tower."""

from dataclasses import replace

import jax

from jaxllm.inference.drafting import look_up
from jaxllm.inference.intake import Intake
from jaxllm.inference.placement import Placement
from jaxllm.inference.runner import Program, Results, Runner
from jaxllm.inference.scheduler import Chunks, Step
from jaxllm.inference.seeing import Eyes
from jaxllm.inference.steps import Vocabulary
from jaxllm.mesh_rules import shard_count

# Decode steps in a dispatch. More would save little more of the host's time, and delay requests that join.
STRIDE = 4


class Dispatcher:
    def __init__(self, placement: Placement, intake: Intake, eyes: Eyes, guesses: int) -> None:
        """`guesses` is how many a step checks. They come from the placement's second model, or else by lookup."""
        (model, *drafts), self._slots, max_length, spare_rows, _ = placement
        self.rows, self.reuses = self._slots + (spare_rows or 0), spare_rows is not None
        self.groups = shard_count(model.backend.mesh.shape, "batch", self._slots)
        self.speculates, self.stride = guesses > 0, guesses + 1 if guesses else STRIDE
        self.budgets = {intake.sight.image_tokens, intake.sight.frame_tokens} if intake.sight else set()
        short, long = model.backend.prefill_chunks
        long = long if max_length > long // 2 else short
        self.chunks = Chunks(short, long, max(long, -(-max(self.budgets, default=0) // 128) * 128))
        size = intake.tokenizer.vocab_size if intake.tokenizer else model.spec.vocab_size
        vocabulary = Vocabulary(size, intake.defaults.suppressed_ids, intake.defaults.stop_ids)
        self._runner, self._eyes = Runner(model, self.rows, max_length, vocabulary), eyes
        # A draft never rests at a stop id, which may be a wrong guess.
        self._drafters = [Runner(x, self.rows, max_length, replace(vocabulary, stop=frozenset())) for x in drafts]

    @property
    def local_rings(self) -> list[tuple[int, int]]:
        return [ring for runner in (self._runner, *self._drafters) for ring in runner.local_rings]

    def compile_text(self, longest_prompt: int, *, scoring: bool) -> None:
        widths = sorted({self.chunks.short, self.chunks.width_for(longest_prompt)})
        shared = [*(Program("prefill", self.groups, width) for width in widths), Program("first_token", self.groups)]
        shared += [Program("copy")] if self.reuses else []
        decode = [Program("decode", rows, self.stride) for rows in (self.groups, self._slots)]
        for drafter in self._drafters:
            drafter.compile(decode + shared)
        own = [program._replace(kind="verify") for program in decode] if self.speculates else []
        own += ([] if self._drafters else decode) + shared
        self._runner.compile(own + [Program("score", self.groups, width) for width in widths if scoring])

    def compile_pictures(self, budgets: set[int], *, scoring: bool) -> None:
        shape = (self.groups, self.chunks.pictures)
        self._eyes.compile(budgets, *shape)
        self._runner.compile([Program("prefill", *shape, pictures=True), *[Program("score", *shape)] * scoring])
        for drafter in self._drafters:  # which sees only text
            drafter.compile([Program("prefill", *shape)])

    def dispatch(self, step: Step) -> Results:
        for runner in (self._runner, *self._drafters):
            for copy in step.copies:
                runner.copy(copy)
        if step.prefill:
            return self._prefill(step)
        if not self.speculates:
            return self._runner.decode(step)
        if any(guesses := self._guesses(step)) or self._drafters:
            return self._runner.verify(step, guesses)
        return self._runner.decode(step._replace(entries=[x._replace(length=min(x.length, 1)) for x in step.entries]))

    def _prefill(self, step: Step) -> Results:
        for drafter in self._drafters:
            drafter.prefill(step, scoring=False)
        own = (x.request.pictures_in(x.start, x.length) if x.request else [] for x in step.entries)
        placed = [(row, *picture) for row, pictures in enumerate(own) for picture in pictures]
        # Only the program with pictures has their width.
        seeing = placed or step.width > self.chunks.long
        return self._runner.prefill(
            step, self._eyes.see(placed, len(step.entries), step.width) if seeing else None, scoring=True
        )

    def _guesses(self, step: Step) -> list[list[int]]:
        if not self._drafters:
            return [look_up(entry.request.ids, entry.length - 1) if entry.request else [] for entry in step.entries]
        # The draft's last step only fills its cache, in case every guess is right.
        drafted = jax.device_get(self._drafters[0].decode(step).sampled).tokens.tolist()
        return [row[: max(entry.length - 1, 0)] for row, entry in zip(drafted, step.entries, strict=True)]
