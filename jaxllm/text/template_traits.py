"""How a chat template wants its messages spelled, and how it writes calls and thoughts. Trial chats tell."""

import json
import os
import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any

from jaxllm.errors import JaxLLMError
from jaxllm.text.chats import ANSWER_ROLES, THOUGHT_KEYS, Message, is_json_result
from jaxllm.text.guard import Guard, secret_word
from jaxllm.text.harmony import parser_for
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.reply_formats import FORMATS, HARMONY
from jaxllm.text.template_process import render

QUESTION = {"role": "user", "content": "a"}
ANSWER = {"role": "assistant", "content": "b"}
CALL_ID = "123456789"  # some templates insist on nine characters
THINKING_SWITCHES = ("enable_thinking", "thinking")
_OBJECT = {"trial_key": "value"}


def trial_tool(properties: Mapping[str, Any] | None = None, name: str = "trial_tool") -> dict[str, Any]:
    schema = {"type": "object", "properties": properties or {"trial_key": {"type": "string", "description": "d"}}}
    return {"type": "function", "function": {"name": name, "description": "d", "parameters": schema}}


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


class Traits:
    def __init__(self, source: str, named_tokens: Mapping[str, Any], guard: Guard, needed: Mapping[str, Any]) -> None:
        """`needed` holds the variables without which the template renders no chat, such as a target language."""
        self.source = source
        self.named_tokens = named_tokens
        self.guard = guard
        self.needed = needed
        self._words = frozenset(re.findall(r"\w+", source))

    def mentions(self, word: str) -> bool:
        return word in self._words

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool) -> str:
        """The messages as they are. If the template writes only prompts, a finished chat is cut from the next one."""
        try:
            return self._render(messages, variables, prompt=prompt)
        except JaxLLMError:
            if prompt or not self._writes_only_prompts:
                raise
        if messages[-1]["role"] not in ANSWER_ROLES:
            return self._render(messages, variables, prompt=True)
        word = secret_word()
        before = self._render([*messages, QUESTION | {"content": word}], variables, prompt=True).partition(word)[0]
        marked = [*messages[:-1], ANSWER | {"content": word}, QUESTION | {"content": word}]
        gap = self._render(marked, variables, prompt=True).split(word)[1]
        closer = self.guard.pattern.search(gap)
        return before.removesuffix(gap[closer.end() :] if closer else gap)

    def trial(self, messages: list[Message], *, prompt: bool = False, **variables: Any) -> str | None:
        """None if the template refuses them."""
        try:
            return self.render(messages, {"tools": None, "documents": None, **self.needed, **variables}, prompt=prompt)
        except JaxLLMError:
            return None

    def respelled(self, given: Message) -> Message:
        message = dict(given)
        if message["role"] == "developer" and not self.mentions("developer"):
            message["role"] = "system"
        if thought := message.pop("reasoning_content", None):
            message |= dict.fromkeys(filter(self.mentions, THOUGHT_KEYS), thought) or {"reasoning_content": thought}
        if is_json_result(message) and not self._writes_results[type(message["content"])]:
            message["content"] = as_json(message["content"])
        if "tool_calls" in message:
            message["tool_calls"] = list(map(self._respelled_call, message["tool_calls"]))
            if message["content"] == "":
                message["content"] = self.no_text_beside_calls
        return message

    @cached_property
    def needs_variables(self) -> bool:
        return all(self.trial([QUESTION], prompt=True, tools=tools) is None for tools in (None, [trial_tool()]))

    @cached_property
    def plain_turns(self) -> str:
        """An ordinary finished chat, which shows how the template marks turns."""
        turns = [QUESTION, ANSWER, QUESTION]
        return self.trial([{"role": "system", "content": "c"}, *turns]) or self.trial(turns) or ""

    @cached_property
    def no_text_beside_calls(self) -> str | None:
        """The content of a message that has only calls."""
        return None if not self._writes_call("") and self._writes_call(None) else ""

    @cached_property
    def needs_descriptions(self) -> bool:
        function = {"name": "f", "parameters": {"type": "object", "properties": {}}}
        bare, described = (
            self.trial([QUESTION], tools=[{"type": "function", "function": x}])
            for x in (function, function | {"description": ""})
        )
        return bare is None and described is not None

    @cached_property
    def takes_any_text_as_arguments(self) -> bool:
        return self._writes_object(self.no_text_beside_calls, "trial_key")

    @cached_property
    def encodes_text_results(self) -> bool:
        """Whether a result that is JSON in a string would come out quoted and escaped, and its object would not."""
        text = self._round(self.no_text_beside_calls, "{}" if self._needs_arguments_as_text else {}, as_json(_OBJECT))
        return '\\"trial_key' in text and all(self._writes_results.values())

    def shows(self, tool: dict[str, Any], word: str) -> bool:
        return word in (self.trial([QUESTION], prompt=True, tools=[tool]) or "")

    @cached_property
    def shows_tools(self) -> bool:
        return self.shows(trial_tool(), "trial_tool")

    @cached_property
    def needs_resolved_schemas(self) -> bool:
        """Whether it shows a tool's arguments, but not those behind a reference."""
        referring = trial_tool({"a": {"anyOf": [{"$ref": "#/$defs/b"}, {"type": "null"}]}})
        referring["function"]["parameters"]["$defs"] = {"b": trial_tool()["function"]["parameters"]}
        return self.shows(trial_tool(), "trial_key") and not self.shows(referring, "trial_key")

    @cached_property
    def shows_descriptions(self) -> bool:
        """Those of a tool's arguments."""
        return self.shows(trial_tool({"a": {"type": "string", "description": "trial_key"}}), "trial_key")

    @cached_property
    def needs_nested_tools(self) -> bool:
        return self.shows_tools and not self.shows(trial_tool()["function"], "trial_tool")

    @cached_property
    def needs_parameters_key(self) -> bool:
        tool = trial_tool()
        tool["function"]["input_schema"] = tool["function"].pop("parameters")
        return self.shows(trial_tool(), "trial_key") and not self.shows(tool, "trial_key")

    @cached_property
    def needs_defaults_as_text(self) -> bool:
        """gpt-oss's template adds the default of a choice to a string."""
        number, text = (trial_tool({"a": {"type": "integer", "enum": [1], "default": x}}) for x in (1, "1"))
        return self.shows(text, "trial_tool") and not self.shows(number, "trial_tool")

    @cached_property
    def writes_calls(self) -> bool:
        return "trial_tool" in self._trial_call[1]

    @cached_property
    def call_format(self) -> str | None:
        """The key in FORMATS of the one that reads a trial call back as this template writes it."""
        prompt, text = self._trial_call
        if not self.writes_calls:  # some templates ask for a format, and expect earlier calls in the content
            asked = [name for name, own in FORMATS.items() if own.separator is None and own.closing in prompt]
            return next((name for name in asked if FORMATS[name].closing), None)
        for name, own in FORMATS.items():
            is_marked = not (own.may_be_bare or own is HARMONY)
            opening = own.opening + own.lead if own.opening + own.lead in text else own.opening
            start = text.rfind(opening) if is_marked else len(os.path.commonprefix([prompt, text]))  # noqa: RUF071
            reply = parser_for(ReplyForm(call_format=name, tools={"trial_tool": {}}), 0).push(text[start:], last=True)
            if [call["function"] for call in reply.tool_calls] == [{"name": "trial_tool", "arguments": _OBJECT}]:
                return name
        return None

    @cached_property
    def thought_format(self) -> str | None:
        """The key in FORMATS of the one whose markers of a thought, or else of a call, the template has."""
        if "<|channel|>final" in self.source:
            return "Harmony"
        thinking = {name: own for name, own in FORMATS.items() if own.thought and own is not HARMONY}
        markers = [(name, marker) for name, own in thinking.items() for marker in own.thought or ()]
        markers += [(name, own.closing) for name, own in thinking.items()]
        signed = (name for name, own in thinking.items() if self.guard.pattern.fullmatch(own.vocabulary_sign))
        return next((name for name, marker in markers if marker in self.source), None) or next(signed, None)

    @property
    def thought(self) -> tuple[str, str] | None:
        """The markers around one."""
        return FORMATS[self.thought_format].thought if self.thought_format else None

    @cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns thoughts on and off."""
        for name in filter(self.mentions, THINKING_SWITCHES):
            if self.trial([QUESTION], prompt=True, **{name: True}) != self.trial(
                [QUESTION], prompt=True, **{name: False}
            ):
                return name
        return None

    @cached_property
    def thinks_by_default(self) -> bool:
        if switch := self.thinking_switch:
            return self.trial([QUESTION], prompt=True) == self.trial([QUESTION], prompt=True, **{switch: True})
        return self.knows_thoughts

    @cached_property
    def knows_thoughts(self) -> bool:
        is_named = any(marker in self.source for marker in self.thought or ()) or any(map(self.mentions, THOUGHT_KEYS))
        return is_named or self.thinking_switch is not None

    def _render(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool) -> str:
        given = {**self.named_tokens, **variables, "messages": messages, "add_generation_prompt": prompt}
        return render(self.source, given)

    @cached_property
    def _writes_only_prompts(self) -> bool:
        if self.trial([QUESTION, ANSWER, QUESTION], prompt=True) is None:
            return False
        try:
            self._render([QUESTION, ANSWER], {"tools": None, "documents": None, **self.needed}, prompt=False)
        except JaxLLMError:
            return True
        return False

    @cached_property
    def _trial_call(self) -> tuple[str, str]:
        """A prompt with a tool, and the chat in which a call answers it."""
        call = {"id": CALL_ID, "type": "function", "function": {"name": "trial_tool", "arguments": _OBJECT}}
        answer = self.respelled({"role": "assistant", "content": "", "tool_calls": [call]})
        tools = [trial_tool(name="tool")]
        return self.trial([QUESTION], prompt=True, tools=tools) or "", self.trial([QUESTION, answer], tools=tools) or ""

    def _respelled_call(self, call: Any) -> Any:
        if not isinstance(call, dict):
            return call
        is_nested = isinstance(call.get("function"), dict)
        function = dict(call["function"] if is_nested else call)
        if not isinstance(function["arguments"], str) and self._needs_arguments_as_text:
            function["arguments"] = as_json(function["arguments"])
        if is_nested:
            return call | {"function": function}
        if not self.mentions("function"):
            return function
        outer = {key: function.pop(key) for key in ("id", "type") if key in function}
        return {"type": "function", **outer, "function": function}

    @cached_property
    def _needs_arguments_as_text(self) -> bool:
        content = self.no_text_beside_calls
        return not self._writes_object(content, _OBJECT) and self._writes_object(content, as_json(_OBJECT))

    @cached_property
    def _writes_results(self) -> dict[type, bool]:
        arguments = "{}" if self._needs_arguments_as_text else {}
        return {type(x): self._writes_object(self.no_text_beside_calls, arguments, x) for x in (_OBJECT, [_OBJECT])}

    def _writes_call(self, content: str | None) -> bool:
        return self._writes_object(content, _OBJECT) or self._writes_object(content, as_json(_OBJECT))

    def _writes_object(self, content: str | None, arguments: Any, result: Any = "") -> bool:
        """Whether a trial object comes out of a call and its result, and not as Python would print it."""
        text = self._round(content, arguments, result)
        return "trial_key" in text and str(_OBJECT) not in text

    def _round(self, content: str | None, arguments: Any, result: Any) -> str:
        function = {"name": "f", "arguments": arguments}
        call = {"id": CALL_ID, "type": "function", "function": function, **function}
        messages: list[Message] = [QUESTION, {"role": "assistant", "content": content, "tool_calls": [call]}]
        messages.append({"role": "tool", "name": "f", "tool_call_id": CALL_ID, "content": result})
        return self.trial(messages, tools=[]) or ""
