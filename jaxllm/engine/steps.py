"""The engine's steps, as pure functions. All take the same first arguments, and give a result and the new state."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int, UInt8

from jaxllm.devices.mesh_rules import shard_count
from jaxllm.devices.page_layout import page_layout
from jaxllm.devices.sharding import constrain
from jaxllm.engine.sampling import Candidates, RowOptions, Sampled, candidates, sample_rows, scored
from jaxllm.functional import last_position, run_chunk
from jaxllm.kernels.ring import PageTable, Ring, Span, with_pages_copied
from jaxllm.model.decoder import Decoder, Pictures

NO_TOKEN = -1  # as an input, the slot's last sample, which the host has not seen yet; as a result, none
_SCORED_AT_ONCE = 128  # positions, of all the rows on a device
Tables = list[PageTable]  # by the kind of page


@dataclass(frozen=True)
class Vocabulary:
    size: int  # ids from here on are never sampled
    suppressed: frozenset[int] = frozenset()
    stop: frozenset[int] = frozenset()


class Slots(NamedTuple):
    rings: list[Ring]  # the pools of pages
    seen: Bool[Array, "slots vocab"]  # for the repetition penalty
    last_tokens: Int[Array, " slots"]


def prefill(
    model: Decoder,
    _: Vocabulary,
    state: Slots,
    span: Span,
    __: RowOptions,
    tables: Tables,
    tokens: Int[Array, "rows width"],
    pictures: Pictures | None = None,
) -> tuple[tuple[Float[Array, "rows 1 dim"], Float[Array, "rows width dim"]], Slots]:
    hidden, rings = run_chunk(model, state.rings, tokens, span, pictures, tables)
    return (last_position(hidden, span), hidden), state._replace(rings=rings)


def score(
    model: Decoder,
    _: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    hidden: Float[Array, "rows width dim"],
    targets: Int[Array, "rows width"],
) -> tuple[Sampled, Slots]:
    """The log-probability of each target, a few positions at a time, so that the logits never exist whole."""
    (rows, width), mesh = targets.shape, model.backend.mesh
    halvings = (rows // shard_count(mesh.shape, "batch", rows) - 1).bit_length()
    size = math.gcd(width, max(_SCORED_AT_ONCE >> halvings, 1))
    hidden = constrain(hidden, mesh, "batch", None, None)

    def add(index: Array, results: Sampled) -> Sampled:
        own, wanted = (lax.dynamic_slice_in_dim(x, index * size, size, axis=1) for x in (hidden, targets))
        part = scored(
            model.logits(own, fast=True).reshape(rows * size, -1), wanted.ravel(), options.alternatives.any(), mesh
        )

        def put(whole: Array, new: Array) -> Array:
            return lax.dynamic_update_slice_in_dim(whole, new.reshape(rows, size, *new.shape[1:]), index * size, axis=1)

        return jax.tree.map(put, results, part)

    empty = Sampled.filled(NO_TOKEN, targets.shape, model.spec.vocab_size)
    return lax.fori_loop(0, -(-span.lengths.max() // size), add, empty), state


def copy_pages(
    model: Decoder, _: Vocabulary, state: Slots, __: Span, ___: RowOptions, moves: Int[Array, "groups pools count 2"]
) -> tuple[None, Slots]:
    rings, arrays = list[Ring](), page_layout(model.spec).arrays
    for pool in range(moves.shape[1]):
        own = [ring for ring, number in zip(state.rings, arrays, strict=True) if number == pool]
        rings += with_pages_copied(own, moves[:, pool], model.backend)
    return None, state._replace(rings=rings)


def fork(
    _: Decoder, __: Vocabulary, state: Slots, ___: Span, ____: RowOptions, moves: Int[Array, "1 count 2"]
) -> tuple[None, Slots]:
    """The second slot of each pair has then seen what the first has. Padding aims past the slots."""
    sources, targets = moves[0].T
    return None, state._replace(seen=state.seen.at[targets].set(state.seen[sources], mode="drop"))


def first_token(
    model: Decoder,
    vocabulary: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    hidden: Float[Array, "rows 1 dim"],
    in_prompt: Bool[Array, "rows vocab"],
) -> tuple[Sampled, Slots]:
    """Samples after a prompt's last chunk."""
    active = span.lengths > 0
    state = state._replace(seen=state.seen.at[_only(state, span, active)].set(in_prompt, mode="drop"))
    sampled = _sample(model, vocabulary, hidden, in_prompt[:, None], span.starts + span.lengths, options)
    return _keep(state, span, sampled, active[:, None])


