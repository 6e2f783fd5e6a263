"""Timing the engine."""

import itertools
import resource
import statistics
import sys
import time
from collections import deque
from collections.abc import Callable

import numpy as np

from jaxllm.analysis.traces import Timing, TraceRequest
from jaxllm.devices import costs
from jaxllm.devices.costs import Workload
from jaxllm.engine.engine import Engine
from jaxllm.engine.groups import SequenceGroup
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.kernels import rates
from jaxllm.language_model import LanguageModel

_TO_ITS_LIMIT = {"temperature": 0, "ignore_eos": True, "stop": ()}
_RUNS = itertools.count(1)  # each has a scope of its own, so that it reuses no prefix of an earlier one


def check_room(lm: LanguageModel, batch_size: int, length: int) -> None:
    """The two phases can be timed apart only if all the sequences run at once."""
    cache = lm._engine.placement.cache
    needed = -(-batch_size // cache.groups) * cache.pages.frames_for(length)
    if batch_size > cache.slots or (needed > cache.frames).any():
        raise JaxLLMError(
            f"{batch_size} sequences of {length} tokens do not fit at once in the KV cache, which holds "
            f"{cache.tokens:,} tokens. Time fewer or shorter ones."
        )


def timed_run(lm: LanguageModel, prompts: list[list[int]], new_tokens: int) -> dict[str, float]:
    """Seconds to the first token of the first prompt, to those of all, and for `new_tokens` more of each."""
    check_room(lm, len(prompts), max(map(len, prompts)) + 1 + new_tokens)
    engine, options = lm._engine, _TO_ITS_LIMIT | {"max_new_tokens": 1 + new_tokens}
    start, firsts = time.perf_counter(), []
    groups = engine.groups_for(prompts, [options] * len(prompts), cache_scope=next(_RUNS))
    with engine.running(groups):
        for group in groups:
            while not (group.first.reply or group.done):
                engine.step(decode=False)
            firsts.append(time.perf_counter())
        for group in groups:
            engine.wait(group.first)
    return {"first_token": firsts[0] - start, "prefill": firsts[-1] - start, "decode": time.perf_counter() - firsts[-1]}


def run_trace(
    engine: Engine,
    trace: list[TraceRequest],
    concurrency: int,
    advance: Callable[[int], None],
    clock: Callable[[], float] = time.perf_counter,
) -> list[Timing]:
    """Each of `concurrency` clients sends the next request once its last has ended."""
    positive_int("concurrency", concurrency)
    queued, timings = deque(trace), []
    active: dict[SequenceGroup, Timing] = {}
    while queued or active:
        if due := [queued.popleft() for _ in range(min(len(queued), concurrency - len(active)))]:
            sent = clock()
            options = [_TO_ITS_LIMIT | {"max_new_tokens": request.reply_tokens} for request in due]
            groups = engine.groups_for([request.ids for request in due], options)
            engine.add(groups)
            active |= {group: Timing(sent, prompt_tokens=len(group.first.prompt)) for group in groups}
        engine.step()
        now = clock()
        for group, timing in list(active.items()):
            sequence = group.first
            if len(sequence.reply) > timing.output_tokens:
                timing.deliveries.append(now)
                timing.output_tokens = len(sequence.reply)
            if sequence.done:
                sequence.completion()  # raises if it failed
                timings.append(active.pop(group))
                advance(1)
    return timings


def random_prompts(lm: LanguageModel, rows: int, length: int, seed: int) -> list[list[int]]:
    size = min(lm.model.spec.vocab_size, lm.tokenizer.vocab_size if lm.tokenizer else sys.maxsize)
    plain = np.setdiff1d(np.arange(size), lm._builder.sight.spec.markers if lm._builder.sight else ())
    return np.random.default_rng([seed, rows, length]).choice(plain, (rows, length)).tolist()


def median_run(lm: LanguageModel, batch_size: int, context: int, new_tokens: int, rounds: int) -> dict[str, float]:
    runs = [timed_run(lm, random_prompts(lm, batch_size, context, seed), new_tokens) for seed in range(rounds)]
    return {phase: statistics.median(run[phase] for run in runs) for phase in runs[0]}


def case_figures(
    lm: LanguageModel,
    batch_size: int,
    context: int,
    new_tokens: int,
    seconds: dict[str, float],
    reached: dict[str, float],
) -> dict[str, float]:
    """The shares count only what the cost model says that a step must read or compute."""
    model, step = lm.model, seconds["decode"] / new_tokens
    work = Workload(batch_size, context + new_tokens // 2, model.dtype.itemsize, storage=model.storage)
    read = costs.weight_bytes_read(model.spec, work, batch_size) + batch_size * costs.cache_bytes_read(model.spec, work)
    flops = batch_size * costs.prefill_flops(model.spec, context)
    return {
        "batch_size": batch_size,
        "context": context,
        "first_token_seconds": seconds["first_token"],
        "prefill_tokens_per_second": batch_size * context / seconds["prefill"],
        "prefill_flop_share": flops / seconds["prefill"] / reached["flops_per_second"],
        "decode_tokens_per_second": batch_size / step,
        "decode_step_seconds": step,
        "decode_step_bytes": round(read),
        "decode_bandwidth_share": read / step / reached["bytes_per_second"],
    }


def device_rates(lm: LanguageModel) -> dict[str, float]:
    backend = lm.model.backend
    return {
        "bytes_per_second": rates.memory_rate(backend),
        "flops_per_second": rates.flop_rate(backend, lm.model.dtype),
    }


def peak_memory(lm: LanguageModel) -> int:
    """Bytes on the fullest device or, on CPU, in this process."""
    if peak := max((device.memory_stats() or {}).get("peak_bytes_in_use", 0) for device in lm.mesh.local_devices):
        return peak
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
