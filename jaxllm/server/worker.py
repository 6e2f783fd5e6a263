"""The loop that owns the engine. Process 0 takes requests from other threads, and the other hosts follow it in step."""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxllm.devices import hosts
from jaxllm.engine.engine import Engine
from jaxllm.engine.groups import SequenceGroup
from jaxllm.engine.sequence import FinishReason, Scored, Sequence
from jaxllm.errors import JaxLLMError
from jaxllm.requests.request import Request
from jaxllm.text.reply_parser import Delta, joined


class Progress(NamedTuple):
    """What is new in one choice."""

    choice: int
    delta: Delta
    tokens: list[Scored]
    prompt_scores: list[Scored]  # all of them, in a choice's first report
    cached_tokens: int
    reasoning_tokens: int  # so far
    finish_reason: FinishReason | None
    error: JaxLLMError | None

    @property
    def logprob_count(self) -> int:
        """Its tokens, and their likeliest alternatives."""
        return sum(1 + len(token.top) for token in (*self.prompt_scores, *self.tokens))


Listener = Callable[[list[Progress]], object]


class _Arrival(NamedTuple):
    groups: list[SequenceGroup]
    listener: Listener


@dataclass
class _Job:
    listener: Listener | None
    sequences: list[Sequence] = field(default_factory=list)  # until each is done; a group would keep them all
    choices: dict[int, Sequence] = field(default_factory=dict)  # likewise, by their index in the response
    reported: dict[int, int] = field(default_factory=dict)


class Worker:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.draining = False  # set by a signal on any host, for the HTTP side to see
        self._jobs: dict[int, _Job] = {}
        self._news = threading.Condition()
        self._added: dict[int, _Arrival] = {}
        self._cancelled: list[int] = []
        self._numbers, self._stopping = itertools.count(), False

    def submit(self, groups: list[SequenceGroup], listener: Listener) -> Callable[[], None]:
        """From any thread. `listener` is called in the worker's. Gives a function that cancels what is unfinished."""
        number = next(self._numbers)

        def cancel() -> None:
            with self._news:
                if not self._added.pop(number, None):
                    self._cancelled.append(number)

        with self._news:
            self._added[number] = _Arrival(groups, listener)
            self._news.notify()
        return cancel

    def stop(self) -> None:
        with self._news:
            self._stopping = True
            self._news.notify()

    def run(self) -> None:
        """Until `stop`. Only this loop changes a request, so every host's scheduler makes the same plans."""
        while self._take_news():
            self._step()
            for number in list(self._jobs):
                _report(self._jobs[number])
                if not self._jobs[number].choices:
                    del self._jobs[number]

    def _take_news(self) -> bool:
        """Starts and cancels jobs. Tells whether to go on."""
        with self._news:
            if hosts.is_first() and not (self._jobs or self.engine.num_running):
                self._news.wait_for(lambda: self._added or self._stopping, timeout=0.5)  # to hear of signals
            added, cancelled, self._added, self._cancelled = self._added, self._cancelled, {}, []
        is_alone = hosts.count() == 1
        sent = [
            (number, [] if is_alone else [x.request.as_json() for x in own.groups]) for number, own in added.items()
        ]
        arrivals, departures, stopping = hosts.broadcast((sent, cancelled, self._stopping))
        if stopping:
            return False
        if hosts.on_any_host("draining", self.draining):
            self.draining = True
        if arrivals:
            started = [self._start(number, requests, added.get(number)) for number, requests in arrivals]
            for (number, _), *on_each_host in zip(arrivals, *hosts.gather(started), strict=True):
                if not all(on_each_host):
                    self.engine.cancel(self._jobs[number].sequences)
        if left := [self._jobs.pop(number) for number in departures if number in self._jobs]:
            self.engine.cancel([sequence for job in left for sequence in job.sequences])
        return True

    def _start(self, number: int, requests: list[Any], own: _Arrival | None) -> bool:
        """Tells whether it succeeded. If it fails on any host, all cancel the job, and its client gets a 500."""
        job = self._jobs[number] = _Job(own.listener if own else None)
        try:
            builder = self.engine.builder
            groups = own.groups if own else [SequenceGroup(Request.from_json(x), builder) for x in requests]
            job.sequences = [sequence for group in groups for sequence in group.sequences]
            job.choices = dict(enumerate(choice for group in groups for choice in group.choices))
            self.engine.add(groups)
        except Exception:
            logging.getLogger("jaxllm").exception("A request failed to start.")
            return False
        return True

    def _step(self) -> None:
        try:
            self.engine.step()
        except Exception:  # the engine has failed its running requests, and starts afresh
            if hosts.count() > 1:
                raise
            logging.getLogger("jaxllm").exception("A step failed.")


def _report(job: _Job) -> None:
    news = []
    for choice, sequence in list(job.choices.items()):
        if sequence.done or len(sequence.reply) > job.reported.get(choice, 0):
            delta, tokens = joined(sequence.unread), sequence.reply[job.reported.get(choice, 0) :]
            scores, error = [] if choice in job.reported else sequence.prompt_scores, sequence.error
            counts = sequence.cached_tokens, sequence.reasoning_tokens
            news.append(Progress(choice, delta, tokens, scores, *counts, sequence.finish_reason, error))
            sequence.unread.clear()
            job.reported[choice] = len(sequence.reply)
        if sequence.done:
            del job.choices[choice]
    job.sequences = [sequence for sequence in job.sequences if not sequence.done]
    if news and job.listener:
        job.listener(news)
