"""Writing a checkpoint in the other format."""

import json
import shutil
from pathlib import Path
from typing import Literal

from checkpoints_convert.orbax_io import write_orbax
from checkpoints_convert.safetensors_io import write_safetensors
from checkpoints_convert.staging import check_target, staged
from jaxllm.checkpoints.manifest import FORMAT_VERSION, MANIFEST_FILE, Manifest
from jaxllm.checkpoints.progress import byte_progress
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.source import Location, open_source
from jaxllm.errors import JaxLLMError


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
    return _write("orbax", source, target, revision, window, overwrite, progress)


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
    return _write("safetensors", source, target, revision, window, overwrite, progress)


def _write(
    kind: Literal["orbax", "safetensors"],
    location: Location,
    destination: Location,
    revision: str | None,
    window: int | None,
    overwrite: bool,
    progress: bool,
) -> Path:
    with as_refusals(f"write {destination}"):
        target = Path(destination).expanduser().resolve()
        source = open_source(location, revision, window)
        if source.folder.resolve().is_relative_to(target):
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
            staged(target, size + sum(path.stat().st_size for path in side_files), overwrite=overwrite) as folder,
            byte_progress(label, size, shown=progress) as advance,
        ):
            write(weights, folder, advance)
            for path in side_files:
                if path.name != "config.json":
                    shutil.copyfile(path, folder / path.name)
            (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(exclude_defaults=True), "utf-8")
            # Last, because nothing loads without it: the remains of a killed run are never taken for a checkpoint.
            (folder / "config.json").write_text(json.dumps(source.description.portable_config, indent=2) + "\n")
    return target
