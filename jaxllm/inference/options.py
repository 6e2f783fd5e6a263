"""Sampling options, and the defaults that a checkpoint gives them."""

import json
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from checkpoints_convert.parsing import parse_json
from jaxllm.errors import JaxLLMError, brief, validated
from jaxllm.inference.token_rules import TokenRules
from jaxllm.limits import MAX_VOCABULARY
from jaxllm.text.schemas import MAX_PATTERN_LENGTH

MAX_LOGPROBS = 20
MAX_REPLIES = 2**10  # to one prompt
MAX_BEAMS = 32
BEAM_CANDIDATES = 64  # of each beam in a step: one for each beam, and one for each stop id
DEFAULT_SLOTS = 8  # requests that run at once

# Settings of transformers' generate that change its output and are not taken from a config, with their "off".
UNSUPPORTED: dict[str, Any] = {
    "num_beams": 1,
    "num_beam_groups": 1,
    "num_return_sequences": 1,
    "encoder_no_repeat_ngram_size": 0,
    "encoder_repetition_penalty": 1,
    "exponential_decay_length_penalty": None,
    "typical_p": 1,
    "top_h": None,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "dola_layers": None,
    "max_time": None,
    "force_words_ids": [],
    "constraints": [],
    "token_healing": False,
    "watermarking_config": None,
}
# Those that a generation_config.json may set, and a request may not.
CONFIG_ONLY: dict[str, Any] = {
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "sequence_bias": [],
    "suppress_tokens": [],
}
# These say what a reply must or must not hold. If one cannot be applied, no reply is made.
_BINDING = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "constraints",
    "force_words_ids",
    "suppress_tokens",
    "watermarking_config",
)
_LARGEST_OFFSET = 1e6
_SMALLEST_TOP_P = 1e-9  # which keeps only the likeliest token, as a top_p of 0 does in transformers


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


_Offset = Annotated[float, Field(ge=-_LARGEST_OFFSET, le=_LARGEST_OFFSET)]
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


def _listed_ids(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    return [id_ for item in value for id_ in _listed_ids(item)]


def _clipped(value: Any) -> Any:
    """A file may ban or force a sequence with an infinite bias."""
    return min(max(value, -_LARGEST_OFFSET), _LARGEST_OFFSET) if isinstance(value, float) else value


_Ids = Annotated[list[int], BeforeValidator(_listed_ids)]
_Bias = Annotated[float, BeforeValidator(_clipped)]


class _ModelConfig(BaseModel):
    """What matters here of config.json, or of its text_config."""

    eos_token_id: _Ids = []
    vocab_size: int | None = None
    max_position_embeddings: int | None = None


class _GenerationConfig(BaseModel, allow_inf_nan=False):
    """The keys that are applied, with the values to which transformers gives a meaning."""

    eos_token_id: _Ids = []
    suppress_tokens: _Ids = []
    bad_words_ids: list[_Ids] = []
    begin_suppress_tokens: _Ids = []
    sequence_bias: list[tuple[_Ids, _Bias]] = []
    no_repeat_ngram_size: NonNegativeInt = 0
    forced_bos_token_id: _Ids = []
    forced_eos_token_id: _Ids = []
    stop_strings: StopStrings = ()
    min_length: int = 0
    min_new_tokens: NonNegativeInt = 0
    max_length: int | None = None
    max_new_tokens: NonNegativeInt | None = None
    do_sample: bool = False
    temperature: float = Field(default=1.0, ge=0)
    top_k: int = 0
    top_p: float = Field(default=1.0, ge=0)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)

    @property
    def options(self) -> SamplingOptions:
        options = SamplingOptions(
            temperature=self.temperature if self.do_sample else 0.0,
            top_k=self.top_k if 0 < self.top_k < MAX_VOCABULARY else 0,
            top_p=min(max(self.top_p, _SMALLEST_TOP_P), 1),
            min_p=self.min_p,
            repetition_penalty=self.repetition_penalty,
            stop=self.stop_strings,
            min_new_tokens=self.min_new_tokens,
        )
        return options.merged({"max_new_tokens": self.max_new_tokens})

    def rules(self, vocabulary: range) -> TokenRules:
        """Bad words of one token are left out, since the device suppresses those at no cost."""

        def known(ids: list[int]) -> tuple[int, ...]:
            return tuple(id_ for id_ in ids if id_ in vocabulary)

        def can_occur(ids: list[int]) -> bool:
            return 0 < len(ids) == len(known(ids))

        return TokenRules(
            bad_words=tuple(tuple(word) for word in self.bad_words_ids if len(word) > 1 and can_occur(word)),
            sequence_bias=tuple((tuple(ids), bias) for ids, bias in self.sequence_bias if can_occur(ids)),
            no_repeat_ngram_size=self.no_repeat_ngram_size,
            banned_first=known(self.begin_suppress_tokens),
            forced_second=known(self.forced_bos_token_id),
            forced_last=known(self.forced_eos_token_id),
        )


