"""Setting this process up for a verb: alone on the CPU, or as one host among several."""

import os
import sys
from typing import Any


def stay_on_cpu() -> None:
    """Serves a verb that computes nothing. Starting a pod's TPUs from one host alone would hang."""
    os.environ["JAX_PLATFORMS"] = "cpu"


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
        print(text, file=sys.stderr)
