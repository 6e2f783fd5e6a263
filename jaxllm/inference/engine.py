"""Continuous batching: requests join and leave a fixed set of slots between steps."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import jax

from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh
from jaxllm.inference.beams import Candidate
from jaxllm.inference.dispatch import Dispatcher
from jaxllm.inference.intake import Intake
from jaxllm.inference.placement import Placement
from jaxllm.inference.prefixes import Rows
from jaxllm.inference.request import Completion, Request, Scored
from jaxllm.inference.runner import Library, Results
from jaxllm.inference.sampling import Candidates, Sampled
from jaxllm.inference.scheduler import Scheduler, Step
from jaxllm.inference.seeing import Eyes
from jaxllm.inference.steps import NO_TOKEN
from jaxllm.text.reply_parser import Delta


@dataclass
class Statistics:
    """Totals so far. A request's first token comes from prefill, so decode does not count it."""

    compile_seconds: float = 0.0
    prefill_steps: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    guessed_tokens: int = 0  # by a draft
    accepted_guesses: int = 0


class Engine:
    """Has no thread of its own: whoever waits for a request calls `step`, which advances all of them."""

    def __init__(self, placement: Placement, intake: Intake, eyes: Eyes, guesses: int, library: Library) -> None:
        self.intake, self.statistics, self._mesh = intake, Statistics(), placement.models[0].backend.mesh
        self.spare_rows = placement.spare_rows
        self._dispatcher = own = Dispatcher(placement, intake, eyes, guesses, library)
        rows = Rows(own.rows, own.groups, own.local_rings, reuse=own.reuses)
        self._scheduler = Scheduler(rows, own.shapes, speculates=own.speculates)
        self._in_flight: deque[tuple[Step, Results]] = deque()
        self._lock = threading.RLock()
        self._compiled = False
        self._steering_is_wanted = False
        self._steering_is_compiled = False
        self._clock = 0.0

    @property
    def slots_in_use(self) -> int:
        return len(self._scheduler.running)

    def add(self, requests: list[Request]) -> None:
        with self._lock:
            # Now, so that a tower that does not load fails no other request.
            if budgets := {picture.budget for request in requests for _, picture in request.pictures}:
                with self._compiling():
                    self._dispatcher.compile_pictures(budgets, scoring=False)
            for request in requests:
                self._steering_is_wanted |= bool(request.steering or request.others)
                self._scheduler.add(request)

    def cancel(self, requests: list[Request]) -> None:
        """Those that wait leave the queue at once, and the others give up their slots at the next step."""
        with self._lock:
            for request in requests:
                request.cancel()
            self._scheduler.drop_cancelled()

    @contextmanager
    def running(self, requests: list[Request]) -> Iterator[None]:
        """Queues the requests. On leaving, any that is unfinished is cancelled and gives up its slot."""
        try:
            self.add(requests)
            yield
        finally:
            for request in requests:
                request.cancel()

    def wait(self, request: Request) -> Completion:
        while not request.done:
            self.step()
        return request.completion()

    def result(self, request: Request) -> Completion | list[Completion]:
        """A list, if the request has an `n`."""
        completions = [self.wait(choice) for choice in request.choices]
        return completions if request.options.n else completions[0]

    def deltas(self, request: Request) -> Iterator[Delta]:
        while True:
            done = request.done  # read first: another thread's step may add the last piece at any time
            while request.unread:
                yield request.unread.popleft()
            if done:
                request.completion()  # raises if it failed
                return
            self.step()

    def compile(self, longest_prompt: int | None = None, at_once: int | None = None, *, serving: bool = False) -> None:
        """Compiles each shape that generating text needs, so that no request waits for the compiler.

        `longest_prompt` and `at_once` leave out the shapes that only longer or more prompts need.
        A server also compiles those for scores, pictures and steering, which others do when they first need them.
        """
        with self._lock:
            if not self._compiled:
                with self._compiling():
                    longest = longest_prompt or self.intake.max_length
                    self._dispatcher.compile_text(longest, at_once or self._dispatcher.rows, scoring=serving)
                    if serving and self._dispatcher.budgets:
                        self._dispatcher.compile_pictures(self._dispatcher.budgets, scoring=True)
                self._compiled = True
            if (serving or self._steering_is_wanted) and not self._steering_is_compiled:
                with self._compiling():
                    self._dispatcher.compile_steering()
                self._steering_is_compiled = True

    def step(self, *, decode: bool = True) -> None:
        """Queues the next steps, then reads the earlier ones, so that the device is busy while the host works.

        With a draft or with beams, each step is read at once, since what the next one feeds depends on it. Without
        `decode`, only prompts advance, which lets a benchmark time the two phases apart.
        """
        with self._lock, on_mesh(self._mesh):
            self.compile()
            try:
                if not self._in_flight:
                    self._clock = time.perf_counter()
                queued = 0
                for step in self._scheduler.plan(decode=decode):
                    results = self._dispatch(step)
                    if results is None:
                        break
                    self._in_flight.append((step, results))
                    queued += 1
                    if self._dispatcher.speculates or results.candidates:
                        self._catch_up()
                self._catch_up(leave=queued)
            except BaseException as error:  # Ctrl-C too: the host and the device may now disagree
                self._abandon(error)
                raise

    def _dispatch(self, step: Step) -> Results | None:
        """Gives None for a prefill that failed and harmed only its own requests."""
        self._dispatcher.make_copies(step)
        try:
            return self._dispatcher.dispatch(step, self._catch_up)
        except Exception as error:
            # Other hosts may have launched the step, and would wait in it for this one.
            if not (step.prefill and self._dispatcher.has_cache) or hosts.count() > 1:
                raise
            for request in self._scheduler.drop_prefill(step):
                request.fail(error)
            return None

    def _catch_up(self, leave: int = 0) -> None:
        """Reads the results of all steps but the latest `leave`."""
        while len(self._in_flight) > leave:
            self._collect()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        with on_mesh(self._mesh):
            yield
        self.statistics.compile_seconds += time.perf_counter() - start

    def _collect(self) -> None:
        (step, results), totals, count = self._in_flight[0], self.statistics, 0
        sampled, scores, candidates = jax.device_get(jax.block_until_ready(results)[:3])
        for row, (_, request, start, length, _) in enumerate(step.entries):
            if not request or request.done:
                continue
            if (search := request.search) and not step.prefill:
                search.offer(request, _candidates(candidates, row, request))
                self._scheduler.follow(search)
                count += 1
                continue
            before = len(request.ids)
            if scores and request.scored:
                request.accept_scores(_listed(scores, row, request)[: min(length, len(request.prompt) - start - 1)])
            # A steered request samples its first token again, in a decode step.
            if sampled and not (step.prefill and request.steering):
                for token in _listed(sampled, row, request):
                    if token.id != NO_TOKEN:
                        request.accept(token)
                    if request.steering and request.steering.is_in_call:  # the rest were sampled without its grammar
                        break
            count += length if step.prefill else len(request.ids) - before
            if self._dispatcher.speculates and not step.prefill:
                request.fed = len(request.ids) - 1  # which rolls the wrong guesses back
                totals.accepted_guesses += max(len(request.ids) - before - 1, 0)
        totals.guessed_tokens += results.guesses
        self._in_flight.popleft()
        started, self._clock = self._clock, time.perf_counter()
        if step.prefill:
            totals.prefill_steps += 1
            totals.prefill_tokens += count
            totals.prefill_seconds += self._clock - started
        elif count:
            totals.decode_tokens += count
            totals.decode_seconds += self._clock - started

    def _abandon(self, error: BaseException) -> None:
        flying = [entry.request for step, _ in self._in_flight for entry in step.entries if entry.request]
        self._in_flight.clear()
        for request in (*flying, *self._scheduler.drop_running()):
            request.fail(error)


def _listed(sampled: Sampled, row: int, request: Request) -> list[Scored]:
    wanted = request.options.logprobs or 0
    tops = zip(
        sampled.top_tokens[row, :, :wanted].tolist(), sampled.top_logprobs[row, :, :wanted].tolist(), strict=True
    )
    others = (dict(zip(*top, strict=True)) for top in tops)
    return list(map(Scored, sampled.tokens[row].tolist(), sampled.logprobs[row].tolist(), others))


def _candidates(ranked: Candidates, row: int, request: Request) -> list[Candidate]:
    wanted = request.options.logprobs or 0
    top = dict(zip(ranked.top_tokens[row, :wanted].tolist(), ranked.top_logprobs[row, :wanted].tolist(), strict=True))
    columns = (ranked.scores[row].tolist(), ranked.tokens[row].tolist(), ranked.logprobs[row].tolist())
    return [Candidate(score, Scored(id_, logprob, top)) for score, id_, logprob in zip(*columns, strict=True)]
