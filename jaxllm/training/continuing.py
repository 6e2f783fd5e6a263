"""Going on from adapters: the LoRA settings that they imply, and their values as a new run's parameters."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert.blocks import contiguous_tiles
from checkpoints_convert.errors import some_of
from checkpoints_convert.leaves import Leaf
from jaxllm.checkpoints.changes import Factors, table_names
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.source import Source
from jaxllm.devices.sharding import on_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Description
from jaxllm.spec import split_path
from jaxllm.spec.lora import LORA_A, LORA_B, TOKEN_ROWS, Lora
from jaxllm.training.new_tokens import read_rows
from jaxllm.training.state import TrainState

_BLOCK_VALUES = 2**22
_TRAIN_MERGED = "To train all the weights with it merged in, give --lora-rank 0."


@dataclass(frozen=True)
class Continued:
    base: Source
    frozen: Source  # the base, with the adapters' changes to the embedding and the head
    factors: dict[tuple[str, int], Factors]  # by a matrix's name, such as `mlp.gate`, and its layer
    lora: Lora  # which just holds them

    @classmethod
    def of(cls, source: Source) -> "Continued":
        source.open_weights()  # which checks that they fit their base
        base, changes = source.base_and_changes()
        description, factors = source.description, dict[tuple[str, int], Factors]()
        tables = {name: changes[name] for name in table_names(description) if name in changes}
        placed = set(tables)
        for matrix, layer, leaf, name in _adaptable(description):
            change = changes.get(name)
            if change and change.whole is None and change.lengths is None:
                placed.add(name)
                for own in filter(None, (_within(part, leaf) for part in change.factors)):
                    factors[matrix, layer] = own
        if others := changes.keys() - placed:
            raise JaxLLMError(f"{source.name} changes {some_of(others)} as LoRA here cannot. {_TRAIN_MERGED}")
        if description.spec.vocab_size < base.description.spec.vocab_size:
            raise JaxLLMError(f"{source.name} has a smaller vocabulary than its base. {_TRAIN_MERGED}")
        frozen = base.with_changes(description, tables)
        lora = source.manifest.lora or _implied(factors, len(description.spec.layers), _changed_tokens(frozen, base))
        return cls(base, frozen, factors, lora)

    def check_fits(self, lora: Lora) -> None:
        """New settings may add ranks, matrices and layers, but must lose none."""
        spec = self.frozen.description.spec
        adapted = lora.adapted(spec)
        for (matrix, layer), factors in self.factors.items():
            place, entry = spec.place_of(layer)
            own = adapted.get(f"blocks.{place}.{matrix}")
            if not own or entry not in own.entries:
                raise JaxLLMError(f"The adapter has {matrix} in layer {layer}, which lora_targets or lora_layers omit.")
            if len(factors.a) > lora.rank:
                raise JaxLLMError(f"lora_rank is {lora.rank}, and the adapter to go on from has rank {len(factors.a)}.")


def with_start_values(state: TrainState, frozen: Source, factors: dict[tuple[str, int], Factors]) -> TrainState:
    """The state with these factors, and with its token rows as `frozen` has them before any rounding."""
    lora, description = state.lora, frozen.description
    assert lora
    # NaN marks what keeps its fresh value: further ranks and matrices, which add nothing until they are trained.
    given = {path: np.full(x.shape, np.nan, np.float32) for path, x in state.structure.adapters.items()}
    for (matrix, layer), (a, b, scale, _) in factors.items():
        place, entry = description.spec.place_of(layer)
        path = f"blocks.{place}.{matrix}"
        at = state.structure.adapted[path].entries.index(entry)
        given[path + LORA_A][at, : len(a)] = a
        given[path + LORA_B][at, :, : len(a)] = b * np.float32(scale / lora.scale)
    for path, name in description.model_tensors.items():
        if path + TOKEN_ROWS in given:
            given[path + TOKEN_ROWS] = read_rows(frozen.open_weights(), name, list(lora.tokens or ()))

    def filled(fresh: Any, values: Any) -> Any:
        return jax.tree.map(lambda own, value: jnp.where(jnp.isnan(value), own, value), fresh, values)

    with on_mesh(state.backend.mesh):
        params = jax.jit(filled, out_shardings=state.structure.shardings(state.params))(state.params, given)
    return replace(state, params=params)


def _adaptable(description: Description) -> Iterator[tuple[str, int, Leaf, str]]:
    """Each matrix that LoRA can adapt: its name, its layer, its leaf and the name of its source tensor."""
    paths = Lora(targets=("*",)).adapted(description.spec)
    for path, leaf in leaves_by_path(description).items():
        place, matrix = split_path(path)
        if path in paths and place is not None:
            for layer, name in zip(description.spec.stacks[place].layers, leaf.tensors, strict=True):
                yield matrix, layer, leaf, name


def _within(factors: Factors, leaf: Leaf) -> Factors | None:
    """The share of one part of a fused matrix, without the ranks that are zero for it."""
    rows = leaf.shape[-2]
    if len(factors.b) == rows:
        return factors if factors.first_row == leaf.view.start else None
    start = leaf.view.start - factors.first_row
    if not 0 <= start <= len(factors.b) - rows:
        return None
    b = factors.b[start : start + rows]
    used = b.any(axis=0)
    return Factors(factors.a[used], b[:, used], factors.scale) if used.any() else None


def _implied(factors: dict[tuple[str, int], Factors], layer_count: int, tokens: list[int]) -> Lora:
    if not factors:
        raise JaxLLMError(f"The adapter changes no matrix of a layer. {_TRAIN_MERGED}")
    widest = max(factors.values(), key=lambda own: len(own.a))
    rank, layers = len(widest.a), sorted({layer for _, layer in factors})
    targets = tuple(dict.fromkeys(matrix for matrix, _ in factors))
    alpha = abs(widest.scale) * rank or None
    return Lora(rank, alpha, targets, layers if len(layers) < layer_count else None, tokens or None)


def _changed_tokens(frozen: Source, base: Source) -> list[int]:
    """The ids whose row of an embedding or of the head is not the base's."""
    assert frozen.changes is not None
    own, theirs, names = frozen.open_weights(), base.open_weights(), table_names(base.description)
    vocab_size = base.description.spec.vocab_size
    ids = set(range(vocab_size, frozen.description.spec.vocab_size))
    for name, change in frozen.changes.items():
        ids.update(change.rows.ids.tolist() if change.rows else ())
        has_more = change.whole is not None or change.factors
        shape = (vocab_size, own.tensors[name].shape[1])
        for index in contiguous_tiles(shape, _BLOCK_VALUES) if has_more else ():
            before = theirs.read_tensor(name if name in names else names[0], index).astype(np.float32)
            differs = (own.read_tensor(name, index) != before).any(axis=1)
            ids.update((index[0].start + np.flatnonzero(differs)).tolist())
    return sorted(ids)
