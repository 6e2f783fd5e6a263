"""How the second release gave a chat to its template. Its runs resume only if this stays as it is."""

from functools import lru_cache

from jaxllm.text.chats import THOUGHT_KEYS, Chat, Message
from jaxllm.text.respelling import described
from jaxllm.text.template_traits import CALL_ID, QUESTION, Traits


def respelled_chat(traits: Traits, chat: Chat) -> Chat:
    variables = dict(chat.variables)
    if isinstance(variables.get("tools"), list) and traits.needs_descriptions:
        variables["tools"] = list(map(described, variables["tools"]))
    return Chat([traits.respelled(_with_text_in_thought(traits, x)) for x in chat.messages], variables)


def _with_text_in_thought(traits: Traits, message: Message) -> Message:
    if "tool_calls" in message and isinstance(message["content"], str) and _writes_calls_after_thought_only(traits):
        pieces = (message.get("reasoning_content"), message["content"])
        return message | {"reasoning_content": "\n\n".join(str(piece) for piece in pieces if piece), "content": ""}
    return message


@lru_cache(maxsize=4)
def _writes_calls_after_thought_only(traits: Traits) -> bool:
    """gpt-oss's template writes any text before a call as a thought, and refuses a message that has both."""
    call = {"id": CALL_ID, "type": "function", "function": {"name": "f", "arguments": {}}}
    answer = {"role": "assistant", "tool_calls": [call], **dict.fromkeys(THOUGHT_KEYS, "trial_thought")}
    alone, both = (traits.trial([QUESTION, answer | {"content": text}]) for text in ("", "b"))
    return both is None and "trial_thought" in (alone or "")
