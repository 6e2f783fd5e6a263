"""Changes to a checkpoint's tensors, such as adapters, which are applied as each block of a tensor is read."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from checkpoints_convert.blocks import Index, contiguous_tiles, index_shape
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import Weights, tensor_shapes
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.tying import untied
from jaxllm.errors import JaxLLMError
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.spec.lora import Update, stacked_updates

_WIDE = np.dtype(np.float32)
_BLOCK_VALUES = 2**22


class Factors(NamedTuple):
    """Adds `scale * b @ a` to the rows from `first_row`, which in a fused matrix are those of one part."""

    a: Float[np.ndarray, "rank inputs"]
    b: Float[np.ndarray, "outputs rank"]
    scale: float
    first_row: int = 0


class TokenRows(NamedTuple):
    ids: Int[np.ndarray, " tokens"]
    values: Float[np.ndarray, "tokens dim"]


@dataclass(frozen=True, eq=False)
class Change:
    """The fields apply in this order."""

    whole: np.ndarray | None = None  # takes the tensor's place
    rows: TokenRows | None = None  # take the place of those rows
    factors: tuple[Factors, ...] = ()
    lengths: Float[np.ndarray, " outputs"] | None = None  # each row is scaled to this length, as DoRA does

    @property
    def replaces(self) -> bool:
        """Whether it has values of its own for the tensor, besides what a model can keep apart."""
        return self.whole is not None or self.rows is not None

    def arrays(self) -> Iterator[Any]:
        """All that makes this change what it is."""
        yield from (self.whole, *(self.rows or (None, None)), self.lengths)
        for factors in self.factors:
            yield from factors


Changes = dict[str, Change]  # by the tensor's name


def table_names(description: Description) -> list[str]:
    """The tensors that have a row for each token: the embeddings, and the head if it is apart."""
    return [description.model_tensors[path] for path in description.spec.token_tables]


def resized(description: Description, vocab_size: int, *, untie: bool = False) -> Description:
    """The same model, with a vocabulary that has grown or with a head of its own."""
    if vocab_size == description.spec.vocab_size and not untie:
        return description
    config = (untied(description) if untie else description).portable_config
    has_text_part = isinstance(config.get("text_config"), dict)
    sizes = dict.fromkeys(description.vocabulary_keys, vocab_size)
    if has_text_part:
        config = config | {"text_config": config["text_config"] | sizes}
    if "vocab_size" in config or not has_text_part:
        config = config | sizes
    grown = describe(config, "The config", window=description.spec.window)
    return replace(grown, quantize=description.quantize, quantization=description.quantization)


class MergedWeights(Weights):
    """`base` with `changes`, which make it the model of `description`. Sums are float32, so nothing is rounded away."""

    def __init__(self, base: Weights, of_base: Description, description: Description, changes: Changes) -> None:
        leaves, names = tensor_mapping(description), description.model_tensors
        shapes = {name: info.shape for name, info in base.tensors.items()} | tensor_shapes(leaves)
        self.base, self.changes = base, dict(changes)
        self._descriptions = (of_base, description)
        self._in_base = {names["head"]: names["embedding"]} if of_base.spec.head_rows is None else {}
        for name in table_names(description):
            if name in self._in_base or shapes[name] != base.tensors[name].shape:
                change = self.changes.setdefault(name, Change())
                _check_new_rows(name, change, of_base.spec.vocab_size, description.spec.vocab_size)
        for name, change in self.changes.items():
            _check_shapes(name, change, shapes.get(name), description.spec.vocab_size if name == names["head"] else 0)
        tensors = base.tensors | {name: TensorInfo("F32", shapes[name]) for name in self.changes}
        if description.spec.head_rows is None:  # a spare head that differs would untie the merged model
            tensors.pop(names["head"], None)
        super().__init__(leaves, description.carried, tensors, "The adapted model")
        self.quantized = base.quantized and base.quantized.without(self.changes)
        self._unchanged = {leaf for leaf in self.leaves if self.changes.keys().isdisjoint(leaf.tensors)}

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf in self._unchanged:
            return self.base.read_leaf(leaf, index, dtype)
        return super().read_leaf(leaf, index, dtype)

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        if (change := self.changes.get(name)) is None:
            return self.base.read_tensor(name, index)
        if change.lengths is None:
            return self._changed(name, change, index)
        rows, columns = index
        whole_rows = self._changed(name, change, (rows, slice(0, self.tensors[name].shape[1])))
        return (change.lengths[rows] / np.linalg.norm(whole_rows, axis=1))[:, None] * whole_rows[:, columns]

    def apart(self) -> tuple[Weights, dict[str, Update]]:
        """These weights without any adapter's factors, and the update that those make to each tensor."""
        base, of_base = self.base.apart() if isinstance(self.base, MergedWeights) else (self.base, {})
        updates = {}
        for name in self.tensors:
            earlier = of_base.get(self._in_base.get(name, name))
            if update := self._update(name, self.changes.get(name, Change()), earlier):
                updates[name] = update
        replacing = {name: Change(x.whole, x.rows) for name, x in self.changes.items() if x.replaces}
        rest = MergedWeights(base, *self._descriptions, replacing)
        return rest if rest.changes else base, updates

    def _update(self, name: str, change: Change, earlier: Update | None) -> Update | None:
        """`earlier`, which is that of the base's own adapter, and then the factors of `change`."""
        earlier = earlier if change.whole is None else None
        if not (earlier or change.factors):
            return None
        rows, columns = self.tensors[name].shape
        parts = [*([Factors(earlier.a, earlier.b, 1.0)] if earlier else []), *change.factors]
        all_b = [np.pad(scale * b, ((first, rows - first - len(b)), (0, 0))) for _, b, scale, first in parts]
        scales = np.ones(rows, _WIDE)
        if earlier and earlier.scales is not None:
            scales[: len(earlier.scales)] = earlier.scales
        if earlier and change.rows:
            all_b[0][change.rows.ids], scales[change.rows.ids] = 0, 1
        a, b = np.concatenate([part.a for part in parts]), np.concatenate(all_b, axis=1)
        if change.lengths is not None:
            blocks = contiguous_tiles((rows, columns), max(_BLOCK_VALUES, columns))
            lengths = np.concatenate([np.linalg.norm(self._changed(name, change, x), axis=1) for x in blocks])
            b *= (change.lengths / lengths)[:, None]
            scales *= change.lengths / lengths
        return Update(a, b, scales if (scales != 1).any() else None)

    def _changed(self, name: str, change: Change, index: Index) -> np.ndarray:
        block = self._padded(name, change, index)
        if change.rows:
            (rows, columns), (ids, values) = index, change.rows
            within = (rows.start <= ids) & (ids < rows.stop)
            block[ids[within] - rows.start] = values[within, columns]
        for a, b, scale, first_row in change.factors:
            rows, columns = index
            start, stop = max(rows.start, first_row), min(rows.stop, first_row + len(b))
            if start < stop:
                own = b[start - first_row : stop - first_row]
                block[start - rows.start : stop - rows.start] += scale * own @ a[:, columns]
        return block

    def _padded(self, name: str, change: Change, index: Index) -> np.ndarray:
        """The block before any sum, with zeros for the rows of new tokens."""
        source = self._in_base.get(name, name)
        block = np.zeros(index_shape(index), _WIDE)
        if not index:
            return np.array(change.whole, _WIDE)
        stored = self.base.tensors[source].shape if change.whole is None else change.whole.shape
        held = (slice(index[0].start, min(index[0].stop, stored[0])), *index[1:])
        if (count := held[0].stop - held[0].start) > 0:
            block[:count] = self.base.read_tensor(source, held) if change.whole is None else change.whole[held]
        return block