@dataclass(frozen=True)
class GenerationDefaults:
    options: SamplingOptions
    stop_ids: frozenset[int]
    suppressed_ids: frozenset[int]
    end_id: int | None  # the stop id with which training closes a document
    listed_ids: tuple[int, ...]  # the stop ids that the configs list, in their order
    rules: TokenRules
    min_length: int  # of a prompt with its reply
    unmet: tuple[str, ...]  # the binding keys that cannot be applied


def generation_defaults(
    generation_config: Mapping[str, Any], config: Mapping[str, Any], tokenizer_eos: int | None
) -> GenerationDefaults:
    outer, text = (validated(_ModelConfig, part, "config.json") for part in (config, config.get("text_config") or {}))
    context_length = text.max_position_embeddings or outer.max_position_embeddings
    # Without that file, transformers takes its keys from config.json.
    stated = generation_config or {key: config[key] for key in (*CONFIG_ONLY, *_BINDING) if key in config}
    settings, left_out = _usable_settings(stated, context_length)
    vocabulary = range(text.vocab_size or outer.vocab_size or MAX_VOCABULARY)  # other ids are never sampled
    # Each file may list only some of the stop ids.
    listed = [id_ for part in (settings, outer, text) for id_ in part.eos_token_id if id_ in vocabulary]
    stop_ids = frozenset(listed if tokenizer_eos is None else [*listed, tokenizer_eos])
    bad_ids = [word[0] for word in settings.bad_words_ids if len(word) == 1 and word[0] not in stop_ids]
    suppressed_ids = frozenset(id_ for id_ in (*settings.suppress_tokens, *bad_ids) if id_ in vocabulary)
    # Other engines stop only at those listed.
    end_id = listed[0] if listed and tokenizer_eos not in listed else tokenizer_eos
    return GenerationDefaults(
        options=settings.options,
        stop_ids=stop_ids,
        suppressed_ids=suppressed_ids,
        end_id=end_id,
        listed_ids=tuple(dict.fromkeys(listed)),
        rules=settings.rules(vocabulary),
        min_length=settings.min_length,
        unmet=tuple(key for key in left_out if key in _BINDING),
    )


def _usable_settings(
    generation_config: Mapping[str, Any], context_length: int | None
) -> tuple[_GenerationConfig, list[str]]:
    """transformers loads nearly any value, so none is refused. Also gives the keys that cannot be applied."""
    given = {key: value for key, value in generation_config.items() if value is not None}
    left_out = [key for key, off in UNSUPPORTED.items() if given.get(key, off) != off]
    try:
        settings = _GenerationConfig.model_validate(given)
    except ValidationError as error:
        left_out += dict.fromkeys(str(fault["loc"][0]) for fault in error.errors())
        settings = _GenerationConfig.model_validate({key: given[key] for key in given.keys() - left_out})
    # Most files only repeat the context there, and max_new_tokens wins over it.
    if settings.max_new_tokens is None and settings.max_length and settings.max_length < (context_length or 0):
        left_out.append("max_length")
    if left_out:
        listing = ", ".join(f"{key} to {brief(given[key])}" for key in left_out)
        warnings.warn(f"generation_config.json sets {listing}, which jaxllm does not apply.", stacklevel=3)
    return settings, left_out
