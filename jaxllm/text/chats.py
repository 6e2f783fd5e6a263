"""The one reader of chats. It takes messages as APIs and datasets write them, and gives them in one form."""

import itertools
import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import JaxLLMError, blaming, brief

Messages = Sequence[Mapping[str, Any]]
Message = dict[str, Any]

NOT_A_CHAT = 'messages must be a list like [{"role": "user", "content": "Hello"}], and not empty.'
SYSTEM_ROLES = ("system", "developer")
ANSWER_ROLES = ("assistant", "model")
RESULT_ROLES = ("tool", "ipython")
THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys that a line of a file may have beside its messages.
_SYSTEM_KEYS = ("system", "system_prompt")
CHAT_KEYS = (
    *_SYSTEM_KEYS,
    "tools",
    "functions",
    "documents",
    "chat_template_kwargs",
    "enable_thinking",
    "reasoning_effort",
)
SHAREGPT_KEYS = ("conversations", "conversation")  # in place of "messages"
_OWN_VARIABLES = ("messages", "tools", "documents", "add_generation_prompt", "chat_template", "continue_final_message")
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "observation": "tool"}
_TEXT_PARTS = ("text", "input_text", "output_text")
_PICTURE_PARTS = ({"type": "image"}, {"type": "video"})
_NULL_IS_A_VALUE = ("default", "const")  # in a JSON schema


class Chat(NamedTuple):
    messages: list[Message]
    variables: dict[str, Any]  # `tools`, `documents` and whatever else the template is given


def read_chat(
    messages: Any,
    *,
    tools: Any = None,
    documents: Any = None,
    chat_template_kwargs: Any = None,
    pictures: bool = False,
    keeps_call_keys: bool = False,
) -> Chat:
    """With `pictures`, a bare part such as {"type": "image"} may stand for one.

    Some templates print a call whole, so a client's own keys are taken out of it, unless it `keeps_call_keys`.
    """
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise JaxLLMError(NOT_A_CHAT)
    messages, tools, documents, kwargs = _as_data([list(messages), tools, documents, chat_template_kwargs])
    padded = any(map(_is_padded, messages))
    read = []
    for number, message in enumerate(messages):
        with blaming(f"messages[{number}]"):
            read.append(_read_message(without_nulls(message) if padded else message, pictures=pictures))
        if "tool_calls" in read[-1] and not keeps_call_keys:
            read[-1]["tool_calls"] = list(map(_bare_call, read[-1]["tool_calls"]))
    variables = read_template_kwargs(kwargs)
    tools = from_json_text("tools", tools)
    meant = without_nulls(tools, keep=_NULL_IS_A_VALUE)
    variables["tools"] = (tools if meant == tools and not padded else without_nulls(tools)) or None
    is_listed = isinstance(documents, str) and documents.lstrip().startswith("[")
    variables["documents"] = without_nulls(from_json_text("documents", documents) if is_listed else documents) or None
    return Chat(read, variables)