def update_of_leaf(leaf: Leaf, updates: Mapping[str, Update]) -> Update | None:
    """The updates of a leaf's tensors, stacked as it is."""

    def own_rows(update: Update) -> Update | None:
        """A part of a fused matrix leaves out the ranks of the other parts."""
        rows = slice(leaf.view.start, leaf.view.start + leaf.shape[-2])
        used, scales = update.b[rows].any(axis=0), None if update.scales is None else update.scales[rows]
        if not used.any():
            if scales is None:
                return None
            used[0] = True  # the kernels take no empty matrix
        return Update(update.a[used], update.b[rows, used], scales)

    stacked = stacked_updates([own_rows(updates[name]) if name in updates else None for name in leaf.tensors])
    if stacked is None:
        return None
    return Update(*(x if x is None else x.reshape(*leaf.shape[: leaf.stacked], *x.shape[1:]) for x in stacked))


def _check_new_rows(name: str, change: Change, old_size: int, size: int) -> None:
    given = set(change.rows.ids.tolist()) if change.rows else set()
    first_new = old_size if change.whole is None else len(change.whole)
    if (size < old_size and change.whole is None) or not given.issuperset(range(first_new, size)):
        raise JaxLLMError(
            f"The adapter is for a vocabulary of {size} ids and its base has {old_size}, "
            f"but it does not hold the rows of {name} in which they differ."
        )


def _check_shapes(name: str, change: Change, shape: tuple[int, ...] | None, fewest_rows: int) -> None:
    """A head may lack its rows of padding."""
    if shape is None:
        raise JaxLLMError(f"The adapter changes {name}, which its base does not have.")
    allowed = [shape, (fewest_rows, *shape[1:])] if fewest_rows else [shape]
    fits = change.whole is None or change.whole.shape in allowed
    if change.rows:
        fits &= change.rows.values.shape == (len(change.rows.ids), *shape[1:])
    for a, b, _, first_row in change.factors:
        fits &= a.shape[1:] == shape[1:] and first_row + len(b) <= shape[0]
    if not fits or (change.lengths is not None and change.lengths.shape != shape[:1]):
        raise JaxLLMError(f"The adapter does not fit its base, whose {name} is {list(shape)}.")
