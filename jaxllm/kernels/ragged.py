"""A ragged step: the tokens of many sequences in one flat list for each group of devices.

Matmuls take the list as it is. Attention takes it as rectangles of entries by tokens: a narrow one for the sequences
that decode, and a wide one for the tiles into which prompts are cut.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Int, Shaped


class Rectangle(NamedTuple):
    """Entry i has `lengths[i]` tokens, from position `starts[i]` of its sequence on."""

    starts: Int[Array, "groups entries"]
    lengths: Int[Array, "groups entries"]
    sources: Int[Array, "groups entries width"]  # each token's index in the list; for padding, one past its end

    def take(self, listed: Shaped[Array, "1 tokens *rest"]) -> Shaped[Array, "entries width *rest"]:
        """On one device."""
        _, entries, width = self.sources.shape
        if width == 1:  # the list begins with them
            return listed[0, :entries, None]
        return listed[0].at[self.sources[0]].get(mode="fill", fill_value=0, wrap_negative_indices=False)


class Ragged(NamedTuple):
    rows: Rectangle | None
    tiles: Rectangle | None
    # These are by token. Entries and their cells are counted through both rectangles.
    positions: Int[Array, "groups tokens"]
    entries: Int[Array, "groups tokens"]
    cells: Int[Array, "groups tokens"]  # for padding, one past the last

    @classmethod
    def of(
        cls,
        starts: Int[Array, "groups entries"],
        lengths: Int[Array, "groups entries"],
        size: int,
        rows: int,
        row_width: int,
        tile_width: int,
    ) -> "Ragged":
        """The first entries are the `rows`. The list has room for `size` tokens, one entry's after another."""
        ends = lengths.cumsum(axis=1)
        firsts, indices = ends - lengths, jnp.arange(size)
        holds = (firsts[:, None] <= indices[:, None]) & (indices[:, None] < ends[:, None])

        def rectangle(own: slice, width: int) -> Rectangle | None:
            steps = jnp.arange(width)
            sources = jnp.where(steps < lengths[:, own, None], firsts[:, own, None] + steps, size)
            return Rectangle(starts[:, own], lengths[:, own], sources) if sources.size else None

        def by_token(by_entry: Int[Array, "*#groups entries"]) -> Int[Array, "groups tokens"]:
            return jnp.where(holds, by_entry[..., None, :], 0).sum(axis=2, dtype=jnp.int32)  # a TPU gathers slowly

        numbers = jnp.arange(starts.shape[1])
        widths = jnp.where(numbers < rows, row_width, tile_width)
        steps = indices - by_token(firsts)
        cells = jnp.where(indices < ends[:, -1:], by_token(widths.cumsum() - widths) + steps, widths.sum())
        rectangles = rectangle(slice(rows), row_width), rectangle(slice(rows, None), tile_width)
        return cls(*rectangles, by_token(starts) + steps, by_token(numbers), cells)

    @property
    def rectangles(self) -> list[Rectangle]:
        return [each for each in (self.rows, self.tiles) if each]

    def listed(self, parts: list[Shaped[Array, "_ _ *rest"]], padding: int = 0) -> Shaped[Array, "1 tokens *rest"]:
        """On one device, the inverse of each rectangle's `take`."""
        cells = jnp.concatenate([part.reshape(-1, *part.shape[2:]) for part in parts])
        return cells.at[self.cells].get(mode="fill", fill_value=padding, wrap_negative_indices=False)
