"""Sampling options, each checked on its own and against the others."""

import json
from collections.abc import Mapping
from numbers import Integral
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import JaxLLMError, brief, validated
from jaxllm.limits import MAX_BEAMS
from jaxllm.text.schemas import MAX_PATTERN_LENGTH

MAX_LOGPROBS = 20
MAX_REPLIES = 2**10  # to one prompt
BEAM_CANDIDATES = 64  # of each beam in a step: one for each beam, and one for each stop id
MEDIA_KEYS = ("images", "videos")  # given beside the sampling options
LARGEST_OFFSET = 1e6


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | Integral) else value


StopStrings = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_listed)]


def _from_json(value: Any) -> Any:
    """A flag, or a table's cell, holds an object as JSON."""
    return parse_json(value) if isinstance(value, str) else value


def _as_schema(value: Any) -> Any:
    """The round trip refuses what is not JSON, or is nested too deeply."""
    is_pydantic = isinstance(value, type) and issubclass(value, BaseModel)
    try:
        schema = _from_json(value.model_json_schema() if is_pydantic else value)
        return parse_json(json.dumps(schema, allow_nan=False))
    except (TypeError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


_Offset = Annotated[float, Field(ge=-LARGEST_OFFSET, le=LARGEST_OFFSET)]
_CONSTRAINTS = ("json_schema", "response_format", "regex")
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


class SamplingOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    max_new_tokens: NonNegativeInt = 256
    min_new_tokens: NonNegativeInt = 0
    temperature: float = Field(default=0.0, ge=0)  # 0 is greedy
    top_k: int = Field(default=0, ge=0, lt=2**31)  # 0 is off
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    presence_penalty: _Offset = 0.0
    frequency_penalty: _Offset = 0.0
    logit_bias: Annotated[dict[NonNegativeInt, _Offset], BeforeValidator(_from_json)] = {}
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    stop: StopStrings = ()
    stop_token_ids: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_listed)] = ()
    ignore_eos: bool = False
    skip_special_tokens: bool | None = None  # None leaves it to the chat
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    n: int | None = Field(default=None, ge=1, le=MAX_REPLIES)  # None gives one reply, and not a list
    num_beams: int = Field(default=1, ge=1, le=MAX_BEAMS)
    length_penalty: float = Field(default=1.0, ge=-10, le=10)
    json_schema: Annotated[dict[str, Any] | None, BeforeValidator(_as_schema)] = None
    regex: str | None = Field(default=None, min_length=1, max_length=MAX_PATTERN_LENGTH)

    @property
    def rows(self) -> int:
        """How many rows of the cache a prompt with these options uses."""
        return max(self.n or 1, self.num_beams)

    @property
    def is_constrained(self) -> bool:
        return self.json_schema is not None or self.regex is not None

    def merged(self, options: Mapping[str, Any]) -> "SamplingOptions":
        """These options with `options` on top, each checked on its own. None keeps the value here."""
        if unknown := [name for name in options if name not in OPTION_NAMES]:
            raise JaxLLMError(f"{unknown[0]} is not a sampling option. They are: {', '.join(OPTION_NAMES)}.")
        given = {name: value for name, value in options.items() if value is not None}
        if (schema := schema_of(given.pop("response_format", None))) is not None:
            if "json_schema" in given:
                raise JaxLLMError("Give json_schema or response_format, not both.")
            given["json_schema"] = schema
        return validated(SamplingOptions, dict(self) | given, "Sampling options")

    def updated(self, options: Mapping[str, Any]) -> "SamplingOptions":
        """As `merged`, for the whole of a request's options. So they are also checked against each other."""
        result, given = self.merged(options), {name for name, value in options.items() if value is not None}
        if "min_new_tokens" not in given:  # a checkpoint's minimum gives way to the user's maximum
            result = result.model_copy(update={"min_new_tokens": min(result.min_new_tokens, result.max_new_tokens)})
        result._check_together(given)
        if result.num_beams > 1:
            return result.model_copy(update={"temperature": 0.0})
        # A filter means nothing to greedy decoding, and nor do several replies. So asking for them asks for sampling.
        if not self.temperature and "temperature" not in given and (given & {*_SAMPLING} or (result.n or 1) > 1):
            return result.model_copy(update={"temperature": 1.0})
        return result

    def _check_together(self, given: set[str]) -> None:
        if self.json_schema is not None and self.regex is not None:
            raise JaxLLMError("Give a JSON schema or a regex, not both.")
        if self.min_new_tokens > self.max_new_tokens:
            raise JaxLLMError(f"min_new_tokens is {self.min_new_tokens}, and max_new_tokens {self.max_new_tokens}.")
        if self.num_beams == 1:
            if self.length_penalty != 1:
                raise JaxLLMError("length_penalty needs num_beams of 2 or more.")
            return
        if (self.n or 1) > self.num_beams:
            raise JaxLLMError(f"n is {self.n}, and a search with num_beams={self.num_beams} finds no more than that.")
        fields = SamplingOptions.model_fields
        if sampling := [name for name in _SAMPLING if name in given and getattr(self, name) != fields[name].default]:
            raise JaxLLMError(f"A beam search does not sample, so {sampling[0]} cannot be used with num_beams.")


OPTION_NAMES = (*SamplingOptions.model_fields, "response_format")


def on_top_of(common: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A prompt's own options over those for all. They also displace the common ones that they would contradict."""
    displaced = {*_CONSTRAINTS} if own.keys() & _CONSTRAINTS else set[str]()
    if "num_beams" in own:
        displaced |= {"length_penalty"} if own["num_beams"] == 1 else {*_SAMPLING}
    return {name: value for name, value in common.items() if name not in displaced} | dict(own)


def schema_of(response_format: Any) -> Any:
    """The JSON schema that OpenAI's field asks for, if any."""
    given = response_format if isinstance(response_format, Mapping) else {}
    if response_format is None or given == {"type": "text"}:
        return None
    if given == {"type": "json_object"}:
        return {"type": "object"}
    inner = given.get("json_schema")
    if given.keys() == {"type", "json_schema"} and given["type"] == "json_schema" and isinstance(inner, Mapping):
        is_known = inner.keys() <= {"name", "description", "schema", "strict"}
        if is_known and isinstance(inner.get("schema"), Mapping):
            return inner["schema"]
    raise JaxLLMError(
        'response_format must be {"type": "text"}, {"type": "json_object"} or '
        f'{{"type": "json_schema", "json_schema": {{"schema": {{...}}}}}}, not {brief(response_format)}.'
    )
