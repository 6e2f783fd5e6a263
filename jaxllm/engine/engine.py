"""Continuous batching: sequences join and leave between steps."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import jax
import numpy as np

from jaxllm.devices import hosts
from jaxllm.devices.cache_size import Frames
from jaxllm.devices.sharding import on_mesh
from jaxllm.engine.beams import Candidate
from jaxllm.engine.demand import SERVING, Demand, affordable_frames
from jaxllm.engine.dispatch import Dispatcher, Launched, Readout
from jaxllm.engine.groups import SequenceGroup
from jaxllm.engine.sampling import Candidates, Sampled
from jaxllm.engine.scheduler import LogitsRow, Scheduler, Step
from jaxllm.engine.sequence import Completion, Scored, Sequence
from jaxllm.errors import blaming
from jaxllm.requests.options import SamplingOptions
from jaxllm.requests.prepare import RequestBuilder, check_alike, drawn_seed
from jaxllm.requests.request import SharedSeed
from jaxllm.text.reply_parser import Delta


@dataclass
class Statistics:
    """Totals so far. A sequence's first token comes from prefill, so decode does not count it.

    The time of a step with both replies and prompts is split by their tokens.
    """

    compile_seconds: float = 0.0  # that requests waited
    prefill_steps: int = 0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0
    guessed_tokens: int = 0  # by a draft
    accepted_guesses: int = 0
    preemptions: int = 0


class Engine:
    """Has no thread of its own: whoever waits for a sequence calls `step`, which advances all of them.

    It has a modest cache, and takes the whole one only while its requests need more. So between its calls, a script
    has the devices' memory for training or for another model.
    """

    def __init__(self, dispatcher: Dispatcher, builder: RequestBuilder) -> None:
        self.builder = builder
        self.statistics = Statistics()
        self.placement = dispatcher.placement
        self.warms_up = True  # whether the first request also compiles for others of a usual size
        self._dispatcher = dispatcher
        self._mesh, self._cache = self.placement.models[0].backend.mesh, self.placement.cache
        reuse, draft_tokens = self.placement.reuses_prefixes, dispatcher.draft_tokens
        self._scheduler = Scheduler(self._cache, dispatcher.buckets, reuse=reuse, draft_tokens=draft_tokens)
        self._in_flight: deque[Launched] = deque()
        self._lock = threading.Lock()
        self._calls: dict[object, Demand] = {}  # those that are inside `running`
        self._standing: Demand | None = None  # of an engine that keeps its whole cache
        self._is_whole = False
        self._is_demand_new = True
        self._has_sampled = False
        self._clock = 0.0

    @property
    def cache_tokens(self) -> int:
        """That the cache holds at its present size."""
        return self._cache.groups * self._cache.pages.tokens_in(self._scheduler.frames)

    @property
    def num_running(self) -> int:
        """The sequences that hold a part of the cache."""
        return len(self._scheduler.running)

    @property
    def frames_in_use(self) -> int:
        """By sequences. Those that only the prefix cache holds are not counted."""
        return self._scheduler.frames_in_use

    @property
    def num_waiting(self) -> int:
        return self._scheduler.num_waiting

    @property
    def num_compiling(self) -> int:
        """Programs that are compiling behind the steps, or wait to."""
        return self._dispatcher.runner.num_compiling

    def groups_for(
        self,
        prompts: list[Any],
        options: list[dict[str, Any]],
        *,
        scored: bool = False,
        wants_hidden_states: bool = False,
        seed: Any = None,
        cache_scope: int = 0,
    ) -> list[SequenceGroup]:
        """Prepares a request for each prompt, and sets up its sequences. All hosts must call it.

        `seed` serves the prompts whose options have none.
        """
        drawn, groups = drawn_seed(), []
        with hosts.together():
            seed = SamplingOptions().merged({"seed": seed}).seed
            # With other options, a prompt gets the reply that the user's seed gives it alone.
            seeds = SharedSeed(drawn) if seed is None else SharedSeed(seed, by_options=True)
            for number, (prompt, own) in enumerate(zip(prompts, options, strict=True), 1):
                with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
                    request = self.builder.prepare(prompt, own, seeds, scored=scored, cache_scope=cache_scope)
                    request = replace(request, wants_hidden_states=wants_hidden_states)
                    groups.append(SequenceGroup(request, self.builder))
        check_alike([group.request for group in groups])
        return groups

    def add(self, groups: list[SequenceGroup], call: object = None) -> None:
        """The cache stays large enough for the groups while `call` lasts.

        Unless the engine has taken its whole cache, all hosts must call it.
        """
        with self._lock:
            # Now, so that a tower that does not load fails no other request.
            if budgets := {image.budget for group in groups for _, image in group.request.prompt.images}:
                with self._compiling():
                    self._dispatcher.compile_tower(budgets)
            if not self._standing:
                own = [Demand.of(group, self._cache) for group in groups]
                self._calls[call] = Demand.total([self._calls.get(call, Demand()), *own])
                self._is_demand_new = True
                self._resize(whole=self._is_whole or self._demand().exceeds_modest(self._cache))
            for group in groups:
                self._scheduler.add(group.sequences)

    def cancel(self, sequences: list[Sequence]) -> None:
        """Takes all of a group's that are unfinished."""
        with self._lock:
            for sequence in sequences:
                sequence.cancel()
            self._scheduler.drop_cancelled()

    @contextmanager
    def running(self, groups: list[SequenceGroup]) -> Iterator[None]:
        """Queues the groups. On leaving, any sequence that is unfinished is cancelled."""
        call = object()
        try:
            self.add(groups, call)
            yield
        finally:
            for group in groups:
                for sequence in group.sequences:
                    sequence.cancel()
            self._calls.pop(call, None)
            # The collector may close a stream in any thread, even one that the lock's holder is waiting for.
            # That holder comes here too, when its own call ends.
            if self._is_whole and not self._standing and self._lock.acquire(blocking=False):
                try:
                    self._resize(whole=self._demand().exceeds_modest(self._cache))
                finally:
                    self._lock.release()

    def wait(self, sequence: Sequence) -> Completion:
        while not sequence.done:
            self.step()
        return sequence.completion()

    def result(self, group: SequenceGroup) -> Completion | list[Completion]:
        """A list, if the request has an `n`."""
        completions = [self.wait(choice) for choice in group.choices]
        return completions if group.request.options.n else completions[0]

    def deltas(self, sequence: Sequence) -> Iterator[Delta]:
        while True:
            done = sequence.done  # read first: another thread's step may add the last piece at any time
            while sequence.unread:
                yield sequence.unread.popleft()
            if done:
                sequence.completion()  # raises if it failed
                return
            self.step()

    def take_whole_cache(self, *, serving: bool = False) -> None:
        """Keeps it for good, and compiles for any text. All hosts must call it.

        A server also compiles for scores, images, penalties, constraints and beams, but returns once it can answer.
        """
        with self._lock, self._compiling():
            length, needs = self._cache.max_length, SERVING if serving else frozenset()
            self._standing = Demand(length, length, self._cache.slots, needs=needs)
            if serving and self._dispatcher.budgets:
                self._dispatcher.compile_tower(self._dispatcher.budgets)
            self._resize(whole=True)
            (self._dispatcher.start_serving if serving else self._dispatcher.compile)(self._standing)
            self._is_demand_new = False

    def compile(self) -> None:
        """Waits for all the programs that would be compiled behind the next step."""
        with self._lock, self._compiling():
            self._dispatcher.compile(self._demand_to_compile())

    def step(self, *, decode: bool = True) -> None:
        """Queues the next step, then reads the one before, so that the device is busy while the host works.

        Without `decode`, only prompts advance, which lets a benchmark time the two phases apart.
        """
        with self._lock, on_mesh(self._mesh), self._or_abandoned():
            if not self._in_flight:
                self._clock = time.perf_counter()
            queued = 0
            for step in self._scheduler.plan(decode=decode):
                if not (launched := self._dispatch(step)):
                    break
                self._in_flight.append(launched)
                queued += 1
                if self._is_read_at_once(launched):
                    self._catch_up()
            self._catch_up(leave=queued)
            self.statistics.preemptions = self._scheduler.preemptions

    def _is_read_at_once(self, launched: Launched) -> bool:
        """Drafts and beams decide what the next step feeds. A script's first token must not wait for its program."""
        kinds = {readout.kind for readout in launched.readouts}
        is_first = "sample" in kinds and not (self._has_sampled or self._standing)
        self._has_sampled |= is_first
        return is_first or "rank" in kinds or bool(self._dispatcher.draft_tokens)

    def _demand(self) -> Demand:
        return self._standing or Demand.total(list(self._calls.values()))

    def _demand_to_compile(self) -> Demand:
        return self._demand().with_usual_requests(self._cache) if self.warms_up else self._demand()

    def _resize(self, *, whole: bool) -> None:
        """The sequences that run go on in the new cache, as after a preemption."""
        if whole == self._is_whole:
            return
        with self._or_abandoned():
            self._empty_cache(self._cache.modest_frames)
            if whole:
                # The old cache is free only once its steps have run.
                jax.block_until_ready([launched.done for launched in self._in_flight])
                self._empty_cache(affordable_frames(self._cache, self._mesh))
            self._is_whole, self._is_demand_new = whole, True

    def _empty_cache(self, frames: Frames) -> None:
        self._scheduler.resize(frames)
        self._dispatcher.runner.resize(frames)

    def _dispatch(self, step: Step) -> Launched | None:
        """Gives None for a step that failed before it harmed the cache. Its prompts take the blame."""
        runner = self._dispatcher.runner
        if self._is_demand_new:
            with self._compiling():
                self._dispatcher.compile(self._demand_to_compile(), step)
            self._is_demand_new = False
        waited = runner.waited_seconds
        self._dispatcher.copy_pages(step.copies)
        try:
            return self._dispatcher.dispatch(step, self._catch_up)
        except Exception as error:
            has_prompts = any(chunk.is_prompt for own in step.chunks for chunk in own)
            # Other hosts may have launched the step, and would wait in it for this one.
            if not (has_prompts and runner.has_state) or hosts.count() > 1:
                raise
            for sequence in self._scheduler.take_back(step):
                sequence.fail(error)
            return None
        finally:
            self._count_compiling(runner.waited_seconds - waited)

    def _catch_up(self, leave: int = 0) -> None:
        """Reads the results of all steps but the latest `leave`."""
        while len(self._in_flight) > leave:
            self._collect()

    @contextmanager
    def _compiling(self) -> Iterator[None]:
        start = time.perf_counter()
        with on_mesh(self._mesh):
            yield
        self._count_compiling(time.perf_counter() - start)

    def _count_compiling(self, seconds: float) -> None:
        """They are left out of the step's own time."""
        self.statistics.compile_seconds += seconds
        self._clock = min(self._clock + seconds, time.perf_counter())

    def _collect(self) -> None:
        launched, totals = self._in_flight[0], self.statistics
        jax.block_until_ready(launched.done)
        decoded = sum(map(self._deliver, launched.readouts))
        prefilled = sum(chunk.length for chunk in launched.chunks if chunk.is_prompt)
        for chunk in launched.chunks if self._dispatcher.draft_tokens else ():
            if not chunk.is_prompt and chunk.sequence.options.num_beams == 1:
                chunk.sequence.num_computed = len(chunk.sequence.ids) - 1  # which rolls rejected drafts back
                totals.guessed_tokens += len(chunk.drafts)
                totals.accepted_guesses += max(chunk.sequence.num_computed - chunk.start - 1, 0) * bool(chunk.drafts)
        self._in_flight.popleft()
        started, self._clock = self._clock, time.perf_counter()
        seconds_a_token = (self._clock - started) / max(prefilled + decoded, 1)
        totals.prefill_steps += bool(prefilled)
        totals.prefill_tokens += prefilled
        totals.prefill_seconds += prefilled * seconds_a_token
        totals.decode_tokens += decoded
        totals.decode_seconds += decoded * seconds_a_token

    def _deliver(self, readout: Readout) -> int:
        """Gives each sequence its rows, and counts the tokens that were decoded."""
        kind, rows, arrays = readout
        arrays, decoded = jax.tree.map(np.asarray, arrays), 0
        for number, row in enumerate(rows):
            if not row or (sequence := row.chunk.sequence).done:
                continue
            if kind == "final_norm":
                sequence.accept_hidden_state(row.position, arrays[number])
            elif kind == "score":
                sequence.accept_score(row.position, _token(arrays, number, sequence))
            elif search := sequence.search:
                search.offer(sequence, _candidates(arrays, number, sequence))
                self._scheduler.follow(search)
                decoded += 1
            elif _is_next_token(row):
                sequence.accept(_token(arrays, number, sequence))
                decoded += not row.chunk.is_prompt
        return decoded

    @contextmanager
    def _or_abandoned(self) -> Iterator[None]:
        """After an error, or Ctrl-C, the host and the device may disagree. So all that runs fails."""
        try:
            yield
        except BaseException as error:
            flying = [chunk.sequence for launched in self._in_flight for chunk in launched.chunks]
            self._in_flight.clear()
            for sequence in (*flying, *self._scheduler.drop_running()):
                sequence.fail(error)
            self._dispatcher.runner.resize(self._scheduler.frames)
            raise


