"""Reading a model that is on the devices as a checkpoint, and telling how it differs from the one that was loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from operator import itemgetter
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert.blocks import Index
from checkpoints_convert.errors import some_of
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import DTYPE_NAMES, Weights, tensor_shapes
from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.layout import Layout
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.checkpoints.quantized import Packed, QuantizedTensors
from jaxllm.checkpoints.quantized_matrix import Grid, Matrix
from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.low_rank import LowRank, base_of
from jaxllm.kernels.matmul import CompositeWeight
from jaxllm.kernels.quantized import Quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.edits import edits_of
from jaxllm.model.handover import forms_of, on_its_mesh
from jaxllm.model.parameters import flat_arrays
from jaxllm.spec.storage import PLAIN


def all_edits(model: Decoder, origin: Origin) -> list[str]:
    """The ways in which the model's structure differs from what its config says."""
    return [*origin.description.switched, *edits_of(model, origin.description.spec)]


def check_exportable(model: Decoder, origin: Origin) -> None:
    if edits := all_edits(model, origin):
        raise JaxLLMError(
            f"The model is edited ({some_of(edits)}), and a checkpoint's config cannot describe that. "
            "training.save keeps an edited model."
        )


def host_copy(model: Decoder) -> dict[str, Any]:
    """Every host must call this. Process 0 gets all of the model's arrays, and the others get none."""
    everywhere, copies = sharding_for(model.backend.mesh), {}
    with on_mesh(model.backend.mesh):
        for path, value in on_its_mesh(model).values().items():
            # Reading the model's own array would leave a second copy of it on the host for as long as it lives.
            whole = jax.device_put(value, everywhere, may_alias=False)
            if hosts.is_first():
                copies[path] = jax.tree.map(np.asarray, whole)
    return copies


class ModelWeights(Weights):
    """A model's `host_copy`, with its source's carried tensors. A quantized or adapted weight reads as float32."""

    def __init__(self, values: Mapping[str, Any], model: Decoder, origin: Origin) -> None:
        self._values, self._carried = values, origin.carried_weights()
        leaves = tensor_mapping(replace(origin.description, spec=model.spec))
        shapes, tensors = tensor_shapes(leaves), dict(self._carried.tensors if self._carried else {})
        for leaf in leaves:
            dtype = DTYPE_NAMES.get(getattr(values[leaf.path.removeprefix(PREFIX)], "dtype", None), "F32")
            for name in leaf.tensors:
                is_mixed = name in tensors and tensors[name].dtype != dtype  # the parts of a fused tensor may differ
                tensors[name] = TensorInfo("F32" if is_mixed else dtype, shapes[name])
        super().__init__(leaves, ".*", tensors, "The model")
        if origin.description.quantization:
            layout = Layout(origin.description)
            if forms_of(model) == layout.forms:
                self.quantized = self._packed(leaves, layout)

    def _packed(self, leaves: list[Leaf], layout: Layout) -> QuantizedTensors:
        """A layer at a time, since those of one stack may be stored in different ways."""
        matrices = {}
        for leaf in leaves:
            if isinstance(value := self._values[leaf.path.removeprefix(PREFIX)], Quantized):
                for at, layer in enumerate(leaf.layers):
                    own = jax.tree.map(itemgetter(slice(at, at + 1)), value) if leaf.stacked else value
                    matrices[layer] = _on_host(own)
        source: QuantizedTensors | None = self._carried.quantized if self._carried else None
        return QuantizedTensors(Packed(matrices, layout, source.tensors if source else None), layout)

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if (value := self._values.get(leaf.path.removeprefix(PREFIX))) is None:
            assert self._carried
            return self._carried.read_leaf(leaf, index, dtype)
        if not isinstance(value, LowRank):
            return _read(value, index, dtype)
        *stack, rows, columns = index
        a, b = np.float32(value.a[*stack, :, columns]), np.float32(value.b[*stack, rows])
        scales = 1 if value.scales is None else np.asarray(value.scales[*stack, rows, None])
        return (scales * _read(value.base, index, np.dtype(np.float32)) + np.matmul(b, a)).astype(dtype)


def _read(value: Any, index: Index, dtype: np.dtype) -> np.ndarray:
    return _on_host(value).dequantized(index, dtype) if isinstance(value, Quantized) else value[index].astype(dtype)


def _on_host(value: Quantized) -> Matrix:
    return Matrix(value.form, {name: Grid(x.__getitem__, value.block_of(name)) for name, x in value.parts.items()})


def unlike_source(model: Decoder, values: Mapping[str, Any], origin: Origin) -> Iterator[str]:
    """The paths of those of the model's `values` that loading its source again would not give."""
    assert origin.source
    weights = cache(origin.source.open_weights)  # which is opened only if it is needed, and then once
    loaded, declared = dict(origin.loaded), model.spec.parameters
    loaded_ids = {id(array) for array in loaded.values()}
    for path, value in values.items():
        arrays = flat_arrays({path: value})
        is_as_loaded = all(loaded.get(name) is array for name, array in arrays.items())
        if path not in declared:  # an edit may have moved a loaded array there
            if not loaded_ids.issuperset(map(id, arrays.values())):
                yield path
        elif not is_as_loaded and not _equals_source(model, path, value, weights(), origin):
            yield path


def _equals_source(model: Decoder, path: str, value: Any, weights: Weights, origin: Origin) -> bool:
    """A transformation such as `nnx.jit` gives new arrays with the same values, so only reading can tell."""
    storage = model.storage if isinstance(value, CompositeWeight) else PLAIN
    fresh = Decoder(model.spec, model.backend, getattr(base_of(value), "dtype", model.dtype), storage)
    fill_from(fresh, weights, origin.description, only=path)
    loaded = fresh.values()[path]
    if flat_arrays({path: loaded}).keys() != flat_arrays({path: value}).keys():
        return False
    with on_mesh(model.backend.mesh):
        return all(jax.tree.leaves(jax.tree.map(jnp.array_equal, loaded, value)))
