"""Making weights that were trained or edited into those of a model that the engine can run."""

from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from jaxllm.devices.costs import Workload
from jaxllm.devices.memory import memory_fault
from jaxllm.devices.sharding import on_mesh
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.low_rank import LowRank
from jaxllm.kernels.matmul import CompositeWeight
from jaxllm.kernels.quantized import Quantized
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
    shardings_like,
    value_of,
    without_values,
)
from jaxllm.model.soundness import check_sound
from jaxllm.model.stacking import restacked, restacked_update, restacked_value, shapes_of
from jaxllm.spec import ModelSpec
from jaxllm.spec.forms import WHOLE, Block, Form
from jaxllm.spec.lora import Update
from jaxllm.spec.parameter import Axes
from jaxllm.spec.storage import Forms, Storage, places_in


class Holding(NamedTuple):
    """How the array at a path is to be held."""

    path: str
    dtype: jnp.dtype
    form: Form | None = None  # if it is quantized
    block: Block = (1, WHOLE)  # of its scales then
    axes: Axes = ()
    keeps_codes: bool = False  # or else they are made anew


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


def forms_of(model: Decoder) -> Forms:
    """The forms that the model's weights still have after any training or edits, unless they are its own int8."""
    forms = Forms()
    for path, value in model.values().items():
        if isinstance(value, Quantized) and model.storage.quantize != "int8":
            forms.update(dict.fromkeys(places_in(model.spec, path), value.form))
    return forms


def keeps_its_forms(model: Decoder) -> bool:
    """Whether each matrix that was quantized as it was loaded still is."""
    values, declared = model.values(), model.storage.parameters(model.spec)
    return all(isinstance(values[path], Quantized) for path, parameter in declared.items() if parameter.form)


def held_like(model: Decoder, like: Decoder) -> Decoder:
    """The structure and weights of `model`, with the mesh, kernels, dtype, stacking and storage of `like`.

    Adapters are merged in only where that rounds nothing. The result has its own arrays, except those of `like` that
    adapters left frozen.
    Only what `quantize` made is made anew. A weight keeps a published form only if it has that in both.
    """
    if built_from(model.spec.unstacked()) != built_from(like.spec.unstacked()):
        raise JaxLLMError("These weights are of another architecture or window than this model. Load their own base.")
    source, updates = on_its_mesh(model), {}
    if not like.storage.merges_exactly(like.dtype.itemsize):
        adapted = {path: value for path, value in source.values().items() if isinstance(value, LowRank)}
        updates = {path: value.update for path, value in adapted.items()}
        source = source.with_values({path: value.base for path, value in adapted.items()})
    target = restacked(shapes_of(source), like.spec)
    for name in ("backend", "stated_dtype", "provenance", "step_settings"):
        setattr(target, name, getattr(like, name))
    target.lora = None

    values, theirs, mesh = source.values(), like.values(), like.backend.mesh
    nodes, own_forms = named_arrays(target), forms_of(source)
    kept_forms = _kept_forms(nodes, target.spec, own_forms, like.storage)
    target.storage = replace(like.storage, forms=kept_forms)
    if target.storage != like.storage:
        _check_room_to_widen(like, target.storage)
    holdings = [_holding(path, node, theirs.get(path), like, target, own_forms) for path, node in nodes.items()]
    same_stacks = source.spec.stacks == target.spec.stacks
    ready = {how.path: values[how.path] for how in holdings if same_stacks and _is_held(values[how.path], how)}
    with on_mesh(source.backend.mesh):
        missing = tuple(how for how in holdings if how.path not in ready)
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
        raise JaxLLMError(f"Weights that have changed cannot stay {like.storage.quantized_as}. {fault}")


def _kept_forms(nodes: dict[str, Any], spec: ModelSpec, own: Forms, wanted: Storage) -> Forms:
    """By the names that the parameters were declared with, which an edit may have moved."""
    kept, lost = Forms(), set()
    for path, node in nodes.items():
        if is_declared(node):
            places = places_in(spec, path)
            declared = [(layer, node.declared.name) for layer, _ in places]
            form, *others = {*map(own.get, places), *map(wanted.forms.get, declared)}
            if form and not others:
                kept.update(dict.fromkeys(declared, form))
            else:
                lost.update(declared)
    return Forms(item for item in wanted.forms.items() if item[0] in kept and item[0] not in lost)


def _holding(path: str, node: Any, theirs: Any, like: Decoder, target: Decoder, own_forms: Forms) -> Holding:
    """A parameter that a user added takes the dtype that it has in `like`, if it is there."""
    if is_declared(node):
        places = places_in(target.spec, path)
        parameter = target.storage.held(target.spec, declaration(node), places[0][0], node.declared.name)
        dtype = held_dtype(parameter, like.dtype)
        empty = without_values(parameter, like.backend.mesh, dtype) if parameter.form else None
        if isinstance(empty, Quantized):
            keeps_codes = all(own_forms.get(place) == empty.form for place in places)  # int4 would round them again
            return Holding(path, dtype, empty.form, empty.block, empty.axes, keeps_codes)
        return Holding(path, dtype)
    if not is_trainable(node):
        return Holding(path, value_of(node).dtype)
    return Holding(path, theirs.dtype if isinstance(theirs, jax.Array) else like.dtype)


def _is_held(value: Any, how: Holding) -> bool:
    if how.form:
        is_whole = isinstance(value, Quantized) and not value.lacks_row_sums
        return is_whole and (value.form, value.block) == (how.form, how.block)
    return isinstance(value, jax.Array) and value.dtype == how.dtype


@partial(jax.jit, static_argnums=(1, 2, 3))
def _converted(
    values: dict[str, Any], source: ModelSpec, target: ModelSpec, holdings: tuple[Holding, ...]
) -> dict[str, Any]:
    converted = {}
    # Layers that are stacked together need the same arrays, and an edit drops the row sums.
    values = {path: x.with_row_sums() if isinstance(x, Quantized) else x for path, x in values.items()}
    for path, dtype, form, block, axes, keeps_codes in holdings:
        value = restacked_value(values, source, target, path, plain=not keeps_codes)
        if form:
            converted[path] = (value if keeps_codes else Quantized.of(value, form, axes)).in_blocks(block)
        else:
            converted[path] = value.astype(dtype)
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
    if isinstance(value, CompositeWeight):
        return jax.tree.map(_moved, value, shardings_like(value, sharding))
    return _moved(value, sharding)


def _moved(array: Any, sharding: NamedSharding) -> Any:
    return array if getattr(array, "sharding", None) == sharding else jax.device_put(array, sharding)
