"""Rendering a chat template in a helper process, under limits on its time, memory and output.

Jinja's sandbox keeps a template from the system, but not from looping or allocating without end, and a single filter
or comparison can do either. Nothing can stop that in a thread, but the system can in a process.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from queue import LifoQueue
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.text import template_program
from jaxllm.text.template_program import Allowance

BASE_ALLOWANCE = Allowance(seconds=2, memory=2**29, characters=2**20)
_MOST_HELPERS = 4  # several, so that a chat on which the template runs away does not hold up the others


def render(template: str, variables: Mapping[str, Any]) -> str:
    """`variables` are JSON data, and include the `messages`."""
    job = json.dumps([template, variables])
    idle = _idle_helpers(os.getpid())
    helper = idle.get()
    try:
        if helper is None or not helper.is_alive:
            helper = _Helper()
        answer = helper.ask(_allowance(len(job), len(variables["messages"])), job)
    finally:
        idle.put(helper)
    if "fault" in answer:
        raise JaxLLMError(f"The chat template failed: {answer['fault']}")
    return answer["text"]


def _allowance(size: int, messages: int) -> Allowance:
    """It grows with the job's bytes, and with its messages, since some templates search them all for each one."""
    return Allowance(
        seconds=BASE_ALLOWANCE.seconds + size / 10**6 + messages / 100,
        memory=BASE_ALLOWANCE.memory + 64 * size,
        characters=BASE_ALLOWANCE.characters + 16 * size,
    )


@cache
def _idle_helpers(process_id: int) -> LifoQueue["_Helper | None"]:
    """None stands for one that is yet to start. A forked process has another id, and so helpers of its own."""
    idle = LifoQueue[_Helper | None]()
    for _ in range(_MOST_HELPERS):
        idle.put(None)
    return idle


class _Helper:
    """It ends with this process, at the latest when it finds its input closed."""

    def __init__(self) -> None:
        # It finds Jinja where this process did, but never runs a file that lies in the working folder.
        folders = [folder for folder in map(Path, sys.path) if folder.is_absolute() and folder != Path.cwd()]
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-P", template_program.__file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, folders))},
                start_new_session=True,  # out of reach of Ctrl-C, after which a server still finishes its requests
            )
        except OSError as error:
            raise JaxLLMError(f"Cannot start a process to run the chat template in: {error}.") from None
        self._stop = weakref.finalize(self, _stop, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, allowance: Allowance, job: str) -> dict[str, str]:
        """Gives the text, or else the fault."""
        jobs, answers, answer = self._process.stdin, self._process.stdout, b""
        assert jobs and answers
        try:
            with suppress(BrokenPipeError):
                jobs.write(f"{json.dumps(allowance)}\n{job}\n".encode())
                jobs.flush()
                answer = answers.readline()
        finally:
            if not answer.endswith(b"\n"):  # after Ctrl-C too, or the next chat would get this one's text
                self._stop()
        if answer.endswith(b"\n"):
            return json.loads(answer)
        if self._process.returncode == -signal.SIGPROF:
            return {"fault": f"it runs for over {allowance.seconds:.1f} s, which is the limit for this chat."}
        return {"fault": f"its process ended with status {self._process.returncode}."}


def _stop(process: subprocess.Popen[bytes]) -> None:
    with suppress(BrokenPipeError), process:  # leaving closes its pipes, and waits for it
        process.kill()
