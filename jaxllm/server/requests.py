"""From a request's body to what the engine is to do."""

import itertools
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from jaxllm.engine.groups import SequenceGroup
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.helper_process import check_cancelled
from jaxllm.media.budget import media_budget
from jaxllm.media.parts import Media, picture_kind
from jaxllm.requests.options import OPTION_NAMES, SamplingOptions
from jaxllm.requests.prepare import NO_MEDIA, RequestBuilder
from jaxllm.requests.request import Prompt, SharedSeed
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
from jaxllm.text.template_traits import THINKING_SWITCHES

# A text with more characters than this for each token of the context is refused unread: tokenizing it would take long.
CHARACTERS_A_TOKEN = 32
_SURPLUS_TOKENS = 2**17  # by which a rough count may pass the context: a template may leave earlier thoughts out
_COMPLETION_TOKENS = 16  # OpenAI's default
_CHAT_FIELDS = {"tools", "tool_choice", "parallel_tool_calls", "documents"}
_CHAT_FIELDS |= {"add_generation_prompt", "continue_final_message"}
_Item = TypeVar("_Item")


@dataclass(frozen=True)
class ParsedBody:
    """What the requests and the response need of a body, so that the body itself can be freed."""

    prompts: list[Prompt]
    texts: Sequence[str | None] = (None,)  # of each prompt, if it came as text
    media: Media = field(default_factory=NO_MEDIA.copy)  # a chat's, until they are decoded
    options: SamplingOptions = field(default_factory=SamplingOptions)
    seed: int = 0  # that the prompts share
    scored: bool = False
    cache_scope: int = 0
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
        return self.options.is_constrained or bool(self.prompts[0].form.tools)


def read(
    body: Body, builder: RequestBuilder, cache_scope: int = 0, template_kwargs: Mapping[str, Any] | None = None
) -> ParsedBody:
    """Does all that is quick. `decode_media` and `groups_for` do the rest. `template_kwargs` are the server's own."""
    if isinstance(body, GeneratingBody) and body.stream_options and not body.stream:
        raise ApiError(400, "stream_options needs stream to be true.", param="stream_options")
    param = "tokens" if isinstance(body, DetokenizeBody) else "messages" if getattr(body, "messages", ()) else "prompt"
    with _refusing(param):
        if isinstance(body, ChatBody):
            parsed = _chat(body, builder, template_kwargs or {})
        elif isinstance(body, CompletionBody):
            parsed = _completion(body, builder)
        elif isinstance(body, TokenizeBody):
            parsed = _tokenized(body, builder, template_kwargs or {})
        else:
            assert isinstance(body, DetokenizeBody)
            parsed = _detokenized(body, builder)
    return replace(parsed, cache_scope=cache_scope)


def decode_media(parsed: ParsedBody, builder: RequestBuilder) -> ParsedBody:
    (rendered,) = parsed.prompts
    with _refusing("messages"), media_budget():
        prompt = builder.lay_out(rendered, parsed.media, replies=False)
    _check_tokens(len(prompt.ids), parsed.max_tokens, builder)
    return replace(parsed, prompts=[prompt], media=NO_MEDIA)


def groups_for(parsed: ParsedBody, builder: RequestBuilder) -> list[SequenceGroup]:
    """This compiles the grammar, so that the engine's loop need not."""
    seeds, groups = SharedSeed(parsed.seed), []
    with _refusing(None):
        for prompt in _until_cancelled(parsed.prompts):
            request = builder.prepare(
                prompt, parsed.options, seeds, scored=parsed.scored, cache_scope=parsed.cache_scope
            )
            groups.append(SequenceGroup(request, builder))
    return groups


