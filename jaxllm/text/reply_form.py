"""What the reply to one chat may hold besides text: a thought, and calls to which tools."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text.reply_formats import FORMATS, HARMONY, ReplyFormat
from jaxllm.text.schemas import unwrapped
from jaxllm.text.tool_schemas import SCHEMA_KEYS, lists_its_keys

_TOOL_NAME = re.compile(r'[^\s{}"\\]([^{}"\\\x00-\x1f]*[^\s{}"\\])?')
_NO_ARGUMENTS = {"type": "object", "properties": {}}


@dataclass(frozen=True)
class ReplyForm:
    """It is JSON, so that it can travel to the other hosts. The default is a reply of plain text."""

    thought_format: str | None = None  # this and the next are keys of FORMATS
    call_format: str | None = None
    special_tokens: list[str] = field(default_factory=list)  # among the markers of those formats
    hides_special_tokens: bool = False  # the others, unless the request says otherwise
    starts_in_thought: bool = False  # the prompt has opened one
    continues: bool = False  # the prompt ends inside the reply
    begun: str = ""  # then the answer so far, from which a constraint goes on if it can
    may_think: bool = False  # whether the model usually does, after this prompt
    is_verbatim: bool = False  # the answer is JSON, so nothing in it is a marker
    tools: dict[str, Any] = field(default_factory=dict)  # those that may be called, with their parameters' schemas
    strict: list[str] = field(default_factory=list)  # the tools whose schemas must be enforced whole
    banned_token: str | None = None  # which opens a call, if there are tools and none may be called
    must_call: bool = False
    one_call: bool = False
    turn_end_tokens: list[str] = field(
        default_factory=list
    )  # with which the template ends the turn, or begins the next
    turn_end_text: str | None = None  # if it ends the turn with plain text

    @property
    def thought(self) -> tuple[str, str] | None:
        return FORMATS[self.thought_format].thought if self.thought_format else None

    @property
    def thought_label(self) -> str:
        return FORMATS[self.thought_format].thought_label if self.thought_format else ""

    @property
    def is_harmony(self) -> bool:
        return any(FORMATS[name] is HARMONY for name in (self.thought_format, self.call_format) if name)

    @property
    def ends(self) -> tuple[str, ...]:
        """The tokens that end the reply, or with which the model waits for a tool. gpt-oss may call one unasked."""
        waiting = HARMONY if self.is_harmony else self.calls
        return (*self.turn_end_tokens, *(waiting.ends if waiting else ()))

    @property
    def calls(self) -> ReplyFormat | None:
        return FORMATS[self.call_format] if self.call_format else None


def with_tools(tools: Any, tool_choice: Any, parallel_tool_calls: Any) -> ReplyForm:
    """Reads OpenAI's three fields. The formats are left for the template to decide."""
    if not isinstance(parallel_tool_calls, bool | None):
        raise JaxLLMError(f"parallel_tool_calls must be true or false, not {brief(parallel_tool_calls)}.")
    functions = _functions(tools)
    if isinstance(tool_choice, Mapping) and isinstance(allowed := tool_choice.get("allowed_tools"), Mapping):
        if allowed.get("mode") not in ("auto", "required") or not isinstance(allowed.get("tools"), list):
            raise JaxLLMError('allowed_tools must have a "mode" of "auto" or "required", and a list of "tools".')
        names, must_call = [_chosen(x, functions) for x in allowed["tools"]], allowed["mode"] == "required"
    elif tool_choice in (None, "auto", "none", "required"):
        names, must_call = [] if tool_choice == "none" else [*functions], tool_choice == "required"
    else:
        names, must_call, parallel_tool_calls = [_chosen(tool_choice, functions)], True, False
    if must_call and not names:
        raise JaxLLMError(f"tool_choice is {brief(tool_choice)}, and there are no tools.")
    return ReplyForm(
        tools={name: _parameters(functions[name], must_call=must_call) for name in names},
        strict=[name for name in names if functions[name].get("strict")],
        must_call=must_call,
        one_call=parallel_tool_calls is False,
    )


def _chosen(choice: Any, functions: Mapping[str, Any]) -> str:
    if not functions:
        raise JaxLLMError(f"tool_choice is {brief(choice)}, and there are no tools.")
    name = _function_of(choice).get("name") if isinstance(choice, Mapping) else choice
    if not isinstance(name, str) or name not in functions:
        raise JaxLLMError(
            f'tool_choice must be "auto", "none", "required" or one of the tools {brief([*functions])}, '
            f"not {brief(choice)}."
        )
    return name


def _functions(tools: Any) -> dict[str, Mapping[str, Any]]:
    if not isinstance(tools, list | None):
        raise JaxLLMError(f"tools must be a list, not {brief(tools)}.")
    functions: dict[str, Mapping[str, Any]] = {}
    for number, tool in enumerate(tools or []):
        function = _function_of(tool) if isinstance(tool, Mapping) else {}
        name = function.get("name")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            example = '{"type": "function", "function": {"name": "weather", "parameters": {...}}}'
            raise JaxLLMError(f"tools[{number}] must be like {example}, with a plain name, not {brief(tool)}.")
        if name in functions:
            raise JaxLLMError(f"Two tools are named {brief(name)}.")
        if not isinstance(function.get("parameters"), dict | None) or not isinstance(
            function.get("strict"), bool | None
        ):
            raise JaxLLMError(f"The parameters of the tool {name} must be a JSON schema, and its strict true or false.")
        functions[name] = function
    return functions


def _function_of(tool: Mapping[str, Any]) -> Mapping[str, Any]:
    """Some clients leave out the outer object, and some put there what belongs in the inner one."""
    if tool.get("type", "function") != "function":
        return {}
    if not isinstance(tool.get("function"), Mapping):
        return tool
    return {key: tool[key] for key in ("strict", "parameters") if key in tool} | dict(tool["function"])


def _parameters(function: Mapping[str, Any], *, must_call: bool) -> dict[str, Any]:
    schema = next((unwrapped(function[key]) for key in SCHEMA_KEYS if function.get(key)), _NO_ARGUMENTS)
    is_exact = must_call or function.get("strict")
    if not isinstance(schema, dict) or (is_exact and schema.get("type", "object") != "object"):
        raise JaxLLMError(f"The parameters of {function['name']} must be an object's schema, not {brief(schema)}.")
    # JSON Schema allows keys that are not listed, but the caller of a function does not expect them.
    is_closed = lists_its_keys(schema) and (is_exact or schema["properties"])
    return {**({"additionalProperties": False} if is_closed else {}), **schema, "type": "object"}
