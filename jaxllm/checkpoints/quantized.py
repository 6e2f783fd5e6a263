"""A quantized checkpoint, seen in two ways: as the plain tensors that it stands for, and as it is stored."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from checkpoints_convert.blocks import Index, index_shape
from checkpoints_convert.errors import CheckpointError
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import DTYPE_NAMES, FLOATS, Weights, tensor_shapes
from jaxllm.checkpoints.layout import Layout
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.packing import Read, is_shared_out, parts_for
from jaxllm.checkpoints.quantized_matrix import Grid, Matrix, quantized_as_read
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Description
from jaxllm.spec.forms import Block, Form


@dataclass(frozen=True)
class QuantizedTensors:
    """The tensors behind a checkpoint's quantized matrices. It is the `quantized` of their plain view."""

    tensors: Weights
    layout: Layout
    changed: frozenset[str] = frozenset()  # the plain tensors that these no longer stand for

    def without(self, changed: Iterable[str]) -> "QuantizedTensors":
        return replace(self, changed=self.changed.union(changed))

    def holds(self, leaf: Leaf) -> bool:
        return self.changed.isdisjoint(leaf.tensors) and self.layout.scheme(leaf) is not None

    def matrix(self, leaf: Leaf) -> Matrix:
        """Of a leaf whose layers have one scheme."""
        scheme, leaves = self.layout.scheme(leaf), self.layout.parts(leaf)
        assert scheme

        def read(name: str, index: Index) -> np.ndarray:
            own = leaves[name]
            dtype = self.tensors.dtype(own)
            array = parts_for(scheme)[name].packing.unpack(lambda at: self.tensors.read_leaf(own, at, dtype), index)
            return _held_as(array, np.dtype(scheme.form.dtypes[name]))

        grids = {}
        for name in scheme.form.dtypes:
            first_row = 0 if is_shared_out(scheme, name) else self.layout.source(leaf).view.start
            grids[name] = Grid(partial(read, name), scheme.form.block_of(name), first_row)
        return Matrix(scheme.form, grids)

    def by_scheme(self, read: Callable[[Leaf, Index], np.ndarray], leaf: Leaf, index: Index) -> np.ndarray:
        """Has `read` take a layer at a time, if the layers' schemes differ."""
        if self.layout.is_uniform(leaf):
            return read(leaf, index)
        layers = range(index[0].start, index[0].stop)
        return np.concatenate([read(leaf.layer(at), (slice(0, 1), *index[1:])) for at in layers])


def part_readers(weights: Weights, leaf: Leaf, form: Form, blocks: Mapping[str, Block]) -> list[Read]:
    """Functions that read a quantized leaf's arrays, in those blocks. One that is not stored so takes `form`."""
    stored: QuantizedTensors | None = weights.quantized
    if not (stored and stored.holds(leaf)):
        matrix = quantized_as_read(weights, leaf, form)
        return [partial(matrix.parts[name].in_blocks, block) for name, block in blocks.items()]

    def read(name: str, layers: Leaf, index: Index) -> np.ndarray:
        return stored.matrix(layers).parts[name].in_blocks(blocks[name], index)

    return [partial(stored.by_scheme, partial(read, name), leaf) for name in blocks]


