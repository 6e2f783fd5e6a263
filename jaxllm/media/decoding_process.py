"""Decoding a client's file in a helper process, under limits on its time and memory.

A header can lie, and a decoder allocates by it before any check of ours. What a decoder logs stays there too.
"""

import base64
import gc
import io
import json
import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any, BinaryIO

import numpy as np
import psutil

from jaxllm import helper_process
from jaxllm.errors import JaxLLMError
from jaxllm.media import budget, decoding_program

_MOST_KEPT_BYTES = 2**26  # that a helper may hold on to between jobs
_is_helper = False


def decode(decoder: Callable[..., Any], file: BinaryIO, *arguments: Any) -> Any:
    """`decoder(file, *arguments)`, which gives JSON data and arrays of uint8. Under a budget, a helper runs it."""
    if not budget.is_bounded():
        return decoder(file, *arguments)
    job = pickle.dumps((budget.seconds_left(), budget.MAX_DECODING_BYTES, decoder, file.read(), arguments))
    answer = helper_process.ask(decoding_program.__file__, job)
    if answer.get("status") == -signal.SIGPROF:
        budget.spend(seconds=float("inf"))
    if "status" in answer:
        raise JaxLLMError(f"The file is corrupt, or too large: its decoder ended with status {answer['status']}.")
    if "fault" in answer:
        raise JaxLLMError(answer["fault"])
    budget.spend(**answer["spent"])
    return _from_json(answer["result"])


@contextmanager
def memory_limit(size: int) -> Iterator[None]:
    """In a helper, bounds the bytes that are taken within. A user's own process is never limited."""
    if not _is_helper:
        yield
        return
    before = resource.getrlimit(resource.RLIMIT_AS)
    with suppress(ValueError, OSError):  # if a lower limit already holds, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (_address_space() + size, before[1]))
    try:
        yield
    except MemoryError:
        raise JaxLLMError(f"The file is corrupt, or too large: reading it takes over {size >> 20} MiB.") from None
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)


def answer_jobs() -> None:
    """Makes this process a helper, until its input closes."""
    global _is_helper
    _is_helper = True
    signal.signal(signal.SIGPROF, signal.SIG_DFL)  # the parent may ignore or block it
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(ImportError):  # here, so that libraries count against no job
        import_module("PIL.Image").init()
        import_module("av")
    own_memory = _address_space()
    jobs = sys.stdin.buffer
    assert isinstance(jobs, io.BufferedReader)
    while jobs.peek(1):
        print(json.dumps(_answer(*pickle.load(jobs)), default=_to_json), flush=True)
        gc.collect(1)
        if _address_space() > own_memory + _MOST_KEPT_BYTES:  # or it could grow by its limit with each job
            os.execv(sys.executable, sys.orig_argv)


def _answer(seconds: float, memory: int, decoder: Callable[..., Any], data: bytes, arguments: Any) -> dict[str, Any]:
    started = time.process_time()
    signal.setitimer(signal.ITIMER_PROF, max(seconds, 1e-3))  # 0 would mean no limit
    try:
        with budget.media_budget() as spent, memory_limit(memory):
            result = decoder(io.BytesIO(data), *arguments)
    except JaxLLMError as error:
        return {"fault": str(error)}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    return {"result": result, "spent": vars(spent) | {"seconds": time.process_time() - started}}


def _address_space() -> int:
    return psutil.Process().memory_info().vms


def _to_json(array: np.ndarray) -> dict[str, Any]:
    """Not a pickle, which would let a file that breaks its decoder run code in the server."""
    return {"shape": array.shape, "bytes": base64.b64encode(array.tobytes()).decode()}


def _from_json(value: Any) -> Any:
    if isinstance(value, dict):
        return np.frombuffer(base64.b64decode(value["bytes"]), np.uint8).reshape(value["shape"])
    return [_from_json(item) for item in value] if isinstance(value, list) else value
