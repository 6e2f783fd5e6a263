"""Reading a file of prompts, and checking them before the weights load."""

import json
import re
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxllm.errors import JaxLLMError, blaming
from jaxllm.files import JSONL_SUFFIXES, parse_json_object, read_lines
from jaxllm.inference.options import SamplingOptions
from jaxllm.text.chats import CHAT_KEYS, SHAREGPT_KEYS, chat_arguments

if TYPE_CHECKING:
    from jaxllm.inference.intake import Intake
    from jaxllm.media.layout import Shown
    from jaxllm.media.parts import Media

# "prompt" or "messages", any sampling options of its own, and other keys, which are copied to its result.
Record = dict[str, Any]
RESULT_KEYS = ("text", "token_ids", "finish_reason", "top_logprobs", "settings")
_LOOKS_LIKE_AN_OPTION = {"max_tokens": "max_new_tokens", "max_completion_tokens": "max_new_tokens"}


def read_prompt_file(file: Path) -> dict[str, Record]:
    """Each record has for its key the place to name if it is at fault."""
    if not (lines := read_lines(file)):
        raise JaxLLMError(f"{file} holds no prompt.")
    is_json = file.suffix.lower() in JSONL_SUFFIXES
    return {where: _from_json(line, where) if is_json else {"prompt": line} for where, line in lines.items()}


def own_options(record: Record) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in SamplingOptions.model_fields and value is not None}


def parse_prompts(records: dict[str, Record], *, chat: bool, token_ids: bool) -> dict[str, Any]:
    prompts = {}
    for where, record in records.items():
        with blaming(where):
            prompts[where] = _as_given(record, chat=chat, token_ids=token_ids)
    return prompts


def encode_prompts(
    records: dict[str, Record], prompts: dict[str, Any], intake: "Intake", media: "Media"
) -> list["Shown"]:
    """`media` go with every prompt."""
    from jaxllm.text.tokenizer import NO_TOKENIZER

    if not (intake.tokenizer or all(map(_is_ids, prompts.values()))):
        raise JaxLLMError(f"The model {NO_TOKENIZER}. Use --token-ids.")
    encoded = []
    for where, prompt in prompts.items():
        with blaming(where):
            if isinstance(prompt, str) or _is_ids(prompt):
                if idle := [key for key in CHAT_KEYS if records[where].get(key)]:
                    warnings.warn(
                        f'"{idle[0]}" is only copied to the result, unless the prompt is a chat.', stacklevel=1
                    )
                encoded.append(intake.plain(prompt, media))
            else:
                messages, arguments = chat_arguments(prompt, records[where])
                encoded.append(intake.plain(*intake.chat_ids(messages, media, **arguments)))
    return encoded


def _as_given(record: Record, *, chat: bool, token_ids: bool) -> Any:
    """Text, ids or messages."""
    prompt = record.get("prompt") or _messages(record)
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


def _messages(record: Record) -> Any:
    """Beside a prompt, ShareGPT's keys are notes."""
    keys = ("messages",) if record.get("prompt") else ("messages", *SHAREGPT_KEYS)
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _is_chat(prompt: Any) -> bool:
    """TRL's files keep a chat under "prompt"."""
    return isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt)


def _from_json(line: str, where: str) -> Record:
    with blaming(where):
        record = parse_json_object(f'{{"prompt": {line}}}' if line.lstrip().startswith('"') else line)
        prompt, messages = record.get("prompt"), _messages(record)
        usable = messages is None and (isinstance(prompt, str) or _is_ids(prompt) or _is_chat(prompt))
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