def chat_arguments(messages: Any, record: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The messages of a line of a file, and the keyword arguments of `read_chat` that its other keys make."""
    if record.get("chat_template"):
        raise JaxLLMError('"chat_template" would change the prompt, and is not supported. Remove it.')
    tools = record.get("tools")
    if functions := from_json_text("functions", record.get("functions")):
        if tools or not isinstance(functions, list):
            raise JaxLLMError('"functions" is the older name of "tools". Give one list, under one of them.')
        tools = [{"type": "function", "function": function} for function in functions]
    kwargs = read_template_kwargs(record.get("chat_template_kwargs"))
    if (thinking := record.get("enable_thinking")) not in (None, ""):
        kwargs["enable_thinking"] = from_json_text("enable_thinking", str(thinking).lower())
    if effort := record.get("reasoning_effort"):
        kwargs["reasoning_effort"] = effort
    for key in _SYSTEM_KEYS:
        if record.get(key) and isinstance(messages, list):
            messages = _with_system(messages, record[key])
    return messages, {"tools": tools, "documents": record.get("documents"), "chat_template_kwargs": kwargs}


def read_template_kwargs(given: Any) -> dict[str, Any]:
    kwargs = from_json_text("chat_template_kwargs", given)
    if not isinstance(kwargs, Mapping | None):
        raise JaxLLMError(f'chat_template_kwargs must be like {{"enable_thinking": true}}, not {brief(given)}.')
    kwargs = {name: value for name, value in (kwargs or {}).items() if value is not None}
    if reserved := [name for name in kwargs if name in _OWN_VARIABLES]:
        raise JaxLLMError(f"chat_template_kwargs cannot set {reserved[0]}.")
    return kwargs


def from_json_text(name: str, value: Any) -> Any:
    """A table often holds a list or an object as JSON in a string. An empty cell holds nothing."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value) if value.strip() else None
    except ValueError as error:
        advice = "To put a list in a cell, write it with json.dumps; or use JSONL or Parquet"
        raise JaxLLMError(f'"{name}" is text, and not valid JSON ({error}): {brief(value)}. {advice}.') from None


def without_nulls(value: Any, keep: tuple[str, ...] = ()) -> Any:
    """An Arrow table gives every object in a column the keys of all the others, with null for their values."""
    if isinstance(value, dict):
        return {key: without_nulls(item, keep) for key, item in value.items() if item is not None or key in keep}
    return [without_nulls(item, keep) for item in value] if isinstance(value, list) else value


def _as_data(value: Any) -> Any:
    """An object, such as a client's tool call, becomes a dict of its attributes."""

    def converted(item: Any) -> Any:
        if isinstance(item, Mapping):
            return dict(item)
        if hasattr(item, "tolist"):
            return item.tolist()
        attributes = {name: x for name, x in getattr(item, "__dict__", {}).items() if not name.startswith("_")}
        return attributes or str(item)

    try:
        return parse_json(json.dumps(value, default=converted, skipkeys=True))
    except (RecursionError, ValueError) as error:
        raise JaxLLMError(f"The messages or tools cannot be given to the chat template: {error}.") from None


def _is_padded(message: Any) -> bool:
    """Only a table gives a user's message null calls. In any other chat, a null argument of a call is meant."""
    return isinstance(message, dict) and message.get("role") == "user" and message.get("tool_calls", ()) is None


def _with_system(messages: list[Any], system: Any) -> list[Any]:
    first = messages[0] if messages and isinstance(messages[0], Mapping) else {}
    if "system" not in (first.get("role"), first.get("from")):
        return [{"role": "system", "content": system}, *messages]
    if system not in (first.get("content"), first.get("value")):
        raise JaxLLMError('"system" differs from the system message that opens the chat. Remove one of them.')
    return messages


def _read_message(given: Any, *, pictures: bool) -> Message:
    message = {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else {}
    if "role" not in message and isinstance(message.get("from"), str):
        message = _from_sharegpt(message)
    if not isinstance(message.get("role"), str):
        raise JaxLLMError(f"must be a dict with a role and content, not {brief(given)}.")
    if message["role"] == "function":  # this and `function_call` are the older spellings of OpenAI's
        message["role"] = "tool"
    calls = from_json_text("tool_calls", message.pop("tool_calls", None)) or message.pop("function_call", None)
    if calls:
        message["tool_calls"] = list(map(_read_call, calls if isinstance(calls, list) else [calls]))
    thoughts = [message.pop(key) for key in THOUGHT_KEYS if key in message]
    if thought := next(filter(None, thoughts), None):
        message["reasoning_content"] = thought
    if message.get("images"):
        raise JaxLLMError('"images" is not read. Give each picture as a part of the content.')
    # A reply that ends in its thought has no content, and a tool may return nothing.
    may_be_empty = calls or message["role"] in (*ANSWER_ROLES, *RESULT_ROLES)
    content = _with_refusal(message.get("content", "" if may_be_empty else None), message.pop("refusal", None))
    if message["role"] in ANSWER_ROLES and isinstance(content, list):
        content = _without_thoughts(message, content)
    message["content"] = _read_content(content, is_result=message["role"] in RESULT_ROLES, pictures=pictures)
    return message


def _with_refusal(content: Any, refusal: Any) -> Any:
    """OpenAI's API gives a refusal apart from the content, and a template reads only the content."""
    if not refusal or refusal == content:
        return content
    if not content:
        return refusal
    if not isinstance(refusal, str):
        raise JaxLLMError(f'its "refusal" must be text, not {brief(refusal)}.')
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    return [*parts, {"type": "text", "text": f"\n\n{refusal}"}]


def _without_thoughts(message: Message, parts: list[Any]) -> list[Any]:
    """Some clients keep an answer's thought or refusal as a part of its content. The thought moves to the message."""
    kept = []
    for part in parts:
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in ("thinking", "reasoning", "redacted_thinking"):
            if isinstance(thought := part.get(kind) or part.get("text"), str):
                message.setdefault("reasoning_content", thought)
        else:
            kept.append({"type": "text", "text": part.get("refusal")} if kind == "refusal" else part)
    return kept


def _from_sharegpt(message: Message) -> Message:
    speaker, value = message.pop("from"), message.pop("value", None)
    if speaker == "function_call":
        return message | {"role": "assistant", "tool_calls": value}
    return message | {"role": _SHAREGPT_ROLES.get(speaker, speaker)} | ({} if value is None else {"content": value})


def _read_call(given: Any) -> Any:
    """OpenAI's API gives the arguments as JSON in a string, which a template would encode a second time."""
    if not isinstance(given, dict):
        return given
    call = {key: value for key, value in given.items() if value is not None}
    function = call["function"] if isinstance(call.get("function"), dict) else call
    if "name" not in function:
        raise JaxLLMError(f"a tool call must have a function with a name and arguments, not {brief(given)}.")
    arguments = function.get("arguments")
    if isinstance(arguments, str) and arguments.lstrip()[:1] in ("{", ""):
        with suppress(JaxLLMError):  # a call that was cut off stays in a client's history
            arguments = from_json_text("arguments", arguments)
    function["arguments"] = {} if arguments is None else arguments
    return call


def _bare_call(call: Any) -> Any:
    if not isinstance(call, dict):
        return call
    is_nested = isinstance(call.get("function"), dict)
    function = {key: (call["function"] if is_nested else call)[key] for key in ("name", "arguments")}
    outer = {key: call[key] for key in call if key in ("id", "type")}
    return outer | ({"type": "function", "function": function} if is_nested else function)


def is_json_result(message: Message) -> bool:
    """Whether the content is a tool's object or list, and not text or parts with pictures."""
    content = message["content"]
    return isinstance(content, dict) or (isinstance(content, list) and not any(x in _PICTURE_PARTS for x in content))


def _read_content(content: Any, *, is_result: bool, pictures: bool) -> Any:
    """Text parts are joined, since most templates expect a string. A tool's result may be any JSON value."""
    if isinstance(content, str):
        return content
    if isinstance(content, list) and (content or not is_result):
        parts = without_nulls(content)
        if all(_is_text_part(part) or (pictures and part in _PICTURE_PARTS) for part in parts):
            return _joined(parts)
    if is_result and content is not None:
        return content if isinstance(content, dict | list) else json.dumps(content, ensure_ascii=False)
    raise JaxLLMError(f"its content must be text, or a list of text parts, not {brief(content)}.")


def _joined(parts: list[Message]) -> str | list[Message]:
    """Also between pictures, or the halves of a special token could pass as text and then meet."""
    joined: list[Message] = []
    for is_text, run in itertools.groupby(parts, _is_text_part):
        own = list(run)
        joined += [{"type": "text", "text": "".join(part["text"] for part in own)}] if is_text else own
    return "".join(part["text"] for part in joined) if all(map(_is_text_part, joined)) else joined


def _is_text_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _TEXT_PARTS and isinstance(part.get("text"), str)
