"""Running the layers: a scan for each segment, over the repeats of its period."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import checkpoint_policies as policies
from jaxtyping import Array, Float, Float32, Int

from jaxllm.devices.page_layout import page_layout
from jaxllm.kernels.backend import COSTLY
from jaxllm.kernels.ring import PageTable, Ring
from jaxllm.model.block import Block
from jaxllm.model.changes import Watch, apply_changes
from jaxllm.model.context import Context
from jaxllm.model.loans import Loan, last_of, settled
from jaxllm.model.parameters import in_place_leaves
from jaxllm.model.scan import scan_stacks
from jaxllm.model.soundness import check_cache_use, check_lends
from jaxllm.spec import ModelSpec

_KEEP_MATMULS = policies.save_from_both_policies(
    policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(COSTLY)
)
Rings = dict[int, Ring]  # by their numbers in the cache
Carry = tuple[Float[Array, "batch time dim"], Rings]


class Forward(NamedTuple):
    """Under `jit`, the last two cost nothing unless they are used."""

    hidden: Float[Array, "batch time dim"]  # before the final norm
    rings: list[Ring]
    block_outputs: Float[Array, "layers batch time dim"]
    mean_squares: Float32[Array, "layers batch"]  # of the block outputs, without holding those


def run_layers(
    blocks: Sequence[Block],
    contexts: Sequence[Context],
    spec: ModelSpec,
    x: Float[Array, "batch time dim"],
    per_layer_inputs: Float[Array, "layers batch time width"] | None,
    rings: Sequence[Ring],
    tables: Sequence[PageTable],
    *,
    remat: bool,
    keeps_state: bool,
) -> Forward:
    """Each stack has a block, a context and perhaps a ring. The stacks of a segment take turns.

    Without rings, a block gets the values that its layers have sown, stacked as its parameters are. It gets any other
    change that they make to themselves only with `keeps_state`, without which such a change is refused.
    """
    backend, span = contexts[0].backend, contexts[0].span
    held: Rings = dict(enumerate(rings))
    ring_of = _ring_numbers(spec, paged=bool(tables))
    if tables and page_layout(spec).is_unstacked:
        # Without the barrier, a GPU fuses a frame's slice into the call of a kernel, which a CUDA graph cannot hold.
        tables = [table._replace(pages=jax.lax.optimization_barrier(list(table.pages))) for table in tables]
    loans: dict[int, Loan] = {}  # of the segments that have run, each stacked

    @partial(jax.checkpoint, policy=None if remat else _KEEP_MATMULS, static_argnums=0)
    def run_block(place: int, block: Block, x: Array, ring: Ring | None, given: dict[str, Any]) -> tuple:
        """`given` holds the fields of the context that differ from layer to layer."""
        watch, where = Watch(block), f"blocks.{place}"
        context = replace(contexts[place], **given, attended=[], lent=[] if place in spec.lenders.values() else None)
        y, written = block(x, ring, context)
        check_lends(where, context)
        if ring is not None:
            check_cache_use(where, block, context, ring, written)
        changes = watch.changes()
        if not keeps_state:
            watch.refuse_state(changes, f"{where}.")
        # A user's module may have widened the result.
        return y.astype(x.dtype), written, context.lent, {} if rings else changes

    # The blocks of a period are written out and the cache rides in the carry. A nested scan would copy
    # the weights on every step, and a cache passed as scan inputs and outputs would be copied too.
    def run_period(places: range, carry: Carry, sliced: tuple, layer: Int[Array, ""]) -> tuple[Carry, tuple]:
        x, own = carry
        outputs, changes, lent = [], [], dict[int, Loan]()
        for place, block, per_layer_input in zip(places, *sliced, strict=True):
            owner = spec.lenders.get(place, place)
            given: dict[str, Any] = {"layer": layer, "per_layer_input": per_layer_input}
            if tables:
                given["frame_layer"], table = _locate_layer(spec, place, layer, tables)
                given["span"] = span._replace(table=table)
            if owner != place:  # the lender is in this period, or in an earlier segment
                given["borrowed"] = lent[owner] if owner in places else last_of(loans[owner])
            x, written, made, changed = run_block(place, block, x, (held | own).get(ring_of[owner]), given)
            if rings and owner == place:
                own = own | {ring_of[place]: written}
            if made:
                lent[place] = made[0]
            outputs.append(x)
            changes.append(changed)
        return (x, own), (jnp.stack(outputs), _mean_squares(outputs), changes, lent)

    outputs, mean_squares, places = [], [], range(0)
    for segment in spec.segments:
        places = range(places.stop, places.stop + len(segment.period))
        stacks = [blocks[place] for place in places]
        inputs = [_of_layers(per_layer_inputs, spec.stacks[place].layers) for place in places]
        own = {ring_of[place]: held[ring_of[place]] for place in places if rings and place in ring_of}
        # Slicing out a layer's experts would read all of them. A gradient does so anyway.
        whole = in_place_leaves(stacks, matrices=backend.products == "native") if rings else ()
        body = partial(run_period, places)
        (x, own), (each, squares, changes, lent) = scan_stacks(body, (x, own), (stacks, inputs), backend, whole)
        held.update(own)
        loans.update(lent)
        outputs.append(each.reshape(-1, *x.shape))
        mean_squares.append(squares.reshape(-1, len(x)))
        for block, changed in zip(stacks, changes, strict=True):
            apply_changes(block, changed)
    for place in loans if rings else ():
        held[ring_of[place]] = settled(held[ring_of[place]], loans[place], span, x, backend)
    return Forward(x, list(held.values()), jnp.concatenate(outputs), jnp.concatenate(mean_squares))


def _ring_numbers(spec: ModelSpec, *, paged: bool) -> dict[int, int]:
    """The ring, or the array of a pool, of each stack that has a cache of its own, by the stack's place."""
    if not paged:
        return {place: number for number, place in enumerate(spec.cached_stacks)}
    layout = page_layout(spec)
    return {place: layout.array_of(place) for place in layout.stacks}


def _locate_layer(
    spec: ModelSpec, place: int, layer: Int[Array, ""], tables: Sequence[PageTable]
) -> tuple[Int[Array, ""], PageTable]:
    """The entry of a stack's layer in its array, and the table of that frame."""
    layout, owner = page_layout(spec), spec.lenders.get(place, place)
    kind, first = layout.stacks[owner]
    table, size = tables[kind], layout.pools[layout.kinds[kind].pool].layers
    last = first + len(spec.stacks[owner].layers) - 1
    if layout.is_unstacked:
        return layer, table._replace(pages=table.pages[first // size])
    if owner != place or first // size == last // size:  # a borrower reads its lender's last layer
        pages = table.pages[last // size]
    else:
        pages = jax.lax.dynamic_index_in_dim(table.pages, (first + layer) // size, keepdims=False)
    return (first + layer) % size, table._replace(pages=pages)


def _of_layers(by_layer: Float[Array, "layers *shape"] | None, layers: range) -> Float[Array, "stack *shape"] | None:
    return None if by_layer is None else jax.lax.slice_in_dim(by_layer, layers[0], layers[-1] + 1, layers.step)


def _mean_squares(outputs: list[Float[Array, "batch time dim"]]) -> Float32[Array, "layers batch"]:
    wide = jax.lax.stop_gradient(jnp.stack(outputs)).astype(jnp.float32)
    return jnp.square(wide).mean(axis=(2, 3))
