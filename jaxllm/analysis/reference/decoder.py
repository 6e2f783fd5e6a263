"""What every family's text model has: an embedding, layers of two residual lines, and a head."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxllm.analysis.reference.equations import Hidden
from jaxllm.analysis.reference.tensors import Config, Read, Tensors

Ids = Int[np.ndarray, "batch time"]
Logits = Float[np.ndarray, "batch time vocab"]


class History(NamedTuple):
    """All that a pass has so far. Most layers read only the last stream."""

    ids: Ids
    streams: list[Hidden]  # the embedding, and then the output of each layer

    def then(self, output: Hidden) -> "History":
        return History(self.ids, [*self.streams, output])


class Reference(Tensors, ABC):
    """A family's constructor sets `tied`, and `window` if it has local layers and none was given."""

    root = "model"  # its tensors' names begin with this
    head_name = "lm_head"
    tied: bool  # whether the embedding serves as the head

    def __init__(self, config: Config, read: Read, folder: Path, window: int | None) -> None:
        super().__init__(config, read)
        self.window = window  # the keys that a local query sees

    def embed(self, ids: Ids) -> Hidden:
        rows = [self.tensor(f"{self.root}.embed_tokens.weight", slice(id_, id_ + 1)) for id_ in ids.ravel().tolist()]
        return np.reshape(rows, (*ids.shape, -1))

    def block(self, layer: int, history: History) -> Hidden:
        x = history.streams[layer]
        x = x + self.attention(layer, x)
        return x + self.feed_forward(layer, x)

    @abstractmethod
    def attention(self, layer: int, x: Hidden) -> Hidden:
        """What the layer's attention adds to the residual stream `x`, with the norms before and after it."""

    @abstractmethod
    def feed_forward(self, layer: int, x: Hidden) -> Hidden:
        """What the layer's MLP or experts add to the residual stream `x`, with the norms before and after them."""

    def head(self, x: Hidden) -> Logits:
        name = f"{self.root}.embed_tokens" if self.tied else self.head_name
        return self.project(self.norm(x, f"{self.root}.norm"), name)[..., : self.config["vocab_size"]]

    def has_stored_head(self) -> bool:
        """transformers uses a stored head, whatever the config says."""
        return self.has(f"{self.head_name}.weight")
