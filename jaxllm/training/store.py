"""Writing a run's folder, which `load` and `export` also read, and restoring a state from it."""

import pathlib
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
from etils.epath import Path

from checkpoints_convert.errors import some_of
from checkpoints_convert.leaves import TensorInfo
from checkpoints_convert.mapping import tensor_shapes
from checkpoints_convert.orbax_io import array_names, write_orbax
from checkpoints_convert.paths import as_path, in_bucket, resolved
from checkpoints_convert.staging import staged
from checkpoints_convert.zarr_io import open_array
from jaxllm.checkpoints.convert import write_side_files
from jaxllm.checkpoints.damage import naming_earlier_step
from jaxllm.checkpoints.manifest import CARRIED_FOLDER, Base, Manifest, read_manifest, saved_steps, step_folder
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.opening import open_config
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Location
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError
from jaxllm.kernels.low_rank import LowRank
from jaxllm.model.parameters import main_array
from jaxllm.training.arrays import as_plain, read_like
from jaxllm.training.saver import Saver, named_as_stored, stored_arrays
from jaxllm.training.state import TrainState


def save(state: TrainState, folder: Location) -> None:
    """Adds the state to a run's folder, which is created if need be.

    The folder is then a source for `load` and `export`, unless the model is edited, when only `restore` reads it.
    """
    state.check_unconsumed()
    with checkpoints(state, folder) as saver:
        saver.save(state)


def restore(state: TrainState, folder: Location, *, step: int | None = None) -> TrainState:
    """The last saved state, or that of `step`, laid out as `state` is. The mesh may differ from the one that saved."""
    with hosts.together(), as_refusals(f"read {folder}"):
        path = run_folder(folder)
        _check_same_model(state, path)
        source = step_folder(path, step)
        with naming_earlier_step(source):
            names = {*array_names(source)}
            state = _merged_as_stored(state, names)
            wanted = {".".join(keys): array for keys, array in stored_arrays(state).items()}
            if names != {*wanted}:
                raise JaxLLMError(f"{source} was saved with another kind of optimizer, or other parameters.")
            stored = {source / name: open_array(source / name, as_plain(x).shape) for name, x in wanted.items()}
            arrays = read_like(stored, list(wanted.values()))
            values = dict(zip(wanted, arrays, strict=True))
        run_id = read_manifest(path).run_id or ""
    params = {path: values[f"params.{path}"] for path in state.params}
    frozen_arrays = (values.get(f"params.{path}", own) for path, own in named_as_stored(state.frozen, state).items())
    frozen = jax.tree.unflatten(jax.tree.structure(state.frozen), frozen_arrays)
    moments = [value for name, value in values.items() if name.startswith("optimizer.")]
    opt_state = jax.tree.unflatten(jax.tree.structure(state.opt_state), moments)
    return replace(state, step=values["step"], params=params, frozen=frozen, opt_state=opt_state, run_id=run_id)


def _merged_as_stored(state: TrainState, names: set[str]) -> TrainState:
    """Release 0.1.0 merged a frozen weight's own adapter into it, so its runs hold one array for the two."""
    frozen = dict(state.frozen)
    for path in state.changed:
        if isinstance(value := frozen[path], LowRank) and f"params.{path}.a" not in names:
            sharding = jax.tree.leaves(value)[0].sharding
            frozen[path] = jnp.zeros(main_array(value).shape, value.a.dtype, device=sharding)
    return replace(state, frozen=frozen)


@contextmanager
def checkpoints(
    state: TrainState, folder: Location, keep: int | None = None, identity: dict[str, Any] | None = None
) -> Iterator[Saver]:
    """Opens a run's folder for saving. Leaving waits for the last save. `identity` is kept in its manifest."""

    def create() -> None:
        with as_refusals(f"write {folder}"):
            check_renames(path)
            _create(state, path, identity or {})

    with as_refusals(f"write {folder}"):
        path = run_folder(folder)
        hosts.from_first(create)
        if hosts.count() > 1:
            _check_shared(path)
    saver = Saver(path, keep)
    try:
        yield saver
    except Exception:
        saver.wait()
        raise
    saver.wait()


def run_folder(location: Location) -> Path:
    if str(location).startswith("s3://"):
        raise JaxLLMError(f"A run cannot be kept at {location}. Use a folder or a gs:// path, and copy it from there.")
    return resolved(as_path(location))


