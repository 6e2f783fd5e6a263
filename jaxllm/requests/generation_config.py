"""What a checkpoint's generation_config.json makes of every request: defaults, stop ids and rules for tokens."""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, NonNegativeInt, ValidationError

from jaxllm.errors import brief, validated
from jaxllm.limits import MAX_VOCABULARY
from jaxllm.requests.options import LARGEST_OFFSET, SamplingOptions, StopStrings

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
_SMALLEST_TOP_P = 1e-9  # which keeps only the likeliest token, as a top_p of 0 does in transformers

Ids = tuple[int, ...]


@dataclass(frozen=True)
class TokenRules:
    """Those that depend on the tokens so far, as transformers applies them."""

    bad_words: tuple[Ids, ...] = ()
    sequence_bias: tuple[tuple[Ids, float], ...] = ()
    no_repeat_ngram_size: int = 0
    banned_first: Ids = ()  # in a reply
    forced_second: Ids = ()  # in a sequence, so after a prompt of one token
    forced_last: Ids = ()  # in a reply that reaches its limit

    def __bool__(self) -> bool:
        return self != NO_RULES

    def banned(self, ids: Sequence[int], generated: int) -> set[int]:
        """What may not follow `ids`, which are the prompt and then `generated` tokens of the reply."""
        banned = {word[-1] for word in self.bad_words if _would_complete(ids, word)}
        if not generated:
            banned.update(self.banned_first)
        if 0 < (size := self.no_repeat_ngram_size) <= len(ids):
            ngrams = np.lib.stride_tricks.sliding_window_view(ids, size)
            repeated = (ngrams[:, :-1] == ngrams[-1, 1:]).all(axis=1)
            banned.update(ngrams[repeated, -1].tolist())
        return banned

    def forced(self, ids: Sequence[int], remaining: int) -> Ids:
        """If it gives any ids, one of them must come next."""
        if remaining == 1 and self.forced_last:
            return self.forced_last
        return self.forced_second if len(ids) == 1 else ()

    def biases(self, ids: Sequence[int]) -> dict[int, float]:
        biases = defaultdict[int, float](float)
        for sequence, bias in self.sequence_bias:
            if _would_complete(ids, sequence):
                biases[sequence[-1]] += bias
        return biases


NO_RULES = TokenRules()


def _would_complete(ids: Sequence[int], sequence: Ids) -> bool:
    """Whether `ids` end in all of `sequence` but its last id."""
    return len(sequence) == 1 or tuple(ids[1 - len(sequence) :]) == sequence[:-1]


def _listed_ids(value: Any) -> list[Any]:
    if not isinstance(value, list | tuple):
        return [] if value is None else [value]
    return [id_ for item in value for id_ in _listed_ids(item)]


def _clipped(value: Any) -> Any:
    """A file may ban or force a sequence with an infinite bias."""
    return min(max(value, -LARGEST_OFFSET), LARGEST_OFFSET) if isinstance(value, float) else value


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