def decode(
    model: Decoder,
    vocabulary: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    tables: Tables,
    tokens: Int[Array, "rows steps"],
) -> tuple[Sampled, Slots]:
    """`span.lengths` steps of each row, from the first of its `tokens`. A row rests once it samples a stop id."""

    def active(step: Array, state: Slots) -> Bool[Array, " rows"]:
        stopped = _among(state.last_tokens[span.rows], vocabulary.stop) & ~options.ignore_eos[:, 0]
        return (step < span.lengths) & ~stopped

    def one(step: Array, state: Slots) -> tuple[Sampled, Slots]:
        running, fed = active(step, state), state.last_tokens[span.rows, None]
        own = span._replace(starts=span.starts + step, lengths=running.astype(jnp.int32))
        hidden, rings = run_chunk(model, state.rings, fed, own, tables=tables)
        state = _see(state._replace(rings=rings), span, fed, running[:, None])
        sampled = _sample(model, vocabulary, hidden, state.seen[span.rows, None], own.starts + 1, options)
        return _keep(state, span, sampled, running[:, None])

    def advance(carry: tuple[Array, Sampled, Slots]) -> tuple[Array, Sampled, Slots]:
        step, results, state = carry
        sampled, state = one(step, state)
        return step + 1, jax.tree.map(lambda all_, new: all_.at[:, step].set(new[:, 0]), results, sampled), state

    given = _only(state, span, tokens[:, 0] != NO_TOKEN)
    state = state._replace(last_tokens=state.last_tokens.at[given].set(tokens[:, 0], mode="drop"))
    start = (jnp.int32(0), Sampled.filled(NO_TOKEN, tokens.shape, model.spec.vocab_size), state)
    if model.backend.fixed_loops:
        return lax.fori_loop(0, tokens.shape[1], lambda _, carry: advance(carry), start)[1:]
    return lax.while_loop(lambda carry: active(carry[0], carry[2]).any(), advance, start)[1:]


def verify(
    model: Decoder,
    vocabulary: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    tables: Tables,
    tokens: Int[Array, "rows width"],
) -> tuple[Sampled, Slots]:
    """Feeds a row's last token and guesses at the next ones, and keeps the samples up to the first wrong guess.

    Each position draws with the randomness that plain decoding would use there. So a guess decides only how far a
    step gets, never what is sampled. The keys of wrong guesses stay in their page, past the end, where none looks.
    """
    hidden, rings = run_chunk(model, state.rings, tokens, span, tables=tables)
    fed = (tokens[..., None] == jnp.arange(model.spec.vocab_size)).cumsum(axis=1) > 0
    sampled = _sample(model, vocabulary, hidden, state.seen[span.rows, None] | fed, span.starts + 1, options)
    wrong = jnp.pad(sampled.tokens[:, :-1] != tokens[:, 1:], ((0, 0), (1, 0))).cumsum(axis=1) > 0
    kept = ~wrong & (jnp.arange(tokens.shape[1]) < span.lengths[:, None])
    return _keep(_see(state._replace(rings=rings), span, tokens, kept), span, sampled, kept)


def feed(
    model: Decoder,
    _: Vocabulary,
    state: Slots,
    span: Span,
    __: RowOptions,
    tables: Tables,
    tokens: Int[Array, "rows 1"],
) -> tuple[Float[Array, "rows 1 dim"], Slots]:
    """The first half of a steered step. While it runs, the host works out what `choose` or `rank` is to be given."""
    fed = jnp.where(tokens == NO_TOKEN, state.last_tokens[span.rows, None], tokens)
    hidden, rings = run_chunk(model, state.rings, fed, span, tables=tables)
    return hidden, _see(state._replace(rings=rings), span, fed, span.lengths[:, None] > 0)


