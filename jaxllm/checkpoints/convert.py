"""Writing a checkpoint in the other format."""

import json
import pathlib
from collections.abc import Callable
from functools import partial
from typing import Literal

from etils.epath import Path

from checkpoints_convert.orbax_io import write_orbax
from checkpoints_convert.paths import as_path, in_bucket, resolved
from checkpoints_convert.safetensors_io import write_safetensors
from checkpoints_convert.staging import MARKER, check_target, staged
from jaxllm import hosts
from jaxllm.checkpoints.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Location, open_source
from jaxllm.errors import JaxLLMError
from jaxllm.progress import progress_bar


def convert(
    source: Location,
    target: Location,
    *,
    revision: str | None = None,
    window: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Writes `source` as an Orbax checkpoint at `target`, and returns that path."""
    return _on_first_host(partial(_write, "orbax", source, target, revision, window, overwrite, progress))


def export(
    source: Location,
    target: Location,
    *,
    revision: str | None = None,
    window: int | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Writes `source` as a Hugging Face folder at `target`, and returns that path."""
    return _on_first_host(partial(_write, "safetensors", source, target, revision, window, overwrite, progress))


def _on_first_host(write: Callable[[], str]) -> Path:
    target = as_path(hosts.from_first(write))
    return target if in_bucket(target) else pathlib.Path(target)


def _write(
    kind: Literal["orbax", "safetensors"],
    location: Location,
    destination: Location,
    revision: str | None,
    window: int | None,
    overwrite: bool,
    progress: bool,
) -> str:
    with as_refusals(f"write {destination}"):
        target = resolved(as_path(destination))
        source = open_source(location, revision, window)
        if f"{resolved(source.folder)}/".startswith(f"{str(target).rstrip('/')}/"):
            raise JaxLLMError(f"Writing {target} would replace the source, {source.folder}. Choose another path.")
        check_target(target, overwrite=overwrite)  # before a long download
        weights, side_files = source.open_weights(), source.side_files()
        size = sum(info.nbytes for info in weights.tensors.values())
        manifest = Manifest(
            format_version=FORMAT_VERSION,
            weights=kind,
            window=source.description.spec.window,
            tensors=weights.tensors if kind == "orbax" else {},
        )
        write, label = (write_orbax, "Converting") if kind == "orbax" else (write_safetensors, "Exporting")
        with (
            staged(target, size + sum(path.stat().length for path in side_files), overwrite=overwrite) as folder,
            progress_bar(label, size, "bytes", shown=progress) as advance,
        ):
            write(weights, folder, advance)
            for path in side_files:
                if path.name != MARKER:
                    (folder / path.name).write_bytes(path.read_bytes())
            (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(exclude_defaults=True))
            # Last, because nothing loads without it: the remains of a killed run are never taken for a checkpoint.
            (folder / MARKER).write_text(json.dumps(source.description.portable_config, indent=2) + "\n")
    return str(target)
