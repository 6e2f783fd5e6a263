"""Setting this process up for a verb, alone on the CPU or as one host among several, and printing from it."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TextIO

# All control characters but tab and newline, and those that reorder a line. They are spelled so that JSON stays valid.
_CONTROLS = (*range(0x09), *range(0x0B, 0x20), *range(0x7F, 0xA0), *range(0x202A, 0x202F), *range(0x2066, 0x206A))
_SPELLED = {code: f"\\u{code:04x}" for code in _CONTROLS} | {ord("\r"): ""}  # the \r of a \r\n is not worth showing


def stay_on_cpu() -> None:
    """Serves a verb that computes nothing. Starting a pod's TPUs from one host alone would hang."""
    os.environ["JAX_PLATFORMS"] = "cpu"


@contextmanager
def importing() -> Iterator[None]:
    """Modules last as long as the process, so the collector is spared their objects: now, and in each later pass."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def join_hosts(flags: dict[str, Any]) -> None:
    """Afterwards only process 0 has a standard output."""
    from jaxllm.devices import hosts

    hosts.init_hosts(**flags)
    if hosts.count() > 1:
        own = os.dup(1) if hosts.is_first() else os.open(os.devnull, os.O_WRONLY)
        sys.stdout = os.fdopen(own, "w", encoding="utf-8")
        os.dup2(2, 1)  # collective libraries write their logs to it


def note(text: str) -> None:
    """A line on process 0's standard error."""
    from jaxllm.devices import hosts

    if hosts.is_first():
        show(text, file=sys.stderr)


def show(text: str, *, end: str = "\n", file: TextIO | None = None) -> None:
    """Prints at once what may hold a model's text, or a file's."""
    file = file or sys.stdout
    print(printable(text, file), end=end, file=file, flush=True)


def printable(text: str, file: TextIO) -> str:
    """Text that cannot control a terminal, however it was cut into pieces. A pipe or a file gets it unchanged."""
    return text.translate(_SPELLED) if file.isatty() else text
