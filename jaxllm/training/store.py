"""Writing a run's folder, which `load` and `export` also read, and restoring a state from it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
from etils.epath import Path

from checkpoints_convert.leaves import TensorInfo
from checkpoints_convert.mapping import tensor_shapes
from checkpoints_convert.orbax_io import MAX_CHUNK_BYTES, gist, nested, write_orbax
from checkpoints_convert.paths import as_path, resolved
from checkpoints_convert.staging import staged
from jaxllm import hosts
from jaxllm.checkpoints.convert import write_side_files
from jaxllm.checkpoints.manifest import (
    CARRIED_FOLDER,
    MANIFEST_FILE,
    STATE_ITEM,
    STEPS_FOLDER,
    Base,
    Manifest,
    read_manifest,
    saved_steps,
    step_folder,
)
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.runs import fingerprint
from jaxllm.checkpoints.source import Location, open_config
from jaxllm.errors import JaxLLMError
from jaxllm.training.state import TrainState


def save(state: TrainState, folder: Location) -> None:
    """Adds the state to a run's folder, which is created if need be, and is then a source for `load` and `export`."""
    with checkpoints(state, folder) as saver:
        saver.save(state)


def restore(state: TrainState, folder: Location, *, step: int | None = None) -> TrainState:
    """The last saved state, or that of `step`, laid out as `state` is. The mesh may differ from the one that saved."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_news)
    with hosts.together(), as_refusals(f"read {folder}"):
        path = resolved(as_path(folder))
        _check_same_model(state, path)
        source, wanted = step_folder(path, step), _stored(state)
        with ocp.PyTreeCheckpointer() as checkpointer, _naming(f"Cannot restore {source}"):
            found = jax.tree.map(lambda x: x.shape, checkpointer.metadata(source).item_metadata.tree)
            if found != jax.tree.map(lambda x: x.shape, wanted):
                raise JaxLLMError(f"{source} was saved with another kind of optimizer.")
            placed = ocp.checkpoint_utils.construct_restore_args(wanted)
            tree = checkpointer.restore(source, ocp.args.PyTreeRestore(wanted, restore_args=placed))
    values = {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(tree)}
    params = {path: values[f"params.{path}"] for path in state.params}
    opt_state = jax.tree.map_with_path(lambda path, _: values[f"optimizer.{_moment_name(path)}"], state.opt_state)
    return replace(
        state, step=values["step"], params=params, opt_state=opt_state, run_id=read_manifest(path).run_id or ""
    )


@contextmanager
def checkpoints(
    state: TrainState, folder: Location, keep: int | None = None, identity: dict[str, Any] | None = None
) -> Iterator["Saver"]:
    """Opens a run's folder for saving. Leaving waits for the last save. `identity` is kept in its manifest."""
    import orbax.checkpoint as ocp

    logging.getLogger("absl").addFilter(_is_news)
    with as_refusals(f"write {folder}"):
        path = resolved(as_path(folder))
        hosts.from_first(lambda: _create(state, path, identity or {}))
        with hosts.together():
            if not (path / MANIFEST_FILE).exists():
                raise JaxLLMError(f"{path} is not visible here. All hosts must share the run's folder or bucket.")
        # The arrays are plain Zarr, as in a converted checkpoint, so the same reader streams them.
        handler = ocp.PyTreeCheckpointHandler(use_ocdbt=False, use_zarr3=True, use_compression=False)
        options = ocp.CheckpointManagerOptions(max_to_keep=keep, cleanup_tmp_directories=True)
        manager = ocp.CheckpointManager(path / STEPS_FOLDER, options=options, item_handlers={STATE_ITEM: handler})
    try:
        yield Saver(manager, path)
    finally:
        with as_refusals(f"write {path}"), _naming(f"Cannot write {path}"):
            manager.close()


