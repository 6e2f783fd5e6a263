"""Running the real decoder a layer at a time, so that any model fits any host."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from checkpoints_convert.leaves import Leaf
from jaxllm.checkpoints.fill import readers_of, with_derived, without_derived
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.packing import Read
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Source
from jaxllm.devices.sharding import build_mesh, sharding_for
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.choose import portable_backend
from jaxllm.kernels.ring import Ring, Span
from jaxllm.model.cache import allocate, cache_shapes
from jaxllm.model.context import Context
from jaxllm.model.decoder import Decoder, run_embedded
from jaxllm.spec import AttentionSpec, BlockSpec, ModelSpec, Segment
from jaxllm.spec.forms import Form
from jaxllm.spec.per_layer_input import PER_LAYER_TABLE
from jaxllm.spec.storage import Forms, Storage, places_in

Hidden = Float[np.ndarray, "batch time dim"]
# A quantized matrix is read only once it is known how the devices hold it.
Value = np.ndarray | tuple[Leaf, Form]
Values = dict[str, Value]
_HEAD_ROWS = 8192
_WIDE = np.dtype(np.float32)


class Inputs(NamedTuple):
    """All that one layer reads."""

    x: Hidden
    per_layer_input: Float[np.ndarray, "batch time width"] | None
    of_lender: Hidden | None  # the stream before the layer whose KV cache it shares


class Pass(NamedTuple):
    """A forward pass that has come some way."""

    ids: Int[np.ndarray, "batch time"]
    streams: Mapping[int, Hidden]  # before the next layer, and before each earlier one whose input is still needed

    @property
    def x(self) -> Hidden:
        return self.streams[max(self.streams)]


class Layerwise:
    def __init__(self, source: Source) -> None:
        self.spec, self.weights = source.description.spec, source.open_weights()
        self.plain = portable_backend(build_mesh({}, jax.local_devices()[:1]))
        self.storage = Storage(forms=source.merged_forms)
        self._leaves = leaves_by_path(source.description)
        self._per_layer_row = cache(lambda id_: self._read(self._leaves[PER_LAYER_TABLE], id_, id_ + 1)[0])

    def embed(self, ids: Int[np.ndarray, "batch time"]) -> Pass:
        table = np.concatenate([self._read(self._leaves["embedding"], id_, id_ + 1) for id_ in ids.ravel().tolist()])
        model = self._decoder(replace(self._alone(0), vocab_size=ids.size), {"embedding": table}, self.plain, _WIDE)
        return Pass(ids, {0: np.asarray(model.embed(jnp.arange(ids.size).reshape(ids.shape), _WIDE, cached=False))})

    def inputs(self, layer: int, so_far: Pass) -> Inputs:
        lender = self.spec.layers[layer].attention.shared_with
        per_layer_input = self._per_layer_input(layer, so_far) if self.spec.per_layer_embedding else None
        return Inputs(so_far.streams[layer], per_layer_input, None if lender is None else so_far.streams[lender])

    def advanced(self, so_far: Pass, layer: int, block: Decoder) -> Pass:
        """The pass after that layer, of which `block` is made."""
        needed = {0, *(stack.block.attention.shared_with for stack in self.spec.stacks)}
        kept = {before: x for before, x in so_far.streams.items() if before in needed}
        return Pass(so_far.ids, kept | {layer + 1: run_block(block, self.inputs(layer, so_far))})

    def head(self, x: Hidden) -> Float[np.ndarray, "batch time vocab"]:
        leaf, parts = self._leaves.get("head") or self._leaves["embedding"], []
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = self._read(leaf, start, min(start + _HEAD_ROWS, self.spec.vocab_size))
            values = {
                "embedding": rows,
                "final_norm.weight": self._read(self._leaves["final_norm.weight"], 0, self.spec.dim),
            }
            model = self._decoder(replace(self._alone(0), vocab_size=len(rows)), values, self.plain, _WIDE)
            parts.append(np.asarray(model.logits(jnp.asarray(x, _WIDE))))
        return np.concatenate(parts, axis=-1)

    def values(self, layer: int) -> Values:
        """Read as `load` reads them, from the stack that holds the layer."""
        dim = self.spec.dim
        values: Values = {"embedding": np.zeros((1, dim), _WIDE), "final_norm.weight": np.zeros(dim, _WIDE)}
        for place, own in enumerate(self._run_for(layer)):
            for name, leaf, at in self._within(own):
                form = self.storage.forms.get((own, name))
                values[f"blocks.{place}.{name}"] = (leaf.layer(at), form) if form else self._read(leaf, at, at + 1)
        return values

    def end_tensor_names(self, *, before_layers: bool) -> list[str]:
        """The tensors of one of the model's two ends."""
        ends = {path: leaf.tensors[0] for path, leaf in self._leaves.items() if not leaf.stacked}
        return [name for path, name in ends.items() if (path not in ("final_norm.weight", "head")) == before_layers]

    def tensor_names(self, layer: int) -> list[str]:
        names = (name for _, leaf, at in self._within(layer) for entry, name in leaf.entries() if entry[0] == at)
        return list(dict.fromkeys(names))

    def block(self, layer: int, values: Values, backend: Backend | None = None, dtype: DTypeLike = _WIDE) -> Decoder:
        return self._decoder(self._alone(layer), values, backend or self.plain, dtype)

    def _within(self, layer: int) -> Iterator[tuple[str, Leaf, int]]:
        place, entry = self.spec.place_of(layer)
        for path, leaf in self._leaves.items():
            if path.startswith(f"blocks.{place}."):
                yield path.split(".", 2)[2], leaf, entry

    def _run_for(self, layer: int) -> list[int]:
        """The layer, after the one whose KV cache it shares."""
        lender = self.spec.layers[layer].attention.shared_with
        return [layer] if lender is None else [lender, layer]

    def _alone(self, layer: int) -> ModelSpec:
        def renumbered(block: BlockSpec) -> BlockSpec:
            if isinstance(block.attention, AttentionSpec) and block.attention.shared_with is not None:
                return replace(block, attention=replace(block.attention, shared_with=0))
            return block

        period = tuple(renumbered(self.spec.layers[own]) for own in self._run_for(layer))
        return replace(
            self.spec, segments=(Segment(period, 1),), vocab_size=1, head_rows=None, per_layer_embedding=None
        )

    def _per_layer_input(self, layer: int, so_far: Pass) -> Float[np.ndarray, "batch time width"]:
        """Made by a model of one layer, which has that layer's share of the weights, and a row for each position."""
        ids, own = so_far.ids, self.spec.per_layer_embedding
        assert own
        start, stop = layer * own.width, (layer + 1) * own.width
        values = {PER_LAYER_TABLE: np.stack([self._per_layer_row(id_)[start:stop] for id_ in ids.ravel().tolist()])}
        for name, rows in (("projection", (start, stop)), ("norm.weight", (0, own.width))):
            values[f"per_layer_embedding.{name}"] = self._read(self._leaves[f"per_layer_embedding.{name}"], *rows)
        spec = replace(self._alone(0), vocab_size=ids.size, per_layer_embedding=own)
        embedding = self._decoder(spec, values, self.plain, _WIDE).per_layer_embedding
        positions, embedded = jnp.arange(ids.size).reshape(ids.shape), jnp.asarray(so_far.streams[0], _WIDE)
        return np.asarray(embedding(positions, embedded, self.plain, cached=False)[0])

    def _read(self, leaf: Leaf, start: int, stop: int) -> np.ndarray:
        with as_refusals("read the weights"):
            return self.weights.read_leaf(leaf, (slice(start, stop), *(slice(0, n) for n in leaf.shape[1:])), _WIDE)

    def _decoder(self, spec: ModelSpec, values: Mapping[str, Value], backend: Backend, dtype: DTypeLike) -> Decoder:
        forms = Forms({places_in(spec, path)[0]: x[1] for path, x in values.items() if isinstance(x, tuple)})
        model = Decoder(spec, backend, dtype, Storage(forms=forms))
        empties = ((path, empty) for path, empty in model.values().items() if path in values)
        with as_refusals("read the weights"):
            return model.with_values({path: self._placed(values[path], empty) for path, empty in empties})

    def _placed(self, value: Value, empty: Any) -> Any:
        if isinstance(value, tuple):
            readers = readers_of(self.weights, value[0], empty)
        else:
            readers = [lambda index: value[index].astype(empty.dtype, copy=False)]
        parts, structure = jax.tree.flatten(without_derived(empty))
        return with_derived(jax.tree.unflatten(structure, map(_read_onto_devices, readers, parts)), empty)


