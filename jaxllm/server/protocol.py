"""What a request's body may hold, and OpenAI's shape for a refusal."""

from typing import Annotated, Any, Literal, TypeVar

import pydantic
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import describe_fault
from jaxllm.requests.options import MAX_LOGPROBS
from jaxllm.text.chats import THOUGHT_KEYS

SMALL_BODY = 2**16  # bytes
MAX_VALUES = 2**21  # in a body
MAX_COSTLY_VALUES = 2**18  # of those: strings, keys, arrays and objects
MAX_N = 16
MAX_CHOICES = 128  # prompts times n
MAX_REPLY_LOGPROBS = 2**20  # of all its choices, those of the likeliest tokens included
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_TOOLS = 128
MAX_NAME_LENGTH = 4096  # of each of CLIENT_FIELDS
MAX_IDS = 1024  # in logit_bias, and in stop_token_ids
MAX_CONSTRAINT_LENGTH = 2**16  # characters of a schema
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,9}$")]
_ClientName = Annotated[str, Field(max_length=MAX_NAME_LENGTH)] | int | None
_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # or each of a million bad items would get an error object

# Fields that change the answer and are not supported, with the values at which they change nothing.
_OFF: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "suffix": ("",),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "modalities": (["text"],),
    "verbosity": ("medium",),
    # vLLM's
    "use_beam_search": (False,),
    "include_stop_str_in_output": (False,),
    "include_reasoning": (True,),
    "spaces_between_special_tokens": (True,),
    "return_tokens_as_token_ids": (False,),
    "bad_words": ([],),
    "priority": (0,),
}
_OFF_WITHOUT_A_CHAT: dict[str, tuple[Any, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "parallel_tool_calls": (True, False),
}
_OFF_IN_A_CHAT: dict[str, tuple[Any, ...]] = {"echo": (False,)}
_NO_BEARING = {"metadata", "service_tier", "store", "prediction", "request_id"}
_NO_BEARING |= {"prompt_cache_options", "prompt_cache_retention"}
CLIENT_FIELDS = ("user", "safety_identifier", "prompt_cache_key", "cache_salt")  # each keeps prefixes apart


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, param: str | None = None, code: str | None = None) -> None:
        kind = "server_error" if status >= 500 else "rate_limit_error" if status == 429 else "invalid_request_error"
        self.status, self.body = status, {"error": {"message": message, "type": kind, "param": param, "code": code}}


class _Strict(BaseModel, extra="forbid", strict=True, allow_inf_nan=False):
    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Of the unknown keys it keeps only the first, since each would get an error object."""
        if not isinstance(values, dict):
            return values
        fields = cls.model_fields
        given = [key for key, value in values.items() if value is not None]
        unknown = next((key for key in given if key not in fields), None)
        return {key: values[key] for key in given if key in fields or key == unknown}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _few_ids(value: Any) -> Any:
    """pydantic would check a mapping's length only after making an error for each bad item."""
    if isinstance(value, dict) and len(value) > MAX_IDS:
        raise ValueError(f"it may have at most {MAX_IDS} items, not {len(value)}")
    return value


class StreamOptions(_Strict):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False  # which would only pad the chunks


class Body(_Strict):
    model: str | None = None
    user: _ClientName = None
    safety_identifier: _ClientName = None
    prompt_cache_key: _ClientName = None
    cache_salt: _ClientName = None


class GeneratingBody(Body):
    """The defaults are OpenAI's, not the checkpoint's."""

    n: int = Field(default=1, ge=1, le=MAX_N)
    temperature: float = Field(default=1.0, ge=0, le=2)
    top_p: float = Field(default=1.0, ge=0, le=1)
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    stop: Annotated[
        _List[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
        Field(max_length=MAX_STOPS),
        BeforeValidator(_listed),
    ] = []
    stream: bool = False
    stream_options: StreamOptions | None = None
    max_tokens: int | None = Field(default=None, ge=0)
    presence_penalty: float = Field(default=0.0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0.0, ge=-2, le=2)
    logit_bias: Annotated[dict[_TokenId, Annotated[float, Field(ge=-100, le=100)]], BeforeValidator(_few_ids)] = {}
    response_format: dict[str, Any] | None = None
    # Beyond OpenAI's own.
    top_k: int = Field(default=0, ge=-1, lt=2**31)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    ignore_eos: bool = False
    stop_token_ids: _List[NonNegativeInt] = Field(default=[], max_length=MAX_IDS)
    min_new_tokens: NonNegativeInt = 0
    min_tokens: NonNegativeInt = 0  # vLLM's name for it
    add_special_tokens: bool = True
    skip_special_tokens: bool | None = None
    return_token_ids: bool = False
    num_beams: int = Field(default=1, ge=1, le=MAX_N)
    length_penalty: float = 1.0
    json_schema: dict[str, Any] | None = None
    regex: str | None = None


class CompletionBody(GeneratingBody):
    prompt: str | list[Any]
    echo: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)


