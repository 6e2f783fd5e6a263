"""From a request's body to what the engine is to do."""

import base64
import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jaxllm.errors import JaxLLMError, blaming
from jaxllm.helper_process import check_cancelled
from jaxllm.inference.intake import NO_MEDIA, ChatPrompt, Intake
from jaxllm.inference.options import OPTION_NAMES, SamplingOptions
from jaxllm.inference.replies import PLAIN_TEXT, Encoded
from jaxllm.inference.request import Request
from jaxllm.inference.seeds import SharedSeed
from jaxllm.media.budget import media_budget
from jaxllm.media.images import Picture
from jaxllm.media.layout import Shown
from jaxllm.media.parts import Media, picture_kind
from jaxllm.server.protocol import (
    MAX_CHOICES,
    MAX_CONSTRAINT_LENGTH,
    MAX_REPLY_LOGPROBS,
    ApiError,
    Body,
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    GeneratingBody,
    StreamOptions,
    TokenizeBody,
)
from jaxllm.text.chat_prompts import ToolsRefused
from jaxllm.text.cuts import BLOCK
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.template_traits import THINKING_SWITCHES

# A text with more characters than this for each token of the context is refused unread: tokenizing it would take long.
CHARACTERS_A_TOKEN = 32
_SURPLUS_TOKENS = 2**17  # by which a rough count may pass the context: a template may leave earlier thoughts out
_COMPLETION_TOKENS = 16  # OpenAI's default
_CHAT_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "documents"}
_CHAT_FIELDS |= {"add_generation_prompt", "continue_final_message"}
_Item = TypeVar("_Item")


class Order(NamedTuple):
    """A prompt and its `n` choices: all that a host needs to make their requests."""

    ids: list[int]
    options: SamplingOptions
    form: ReplyForm
    scored: bool
    cache_scope: int = 0
    pictures: tuple[tuple[int, Picture], ...] = ()

    def request(self, intake: Intake) -> Request:
        prompt = Encoded(Shown(self.ids, self.pictures), self.form, self.cache_scope)
        return intake.request(prompt, self.options, scored=self.scored)

    def as_json(self) -> list[Any]:
        """For the other hosts."""
        pictures = [
            (at, x.pixels.shape, base64.b64encode(x.pixels.tobytes()).decode(), x.budget, x.tokens)
            for at, x in self.pictures
        ]
        return [self.ids, self.options.model_dump(), asdict(self.form), self.scored, self.cache_scope, pictures]

    @classmethod
    def from_json(cls, values: list[Any]) -> "Order":
        ids, options, form, scored, cache_scope, encoded = values
        pictures = tuple(
            (at, Picture(np.frombuffer(base64.b64decode(pixels), np.uint8).reshape(shape), budget, tokens))
            for at, shape, pixels, budget, tokens in encoded
        )
        return cls(ids, SamplingOptions(**options), ReplyForm(**form), scored, cache_scope, pictures)


@dataclass(frozen=True)
class Asked:
    """What a reply needs of its body, so that the body itself can be freed."""

    orders: list[Order]
    texts: Sequence[str | None] = (None,)  # of each order's prompt, if it came as text
    media: Media = field(default_factory=NO_MEDIA.copy)  # a chat's, until they are decoded
    max_tokens: int | None = None  # if it was given
    n: int = 1
    is_chat: bool = False
    echo: bool = False
    stream: bool = False
    include_usage: bool = False
    continuous_usage: bool = False
    return_token_ids: bool = False
    return_token_strs: bool = False

    @property
    def has_media(self) -> bool:
        return any(self.media.values())

    @property
    def has_grammar(self) -> bool:
        return self.orders[0].options.is_constrained or bool(self.orders[0].form.tools)


