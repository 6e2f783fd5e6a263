"""How the tensors of a safetensors checkpoint become the leaves of a tree, and back."""

import re
from collections.abc import Mapping, Set
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np

from checkpoints_convert.blocks import Index, Shape, aligned_empty, index_shape, relative_to
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.leaves import Entry, Leaf, TensorInfo

FLOATS: dict[str, np.dtype] = {
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F16": np.dtype(np.float16),
    "F32": np.dtype(np.float32),
}
# The others are parts of quantized matrices, and mean nothing alone.
DTYPES = FLOATS | {
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "U8": np.dtype(np.uint8),
    "I8": np.dtype(np.int8),
    "I32": np.dtype(np.int32),
    "I64": np.dtype(np.int64),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Weights:
    """A checkpoint in either format, which reads as tensors and as leaves.

    A subclass overrides the one reader that its format stores, and gets the other from the mapping.
    """

    quantized: Any = None  # what its tensors are made of, if some are dequantized as they are read

    def __init__(
        self, leaves: list[Leaf], carried: str, tensors: dict[str, TensorInfo], where: object, *, strict: bool = True
    ) -> None:
        """Accounts for every tensor: it feeds `leaves`, or matches the pattern `carried`, or is refused.

        If not `strict`, a damaged checkpoint opens, and only reading a damaged tensor fails.
        """
        self.tensors, self._mapped = tensors, leaves
        expected = tensor_shapes(leaves)
        unmapped = [name for name in tensors if name not in expected]
        if strict:
            _check(tensors, expected, [name for name in unmapped if not re.fullmatch(carried, name)], where)
        self.leaves = leaves + [Leaf(f"carried.{name}", tensors[name].shape, (name,)) for name in unmapped]

    def dtype(self, leaf: Leaf) -> np.dtype:
        """Layers stored in different dtypes are stacked in float32, which holds each of them exactly."""
        stored = {self.tensors[name].dtype for name in leaf.tensors}
        return DTYPES[stored.pop() if len(stored) == 1 else "F32"]

    def check(self, leaves: list[Leaf], where: object) -> None:
        """That more leaves can be read from the carried tensors."""
        _check(self.tensors, tensor_shapes(leaves), [], where)

    def only(self, names: Set[str]) -> "Weights":
        """Some of the carried tensors, as a checkpoint of their own."""
        return _Derived(self, [], {name: info for name, info in self.tensors.items() if name in names})

    def without(self, carried: str) -> "Weights":
        return _Derived(self, self._mapped, {name: info for name, info in self.tensors.items() if name != carried})

    def mapped_as(self, leaves: list[Leaf], where: object, renamed: Mapping[str, str]) -> "Weights":
        """The same tensors feeding other leaves, some under new names."""
        tensors = {renamed.get(name, name): info for name, info in self.tensors.items()}
        return _Derived(self, leaves, tensors, where, {new: old for old, new in renamed.items()})

    def recast(self, dtype: str, wide: tuple[str, ...] = ()) -> "Weights":
        """A tensor whose name ends in one of `wide` becomes float32 instead."""
        tensors = {name: x._replace(dtype="F32" if name.endswith(wide) else dtype) for name, x in self.tensors.items()}
        recast = _Derived(self, self._mapped, tensors)
        recast.quantized = None
        return recast

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        result = aligned_empty(index_shape(index), dtype)
        stacked, covering = index[: leaf.stacked], leaf.view.covering(index[leaf.stacked :])
        for place in np.ndindex(index_shape(stacked)):
            entry = tuple(part.start + offset for part, offset in zip(stacked, place, strict=True))
            result[place] = leaf.view.picked(self.read_tensor(leaf.tensor_at(entry), covering))
        return result

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        dtype = DTYPES[self.tensors[name].dtype]
        result = np.empty(index_shape(index), dtype)
        for leaf, entry in self._places[name]:
            if (part := leaf.view.within(index, leaf.part_shape)) is None:
                continue
            values = self.read_entry(leaf, entry, part, dtype)
            if values.size == result.size and not leaf.view.transposed:  # which spares a copy
                return values
            covering = result[relative_to(leaf.view.covering(part), index)]
            leaf.view.picked(covering)[...] = values
        return result

    def read_entry(self, leaf: Leaf, entry: Entry, index: Index, dtype: np.dtype) -> np.ndarray:
        """A block of what one tensor gives a leaf."""
        leading = tuple(slice(number, number + 1) for number in entry)
        return self.read_leaf(leaf, leading + index, dtype).reshape(index_shape(index))

    @cached_property
    def _places(self) -> dict[str, list[tuple[Leaf, Entry]]]:
        return places_of(self.leaves)


class _Derived(Weights):
    def __init__(
        self,
        base: Weights,
        leaves: list[Leaf],
        tensors: dict[str, TensorInfo],
        where: object = "The checkpoint",
        names_in_base: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(leaves, ".*", tensors, where)
        self._base, self._names_in_base = base, names_in_base or {}
        self.quantized = base.quantized

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        stored = self._base.read_tensor(self._names_in_base.get(name, name), index)
        dtype = DTYPES[self.tensors[name].dtype]
        if stored.dtype == dtype:
            return stored
        with np.errstate(over="ignore"):
            values = stored.astype(dtype)
        if (lost := np.isinf(values)).any() and (lost := lost & np.isfinite(stored)).any():
            raise CheckpointError(
                f"Tensor {name} holds {float(stored[lost][0]):g}, which is infinity in {dtype}. Choose another dtype."
            )
        return values


def places_of(leaves: list[Leaf]) -> dict[str, list[tuple[Leaf, Entry]]]:
    """The leaves that each tensor feeds, and its entry in each."""
    places: dict[str, list[tuple[Leaf, Entry]]] = {}
    for leaf in leaves:
        for entry, name in leaf.entries():
            places.setdefault(name, []).append((leaf, entry))
    return places


def tensor_shapes(leaves: list[Leaf]) -> dict[str, Shape]:
    shapes = {}
    for leaf in sorted(leaves, key=lambda leaf: leaf.view.start):  # so that a fused tensor's last part decides
        shapes.update(dict.fromkeys(leaf.tensors, leaf.view.least_shape(leaf.part_shape)))
    return shapes


def check_dtypes(tensors: dict[str, TensorInfo], leaves: list[Leaf], where: object) -> None:
    """A carried tensor may also have any dtype that some leaf asks for."""
    wanted = {name: leaf.dtypes for leaf in leaves for name in leaf.tensors}
    of_parts = {dtype for leaf in leaves for dtype in leaf.dtypes}
    for name, info in tensors.items():
        if wanted.get(name) and info.dtype not in wanted[name]:
            raise CheckpointError(
                f"{where}: tensor {name} is {info.dtype}, and the quantization_config of config.json makes it "
                f"{wanted[name][0]}. If the weights were dequantized, delete their scales and that key."
            )
        if info.dtype not in FLOATS and info.dtype not in wanted.get(name, of_parts):
            raise CheckpointError(
                f"{where}: tensor {name} is {info.dtype}, and only {', '.join(FLOATS)} are read. "
                "A quantized matrix needs its scales, and its config.json needs the quantization_config that says so."
            )


def _check(tensors: dict[str, TensorInfo], expected: dict[str, Shape], extra: list[str], where: object) -> None:
    faults = []
    if missing := expected.keys() - tensors.keys():
        faults.append(f"missing tensors: {some_of(missing)}")
    if extra:
        faults.append(f"unexpected tensors: {some_of(extra)}")
    if wrong := [name for name, shape in expected.items() if name in tensors and tensors[name].shape != shape]:
        shapes = (f"{name} is {list(tensors[name].shape)}, not {list(expected[name])}" for name in wrong)
        faults.append(f"wrong shapes: {some_of(shapes)}")
    if faults:
        raise CheckpointError(f"{where} does not match its config.json: {'; '.join(faults)}.")
