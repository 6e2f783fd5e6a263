"""The loop that owns the engine. Process 0 takes orders from other threads, and the other hosts follow it in step."""

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError
from jaxllm.inference.engine import Engine
from jaxllm.inference.request import FinishReason, Request, Scored
from jaxllm.server.orders import Order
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
    orders: list[Order]
    requests: list[Request]  # which process 0 has made from them
    listener: Listener


@dataclass
class _Job:
    requests: dict[int, Request]  # by choice, until each is done
    listener: Listener | None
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

    def submit(self, orders: list[Order], requests: list[Request], listener: Listener) -> Callable[[], None]:
        """From any thread. `listener` is called in the worker's. Gives a function that cancels what is unfinished."""
        number = next(self._numbers)

        def cancel() -> None:
            with self._news:
                if not self._added.pop(number, None):
                    self._cancelled.append(number)

        with self._news:
            self._added[number] = _Arrival(orders, requests, listener)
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
                if not self._jobs[number].requests:
                    del self._jobs[number]

    def _take_news(self) -> bool:
        """Starts and cancels jobs. Tells whether to go on."""
        with self._news:
            if hosts.is_first() and not (self._jobs or self.engine.slots_in_use):
                self._news.wait_for(lambda: self._added or self._stopping, timeout=0.5)  # to hear of signals
            added, cancelled, self._added, self._cancelled = self._added, self._cancelled, {}, []
        is_alone = hosts.count() == 1
        sent = [(number, [] if is_alone else [x.as_json() for x in own.orders]) for number, own in added.items()]
        every: list[Any] = hosts.gather([sent, cancelled, self._stopping, self.draining])
        arrivals, departures, stopping, _ = every[0]
        if stopping:
            return False
        self.draining |= any(host[3] for host in every)
        if arrivals:
            started = [self._start(number, orders, added.get(number)) for number, orders in arrivals]
            for (number, _), *on_each_host in zip(arrivals, *hosts.gather(started), strict=True):
                if not all(on_each_host):
                    self.engine.cancel(list(self._jobs[number].requests.values()))
        if left := [self._jobs.pop(number) for number in departures if number in self._jobs]:
            self.engine.cancel([request for job in left for request in job.requests.values()])
        return True

    def _start(self, number: int, orders: list[Any], own: _Arrival | None) -> bool:
        """Tells whether it succeeded. If it fails on any host, all cancel the job, and its client gets a 500."""
        job = self._jobs[number] = _Job({}, own.listener if own else None)
        try:
            requests = own.requests if own else [Order.from_json(x).request(self.engine.intake) for x in orders]
            job.requests = dict(enumerate(choice for request in requests for choice in request.choices))
            self.engine.add(requests)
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
    for choice, request in list(job.requests.items()):
        if request.done or len(request.reply) > job.reported.get(choice, 0):
            delta, tokens = joined(request.unread), request.reply[job.reported.get(choice, 0) :]
            scores, error = [] if choice in job.reported else request.prompt_scores, request.error
            counts = request.cached_tokens, request.reasoning_tokens
            news.append(Progress(choice, delta, tokens, scores, *counts, request.finish_reason, error))
            request.unread.clear()
            job.reported[choice] = len(request.reply)
        if request.done:
            del job.requests[choice]
    if news and job.listener:
        job.listener(news)