class Message(_Strict):
    """It checks what a stranger may send. `read_chat` gives the fields their meaning."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]  # a free choice could forge a turn
    content: str | _List[dict[str, Any]] | None = None
    name: str | None = Field(default=None, pattern=r"^[^\x00-\x1f]{0,256}$")
    tool_calls: _List[dict[str, Any]] = []
    function_call: dict[str, Any] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    thinking: str | None = None
    refusal: str | None = None
    images: list[Any] = Field(default=[], max_length=0)  # where Ollama's clients put pictures, which would be lost

    @pydantic.model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, values: Any) -> Any:
        """Clients keep notes of their own on a message, and no template gets them."""
        if not isinstance(values, dict):
            return values
        known = {key: values[key] for key in cls.model_fields if values.get(key) is not None}
        return {key: value for key, value in known.items() if key not in THOUGHT_KEYS or isinstance(value, str)}


class Conversation(Body):
    messages: _List[Message] = []
    tools: _List[dict[str, Any]] = Field(default=[], max_length=MAX_TOOLS)
    tool_choice: Literal["auto", "none", "required"] | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    documents: _List[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None

    @property
    def item_count(self) -> int:
        """What a template loops over. For each of these, it may search all the others."""
        parts = sum(len(x.content) for x in self.messages if isinstance(x.content, list))
        calls = sum(len(x.tool_calls) for x in self.messages)
        return len(self.messages) + parts + calls + len(self.documents or ())


class ChatBody(GeneratingBody, Conversation):
    messages: _List[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(default=None, ge=0)
    logprobs: bool = False
    top_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)


class TokenizeBody(Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


class DetokenizeBody(Body):
    tokens: _List[NonNegativeInt]


Kind = TypeVar("Kind", bound=Body)


def parse(kind: type[Kind], data: bytes | bytearray) -> Kind:
    _check_value_count(data)
    try:
        values = parse_json(data.decode("utf-8-sig"))
    except ValueError as error:
        raise ApiError(400, f"The body is not valid JSON: {error}.") from None
    if not isinstance(values, dict):
        raise ApiError(400, "The body must be a JSON object.")
    for key, off in (_OFF | (_OFF_IN_A_CHAT if issubclass(kind, Conversation) else _OFF_WITHOUT_A_CHAT)).items():
        if (
            (value := values.pop(key, None)) is not None
            and value not in off
            and (key, value) != ("best_of", values.get("n"))
        ):
            raise ApiError(400, f"{key} is not supported. Leave it out.", param=key, code="unsupported_parameter")
    try:
        return kind.model_validate({key: value for key, value in values.items() if key not in _NO_BEARING})
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise ApiError(400, describe_fault(fault)[:500], param=str(next(iter(fault["loc"]), ""))[:100]) from None


def check_model(name: str | None, served: str) -> None:
    if name is not None and name != served:
        message = f"The model {name[:200]!r} is not served here. This server has {served!r}."
        raise ApiError(404, message, param="model", code="model_not_found")


def _check_value_count(data: bytes | bytearray) -> None:
    """Before parsing, which makes 25 bytes of objects from a byte of "[{},{},...]", and lets no other thread run."""
    unescaped = data.replace(b"\\\\", b"").replace(b'\\"', b"")
    pieces = unescaped.split(b'"', 2 * MAX_COSTLY_VALUES + 2)
    outside_strings = b"".join(pieces[::2])
    if len(pieces) // 2 + outside_strings.count(b"[") + outside_strings.count(b"{") > MAX_COSTLY_VALUES:
        raise ApiError(400, f"The body has over {MAX_COSTLY_VALUES:,} strings, keys, arrays and objects.")
    if outside_strings.count(b",") >= MAX_VALUES:
        raise ApiError(400, f"The body has over {MAX_VALUES:,} values.")
