"""Reading prompts from an argument, a file or standard input."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jaxllm.errors import JaxLLMError
from jaxllm.files import decode_text, read_text

if TYPE_CHECKING:
    from jaxllm.text.tokenizer import Tokenizer


def read_prompts(prompt: str | None, file: Path | None) -> list[str]:
    if file is not None:
        if prompt is not None:
            raise JaxLLMError("Give a PROMPT or --prompt-file, not both.")
        return _from_file(file)
    if prompt is None and sys.stdin.isatty():
        raise JaxLLMError("No prompt. Give a PROMPT or --prompt-file, or pipe one in.")
    if prompt is None or prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not prompt:
        raise JaxLLMError("The prompt is empty.")
    return [prompt]


def find_tokenizer(model: str, revision: str | None) -> "Tokenizer":
    """The tokenizer ahead of the weights, after the config, whose faults are the ones to hear of first."""
    from jaxllm.checkpoints.source import open_source
    from jaxllm.text.tokenizer import NO_TOKENIZER, read_tokenizer

    if (tokenizer := read_tokenizer(open_source(model, revision).folder)) is None:
        raise JaxLLMError(f"{model} {NO_TOKENIZER}. Use generate with --token-ids.")
    return tokenizer


def parse_token_ids(prompt: str) -> list[int]:
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", prompt)]
    except ValueError:
        raise JaxLLMError(f"With --token-ids a prompt is integers, like '1,42,7', not {prompt!r}.") from None


def _from_file(file: Path) -> list[str]:
    # Not splitlines, which would also cut at characters such as U+2028 inside a prompt.
    lines = [(number, line) for number, line in enumerate(read_text(file).split("\n"), 1) if line.strip()]
    if not lines:
        raise JaxLLMError(f"{file} holds no prompt.")
    if file.suffix.lower() == ".jsonl":
        return [_from_json(line, f"{file}, line {number}") for number, line in lines]
    return [line for _, line in lines]


def _from_json(line: str, where: str) -> str:
    try:
        value = json.loads(line)
    except json.JSONDecodeError as error:
        raise JaxLLMError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from None
    if isinstance(value, dict) and (others := [key for key in value if key != "prompt"]):
        raise JaxLLMError(f'{where}: the only key read is "prompt", and it has "{others[0]}".')
    prompt = value.get("prompt") if isinstance(value, dict) else value
    if not isinstance(prompt, str) or not prompt:
        raise JaxLLMError(f'{where}: expected {{"prompt": "text"}} or "text", and not empty.')
    return prompt
