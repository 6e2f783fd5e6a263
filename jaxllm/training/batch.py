"""A batch as users give it, and as the loss needs it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int, Shaped

from jaxllm.errors import JaxLLMError
from jaxllm.model.token_ids import check_layout, check_vocabulary, integer_array
from jaxllm.spec import ModelSpec

Given = Mapping[str, Any] | Int[Any, "batch time"]


class Batch(NamedTuple):
    input_ids: Int[Array, "batch time"]
    loss_mask: Bool[Array, "batch time"]  # whether a token is predicted, from those before it
    segment_ids: Int[Array, "batch time"]  # a run of equal ids is one document

    @property
    def predicts(self) -> Bool[Array, "batch time"]:
        """Whether the token after each position is a target. A document's first token never is."""
        following = self.loss_mask[:, 1:].astype(bool) & self.continues
        return jnp.pad(following, ((0, 0), (0, 1)))

    @property
    def continues(self) -> Bool[Array, "batch time-1"]:
        """Whether the token after each position is of the same document."""
        return self.segment_ids[:, 1:] == self.segment_ids[:, :-1]

    @property
    def divisor(self) -> Shaped[Array, ""]:
        """The number of targets, or 1 if there are none.

        Inside a user's `jit`, a mask that holds weights cannot be refused. It makes this NaN, and so the loss too.
        """
        count = jnp.maximum(self.predicts.sum(), 1)
        return count if self.loss_mask.dtype == bool else jnp.where(_is_binary(self.loss_mask), count, jnp.nan)


def checked_batch(given: Given, spec: ModelSpec, *, other_keys: bool = False) -> Batch:
    """Takes ids alone, or a mapping with `input_ids` and perhaps `loss_mask` and `segment_ids`.

    With `other_keys`, any further keys are the concern of a user's own loss.
    """
    parts = as_dict(given)
    unread = [name for name in parts if name not in Batch._fields and (not other_keys or _looks_meant(name))]
    if "input_ids" not in parts or unread:
        advice = f"Leave {unread[0]} out" if unread and other_keys else "Other keys need a loss of your own"
        raise JaxLLMError(
            f"The cross-entropy's batch has input_ids, and may have loss_mask and segment_ids. This has {list(parts)}. "
            f"{advice}."
        )
    batch = batch_as_given(parts, spec)
    mask = batch.loss_mask
    if mask.dtype == bool or isinstance(mask, jax.core.Tracer):
        return batch
    if not _is_binary(mask):
        raise JaxLLMError(
            "loss_mask must hold only 0 and 1, or booleans. To weigh tokens, write a loss with token_logprobs."
        )
    return batch._replace(loss_mask=mask.astype(bool))


def as_dict(given: Given) -> dict[str, Any]:
    return dict(given) if isinstance(given, Mapping) else {"input_ids": given}


def batch_as_given(parts: Mapping[str, Any], spec: ModelSpec) -> Batch:
    """Checks the ids and the shapes, and fills in the defaults. It does not look into `loss_mask`."""
    if "input_ids" not in parts:
        raise JaxLLMError(f"The batch needs input_ids, and has {list(parts)}.")
    ids = parts["input_ids"]
    if isinstance(ids, jax.Array):
        check_layout(ids, "input_ids", ("batch", "time"))
    else:
        ids = integer_array(ids, "input_ids", ("batch", "time"))
        check_vocabulary(ids, spec.vocab_size)
    if not 2 <= ids.shape[1] <= spec.context_length:
        raise JaxLLMError(f"A row has {ids.shape[1]} tokens, and must have from 2 to {spec.context_length}.")
    arrays: dict[str, Any] = {"loss_mask": np.ones(ids.shape, bool), "segment_ids": np.zeros(ids.shape, np.int32)}
    for name in arrays.keys() & parts.keys():
        arrays[name] = parts[name] if isinstance(parts[name], jax.Array) else np.asarray(parts[name])
        if arrays[name].shape != ids.shape:
            raise JaxLLMError(f"{name} has shape {list(arrays[name].shape)}, and input_ids has {list(ids.shape)}.")
    return Batch(ids.astype(np.int32), arrays["loss_mask"], arrays["segment_ids"].astype(np.int32))


def _looks_meant(name: str) -> bool:
    """Whether a key is one that transformers' loss would read, or one of ours with a slip in it."""
    return name in ("labels", "attention_mask") or bool(get_close_matches(name, Batch._fields, cutoff=0.92))


def _is_binary(mask: Shaped[Any, "batch time"]) -> Bool[Any, ""]:
    return ((mask == 0) | (mask == 1)).all()