class Dequantized(Weights):
    """It reads like a checkpoint that is not quantized, in dtypes that round nothing."""

    def __init__(
        self, stored: Weights, layout: Layout, description: Description, where: object, *, strict: bool = True
    ) -> None:
        self._stored, leaves = QuantizedTensors(stored, layout), tensor_mapping(description)
        carried = list(_carried_leaves(stored, layout))
        plain_shapes = tensor_shapes(leaves + carried)
        stored_shapes = tensor_shapes(layout.leaves + [x for leaf in carried for x in layout.parts(leaf).values()])
        dtypes: dict[str, set[str]] = defaultdict(set)
        used: set[str] = set()
        for leaf in (layer for stack in layout.model_leaves + carried for layer in stack.layers):
            scheme, parts = layout.scheme(leaf), layout.parts(leaf).values()
            if not all(_fits(stored.tensors.get(x), part, stored_shapes[x]) for part in parts for x in part.tensors):
                continue  # only a carried matrix or a damaged checkpoint gets here
            names = [name for part in parts for name in part.tensors]
            used.update(names)
            own_dtypes = {scheme.form.exact_dtype} if scheme else {stored.tensors[name].dtype for name in names}
            for name in leaf.tensors:
                dtypes[name] |= own_dtypes
        # The parts of a fused tensor may differ.
        tensors = {
            name: TensorInfo(x.pop() if len(x) == 1 else "F32", plain_shapes[name]) for name, x in dtypes.items()
        }
        others = {name: info for name, info in stored.tensors.items() if name not in used}
        for name, info in others.items():
            if strict and info.dtype not in FLOATS:
                raise CheckpointError(f"{where}: tensor {name} is {info.dtype}, and has no scales that fit it.")
        super().__init__(leaves, description.carried, others | tensors, where, strict=strict)
        self._as_they_are = others.keys() | (stored.tensors.keys() - layout.schemes.keys())
        self.quantized = self._stored

    def read_tensor(self, name: str, index: Index) -> np.ndarray:
        if name in self._as_they_are:
            return self._stored.tensors.read_tensor(name, index)
        return super().read_tensor(name, index)

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        def read(layers: Leaf, own: Index) -> np.ndarray:
            if self._stored.layout.scheme(layers):
                return self._stored.matrix(layers).dequantized(own, dtype)
            return self._stored.tensors.read_leaf(self._stored.layout.source(layers), own, dtype)

        return self._stored.by_scheme(read, leaf, index)


