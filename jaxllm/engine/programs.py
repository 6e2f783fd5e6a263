"""The engine's programs that read a model, as pure functions. Those that only see logits are with the sampler."""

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


def forward(
    model: Decoder,
    pools: list[Ring],
    batch: Int[Array, "groups size"],
    last_tokens: Int[Array, "groups slots"],
    images: Pictures | None,
    *,
    layout: BatchLayout,
    most_tokens: int,
) -> tuple[Hidden, list[Ring]]:
    tokens, span, tables = layout.unpack(batch, last_tokens)
    hidden, pools = run_chunk(model, pools, tokens, span, images, tables)
    hidden = constrain(hidden, model.backend.mesh, "batch", None, None)
    return jnp.pad(hidden, ((0, 0), (0, most_tokens - tokens.shape[1]), (0, 0))), pools


def head(model: Decoder, hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float32[Array, "groups*rows vocab"]:
    return model.logits(_taken(hidden, indices), fast=True).reshape(indices.size, -1)


def final_norm(model: Decoder, hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float32[Array, "groups*rows dim"]:
    return model.final_norm(_taken(hidden, indices)).astype(jnp.float32).reshape(indices.size, -1)


def copy_pages(model: Decoder, pools: list[Ring], moves: Int[Array, "groups pools count 2"]) -> tuple[None, list[Ring]]:
    copied, arrays = list[Ring](), page_layout(model.spec).arrays
    for pool in range(moves.shape[1]):
        own = [ring for ring, number in zip(pools, arrays, strict=True) if number == pool]
        copied += with_pages_copied(own, moves[:, pool], model.backend)
    return None, copied


def _taken(hidden: Hidden, indices: Int[Array, "groups rows"]) -> Float[Array, "groups rows dim"]:
    """Padding aims past the end, and gets zeros."""
    return jnp.take_along_axis(hidden, indices[..., None], axis=1, mode="fill", fill_value=0)