def check_renames(run: Path) -> None:
    """A step is finished by renaming its folder. If that cannot work, it must not take hours to find out."""
    if in_bucket(run):
        return
    place = run if run.is_dir() else run.parent
    place.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".probe", dir=place) as scratch:
        (probe := pathlib.Path(scratch, "before")).mkdir()
        (probe / "file").touch()
        try:
            probe.rename(probe.with_name("after"))
        except OSError as error:
            raise JaxLLMError(
                f"A run cannot be kept at {run}, where folders cannot be renamed ({error.strerror}). "
                "For a mounted bucket, give its gs:// path."
            ) from None


def _check_shared(run: Path) -> None:
    """A copy of the run on each host's own disk would look right, and leave every step in pieces."""
    proof = run / f".shared-{hosts.gather(secrets.token_hex(8))[0]}"
    with hosts.together(), as_refusals(f"write {run}"):
        if hosts.is_first():
            proof.write_text("")
    try:
        with hosts.together(), as_refusals(f"read {run}"):
            if not hosts.sees(proof):
                raise JaxLLMError(f"{run} is not visible here. All hosts must share the run's folder or bucket.")
    finally:
        if hosts.is_first():
            proof.unlink()


def differing_keys(earlier: dict[str, Any], identity: dict[str, Any]) -> list[str]:
    """A run of the first release has no whole fingerprint of its teacher."""
    keys = {*earlier, *(identity.keys() - {"teacher_weights"})}
    return sorted(key for key in keys if earlier.get(key) != identity.get(key))


def _create(state: TrainState, folder: Path, identity: dict[str, Any]) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        _check_same_model(state, folder)
        earlier = read_manifest(folder)
        if differing_keys(earlier.recipe, identity) or (not identity and earlier.run_id != state.run_id):
            raise JaxLLMError(f"{folder} holds another run. Choose another folder, or go on with that run: restore it.")
        return
    description, source, edits = state.origin.description, state.origin.source, state.edits
    if not state.lora:  # its weights are the trained ones
        description = description.dequantized()
    has_later_adapters = state.lora and (state.lora.layers or state.lora.tokens or (source and source.adapter))
    manifest = Manifest(
        # An earlier release would read such a run as one of the plain model, with plain adapters on every layer.
        format_version=3 if edits or has_later_adapters else 1,
        weights="run",
        window=description.spec.window,
        recipe=identity,
        edits=edits or None,
        run_id=state.run_id,
    )
    carried = None
    if state.lora:
        if not source or source.step:
            raise JaxLLMError("Adapters are saved without their base, which must be a checkpoint, not a run or random.")
        manifest.lora = state.lora
        manifest.merged = description.merged or None
        manifest.base = Base(
            source=source.name,
            revision=source.revision,
            fingerprint=source.first_rows_fingerprint,
            whole_fingerprint=source.fingerprint,
            with_adapter=source.adapter or None,
        )
    elif not edits:  # only a run that can be exported needs the names of its tensors
        shapes = tensor_shapes(tensor_mapping(description))
        manifest.tensors = {name: TensorInfo("F32", shape) for name, shape in shapes.items()}
        carried = state.origin.carried_weights()
        manifest.tensors |= carried.tensors if carried else {}
    with staged(folder, 0, overwrite=False) as new, source.unchanged() if source else nullcontext():
        new.mkdir()
        if carried and carried.tensors:
            write_orbax(carried, new / CARRIED_FOLDER, lambda _: None)
        write_side_files(new, state.origin.side_files(), manifest, description.portable_config)


def _check_same_model(state: TrainState, folder: Path) -> None:
    if not folder.is_dir() or (manifest := read_manifest(folder)).weights != "run":
        raise JaxLLMError(f"{folder} is not the folder of a training run.")
    if differing := {*(manifest.edits or ())} ^ {*state.edits}:
        raise JaxLLMError(
            f"{folder} holds a run of a model with other edits. In only one of the two: {some_of(differing)}."
        )
    own = state.origin.description
    # Switches are among the edits, so what is left to compare is the spec without them.
    spec = open_config(own.portable_config, window=own.spec.window).spec if own.switched else own.spec
    if manifest.lora != state.lora or open_config(folder).spec != spec:
        steps = saved_steps(folder)
        raise JaxLLMError(f"{folder} holds a run of another model or other adapters, with steps {steps}.")
    if (base := manifest.base) and not (state.origin.source and state.origin.source.is_base(base)):
        pinned = f" at revision {base.revision}" if base.revision else " as it was then"
        raise JaxLLMError(f"The adapters in {folder} were trained on other weights: those of {base.source}{pinned}.")
