"""Reading prompts from an argument, a file or standard input, and checking them before the weights load."""

import json
import re
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.errors import JaxLLMError, blaming
from jaxllm.files import JSONL_SUFFIXES, decode_text, parse_json_object, read_lines
from jaxllm.inference.options import SamplingOptions
from jaxllm.inference.token_ids import checked_prompt

if TYPE_CHECKING:
    from jaxllm.text.tokenizer import Tokenizer

# "prompt" or "messages", any sampling options of its own, and other keys, which are copied to its result.
Record = dict[str, Any]
RESULT_KEYS = ("text", "token_ids", "finish_reason", "top_logprobs", "settings")
_LOOKS_LIKE_AN_OPTION = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}


def read_prompts(prompt: str | None, file: Path | None) -> dict[str, Record]:
    """Each by the place to name if it is at fault."""
    if file is not None:
        if prompt is not None:
            raise JaxLLMError("Give a PROMPT or --prompt-file, not both.")
        if not (lines := read_lines(file)):
            raise JaxLLMError(f"{file} holds no prompt.")
        is_json = file.suffix.lower() in JSONL_SUFFIXES
        return {where: _from_json(line, where) if is_json else {"prompt": line} for where, line in lines.items()}
    if prompt is None and sys.stdin.isatty():
        raise JaxLLMError("No prompt. Give a PROMPT or --prompt-file, or pipe one in.")
    if prompt is None or prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not prompt:
        raise JaxLLMError("The prompt is empty.")
    return {"": {"prompt": prompt}}


def own_options(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in SamplingOptions.model_fields and value is not None}


def find_tokenizer(model: str, revision: str | None) -> "Tokenizer":
    """The tokenizer ahead of the weights, after the config, whose faults are the ones to hear of first."""
    from jaxllm.checkpoints.source import open_source
    from jaxllm.text.tokenizer import NO_TOKENIZER, read_tokenizer

    if (tokenizer := read_tokenizer(open_source(model, revision).folder)) is None:
        raise JaxLLMError(f"{model} {NO_TOKENIZER}. Use generate with --token-ids.")
    return tokenizer


def encode_prompts(
    records: dict[str, Record], model: str, loading: dict[str, Any], *, chat: bool, token_ids: bool
) -> list[list[int]]:
    from jaxllm.checkpoints.source import open_source

    prompts = {}
    for where, record in records.items():
        with blaming(where):
            prompts[where] = _as_given(record, chat=chat, token_ids=token_ids)
    spec = open_source(model, loading.get("revision")).description.spec
    limit, encoded = spec.checked_length(loading.get("max_length")), []
    has_text = any(not _is_ids(prompt) for prompt in prompts.values())
    tokenizer = find_tokenizer(model, loading.get("revision")) if has_text else None
    for where, prompt in prompts.items():
        with blaming(where):
            if tokenizer and not _is_ids(prompt):
                prompt = (
                    tokenizer.encode_prompt(prompt)
                    if isinstance(prompt, str)
                    else tokenizer.encode_chat(prompt, tools=records[where].get("tools"))
                )
            encoded.append(checked_prompt(prompt, spec, limit))
    return encoded


def _as_given(record: Record, *, chat: bool, token_ids: bool) -> Any:
    """Text, ids or messages."""
    prompt = record.get("prompt") or record["messages"]
    if not isinstance(prompt, str):
        return prompt
    if not token_ids:
        return [{"role": "user", "content": prompt}] if chat else prompt
    try:
        return [int(word) for word in re.findall(r"[^\s,\[\]]+", prompt)]
    except ValueError:
        raise JaxLLMError(f"With --token-ids a prompt is integers, like '1,42,7', not {prompt!r}.") from None


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list) and all(type(item) is int for item in prompt)


def _from_json(line: str, where: str) -> Record:
    with blaming(where):
        record = parse_json_object(f'{{"prompt": {line}}}' if line.lstrip().startswith('"') else line)
        prompt, messages = record.get("prompt"), record.get("messages")
        usable = messages is None and (isinstance(prompt, str) or _is_ids(prompt))
        if not (prompt or messages) or not (usable or (prompt is None and isinstance(messages, list))):
            found = ", ".join(map(json.dumps, record)) or "no key"
            raise JaxLLMError(f'expected one of "prompt" (text or ids) and "messages", not empty. It has {found}.')
        for key in record:
            if key in RESULT_KEYS:
                raise JaxLLMError(f'"{key}" is a key of the result. Rename it.')
            if key in _LOOKS_LIKE_AN_OPTION:
                raise JaxLLMError(f'"{key}" is called "{_LOOKS_LIKE_AN_OPTION[key]}" here.')
        SamplingOptions().updated(own_options(record))
        return record
