"""Checks on the host for token ids, which JAX would otherwise clamp or wrap without a word."""

from typing import Any

import numpy as np
from jaxtyping import Int

from jaxllm.errors import JaxLLMError
from jaxllm.spec import ModelSpec


def integer_array(values: Any, name: str, axes: tuple[str, ...]) -> Int[np.ndarray, "..."]:
    array = host_array(values, name)
    check_layout(array, name, axes)
    return array


def host_array(values: Any, name: str) -> np.ndarray:
    try:
        return np.asarray(values)
    except ValueError:
        raise JaxLLMError(f"The rows of {name} differ in length. Pad them on the right.") from None


def check_layout(array: Any, name: str, axes: tuple[str, ...]) -> None:
    if array.size == 0:
        raise JaxLLMError(f"{name} is empty.")
    if array.ndim != len(axes) or not np.issubdtype(array.dtype, np.integer):
        raise JaxLLMError(
            f"{name} must be integers of shape [{', '.join(axes)}], not {array.dtype} of shape {list(array.shape)}."
        )


def checked_prompt(prompt: Any, spec: ModelSpec, max_length: int, *, replies: bool = True) -> list[int]:
    """The ids of a prompt that fits, with room for a reply if it is to have one."""
    ids = integer_array(prompt, "The prompt", ("time",))
    check_vocabulary(ids, spec.vocab_size)
    check_length(len(ids), spec, max_length, replies=replies)
    return ids.tolist()


def check_length(length: int, spec: ModelSpec, max_length: int, *, replies: bool) -> None:
    if length + replies > max_length:
        advice = "Raise max_length" if length + replies <= spec.context_length else "Shorten it"
        raise JaxLLMError(
            f"The prompt has {length} tokens, but max_length is {max_length}, reply included. "
            f"{advice}: the model allows {spec.context_length}."
        )


def check_vocabulary(ids: Int[np.ndarray, "..."], vocab_size: int) -> None:
    if (bad := ids[(ids < 0) | (ids >= vocab_size)]).size:
        raise JaxLLMError(f"Token id {bad[0]} is out of range: the vocabulary has {vocab_size} ids, from 0.")
