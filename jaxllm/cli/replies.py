"""Printing a reply as it comes."""

import json
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING

from jaxllm.cli.process import note, show

if TYPE_CHECKING:
    from jaxllm.engine.sequence import Sequence
    from jaxllm.text.reply_parser import Delta


def note_if_cut(sequence: "Sequence", whose: str = "The reply") -> None:
    """Says so if the context ended a reply that was allowed more tokens."""
    if sequence.finish_reason == "length" and sequence.limit < sequence.options.max_new_tokens:
        length = len(sequence.prompt) + sequence.limit
        note(f"{whose} was cut, because the context of {length} tokens is full. --max-length sets its size.")


def print_reply(deltas: Iterable["Delta"], texts: list[str]) -> None:
    """Prints a thought to standard error, and each call as a line of JSON. `texts` gains the text, up to any Ctrl-C."""
    from jaxllm.devices import hosts

    in_thought = in_line = False
    try:
        for delta in deltas:
            in_thought |= bool(delta.reasoning)
            ends_thought = in_thought and bool(delta.text or delta.tool_calls)
            if hosts.is_first():
                show(delta.reasoning, end="\n" * ends_thought, file=sys.stderr)
            in_thought &= not ends_thought
            texts.append(delta.text)
            show(delta.text, end="")
            in_line |= bool(delta.text)
            for call in delta.tool_calls:
                show("\n" * in_line + json.dumps(call["function"], ensure_ascii=False), end="")
                in_line = True
    finally:
        print(flush=True)
