"""Reading a model that is on the devices as a checkpoint, and telling how it differs from the one that was loaded."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from checkpoints_convert.blocks import Index
from checkpoints_convert.errors import some_of
from checkpoints_convert.leaves import Leaf, TensorInfo
from checkpoints_convert.mapping import DTYPES, Weights, tensor_shapes
from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.mapping import PREFIX, tensor_mapping
from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh, sharding_for
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.int8 import Quantized
from jaxllm.model.decoder import Decoder
from jaxllm.model.edits import edits_of
from jaxllm.model.handover import on_its_mesh

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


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
    """A model's `host_copy`, with the tensors that its source carried. An int8 weight reads as float32."""

    def __init__(self, values: Mapping[str, Any], model: Decoder, origin: Origin) -> None:
        self._values, self._carried = values, origin.carried_weights()
        leaves = tensor_mapping(replace(origin.description, spec=model.spec))
        shapes, tensors = tensor_shapes(leaves), dict(self._carried.tensors if self._carried else {})
        for leaf in leaves:
            dtype = _DTYPE_NAMES.get(getattr(values[leaf.path.removeprefix(PREFIX)], "dtype", None), "F32")  # type: ignore[arg-type]
            for name in leaf.tensors:
                is_mixed = name in tensors and tensors[name].dtype != dtype  # the parts of a fused tensor may differ
                tensors[name] = TensorInfo("F32" if is_mixed else dtype, shapes[name])
        super().__init__(leaves, ".*", tensors, "The model")

    def read_leaf(self, leaf: Leaf, index: Index, dtype: np.dtype) -> np.ndarray:
        if (value := self._values.get(leaf.path.removeprefix(PREFIX))) is None:
            assert self._carried
            return self._carried.read_leaf(leaf, index, dtype)
        if isinstance(value, Quantized):
            return Quantized(value.values[index], value.scales[index[:-1]]).widened(dtype)  # type: ignore[return-value]
        return value[index].astype(dtype)


def unlike_source(model: Decoder, values: Mapping[str, Any], origin: Origin) -> Iterator[str]:
    """The paths of those of the model's `values` that loading its source again would not give."""
    assert origin.source
    weights = cache(origin.source.open_weights)  # which is opened only if it is needed, and then once
    loaded, declared = dict(origin.loaded), model.spec.parameters
    loaded_ids = {id(array) for array in loaded.values()}
    for path, value in values.items():
        if path not in declared:  # an edit may have moved a loaded array there
            if id(value) not in loaded_ids:
                yield path
        elif loaded.get(path) is not value and not _equals_source(model, path, value, weights(), origin):
            yield path


def _equals_source(model: Decoder, path: str, value: Any, weights: Weights, origin: Origin) -> bool:
    """A transformation such as `nnx.jit` gives new arrays with the same values, so only reading can tell."""
    fresh = Decoder(model.spec, model.backend, value.dtype)
    fill_from(fresh, weights, origin.description, only=path)
    with on_mesh(model.backend.mesh):
        return bool(jnp.array_equal(fresh.values()[path], value))