def read(body: Body, intake: Intake, cache_scope: int = 0, template_kwargs: Mapping[str, Any] | None = None) -> Asked:
    """Does all that is quick. `decode_media` and `requests_of` do the rest. `template_kwargs` are the server's own."""
    if isinstance(body, GeneratingBody) and body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
    param = "tokens" if isinstance(body, DetokenizeBody) else "messages" if getattr(body, "messages", ()) else "prompt"
    with _refusing(param):
        if isinstance(body, ChatBody):
            asked = _chat(body, intake, template_kwargs or {})
        elif isinstance(body, CompletionBody):
            asked = _completion(body, intake)
        elif isinstance(body, TokenizeBody):
            asked = _tokenized(body, intake, template_kwargs or {})
        else:
            assert isinstance(body, DetokenizeBody)
            asked = _detokenized(body, intake)
    return replace(asked, orders=[order._replace(cache_scope=cache_scope) for order in asked.orders])


def decode_media(asked: Asked, intake: Intake) -> Asked:
    (order,) = asked.orders
    with _refusing("messages"), media_budget():
        shown = intake.plain(order.ids, asked.media, replies=False)
    _check_tokens(len(shown.ids), asked.max_tokens, intake)
    return replace(asked, orders=[order._replace(ids=shown.ids, pictures=shown.pictures)], media=NO_MEDIA)


def requests_of(asked: Asked, intake: Intake) -> list[Request]:
    """This compiles the grammar, so that the engine's loop need not."""
    with _refusing(None):
        return [order.request(intake) for order in _until_cancelled(asked.orders)]


def _completion(body: CompletionBody, intake: Intake) -> Asked:
    prompts, orders = _prompts(body), []
    if (count := body.n * len(prompts)) > MAX_CHOICES:
        raise JaxLLMError(f"The prompts times n make {count} choices, and the limit is {MAX_CHOICES}.")
    limit = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
    options = _options(body, intake, limit, body.logprobs)
    seeds = SharedSeed(options.seed or 0)
    scored = body.echo and body.logprobs is not None
    for number, prompt in enumerate(_until_cancelled(prompts), 1):
        with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
            if isinstance(prompt, str):
                ids = _encode_prompt(prompt, intake, add_special_tokens=body.add_special_tokens) if prompt else []
            elif isinstance(prompt, list) and all(type(id_) is int for id_ in prompt):
                ids = prompt
            else:
                raise JaxLLMError("A prompt must be a string or a list of token ids.")
            _check_tokens(len(ids), body.max_tokens, intake)
            shown = intake.plain(ids, replies=False, scored=scored)
            seeded = options.model_copy(update={"seed": seeds.next_for(shown)})
            orders.append(Order(shown.ids, seeded, PLAIN_TEXT, scored))
    _check_logprobs(body.n * sum(limit + scored * len(order.ids) for order in orders), body.logprobs)
    texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
    return _asked(body, orders, texts, NO_MEDIA, body.max_tokens)


