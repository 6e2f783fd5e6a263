"""A batch as users give it, and as the loss needs it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from jaxllm.errors import JaxLLMError
from jaxllm.inference.token_ids import check_layout, check_vocabulary, integer_array
from jaxllm.spec import ModelSpec

Given = Mapping[str, Any] | Int[Any, "batch time"]


class Batch(NamedTuple):
    input_ids: Int[Array, "batch time"]
    loss_mask: Bool[Array, "batch time"]  # whether a token is predicted, from those before it
    segment_ids: Int[Array, "batch time"]  # a run of equal ids is one document

    @property
    def documents(self) -> Int[Array, "batch time"]:
        """For each token, the index at which its document begins."""
        begins = jnp.diff(self.segment_ids, prepend=self.segment_ids[:, :1]) != 0
        return jax.lax.cummax(jnp.where(begins, jnp.arange(begins.shape[1], dtype=jnp.int32), 0), axis=1)

    @property
    def predicts(self) -> Bool[Array, "batch time"]:
        """Whether the token after each position is a target. A document's first never is."""
        following = self.loss_mask[:, 1:] & (self.segment_ids[:, 1:] == self.segment_ids[:, :-1])
        return jnp.pad(following, ((0, 0), (0, 1)))


def checked_batch(given: Given, spec: ModelSpec) -> Batch:
    """From ids alone, or from a mapping with `input_ids` and perhaps `loss_mask` and `segment_ids`."""
    parts = dict(given) if isinstance(given, Mapping) else {"input_ids": given}
    if "input_ids" not in parts or parts.keys() - Batch._fields:
        raise JaxLLMError(f"A batch has input_ids, and may have loss_mask and segment_ids. This has {list(parts)}.")
    if isinstance(ids := parts.pop("input_ids"), jax.Array):
        check_layout(ids, "input_ids", ("batch", "time"))
    else:
        ids = integer_array(ids, "input_ids", ("batch", "time"))
        check_vocabulary(ids, spec.vocab_size)
    if not 2 <= ids.shape[1] <= spec.context_length:
        raise JaxLLMError(f"A row has {ids.shape[1]} tokens, and must have from 2 to {spec.context_length}.")
    arrays = {name: x if isinstance(x, jax.Array) else np.asarray(x) for name, x in parts.items()}
    for name, array in arrays.items():
        if array.shape != ids.shape:
            raise JaxLLMError(f"{name} has shape {list(array.shape)}, and input_ids has {list(ids.shape)}.")
    if isinstance(mask := arrays.get("loss_mask"), np.ndarray) and not np.isin(mask, (0, 1)).all():
        raise JaxLLMError("loss_mask must hold only 0 and 1, or booleans.")
    whole: dict[str, Any] = {"loss_mask": np.ones(ids.shape), "segment_ids": np.zeros(ids.shape)} | arrays
    return Batch(ids.astype(np.int32), whole["loss_mask"].astype(bool), whole["segment_ids"].astype(np.int32))