def _completion(body: CompletionBody, builder: RequestBuilder) -> ParsedBody:
    prompts, encoded = _prompts(body), []
    if (count := body.n * len(prompts)) > MAX_CHOICES:
        raise JaxLLMError(f"The prompts times n make {count} choices, and the limit is {MAX_CHOICES}.")
    limit = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
    options = _options(body, builder, limit, body.logprobs)
    scored = body.echo and body.logprobs is not None
    for number, prompt in enumerate(_until_cancelled(prompts), 1):
        with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
            if isinstance(prompt, str):
                ids = _encode_prompt(prompt, builder, add_special_tokens=body.add_special_tokens) if prompt else []
            elif isinstance(prompt, list) and all(type(id_) is int for id_ in prompt):
                ids = prompt
            else:
                raise JaxLLMError("A prompt must be a string or a list of token ids.")
            _check_tokens(len(ids), body.max_tokens, builder)
            encoded.append(builder.encode(ids, replies=False, scored=scored))
    _check_logprobs(body.n * sum(limit + scored * len(prompt.ids) for prompt in encoded), body.logprobs)
    texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
    return _parsed(body, encoded, options, texts=texts, max_tokens=body.max_tokens, scored=scored, echo=body.echo)


def _chat(body: ChatBody, builder: RequestBuilder, template_kwargs: Mapping[str, Any]) -> ParsedBody:
    if body.top_logprobs and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ. Give one of them.", param="max_tokens")
    given, logprobs = next(iter(limits), None), body.top_logprobs or 0 if body.logprobs else None
    prompt, media = _conversation(body, builder, template_kwargs, partial(_check_tokens, limit=given, builder=builder))
    if not any(media.values()):
        prompt = builder.lay_out(prompt, replies=False)
    most = builder.max_length
    if logprobs is not None:
        most = min(most, MAX_REPLY_LOGPROBS // (body.n * (logprobs + 1)))
    limit = most if given is None else given
    _check_logprobs(body.n * limit, logprobs)
    options = _options(body, builder, limit, logprobs)
    return _parsed(body, [prompt], options, media=media, max_tokens=given, is_chat=True)


def _tokenized(body: TokenizeBody, builder: RequestBuilder, template_kwargs: Mapping[str, Any]) -> ParsedBody:
    """A text may be longer than the context, since clients count its tokens to find that out."""
    if (body.prompt is None) == (not body.messages):
        raise JaxLLMError("Give either a prompt or messages.")
    if body.prompt is None:
        prompt, media = _conversation(body, builder, template_kwargs, lambda _: None)
    else:
        ids = _encode_prompt(body.prompt, builder, add_special_tokens=body.add_special_tokens)
        prompt, media = Prompt(ids), NO_MEDIA
    return ParsedBody([prompt], media=media, max_tokens=0, return_token_strs=body.return_token_strs)


def _detokenized(body: DetokenizeBody, builder: RequestBuilder) -> ParsedBody:
    if len(body.tokens) > (most := builder.max_length + _SURPLUS_TOKENS):
        raise JaxLLMError(f"There are {len(body.tokens):,} tokens, and the limit is {most:,}.")
    text = builder.need_tokenizer().decode(body.tokens)
    return ParsedBody([Prompt([])], [text])


def _encode_prompt(text: str, builder: RequestBuilder, *, add_special_tokens: bool) -> list[int]:
    _check_text(text, builder)
    tokenizer = builder.need_tokenizer()
    return tokenizer.encode_prompt(text) if add_special_tokens else tokenizer.encode(text, add_special_tokens=False)


def _conversation(
    body: Conversation, builder: RequestBuilder, template_kwargs: Mapping[str, Any], check_count: Callable[[int], None]
) -> tuple[Prompt, Media]:
    if len(body.messages) > builder.max_length:
        raise _too_long(f"The chat has {len(body.messages)} messages.", builder)
    messages = [message.model_dump(exclude_defaults=True) for message in body.messages]
    fields = body.model_dump(include=_CHAT_FIELDS) | {"chat_template_kwargs": _template_kwargs(body, template_kwargs)}
    _check_text("".join(_texts([*map(_without_pictures, messages), *fields.values()])), builder)

    def encode(text: str) -> list[int]:
        """A template may write far more than it was given, as when it indents a deeply nested tool."""
        tokenizer = builder.need_tokenizer()
        _check_text(text, builder)
        ids = tokenizer.with_one_prefix(tokenizer.encode_rendered(text))
        check_count(len(ids))
        return ids

    with _refusing("tools" if body.tools else "tool_choice", ToolsRefused):
        prompt, media = builder.render_chat(messages, data_only=True, encode=encode, **fields)
    if not all(source.isascii() for sources in media.values() for source in sources):
        raise JaxLLMError("A data URL must be ASCII.")  # one wide character makes Python's string four times as large
    return prompt, media


def _template_kwargs(body: Conversation, defaults: Mapping[str, Any]) -> dict[str, Any]:
    """A request's own win. If it says anything about thinking, none of the defaults about that apply."""
    own = {name: value for name, value in (body.chat_template_kwargs or {}).items() if value is not None}
    if body.reasoning_effort and own.setdefault("reasoning_effort", body.reasoning_effort) != body.reasoning_effort:
        message = "reasoning_effort differs from the one in chat_template_kwargs. Give one of them."
        raise ApiError(400, message, param="reasoning_effort")
    overruled = THINKING_SWITCHES if own.keys() & {"reasoning_effort", *THINKING_SWITCHES} else ()
    return {name: value for name, value in defaults.items() if name not in overruled} | own


def _parsed(body: GeneratingBody, prompts: list[Prompt], options: SamplingOptions, **fields: Any) -> ParsedBody:
    """`fields` are those in which a chat and a completion differ."""
    streaming = body.stream_options or StreamOptions()
    return ParsedBody(
        prompts,
        options=options,
        seed=secrets.randbits(64) if body.seed is None else body.seed % 2**64,
        n=body.n,
        stream=body.stream,
        include_usage=streaming.include_usage,
        continuous_usage=streaming.continuous_usage_stats,
        return_token_ids=body.return_token_ids,
        **fields,
    )


def _options(body: GeneratingBody, builder: RequestBuilder, limit: int, logprobs: int | None) -> SamplingOptions:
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
        "stop": (*body.stop, *builder.defaults.options.stop),
        "seed": None,  # each prompt gets its own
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


def _check_tokens(count: int, limit: int | None, builder: RequestBuilder) -> None:
    if count + (1 if limit is None else limit) > builder.max_length:
        asked = f"The prompt has {count}" + (f", and the reply may have {limit}" if limit else "")
        raise _too_long(f"{asked}. Shorten them, or start the server with a larger --max-length.", builder)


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


def _check_text(text: str, builder: RequestBuilder) -> None:
    """A tokenizer takes hundreds of bytes a token, so a long text is first counted a block at a time."""
    tokenizer = builder.need_tokenizer()
    if (length := len(tokenizer.guard.unmarked(text))) > CHARACTERS_A_TOKEN * builder.max_length:
        raise _too_long(f"The prompt has {length} characters, over {CHARACTERS_A_TOKEN} for each of them.", builder)
    if len(text) > BLOCK:
        counts = (len(tokenizer.encode_rendered(text[start : start + BLOCK])) for start in range(0, len(text), BLOCK))
        most = builder.max_length + _SURPLUS_TOKENS
        if any(count > most for count in itertools.accumulate(counts)):
            raise _too_long(f"The prompt has over {most}.", builder)


def _check_logprobs(tokens: int, logprobs: int | None) -> None:
    if logprobs is not None and (count := tokens * (logprobs + 1)) > MAX_REPLY_LOGPROBS:
        message = f"The reply could hold {count:,} log-probabilities, and the limit is {MAX_REPLY_LOGPROBS:,}."
        raise ApiError(400, f"{message} Ask for fewer tokens, choices or alternatives.", param="logprobs")


def _too_long(detail: str, builder: RequestBuilder) -> ApiError:
    message = f"This model's maximum context length is {builder.max_length} tokens. {detail}"
    return ApiError(400, message, code="context_length_exceeded")
