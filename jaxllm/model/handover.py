"""Making weights that were trained or edited into those of a model that the engine can run."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxllm.devices.costs import Workload
from jaxllm.devices.encoded_shapes import encoded_shapes
from jaxllm.devices.memory import memory_fault
from jaxllm.devices.sharding import on_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.encoded import Encoded
from jaxllm.kernels.int8 import Quantized, quantized
from jaxllm.kernels.matmul import LowRank
from jaxllm.model.changes import with_own_settings, without_sown
from jaxllm.model.decoder import Decoder, built_from
from jaxllm.model.parameters import (
    declaration,
    held_dtype,
    is_declared,
    is_trainable,
    main_array,
    named_arrays,
    partition,
    sharding_of,
    update_shardings,
    value_of,
)
from jaxllm.model.soundness import check_sound
from jaxllm.model.stacking import restacked, restacked_update, restacked_value, shapes_of
from jaxllm.spec import ModelSpec
from jaxllm.spec.encoding import Encoding
from jaxllm.spec.lora import Update
from jaxllm.spec.storage import Storage


class Form(NamedTuple):
    """How the array at a path is to be held."""

    path: str
    dtype: jnp.dtype
    int8: bool = False  # whether it is then quantized
    scales: tuple[int, ...] | None = None  # their shape, if it stays encoded


def is_deleted(array: object) -> bool:
    """Whether a call has consumed it. Inside a `jit`, that cannot be known."""
    return isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer) and array.is_deleted()


def check_usable(model: Decoder) -> None:
    check_sound(model)
    for path, value in model.values().items():
        if any(map(is_deleted, jax.tree.leaves(value))):
            raise JaxLLMError(f"{path} was consumed by a later step. Use the state or model that the step returned.")


def on_its_mesh(model: Decoder) -> Decoder:
    """A copy that later edits do not reach, with each array where it belongs. An array that is there is shared."""
    check_usable(model)
    model = with_own_settings(without_sown(model))
    for path, value in model.values().items():
        if isinstance(main_array(value), tuple | list | dict):
            raise JaxLLMError(
                f"{path} holds a {type(value).__name__}. Only an nnx.Intermediate may hold several arrays."
            )
    mesh, nodes = model.backend.mesh, named_arrays(model)
    return model.with_values({path: _placed(value_of(node), sharding_of(node, mesh)) for path, node in nodes.items()})


def encoding_of(model: Decoder) -> Encoding | None:
    """The encoding that the model's weights still have, after any training or edits."""
    nodes = [node for node in named_arrays(model).values() if is_declared(node)]
    parameters = [(declaration(node), isinstance(node.get_value(), Encoded)) for node in nodes]
    return model.storage.encoding and model.storage.encoding.kept(parameters)


def held_like(model: Decoder, like: Decoder) -> Decoder:
    """The structure and weights of `model`, with the mesh, kernels, dtype, stacking and storage of `like`.

    Adapters are merged in only where that rounds nothing. The result has its own arrays, except those of `like` that
    adapters left frozen.
    Nothing is encoded anew, so a weight stays MXFP4 or FP8 only if it is so in both.
    """
    if built_from(model.spec.unstacked()) != built_from(like.spec.unstacked()):
        raise JaxLLMError("These weights are of another architecture or window than this model. Load their own base.")
    source, updates = on_its_mesh(model), {}
    if not like.storage.merges_exactly(like.dtype.itemsize):
        adapted = {path: value for path, value in source.values().items() if isinstance(value, LowRank)}
        updates = {path: value.update for path, value in adapted.items()}
        source = source.with_values({path: value.base for path, value in adapted.items()})
    target = restacked(shapes_of(source), like.spec)
    for name in ("backend", "int8_dtype", "provenance", "step_settings"):
        setattr(target, name, getattr(like, name))
    target.storage = replace(like.storage, encoding=like.storage.encoding and encoding_of(source))
    if target.storage != like.storage:
        _check_room_to_widen(like, target.storage)
    target.lora = None

    values, theirs, mesh = source.values(), like.values(), like.backend.mesh
    nodes = named_arrays(target)
    forms = [_form(path, node, theirs.get(path), like, target.storage.encoding) for path, node in nodes.items()]
    same_stacks = source.spec.stacks == target.spec.stacks
    ready = {form.path: values[form.path] for form in forms if same_stacks and _has_form(values[form.path], form)}
    with on_mesh(source.backend.mesh):
        missing = tuple(form for form in forms if form.path not in ready)
        converted = _converted(values, source.spec, target.spec, missing) if missing else {}
        # The next training step will consume the arrays that it holds, so those are copied.
        kept = {id(array) for array in jax.tree.leaves(theirs)} if model.lora else set()
        copies = jax.tree.map(lambda x: x if id(x) in kept else jax.device_put(x, x.sharding, may_alias=False), ready)
        held = converted | copies
        if updates:
            for path, update in _converted_updates(updates, source.spec, target.spec, (*nodes,), like.dtype).items():
                held[path] = LowRank(held[path], *update)
    for node in nodes.values():
        if is_declared(node):
            node.set_metadata(out_sharding=partition(declaration(node), mesh))
    return on_its_mesh(target.with_values(held))


