"""From a config's RoPE parameters to a table of frequencies."""

import math
from typing import Annotated, Any, Literal

import numpy as np
from jaxtyping import Float
from pydantic import AliasChoices, BaseModel, Field

from jaxllm.errors import JaxLLMError, validated
from jaxllm.limits import MAX_TOKENS, Tokens
from jaxllm.spec import RopeSpec

Frequencies = Float[np.ndarray, " half"]
Theta = Annotated[float, Field(gt=1, le=1e30)]
Factor = Annotated[float, Field(ge=1e-9, le=1e9)]
_Weight = Annotated[float, Field(ge=0, le=1e9)]


class _Parameters(BaseModel, allow_inf_nan=False):
    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: Theta
    partial_rotary_factor: Annotated[float, Field(ge=0, le=1)] = 1.0


class _Proportional(_Parameters):
    factor: Factor = 1.0


class _Scaled(_Parameters):
    factor: Factor


class _Llama3(_Scaled):
    original_max_position_embeddings: Tokens
    low_freq_factor: Factor
    high_freq_factor: Factor


class _Yarn(_Scaled):
    original_max_position_embeddings: Tokens
    beta_fast: Factor = 32.0
    beta_slow: Factor = 1.0
    truncate: bool = True
    attention_factor: Factor | None = None
    mscale: _Weight | None = None
    mscale_all_dim: _Weight | None = None


def rope_spec(parameters: dict[str, Any], head_dim: int, where: str) -> RopeSpec:
    """`parameters` are spelled as in transformers' `rope_parameters`."""
    parameters = {key: value for key, value in parameters.items() if value is not None}
    where = f"{where}, RoPE parameters"
    basic = validated(_Parameters, parameters, where)
    frequencies, amplitude = _base_frequencies(basic.rope_theta, head_dim), 1.0
    if basic.rope_type == "proportional":
        # Unlike partial RoPE, lanes pair and frequencies fall as for the whole head. The slow pairs stand still.
        turning = np.arange(len(frequencies)) < int(basic.partial_rotary_factor * head_dim // 2)
        frequencies = frequencies * turning / validated(_Proportional, parameters, where).factor
    elif basic.partial_rotary_factor != 1:
        raise JaxLLMError(f"{where}: partial_rotary_factor is not supported with rope_type {basic.rope_type!r}.")
    elif basic.rope_type == "linear":
        frequencies = frequencies / validated(_Scaled, parameters, where).factor
    elif basic.rope_type == "llama3":
        frequencies = _llama3(frequencies, validated(_Llama3, parameters, where), where)
    elif basic.rope_type == "yarn":
        frequencies, amplitude = _yarn(frequencies, validated(_Yarn, parameters, where))
    return RopeSpec(tuple(frequencies.astype(np.float32).tolist()), amplitude)


def merged(*given: dict[str, Any] | None) -> dict[str, Any]:
    """RoPE parameters from several places in a config. A later one wins, however it spells `rope_type`."""
    parameters: dict[str, Any] = {}
    for own in filter(None, given):
        parameters |= own
        if rope_type := own.get("rope_type") or own.get("type"):
            parameters["rope_type"] = rope_type
    return parameters


def context_length(stated: int, parameters: dict[str, Any], where: str) -> int:
    """YaRN is often switched on without raising max_position_embeddings, which is `stated`."""
    if parameters.get("rope_type") != "yarn":
        return stated
    stretched = int(float(parameters["factor"]) * float(parameters["original_max_position_embeddings"]))
    if stretched > MAX_TOKENS:
        raise JaxLLMError(f"{where}: RoPE's factor makes a context of {stretched:,}, and the limit is {MAX_TOKENS:,}.")
    return max(stated, stretched)


def score_factor(parameters: dict[str, Any], where: str) -> float:
    """The factor on every lane's score, in a family that has lanes which RoPE leaves alone."""
    if not parameters.get("mscale_all_dim") or parameters.get("rope_type", "default") == "default":
        return 1.0
    given = {key: value for key, value in parameters.items() if value is not None}
    rope = validated(_Yarn, given, f"{where}, RoPE parameters")
    return _gain(rope, rope.mscale_all_dim or 0) ** 2


def scaling_of(parameters: dict[str, Any]) -> dict[str, Any] | None:
    """The `rope_scaling` by which transformers 4 would know these `rope_parameters`."""
    if merged(parameters).get("rope_type", "default") == "default":
        return None
    return {key: value for key, value in parameters.items() if key != "rope_theta"}


def _base_frequencies(theta: float, head_dim: int) -> Frequencies:
    # Rounded to float32 where the publishers round: at position 262,143 the last bit is 0.016 radians.
    exponents = (np.arange(0, head_dim, 2) / head_dim).astype(np.float32)
    powers = (theta ** exponents.astype(np.float64)).astype(np.float32)
    return (1 / powers).astype(np.float64)


def _llama3(frequencies: Frequencies, rope: _Llama3, where: str) -> Frequencies:
    low, high = rope.low_freq_factor, rope.high_freq_factor
    if high <= low:
        raise JaxLLMError(f"{where}: high_freq_factor {high} must exceed low_freq_factor {low}.")
    turns = rope.original_max_position_embeddings * frequencies / math.tau
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return frequencies * (kept + (1 - kept) / rope.factor)


def _yarn(frequencies: Frequencies, rope: _Yarn) -> tuple[Frequencies, float]:
    half = len(frequencies)

    def lane_that_turns(times: float) -> float:
        return half * math.log(rope.original_max_position_embeddings / (math.tau * times), rope.rope_theta)

    low, high = lane_that_turns(rope.beta_fast), lane_that_turns(rope.beta_slow)
    if rope.truncate:
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, 2 * half - 1)
    ramp = np.clip((np.arange(half) - low) / ((high - low) or 1e-3), 0, 1)
    amplitude = _gain(rope, 1)
    if rope.mscale and rope.mscale_all_dim:
        amplitude = _gain(rope, rope.mscale) / _gain(rope, rope.mscale_all_dim)
    return frequencies * (1 - ramp + ramp / rope.factor), rope.attention_factor or amplitude


def _gain(rope: _Yarn, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(rope.factor, 1))
