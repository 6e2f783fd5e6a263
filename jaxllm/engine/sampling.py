"""Choosing tokens on the device. Options are arrays with an entry a row, so changing them compiles nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.devices.mesh_rules import mesh_axes
from jaxllm.requests.options import BEAM_CANDIDATES, MAX_LOGPROBS, SamplingOptions


class RowOptions(NamedTuple):
    temperature: Float[Array, "batch 1"]
    top_k: Int[Array, "batch 1"]
    top_p: Float[Array, "batch 1"]
    min_p: Float[Array, "batch 1"]
    repetition_penalty: Float[Array, "batch 1"]
    alternatives: Bool[Array, "batch 1"]
    ignore_eos: Bool[Array, "batch 1"]
    seed: UInt32[Array, "batch 2"]

    @classmethod
    def of(cls, rows: Sequence[SamplingOptions]) -> "RowOptions":
        """The options become NumPy arrays, which travel with the call that uses them."""

        def gather(values: list[Any], dtype: type) -> Any:
            return np.array(values, dtype).reshape(len(rows), -1)

        return cls(
            gather([row.temperature for row in rows], np.float32),
            gather([row.top_k for row in rows], np.int32),
            gather([row.top_p for row in rows], np.float32),
            gather([row.min_p for row in rows], np.float32),
            gather([row.repetition_penalty for row in rows], np.float32),
            gather([row.logprobs for row in rows], np.bool_),
            gather([row.ignore_eos for row in rows], np.bool_),
            gather([divmod(row.seed or 0, 2**32) for row in rows], np.uint32),
        )


class Sampled(NamedTuple):
    """Log-probabilities are the model's own, before any option changes them."""

    tokens: Int[Array, "*batch"]
    logprobs: Float[Array, "*batch"]
    top_logprobs: Float[Array, "*batch top"]
    top_tokens: Int[Array, "*batch top"]

    @classmethod
    def filled(cls, token: int, shape: tuple[int, ...], vocab_size: int) -> "Sampled":
        top = jnp.zeros((*shape, min(MAX_LOGPROBS, vocab_size)), jnp.float32)
        return cls(jnp.full(shape, token, jnp.int32), jnp.zeros(shape, jnp.float32), top, top.astype(jnp.int32))


class Filters(NamedTuple):
    """The part of `RowOptions` that shapes a distribution."""

    temperature: Float[Array, "batch 1"]
    top_k: Int[Array, "batch 1"]
    top_p: Float[Array, "batch 1"]
    min_p: Float[Array, "batch 1"]


class Candidates(NamedTuple):
    """The best continuations of each row, for a beam search."""

    tokens: Int[Array, "batch count"]
    scores: Float[Array, "batch count"]  # the log-probabilities, as the options change them
    logprobs: Float[Array, "batch count"]
    top_tokens: Int[Array, "batch top"]  # these two are as in `Sampled`
    top_logprobs: Float[Array, "batch top"]


@jax.named_scope("sample")
def sample_rows(
    logits: Float[Array, "batch vocab"],
    allowed: Bool[Array, " vocab"],
    seen: Bool[Array, "batch vocab"],
    positions: Int[Array, " batch"],
    options: RowOptions,
    mesh: Mesh,
    *,
    offsets: Float[Array, "batch vocab"] | None = None,
    fixed_loops: bool = False,
) -> Sampled:
    """A row's randomness depends on its seed and position alone, not on its slot or its neighbours.

    The vocabulary stays split over the devices: they exchange only sums, maxima and their own best few.
    """
    scores = _adjusted(logits, allowed, seen, options, offsets)
    bits = 4 if fixed_loops or mesh_axes(mesh.shape, "vocab", logits.shape[1]) else 1

    def noise() -> Float[Array, "batch vocab"]:
        return jax.vmap(partial(_noise, logits.shape[1]))(options.seed, positions)

    return scored(logits, draw(scores, options, noise, bits, fixed_loops), options.alternatives.any(), mesh)


def draw(
    scores: Float[Array, "batch vocab"],
    options: RowOptions | Filters,
    noise: Callable[[], Float[Array, "batch vocab"]],
    bits: int,
    fixed_loops: bool,
) -> Int[Array, " batch"]:
    """`noise` makes Gumbel noise, which a batch that is all greedy does without."""
    greedy = options.temperature == 0

    def drawn() -> Int[Array, " batch"]:
        return _best(jnp.where(greedy, scores, filtered(scores, options, bits, fixed_loops) + noise()))

    return lax.cond(greedy.all(), lambda: _best(scores), drawn)


def candidates(
    logits: Float[Array, "batch vocab"],
    allowed: Bool[Array, " vocab"],
    seen: Bool[Array, "batch vocab"],
    options: RowOptions,
    mesh: Mesh,
    offsets: Float[Array, "batch vocab"],
) -> Candidates:
    """As in transformers, a beam's penalties apply to its log-probabilities, which are not normalised again."""
    logprobs = jax.nn.log_softmax(logits)
    scores = _adjusted(logprobs, allowed, seen, options, offsets)
    scores, tokens = _top(scores, min(BEAM_CANDIDATES, logits.shape[1]), mesh)
    # Any token will do here. With a slice of `tokens`, XLA would sort the whole vocabulary to find them.
    own = scored(logits, jnp.zeros(len(logits), jnp.int32), options.alternatives.any(), mesh)
    return Candidates(tokens, scores, jnp.take_along_axis(logprobs, tokens, axis=1), own.top_tokens, own.top_logprobs)


