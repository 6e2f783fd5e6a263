"""Choosing tokens on the device. Options are arrays with an entry a row, so changing them compiles nothing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array, Bool, Float, Int, UInt32

from jaxllm.devices.mesh_rules import mesh_axes
from jaxllm.kernels import native
from jaxllm.kernels.backend import Backend
from jaxllm.requests.options import BEAM_CANDIDATES, MAX_LOGPROBS, SamplingOptions

PackedOptions = UInt32[Any, "batch fields"]
_FLOATS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


@dataclass(frozen=True)
class Vocabulary:
    size: int  # ids from here on are never sampled
    suppressed: frozenset[int] = frozenset()

    def restricted(self, scores: Float[Array, "batch vocab"]) -> Float[Array, "batch vocab"]:
        if self.size >= scores.shape[1] and not self.suppressed:
            return scores
        ids = jnp.arange(scores.shape[1])
        is_suppressed = (ids[:, None] == jnp.array(sorted(self.suppressed), jnp.int32)).any(axis=1)
        return jnp.where((ids < self.size) & ~is_suppressed, scores, -jnp.inf)


class RowOptions(NamedTuple):
    """Each is a number on the host, and an array of shape [batch, 1] on the device. The defaults are for padding."""

    temperature: Any = 0
    top_p: Any = 1
    min_p: Any = 0
    repetition_penalty: Any = 1
    presence_penalty: Any = 0
    frequency_penalty: Any = 0
    top_k: Any = 0
    alternatives: Any = 0  # how many of the likeliest ids are wanted
    seed_high: Any = 0
    seed_low: Any = 0
    position: Any = 0  # of the token to be sampled
    slot: Any = 2**31 - 1
    target: Any = 0  # the token to be scored

    @classmethod
    def of(cls, options: SamplingOptions) -> "RowOptions":
        floats = (getattr(options, name) for name in _FLOATS)
        return cls._make([*floats, options.top_k, options.logprobs or 0, *divmod(options.seed or 0, 2**32), 0, 0, 0])

    @staticmethod
    def packed(rows: Sequence[tuple | None]) -> PackedOptions:
        """One array, since each transfer to a device costs the host time."""
        padding = RowOptions()
        return np.array([row or padding for row in rows], _RECORD).view(np.uint32).reshape(len(rows), -1)

    @classmethod
    def unpacked(cls, packed: PackedOptions) -> "RowOptions":
        return cls._make(lax.bitcast_convert_type(packed[:, n, None], _RECORD[n]) for n in range(len(cls._fields)))


_RECORD = np.dtype([(x, "f4" if x in _FLOATS else "u4" if "seed" in x else "i4") for x in RowOptions._fields])


class Sampled(NamedTuple):
    """Log-probabilities are the model's own, before any option changes them."""

    tokens: Int[Array, " batch"]
    logprobs: Float[Array, " batch"]
    top_logprobs: Float[Array, "batch top"]
    top_tokens: Int[Array, "batch top"]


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


def sample(
    logits: Float[Array, "batch vocab"],
    scores: Float[Array, "batch vocab"],
    packed: PackedOptions,
    last_tokens: Int[Array, "groups slots"],
    *,
    vocabulary: Vocabulary,
    backend: Backend,
) -> tuple[Sampled, Int[Array, "groups slots"]]:
    """Draws from `scores`, which are the logits after any penalties. Each token is then the last of its row's slot.

    A row's randomness depends on its seed and position alone, not on its slot or its neighbours.
    The vocabulary stays split over the devices: they exchange only sums, maxima and their own best few.
    """
    options, size = RowOptions.unpacked(packed), logits.shape[1]
    bits = 4 if backend.fixed_loops or mesh_axes(backend.mesh.shape, "vocab", size) else 1

    def drawn(scores: Float[Array, "rows vocab"], options: RowOptions) -> Int[Array, " rows"]:
        seeds = jnp.hstack([options.seed_high, options.seed_low])
        noise = partial(jax.vmap(partial(_noise, size)), seeds, options.position[:, 0])
        return draw(scores, options, noise, bits, backend.fixed_loops)

    scores = vocabulary.restricted(scores)
    tokens = _row_by_row(drawn, scores, options) if backend.products == "native" else drawn(scores, options)
    keep = jax.vmap(lambda old, slots, new: old.at[slots].set(new, mode="drop"))
    last_tokens = keep(last_tokens, *(x.reshape(len(last_tokens), -1) for x in (options.slot, tokens)))
    return _scored(logits, tokens, options, backend), last_tokens


def score(logits: Float[Array, "batch vocab"], packed: PackedOptions, *, backend: Backend) -> Sampled:
    options = RowOptions.unpacked(packed)
    return _scored(logits, options.target[:, 0], options, backend)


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


def _row_by_row(
    drawn: Callable[..., Int[Array, " 1"]], scores: Float[Array, "batch vocab"], options: RowOptions
) -> Int[Array, " batch"]:
    """On a CPU, a row's arrays stay in its cache, and a greedy row or one of padding then costs next to nothing."""
    is_drawn = options.temperature[:, 0] != 0
    rows = jnp.nonzero(is_drawn, size=len(scores))[0]

    def draw_row(number: Array, tokens: Array) -> Array:
        own = jax.tree.map(lambda x: lax.dynamic_slice_in_dim(x, rows[number], 1), (scores, options))
        return tokens.at[rows[number]].set(drawn(*own)[0])

    # Without the condition, XLA would move a lone row's work out of a loop of no trips.
    draw_all = partial(lax.fori_loop, 0, is_drawn.sum(), draw_row)
    return lax.cond(is_drawn.any(), draw_all, lambda best: best, native.summary(scores)[0])


def candidates(
    logits: Float[Array, "batch vocab"], scores: Float[Array, "batch vocab"], options: RowOptions, backend: Backend
) -> Candidates:
    scores, tokens = _top(scores, min(BEAM_CANDIDATES, logits.shape[1]), backend.mesh)
    # Any token will do here. With a slice of `tokens`, XLA would sort the whole vocabulary to find them.
    own = _scored(logits, jnp.zeros(len(logits), jnp.int32), options, backend)
    logprobs = jnp.take_along_axis(jax.nn.log_softmax(logits), tokens, axis=1)
    return Candidates(tokens, scores, logprobs, own.top_tokens, own.top_logprobs)


def _scored(
    logits: Float[Array, "batch vocab"], tokens: Int[Array, " batch"], options: RowOptions, backend: Backend
) -> Sampled:
    is_native, shape = backend.products == "native", (len(logits), min(MAX_LOGPROBS, logits.shape[1]))
    best, total = native.summary(logits) if is_native else (None, jax.nn.logsumexp(logits, axis=-1))
    # A search for the best few costs as much as the head does, and scoring needs only the best.
    tops: list[Callable[[], tuple[Array, Array]]] = [
        lambda: (jnp.zeros(shape, jnp.float32), jnp.zeros(shape, jnp.int32)),
        lambda: (
            jnp.broadcast_to(logits.max(axis=-1)[:, None], shape),
            jnp.broadcast_to((_best(logits) if best is None else best)[:, None], shape),
        ),
        lambda: _top(logits, shape[1], backend.mesh),
    ]
    top_logits, top_tokens = lax.switch(options.alternatives.max(), tops)
    chosen = jnp.take_along_axis(logits, tokens[:, None], axis=1)[:, 0]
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
