"""A chat's tools, arguments, results and variables, spelled so that a template shows them whole."""

import json
from contextlib import suppress
from decimal import Decimal
from typing import Any

from checkpoints_convert.parsing import parse_json, within_limits
from jaxllm.errors import JaxLLMError
from jaxllm.text.chats import RESULT_ROLES, Chat, Message, from_json_text
from jaxllm.text.fitting import NO_THOUGHT
from jaxllm.text.schemas import subschemas, unwrapped
from jaxllm.text.template_traits import QUESTION, Traits, as_json
from jaxllm.text.tool_rounds import function_of, with_function
from jaxllm.text.tool_schemas import MAX_RESOLVED_PARTS, SCHEMA_KEYS, resolved, with_lost_parts_described

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")


def respelled_chat(traits: Traits, chat: Chat) -> Chat:
    variables = _with_thinking(traits, chat.variables)
    if isinstance(variables["tools"], list):
        variables["tools"] = _respelled_tools(traits, variables["tools"])
    return Chat([traits.respelled(_with_objects(traits, message)) for message in chat.messages], variables)


def described(tool: Any) -> Any:
    """Clients may leave out a tool's description, or its outer object, and some templates need both."""
    if not isinstance(tool, dict):
        return tool
    return with_function(_nested(tool), description=function_of(tool).get("description", ""))


def _nested(tool: dict[str, Any]) -> dict[str, Any]:
    return tool if isinstance(tool.get("function"), dict) else {"type": "function", "function": tool}


def _with_thinking(traits: Traits, given: dict[str, Any]) -> dict[str, Any]:
    """`reasoning_effort` and `enable_thinking` each set the template's own switch, unless that is given."""
    variables = dict(given)
    effort = variables.get("reasoning_effort")
    if (effort or "enable_thinking" in variables) and (switch := traits.thinking_switch):
        is_read = traits.mentions("enable_thinking")
        is_on = (variables.get if is_read else variables.pop)("enable_thinking", effort != "none")
        variables.setdefault(switch, is_on)
    if effort == "none" and not traits.thinking_switch:
        variables[NO_THOUGHT] = True
    variables.pop("reasoning_effort", None)
    if effort and traits.mentions("reasoning_effort"):
        variables |= _nearest_effort(traits, effort)
    return variables


def _nearest_effort(traits: Traits, effort: Any) -> dict[str, Any]:
    """Templates know only some of OpenAI's efforts, and may refuse the others."""
    if effort not in _EFFORTS:
        return {"reasoning_effort": effort}
    known = _EFFORTS[2:5] if traits.thought_format == "Harmony" else _EFFORTS
    nearest = sorted(known, key=lambda x: (x == "none" != effort, abs(_EFFORTS.index(x) - _EFFORTS.index(effort))))
    taken = (x for x in nearest if traits.trial([QUESTION], prompt=True, reasoning_effort=x) is not None)
    return {"reasoning_effort": next(taken, effort)}


def _respelled_tools(traits: Traits, tools: list[Any]) -> list[Any]:
    if not all(isinstance(tool, dict) for tool in tools):
        return tools
    if traits.needs_descriptions:
        tools = list(map(described, tools))
    elif traits.needs_nested_tools:
        tools = list(map(_nested, tools))
    if traits.needs_parameters_key:
        tools = list(map(_with_parameters, tools))
    if not traits.needs_resolved_schemas:
        return tools

    def holding(functions: list[dict[str, Any]]) -> list[Any]:
        return [with_function(tool, **function) for tool, function in zip(tools, functions, strict=True)]

    def render(functions: list[dict[str, Any]]) -> str:
        return traits.trial([QUESTION], prompt=True, tools=holding(functions)) or ""

    fuel = iter(range(MAX_RESOLVED_PARTS))
    functions = [dict(function_of(tool)) for tool in tools]
    for function in functions:
        if (schema := from_json_text("parameters", function.pop("parameters", None))) is not None:
            if not isinstance(schema, dict):
                raise JaxLLMError(f"The parameters of the tool {function.get('name')} must be a JSON schema.")
            function["parameters"] = resolved(schema, fuel)
            for part in subschemas(function["parameters"], in_notes=False) if traits.needs_defaults_as_text else ():
                if part.keys() & {"enum", "oneOf"} and not isinstance(part.get("default", ""), str):
                    part["default"] = as_json(part["default"])
    return holding(with_lost_parts_described(functions, render, descriptions=traits.shows_descriptions))


def _with_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    schemas = (each[key] for each in (function_of(tool), tool) for key in SCHEMA_KEYS if each.get(key))
    schema = next(schemas, None)
    return tool if schema is None else with_function(tool, parameters=unwrapped(schema))


def _with_objects(traits: Traits, message: Message) -> Message:
    content = message["content"]
    if message["role"] in RESULT_ROLES and isinstance(content, str) and content.lstrip().startswith(("{", "[")):
        with suppress(ValueError, RecursionError):
            if traits.encodes_text_results:
                value = json.loads(content, parse_float=_exact_float, object_pairs_hook=_without_repeats)
                return message | {"content": within_limits(value)}
    if "tool_calls" in message:
        calls = [_with_object_arguments(traits, call) for call in message["tool_calls"]]
        return message | {"tool_calls": calls, "content": "" if str(content).isspace() else content}
    return message


def _with_object_arguments(traits: Traits, call: Any) -> Any:
    """Arguments that were cut off, or are no object, go inside one. So the call keeps to its format."""
    arguments = function_of(call).get("arguments", {})
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = parse_json(arguments)
            value = parse_json(value) if isinstance(value, str) else value  # some clients encode them twice
            if isinstance(value, dict | None):
                return with_function(call, arguments=value or {})
        if traits.takes_any_text_as_arguments and not arguments.lstrip().startswith(("{", "[", '"')):
            return call  # such as a program for a code interpreter
    return call if isinstance(arguments, dict) else with_function(call, arguments={"arguments": arguments})


def _exact_float(text: str) -> float:
    if Decimal(repr(value := float(text))) != Decimal(text):
        raise ValueError
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError
    return value
