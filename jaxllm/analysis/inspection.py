"""What `inspect` reports. Tensors are streamed, and one that is damaged is reported and passed over."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from checkpoints_convert.blocks import Index, blocks_of, contiguous_tiles
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.leaves import Entry, Leaf
from checkpoints_convert.mapping import FLOATS, Weights, places_of, tensor_shapes
from jaxllm.analysis.tensor_statistics import count_values, statistics
from jaxllm.checkpoints.mapping import PREFIX, leaves_by_path, tensor_mapping
from jaxllm.checkpoints.source import Source
from jaxllm.errors import JaxLLMError
from jaxllm.spec import split_path

Json = dict[str, Any]
SMALL_GAIN = 0.05
_BLOCK_VALUES = 2**22
_DAMAGE = (CheckpointError, OSError, ValueError)


class Inspection:
    def __init__(self, source: Source) -> None:
        self.fault, self._description = None, source.description
        try:
            self.weights = source.open_weights(with_tower=True)
        except JaxLLMError as error:
            self.fault, self.weights = str(error), source.open_weights(strict=False)
        self._leaves = leaves_by_path(source.description)
        self._is_published_quantized = bool(source.description.quantization and not source.adapter)
        tower = source.description.tower
        self._shapes = tensor_shapes([*self._leaves.values(), *(tensor_mapping(tower) if tower else ())])
        self.names = sorted({*self.weights.tensors, *self._shapes}, key=_natural)

    def tensors(self, advance: Callable[[int], object]) -> list[Json]:
        """A row for each tensor, with a row for each part of a fused one under "parts"."""
        places, found = places_of(list(self._leaves.values())), []
        for name in self.names:
            parts = places.get(name, [])
            layer = self._layer(*parts[0]) if parts else None
            row: Json = {"name": name, "layer": layer, "role": _role(parts[0][0]) if len(parts) == 1 else None}
            try:
                row |= self._tensor(name, parts)
            except _DAMAGE as error:
                row["error"] = str(error)
            found.append(row)
            advance(1)
        return found

    def gains(self) -> Json:
        """The effective gain, offset plus weight, of each norm by layer; and of each lane of the queries and keys."""
        norms: Json = defaultdict(list)
        lanes: dict[tuple[str, int], list[Any]] = defaultdict(list)
        for layer, block in enumerate(self._description.spec.layers):
            for path, spec in block.norms.items():
                if (weight := self._small(f"{path}.weight", layer)) is None:
                    continue
                gain = spec.offset + weight
                figures = {"mean": gain.mean(), "min": gain.min(), "max": gain.max()}
                norms[path].append({"layer": layer, "offset": spec.offset, **figures})
                if path in ("attention.query_norm", "attention.key_norm"):
                    lanes[path.removeprefix("attention.").removesuffix("_norm"), len(gain)].append((layer, gain))
        layers = (layer for layer, block in enumerate(self._description.spec.layers) if block.scaled)
        scalars = ((layer, self._small("scale", layer)) for layer in layers)
        return {
            "norm_gains": dict(norms),
            "rotary_gains": [_by_pair(of, rows) for (of, _), rows in lanes.items()],
            "layer_scalars": [{"layer": layer, "value": x.item()} for layer, x in scalars if x is not None],
        }

    def similarity(self, other: "Inspection", advance: Callable[[int], object]) -> list[Json]:
        """The cosine of each pair of like-named tensors."""
        found = []
        for name in sorted(self.weights.tensors.keys() | other.weights.tensors.keys(), key=_natural):
            try:
                shapes = [each._whole(name) for each in (self, other)]
                if shapes[0] != shapes[1]:
                    raise CheckpointError("the shapes differ")
                sums = np.zeros(3)
                for pair in zip(*(_blocks(each.weights, name, shapes[0]) for each in (self, other)), strict=True):
                    first, second = (block.astype(np.float64) for block in pair)
                    sums += (first @ second, first @ first, second @ second)
                if not (np.isfinite(sums).all() and sums[1:].all()):
                    raise CheckpointError("one of them is zero or not finite")
                found.append({"name": name, "cosine": sums[0] / math.sqrt(sums[1] * sums[2])})
            except _DAMAGE as error:
                found.append({"name": name, "cosine": None, "error": str(error)})
            advance(1)
        return found

    def _layer(self, leaf: Leaf, entry: Entry) -> int | None:
        place, _ = split_path(leaf.path.removeprefix(PREFIX))
        return None if place is None else self._description.spec.stacks[place].layers[entry[0]]

    def _tensor(self, name: str, parts: list[tuple[Leaf, Entry]]) -> Json:
        whole, info = self._whole(name), self.weights.tensors[name]
        if (wanted := self._shapes.get(name, info.shape)) != info.shape:
            raise CheckpointError(f"its shape is {list(info.shape)}, and config.json says {list(wanted)}")
        dtype, read_whole = FLOATS[info.dtype], partial(_blocks, self.weights, name, whole)
        row = {"dtype": self._form_name(name, parts) or info.dtype, "shape": info.shape}
        if len(parts) < 2:
            return row | statistics(count_values(read_whole), dtype, read_whole)
        readers = {_role(leaf): partial(_part_blocks, self.weights, leaf, entry, dtype) for leaf, entry in parts}
        counts = {role: count_values(read) for role, read in readers.items()}
        row |= statistics(np.sum(list(counts.values()), axis=0), dtype, read_whole)
        return row | {"parts": [{"role": role, **statistics(counts[role], dtype, readers[role])} for role in readers]}

    def _form_name(self, name: str, parts: list[tuple[Leaf, Entry]]) -> str | None:
        """Of a tensor that is stored quantized. Its shape and statistics are those of the dequantized one."""
        if not self._is_published_quantized:
            return None
        layout = self.weights.quantized.layout
        leaf, entry = parts[0] if parts else (None, ())
        scheme = layout.scheme(leaf.layer(entry[0])) if leaf and entry else layout.schemes.get(name)
        return scheme and scheme.form.name

    def _whole(self, name: str) -> Index:
        if (info := self.weights.tensors.get(name)) is None:
            raise CheckpointError("it is missing")
        if info.dtype not in FLOATS:
            raise CheckpointError(f"it is {info.dtype}, which is not read")
        return tuple(slice(0, size) for size in info.shape)

    def _small(self, path: str, layer: int) -> np.ndarray | None:
        """Nothing if it is damaged, which its own row says."""
        place, entry = self._description.spec.place_of(layer)
        name = self._leaves[f"blocks.{place}.{path}"].tensors[entry]
        try:
            value = self.weights.read_tensor(name, self._whole(name)).astype(np.float64)
        except _DAMAGE:
            return None
        return value if value.shape == self._shapes[name] and np.isfinite(value).all() else None


def residuals(source: Source, ids: list[int], advance: Callable[[int], object]) -> list[Json]:
    """The residual stream's RMS after the embedding and after each block, in float32 and a layer at a time."""
    from jaxllm.analysis.layerwise import Layerwise  # only this needs JAX

    model, found = Layerwise(source), []
    so_far = model.embed(np.array([ids]))
    for layer in range(-1, len(model.spec.layers)):
        if layer >= 0:
            so_far = model.advanced(so_far, layer, model.block(layer, model.values(layer)))
        rms = np.sqrt(np.square(so_far.x[0], dtype=np.float64).mean(axis=-1))
        figures = {"first": rms[0], "last": rms[-1], "mean": rms.mean()}
        found.append(
            {"after": "embedding" if layer < 0 else layer}
            | {k: v if np.isfinite(v) else None for k, v in figures.items()}
        )
        advance(layer >= 0)
    return found


