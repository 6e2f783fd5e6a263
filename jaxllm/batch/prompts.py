"""Reading a file of prompts, and checking them before the weights load."""

import json
from collections.abc import Iterable
from datetime import date, time, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Any
from uuid import UUID

from jaxllm.data.records import all_records, holds_records, text_pieces
from jaxllm.errors import JaxLLMError, blaming, brief
from jaxllm.files import BOM, parse_json_object
from jaxllm.requests.records import RECORD_KEYS, Record, as_record, check_job_note, check_record, from_row

RESULT_KEYS = ("text", "token_ids", "finish_reason", "top_logprobs", "settings")


def read_prompt_file(file: Path) -> dict[str, Record]:
    """Each record has for its key the place to name if it is at fault. Plain text has a prompt a line."""
    if holds_records(file):
        records = {where: _checked(value, where) for where, value in all_records(file).items()}
    else:
        lines = enumerate((line.lstrip(BOM) for line in "".join(text_pieces(file)).split("\n")), 1)
        records = {f"{file}, line {number}": {"prompt": line} for number, line in lines if line.strip()}
    if not records:
        raise JaxLLMError(f"{file} holds no prompt.")
    return records


def listed_records(prompts: Iterable[Any]) -> dict[str, Record]:
    """The same for a script's prompts."""
    records = {}
    for number, prompt in enumerate(prompts, 1):
        records[f"Prompt {number}"] = _checked(as_record(prompt), f"Prompt {number}")
    if not records:
        raise JaxLLMError("There is no prompt.")
    return records


def as_json(value: Any) -> str:
    """An array becomes a list, a table's date or decimal its text, and a pydantic class its schema."""

    def converted(item: Any) -> Any:
        if isinstance(item, date | time | timedelta | Decimal | UUID):
            return str(item)
        return item.tolist() if hasattr(item, "tolist") else item.model_json_schema()

    try:
        return json.dumps(value, default=converted)
    except (AttributeError, TypeError, ValueError, RecursionError):
        raise JaxLLMError(f"{brief(value)} must be JSON, to be copied to a result.") from None


def _checked(value: Record | str, where: str) -> Record:
    """A string is JSON. Any record must be, because its result holds a copy of it."""
    with blaming(where):
        line = value if isinstance(value, str) else as_json(from_row(value))
        record = from_row(parse_json_object(f'{{"prompt": {line}}}' if line.lstrip()[0] in '"[' else line))
        check_record(record)
        for key, item in record.items():
            if key in RESULT_KEYS:
                raise JaxLLMError(f'"{key}" is a key of the result. Rename it.')
            if key not in RECORD_KEYS:
                check_job_note(key, item)
        return record
