"""The `vision` rung of `verify`: the tower on a small picture, a part at a time and then whole.

As in the decoder, each part starts from the reference's own input to it.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from checkpoints_convert.mapping import Weights
from jaxllm.analysis.reference import open_tower
from jaxllm.analysis.rungs import NARROW_LIMIT, WIDE_LIMIT, Rung, block_error, largest_error, narrow_error
from jaxllm.analysis.witnesses import Witness
from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.source import Source
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Tower
from jaxllm.kernels.backend import Backend
from jaxllm.media.images import Picture
from jaxllm.model.vision import VisionTower

Patches = Float[np.ndarray, "patches dim"]
Tokens = Float[np.ndarray, "tokens text_dim"]
# In tokens. The picture is not square, so that swapped axes show, and it leaves room for padding.
_ROWS, _COLUMNS, _BUDGET = 2, 3, 8
_NUDGE = 1e-5  # a few times what float32 gets wrong in a block of the real width
_EMBEDDING, _PROJECTION = "the tower's embedding", "the tower's projection"


class TowerCheck:
    def __init__(self, rung: Rung, source: Source, described: Tower, witness: Witness) -> None:
        self._rung, self._source, self._described, self._witness = rung, source, described, witness
        side = described.spec.patch * described.spec.pool
        image = np.random.default_rng(0).integers(256, size=(_ROWS * side, _COLUMNS * side, 3), dtype=np.uint8)
        self.picture = Picture(image, _BUDGET, _ROWS * _COLUMNS)
        self.tokens: Tokens | None = None  # what the whole tower makes of the picture, in float32
        self.limit = WIDE_LIMIT  # of an error in those tokens
        self._pixels, self._places = self.picture.patches(described.spec)
        self._count = np.int32(self.picture.tokens * described.spec.pool**2)

    def run(self, portable: Backend, preferred: Backend) -> None:
        weights = self._sound_weights()
        if weights is None:
            return
        streams, tokens = self._reference_outputs(nudge=0)
        # A sound tower can grow a rounding error a thousandfold, so the reference shows how much this one does.
        _, nudged = self._reference_outputs(nudge=_NUDGE)
        self.limit = max(WIDE_LIMIT, largest_error(nudged, tokens))
        cases = [("", portable, jnp.float32), (" in BF16", preferred, jnp.bfloat16)]
        if preferred != portable:
            cases.insert(1, (" with this device's kernels", preferred, jnp.float32))
        for manner, backend, dtype in cases:
            with self._rung.failing_on_error(f"the tower{manner}"), on_mesh(backend.mesh):
                self._compare(self._filled(weights, backend, dtype), streams, tokens, manner)
            if self._rung.failed:
                return

    def _sound_weights(self) -> Weights | None:
        """If a tensor is at fault, the rung fails at the part that holds it."""
        where = "the tower"
        try:
            weights = self._source.open_weights(with_tower=True)
            if self._witness.original:
                self._witness.original.open_weights(with_tower=True)
            for where, names in self._tensor_names():  # noqa: B007  (a refusal is recorded there)
                if fault := self._witness.fault_in(weights, names):
                    raise JaxLLMError(fault)
        except JaxLLMError as error:
            self._rung.record(where, math.nan)
            self._rung.notes.append(str(error))
            return None
        return weights

    def _tensor_names(self) -> Iterator[tuple[str, list[str]]]:
        leaves = tensor_mapping(self._described)
        first = [self._described.model_tensors[path] for path in ("patches", "positions")]
        yield _EMBEDDING, first
        for layer in range(self._described.spec.layers):
            yield f"tower block {layer}", [leaf.tensors[layer] for leaf in leaves if leaf.stacked]
        yield _PROJECTION, [leaf.tensors[0] for leaf in leaves if not leaf.stacked and leaf.tensors[0] not in first]

    def _reference_outputs(self, nudge: float) -> tuple[list[Patches], Tokens]:
        """The residual stream before each block and after the last, in our order of patches, and the tokens.

        Each block's input is first given a random error of relative size `nudge`.
        """
        rng = np.random.default_rng(0)
        reference = open_tower(self._witness.folder, self._witness.read)
        grids = [reference.embed(self.picture.pixels)]
        for layer in range(self._described.spec.layers):
            x = grids[-1] * rng.normal(1, nudge, grids[-1].shape)
            grids.append(reference.block(layer, x))
        columns, rows = self._places[: self._count].T
        return [grid[rows, columns] for grid in grids], reference.tokens(grids[-1])

    def _filled(self, weights: Weights, backend: Backend, dtype: DTypeLike) -> VisionTower:
        tower = VisionTower(self._described.spec, backend, dtype)
        fill_from(tower, weights, self._described)
        return tower

    def _compare(self, tower: VisionTower, streams: list[Patches], tokens: Tokens, manner: str) -> None:
        def record(where: str, actual: np.ndarray, wanted: np.ndarray, before: np.ndarray) -> None:
            real = actual.reshape(-1, wanted.shape[-1])[: len(wanted)]
            if tower.dtype == jnp.float32:
                self._rung.record(where + manner, block_error(real, wanted, before))
            else:
                self._rung.record(where + manner, narrow_error(real, wanted, before), NARROW_LIMIT)

        def padded(x: Patches) -> np.ndarray:
            junk = np.full((len(self._places) - len(x), x.shape[1]), 1e3)
            return np.concatenate([x, junk])[None].astype(tower.dtype)

        embedded = _run(VisionTower.embed, tower, self._pixels, self._places)
        record(_EMBEDDING, embedded, streams[0], 0 * streams[0])
        for layer, (x, wanted) in enumerate(pairwise(streams)):
            mixed = _run(_one_block, tower, np.int32(layer), padded(x), self._places, self._count)
            record(f"tower block {layer}", mixed, wanted, x)
        record(_PROJECTION, _run(VisionTower.tokens, tower, padded(streams[-1])), tokens, 0 * tokens)
        if tower.dtype == jnp.float32:
            self.tokens = _run(VisionTower.__call__, tower, self._pixels, self._places, self._count)[: len(tokens)]
            self._rung.record(f"the whole tower{manner}", largest_error(self.tokens, tokens), self.limit)


def _one_block(
    tower: VisionTower,
    layer: Int[Array, ""],
    x: Float[Array, "1 patches dim"],
    places: Int[Array, "patches 2"],
    count: Int[Array, ""],
) -> Float[Array, "1 patches dim"]:
    alone = jax.tree.map(lambda stack: jax.lax.dynamic_slice_in_dim(stack, layer, 1), tower.blocks[0])
    return tower.mix(alone, x, places, count)


def _run(part: Callable[..., Array], tower: VisionTower, *inputs: Any) -> np.ndarray:
    return np.asarray(_on_every_device(part, tower, *inputs), np.float32)


@partial(jax.jit, static_argnums=0)
def _on_every_device(part: Callable[..., Array], tower: VisionTower, *inputs: Array) -> Array:
    return jax.lax.with_sharding_constraint(part(tower, *inputs), sharding_for(tower.backend.mesh))
