"""Which orders of messages a chat template can hold. It is asked with a secret word for each part of a trial chat."""

import itertools
from functools import cached_property
from typing import NamedTuple

from jaxllm.text.chats import Message
from jaxllm.text.guard import secret_word
from jaxllm.text.template_traits import ANSWER, QUESTION, Traits, trial_tool

_PLAIN = "user assistant user"
_ROUND = "user call result"


class _Trial(NamedTuple):
    messages: list[Message]
    words: list[tuple[str, str]]  # each with its kind, in their order
    names: list[str]  # of the functions that are called


class Layout:
    """A trial chat is a list of kinds, such as "user call result".

    The kinds are the roles; "call", or "calls" for two in one message; "text+call"; "result", which answers the
    earliest open call; and "orphan", which answers none.
    """

    def __init__(self, traits: Traits, *, has_tools: bool) -> None:
        self.traits = traits
        self.tools = [trial_tool()] if has_tools else None
        self._known: dict[tuple[str, bool, str | None], bool] = {}

    def lacks(self, *chats: str, prompt: bool = True, ids: str | None = "{:09d}") -> bool:
        """Whether it gets any of these wrong, though it gets the simplest such chat right. `ids` is their pattern."""
        simplest = _ROUND if any("call" in chat or "orphan" in chat for chat in chats) else _PLAIN
        return not all(self._holds(chat, prompt, ids) for chat in chats) and self._holds(simplest, True, "{:09d}")

    @cached_property
    def repeats_tools(self) -> bool:
        """Mistral's templates show the tools before each user's message that equals the last."""
        chats = ([QUESTION, ANSWER, last] for last in (QUESTION, QUESTION | {"content": "c"}))
        equal, unequal = ((self._render(x, prompt=True) or "").count("trial_tool") for x in chats)
        return equal > unequal

    def _holds(self, chat: str, prompt: bool, ids: str | None) -> bool:
        if (chat, prompt, ids) not in self._known:
            trial = self._trial(chat, ids)
            text = self._render(trial.messages, prompt=prompt) or ""
            self._known[chat, prompt, ids] = (
                _has_all_in_order(trial, text)
                and ("trial_tool" in text or not (self.tools and self.traits.shows_tools))
                and _has_whole_turns(trial, text, self._closer, prompt=prompt)
                and not (prompt and self._opens_no_turn(trial, text))
                and self._tells_roles_apart(trial, text, prompt=prompt)
            )
        return self._known[chat, prompt, ids]

    @cached_property
    def _closer(self) -> str | None:
        """The special token that ends an answer, if no answer can directly follow one."""
        trial = self._trial(_PLAIN, None)
        text = self._render(trial.messages, prompt=True) or ""
        gap = text.partition(trial.words[1][0])[2].partition(trial.words[2][0])[0]
        token = self.traits.guard.pattern.search(gap)
        is_telling = token and _has_all_in_order(trial, text) and _has_whole_turns(trial, text, token[0], prompt=True)
        return token[0] if token and is_telling else None

    def _opens_no_turn(self, trial: _Trial, text: str) -> bool:
        """A template may open the assistant's turn only after the user's. A result may lie inside that turn."""
        if trial.messages[-1]["role"] != "system" or self._render(trial.messages) != text:
            return False
        return self._render([QUESTION]) != self._render([QUESTION], prompt=True)

    def _tells_roles_apart(self, trial: _Trial, text: str, *, prompt: bool) -> bool:
        """A template may take any first message for the user's, or any but the user's for the assistant's."""
        mistaken = {
            at: "assistant" if message["role"] == "system" else "user"
            for at, message in enumerate(trial.messages)
            if message["role"] == "system" or (message["role"] == "assistant" and not at)
        }
        for at, role in mistaken.items():
            changed = [*trial.messages[:at], trial.messages[at] | {"role": role}, *trial.messages[at + 1 :]]
            if self._render(changed, prompt=prompt) == text:
                return self._render([QUESTION, ANSWER]) == self._render([QUESTION, ANSWER | {"role": "user"}])
        return True

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str | None:
        return self.traits.trial(messages, prompt=prompt, tools=self.tools)

    def _trial(self, chat: str, ids: str | None) -> _Trial:
        trial, open_calls = _Trial([], [], []), list[Message]()

        def word(kind: str) -> str:
            trial.words.append((secret_word(), kind))
            return trial.words[-1][0]

        def call() -> Message:
            trial.names.append(name := "f" + secret_word())
            id_ = {"id": ids.format(len(trial.names))} if ids else {}
            open_calls.append({"name": name} | ({"tool_call_id": id_["id"]} if ids else {}))
            return id_ | {"type": "function", "function": {"name": name, "arguments": {"a": word("call")}}}

        for kind in chat.split():
            message: Message = {"role": "assistant", "content": ""}
            if kind == "text+call":
                message |= {"content": word("assistant"), "reasoning_content": "c", "tool_calls": [call()]}
            elif kind in ("call", "calls"):
                message["tool_calls"] = [call() for _ in range(1 + (kind == "calls"))]
            elif kind in ("result", "orphan"):
                own = open_calls.pop(0) if kind == "result" else {"tool_call_id": "unknown"}
                message = {"role": "tool", "content": word(kind), **own}
            else:
                message = {"role": kind, "content": word(kind)}
            trial.messages.append(self.traits.respelled(message))
        return trial


def _has_all_in_order(trial: _Trial, text: str) -> bool:
    """Each word must come once, and each function be named as often as the others. The template places the system's."""
    if any(text.count(word) != 1 for word, _ in trial.words) or len({text.count(x) for x in trial.names}) > 1:
        return False
    placed = itertools.dropwhile(lambda pair: pair[1] == "system", trial.words)
    places = [text.index(word) for word, _ in placed]
    return places == sorted(places)


def _has_whole_turns(trial: _Trial, text: str, closer: str | None, *, prompt: bool) -> bool:
    """The assistant must speak only in an open turn, which must be closed before the user speaks."""
    if not closer:
        return True
    spoke_at = None
    for word, kind in trial.words:
        at = text.index(word)
        if kind == "assistant" and text[:at].rstrip().endswith(closer):
            return False
        if kind == "user" and spoke_at is not None and closer not in text[spoke_at:at]:
            return False
        spoke_at = at if kind in ("assistant", "call") else None if kind == "user" else spoke_at
    return not (prompt and text.rstrip().endswith(closer))
