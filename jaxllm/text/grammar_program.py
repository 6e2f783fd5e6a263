"""The program of a helper process that tries compiling grammars, under limits on time and memory.

llguidance's own limits do not cover the compiling of a JSON schema, for which a few kB can take minutes or gigabytes.
"""

import json
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import Any

import psutil

END_ID = 256  # the only special token of the vocabulary here


class _Bytes:
    """A tokenizer as llguidance takes one."""

    def __init__(self) -> None:
        self.tokens = [*(bytes([byte]) for byte in range(END_ID)), b"<end>"]
        self.bos_token_id, self.eos_token_id, self.special_token_ids = None, END_ID, [END_ID]

    def __call__(self, text: bytes) -> list[int]:
        return list(text)


def _trial(llguidance: Any, seconds: float, memory: int, grammars: list[str], starts: bool) -> dict[str, Any]:
    """The faults of each grammar. Or, if the one grammar `starts`, the bytes that it holds after its first mask."""
    before = psutil.Process().memory_info()
    signal.setitimer(signal.ITIMER_PROF, seconds)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Rust aborts when it runs out of memory
    with suppress(ValueError, OSError):  # if a lower limit already holds, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (before.vms + memory, resource.getrlimit(resource.RLIMIT_AS)[1]))
    tokenizer = llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Bytes()))
    if not starts:
        return {"faults": [llguidance.LLMatcher.validate_grammar_with_warnings(x, tokenizer)[1] for x in grammars]}
    matcher = llguidance.LLMatcher(tokenizer, *grammars, log_level=0)
    matcher.compute_bitmask()
    return {"bytes": psutil.Process().memory_info().rss - before.rss}


def main() -> None:
    import llguidance

    # A parent that ignores or blocks the signal passes that on.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    for line in sys.stdin:
        # Each job has a process of its own, so that what an earlier one freed does not hide what this one takes.
        if not os.fork():
            answer = _trial(llguidance, **json.loads(line))
            signal.setitimer(signal.ITIMER_PROF, 0)  # or the job could get a second answer
            print(json.dumps(answer), flush=True)
            os._exit(0)
        if status := os.waitstatus_to_exitcode(os.wait()[1]):
            print(json.dumps({"status": status}), flush=True)


if __name__ == "__main__":
    main()
