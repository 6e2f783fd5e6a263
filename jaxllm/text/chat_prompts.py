"""From a chat to the ids of its prompt, and to what its reply may hold."""

import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text.answers import Answers
from jaxllm.text.chat_template import ChatTemplate
from jaxllm.text.chats import Chat, Messages, read_chat
from jaxllm.text.guard import secret_word
from jaxllm.text.reply_form import ReplyForm, with_tools
from jaxllm.text.reply_formats import FORMATS
from jaxllm.text.template_traits import ANSWER, QUESTION, THINKING_SWITCHES
from jaxllm.text.tokenizer import Tokenizer

_LAST_TOKENS = 64  # of a prompt, which are enough to show the marker of a thought
_TURN_ENDS = WeakKeyDictionary[ChatTemplate, tuple[tuple[str, ...], str | None]]()


class ToolsRefused(JaxLLMError):
    """The fault lies in the tools or the choice among them, and not in the messages."""


def encode_for_reply(
    tokenizer: Tokenizer,
    messages: Messages,
    *,
    tool_choice: Any = None,
    parallel_tool_calls: Any = None,
    continue_final_message: Any = None,
    add_generation_prompt: Any = None,
    encode: Callable[[str], list[int]] | None = None,
    **options: Any,
) -> tuple[list[int], ReplyForm]:
    """The options are those of `encode_chat`. With a `tool_choice` of "none", the model is not shown the tools."""
    opens_turn, continues = _ending(add_generation_prompt, continue_final_message)
    chat = read_chat(messages, pictures=True, **options)
    form = _tool_form(tokenizer, chat, tool_choice, parallel_tool_calls)
    if continues and form.must_call:
        raise JaxLLMError("continue_final_message cannot be used with a tool_choice that forces a call.")
    if not form.tools:
        chat.variables["tools"] = None
    ids = tokenizer.encode_read_chat(chat, opens_turn, encode, continues=continues)
    begun = chat.messages[-1]["content"] if continues else ""
    return ids, reply_form(tokenizer, chat, ids, replace(form, continues=continues, begun=begun))


def reply_form(tokenizer: Tokenizer, chat: Chat, ids: list[int], form: ReplyForm) -> ReplyForm:
    """Adds what the template and the end of the prompt say of the reply."""
    template = tokenizer.template_for(chat)
    traits = template.traits
    formats = [FORMATS[name] for name in (traits.thought_format, form.call_format) if name]
    own_text = "\n".join(marker for each in formats for marker in each.markers)
    special = sorted(set(tokenizer.guard.pattern.findall(own_text)))
    if template not in _TURN_ENDS:
        _TURN_ENDS[template] = _turn_end(tokenizer, template)
    end_tokens, end_text = _TURN_ENDS[template]
    form = replace(
        form,
        thought_format=traits.thought_format,
        special_tokens=special,
        hides_special_tokens=bool(form.tools or (traits.thought_format and traits.knows_thoughts)),
        turn_end_tokens=[token for token in end_tokens if token not in own_text],
        turn_end_text=end_text,
    )
    if not form.thought:
        return form
    if form.is_harmony:
        if chat.variables.get("builtin_tools"):
            raise JaxLLMError("Calls to builtin_tools are not parsed. Give each as a function, in tools.")
        return replace(form, may_think=True)  # its system message always asks for some reasoning
    opener, closer = form.thought
    ending = tokenizer.decode(ids[-_LAST_TOKENS:]).rstrip()
    is_open = ending.removesuffix(form.thought_label).endswith(opener)
    if form.continues:
        said = form.begun.lstrip()
        return replace(form, starts_in_thought=is_open or (said.startswith(opener) and closer not in said))
    return replace(form, starts_in_thought=is_open, may_think=_thinks(template, chat) and not ending.endswith(closer))


def _ending(add_generation_prompt: Any, continue_final_message: Any) -> tuple[bool, bool]:
    """Whether the prompt opens a turn, and whether it leaves the last message unfinished."""
    given = {"add_generation_prompt": add_generation_prompt, "continue_final_message": continue_final_message}
    for name, value in given.items():
        if not isinstance(value, bool | None):
            raise JaxLLMError(f"{name} must be true or false, not {brief(value)}.")
    if add_generation_prompt and continue_final_message:
        raise JaxLLMError("add_generation_prompt and continue_final_message cannot both be true.")
    return add_generation_prompt is not False and not continue_final_message, bool(continue_final_message)


def _tool_form(tokenizer: Tokenizer, chat: Chat, tool_choice: Any, parallel_tool_calls: Any) -> ReplyForm:
    try:
        form = with_tools(chat.variables["tools"], tool_choice, parallel_tool_calls)
    except JaxLLMError as error:
        raise ToolsRefused(str(error)) from None
    if chat.variables["tools"] is None:
        return form
    template = tokenizer.template_for(chat)
    if not form.tools:  # a model that has seen calls in the history may well make another
        opening = FORMATS[name].opening if (name := template.traits.call_format) else None
        return replace(form, banned_token=opening if opening in tokenizer.codec.whole_tokens else None)
    if not (call_format := template.traits.call_format):
        template.render(*template.prepared(chat), prompt=True)  # its own complaint is the likelier cause
        raise ToolsRefused(
            f"tools cannot be used, because the chat template writes calls in no known format ({', '.join(FORMATS)})."
        )
    return replace(form, call_format=call_format)


def _thinks(template: ChatTemplate, chat: Chat) -> bool:
    for name in THINKING_SWITCHES:
        if name in chat.variables:
            return bool(chat.variables[name])
    effort = chat.variables.get("reasoning_effort")
    if effort == "none" or (effort and template.traits.thinking_switch):
        return effort != "none"
    return template.traits.thinks_by_default


def _turn_end(tokenizer: Tokenizer, template: ChatTemplate) -> tuple[tuple[str, ...], str | None]:
    """What training teaches a model to end an answer with, and the token with which the user's turn then opens."""
    word = secret_word()
    messages = [QUESTION, ANSWER | {"content": word}, QUESTION]
    # The answer serves every later chat, so nothing of this one may sway it.
    variables = {"tools": template.layout.tools, "documents": None, **template.traits.needed}
    try:
        passage = next(Answers(template, Chat(messages, variables), [1], tokenizer.whole_tokens).passages())
        gap = template.render(messages, variables).partition(word)[2]
    except JaxLLMError:
        return (), None
    token, text = passage.answers[0].ending
    if not token:
        return (), text
    following = re.match(rf"\s*{re.escape(token)}\s*", gap)
    opener = tokenizer.guard.pattern.match(gap, following.end()) if following else None
    return (token, opener[0]) if opener else (token,), text
