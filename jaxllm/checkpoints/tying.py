"""A head that the config ties to the embedding, but that the checkpoint stores under its own name."""

from dataclasses import replace
from typing import Any

import numpy as np

from checkpoints_convert.blocks import contiguous_tiles
from checkpoints_convert.mapping import Weights
from jaxllm.families.description import Description

_BLOCK_VALUES = 2**22


def head_as_embedding(tied: Description) -> Description:
    """For a checkpoint that keeps the shared matrix under the head's name alone."""
    return replace(tied, model_tensors=tied.model_tensors | {"embedding": tied.model_tensors["head"]})


def untied(tied: Description) -> Description:
    """Its config says so too, or other libraries would drop the head from an export."""
    config: dict[str, Any] = tied.portable_config | {"tie_word_embeddings": False}
    if "text_config" in config:
        config["text_config"] = config["text_config"] | {"tie_word_embeddings": False}
    return replace(tied, spec=replace(tied.spec, head_rows=tied.spec.vocab_size), portable_config=config)


def head_differs(weights: Weights, tied: Description) -> bool:
    names = tied.model_tensors["embedding"], tied.model_tensors["head"]
    shape, head_shape = (weights.tensors[name].shape for name in names)
    if shape != head_shape:
        return True
    for index in contiguous_tiles(shape, _BLOCK_VALUES):
        embedding, head = (weights.read_tensor(name, index).astype(np.float32) for name in names)
        # In a quantized checkpoint only the embedding was rounded.
        rounding = np.abs(embedding).max() / 127 if tied.quantize else 0
        if not np.allclose(embedding, head, rtol=0, atol=rounding, equal_nan=True):
            return True
    return False
