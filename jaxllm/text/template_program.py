"""The program of a helper process that renders chat templates, with the helpers that transformers gives them.

It reads a job from each line of its input, and writes a line in answer. It imports nothing of jaxllm's, to start fast.
"""

import gc
import json
import resource
import signal
import sys
from contextlib import suppress
from datetime import datetime
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

CLOCK = "the time"  # among the variables, what `strftime_now` takes for now. No template can name it.
_LONGEST_FAULT = 500  # characters


class Allowance(NamedTuple):
    seconds: float  # of CPU time, so that a busy machine refuses nothing more
    memory: int  # bytes
    characters: int  # of output


class _GenerationTag(Extension):
    """`{% generation %}` marks an answer for training, and renders as its body."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


@lru_cache(maxsize=8)
def _compile(template: str) -> jinja2.Template:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", _GenerationTag]
    )
    # Jinja's own tojson escapes HTML and everything outside ASCII.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False, **options})
    environment.globals["raise_exception"] = raise_exception
    return environment.from_string(template)


def _memory_at_start() -> int:
    """Bytes of address space, of which an allocator may reserve a great deal. Only Linux tells, and limits it."""
    sizes = Path("/proc/self/statm")
    return int(sizes.read_text().split()[0]) * resource.getpagesize() if sizes.exists() else 0


def _impose(seconds: float, memory: int) -> None:
    signal.setitimer(signal.ITIMER_PROF, seconds)  # its signal ends the process, even inside C code
    with suppress(ValueError, OSError):  # if a lower limit already holds, or the system has none
        resource.setrlimit(resource.RLIMIT_AS, (memory, resource.getrlimit(resource.RLIMIT_AS)[1]))


def _answer(allowance: Allowance, template: str, variables: dict[str, Any]) -> dict[str, str]:
    """The text, or else the fault."""
    try:
        now = datetime.fromisoformat(variables.pop(CLOCK)) if CLOCK in variables else datetime.now()
        text = _compile(template).render({"strftime_now": lambda pattern: now.strftime(pattern)} | variables)
    except MemoryError:
        return {"fault": f"it needs over {allowance.memory >> 20:,} MiB, which is the limit for this chat."}
    except jinja2.TemplateSyntaxError as error:
        return {"fault": f"line {error.lineno}: {str(error.message)[:_LONGEST_FAULT]}"}
    except Exception as error:  # a template is a program, and can fail in any way
        return {"fault": " ".join(str(error)[:_LONGEST_FAULT].split())}
    if len(text) > allowance.characters:
        return {"fault": f"it writes over {allowance.characters:,} characters, which is the limit for this chat."}
    return {"text": text}


def main() -> None:
    # A parent that ignores or blocks the signal passes that on.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    own_memory = _memory_at_start()
    # A job is two lines, so that its allowance holds before its chat is read.
    for line in sys.stdin:
        allowance = Allowance(*json.loads(line))
        _impose(allowance.seconds, own_memory + allowance.memory)
        answer = _answer(allowance, *json.loads(sys.stdin.readline()))
        print(json.dumps(answer), flush=True)
        if "fault" in answer:
            gc.collect()  # or what it left in cycles would count against the next job


if __name__ == "__main__":
    main()
