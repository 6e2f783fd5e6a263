"""Records that are already tokenized, with the masks and the padding that other trainers give them."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxtyping import Bool, Int

from jaxllm.errors import JaxLLMError
from jaxllm.model.token_ids import integer_array
from jaxllm.text.chats import from_json_text
from jaxllm.text.tokenizer import Tokenizer
from jaxllm.training.data.examples import Example, Reading

MASK_KEYS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")
PACKING_KEYS = ("seq_lengths", "position_ids", "segment_ids")
_IGNORED = -100  # in `labels`, as transformers has it


def token_examples(
    record: Mapping[str, Any], tokenizer: Tokenizer | None, pad_id: int | None, end_id: int | None
) -> Reading:
    ids = integer_array(from_json_text("input_ids", record["input_ids"]), '"input_ids"', ("time",))
    trained, reading = np.ones(len(ids), bool), Reading()
    if "labels" in record:
        trained &= _flags(record, "labels", ids, on=ids, off=_IGNORED)
    for key in MASK_KEYS:
        if key in record:
            trained &= _flags(record, key, ids)
    if "attention_mask" in record:
        is_real = _flags(record, "attention_mask", ids)
        if np.count_nonzero(np.diff(is_real, prepend=False, append=False)) > 2:
            raise JaxLLMError('"attention_mask" may have 0 only for padding at the ends.')
    else:
        is_real = _without_padding(ids, tokenizer, pad_id, end_id)
        if (trained & ~is_real).any():
            reading.notes.add("lost the pad tokens at their ends")
    documents = _document_numbers(record, ids)
    for part in np.split(np.flatnonzero(is_real), np.flatnonzero(np.diff(documents[is_real])) + 1):
        reading.examples.append(Example(ids[part], trained[part]))
        if tokenizer and not trained[part][1:].all():
            reading.stops |= _closing_tokens(reading.examples[-1], tokenizer)
    return reading


def _flags(
    record: Mapping[str, Any], key: str, ids: Int[np.ndarray, " time"], on: Any = 1, off: int = 0
) -> Bool[np.ndarray, " time"]:
    given = from_json_text(key, record[key])
    values = np.array(given, object) if isinstance(given, list) else np.empty(0)
    if values.shape != ids.shape or not ((values == on) | (values == off)).all():
        allowed = "that id or -100" if off == _IGNORED else "0 or 1"
        raise JaxLLMError(f'"{key}" must have an entry for each id, which is {allowed}.')
    return values == on


def _closing_tokens(example: Example, tokenizer: Tokenizer) -> set[int]:
    """The special tokens that end its runs of targets. A template often writes a newline after one."""
    ids, trained, _ = example
    found = set()
    for at in np.flatnonzero(trained & ~np.append(trained[1:], False)).tolist():
        while at > 0 and trained[at - 1] and tokenizer.token_bytes(max(int(ids[at]), 0)).isspace():
            at -= 1
        found.add(int(ids[at]))
    return found & tokenizer.special_ids


def _without_padding(
    ids: Int[np.ndarray, " time"], tokenizer: Tokenizer | None, pad_id: int | None, end_id: int | None
) -> Bool[np.ndarray, " time"]:
    """Where the pad token is also the BOS or the EOS, the one next to the text is kept."""
    bos_id, eos_id = (tokenizer.bos_id, tokenizer.eos_id) if tokenizer else (None, None)
    pad_id = tokenizer.pad_id if tokenizer and tokenizer.pad_id is not None else pad_id
    if pad_id is None or not (real := np.flatnonzero(ids != pad_id)).size:
        return np.ones(len(ids), bool)
    first = real[0] - (pad_id == bos_id)
    last = real[-1] + (pad_id in (eos_id, end_id))
    return (np.arange(len(ids)) >= first) & (np.arange(len(ids)) <= last)


def _document_numbers(record: Mapping[str, Any], ids: Int[np.ndarray, " time"]) -> Int[np.ndarray, " time"]:
    """A row that was packed before says where its documents begin. The number changes there."""
    key = next((key for key in PACKING_KEYS if key in record), None)
    if key is None:
        return np.zeros(len(ids), int)
    values = integer_array(from_json_text(key, record[key]), f'"{key}"', ("entries",))
    if key == "seq_lengths":
        if values.min() < 0 or values.max() > len(ids) or values.sum() != len(ids):
            raise JaxLLMError(f'"seq_lengths" must add up to the {len(ids)} ids.')
        return np.repeat(np.arange(len(values)), values)
    if len(values) != len(ids):
        raise JaxLLMError(f'"{key}" must have an entry for each id.')
    return np.cumsum(values == 0) if key == "position_ids" else values
