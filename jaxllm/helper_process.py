"""Helper processes, for work that may loop or allocate without end.

Nothing can stop such work in a thread, but the system can in a process. A helper's program reads a job from its
input, writes a line of JSON in answer, and imports little, to start fast.
"""

import json
import os
import select
import signal
import subprocess
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

from jaxllm.errors import JaxLLMError

_MOST_HELPERS = 6  # of a program: one for each of a server's threads that may ask, so that none waits for another
_CHECK_MILLISECONDS = 50
_CANCELLED = ContextVar[Callable[[], bool]]("cancelled", default=lambda: False)


class Cancelled(Exception):
    """It is no JaxLLMError, which would be taken for a refusal of the input, and remembered as such."""


@contextmanager
def cancelled_when(condition: Callable[[], bool]) -> Iterator[None]:
    """Once `condition()` is true, this thread's helper is ended, and `ask` and `check_cancelled` raise Cancelled."""
    token = _CANCELLED.set(condition)
    try:
        yield
    finally:
        _CANCELLED.reset(token)


def check_cancelled() -> None:
    if _CANCELLED.get()():
        raise Cancelled


def ask(program: str, job: str | bytes) -> dict[str, Any]:
    """The answer of the program in that file. If its process ends instead, the answer has its "status".

    Text is sent as a line, and bytes as they are.
    """
    check_cancelled()
    idle = _idle_helpers(program, os.getpid())
    helper = idle.get()
    try:
        if helper is None or not helper.is_alive:
            helper = _Helper(program)
        return helper.ask(f"{job}\n".encode() if isinstance(job, str) else job)
    finally:
        idle.put(helper)


@cache
def _idle_helpers(program: str, process_id: int) -> LifoQueue["_Helper | None"]:
    """None stands for one that is yet to start. A forked process has another id, and so helpers of its own."""
    idle = LifoQueue[_Helper | None]()
    for _ in range(_MOST_HELPERS):
        idle.put(None)
    return idle


class _Helper:
    """It ends with this process, at the latest when it finds its input closed."""

    def __init__(self, program: str) -> None:
        # It finds libraries where this process did, but never runs a file that lies in the working folder.
        folders = [folder for folder in map(Path, sys.path) if folder.is_absolute() and folder != Path.cwd()]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", program],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
                start_new_session=True,  # out of reach of Ctrl-C, after which a server still finishes its requests
            )
        except OSError as error:
            raise JaxLLMError(f"Cannot start a process for the template, grammar or picture: {error}.") from None
        self._stop = weakref.finalize(self, _stop, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, job: bytes) -> dict[str, Any]:
        jobs, answers, answer = self._process.stdin, self._process.stdout, b""
        assert jobs and answers
        try:
            with suppress(BrokenPipeError):
                jobs.write(job)
                jobs.flush()
                waiting = select.poll()
                waiting.register(answers, select.POLLIN)
                while not waiting.poll(_CHECK_MILLISECONDS):
                    check_cancelled()
                answer = answers.readline()
        finally:
            if not answer.endswith(b"\n"):  # after Ctrl-C too, or the next job would get this one's answer
                self._stop()
        return json.loads(answer) if answer.endswith(b"\n") else {"status": self._process.returncode}


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes its pipes, and waits for it
        if process.poll() is None:
            with suppress(ProcessLookupError, PermissionError):  # it has just ended
                os.killpg(process.pid, signal.SIGKILL)  # with what it has forked
