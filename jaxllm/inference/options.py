"""Sampling options, and the defaults that a checkpoint gives them."""

import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt

from jaxllm.errors import JaxLLMError, validated

MAX_LOGPROBS = 20
DEFAULT_SLOTS = 8  # requests that run at once

# Settings of transformers' generate that change its output and have no counterpart here, with their "off".
_UNSUPPORTED = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "penalty_alpha": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str | int) else value


class SamplingOptions(BaseModel, frozen=True, extra="forbid", allow_inf_nan=False):
    max_new_tokens: NonNegativeInt = 256
    temperature: float = Field(default=0.0, ge=0)  # 0 is greedy
    top_k: int = Field(default=0, ge=0, lt=2**31)  # 0 is off
    top_p: float = Field(default=1.0, gt=0, le=1)
    min_p: float = Field(default=0.0, ge=0, le=1)
    repetition_penalty: float = Field(default=1.0, ge=1e-6, le=1e6)
    seed: int | None = Field(default=None, ge=0, lt=2**64)
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_listed)] = ()
    ignore_eos: bool = False
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)

    def updated(self, options: Mapping[str, Any]) -> "SamplingOptions":
        """These options with `options` on top. None keeps the value here."""
        if unknown := [name for name in options if name not in SamplingOptions.model_fields]:
            raise JaxLLMError(
                f"{unknown[0]} is not a sampling option. They are: {', '.join(SamplingOptions.model_fields)}."
            )
        given = {name: value for name, value in options.items() if value is not None}
        result = validated(SamplingOptions, self.model_dump() | given, "Sampling options")
        # A filter means nothing to greedy decoding, so asking for one asks for sampling.
        if not self.temperature and "temperature" not in given and given.keys() & {"top_k", "top_p", "min_p"}:
            return result.model_copy(update={"temperature": 1.0})
        return result


class _TokenSettings(BaseModel):
    eos_token_id: Annotated[list[int] | None, BeforeValidator(_listed)] = None
    suppress_tokens: list[int] | None = None
    do_sample: bool | None = None


@dataclass(frozen=True)
class GenerationDefaults:
    options: SamplingOptions
    stop_ids: frozenset[int]
    suppressed_ids: frozenset[int]
    end_id: int | None  # the stop id with which training closes a document


def generation_defaults(
    generation_config: Mapping[str, Any], config: Mapping[str, Any], tokenizer_eos: int | None
) -> GenerationDefaults:
    where = "generation_config.json"
    given = {key: value for key, value in generation_config.items() if value is not None}
    if unsupported := [key for key, off in _UNSUPPORTED.items() if given.get(key, off) != off]:
        warnings.warn(f"{where} sets {', '.join(unsupported)}, which jaxllm does not apply.", stacklevel=2)
    settings = validated(_TokenSettings, given, where)
    names = ("max_new_tokens", "top_k", "top_p", "min_p", "repetition_penalty")
    values = {name: given[name] for name in names if name in given}
    values["temperature"] = given.get("temperature", 1.0) if settings.do_sample else 0.0
    values["stop"] = given.get("stop_strings", ())
    # Each file may list only some of the stop ids.
    configured = (validated(_TokenSettings, part, "config.json") for part in (config, config.get("text_config") or {}))
    listed = [id_ for part in (settings, *configured) for id_ in part.eos_token_id or ()]
    stop_ids = {*listed} if tokenizer_eos is None else {*listed, tokenizer_eos}
    return GenerationDefaults(
        validated(SamplingOptions, values, where),
        frozenset(stop_ids),
        frozenset(settings.suppress_tokens or ()),
        listed[0]
        if listed and tokenizer_eos not in listed
        else tokenizer_eos,  # other engines stop only at those listed
    )