def _is_next_token(row: LogitsRow) -> bool:
    """Whether the row's sample goes into the reply. After draft tokens, it does only if they were all accepted.

    The keys of rejected ones stay in their page, past the sequence's end, where no query sees them.
    """
    chunk, sequence = row.chunk, row.chunk.sequence
    if chunk.pages.is_preempted:  # it samples that token again
        return False
    if not (chunk.drafts and row.position > chunk.start):
        return True
    draft = chunk.drafts[row.position - chunk.start - 1]
    is_accepted = len(sequence.ids) == row.position + 1 and sequence.ids[-1] == draft
    return is_accepted and sequence.takes_drafts  # or else it has opened a call, whose grammar the row lacked


def _token(sampled: Sampled, row: int, sequence: Sequence) -> Scored:
    return Scored(sampled.tokens.item(row), sampled.logprobs.item(row), _alternatives(sampled, row, sequence))


def _candidates(ranked: Candidates, row: int, sequence: Sequence) -> list[Candidate]:
    top = _alternatives(ranked, row, sequence)
    columns = (ranked.scores[row].tolist(), ranked.tokens[row].tolist(), ranked.logprobs[row].tolist())
    return [Candidate(score, Scored(id_, logprob, top)) for score, id_, logprob in zip(*columns, strict=True)]


def _alternatives(arrays: Sampled | Candidates, row: int, sequence: Sequence) -> dict[int, float]:
    if not (wanted := sequence.options.logprobs):
        return {}
    return dict(zip(arrays.top_tokens[row, :wanted].tolist(), arrays.top_logprobs[row, :wanted].tolist(), strict=True))
