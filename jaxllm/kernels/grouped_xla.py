"""Grouped matrix products in plain XLA: a loop over tiles of rows, each of which reads one expert.

`lax.ragged_dot` would not do, since on CPU, and by default on GPU, it multiplies every row by every expert.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from jaxllm.kernels.backend import Backend, precision_for
from jaxllm.kernels.matmul import Layer, as_array, linear, sliced_out
from jaxllm.kernels.quantized import Quantized

_MAX_TILE = 256
Visit = Callable[[Array, Int[Array, " tiles"], Int[Array, "tiles tile"]], Array]


class Groups(NamedTuple):
    """The first `sizes[0]` rows belong to expert 0 of `layer`, and so on. Rows past the last group give zeros."""

    sizes: Int[Array, " experts"]
    layer: Int[Array, ""]


class Tiles(NamedTuple):
    """Groups of rows, each cut into tiles of `size` rows. A group's last tile may be partly empty."""

    size: int
    group_sizes: Int[Array, " experts"]
    counts: Int[Array, " experts"]  # of each group's tiles

    @classmethod
    def of(cls, group_sizes: Int[Array, " experts"], size: int) -> "Tiles":
        return cls(size, group_sizes, -(-group_sizes // size))

    @property
    def total(self) -> Int[Array, ""]:
        return self.counts.sum()

    def contents(
        self, tiles: Int[Array, " tiles"], padding: int
    ) -> tuple[Int[Array, " tiles"], Int[Array, "tiles size"]]:
        """The expert of each of these tiles, and its rows. An empty place holds `padding`."""
        row_ends, tile_ends = jnp.cumsum(self.group_sizes), jnp.cumsum(self.counts)
        experts = jnp.minimum((tile_ends <= tiles[:, None]).sum(axis=1), len(self.counts) - 1)
        place_in_group = tiles - (tile_ends - self.counts)[experts]
        firsts = (row_ends - self.group_sizes)[experts] + place_in_group * self.size
        rows = firsts[:, None] + jnp.arange(self.size)
        return experts, jnp.where(rows < row_ends[experts, None], rows, padding)


def product(
    x: Float[Array, "rows inputs"],
    stack: Float[Array, "stack experts _ _"] | Quantized,
    groups: Groups,
    mean_size: float,
    backend: Backend,
    *,
    backward: bool,
) -> Float[Array, "rows outputs"]:
    """Each row times its expert's matrix transposed or, if `backward`, as it is."""
    matrices = jax.tree.map(lambda array: array.reshape(-1, *array.shape[2:]), stack)
    wide = x.astype(jnp.float32)
    first = groups.layer * len(groups.sizes)

    def multiply(expert: Int[Array, ""], rows: Int[Array, " tile"]) -> Float[Array, "tile outputs"]:
        tile = rows_or_zeros(wide, rows).astype(x.dtype)
        matrix = jax.tree.map(lambda array: Layer(array, first + expert), matrices)
        if backward or backend.products != "native":
            matrix = sliced_out(matrix, backend)
        if backward:
            matrix = as_array(matrix).T
        return linear(tile, matrix, backend, jnp.float32)

    def visit(result: Array, experts: Array, rows: Array) -> Array:
        tiles = multiply(experts[0], rows[0])[None] if len(experts) == 1 else jax.vmap(multiply)(experts, rows)
        return result.at[rows].set(tiles, mode="drop")

    zeros = jnp.zeros((len(x), stack.shape[3 if backward else 2]), jnp.float32)
    return _over_tiles(visit, zeros, len(x), groups.sizes, mean_size, backend).astype(x.dtype)


def outer_products(
    left: Float[Array, "rows outputs"],
    right: Float[Array, "rows inputs"],
    sizes: Int[Array, " experts"],
    mean_size: float,
    backend: Backend,
) -> Float[Array, "experts outputs inputs"]:
    """`left.T @ right` within each group."""
    precision, wide = precision_for(left.dtype), (left.astype(jnp.float32), right.astype(jnp.float32))

    def visit(result: Array, experts: Array, rows: Array) -> Array:
        tiles = (rows_or_zeros(x, rows) for x in wide)
        return result.at[experts].add(jnp.einsum("tro,tri->toi", *tiles, precision=precision))

    zeros = jnp.zeros((len(sizes), left.shape[1], right.shape[1]), jnp.float32)
    return _over_tiles(visit, zeros, len(left), sizes, mean_size, backend)


def _over_tiles(
    visit: Visit, start: Array, rows: int, sizes: Int[Array, " experts"], mean_size: float, backend: Backend
) -> Array:
    """Folds `visit` over the tiles that hold a row. It gets their experts, and their rows padded with `rows`."""
    tiles = Tiles.of(sizes, min(max(likely_most(mean_size), 1), _MAX_TILE))
    at_once = min(backend.expert_tiles, rows)

    def step(index: Array, state: Array) -> Array:
        return visit(state, *tiles.contents(index * at_once + jnp.arange(at_once), rows))

    return lax.fori_loop(0, -(-tiles.total // at_once), step, start)


def likely_most(mean_size: float) -> int:
    """Two deviations over a group's mean size. With tiles that large, most experts are read once."""
    return round(mean_size + 2 * math.sqrt(mean_size))


def rows_or_zeros(x: Float[Array, "rows dim"], rows: Int[Array, "*shape"]) -> Float[Array, "*shape dim"]:
    return x.at[rows].get(mode="fill", fill_value=0)