class Saver:
    def __init__(self, manager: Any, folder: Path) -> None:
        self._manager, self._folder = manager, folder

    def save(self, state: TrainState) -> None:
        """Returns once the arrays are copied to the host. The step's folder appears when all is written."""
        import orbax.checkpoint as ocp

        step, tree = int(state.step), _stored(state)
        if (last := self._manager.latest_step()) is not None and step <= last:
            raise JaxLLMError(f"{self._folder} already holds step {last}, so step {step} needs another folder.")
        chunked = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=4 * MAX_CHUNK_BYTES), tree)
        arguments = ocp.args.Composite(**{STATE_ITEM: ocp.args.PyTreeSave(tree, save_args=chunked)})
        with as_refusals(f"write {self._folder}"), _naming(f"Cannot write {self._folder}"):
            self._manager.save(step, args=arguments, force=True)


def _is_news(record: logging.LogRecord) -> bool:
    """Orbax warns that it found no OCDBT files, and no step's metadata within an item. Neither should be there."""
    return not any(text in str(record.msg) for text in ("Skipping merge of OCDBT", "Metadata file does not exist"))


def _stored(state: TrainState) -> dict[str, Any]:
    moments = {_moment_name(path): leaf for path, leaf in jax.tree.leaves_with_path(state.opt_state)}
    params = state.params if state.lora else state.frozen | state.params
    return {"step": state.step, "params": nested(params)} | ({"optimizer": moments} if moments else {})


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _moment_name(path: tuple[Any, ...]) -> str:
    return _name(path) or "state"


def _create(state: TrainState, folder: Path, identity: dict[str, Any]) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        _check_same_model(state, folder)
        earlier = read_manifest(folder)
        if earlier.recipe != identity or (not identity and earlier.run_id != state.run_id):
            raise JaxLLMError(f"{folder} holds another run. Choose another folder, or go on with that run: restore it.")
        return
    description, source = state.origin.description, state.origin.source
    manifest = Manifest(
        weights="run",
        window=description.spec.window,
        recipe=identity,
        run_id=state.run_id,
    )
    weights, carried = source.open_weights() if source else None, None
    if state.lora:
        if not (source and weights) or source.step:
            raise JaxLLMError("Adapters are saved without their base, which must be a checkpoint, not a run or random.")
        manifest.lora = state.lora
        manifest.base = Base(source=source.name, revision=source.revision, fingerprint=fingerprint(weights))
    else:
        shapes = tensor_shapes(tensor_mapping(description))
        manifest.tensors = {name: TensorInfo("F32", shape) for name, shape in shapes.items()}
        # A spare copy of a tied head would no longer equal the embedding.
        carried = weights and weights.only(weights.tensors.keys() - shapes.keys() - {description.model_tensors["head"]})
        manifest.tensors |= carried.tensors if carried else {}
    with staged(folder, 0, overwrite=False) as new:
        new.mkdir()
        if carried and carried.tensors:
            write_orbax(carried, new / CARRIED_FOLDER, lambda _: None)
        write_side_files(new, state.origin.side_files(), manifest, description.portable_config)


def _check_same_model(state: TrainState, folder: Path) -> None:
    if not folder.is_dir() or (manifest := read_manifest(folder)).weights != "run":
        raise JaxLLMError(f"{folder} is not the folder of a training run.")
    if manifest.lora != state.lora or open_config(folder).spec != state.origin.description.spec:
        steps = saved_steps(folder)
        raise JaxLLMError(f"{folder} holds a run of another model or other adapters, with steps {steps}.")
    if (base := manifest.base) and (
        not (source := state.origin.source) or fingerprint(source.open_weights()) != base.fingerprint
    ):
        pinned = f" at revision {base.revision}" if base.revision else " as it was then"
        raise JaxLLMError(f"The adapters in {folder} were trained on other weights: those of {base.source}{pinned}.")


@contextmanager
def _naming(fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Orbax wraps what TensorStore reports in plain exceptions
        if isinstance(error, JaxLLMError | jax.errors.JaxRuntimeError):
            raise
        raise JaxLLMError(f"{fault}: {gist(error)}") from error