class Packed(Weights):
    """Matrices as the tensors that `layout` has for them. `source` has the dtypes, and what only travels along."""

    def __init__(self, matrices: Mapping[Leaf, Matrix], layout: Layout, source: Weights | None = None) -> None:
        self._matrices, self._layout, self._source = matrices, layout, source
        self._owners = {part: (leaf, name) for leaf in matrices for name, part in layout.parts(leaf).items()}
        self._sharers = defaultdict(list)  # of a fused matrix, in the order of their rows
        for leaf in sorted(matrices, key=lambda leaf: leaf.view.start):
            self._sharers[layout.source(leaf).tensors[0]].append(leaf)
        shapes, tensors = tensor_shapes(list(self._owners)), dict[str, TensorInfo]()
        for part, (leaf, name) in self._owners.items():
            held = np.dtype(matrices[leaf].form.dtypes.get(name, "float32"))
            dtype = part.dtypes[0] if part.dtypes else DTYPE_NAMES[held]
            tensors |= {tensor: TensorInfo(dtype, shapes[tensor]) for tensor in part.tensors}
        self._own_tensors = tensors.keys()
        super().__init__(list(self._owners), ".*", tensors | (source.tensors if source else {}), "The model")

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self._owners:
            if leaf.tensors[0] in self._own_tensors:  # stacked another way
                return super().read_leaf(leaf, index, dtype)
            assert self._source
            return self._source.read_leaf(leaf, index, dtype)
        owner, name = self._owners[leaf]
        scheme = self._layout.scheme(owner)
        assert scheme
        if (part := parts_for(scheme)[name]).size:
            return self._travelling(owner, name, index, dtype)
        block = scheme.form.block_of(name)
        if is_shared_out(scheme, name):
            read = partial(self._matrices[owner].parts[name].in_blocks, block)
        else:
            read = partial(self._fused, owner, name, block)
        array = part.packing.pack(read, index)
        result = array.view(dtype) if array.itemsize == 1 else array.astype(dtype, copy=False)
        if result.itemsize < array.itemsize and not np.array_equal(result, array):
            raise _edited(leaf)
        return result

    def _fused(self, leaf: Leaf, name: str, block: Block, index: Index) -> np.ndarray:
        """A part of an array that is stored for all the rows of the leaf's tensors together."""
        *stack, rows, columns = index
        shares = []
        for sharer in self._sharers[self._layout.source(leaf).tensors[0]]:
            own = (*stack, slice(0, sharer.shape[-2]), columns)
            shares.append(self._matrices[sharer].parts[name].in_blocks((1, block[1]), own))
        by_row = np.concatenate(shares, axis=-2)
        blocks = by_row[..., :: block[0], :]
        if not np.array_equal(blocks.take(np.arange(by_row.shape[-2]) // block[0], axis=-2), by_row, equal_nan=True):
            raise _edited(leaf)
        return blocks[..., rows, :]

    def _travelling(self, leaf: Leaf, name: str, index: Index, dtype: np.dtype) -> np.ndarray:
        if self._source:
            return self._source.read_leaf(self._layout.parts(leaf)[name], index, dtype)
        uncalibrated = [0 if name == "input_zero_point" else 1]
        vector = np.array(self._layout.matrix_shape(leaf)[-2:] if name == "shape" else uncalibrated, dtype)
        return np.broadcast_to(vector[index[-1]], index_shape(index))


class AsStored(Weights):
    """`plain`, with the tensors of each quantized matrix in its place. The others may have been changed."""

    def __init__(self, plain: Weights, stored: QuantizedTensors) -> None:
        layout = stored.layout
        self._readers: dict[Leaf, tuple[Weights, Leaf]] = {}
        shapes, tensors = tensor_shapes(layout.leaves), {}
        for leaf in layout.model_leaves:
            for name, part in layout.parts(leaf).items():
                reader, _ = self._readers[part] = (stored.tensors, part) if name else (plain, leaf)
                for entry, tensor in part.entries():
                    named = tensor if name else leaf.tensor_at(entry[: leaf.stacked])
                    tensors[tensor] = TensorInfo(reader.tensors[named].dtype, shapes[tensor])
        mapped, carriers = tensor_shapes(layout.model_leaves), dict[str, Weights]()
        for name in (name for name in plain.tensors if name not in mapped):
            if scheme := layout.schemes.get(name):
                carriers |= {part.name_for(name): stored.tensors for part in parts_for(scheme).values()}
            else:
                carriers[name] = plain
        tensors |= {name: carrier.tensors[name] for name, carrier in carriers.items()}
        super().__init__(layout.leaves, ".*", tensors, "The checkpoint")
        self._readers |= {leaf: (carriers[leaf.tensors[0]], leaf) for leaf in self.leaves[len(layout.leaves) :]}

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if leaf not in self._readers:
            return super().read_leaf(leaf, index, dtype)
        weights, own = self._readers[leaf]
        return weights.read_leaf(own, index, dtype)


def quantized_anew(plain: Weights, description: Description) -> QuantizedTensors:
    """The tensors that `description` is stored as. Matrices are quantized as they are read, unless they are so."""
    layout, stored, matrices = Layout(description), plain.quantized, {}
    for leaf in layout.model_leaves:
        if scheme := layout.scheme(leaf):
            is_ready = stored and stored.holds(leaf) and stored.matrix(leaf).form == scheme.form
            matrices[leaf] = stored.matrix(leaf) if is_ready else quantized_as_read(plain, leaf, scheme.form)
    return QuantizedTensors(Packed(matrices, layout), layout)


def int8_tensors(listed: dict[str, TensorInfo], layout: Layout) -> dict[str, TensorInfo]:
    """The manifest of an int8 checkpoint lists the plain tensors. This has the parts of those that are quantized."""
    shapes = tensor_shapes(layout.leaves)
    parts = {
        name: TensorInfo(leaf.dtypes[0], shapes[name]) for leaf in layout.leaves if leaf.dtypes for name in leaf.tensors
    }
    return {name: info for name, info in listed.items() if name not in layout.schemes} | parts


def _carried_leaves(stored: Weights, layout: Layout) -> Iterator[Leaf]:
    """No config describes these matrices, so their codes give their shapes."""
    for name in layout.carried_matrices:
        scheme = layout.schemes[name]
        part = parts_for(scheme)["codes"]
        codes = stored.tensors.get(part.name_for(name))
        if codes and len(codes.shape) == -(part.packing.row_axis or 0):
            rows, columns = part.packing.unpacked_shape(codes.shape)
            yield Leaf(f"carried.{name}", (rows, columns * scheme.form.codes_a_byte), (name,))


def _fits(info: TensorInfo | None, leaf: Leaf, shape: tuple[int, ...]) -> bool:
    return info is not None and info.dtype in (leaf.dtypes or FLOATS) and info.shape == shape


def _held_as(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Scales in another float than the config implies become float32, so that none is rounded."""
    if dtype.itemsize == 1:
        return array.view(dtype)
    return array if array.dtype == dtype else array.astype(np.float32)


def _edited(leaf: Leaf) -> JaxLLMError:
    return JaxLLMError(f"The scales of {leaf.tensors[0]} have changed, and no longer fit its format. Give a dtype.")
