"""Reading one tool call from the text in which a model wrote it."""

import json
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from checkpoints_convert.parsing import within_limits
from jaxllm.text.reply_formats import NAME, PARAMETER, QUOTE, ReplyFormat
from jaxllm.text.schemas import is_nullable
from jaxllm.text.tool_schemas import alternatives, argument_schema, surely_fits

# It stands inside the text of a special token that the model spelled in plain tokens, so that this is no marker.
SPELLED = "\ufdd0"
PYTHON_CONSTANTS = {"True": "true", "False": "false", "None": "null"}  # as templates print them
_JSON_STRING = r'"(?:[^"\\]|\\.)*"'
_QUOTED_PART = re.compile(
    rf"{re.escape(QUOTE)}(?P<string>.*?)(?:{re.escape(QUOTE)}|\Z)|{_JSON_STRING}"
    r'|(?<=[{,])(?P<key>[^][{},:"<]*[^][{},:"<\s])\s*(?=:)|(?P<null>None)|[{}]',
    re.DOTALL,
)
_PARAMETER = re.compile(rf"\s*{PARAMETER[0]}([^>\n]*)>\n?(.*?)\n?{PARAMETER[1]}", re.DOTALL)


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_call(text: str, format_: ReplyFormat, tools: Mapping[str, Any]) -> tuple[Call, int] | None:
    """The call to one of the tools that begins `text`, after any lead or separator, and where it ends."""
    start = re.match(rf"\s*(?:{spaced_pattern(format_.lead)})?(?:{spaced_pattern(format_.separator or '')})?\s*", text)
    assert start
    read = _read_object if format_.heads[0].lstrip().startswith("{") else _read_between_markers
    with suppress(ValueError, RecursionError):
        name, arguments, end = read(text, start.end(), format_, tools)
        if isinstance(name, str) and name in tools and isinstance(arguments, dict):
            return Call(name, arguments), end
    return None


def read_json(text: str, start: int = 0) -> tuple[Any, int]:
    """A value and its end. It can be written as JSON again, so NaN is an error, and 1e999 is the largest float."""

    def finite(number: str) -> float:
        return max(min(float(number), sys.float_info.max), -sys.float_info.max)

    decoder = json.JSONDecoder(parse_float=finite, parse_constant=int)
    value, end = decoder.raw_decode(text, len(text) - len(text[start:].lstrip()))
    if SPELLED in text:
        value = decoder.decode(text[start:end].replace(SPELLED, ""))
    return within_limits(value), end


def may_begin_call(text: str, format_: ReplyFormat) -> bool:
    """Whether the text agrees, as far as it goes, with what stands between an opening and the tool's name."""
    own = _squeezed(text[:200]).rstrip("\ufffd")  # the reply may end inside a character
    return any(own.startswith(start) or start.startswith(own) for start in _starts(format_))


def has_begun_head(text: str, format_: ReplyFormat) -> bool:
    """Two characters after an opening tell a call from a mention of its marker."""
    return _squeezed(text[:200]).startswith(tuple(start[:2] for start in _starts(format_)))


def has_reached_name(text: str, format_: ReplyFormat) -> bool:
    return _squeezed(text[:200]).startswith(_starts(format_))


def _starts(format_: ReplyFormat) -> tuple[str, ...]:
    heads = [head.partition(NAME)[0] for head in format_.heads]
    return tuple(_squeezed(before + head) for before in (format_.lead, format_.separator or "") for head in heads)


def _squeezed(text: str) -> str:
    return "".join(text.split())


def spaced_pattern(marker: str) -> str:
    """A pattern in which the marker's whitespace is optional."""
    return r"\s*".join(map(re.escape, re.split(r"\s+", marker)))


def _read_object(text: str, start: int, _: ReplyFormat, __: Mapping[str, Any]) -> tuple[Any, Any, int]:
    """The call is JSON as a whole. Templates differ in the order of its keys, and in their name for the arguments."""
    call, end = read_json(text, start)
    if not isinstance(call, dict) or len(call.keys() - {"name", "type", "id"}) != 1:
        raise ValueError
    return call.get("name"), call.get("arguments", call.get("parameters")), end


def _read_between_markers(
    text: str, start: int, format_: ReplyFormat, tools: Mapping[str, Any]
) -> tuple[Any, Any, int]:
    names = "|".join(map(re.escape, sorted(tools, key=len, reverse=True)))
    heads = (re.compile(spaced_pattern(head).replace(NAME, f"({names})")) for head in format_.heads)
    if not (head := next(filter(None, (pattern.match(text, start) for pattern in heads)), None)):
        raise ValueError
    if format_.syntax == "tags":
        arguments, end = _read_tags(text, head.end(), tools[head[1]])
    else:
        arguments, end = (_read_quoted if format_.syntax == "quoted" else read_json)(text, head.end())
    if not (tail := re.compile(r"\s*" + spaced_pattern(format_.tails[0])).match(text, end)):
        raise ValueError
    return head[1], arguments, tail.end()


def _read_quoted(text: str, start: int) -> tuple[Any, int]:
    """Reads `{city:<|"|>Tokyo<|"|>}`. Any value in it may also be JSON."""
    pieces: list[str] = []
    depth = 0
    for part in _QUOTED_PART.finditer(text, start):
        if part.lastgroup == "string":
            as_json = json.dumps(part["string"], ensure_ascii=False)
        elif part.lastgroup == "key":
            as_json = json.dumps(part["key"].strip())
        else:
            as_json = PYTHON_CONSTANTS.get(part[0], part[0])
        pieces += [text[start : part.start()], as_json]
        start = part.end()
        depth += (part[0] == "{") - (part[0] == "}")
        if not depth:
            break
    return read_json("".join(pieces))[0], start


def _read_tags(text: str, start: int, schema: dict[str, Any]) -> tuple[dict[str, Any], int]:
    arguments = {}
    while parameter := _PARAMETER.match(text, start):
        key, value = (part.replace(SPELLED, "") for part in parameter.groups())
        arguments[key] = _typed(value, argument_schema(schema, key), schema)
        start = parameter.end()
    return arguments, start


def _typed(text: str, schema: Any, root: dict[str, Any]) -> Any:
    """A value is bare text, so only its schema tells 5 from "5"."""
    cases = alternatives(schema, root)
    if any(isinstance(case.get("enum"), list) and text in case["enum"] for case in cases):
        return text
    as_json = PYTHON_CONSTANTS.get(text.strip(), text.strip())
    try:
        value, end = read_json(as_json)
    except (ValueError, RecursionError):
        return text
    if isinstance(value, str):  # only a string with such rules is written as JSON
        fits = any(case.keys() & {"pattern", "format"} for case in cases)
    else:
        may_be_text = any(case.get("type") == "string" for case in cases)
        fits = not may_be_text or surely_fits(value, schema, root) or (value is None and any(map(is_nullable, cases)))
    return value if fits and end == len(as_json) else text
