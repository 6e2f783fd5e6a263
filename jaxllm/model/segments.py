"""Running the layers: a scan for each segment, over the repeats of its period."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import checkpoint_policies as policies
from jaxtyping import Array, Float, Float32, Int

from jaxllm.kernels.backend import COSTLY
from jaxllm.kernels.ring import Ring
from jaxllm.model.block import Block
from jaxllm.model.changes import Changes, Watch, apply_changes
from jaxllm.model.context import Context
from jaxllm.model.parameters import in_place_leaves
from jaxllm.model.scan import scan_stacks
from jaxllm.model.soundness import check_cache_use
from jaxllm.spec import Segment

_KEEP_MATMULS = policies.save_from_both_policies(
    policies.dots_with_no_batch_dims_saveable, policies.save_only_these_names(COSTLY)
)
Rings = list[Ring | None]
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
    segments: Sequence[Segment],
    x: Float[Array, "batch time dim"],
    rings: Sequence[Ring],
    *,
    remat: bool,
    keeps_state: bool,
) -> Forward:
    """Each stack has a block, a context and perhaps a ring. The stacks of a segment take turns.

    Without rings, a block gets the values that its layers have sown, stacked as its parameters are. It gets any other
    change that they make to themselves only with `keeps_state`, without which such a change is refused.
    """
    backend = contexts[0].backend

    @partial(jax.checkpoint, policy=None if remat else _KEEP_MATMULS, static_argnums=0)
    def run_block(place: int, block: Block, x: Array, ring: Ring | None, layer: Array) -> tuple[tuple, Changes]:
        watch, context = Watch(block), replace(contexts[place], layer=layer, attended=[])
        y, written = block(x, ring, context)
        if ring is not None:
            check_cache_use(f"blocks.{place}", block, context.attended, ring, written)
        changes = watch.changes()
        if not keeps_state:
            watch.refuse_state(changes, f"blocks.{place}.")
        # A user's module may have widened the result.
        return (y.astype(x.dtype), written), {} if rings else changes

    # The blocks of a period are written out and the cache rides in the carry. A nested scan would copy
    # the weights on every step, and a cache passed as scan inputs and outputs would be copied too.
    def run_period(places: range, carry: Carry, sliced: list[Block], layer: Int[Array, ""]) -> tuple[Carry, tuple]:
        x, held = carry
        written, outputs, changes = [], [], []
        for place, block, ring in zip(places, sliced, held, strict=True):
            (x, ring), changed = run_block(place, block, x, ring, layer)
            written.append(ring)
            outputs.append(x)
            changes.append(changed)
        return (x, written), (jnp.stack(outputs), _mean_squares(outputs), changes)

    written: Rings = []
    outputs, mean_squares = [], []
    for segment in segments:
        first = len(written)
        places = range(first, first + len(segment.period))
        stacks = [blocks[place] for place in places]
        held: Rings = [rings[place] if rings else None for place in places]
        # Slicing out a layer's experts would read all of them. A gradient does so anyway.
        whole = in_place_leaves(stacks, matrices=backend.products == "native") if rings else ()
        body = partial(run_period, places)
        (x, held), (each, squares, changes) = scan_stacks(body, (x, held), stacks, backend, whole)
        written += held
        outputs.append(each.reshape(-1, *x.shape))
        mean_squares.append(squares.reshape(-1, len(x)))
        for block, changed in zip(stacks, changes, strict=True):
            apply_changes(block, changed)
    rings = [ring for ring in written if ring is not None]
    return Forward(x, rings, jnp.concatenate(outputs), jnp.concatenate(mean_squares))


def _mean_squares(outputs: list[Float[Array, "batch time dim"]]) -> Float32[Array, "layers batch"]:
    wide = jax.lax.stop_gradient(jnp.stack(outputs)).astype(jnp.float32)
    return jnp.square(wide).mean(axis=(2, 3))
