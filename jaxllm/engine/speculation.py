"""Guessing a sequence's next tokens, for the model to check several in one step."""

import itertools
from numbers import Integral

import numpy as np
from jaxtyping import Int

from jaxllm.errors import JaxLLMError

LOOKUP = "lookup"
MAX_DRAFT_TOKENS = 15
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 12


def checked_draft_tokens(draft: object, count: object) -> int:
    if count is None:
        return 0 if draft is None else 7 if draft == LOOKUP else 4
    if draft is None:
        raise JaxLLMError(f"draft_tokens needs a draft: a smaller model, or {LOOKUP!r}.")
    if isinstance(count, bool) or not isinstance(count, Integral) or not 1 <= int(count) <= MAX_DRAFT_TOKENS:
        raise JaxLLMError(f"draft_tokens must be from 1 to {MAX_DRAFT_TOKENS}, not {count!r}.")
    return int(count)


def look_up(ids: Int[np.ndarray, " time"], count: int) -> list[int]:
    """What followed the longest, and then the latest, earlier match of the last few ids."""
    ends, matched = np.flatnonzero(ids[:-1] == ids[-1]), 1
    while matched < min(_LONGEST_MATCH, len(ids)):
        longer = ends[ends >= matched]
        if not len(longer := longer[ids[longer - matched] == ids[-1 - matched]]):
            break
        ends, matched = longer, matched + 1
    # A match near the end is a loop, which is guessed to go round again.
    guesses = np.resize(ids[ends[-1] + 1 :][:count], count).tolist() if matched >= _SHORTEST_MATCH else []
    return list(itertools.takewhile(lambda id_: id_ >= 0, guesses))  # up to a picture
