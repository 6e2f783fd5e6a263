"""Taking prompts and options from the arguments, a file or standard input."""

import os
import sys
from pathlib import Path
from typing import Any

from checkpoints_convert.parsing import parse_json
from jaxllm.batch.prompts import read_prompt_file
from jaxllm.errors import JaxLLMError, brief
from jaxllm.files import decode_text, read_text
from jaxllm.requests.records import Record, split_ids


def read_prompts(prompt: str | None, file: Path | None) -> dict[str, Record]:
    """Each record has for its key the place to name if it is at fault."""
    if file is not None:
        if prompt is not None:
            raise JaxLLMError("Give a PROMPT or --prompt-file, not both.")
        return read_prompt_file(file)
    if prompt is None and sys.stdin.isatty():
        raise JaxLLMError("No prompt. Give a PROMPT or --prompt-file, or pipe one in.")
    if prompt is None or prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not prompt:
        raise JaxLLMError("The prompt is empty.")
    return {"": {"prompt": prompt}}


def json_or_file(value: str, flag: str) -> Any:
    """A flag takes JSON, or the path of a file that holds it."""
    is_inline = value.lstrip().startswith(("{", "["))
    if not (is_inline or os.path.exists(value)):  # noqa: PTH110  (it takes a name of any length)
        raise JaxLLMError(f"{flag} takes JSON or a file of it, and {brief(value)} is neither.")
    try:
        return parse_json(value if is_inline else read_text(Path(value)))
    except ValueError as error:
        raise JaxLLMError(f"{flag if is_inline else value} is not valid JSON: {error}.") from None


def read_sampling(flags: dict[str, Any]) -> dict[str, Any]:
    """The flags as Python's options."""
    options = dict(flags)
    for name in options.keys() & {"json_schema", "logit_bias", "tools"}:
        options[name] = json_or_file(options[name], "--" + name.replace("_", "-"))
    if "stop_token_ids" in options:
        options["stop_token_ids"] = split_ids(",".join(options["stop_token_ids"]))
    return options
