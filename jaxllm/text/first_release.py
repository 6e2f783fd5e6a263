"""How the first release made ids and targets of a chat. Its runs resume only if this stays as it is, faults and all."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from jaxllm.errors import JaxLLMError
from jaxllm.text.answers import answer_bounds
from jaxllm.text.chats import ANSWER_ROLES, Message, Messages
from jaxllm.text.cuts import tokens_before
from jaxllm.text.guard import secret_word
from jaxllm.text.template_process import render

if TYPE_CHECKING:
    from jaxllm.text.tokenizer import Tokenizer

_NAMED_TOKENS = ("bos_token", "eos_token", "pad_token", "unk_token")


def encode_answers(
    tokenizer: "Tokenizer", messages: Messages, end_id: int | None, variables: Mapping[str, Any]
) -> tuple[list[int], list[bool]]:
    chat, stand_in = list(map(_with_text, messages)), secret_word()
    blanked = [{"role": x["role"], "content": stand_in} if _is_trained(x) else x for x in chat]
    text, frame = (_render(tokenizer, each, variables) for each in (chat, blanked))
    first_mark = text.find(tokenizer.guard.mark)

    def encode_part(start: int, end: int, length: int) -> list[int]:
        return _encode(tokenizer, text[start:end], is_marked=0 <= first_mark < length)

    ids = encode_part(0, len(text), len(text))
    bounds = answer_bounds(text, frame.split(stand_in))
    counts = [cut.tokens for cut in tokens_before(bounds, ids, len(text), encode_part)]
    special, trained = tokenizer.special_ids, [False] * len(ids)
    for start, end in zip(counts[::2], counts[1::2], strict=True):
        visible = (at for at in range(end, len(ids)) if ids[at] in special or tokenizer.codec.decode([ids[at]]).strip())
        following = next(visible, None)
        if following is None and end_id is not None:  # the template ends it with nothing
            following = len(ids)
            ids, trained = [*ids, end_id], [*trained, False]
        if following is not None and (ids[following] in special or ids[following] == end_id):
            end = following + 1
        trained[start:end] = [True] * (end - start)
    return ids, trained


def _with_text(message: Any) -> Message:
    content = message.get("content") if isinstance(message, Mapping) and "role" in message else None
    if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
        content = "".join(str(part["text"]) for part in content)
    elif isinstance(message, Mapping) and message.get("tool_calls"):
        content = content or ""
    if not isinstance(content, str):
        raise JaxLLMError("Each message must have a role, and text for its content.")
    return {**message, "content": content}


def _is_trained(message: Message) -> bool:
    return message["role"] in ANSWER_ROLES and bool(message.get("weight", 1))


def _render(tokenizer: "Tokenizer", messages: list[Message], variables: Mapping[str, Any]) -> str:
    named = {name: token for name, token in tokenizer.named_tokens.items() if name in _NAMED_TOKENS}
    hidden = tokenizer.guard.hidden({**variables, "messages": messages, "add_generation_prompt": False})
    return render(tokenizer.template(has_tools=False).source, hidden | named)


def _encode(tokenizer: "Tokenizer", text: str, *, is_marked: bool) -> list[int]:
    if not is_marked:
        return tokenizer.encode_prompt(text)
    ids = []
    for part in tokenizer.guard.parts(text):
        ids += tokenizer.codec.encode_parts([part])
    return tokenizer.with_one_prefix(ids)
