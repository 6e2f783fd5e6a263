"""A record is a prompt with its own options: a line of a prompt file, or a dict that `generate` is given."""

import difflib
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from numbers import Integral
from typing import TYPE_CHECKING, Any

from checkpoints_convert.parsing import parse_json
from jaxllm.data.tables import SpreadsheetRow
from jaxllm.errors import JaxLLMError
from jaxllm.requests.generation_config import CONFIG_ONLY, UNSUPPORTED
from jaxllm.requests.options import MEDIA_KEYS, OPTION_NAMES, SamplingOptions
from jaxllm.text.chats import CHAT_KEYS, SHAREGPT_KEYS, chat_arguments, read_template_kwargs

if TYPE_CHECKING:
    from jaxllm.media.parts import Media
    from jaxllm.requests.prepare import RequestBuilder
    from jaxllm.requests.request import Prompt

# "prompt" or "messages", any options of its own, and notes, which a batch job copies to its result.
Record = dict[str, Any]
_CHOICE_KEYS = ("tool_choice", "parallel_tool_calls", "continue_final_message", "add_generation_prompt")
CHAT_FIELDS = (*CHAT_KEYS, *_CHOICE_KEYS)
RECORD_KEYS = frozenset({"prompt", "messages", *SHAREGPT_KEYS, *CHAT_FIELDS, *MEDIA_KEYS, *OPTION_NAMES})

# Other engines' names for what jaxllm does.
_OTHER_NAMES = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "repeat_penalty": "repetition_penalty",
    "beam_width": "num_beams",
    "min_tokens": "min_new_tokens",
    "num_return_sequences": "n",
    "use_beam_search": "num_beams",
    "do_sample": "temperature",
    "stop_sequences": "stop",
    "stop_strings": "stop",
    "eos_token_id": "stop_token_ids",
    "guided_json": "json_schema",
    "guided_regex": "regex",
    "guided_choice": "regex",
    "structured_outputs": "json_schema",
    "function_call": "tool_choice",
}
# Their options that it lacks, with the values that switch them off. A dataset may well mean "constraints" as a note.
_LACKING = {name: off for name, off in UNSUPPORTED.items() if name not in (*OPTION_NAMES, *_OTHER_NAMES, "constraints")}
_LACKING |= CONFIG_ONLY | {"best_of": 1, "guided_grammar": None, "allowed_token_ids": [], "bad_words": []}
_LACKING |= {"echo": False, "early_stopping": False, "diversity_penalty": 0}
_LACKING |= {"include_stop_str_in_output": False, "truncate_prompt_tokens": None, "prompt_logprobs": None}
# Keys that may be meant either as an option or as a note.
_DOUBTFUL = {"schema", "grammar", "max_length", "suffix"}
_OPTION_GROUPS = ("sampling_params", "generation_kwargs")
_READ_KEYS = frozenset({*RECORD_KEYS, *_OTHER_NAMES, *_LACKING, *_OPTION_GROUPS})
_TEXT_KEYS = ("prompt", "system", "system_prompt", "regex", "reasoning_effort")
# A plain prompt has no place for what these tell the model.
CHAT_CONTENT_KEYS = ("system", "system_prompt", "documents")


def as_record(prompt: Any) -> Record:
    """Ids in an array or a range become a list."""
    record = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    if hasattr(record.get("prompt"), "tolist"):
        record["prompt"] = record["prompt"].tolist()
    elif isinstance(record.get("prompt"), range):
        record["prompt"] = list(record["prompt"])
    return record


def from_row(row: dict[str, Any]) -> Record:
    """A table's empty cell, which pandas spells NaN, sets nothing. A spreadsheet holds a list or an object as JSON."""
    if not isinstance(row, SpreadsheetRow):
        return {key: x for key, x in row.items() if not (key in _READ_KEYS and isinstance(x, float) and math.isnan(x))}
    cells = row.lowered(_READ_KEYS)
    filled = {key: cell for key, cell in cells.items() if cell or (key and key not in _READ_KEYS)}
    return {key: _cell_value(key, cell) for key, cell in filled.items()}


def _cell_value(key: str, cell: str) -> Any:
    if key not in _READ_KEYS or key in _TEXT_KEYS:
        return cell
    # A stop string such as 12 or true is text.
    with suppress(ValueError):
        if cell.lstrip().startswith("[") or key != "stop":
            return parse_json(cell.lower() if cell.isalpha() else cell)  # Excel writes TRUE
    return cell


def check_record(record: Mapping[str, Any]) -> None:
    """Refuses a record without one prompt, and a key that would change the answer and is not followed."""
    prompt, messages = record.get("prompt"), _messages(record)
    usable = messages is None and (isinstance(prompt, str) or _is_ids(prompt) or _is_chat(prompt))
    if not (usable or (prompt is None and isinstance(messages, list | tuple))) or not len(messages or prompt or ()):
        found = ", ".join(json.dumps(str(key)) for key in record) or "no key"
        raise JaxLLMError(f'expected one of "prompt" (text or ids) and "messages", not empty. It has {found}.')
    for key, value in record.items():
        if key in _OTHER_NAMES and value is not None:
            raise JaxLLMError(f'"{key}" is called "{_OTHER_NAMES[key]}" here.')
        if key in _LACKING and value is not None and not _equals(value, _LACKING[key]):
            raise JaxLLMError(f'"{key}" would change the answer, and is not supported. Remove it.')
        if key in _OPTION_GROUPS and isinstance(value, Mapping) and value:
            raise JaxLLMError(f'"{key}" is not read. Give each option as a key of the record, or rename it.')