def run_block(block: Decoder, inputs: Inputs, widths: Sequence[int] = (), lengths: Sequence[int] = ()) -> Hidden:
    """Without a cache or, with `widths`, through one in chunks of those sizes. The last size repeats."""
    rows, time, _ = inputs.x.shape
    ends, outputs, start = np.array(lengths or [time] * rows, np.int32), [], 0
    rings = allocate(cache_shapes(block, rows, time).rings) if widths else []
    for width in itertools.chain(widths, itertools.repeat(widths[-1] if widths else time)):
        if start >= time:
            break
        chunk = jax.tree.map(partial(_positions, start=start, width=width, dtype=block.dtype), inputs)
        places = (np.arange(rows, dtype=np.int32), np.minimum(ends, start), np.clip(ends - start, 0, width))
        output, rings = _chunk(block, chunk, places, rings)
        outputs.append(np.asarray(output, _WIDE))
        start += width
    return np.concatenate(outputs, axis=1)[:, :time]


def _positions(x: Hidden, start: int, width: int, dtype: np.dtype) -> Hidden:
    own = x[:, start : start + width]
    return np.pad(own, ((0, 0), (0, width - own.shape[1]), (0, 0))).astype(dtype)


class _OnlyLending(nnx.Module):
    """Runs a layer for its keys and values alone. The stream goes on as `output`."""

    def __init__(self, block: nnx.Module, output: Float[Array, "batch time dim"]) -> None:
        self.block = block
        self.output = nnx.Variable(output[None])  # as a stack of one

    def __call__(self, x: Array, ring: Ring | None, context: Context) -> tuple[Array, Ring | None]:
        return self.output.get_value(), self.block(x, ring, context)[1]


@partial(jax.jit, donate_argnums=3)
def _chunk(block: Any, inputs: Any, places: tuple[Array, Array, Array], rings: list[Ring]) -> tuple[Array, list[Ring]]:
    x, per_layer_input, of_lender = inputs
    if of_lender is not None:
        block.blocks[0] = _OnlyLending(block.blocks[0], x)
        x = of_lender
    by_layer = None if per_layer_input is None else jnp.stack([per_layer_input] * len(block.blocks))
    hidden, rings, *_ = run_embedded(block, x, by_layer, Span(*places), rings)
    return jax.lax.with_sharding_constraint(hidden, sharding_for(block.backend.mesh)), rings


def _read_onto_devices(read: Read, empty: Any) -> Array:
    def read_shard(index: Any) -> np.ndarray:
        return read(tuple(slice(*part.indices(size)[:2]) for part, size in zip(index, empty.shape, strict=True)))

    return jax.make_array_from_callback(empty.shape, empty.sharding, read_shard)
