"""Reading a file of prompts, and checking them before the weights load."""

import json
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from jaxllm.errors import JaxLLMError, blaming, brief
from jaxllm.files import JSONL_SUFFIXES, parse_json_object, read_lines
from jaxllm.inference.records import RECORD_KEYS, Record, as_record, check_record, option_like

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
        try:
            line = json.dumps(as_record(prompt), default=lambda array: array.tolist())
        except (AttributeError, TypeError, ValueError, RecursionError):
            raise JaxLLMError(f"{where} must be JSON, to be copied to its result, not {brief(prompt)}.") from None
        records[where] = _from_json(line, where)
    if not records:
        raise JaxLLMError("There is no prompt.")
    return records


def _from_json(line: str, where: str) -> Record:
    with blaming(where):
        record = parse_json_object(f'{{"prompt": {line}}}' if line.lstrip().startswith('"') else line)
        check_record(record)
        for key in record:
            if key in RESULT_KEYS:
                raise JaxLLMError(f'"{key}" is a key of the result. Rename it.')
            if key not in RECORD_KEYS and (meant := option_like(key)):
                warnings.warn(f'"{key}" is only copied to the result. Did you mean "{meant}"?', stacklevel=1)
        return record
