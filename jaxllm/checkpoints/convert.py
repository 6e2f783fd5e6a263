"""Writing a checkpoint in the other format."""

import json
import math
import pathlib
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from etils.epath import Path

from checkpoints_convert.contents import MANIFEST_FILE, MARKER, MODEL_FILE, checksum, names_in, parts_of
from checkpoints_convert.orbax_io import write_orbax
from checkpoints_convert.paths import as_path, in_bucket, resolved
from checkpoints_convert.safetensors_io import SINGLE_FILE, write_safetensors
from checkpoints_convert.staging import check_target, staged
from jaxllm.checkpoints.manifest import Manifest, Original
from jaxllm.checkpoints.quantized import Narrowed
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import side_files
from jaxllm.checkpoints.source import Location, Source, open_by_config, with_stored_head
from jaxllm.devices import hosts
from jaxllm.devices.costs import parameter_count
from jaxllm.errors import JaxLLMError
from jaxllm.progress import progress_bar
from jaxllm.spec.storage import Storage

_STORED = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


def convert(
    source: Location,
    target: Location,
    *,
    revision: str | None = None,
    window: int | None = None,
    base: Location | None = None,
    dtype: str | None = None,
    quantize: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Writes `source` as an Orbax checkpoint at `target`, and returns that path. Without `dtype`, each is kept."""
    return _write_once(
        "orbax", partial(open_by_config, source, revision, window, base), target, dtype, quantize, overwrite, progress
    )


def export(
    source: Location,
    target: Location,
    *,
    revision: str | None = None,
    window: int | None = None,
    base: Location | None = None,
    dtype: str | None = None,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """As `convert`, to a Hugging Face folder."""
    return _write_once(
        "safetensors", partial(open_by_config, source, revision, window, base), target, dtype, None, overwrite, progress
    )


def write_side_files(folder: Path, files: list[Path], manifest: Manifest, config: dict[str, Any]) -> None:
    for path in files:
        if path.name != MARKER:
            (folder / path.name).write_bytes(path.read_bytes())
    manifest = manifest.model_copy(update={"files": {path.name: checksum(path) for path in files}})
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(exclude_none=True))
    # Last, because nothing loads without it: the remains of a killed run are never taken for a checkpoint.
    (folder / MARKER).write_text(json.dumps(config, indent=2) + "\n")


def _write_once(*arguments: Any) -> Path:
    target = as_path(hosts.from_first(partial(_write, *arguments)))
    if not (hosts.is_first() or hosts.sees(target / MARKER)):
        warnings.warn(f"Process 0 wrote {target}, but it is not visible on this host.", stacklevel=3)
    return target if in_bucket(target) else pathlib.Path(target)


def _write(
    kind: Literal["orbax", "safetensors"],
    open_it: Callable[[], Source],
    destination: Location,
    dtype: str | None,
    quantize: str | None,
    overwrite: bool,
    progress: bool,
) -> str:
    if dtype is not None and dtype not in _STORED:
        raise JaxLLMError(f"dtype must be one of {', '.join(_STORED)}, not {dtype!r}.")
    asked = Storage.of(quantize).int8_weights
    with as_refusals(f"write {destination}"):
        target, source = resolved(as_path(destination)), open_it()
        for needed in (
            resolved(source.folder),
            source.base and source.base.name,
            source.manifest.base and source.manifest.base.source,
        ):
            if f"{needed}/".startswith(f"{str(target).rstrip('/')}/"):
                raise JaxLLMError(f"Writing {target} would replace the source, {needed}. Choose another path.")
        files = side_files(source.folder)
        arriving = {path.name for path in files if MODEL_FILE.fullmatch(path.name)}
        # Before a long download.
        check_target(target, arriving | ({SINGLE_FILE} if kind == "safetensors" else set()), overwrite=overwrite)
        files = _sparing_namesakes(files, target)
        source.download({target: _expected_bytes(source, "int8" if asked else dtype)})
        source = with_stored_head(source)
        weights, config = source.open_weights(), source.description.portable_config
        if dtype:
            weights = weights.recast(_STORED[dtype])
            config = config | {key: dtype for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}
        size = sum(info.nbytes for info in weights.tensors.values())
        if int8 := asked or (kind == "orbax" and bool(source.manifest.quantize) and not dtype):
            weights = Narrowed(weights, source.description)
            size = sum(math.prod(leaf.shape) * weights.dtype(leaf).itemsize for leaf in weights.leaves)
        manifest = Manifest(
            format_version=2 if int8 else 1,
            quantize="int8" if int8 else None,
            weights=kind,
            window=source.description.spec.window,
            tensors=weights.tensors if kind == "orbax" else {},
        )
        if kind == "orbax" and not (int8 or dtype or source.step):
            own = Original(source=source.name, revision=source.revision)
            manifest.original = own if source.manifest.weights == "safetensors" else source.manifest.original
        write, label = (write_orbax, "Converting") if kind == "orbax" else (write_safetensors, "Exporting")
        with (
            staged(target, size + sum(path.stat().length for path in files), overwrite=overwrite) as folder,
            progress_bar(label, size, "bytes", shown=progress) as advance,
        ):
            write(weights, folder, advance)
            with source.unchanged():
                write_side_files(folder, files, manifest, config)
    return str(target)


def _sparing_namesakes(files: list[Path], target: Path) -> list[Path]:
    """The side files to copy. A README or a script that somebody else put in the target stays as it is."""
    theirs = names_in(target) - parts_of(target)
    for path in files:
        if path.name in theirs and checksum(path) != checksum(target / path.name):
            warnings.warn(f"{target / path.name} is kept, so the source's {path.name} is not copied.", stacklevel=2)
    return [path for path in files if path.name not in theirs]


def _expected_bytes(source: Source, dtype: str | None) -> int:
    """From the config alone, for before the weights are here."""
    config = source.description.portable_config
    stored = dtype or config.get("dtype") or config.get("torch_dtype")
    return parameter_count(source.description.spec) * (1 if stored == "int8" else 4 if stored == "float32" else 2)
