"""A step's page tables, as arrays of the sizes that its program was compiled for."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.devices.mesh_rules import batch_groups
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import sharding_for
from jaxllm.engine.scheduler import Entry
from jaxllm.engine.step_shapes import Reach
from jaxllm.kernels.ring import PageTable
from jaxllm.model.cache import placeholder
from jaxllm.model.decoder import Decoder


class PageTables:
    """Makes those of one model, a table for each kind of page."""

    def __init__(self, model: Decoder, first_kind: int) -> None:
        self._mesh, self._page_size = model.backend.mesh, model.backend.page_size
        self._kinds = dict(enumerate(page_layout(model.spec).kinds, first_kind))  # as the scheduler numbers them
        self.groups = batch_groups(self._mesh.shape)

    def placeholders(self, rows: int, width: int, reach: Reach) -> list[PageTable]:
        def by_group(*shape: int) -> jax.Array:
            return placeholder(shape, jnp.int32, sharding_for(self._mesh, shape, ("batch",)))

        return [
            PageTable(by_group(kind.frames, self.groups * self._size(number, rows, width, reach)), by_group(rows))
            for number, kind in self._kinds.items()
        ]

    def of(self, entries: list[Entry], width: int, reach: Reach) -> list[PageTable]:
        rows, tables = len(entries) // self.groups, []
        for number in self._kinds:
            size = self._size(number, len(entries), width, reach)
            parts = [self._table(number, entries[at : at + rows], size) for at in range(0, len(entries), rows)]
            tables.append(PageTable(*(np.concatenate(arrays, axis=-1) for arrays in zip(*parts, strict=True))))  # type: ignore[arg-type]
        return tables

    def _size(self, kind: int, rows: int, width: int, reach: Reach) -> int:
        """Of each group's list."""
        each = self._kinds[kind].most_pages(reach.longest, width, self._page_size)
        return min(reach.listed, rows // self.groups * each)

    def _table(self, kind: int, entries: list[Entry], size: int) -> PageTable:
        frames = [np.zeros((self._kinds[kind].frames, 0), np.int32)] * len(entries)
        firsts = [0] * len(entries)
        for row, entry in enumerate(entries):
            if entry.pages:
                firsts[row] = self._kinds[kind].first_needed(entry.start, self._page_size)
                end = -(-(entry.start + entry.length) // self._page_size)
                frames[row] = entry.pages.lists[kind].frames(firsts[row], end)
        return PageTable.of(frames, firsts, size)
