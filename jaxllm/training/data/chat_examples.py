"""The examples of a chat. Each trained answer follows exactly the ids that `chat` would send for it."""

from collections.abc import Iterator, Sequence

import numpy as np

from jaxllm.errors import JaxLLMError, blaming
from jaxllm.text.answers import Answer, Answers, Passage
from jaxllm.text.chat_template import ChatTemplate, Dropped
from jaxllm.text.chats import ANSWER_ROLES, RESULT_ROLES, Chat, Message, from_json_text
from jaxllm.text.cuts import continued, tokens_before
from jaxllm.text.fitting import NO_RESULT, in_answers
from jaxllm.text.template_program import CLOCK
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.text.tool_rounds import function_of
from jaxllm.training.data.examples import Example, Reading

_ROLES = (*ANSWER_ROLES, "system", "developer", "user", *RESULT_ROLES)
# The keys with which other trainers say whether a message is trained, and the value that means it is.
_SWITCHES = dict.fromkeys(("train", "training", "trainable", "loss"), 1) | {"masked": 0, "mask": 0}
_WEIGHTS = dict.fromkeys(("weight", "loss_weight", "loss_mask", "step_loss_mask"), 1)  # often 1 on every message
_UNFOLLOWED = ("train_detail", "training_detail", "loss_scale", "tool_responses")
_HOLDS_ITS_STOP = "have an answer that holds the text which ends answers, so such a reply will be cut short"
_SYSTEM_IN_PROMPTS = "have a system message, which the template shows only to an answer that directly follows the user"
_UNANSWERED = f'have a call without a result, which the model is shown as "{NO_RESULT}"'
_SEVERAL = "became several, so that each answer follows the very ids that `chat` would send"


def chat_examples(
    tokenizer: Tokenizer,
    chat: Chat,
    *,
    first_trained: int,
    end_id: int | None,
    limit: int,
    date: str | None,
    strict: bool,
) -> Reading:
    """Messages before `first_trained` are context. After an example of over `limit` tokens, no more are made."""
    chosen = {at for at, message in enumerate(chat.messages) if _is_trained(at, message) and at >= first_trained}
    template = tokenizer.template_for(chat, fits=strict)
    if not chosen:
        return Reading()
    chat = template.prepared(chat)
    reading = Reading(notes={f'have "{name}", which the chat template never reads' for name in template.unread(chat)})
    if date:
        chat.variables[CLOCK] = date
    sources: Sequence[int] = range(len(chat.messages))
    if strict:
        _check_is_shown(template.dropped(chat, prompt=False), chat)
        template.check_forges_no_turn(chat, prompt=False)
        sources, messages = zip(*in_answers(template.layout, chat.messages, chosen), strict=True)
        chat = chat._replace(messages=list(messages))
        reading.notes |= {_UNANSWERED} if any(x["content"] == NO_RESULT for x in messages) else set()
    else:
        dropped = template.dropped(chat, prompt=False, thorough=False)
        _check_is_shown([x for x in dropped if not _is_system_in_prompts(template, chat, x)], chat)
        reading.notes |= {_SYSTEM_IN_PROMPTS} if dropped else set()
    numbers = [at for at, x in enumerate(chat.messages) if sources[at] in chosen and x["role"] in ANSWER_ROLES]
    answers = Answers(template, chat, numbers, tokenizer.whole_tokens, sources)
    encoder = _Encoder(tokenizer, end_id, reading)
    for example, number in (pair for passage in answers.passages() for pair in encoder.examples(passage)):
        turn = max((sources[at] for at in range(number) if chat.messages[at]["role"] == "user"), default=0)
        reading.examples.append(example._replace(turn=turn))
        if len(example.ids) > limit:
            break
    reading.notes |= answers.notes | ({_SEVERAL} if len(reading.examples) > 1 else set())
    return reading


def _check_is_shown(dropped: list[Dropped], chat: Chat) -> None:
    for part in dropped:
        raise JaxLLMError(f"{part.described(chat)}. Remove that, or give a --chat-template that has a place for it.")