def _chat(body: ChatBody, intake: Intake, template_kwargs: Mapping[str, Any]) -> Asked:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")
    given, logprobs = next(iter(limits), None), body.top_logprobs or 0 if body.logprobs else None
    ids, media, form = _conversation(body, intake, template_kwargs, partial(_check_tokens, limit=given, intake=intake))
    if not any(media.values()):
        ids = intake.plain(ids, replies=False).ids
    most = intake.max_length
    if logprobs is not None:
        most = min(most, MAX_REPLY_LOGPROBS // (body.n * (logprobs + 1)))
    limit = most if given is None else given
    _check_logprobs(body.n * limit, logprobs)
    order = Order(ids, _options(body, intake, limit, logprobs), form, scored=False)
    return _asked(body, [order], [None], media, given)


def _tokenized(body: TokenizeBody, intake: Intake, template_kwargs: Mapping[str, Any]) -> Asked:
    """A text may be longer than the context, since clients count its tokens to find that out."""
    if (body.prompt is None) == (not body.messages):
        raise JaxLLMError("Give either a prompt or messages.")
    if body.prompt is None:
        ids, media, _ = _conversation(body, intake, template_kwargs, lambda _: None)
    else:
        ids, media = _encode_prompt(body.prompt, intake, add_special_tokens=body.add_special_tokens), NO_MEDIA
    order = Order(ids, SamplingOptions(), PLAIN_TEXT, scored=False)
    return Asked([order], media=media, max_tokens=0, return_token_strs=body.return_token_strs)


def _detokenized(body: DetokenizeBody, intake: Intake) -> Asked:
    if len(body.tokens) > (most := intake.max_length + _SURPLUS_TOKENS):
        raise JaxLLMError(f"There are {len(body.tokens):,} tokens, and the limit is {most:,}.")
    text = intake.need_tokenizer().decode(body.tokens)
    return Asked([Order([], SamplingOptions(), PLAIN_TEXT, scored=False)], [text])


def _encode_prompt(text: str, intake: Intake, *, add_special_tokens: bool) -> list[int]:
    _check_text(text, intake)
    tokenizer = intake.need_tokenizer()
    return tokenizer.encode_prompt(text) if add_special_tokens else tokenizer.encode(text, add_special_tokens=False)


def _conversation(
    body: Conversation, intake: Intake, template_kwargs: Mapping[str, Any], check_count: Callable[[int], None]
) -> ChatPrompt:
    if len(body.messages) > intake.max_length:
        raise _too_long(f"The chat has {len(body.messages)} messages.", intake)
    messages = [message.model_dump(exclude_defaults=True) for message in body.messages]
    fields = body.model_dump(include=_CHAT_FIELDS) | {"chat_template_kwargs": _template_kwargs(body, template_kwargs)}
    _check_text("".join(_texts([*map(_without_pictures, messages), *fields.values()])), intake)

    def encode(text: str) -> list[int]:
        """A template may write far more than it was given, as when it indents a deeply nested tool."""
        tokenizer = intake.need_tokenizer()
        _check_text(text, intake)
        ids = tokenizer.with_one_prefix(tokenizer.encode_rendered(text))
        check_count(len(ids))
        return ids

    with _refusing("tools" if body.tools else "tool_choice", ToolsRefused):
        prompt = intake.chat_ids(messages, data_only=True, encode=encode, **fields)
    if not all(source.isascii() for sources in prompt.media.values() for source in sources):
        raise JaxLLMError("A data URL must be ASCII.")  # one wide character makes Python's string four times as large
    return prompt


def _template_kwargs(body: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A request's own win. If it says anything about thinking, none of the defaults about that apply."""
    own = {name: value for name, value in (body.chat_template_kwargs or {}).items() if value is not None}
    if body.reasoning_effort and own.setdefault("reasoning_effort", body.reasoning_effort) != body.reasoning_effort:
        message = "reasoning_effort differs from the one in chat_template_kwargs. Give one of them."
        raise ApiError(400, message, param="reasoning_effort")
    overruled = THINKING_SWITCHES if own.keys() & {"reasoning_effort", *THINKING_SWITCHES} else ()
    return {name: value for name, value in defaults.items() if name not in overruled} | own


def _asked(
    body: GeneratingBody, orders: list[Order], texts: list[str | None], media: Media, max_tokens: int | None
) -> Asked:
    streaming = body.stream_options or StreamOptions()
    return Asked(
        orders,
        texts,
        media,
        max_tokens,
        n=body.n,
        is_chat=isinstance(body, ChatBody),
        echo=isinstance(body, CompletionBody) and body.echo,
        stream=body.stream,
        include_usage=streaming.include_usage,
        continuous_usage=streaming.continuous_usage_stats,
        return_token_ids=body.return_token_ids,
    )


def _options(body: GeneratingBody, intake: Intake, limit: int, logprobs: int | None) -> SamplingOptions:
    for name in ("response_format", "json_schema"):
        if sum(map(len, _texts(getattr(body, name)))) > MAX_CONSTRAINT_LENGTH:
            raise ApiError(400, f"{name} is over the limit of {MAX_CONSTRAINT_LENGTH} characters.", param=name)
    if body.min_tokens and body.min_new_tokens not in (0, body.min_tokens):
        raise ApiError(400, "min_tokens and min_new_tokens differ. Give one of them.", param="min_tokens")
    if body.min_tokens > limit:
        raise ApiError(400, f"min_tokens is {body.min_tokens}, and the reply may have {limit}.", param="min_tokens")
    is_greedy = not body.top_p or (body.num_beams > 1 and "temperature" not in body.model_fields_set)
    options = body.model_dump(include=set(OPTION_NAMES)) | {
        "max_new_tokens": limit,
        "min_new_tokens": body.min_tokens or body.min_new_tokens,
        "logprobs": logprobs,
        "temperature": 0 if is_greedy else body.temperature,
        "top_k": max(body.top_k, 0),
        "top_p": body.top_p or 1,
        "stop": (*body.stop, *intake.defaults.options.stop),
        "seed": secrets.randbits(64) if body.seed is None else body.seed % 2**64,
    }
    with _refusing(None):
        return SamplingOptions().updated(options)


def _until_cancelled(items: Iterable[_Item]) -> Iterator[_Item]:
    for item in items:
        check_cancelled()
        yield item


@contextmanager
def _refusing(param: str | None, kind: type[JaxLLMError] = JaxLLMError) -> Iterator[None]:
    try:
        yield
    except kind as error:
        raise ApiError(400, str(error)[:1000], param=param) from None


def _check_tokens(count: int, limit: int | None, intake: Intake) -> None:
    if count + (1 if limit is None else limit) > intake.max_length:
        asked = f"The prompt has {count}" + (f", and the reply may have {limit}" if limit else "")
        raise _too_long(f"{asked}. Shorten them, or start the server with a larger --max-length.", intake)


def _prompts(body: CompletionBody) -> list[Any]:
    several = isinstance(body.prompt, list) and body.prompt and isinstance(body.prompt[0], str | list)
    return list(body.prompt) if several else [body.prompt]


def _texts(value: Any) -> Iterator[str]:
    """About the text that some JSON holds."""
    if isinstance(value, list | dict):
        yield " "  # even an empty one takes memory
        for item in value if isinstance(value, list) else (*value, *value.values()):
            yield from _texts(item)
    else:
        yield str(value)


def _without_pictures(message: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(content := message.get("content"), list):
        return message
    return message | {"content": [part for part in content if not picture_kind(part)]}


def _check_text(text: str, intake: Intake) -> None:
    """A tokenizer takes hundreds of bytes a token, so a long text is first counted a block at a time."""
    tokenizer = intake.need_tokenizer()
    if (length := len(tokenizer.guard.unmarked(text))) > CHARACTERS_A_TOKEN * intake.max_length:
        raise _too_long(f"The prompt has {length} characters, over {CHARACTERS_A_TOKEN} for each of them.", intake)
    if len(text) > BLOCK:
        counts = (len(tokenizer.encode_rendered(text[start : start + BLOCK])) for start in range(0, len(text), BLOCK))
        most = intake.max_length + _SURPLUS_TOKENS
        if any(count > most for count in itertools.accumulate(counts)):
            raise _too_long(f"The prompt has over {most}.", intake)


def _check_logprobs(tokens: int, logprobs: int | None) -> None:
    if logprobs is not None and (count := tokens * (logprobs + 1)) > MAX_REPLY_LOGPROBS:
        message = f"The reply could hold {count:,} log-probabilities, and the limit is {MAX_REPLY_LOGPROBS:,}."
        raise ApiError(400, f"{message} Ask for fewer tokens, choices or alternatives.", param="logprobs")


def _too_long(detail: str, intake: Intake) -> ApiError:
    message = f"This model's maximum context length is {intake.max_length} tokens. {detail}"
    return ApiError(400, message, code="context_length_exceeded")
