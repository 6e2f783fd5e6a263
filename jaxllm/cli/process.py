"""Setting this process up for a verb: alone on the CPU, or as one host among several."""

import os
import sys
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxllm.inference.intake import Intake
    from jaxllm.inference.request import Request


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


def note_if_cut(request: "Request", whose: str = "The reply") -> None:
    """Says so if the context ended a reply that was allowed more tokens."""
    if request.finish_reason == "length" and request.limit < request.options.max_new_tokens:
        length = len(request.prompt) + request.limit
        note(f"{whose} was cut, because the context of {length} tokens is full. --max-length sets its size.")


def open_model(model: str, loading: dict[str, Any]) -> tuple[Any, "Intake"]:
    """A source for `load`, and what checks its prompts. So a refusal comes before the weights load."""
    from jaxllm.checkpoints.opening import open_source
    from jaxllm.inference.intake import Intake

    source = open_source(model, *map(loading.get, ("revision", "window", "base")))
    return source, Intake.of(source.origin, loading.get("max_length"), loading.get("image_tokens"))
