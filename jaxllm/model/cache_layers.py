"""Finding a layer in the KV cache, which has a ring for each stack, or else pools of pages that the stacks share."""

from collections.abc import Sequence

from jax import lax
from jaxtyping import Array, Int

from jaxllm.devices.page_layout import page_layout
from jaxllm.kernels.ring import PageTable
from jaxllm.spec import ModelSpec


def ring_numbers(spec: ModelSpec, *, paged: bool) -> dict[int, int]:
    """The ring, or the array of a pool, of each stack that has a cache of its own, by the stack's place."""
    if not paged:
        return {place: number for number, place in enumerate(spec.cached_stacks)}
    layout = page_layout(spec)
    return {place: layout.array_of(place) for place in layout.stacks}


def locate_layer(
    spec: ModelSpec, place: int, layer: Int[Array, ""], tables: Sequence[PageTable]
) -> tuple[Int[Array, ""], PageTable]:
    """The entry of a stack's layer in its array, and the table of that frame."""
    layout, owner = page_layout(spec), spec.lenders.get(place, place)
    kind, first = layout.stacks[owner]
    table, size = tables[kind], layout.pools[layout.kinds[kind].pool].layers
    last = first + len(spec.stacks[owner].layers) - 1
    if layout.is_unstacked:
        # Without the barrier, a GPU fuses the slice into the call of the kernel, which a CUDA graph cannot then hold.
        return layer, table._replace(pages=lax.optimization_barrier(table.pages[first // size]))
    if owner != place or first // size == last // size:  # a borrower reads its lender's last layer
        pages = table.pages[last // size]
    else:
        pages = lax.dynamic_index_in_dim(table.pages, (first + layer) // size, keepdims=False)
    return (first + layer) % size, table._replace(pages=pages)
