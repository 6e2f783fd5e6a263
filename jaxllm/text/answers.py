"""Finding, as text, what the model is prompted with for each answer of a chat, and what it must then say.

A generation prompt need not be a prefix of the finished chat, and a template may rewrite earlier turns. So a chat
becomes one or more passages, in each of which every answer follows exactly its prompt.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from jaxllm.errors import JaxLLMError
from jaxllm.text.chat_template import ChatTemplate
from jaxllm.text.chats import Chat, Message
from jaxllm.text.guard import secret_word
from jaxllm.text.turn_markers import THOUGHT_WORD

_FEW = 12  # answers. With more, rendering the chat again for each would take quadratic time.
_SHORTEST_MARKER = 3  # visible characters; a shorter stop string would end ordinary sentences
_UNFOUND = "The chat template lays this chat out by what its answers say, so they cannot be found."
_OPENING = re.compile(r"<(\|?)(\w+)>\w*\s*$")
_EMPTY_THOUGHT = "have an answer without a thought after a prompt that opens one, which is trained to close at once"
NO_PROMPT = "have a header that `chat` would not send, since the template ignores add_generation_prompt"
LOST_THOUGHT = "have an earlier answer that is trained without its thought, which the template drops"


class Ending(NamedTuple):
    """What ends an answer. If it has neither, the template marks the end with nothing that could serve as a stop."""

    token: str | None = None
    text: str | None = None


class Answer(NamedTuple):
    number: int  # of its message
    start: int  # in characters of its passage
    end: int
    ending: Ending


class Passage(NamedTuple):
    text: str
    answers: list[Answer]


class Answers:
    """The `numbers` are those of the messages to find in a chat that the `template` has prepared."""

    def __init__(
        self,
        template: ChatTemplate,
        chat: Chat,
        numbers: list[int],
        tokens: re.Pattern[str],
        sources: Sequence[int] = (),
    ) -> None:
        """If messages were moved or split, `sources` has the number by which the user knows each."""
        self.notes: set[str] = set()
        self._sources = sources or range(len(chat.messages))
        self._template = template
        self._messages, self._variables = chat
        self._numbers = numbers
        self._tokens = tokens  # the special and added ones
        self._stand_in = secret_word()
        self._whole = self._render(self._messages)

    def passages(self) -> Iterator[Passage]:
        if len(self._numbers) > _FEW and (whole := self._in_one_pass()):
            yield whole
            return
        passage = self._alone(self._numbers[0])
        for following in map(self._alone, self._numbers[1:]):
            last = passage.answers[-1]
            if any(last.ending) and following.text.startswith(passage.text[: last.end], 0, following.answers[0].start):
                passage = Passage(following.text, passage.answers + following.answers)
            else:
                yield passage
                passage = following
        is_part_of_whole = self._whole.startswith(passage.text[: passage.answers[-1].end])
        yield passage._replace(text=self._whole) if is_part_of_whole else passage

    def _alone(self, number: int) -> Passage:
        """One answer, after the prompt that `chat` would send for it."""
        before, message = self._messages[:number], self._messages[number]
        is_last = number + 1 == len(self._messages)
        finished = self._whole if is_last else self._render([*before, message])
        head, _, tail = self._render([*before, self._blank(message)]).partition(self._stand_in)
        prompt = self._render(before, prompt=True) if before else head
        if not self._template.mentions("add_generation_prompt") and _has_header(finished, head, prompt):
            self.notes.add(NO_PROMPT)
            prompt = head
        said = finished[self._start_of_answer(number, finished, head, prompt) :]
        self._check_thoughts(number, said)
        if (closer := _unclosed_thought(prompt)) and closer not in said:
            self.notes.add(_EMPTY_THOUGHT)
            said = closer + said
        body, closing = self._split_closing(said, tail)
        if not closing.strip() and not is_last:
            closing += self._opening_of_next(number, finished)
        length, ending = self._ending(closing)
        return Passage(prompt + body + closing, [Answer(number, len(prompt), len(prompt + body) + length, ending)])

    def _start_of_answer(self, number: int, finished: str, head: str, prompt: str) -> int:
        if finished.startswith(prompt):
            return len(prompt)
        if not prompt.startswith(head):  # otherwise the model says none of it, and no trial is needed
            head = head.removesuffix(self._spoken_header)
        if prompt.endswith(head.rstrip()[-_SHORTEST_MARKER:]):  # then any whitespace after it is the model's to say
            head = head.rstrip()
        opening = self._tokens.match(finished, len(head))
        if finished.startswith(head) and not (opening and prompt.startswith(head + opening[0])):
            return len(head)
        if not any(self._template.thoughts(self._messages[number])):
            raise JaxLLMError(_UNFOUND)
        raise JaxLLMError(
            f"messages[{self._sources[number]}] has a thought, but the chat template's prompt leaves no room for one. "
            'Remove it, or give "chat_template_kwargs": {"enable_thinking": true}.'
        )

    @cached_property
    def _spoken_header(self) -> str:
        """What the model itself says before a plain answer's content, such as the channel in gpt-oss's."""
        question: Message = {"role": "user", "content": "a"}
        answer = self._blank(self._messages[self._numbers[0]])
        prompt = self._template.render_if_possible([question], self._variables, prompt=True)
        finished = self._template.render_if_possible([question, answer], self._variables) or ""
        head = finished.partition(self._stand_in)[0]
        return head.removeprefix(prompt) if prompt and head.startswith(prompt) else ""

    def _check_thoughts(self, number: int, said: str) -> None:
        if all(thought in said for thought in self._template.thoughts(self._messages[number])):
            return
        if number == self._numbers[-1]:
            raise JaxLLMError(
                f"The chat template drops the thought of messages[{self._sources[number]}], which is the answer to "
                "train. Remove the thought, or give a --chat-template that keeps it."
            )
        self.notes.add(LOST_THOUGHT)

    def _split_closing(self, said: str, tail: str) -> tuple[str, str]:
        """`tail` closes a plain answer. A tool call may be closed with another token."""
        if said.endswith(tail):
            return said[: len(said) - len(tail)], tail
        tokens = list(self._tokens.finditer(said))
        at = tokens[-1].start() if tokens and not said[tokens[-1].end() :].strip() else len(said)
        return said[:at], said[at:]

    def _opening_of_next(self, number: int, finished: str) -> str:
        """A template that closes no turn may open the next with a token, which then ends the answer."""
        text = self._render([*self._messages[: number + 2]])
        following = text[len(finished) :] if text.startswith(finished) else ""
        token = self._tokens.match(following, len(following) - len(following.lstrip()))
        return following[: token.end()] if token else ""

    def _ending(self, closing: str) -> tuple[int, Ending]:
        """How many characters of the closing the model must say, and the stops that they make."""
        token = self._tokens.search(closing)
        text = closing[: token.start() if token else None].rstrip()
        marker = text if len(text.strip()) >= _SHORTEST_MARKER else None
        return token.end() if token else len(text), Ending(token[0] if token else None, marker)

    def _in_one_pass(self) -> Passage | None:
        """Finds all the answers by rendering the chat with a stand-in for each. One of each kind is checked alone."""
        chosen = set(self._numbers)
        blanked = [self._blank(message) if at in chosen else message for at, message in enumerate(self._messages)]
        try:
            bounds = answer_bounds(self._whole, self._render(blanked).split(self._stand_in))
        except JaxLLMError:
            return None
        if len(bounds) != 2 * len(self._numbers):
            return None
        answers, offsets = [], dict[object, Answer]()
        for number, start, end in zip(self._numbers, bounds[::2], bounds[1::2], strict=True):
            kind = self._kind(number)
            if kind not in offsets:
                text, (alone,) = self._alone(number)
                is_last = number == self._numbers[-1]
                if not (self._whole.startswith(text[: alone.end]) and (any(alone.ending) or is_last)):
                    return None
                offsets[kind] = alone._replace(start=alone.start - start, end=alone.end - end)
            own = offsets[kind]
            answers.append(Answer(number, start + own.start, end + own.end, own.ending))
        return Passage(self._whole, answers)

    def _kind(self, number: int) -> object:
        """Answers of one kind are laid out alike. The first and the last two are each of a kind of their own."""
        if number in (self._numbers[0], *self._numbers[-2:]):
            return number
        near = self._messages[max(number - 2, 0) : number + 2]
        return tuple((message["role"], *message, bool(self._template.thoughts(message))) for message in near)

    def _blank(self, message: Message) -> Message:
        return {"role": message["role"], "content": self._stand_in}

    def _render(self, messages: list[Message], *, prompt: bool = False) -> str:
        return self._template.render(messages, self._variables, prompt=prompt)


def _unclosed_thought(prompt: str) -> str | None:
    """If the prompt ends by opening a thought, as `<think>` and `<|channel>thought` do, the marker to close it."""
    opening = _OPENING.search(prompt[-64:])
    if not opening or not THOUGHT_WORD.search(opening[2]):
        return None
    return f"<{opening[2]}|>" if opening[1] else f"</{opening[2]}>"


def _has_header(finished: str, head: str, prompt: str) -> bool:
    return finished.startswith(head) and head.startswith(prompt) and bool(head[len(prompt) :].strip())


def answer_bounds(text: str, between: list[str]) -> list[int]:
    """Where each answer starts and ends, given the text before, between and after them. Each is as short as can be."""
    if len(between) == 1:
        if text != between[0]:
            raise JaxLLMError(_UNFOUND)
        return []
    first, *middle, last = between
    bounds, last_end = [len(first)], len(text) - len(last)
    if not (text.startswith(first) and text.endswith(last) and len(first) <= last_end):
        raise JaxLLMError(_UNFOUND)
    for part in middle:
        end = text.find(part, bounds[-1], last_end)
        if end < 0:
            raise JaxLLMError(_UNFOUND)
        bounds += [end, end + len(part)]
    return [*bounds, last_end]
