"""The engine's programs that read a model, as pure functions. Those that only see logits are with the sampler."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int

from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import constrain
from jaxllm.engine.batch import BatchLayout
from jaxllm.functional import run_chunk
from jaxllm.kernels.ring import Ring, with_pages_copied
from jaxllm.model.decoder import Decoder, Pictures

# The output of the layers. It has one size for all buckets, so that no later program depends on the bucket.
Hidden = Float[Array, "groups most_tokens dim"]


class ModelState(NamedTuple):
    """A step writes both in place. A CUDA graph is updated, launch by launch, whenever an array of its own moves."""

    pools: list[Ring]
    hidden: Hidden


def forward(
    model: Decoder,
    state: ModelState,
    batch: Int[Array, "groups size"],
    last_tokens: Int[Array, "groups slots"],
    images: Pictures | None,
    *,
    layout: BatchLayout,
) -> tuple[Int[Array, ""], ModelState]:
    """The result is only something to wait for."""
    tokens, span, tables = layout.unpack(batch, last_tokens)
    hidden, pools = run_chunk(model, state.pools, tokens, span, images, tables)
    hidden = constrain(hidden, model.backend.mesh, "batch", None, None)
    # A GPU would make an update of a slice a copy, which a CUDA graph cannot hold.
    count, most = tokens.shape[1], state.hidden.shape[1]
    padded = jnp.pad(hidden, ((0, 0), (0, most - count), (0, 0)))
    return jnp.int32(0), ModelState(pools, jnp.where(jnp.arange(most)[:, None] < count, padded, state.hidden))


def head(model: Decoder, hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float32[Array, "groups*rows vocab"]:
    return model.logits(_taken(hidden, indices), fast=True).reshape(indices.size, -1)


def final_norm(model: Decoder, hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float32[Array, "groups*rows dim"]:
    return model.final_norm(_taken(hidden, indices)).astype(jnp.float32).reshape(indices.size, -1)


def copy_pages(model: Decoder, state: ModelState, moves: Int[Array, "groups pools count 2"]) -> tuple[None, ModelState]:
    copied, arrays = list[Ring](), page_layout(model.spec).arrays
    for pool in range(moves.shape[1]):
        own = [ring for ring, number in zip(state.pools, arrays, strict=True) if number == pool]
        copied += with_pages_copied(own, moves[:, pool], model.backend)
    return None, state._replace(pools=copied)


def _taken(hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float[Array, "groups rows dim"]:
    """Padding aims past the end, and gets zeros."""
    return jnp.take_along_axis(hidden, indices[..., None], axis=1, mode="fill", fill_value=0)
