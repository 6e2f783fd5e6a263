"""Rows of the embedding and of the head for tokens that a run adds."""

import numpy as np
from jaxtyping import Float

from checkpoints_convert.mapping import Weights
from jaxllm.checkpoints.changes import Change, TokenRows, resized, table_names
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Source
from jaxllm.text.tokenizer import Tokenizer


def with_new_tokens(source: Source, before: Tokenizer, after: Tokenizer) -> tuple[Source, list[int]]:
    """The source with rows for the ids that `after` adds, and those ids. A table grows unless it has spare rows.

    A new row is the mean of those of the tokens that spelled its text, so the model's predictions barely move.
    """
    old_size = min(before.vocab_size, source.description.spec.vocab_size)
    ids = list(range(old_size, after.vocab_size))
    if not ids:
        return source, []
    spellings = [[x for x in before.codec.encode(after.decode([id_])) if x < old_size] or [0] for id_ in ids]
    weights, changes = source.open_weights(), {}
    for name in table_names(source.description):
        means = [read_rows(weights, name, spelling).mean(axis=0) for spelling in spellings]
        changes[name] = Change(rows=TokenRows(np.array(ids), np.stack(means)))
    grown = resized(source.description, max(after.vocab_size, source.description.spec.vocab_size))
    return source.with_changes(grown, changes), ids


def read_rows(weights: Weights, name: str, ids: list[int]) -> Float[np.ndarray, "tokens dim"]:
    columns = slice(0, weights.tensors[name].shape[1])
    runs = np.split(np.array(ids), np.flatnonzero(np.diff(ids) != 1) + 1)
    with as_refusals(f"read {name}"):
        blocks = [weights.read_tensor(name, (slice(int(run[0]), int(run[-1]) + 1), columns)) for run in runs]
    return np.concatenate(blocks).astype(np.float32)