def _is_system_in_prompts(template: ChatTemplate, chat: Chat, dropped: Dropped) -> bool:
    """Mistral's templates drop a system message from a finished chat, but write it in one that ends in a question."""
    roles = [message["role"] for message in chat.messages]
    if dropped.part != "content" or roles[dropped.number] != "system" or "user" not in roles[dropped.number :]:
        return False
    prompt = chat._replace(messages=chat.messages[: roles.index("user", dropped.number) + 1])
    return dropped not in template.dropped(prompt, prompt=True, thorough=False)


def _is_trained(number: int, message: Message) -> bool:
    if message["role"] not in _ROLES:
        raise JaxLLMError(
            f"The role must be one of {', '.join(_ROLES)}, and messages[{number}] has {message['role']!r}."
        )
    for key in _UNFOLLOWED:
        if message.get(key):
            advice = 'Give each result a message with the role "tool"' if key == "tool_responses" else "Remove it"
            raise JaxLLMError(
                f'"{key}" in messages[{number}] would change the targets, and is not supported. {advice}.'
            )
    is_answer = message["role"] in ANSWER_ROLES
    is_on = {key: message[key] == on for key, on in (_SWITCHES | _WEIGHTS).items() if key in message}
    for key in is_on:
        if message[key] not in (0, 1):
            raise JaxLLMError(f'"{key}" in messages[{number}] must be 0 or 1, not {message[key]!r:.40}.')
        if is_on[key] and key in _SWITCHES and not is_answer:
            raise JaxLLMError(f'"{key}" asks to train messages[{number}], but only an assistant\'s can be. Remove it.')
    if not (is_answer and all(is_on.values())):
        return False
    for call in message.get("tool_calls", ()):
        if isinstance(arguments := function_of(call).get("arguments"), str) and arguments.lstrip().startswith("{"):
            with blaming(f"messages[{number}]"):  # a broken call may be context, but is not to be learned
                from_json_text("arguments", arguments)
    return True


class _Encoder:
    def __init__(self, tokenizer: Tokenizer, end_id: int | None, reading: Reading) -> None:
        self._tokenizer = tokenizer
        self._end_id = end_id
        self._stops = reading.stops
        self._notes = reading.notes

    def examples(self, passage: Passage) -> Iterator[tuple[Example, int]]:
        """Each comes with the number of its last answer. If a token spans the edge of any answer, each is apart."""
        text, answers = passage
        if any(x.ending.text and text.count(x.ending.text, x.start, x.end) > 1 for x in answers):
            self._notes.add(_HOLDS_ITS_STOP)
        last = answers[-1]
        text = text if last.ending.token else text[: last.end]
        ids = self._tokenizer.encode_rendered(text)
        edges = [edge for answer in answers for edge in (answer.start, answer.end)]
        cuts = list(tokens_before(edges, ids, len(text), lambda a, b, _: self._tokenizer.encode_rendered(text[a:b])))
        if all(cut.is_clean for cut in cuts):
            trained = np.zeros(len(ids), bool)
            for start, end in zip(cuts[::2], cuts[1::2], strict=True):
                trained[start.tokens : end.tokens] = True
            yield self._finished(ids, trained, answers), last.number
            return
        for answer in answers:
            parts = text[: answer.start], text[answer.start : answer.end]
            prompt, said = continued(*parts, self._tokenizer.encode_rendered, self._tokenizer.codec.decode)
            yield self._finished(prompt + said, np.arange(len(prompt + said)) >= len(prompt), [answer]), answer.number

    def _finished(self, ids: list[int], trained: np.ndarray, answers: list[Answer]) -> Example:
        """Adds the BOS, and a stop id where the template ends the last answer with no token."""
        for token, marker in {answer.ending for answer in answers}:
            self._stops |= {self._tokenizer.codec.whole_tokens[token]} if token else set()
            self._stops |= {marker} if marker else set()
        closing = [] if answers[-1].ending.token or self._end_id is None else [self._end_id]
        self._stops.update(closing)
        opened = self._tokenizer.with_one_prefix(ids)
        mask = np.concatenate([np.zeros(len(opened) - len(ids), bool), trained, np.ones(len(closing), bool)])
        return Example(np.array(opened + closing, np.int64), mask)
