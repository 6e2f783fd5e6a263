"""From a request's body to what the engine is to do."""

import base64
import secrets
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from jaxllm.errors import JaxLLMError, blaming
from jaxllm.inference.intake import NO_MEDIA, Intake
from jaxllm.inference.options import SamplingOptions
from jaxllm.inference.request import Request
from jaxllm.media.images import Picture
from jaxllm.media.layout import Shown
from jaxllm.media.parts import Media, picture_kind
from jaxllm.server.protocol import MAX_CHOICES, ApiError, Body, ChatBody, CompletionBody

# A text with more characters than this for each token of the context is refused unread: tokenizing it would take long.
CHARACTERS_A_TOKEN = 32
_COMPLETION_TOKENS = 16  # OpenAI's default


class Order(NamedTuple):
    """A prompt and its `n` choices. It is JSON, so that it can travel to the other hosts."""

    ids: list[int]
    pictures: list[tuple[int, tuple[int, ...], str, int, int]]  # start, shape, pixels in base64, budget, tokens
    options: dict[str, Any]
    seeds: list[int]  # of each choice
    scored: bool

    def requests(self, intake: Intake) -> list[Request]:
        def picture(shape: tuple[int, ...], pixels: str, budget: int, tokens: int) -> Picture:
            return Picture(np.frombuffer(base64.b64decode(pixels), np.uint8).reshape(shape), budget, tokens)

        shown = Shown(self.ids, tuple((start, picture(*rest)) for start, *rest in self.pictures))  # type: ignore[arg-type]
        return [intake.request(shown, SamplingOptions(**self.options, seed=x), scored=self.scored) for x in self.seeds]


@dataclass(frozen=True)
class Asked:
    body: Body
    orders: list[Order]
    texts: list[str | None]  # of each order's prompt, if it came as text


def choice_count(body: Body) -> int:
    count = body.n * (len(_prompts(body)) if isinstance(body, CompletionBody) else 1)
    if count > MAX_CHOICES:
        raise ApiError(
            400, f"The prompts times n make {count} choices, and the limit is {MAX_CHOICES}.", param="prompt"
        )
    return count


def read(body: CompletionBody | ChatBody, intake: Intake) -> Asked:
    if body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
    try:
        return _chat(body, intake) if isinstance(body, ChatBody) else _completion(body, intake)
    except JaxLLMError as error:
        raise ApiError(400, str(error)[:1000], param="messages" if isinstance(body, ChatBody) else "prompt") from None


def _completion(body: CompletionBody, intake: Intake) -> Asked:
    prompts, orders = _prompts(body), []
    for number, prompt in enumerate(prompts, 1):
        with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
            if isinstance(prompt, str):
                _check_characters(len(prompt), intake)
                ids = intake.need_tokenizer().encode_prompt(prompt) if prompt else []
            elif isinstance(prompt, list) and all(type(id_) is int for id_ in prompt):
                ids = prompt
            else:
                raise JaxLLMError("A prompt must be a string or a list of token ids.")
            orders.append(_order(body, intake, (ids, NO_MEDIA), body.max_tokens, _COMPLETION_TOKENS, body.logprobs))
    return Asked(body, orders, [prompt if isinstance(prompt, str) else None for prompt in prompts])


def _chat(body: ChatBody, intake: Intake) -> Asked:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")
    messages = [message.model_dump(exclude_defaults=True) for message in body.messages]
    _check_characters(
        _characters([*map(_without_pictures, messages), body.documents, body.chat_template_kwargs]), intake
    )
    given = intake.chat_ids(
        messages, data_only=True, documents=body.documents, chat_template_kwargs=body.chat_template_kwargs
    )
    logprobs = body.top_logprobs or 0 if body.logprobs else None
    return Asked(body, [_order(body, intake, given, next(iter(limits), None), intake.max_length, logprobs)], [None])


def _order(
    body: Body, intake: Intake, prompt: tuple[list[int], Media], limit: int | None, default: int, logprobs: int | None
) -> Order:
    _check_tokens(len(prompt[0]), limit, intake)
    scored = isinstance(body, CompletionBody) and body.echo and logprobs is not None
    shown = intake.plain(*prompt, replies=False, scored=scored)
    _check_tokens(len(shown.ids), limit, intake)
    options = SamplingOptions(
        max_new_tokens=default if limit is None else limit,
        temperature=body.temperature if body.top_p else 0,
        top_k=max(body.top_k, 0),
        top_p=body.top_p or 1,
        min_p=body.min_p,
        repetition_penalty=body.repetition_penalty,
        stop=(*body.stop, *intake.defaults.options.stop),
        ignore_eos=body.ignore_eos,
        logprobs=logprobs,
    )
    pictures = [
        (at, x.pixels.shape, base64.b64encode(x.pixels.tobytes()).decode(), x.budget, x.tokens)
        for at, x in shown.pictures
    ]
    seed = secrets.randbits(64) if body.seed is None else body.seed
    # Far apart, so that one request's second choice is not the first choice of the next seed.
    seeds = [(seed + (choice << 48)) % 2**64 for choice in range(body.n)]
    return Order(shown.ids, pictures, options.model_dump(exclude={"seed"}), seeds, scored)


def _check_tokens(count: int, limit: int | None, intake: Intake) -> None:
    if count + (1 if limit is None else limit) > intake.max_length:
        asked = f"The prompt has {count}" + (f", and the reply may have {limit}" if limit else "")
        raise _too_long(f"{asked}. Shorten them, or start the server with a larger --max-length.", intake)


def _prompts(body: CompletionBody) -> list[Any]:
    several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    return list(body.prompt) if several else [body.prompt]


def _characters(value: Any) -> int:
    """About how much text some JSON holds."""
    if isinstance(value, list):
        return sum(map(_characters, value))
    if not isinstance(value, dict):
        return len(str(value))
    return sum(len(key) + _characters(item) for key, item in value.items())


def _without_pictures(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [part for part in content if not picture_kind(part)]}


def _check_characters(count: int, intake: Intake) -> None:
    if count > CHARACTERS_A_TOKEN * intake.max_length:
        raise _too_long(f"The prompt has {count} characters, over {CHARACTERS_A_TOKEN} for each of them.", intake)


def _too_long(detail: str, intake: Intake) -> ApiError:
    message = f"This model's maximum context length is {intake.max_length} tokens. {detail}"
    return ApiError(400, message, code="context_length_exceeded")
