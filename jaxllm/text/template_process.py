"""Rendering a chat template in a helper process, under limits on its time, memory and output.

Jinja's sandbox keeps a template from the system, but not from looping or allocating without end, and a single filter
or comparison can do either.
"""

import json
import signal
from collections.abc import Mapping
from typing import Any

from jaxllm import helper_process
from jaxllm.errors import JaxLLMError
from jaxllm.text import template_program
from jaxllm.text.template_program import Allowance

BASE_ALLOWANCE = Allowance(seconds=2, memory=2**29, characters=2**20)


def render(template: str, variables: Mapping[str, Any]) -> str:
    """`variables` are JSON data, and include the `messages`."""
    job = json.dumps([template, variables])
    allowance = _allowance(len(job), len(variables["messages"]))
    answer = helper_process.ask(template_program.__file__, f"{json.dumps(allowance)}\n{job}")
    if "text" in answer:
        return answer["text"]
    if answer.get("status") == -signal.SIGPROF:
        fault = f"it runs for over {allowance.seconds:.1f} s, which is the limit for this chat."
    else:
        fault = answer["fault"] if "fault" in answer else f"its process ended with status {answer['status']}."
    raise JaxLLMError(f"The chat template failed: {fault}")


def _allowance(size: int, messages: int) -> Allowance:
    """It grows with the job's bytes, and with its messages, since some templates search them all for each one."""
    return Allowance(
        seconds=BASE_ALLOWANCE.seconds + size / 10**6 + messages / 100,
        memory=BASE_ALLOWANCE.memory + 64 * size,
        characters=BASE_ALLOWANCE.characters + 16 * size,
    )