def _adjusted(
    scores: Float[Array, "batch vocab"],
    allowed: Bool[Array, " vocab"],
    seen: Bool[Array, "batch vocab"],
    options: RowOptions,
    offsets: Float[Array, "batch vocab"] | None,
) -> Float[Array, "batch vocab"]:
    penalty = options.repetition_penalty
    scores = jnp.where(seen, jnp.where(scores > 0, scores / penalty, scores * penalty), scores)
    return jnp.where(allowed, scores if offsets is None else scores + offsets, -jnp.inf)


def scored(
    logits: Float[Array, "batch vocab"], tokens: Int[Array, " batch"], alternatives: Bool[Array, ""], mesh: Mesh
) -> Sampled:
    total, empty = jax.nn.logsumexp(logits, axis=-1), Sampled.filled(0, tokens.shape, logits.shape[1])
    count = empty.top_tokens.shape[1]
    top_logits, top_tokens = lax.cond(alternatives, lambda: _top(logits, count, mesh), lambda: empty[2:])
    chosen = jnp.where(tokens[:, None] == jnp.arange(logits.shape[1]), logits, 0).sum(axis=-1)
    return Sampled(
        tokens, jnp.where(jnp.isfinite(total), chosen - total, jnp.nan), top_logits - total[:, None], top_tokens
    )


def _best(scores: Float[Array, "batch vocab"]) -> Int[Array, " batch"]:
    """`argmax`, as two plain reductions, which a CPU vectorises."""
    ids = jnp.arange(scores.shape[1], dtype=jnp.int32)
    return jnp.where(scores == scores.max(axis=-1, keepdims=True), ids, ids[-1]).min(axis=-1)


def _noise(size: int, seed: UInt32[Array, " 2"], position: Int[Array, ""]) -> Float[Array, " vocab"]:
    key = jax.random.fold_in(jax.random.wrap_key_data(seed, impl="threefry2x32"), position)
    return jax.random.gumbel(key, (size,), jnp.float32)


def _top(
    logits: Float[Array, "batch vocab"], count: int, mesh: Mesh
) -> tuple[Float[Array, "batch count"], Int[Array, "batch count"]]:
    holders = mesh_axes(mesh.shape, "vocab", logits.shape[1])
    rows = mesh_axes(mesh.shape, "batch", len(logits)) or None

    def on_device(part: Array) -> tuple[Array, Array]:
        values, ids = lax.top_k(part, min(count, part.shape[1]))
        if not holders:
            return values, ids
        values, ids = lax.all_gather(
            (values, ids + lax.axis_index(holders) * part.shape[1]), holders, axis=1, tiled=True
        )
        values, order = lax.top_k(values, count)
        return values, jnp.take_along_axis(ids, order, axis=1)

    specs: Any = {"in_specs": PartitionSpec(rows, holders or None), "out_specs": PartitionSpec(rows)}
    return jax.shard_map(on_device, mesh=mesh, check_vma=False, **specs)(logits)


def filtered(
    scores: Float[Array, "batch vocab"], options: RowOptions | Filters, bits: int = 1, fixed_loops: bool = False
) -> Float[Array, "batch vocab"]:
    """Applies temperature, top-k, top-p and min-p, in transformers' order. Tokens that tie stay together."""
    gaps = jnp.abs(scores.max(axis=-1, keepdims=True) - scores) / jnp.maximum(options.temperature, 1e-30)
    nearest = partial(_nearest, bits=bits, fixed_loops=fixed_loops)
    kept = nearest(gaps, jnp.ones_like(gaps), options.top_k.astype(jnp.float32), options.top_k > 0)
    weights = jnp.where(kept, jnp.exp(-gaps), 0)
    kept &= nearest(gaps, weights, options.top_p * weights.sum(axis=-1, keepdims=True), options.top_p < 1)
    return jnp.where(kept & (weights >= options.min_p), -gaps, -jnp.inf)


def _nearest(
    gaps: Float[Array, "batch vocab"],
    weights: Float[Array, "batch vocab"],
    target: Float[Array, "batch 1"],
    enabled: Bool[Array, "batch 1"],
    bits: int,
    fixed_loops: bool,
) -> Bool[Array, "batch vocab"]:
    """The fewest tokens, by smallest gap, whose weights reach `target`.

    Sorting a vocabulary is slow on every platform. Non-negative floats order as their bits do, so sums find the exact
    threshold instead, `bits` bits in a round. More of them take more arithmetic, and fewer exchanges between devices.
    """
    ranks, digits = lax.bitcast_convert_type(gaps, jnp.uint32), jnp.arange(1, 2**bits, dtype=jnp.uint32)

    def settle_digit(step: Array, threshold: Array) -> Array:
        raised = threshold | (digits << jnp.uint32(32 - bits * (step + 1)))
        below = jnp.where(ranks[:, None] < raised[..., None], weights[:, None], 0).sum(axis=-1)
        return jnp.where(below < target, raised, threshold).max(axis=-1, keepdims=True)

    start = jnp.zeros_like(ranks.max(axis=-1, keepdims=True))  # so sharded as they are, on a mesh with explicit axes
    if fixed_loops:
        threshold = lax.fori_loop(0, 32 // bits, settle_digit, start, unroll=True)
    else:
        rounds = jnp.where(enabled.any(), 32 // bits, 0).astype(jnp.int32)
        threshold = lax.fori_loop(jnp.int32(0), rounds, settle_digit, start)
    return ~enabled | (ranks <= threshold)
