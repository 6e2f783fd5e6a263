"""Reading a file of prompts, and checking them before the weights load."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxLLMError, blaming, brief
from jaxllm.files import JSONL_SUFFIXES, parse_json_object, read_lines
from jaxllm.inference.records import RECORD_KEYS, Record, as_record, check_record, warn_of_note

RESULT_KEYS = ("text", "token_ids", "finish_reason", "top_logprobs", "settings")


def read_prompt_file(file: Path) -> dict[str, Record]:
    """Each record has for its key the place to name if it is at fault."""
    if not (lines := read_lines(file)):
        raise JaxLLMError(f"{file} holds no prompt.")
    is_json = file.suffix.lower() in JSONL_SUFFIXES
    return {where: _from_json(line, where) if is_json else {"prompt": line} for where, line in lines.items()}


def listed_records(prompts: Iterable[Any]) -> dict[str, Record]:
    """The same for a script's prompts. Each must be JSON, because its result holds a copy of it."""
    records = {}
    for number, prompt in enumerate(prompts, 1):
        where = f"Prompt {number}"
        with blaming(where):
            line = as_json(as_record(prompt))
        records[where] = _from_json(line, where)
    if not records:
        raise JaxLLMError("There is no prompt.")
    return records


def as_json(value: Any) -> str:
    """An array becomes a list, and a pydantic class its schema."""

    def converted(item: Any) -> Any:
        return item.tolist() if hasattr(item, "tolist") else item.model_json_schema()

    try:
        return json.dumps(value, default=converted)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise JaxLLMError(f"{brief(value)} must be JSON, to be copied to a result.") from None


def _from_json(line: str, where: str) -> Record:
    with blaming(where):
        record = parse_json_object(f'{{"prompt": {line}}}' if line.lstrip().startswith('"') else line)
        check_record(record)
        for key in record:
            if key in RESULT_KEYS:
                raise JaxLLMError(f'"{key}" is a key of the result. Rename it.')
            if key not in RECORD_KEYS:
                warn_of_note(key)
        return record