def offset(
    _: Decoder,
    __: Vocabulary,
    state: Slots,
    ___: Span,
    ____: RowOptions,
    ids: Int[Array, "rows count"],
    values: Float[Array, "rows count"],
    offsets: Float[Array, "rows vocab"],
) -> tuple[Float[Array, "rows vocab"], Slots]:
    """Sets a few of the offsets, so that the host never sends them all. Padding aims past the vocabulary."""
    return offsets.at[jnp.arange(len(ids))[:, None], ids].set(values, mode="drop"), state


def choose(
    model: Decoder,
    vocabulary: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    hidden: Float[Array, "rows 1 dim"],
    mask: UInt8[Array, "rows bytes"],
    offsets: Float[Array, "rows vocab"],
) -> tuple[Sampled, Slots]:
    seen = state.seen[span.rows, None]
    sampled = _sample(model, vocabulary, hidden, seen, span.starts + 1, options, _masked(offsets, mask))
    return _keep(state, span, sampled, span.lengths[:, None] > 0)


def rank(
    model: Decoder,
    vocabulary: Vocabulary,
    state: Slots,
    span: Span,
    options: RowOptions,
    hidden: Float[Array, "rows 1 dim"],
    mask: UInt8[Array, "rows bytes"],
    offsets: Float[Array, "rows vocab"],
) -> tuple[Candidates, Slots]:
    logits = model.logits(hidden, fast=True)[:, 0]
    allowed, seen = _allowed(vocabulary, logits.shape[1]), state.seen[span.rows]
    return candidates(logits, allowed, seen, options, model.backend.mesh, _masked(offsets, mask)), state


def _masked(offsets: Float[Array, "rows vocab"], mask: UInt8[Array, "rows bytes"]) -> Float[Array, "rows vocab"]:
    return jnp.where(jnp.unpackbits(mask, axis=1, count=offsets.shape[1], bitorder="little"), offsets, -jnp.inf)


def _allowed(vocabulary: Vocabulary, size: int) -> Bool[Array, " vocab"]:
    ids = jnp.arange(size)
    return (ids < vocabulary.size) & ~_among(ids, vocabulary.suppressed)


def _sample(
    model: Decoder,
    vocabulary: Vocabulary,
    hidden: Float[Array, "rows time dim"],
    seen: Bool[Array, "rows time vocab"],
    first_positions: Int[Array, " rows"],
    options: RowOptions,
    offsets: Float[Array, "rows vocab"] | None = None,
) -> Sampled:
    rows, time, size = seen.shape
    sampled = sample_rows(
        model.logits(hidden, fast=True).reshape(-1, size),
        _allowed(vocabulary, size),
        seen.reshape(-1, size),
        (first_positions[:, None] + jnp.arange(time)).ravel(),
        jax.tree.map(lambda x: jnp.repeat(x, time, axis=0), options),
        model.backend.mesh,
        offsets=offsets,
        fixed_loops=model.backend.fixed_loops,
    )
    return jax.tree.map(lambda x: x.reshape(rows, time, *x.shape[1:]), sampled)


def _keep(state: Slots, span: Span, sampled: Sampled, kept: Bool[Array, "rows time"]) -> tuple[Sampled, Slots]:
    last = jnp.take_along_axis(sampled.tokens, kept.sum(axis=1, keepdims=True) - 1, axis=1)[:, 0]
    last_tokens = state.last_tokens.at[_only(state, span, kept[:, 0])].set(last, mode="drop")
    return sampled._replace(tokens=jnp.where(kept, sampled.tokens, NO_TOKEN)), state._replace(last_tokens=last_tokens)


def _see(state: Slots, span: Span, tokens: Int[Array, "rows time"], real: Bool[Array, "rows time"]) -> Slots:
    columns = jnp.where(real, tokens, state.seen.shape[1])
    return state._replace(seen=state.seen.at[span.rows[:, None], columns].set(True, mode="drop"))


def _only(state: Slots, span: Span, chosen: Bool[Array, " rows"]) -> Int[Array, " rows"]:
    """The chosen rows' slots. The others aim past the end, so that a scatter drops them."""
    return jnp.where(chosen, span.rows, len(state.last_tokens))


def _among(ids: Int[Array, " count"], listed: frozenset[int]) -> Bool[Array, " count"]:
    return (ids[:, None] == jnp.array(sorted(listed), jnp.int32)).any(axis=1)
