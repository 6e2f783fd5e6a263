"""Continuous batching: requests join and leave a fixed set of slots between steps."""

import random
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np

from jaxllm import hosts
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.inference.options import GenerationDefaults, SamplingOptions
from jaxllm.inference.request import Completion, Request
from jaxllm.inference.runner import Runner
from jaxllm.inference.sampling import Sampled
from jaxllm.inference.scheduler import Scheduler, Step
from jaxllm.inference.token_ids import checked_prompt
from jaxllm.mesh_rules import shard_count
from jaxllm.model.decoder import Decoder
from jaxllm.sharding import on_mesh
from jaxllm.text.streaming import TextStream
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer


@dataclass
class Statistics:
    """Totals so far. A request's first token comes from prefill, so decode does not count it."""

    compile_seconds: float = 0.0
    prefill_tokens: int = 0
    prefill_seconds: float = 0.0
    decode_tokens: int = 0
    decode_seconds: float = 0.0


class Engine:
    """Has no thread of its own: whoever waits for a request calls `step`, which advances all of them."""

    def __init__(
        self,
        model: Decoder,
        tokenizer: Tokenizer | None,
        defaults: GenerationDefaults,
        slots: int,
        max_length: int,
    ) -> None:
        self.statistics = Statistics()
        self._model, self.tokenizer, self._defaults, self._max_length = model, tokenizer, defaults, max_length
        ids = np.arange(model.spec.vocab_size)
        allowed = (ids < (tokenizer.vocab_size if tokenizer else len(ids))) & ~np.isin(ids, [*defaults.suppressed_ids])
        self._runner = Runner(model, slots, max_length, allowed)
        short, long = model.backend.prefill_chunks
        chunks = (short, long if max_length > long // 2 else short)
        self._scheduler = Scheduler(slots, shard_count(model.backend.mesh.shape, "batch", slots), chunks)
        self._in_flight: deque[tuple[Step, Sampled]] = deque()
        self._lock = threading.RLock()
        self._compiled = False
        self._clock = 0.0

    def prepare(self, prompts: Sequence[Any], options: Sequence[Mapping[str, Any]]) -> list[Request]:
        """Checks every prompt, as text or ids, with its options, and starts nothing."""
        # Requests without a seed must still draw alike on every host.
        seeds, requests = random.Random(hosts.gather(secrets.randbits(64))[0]), []
        with hosts.together():
            settings = [self._defaults.options.updated(own) for own in options]
            for number, (prompt, own) in enumerate(zip(prompts, settings, strict=True), 1):
                with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
                    requests.append(self._request(prompt, own, seeds.getrandbits(64)))
        hosts.check_alike("the prompts or their options", [(r.prompt, r.options) for r in requests])
        return requests

    @contextmanager
    def running(self, requests: list[Request]) -> Iterator[None]:
        """Queues the requests. On leaving, any that is unfinished is cancelled and gives up its slot."""
        try:
            with self._lock:
                for request in requests:
                    self._scheduler.add(request)
            yield
        finally:
            for request in requests:
                request.fail("The request was cancelled.")

    def wait(self, request: Request) -> Completion:
        while not request.done:
            self.step()
        return request.completion()

    def pieces(self, request: Request) -> Iterator[str]:
        while True:
            done = request.done  # read first: another thread's step may add the last piece at any time
            while request.unread:
                yield request.unread.popleft()
            if done:
                request.completion()  # raises if it failed
                return
            self.step()

    def compile(self) -> None:
        """Compiles every shape that a step can have, so that no later request waits for the compiler."""
        with self._lock, on_mesh(self._model.backend.mesh):
            if not self._compiled:
                start = time.perf_counter()
                self._runner.compile(self._scheduler.shapes)
                self._compiled = True
                self.statistics.compile_seconds = time.perf_counter() - start

    def step(self) -> None:
        """Queues the next steps, then reads the earlier ones, so that the device is busy while the host works.

        The price is one wasted decode step for a request that stops before its limit.
        """
        with self._lock, on_mesh(self._model.backend.mesh):
            self.compile()
            try:
                earlier = len(self._in_flight)
                if not earlier:
                    self._clock = time.perf_counter()
                for step in self._scheduler.plan():
                    self._in_flight.append((step, self._runner.dispatch(step)))
                for _ in range(earlier):
                    self._collect(*self._in_flight[0])
                    self._in_flight.popleft()
            except BaseException as error:  # Ctrl-C too: the host and the device may now disagree
                self._abandon(error)
                raise

    def _collect(self, step: Step, sampled: Sampled) -> None:
        tokens, logprobs, top_logprobs, top_tokens = (part.tolist() for part in jax.device_get(sampled))
        count = 0
        for row, entry in enumerate(step.entries):
            if entry.request and not entry.request.done:
                count += entry.length
                if entry.samples:
                    top = zip(top_tokens[row][: entry.request.options.logprobs or 0], top_logprobs[row], strict=False)
                    entry.request.accept(tokens[row], logprobs[row], dict(top))
        before, self._clock = self._clock, time.perf_counter()
        if step.prefill:
            self.statistics.prefill_tokens += count
            self.statistics.prefill_seconds += self._clock - before
        elif count:
            self.statistics.decode_tokens += count
            self.statistics.decode_seconds += self._clock - before

    def _abandon(self, error: BaseException) -> None:
        flying = [entry.request for step, _ in self._in_flight for entry in step.entries if entry.request]
        self._in_flight.clear()
        for request in (*flying, *self._scheduler.drop_all()):
            request.fail(f"Generation was interrupted by {error!r}.")

    def _request(self, prompt: Any, options: SamplingOptions, spare_seed: int) -> Request:
        ids = self._prompt_ids(prompt)
        if options.stop and not self.tokenizer:
            raise JaxLLMError(f"Stop strings need a tokenizer, and this model {NO_TOKENIZER}.")
        if options.seed is None:
            options = options.model_copy(update={"seed": spare_seed})
        return Request(
            ids,
            options,
            limit=min(options.max_new_tokens, self._max_length - len(ids)),
            stop_ids=frozenset() if options.ignore_eos else self._defaults.stop_ids,
            text=TextStream(self.tokenizer, ids, options.stop) if self.tokenizer else None,
        )

    def _prompt_ids(self, prompt: Any) -> list[int]:
        if isinstance(prompt, str):
            if not prompt:
                raise JaxLLMError("The prompt is empty.")
            if not self.tokenizer:
                raise JaxLLMError(f"This model {NO_TOKENIZER}. Give token ids instead of text.")
            prompt = self.tokenizer.encode_prompt(prompt)
        return checked_prompt(prompt, self._model.spec, self._max_length)
