"""Running the real decoder a layer at a time, so that any model fits any host."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from checkpoints_convert.leaves import Leaf
from jaxllm.checkpoints.mapping import leaves_by_path
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Source
from jaxllm.devices.sharding import build_mesh, sharding_for
from jaxllm.kernels.backend import Backend
from jaxllm.kernels.choose import portable_backend
from jaxllm.kernels.ring import Ring, Span
from jaxllm.model.cache import allocate, cache_shapes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.spec import AttentionSpec, ModelSpec, Segment

Hidden = Float[np.ndarray, "batch time dim"]
Values = dict[str, np.ndarray]
_HEAD_ROWS = 8192
_WIDE = np.dtype(np.float32)


class Layerwise:
    def __init__(self, source: Source) -> None:
        self.spec, self.weights = source.description.spec, source.open_weights()
        self.plain = portable_backend(build_mesh({}, jax.local_devices()[:1]))
        self._leaves = leaves_by_path(source.description)

    def embed(self, ids: Int[np.ndarray, "batch time"]) -> Hidden:
        table = np.concatenate([self._read(self._leaves["embedding"], id_, id_ + 1) for id_ in ids.ravel().tolist()])
        model = self._decoder(replace(self._one_layer(0), vocab_size=ids.size), {"embedding": table}, self.plain, _WIDE)
        return np.asarray(model.embed(jnp.arange(ids.size).reshape(ids.shape), _WIDE, cached=False))

    def head(self, x: Hidden) -> Float[np.ndarray, "batch time vocab"]:
        leaf, parts = self._leaves.get("head") or self._leaves["embedding"], []
        for start in range(0, self.spec.vocab_size, _HEAD_ROWS):
            rows = self._read(leaf, start, min(start + _HEAD_ROWS, self.spec.vocab_size))
            values = {
                "embedding": rows,
                "final_norm.weight": self._read(self._leaves["final_norm.weight"], 0, self.spec.dim),
            }
            model = self._decoder(replace(self._one_layer(0), vocab_size=len(rows)), values, self.plain, _WIDE)
            parts.append(np.asarray(model.logits(jnp.asarray(x, _WIDE))))
        return np.concatenate(parts, axis=-1)

    def values(self, layer: int) -> Values:
        """Read as `load` reads them, from the stack that holds the layer."""
        ends = {"embedding": np.zeros((1, self.spec.dim), _WIDE), "final_norm.weight": np.zeros(self.spec.dim, _WIDE)}
        return ends | {f"blocks.0.{name}": self._read(leaf, at, at + 1) for name, leaf, at in self._within(layer)}

    def tensor_names(self, layer: int | None) -> list[str]:
        """The tensors of a layer, or of the model's two ends with the embedding first."""
        if layer is None:
            return [leaf.tensors[0] for leaf in self._leaves.values() if not leaf.stacked]
        names = (name for _, leaf, at in self._within(layer) for entry, name in leaf.entries() if entry[0] == at)
        return list(dict.fromkeys(names))

    def block(self, layer: int, values: Values, backend: Backend | None = None, dtype: DTypeLike = _WIDE) -> Decoder:
        return self._decoder(self._one_layer(layer), values, backend or self.plain, dtype)

    def _within(self, layer: int) -> Iterator[tuple[str, Leaf, int]]:
        place, entry = self.spec.place_of(layer)
        for path, leaf in self._leaves.items():
            if path.startswith(f"blocks.{place}."):
                yield path.split(".", 2)[2], leaf, entry

    def _one_layer(self, layer: int) -> ModelSpec:
        block = self.spec.layers[layer]
        if isinstance(block.attention, AttentionSpec):
            block = replace(block, attention=replace(block.attention, two_way=False))
        return replace(self.spec, segments=(Segment((block,), 1),), vocab_size=1, head_rows=None)

    def _read(self, leaf: Leaf, start: int, stop: int) -> np.ndarray:
        with as_refusals("read the weights"):
            return self.weights.read_leaf(leaf, (slice(start, stop), *(slice(0, n) for n in leaf.shape[1:])), _WIDE)

    @staticmethod
    def _decoder(spec: ModelSpec, values: Values, backend: Backend, dtype: DTypeLike) -> Decoder:
        model = Decoder(spec, backend, dtype)
        empties = ((path, empty) for path, empty in model.values().items() if path in values)
        return model.with_values({path: _placed(values[path], empty) for path, empty in empties})


def run_block(block: Decoder, x: Hidden, widths: Sequence[int] = (), lengths: Sequence[int] = ()) -> Hidden:
    """Without a cache or, with `widths`, through one in chunks of those sizes. The last size repeats."""
    rows, time, _ = x.shape
    ends, outputs, start = np.array(lengths or [time] * rows, np.int32), [], 0
    rings = allocate(cache_shapes(block, rows, time).rings) if widths else []
    for width in itertools.chain(widths, itertools.repeat(widths[-1] if widths else time)):
        if start >= time:
            break
        chunk = np.pad(x[:, start : start + width], ((0, 0), (0, max(start + width - time, 0)), (0, 0)))
        places = (np.arange(rows, dtype=np.int32), np.minimum(ends, start), np.clip(ends - start, 0, width))
        output, rings = _chunk(block, chunk.astype(block.dtype), places, rings)
        outputs.append(np.asarray(output, _WIDE))
        start += width
    return np.concatenate(outputs, axis=1)[:, :time]


@partial(jax.jit, donate_argnums=3)
def _chunk(block: Decoder, x: Array, places: tuple[Array, Array, Array], rings: list[Ring]) -> tuple[Array, list[Ring]]:
    zeros = jnp.zeros(x.shape[:2], jnp.int32)
    # x takes the embedding's place.
    hidden, rings, *_ = block.forward(zeros, Span(*places), rings, Pictures(x, zeros))
    return jax.lax.with_sharding_constraint(hidden, sharding_for(block.backend.mesh)), rings


def _placed(value: np.ndarray, empty: Any) -> Array:
    return jax.make_array_from_callback(
        empty.shape, empty.sharding, lambda at: value[at].astype(empty.dtype, copy=False)
    )
