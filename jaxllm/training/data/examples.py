"""What a record becomes: sequences of ids, with the ones to train marked."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

NOTHING_TO_TRAIN = "skipped, having nothing to train on"


class Example(NamedTuple):
    ids: Int[np.ndarray, " time"]
    trained: Bool[np.ndarray, " time"]
    turn: int | None = None  # of a chat: the number of the user's message that it ends by answering

    @classmethod
    def of(cls, ids: list[int], trained_from: int = 0) -> "Example":
        return cls(np.array(ids, np.int64), np.arange(len(ids)) >= trained_from)


@dataclass
class Reading:
    """What one record gave."""

    examples: list[Example] = field(default_factory=list)
    notes: set[str] = field(default_factory=set)  # each completes "3 of the examples ..."
    stops: set[int | str] = field(default_factory=set)  # the ids and texts that end its trained answers
    inner_ids: set[int] = field(default_factory=set)  # markers in the middle of a completion, which can be no stop