def _blocks(weights: Weights, name: str, index: Index) -> Iterator[np.ndarray]:
    for _, own in blocks_of(index, _BLOCK_VALUES):
        yield np.ascontiguousarray(weights.read_tensor(name, own)).ravel()


def _part_blocks(weights: Weights, leaf: Leaf, entry: Entry, dtype: np.dtype) -> Iterator[np.ndarray]:
    for index in contiguous_tiles(leaf.part_shape, _BLOCK_VALUES):
        yield weights.read_entry(leaf, entry, index, dtype).ravel()


def _role(leaf: Leaf) -> str:
    """The parameter's path within its layer, or within the model if it is in none."""
    return split_path(leaf.path.removeprefix(PREFIX))[1]


def _by_pair(of: str, rows: list[tuple[int, np.ndarray]]) -> Json:
    """Lane j pairs with lane j + d/2, and pair 0 turns fastest."""
    pairs = np.stack([gain for _, gain in rows]).reshape(len(rows), 2, -1)
    return {
        "of": of,
        "head_dim": 2 * pairs.shape[2],
        "layers": [layer for layer, _ in rows],
        "gains": pairs.reshape(len(rows), -1).tolist(),
        "mean_by_pair": pairs.mean(axis=(0, 1)).tolist(),
        "small_by_pair": (np.abs(pairs) < SMALL_GAIN).sum(axis=(0, 1)).tolist(),
    }


def _natural(name: str) -> list[Any]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"([0-9]+)", name))]