@lru_cache(1024)
def _option_like(note: str) -> str | None:
    """The option of which a note's key may be a misspelling."""
    return next(iter(difflib.get_close_matches(note.lower(), sorted(RECORD_KEYS), n=1, cutoff=0.85)), None)


def _is_valid(option: str, value: Any) -> bool:
    try:
        SamplingOptions().merged({option: value})
    except JaxLLMError:
        return False
    return value is not None


def check_job_note(key: str, value: Any) -> None:
    """A batch job copies a note to its result. One that is a sampling option but for its spelling is refused."""
    if meant := _option_like(key):
        if _is_valid(meant, value):
            raise JaxLLMError(f'"{key}" is not an option. Did you mean "{meant}"? If it is a note, rename it.')
        warnings.warn(f'"{key}" is only copied to the result. Did you mean "{meant}"?', stacklevel=1)
    elif key in _DOUBTFUL:
        warnings.warn(f'"{key}" is not an option, and is only copied to the result.', stacklevel=1)


def check_notes(record: Mapping[str, Any]) -> None:
    """Serves a call that has no result file to copy notes to."""
    for key in record.keys() - RECORD_KEYS:
        if meant := _option_like(str(key)):
            raise JaxLLMError(f'"{key}" is not an option. Did you mean "{meant}"?')
        warnings.warn(f'A record\'s "{key}" is not an option, so it has no effect.', stacklevel=1)


def own_options(record: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name in OPTION_NAMES and value is not None}


def with_common_fields(record: Mapping[str, Any], common: Mapping[str, Any]) -> Record:
    """`common` holds some of CHAT_FIELDS for every record. A record's own win, and template kwargs are merged."""
    merged = dict(record) | {key: value for key, value in common.items() if record.get(key) is None}
    if kwargs := read_template_kwargs(common.get("chat_template_kwargs")):
        merged["chat_template_kwargs"] = kwargs | read_template_kwargs(record.get("chat_template_kwargs"))
    return merged


def encode_record(
    record: Mapping[str, Any], builder: "RequestBuilder", media: "Media", *, chat: bool = False, token_ids: bool = False
) -> "Prompt":
    """`media` serve a record that has none of its own. `chat` and `token_ids` say how to read a prompt of text."""
    from jaxllm.media.parts import listed_media

    own = listed_media(*map(record.get, MEDIA_KEYS))
    media = {kind: own[kind] or sources for kind, sources in media.items()}
    prompt = read_prompt(record, chat=chat, token_ids=token_ids)
    if isinstance(prompt, str) or (record.get("prompt") and _is_ids(prompt)):
        for key in ("tools", "functions", "tool_choice"):
            if record.get(key) not in (None, "", [], "none", "auto"):
                raise JaxLLMError(f'"{key}" needs a chat. Give "messages" in place of a plain prompt.')
        if lost := [key for key in CHAT_CONTENT_KEYS if record.get(key)]:
            raise JaxLLMError(f'"{lost[0]}" needs a chat. Give "messages" or --chat; or rename it, if it is a note.')
        if idle := [key for key in CHAT_KEYS if record.get(key)]:
            warnings.warn(f'"{idle[0]}" has no effect unless the prompt is a chat.', stacklevel=1)
        return builder.encode(prompt, media)
    messages, arguments = chat_arguments(prompt, record)
    return builder.encode_chat(messages, media, **arguments, **{key: record.get(key) for key in _CHOICE_KEYS})


def read_prompt(record: Mapping[str, Any], *, chat: bool, token_ids: bool) -> Any:
    """Text, ids or messages."""
    prompt = _messages(record) if record.get("prompt") is None else record["prompt"]
    if not isinstance(prompt, str):
        return prompt
    if not token_ids:
        return [{"role": "user", "content": prompt}] if chat else prompt
    try:
        return [int(word) for word in split_ids(prompt)]
    except ValueError:
        raise JaxLLMError(f"With --token-ids a prompt is integers, like '1,42,7', not {prompt!r}.") from None


def split_ids(text: str) -> list[str]:
    """The words of a list of ids that was typed like 1,42,7 or [1, 42, 7]."""
    return re.findall(r"[^\s,\[\]]+", text)


def _equals(value: Any, other: Any) -> bool:
    return (value.tolist() if hasattr(value, "tolist") else value) == other


def _is_ids(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and all(_is_integer(item) for item in prompt)


def _is_integer(item: Any) -> bool:
    return isinstance(item, Integral) and not isinstance(item, bool)


def _messages(record: Mapping[str, Any]) -> Any:
    """Beside a prompt, ShareGPT's keys are notes."""
    keys = ("messages",) if record.get("prompt") else ("messages", *SHAREGPT_KEYS)
    return next((record[key] for key in keys if record.get(key) is not None), None)


def _is_chat(prompt: Any) -> bool:
    """TRL's files keep a chat under "prompt"."""
    return isinstance(prompt, list) and all(isinstance(item, dict) for item in prompt)