def _check_room_to_widen(like: Decoder, storage: Storage) -> None:
    work = Workload(1, 1, like.dtype.itemsize, storage=storage)
    if fault := memory_fault([(like.spec, work)], like.backend.mesh, like.backend.head_lanes, "Free some memory"):
        raise JaxLLMError(f"Weights that have changed cannot stay {like.storage.narrow_weights}. {fault}")


def _form(path: str, node: Any, theirs: Any, like: Decoder, encoding: Encoding | None) -> Form:
    """A parameter that a user added takes the dtype that it has in `like`, if it is there."""
    if is_declared(node):
        parameter = declaration(node)
        int8 = like.storage.int8_weights and parameter.quantizes
        encoded = encoded_shapes(parameter, encoding, like.backend.mesh.shape)
        return Form(path, held_dtype(parameter, like.dtype), int8, encoded.scales.shape if encoded else None)
    if not is_trainable(node):
        return Form(path, value_of(node).dtype)
    return Form(path, theirs.dtype if isinstance(theirs, jax.Array) else like.dtype)


def _has_form(value: Any, form: Form) -> bool:
    if form.scales:
        return bool(value.scales.shape == form.scales)
    return isinstance(value, Quantized) if form.int8 else isinstance(value, jax.Array) and value.dtype == form.dtype


@partial(jax.jit, static_argnums=(1, 2, 3))
def _converted(values: dict[str, Any], source: ModelSpec, target: ModelSpec, forms: tuple[Form, ...]) -> dict[str, Any]:
    converted = {}
    for path, dtype, int8, scales in forms:
        if scales:
            converted[path] = restacked_value(values, source, target, path).with_scales_of_shape(scales)
        else:
            array = restacked_value(values, source, target, path, plain=True)
            converted[path] = quantized(array) if int8 else array.astype(dtype)
    return jax.tree.map(jnp.copy, converted)  # which keeps jit from handing back its own argument


@partial(jax.jit, static_argnums=(1, 2, 3, 4))
def _converted_updates(
    updates: dict[str, Update], source: ModelSpec, target: ModelSpec, paths: tuple[str, ...], dtype: jnp.dtype
) -> dict[str, Update]:
    converted = {}
    for path in paths:
        if update := restacked_update(updates, source, target, path):
            converted[path] = Update(update.a.astype(dtype), update.b.astype(dtype), update.scales)
    return jax.tree.map(jnp.copy, converted)


def _placed(value: Any, sharding: NamedSharding) -> Any:
    if isinstance(value, LowRank):
        update = jax.tree.map(_moved, value.update, update_shardings(value.update, sharding))
        return LowRank(_placed(value.base, sharding), *update)
    if isinstance(value, Quantized):
        by_output = NamedSharding(sharding.mesh, jax.P(*sharding.spec[:-1]))
        return Quantized(_moved(value.values, sharding), _moved(value.scales, by_output))
    if isinstance(value, Encoded):
        return Encoded(_moved(value.codes, sharding), _moved(value.scales, sharding))
    return _moved(value, sharding)


def _moved(array: Any, sharding: NamedSharding) -> Any:
    return array if getattr(array, "sharding", None) == sharding else jax.device_put(array, sharding)
