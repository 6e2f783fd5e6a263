"""A chat template: giving it a chat in the form that it expects, and refusing one that it would get wrong."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple

from jaxllm.errors import JaxLLMError, brief
from jaxllm.text import second_release
from jaxllm.text.chats import ANSWER_ROLES, RESULT_ROLES, THOUGHT_KEYS, Chat, Message, is_json_result
from jaxllm.text.fitting import NO_THOUGHT, is_fixed_text, render_fitted
from jaxllm.text.guard import any_of, secret_word
from jaxllm.text.respelling import respelled_chat
from jaxllm.text.template_layout import Layout
from jaxllm.text.template_process import render
from jaxllm.text.template_program import CLOCK
from jaxllm.text.template_traits import CALL_ID, QUESTION, Traits, as_json
from jaxllm.text.tool_rounds import function_of, with_function
from jaxllm.text.turn_markers import THOUGHT_WORD, TurnMarkers

# A template drops a thought by cutting at its markers, as in `content.split('</think>')`.
_CUT_AT = re.compile(r"""\.r?(?:split|partition)\(\s*(['"])([<\[][^'"]+)\1""")
_LISTS = ("tools", "documents")
_TEXT_KEYS = ("text", "content", "contents", "page_content", "snippet", "body")  # of a document
_ADDRESS_KEY = re.compile(r"(^|_)(id|url|uri|link|source|path)$", re.IGNORECASE)
_URL = re.compile(r"\w+://\S+")


class Dropped(NamedTuple):
    number: int  # of the message, tool or document
    part: str  # a message's key, "tools" or "documents"

    def described(self, chat: Chat) -> str:
        if self.part in _LISTS:
            return f"The chat template drops {self.part}[{self.number}]"
        role = brief(chat.messages[self.number]["role"]).strip("'")
        return f'The chat template drops the "{self.part}" of messages[{self.number}], whose role is {role}'


class ChatTemplate:
    def __init__(self, traits: Traits, added_tokens: Collection[str], *, has_tools: bool, fits: bool) -> None:
        """Unless it `fits` chats to the template, it gives them as the second release did."""
        self.source = traits.source
        self.traits = traits
        self.layout = Layout(traits, has_tools=has_tools)
        self._fits = fits
        self._guard = traits.guard
        self._added_tokens = added_tokens

    def mentions(self, word: str) -> bool:
        return self.traits.mentions(word)

    def prepared(self, chat: Chat) -> Chat:
        """The chat in this template's spellings, and guarded. The other methods take it so."""
        messages, variables = (respelled_chat if self._fits else second_release.respelled_chat)(self.traits, chat)
        return Chat(list(map(self._guarded, messages)), self._guard.hidden(variables))

    def render(self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False) -> str:
        """With `prompt`, the text ends by opening the assistant's turn."""
        try:
            if self._fits:
                return render_fitted(self.layout, messages, variables, prompt=prompt)
            return self.traits.render(messages, variables, prompt=prompt)
        except JaxLLMError as error:
            asking = next((at for at, message in enumerate(messages) if "tool_calls" in message), None)
            has_no_place = self._fits and asking is not None and not self.traits.call_format and self.traits.plain_turns
            cause = f' It may have no place for the "tool_calls" of messages[{asking}].' if has_no_place else ""
            raise JaxLLMError(self._guard.unmarked(str(error)) + cause) from None

    def render_unfinished(self, messages: list[Message], variables: Mapping[str, Any]) -> str:
        """The text ends with the words of the last message, for the model to go on from."""
        *before, last = messages
        if "tool_calls" in last or not isinstance(last["content"], str):
            raise JaxLLMError("continue_final_message needs a last message of text, with no calls or pictures.")
        opener, closer = self.traits.thought or ("", "")
        said = self._guard.unmarked(last["content"]).lstrip()
        if before and opener and said.startswith(opener) and closer not in said:  # a finished chat has no open thought
            switch = {self.traits.thinking_switch: True} if self.traits.thinking_switch else {}
            prompt = self.render(before, switch | dict(variables), prompt=True)
            start = re.sub(rf"{re.escape(opener)}\w*\s*\Z", "", prompt)
            return start + opener + self._guard.hidden(said.removeprefix(opener))
        word = secret_word()
        text, is_found, _ = self.render([*before, last | {"content": last["content"] + word}], variables).partition(
            word
        )
        if not is_found:
            raise JaxLLMError("continue_final_message cannot be used, since the chat template cuts the last message.")
        return text

    def render_if_possible(
        self, messages: list[Message], variables: Mapping[str, Any], *, prompt: bool = False
    ) -> str | None:
        try:
            return self.render(messages, {"tools": None, "documents": None, **variables}, prompt=prompt)
        except JaxLLMError:
            return None

    def check_syntax(self) -> None:
        """Compiles the template, and runs none of it."""
        render("{% if false %}" + self.source + "{% endif %}", {"messages": []})

    def unread(self, chat: Chat) -> list[str]:
        """Those of the chat's variables that the template never names."""
        given = (name for name, value in chat.variables.items() if value is not None and name != NO_THOUGHT)
        return [name for name in given if not (self.mentions(name) or (name == "tools" and self._fits))]

    def check_is_shown(self, chat: Chat, *, prompt: bool) -> None:
        """Refuses a chat of which the model would not see all. Only thoughts may be dropped."""
        for dropped in self.dropped(chat, prompt=prompt):
            raise JaxLLMError(f"{dropped.described(chat)}. Remove that, or use a template that has a place for it.")

    def dropped(self, chat: Chat, *, prompt: bool, thorough: bool = True) -> list[Dropped]:
        """Renders the chat with a secret word for each of its parts, to see which of the words come out.

        Unless it is `thorough`, only whole texts and the names of calls are looked for.
        """
        word, parts = secret_word(), list[Dropped]()

        def stand_in(number: int, part: str) -> str:
            parts.append(Dropped(number, part))
            return f"{word}{len(parts) - 1}x"

        def traced_text(at: int, text: str) -> str:
            if not text.strip():
                return text
            if not thorough:
                return stand_in(at, "content")
            if chat.messages[at]["role"] in ANSWER_ROLES and self._may_hold_thought(text):
                text = re.sub(r"\S", "x", text)  # it keeps its shape, and has no thought to drop
            return stand_in(at, "content") + text + stand_in(at, "content")

        messages = [
            _traced(x, partial(stand_in, at), partial(traced_text, at), thorough=thorough)
            for at, x in enumerate(chat.messages)
        ]
        variables = dict(chat.variables)
        for name, traced in (("tools", _renamed), ("documents", _traced_document)) if thorough else ():
            if isinstance(given := variables[name], list):
                variables[name] = [traced(item, stand_in(at, name)) for at, item in enumerate(given)]
            elif given is not None and not self.mentions(name):
                stand_in(0, name)
        text = self.render_if_possible(messages, variables, prompt=prompt)
        if text is None:  # the template checks what the messages say
            return self._dropped_untraced(chat, parts, prompt=prompt) if thorough else []

        found = set(re.findall(rf"{word}(\d+)", text))
        missing = dict.fromkeys(x for at, x in enumerate(parts) if str(at) not in found)
        if thorough:  # the secret words lengthen a text, so the template may cut it only for them
            cut = [x for at, x in enumerate(parts) if str(at) in found and x in missing and x.part == "content"]
            for part in set(cut) - set(self._not_verbatim(chat, cut, prompt=prompt)):
                del missing[part]
        own_text = self.traits.plain_turns if thorough else text
        return [x for x in missing if not (x.part == "content" and is_fixed_text(chat.messages[x.number], own_text))]

    def _dropped_untraced(self, chat: Chat, parts: list[Dropped], *, prompt: bool) -> list[Dropped]:
        texts = [x for x in parts if x.part == "content" and isinstance(chat.messages[x.number]["content"], str)]
        questions = [x for x in texts if chat.messages[x.number]["role"] not in ANSWER_ROLES]
        dropped = self.dropped(chat, prompt=prompt, thorough=False) + self._not_verbatim(chat, questions, prompt=prompt)
        return list(dict.fromkeys(dropped + [x for x in parts if x.part in _LISTS and not self.mentions(x.part)]))

    def _not_verbatim(self, chat: Chat, contents: list[Dropped], *, prompt: bool) -> list[Dropped]:
        """Those of the contents that the rendered chat does not hold whole, either as they are or as JSON."""
        text = self.render_if_possible(*chat, prompt=prompt) if contents else None
        if text is None:
            return []

        def is_held(content: Any) -> bool:
            return isinstance(content, str) and (content.strip() in text or as_json(content.strip())[1:-1] in text)

        return [x for x in contents if not is_held(chat.messages[x.number]["content"])]

    def _may_hold_thought(self, text: str) -> bool:
        return bool(THOUGHT_WORD.search(text)) or any(marker in text for marker in self._thought_markers)

    def check_forges_no_turn(self, chat: Chat, *, prompt: bool) -> None:
        """Refuses a chat whose own text adds a marker of a turn, also by halves that meet once it is rendered."""
        has_tools = chat.variables["tools"] or any(
            "tool_calls" in x or x["role"] in RESULT_ROLES for x in chat.messages
        )
        markers = self._markers_with_tools if has_tools else self._markers
        harmless = Chat(markers.without(chat.messages), markers.without(chat.variables))
        if CLOCK in chat.variables:
            harmless.variables[CLOCK] = chat.variables[CLOCK]
        if harmless == chat:
            return
        places = {f"messages[{at}]": x for at, x in enumerate(chat.messages)} | chat.variables
        own, whole = (self.render_if_possible(*x, prompt=prompt) for x in (harmless, chat))

        def held(value: Any) -> Counter[str]:
            return markers.count("\n".join(_texts_in(value)))

        if own is None or whole is None:  # the template checks what the messages say
            forged = held(places)
        else:
            forged = markers.count(self._guard.unmarked(whole)) - markers.count(own)
        for marker in forged:
            place = next((name for name, value in places.items() if marker in held(value)), "The chat")
            raise JaxLLMError(
                f"{place} holds {marker!r}, with which the chat template marks a turn. That is no special token, "
                "so the model would take it for a real turn. Remove or reword it."
            )

    def thoughts(self, answer: Message) -> list[str]:
        """The answer's reasoning, and each piece of its content if that holds the marker of a thought."""
        pieces = [answer[key] for key in THOUGHT_KEYS if isinstance(answer.get(key), str)]
        if any(marker in (answer["content"] or "") for marker in self._thought_markers):
            pieces += any_of(self._thought_markers).split(str(answer["content"]))[::2]
        return [piece.strip() for piece in pieces]

    @cached_property
    def _markers(self) -> TurnMarkers:
        return TurnMarkers(self._edges, self._gaps_between_turns, self._guard.pattern, self._added_tokens)

    @cached_property
    def _markers_with_tools(self) -> TurnMarkers:
        call = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
        asking = self.traits.respelled({"role": "assistant", "content": "", "tool_calls": [call, call]})
        result = {"role": "tool", "name": "f", "tool_call_id": CALL_ID}
        # Some templates take one call at a time.
        openings = ([QUESTION, asking], [QUESTION, asking | {"tool_calls": asking["tool_calls"][:1]}])
        gaps = next(filter(None, (self._gaps(x, [result, result, {"role": "assistant"}]) for x in openings)), [])
        return TurnMarkers(self._edges, [*self._gaps_between_turns, *gaps], self._guard.pattern, self._added_tokens)

    @cached_property
    def _gaps_between_turns(self) -> list[str]:
        def gaps(*chats: str) -> list[str]:
            return [gap for roles in chats for gap in self._gaps([], [{"role": role} for role in roles.split()])]

        usual = gaps("user assistant user assistant", "system user", "user user", "user assistant system user")
        # The rarer turns count here only if a message could open one with nothing but text.
        rarer = gaps("user tool", "user assistant tool", "user developer", "developer user")
        return [*(gap for gap in rarer if not self._guard.pattern.search(gap)), *usual]

    @cached_property
    def _edges(self) -> list[str]:
        """What the template writes before the first content and after the last, where alone some markers stand."""
        word, edges = secret_word(), list[str]()
        for roles in (["system", "user"], ["developer", "user"], ["user"]):
            text = self.traits.trial([{"role": role, "content": word} for role in roles], prompt=True) or ""
            if word in text:
                first, *_, last = text.split(word)
                edges += [first.lstrip().removeprefix(self.traits.named_tokens.get("bos_token", "")), last]
        return edges

    def _gaps(self, opening: list[Message], turns: list[Message]) -> list[str]:
        """What the template writes between the contents of the turns. It is nothing if it refuses such a chat."""
        word = secret_word()
        text = self.traits.trial([*opening, *(turn | {"content": word} for turn in turns)])
        return (text or "").split(word)[1:-1]

    @cached_property
    def _thought_markers(self) -> list[str]:
        cut_at = {match[2] for match in _CUT_AT.finditer(self.source)}
        return sorted(
            marker for marker in cut_at if marker not in self.traits.plain_turns or THOUGHT_WORD.search(marker)
        )

    def _guarded(self, message: Message) -> Message:
        guarded = self._guard.hidden(message) | {"role": self._guard.hidden_name(message["role"])}
        if message["role"] in ANSWER_ROLES and isinstance(message["content"], str) and self._thought_markers:
            guarded["content"] = self._guard.hidden_except(message["content"], self._thought_markers)
        return guarded


def _traced(
    message: Message, stand_in: Callable[[str], str], traced_text: Callable[[str], str], *, thorough: bool
) -> Message:
    """The message with a stand-in for each part, which it asks for by the part's key."""
    own, content = dict(message), message["content"]
    if is_json_result(own):
        result = {"result": stand_in("content")}
        own["content"] = result if isinstance(content, dict) else [result]
    elif isinstance(content, str):
        own["content"] = traced_text(content)
    elif content:  # text among pictures, which are counted later
        own["content"] = [x | {"text": traced_text(x["text"])} if "text" in x else x for x in content]
    if "tool_calls" in own:
        own["tool_calls"] = [_renamed(call, stand_in("tool_calls")) for call in own["tool_calls"]]
        for call in own["tool_calls"] if thorough else ():
            function = function_of(call)
            if isinstance(function.get("arguments"), dict) and function["arguments"]:
                function["arguments"] = dict.fromkeys(function["arguments"], stand_in("tool_calls"))
    return own


def _traced_document(document: Any, stand_in: str) -> Any:
    """Its text stands for it, since a template need not show its id or its address."""
    if not isinstance(document, dict):
        return stand_in

    def likeness_to_text(key: str) -> tuple[bool, bool, bool, int]:
        value = str(document[key])
        is_address = _ADDRESS_KEY.search(key) or _URL.fullmatch(value)
        return key in _TEXT_KEYS and bool(value), not is_address, key != "title", len(value)

    return document | {max(document, key=likeness_to_text, default="text"): stand_in}


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from _texts_in(item)


def _renamed(call: Any, name: str) -> Any:
    return with_function(call, name=name) if isinstance(call, dict) else name
