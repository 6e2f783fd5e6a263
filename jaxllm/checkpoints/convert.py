"""Writing a checkpoint, from one in the other format or from a loaded model."""

import json
import math
import os
import pathlib
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol

from etils.epath import Path

from checkpoints_convert.contents import (
    ADAPTER_CONFIG,
    ADAPTER_FILE,
    ADAPTER_PICKLE,
    MANIFEST_FILE,
    MARKER,
    MODEL_FILE,
    checksum,
    names_in,
    parts_of,
)
from checkpoints_convert.mapping import Weights
from checkpoints_convert.orbax_io import write_orbax
from checkpoints_convert.paths import as_path, in_bucket, resolved
from checkpoints_convert.safetensors_io import SINGLE_FILE, write_safetensors
from checkpoints_convert.staging import check_target, staged
from jaxllm.checkpoints.layout import Layout, in_compressed_tensors
from jaxllm.checkpoints.manifest import Manifest, Original
from jaxllm.checkpoints.mapping import tensor_mapping, wide_endings
from jaxllm.checkpoints.opening import as_its_files_say, open_by_config
from jaxllm.checkpoints.peft_export import PeftAdapter, write_adapter
from jaxllm.checkpoints.quantized import AsStored, QuantizedTensors, quantized_anew
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import copy_into, side_files
from jaxllm.checkpoints.source import Location, Origin, Source, forms_in
from jaxllm.devices import hosts
from jaxllm.devices.costs import ONE_DEVICE, Workload, held_bytes, parameter_count
from jaxllm.errors import JaxLLMError
from jaxllm.families.description import Description
from jaxllm.progress import progress_bar
from jaxllm.spec.storage import RECIPES, Forms, Storage, checked_quantize

if TYPE_CHECKING:
    from jaxllm.model.decoder import Decoder

_STORED = {"bfloat16": "BF16", "float16": "F16", "float32": "F32"}


class Loaded(Protocol):
    """What `load` returns."""

    _origin: Origin

    @property
    def model(self) -> "Decoder": ...


class _Job(NamedTuple):
    kind: Literal["orbax", "safetensors", "adapter"]
    destination: Location
    dtype: str | None
    quantize: str | None
    overwrite: bool
    progress: bool


def convert(
    source: Location | Loaded,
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
    """Writes `source` as an Orbax checkpoint at `target`, and returns that path.

    `source` is what `load` takes or what it returns. Without `dtype`, each tensor keeps its own.
    With it, a quantized checkpoint is dequantized.
    """
    return _write_once(_Job("orbax", target, dtype, quantize, overwrite, progress), source, revision, window, base)


def export(
    source: Location | Loaded,
    target: Location,
    *,
    revision: str | None = None,
    window: int | None = None,
    base: Location | None = None,
    dtype: str | None = None,
    adapter: bool = False,
    overwrite: bool = False,
    progress: bool = True,
) -> Path:
    """Does what `convert` does, but writes a Hugging Face folder. With `adapter`, that is one of PEFT's, unmerged."""
    job = _Job("adapter" if adapter else "safetensors", target, dtype, None, overwrite, progress)
    return _write_once(job, source, revision, window, base)


def write_side_files(
    folder: Path, files: list[Path], manifest: Manifest, config: dict[str, Any], marker: str = MARKER
) -> None:
    copy_into(folder, files)
    manifest = manifest.model_copy(update={"files": {path.name: checksum(path) for path in files}})
    (folder / MANIFEST_FILE).write_text(manifest.model_dump_json(exclude_none=True))
    # Last, because nothing loads without it: the remains of a killed run are never taken for a checkpoint.
    (folder / marker).write_text(json.dumps(config, indent=2) + "\n")


def _write_once(job: _Job, source: Any, revision: str | None, window: int | None, base: Location | None) -> Path:
    if job.dtype is not None and job.dtype not in _STORED:
        raise JaxLLMError(f"dtype must be one of {', '.join(_STORED)}, not {job.dtype!r}.")
    Storage.of(job.quantize)
    if hasattr(source, "_origin"):
        if (revision, window, base) != (None, None, None):
            raise JaxLLMError("revision, window and base apply to a checkpoint, and this model is already loaded.")
        if job.kind == "adapter":
            raise JaxLLMError("A loaded model is exported only merged. Export the folder that training.save wrote.")
        write = _writer_of_model(job, source.model, source._origin)
    elif isinstance(source, Source):  # as `verify` has it open
        write = partial(_write_checkpoint, job, lambda: source)
    elif isinstance(source, str | os.PathLike):
        write = partial(_write_checkpoint, job, partial(open_by_config, source, revision, window, base))
    else:
        raise JaxLLMError(
            f"The source must be a folder, a hub id or a LanguageModel, not a {type(source).__name__}. "
            "lm.with_weights makes a LanguageModel of a training state or a module."
        )
    target = as_path(hosts.from_first(write))
    if not (hosts.is_first() or hosts.sees(target / MANIFEST_FILE)):
        warnings.warn(f"Process 0 wrote {target}, but it is not visible on this host.", stacklevel=3)
    return target if in_bucket(target) else pathlib.Path(target)


def _write_checkpoint(job: _Job, open_it: Callable[[], Source]) -> str:
    with as_refusals(f"write {job.destination}"):
        source = open_it()
        target, files = _checked_target(job, source, side_files(source.files))  # before a long download
        if job.kind == "adapter":
            _write_adapter(job, target, source, files)
            return str(target)
        source.download({target: _expected_bytes(job, source)})
        source = as_its_files_say(source)
        origin = _as_written(job, source.origin, source.merged_forms)
        if source.step or source.adapter:  # a reader that follows the config would round the training away
            origin = _stating_dtype(origin, "float32")
        quantize, original = _quantize_with(job, source.manifest.quantize, has_changed=source.adapter), None
        if job.kind == "orbax" and not (quantize or job.dtype or source.step or source.adapter):
            own = Original(source=source.name, revision=source.revision)
            original = own if source.manifest.weights == "safetensors" else source.manifest.original
        _write(job, target, source.open_weights(), origin, files, quantize, original=original)
    return str(target)


def _quantize_with(job: _Job, held: str | None, *, has_changed: bool) -> str | None:
    """Of what `quantize` makes, only int8 is no part of the config. It stays so, unless it has changed."""
    if job.dtype or has_changed or held != "int8":
        return job.quantize
    return checked_quantize(job.quantize, held)


def _as_written(job: _Job, origin: Origin, held: Forms) -> Origin:
    """The origin as it is to be written. It is dequantized for a dtype, or if a quantized matrix has changed."""
    if not job.dtype:
        Storage.of(job.quantize, forms=held)  # which refuses to quantize codes again
        if held and held == forms_in(origin.description):
            return origin
    return replace(origin, description=origin.description.dequantized())


def _write_adapter(job: _Job, target: Path, source: Source, files: list[Path]) -> None:
    """With a config.json beside it, transformers would take the folder for the base."""
    adapter = PeftAdapter(source)
    weights = adapter.recast(_STORED[job.dtype]) if job.dtype else adapter
    manifest = Manifest(weights="safetensors", window=source.description.spec.window)
    files = [path for path in files if path.name != MARKER]
    with _staged(job, target, sum(info.nbytes for info in weights.tensors.values()), files) as (folder, advance):
        write_adapter(weights, folder, advance)
        write_side_files(folder, files, manifest, adapter.config, ADAPTER_CONFIG)


def _writer_of_model(job: _Job, model: "Decoder", origin: Origin) -> Callable[[], str]:
    from jaxllm.checkpoints import in_memory  # converting a checkpoint need not wait for Flax
    from jaxllm.kernels.low_rank import LowRank
    from jaxllm.model.handover import forms_of, keeps_its_forms

    in_memory.check_exportable(model, origin)
    # Every host has to help with the copy, but a lone one can look at the target first.
    copied = in_memory.host_copy(model) if hosts.count() > 1 else None

    def write() -> str:
        with as_refusals(f"write {job.destination}"):
            target, files = _checked_target(job, origin.source, origin.side_files())
            held = _with_own_forms(origin, model)
            weights: Weights = in_memory.ModelWeights(copied or in_memory.host_copy(model), model, held)
            weights = weights.mapped_as(tensor_mapping(origin.description), "The model", {})
            is_adapted = any(isinstance(value, LowRank) for value in model.values().values())
            has_changed = is_adapted or (job.kind == "safetensors" and not keeps_its_forms(model))
            quantize = _quantize_with(job, model.storage.quantize, has_changed=has_changed)
            stored = "float32" if has_changed else model.dtype.name
            described = _as_written(job, _stating_dtype(held, stored), forms_of(model))
            described = replace(described, adapted=is_adapted or (origin.adapted and stored == "float32"))
            _write(job, target, weights, described, files, quantize)
        return str(target)

    return write


def _with_own_forms(origin: Origin, model: "Decoder") -> Origin:
    """The origin as if it had been published with the forms that `quantize` gave the model."""
    if not model.storage.recipe or model.storage.quantize == "int8":
        return origin
    carried = origin.carried_weights()
    described = in_compressed_tensors(origin.description, model.storage.recipe, carried.tensors if carried else {})
    return replace(origin, description=described)


def _checked_target(job: _Job, source: Source | None, files: list[Path]) -> tuple[Path, list[Path]]:
    """The target, if it may be written, and those of the side files that are to be copied there."""
    target = resolved(as_path(job.destination))
    for needed in _folders_read(source) if source else ():
        if f"{needed}/".startswith(f"{str(target).rstrip('/')}/"):
            raise JaxLLMError(f"Writing {target} would replace the source, {needed}. Choose another path.")
    for other in (MARKER,) if job.kind == "adapter" else (ADAPTER_FILE, ADAPTER_PICKLE):
        if (target / other).exists():  # the two would be loaded together, or one would be lost
            raise JaxLLMError(f"{target} holds {other}, and an adapter needs a folder of its own. Choose another path.")
    arriving = {path.name for path in files if MODEL_FILE.fullmatch(path.name)}
    check_target(target, arriving | ({SINGLE_FILE} if job.kind == "safetensors" else set()), overwrite=job.overwrite)
    return target, _sparing_namesakes(files, target)


def _folders_read(source: Source) -> Iterator[object]:
    yield resolved(source.folder)
    if source.base:
        yield from _folders_read(source.base)
    if source.manifest.base:
        yield source.manifest.base.source


def _write(
    job: _Job,
    target: Path,
    weights: Weights,
    origin: Origin,
    files: list[Path],
    quantize: str | None,
    original: Original | None = None,
) -> None:
    description = origin.description
    int8 = quantize == "int8" and job.kind == "orbax"  # which has a format of its own, with quantized embeddings
    if description.quantize and description.spec.head_rows is None and not int8:
        # A spare copy of a tied head was not rounded with the embedding, and would now untie the model.
        weights = weights.without(description.model_tensors["head"])
    if job.dtype:
        weights = weights.recast(_STORED[job.dtype], wide_endings(description))
    plain = weights
    if description.quantization:
        weights = AsStored(plain, QuantizedTensors(plain.quantized.tensors, Layout(description)))
    elif int8:
        weights = AsStored(plain, quantized_anew(plain, replace(description, quantize="int8")))
    elif quantize:
        description = in_compressed_tensors(description, RECIPES[quantize], plain.tensors)
        weights = AsStored(plain, quantized_anew(plain, description))
    config = _with_dtype(description.portable_config, job.dtype) if job.dtype else description.portable_config
    listed = (plain if int8 else weights).tensors
    names = {name: origin.source.stored_name(name) if origin.source else name for name in listed}
    manifest = Manifest(
        format_version=2 if int8 else _version_for(description) if job.kind == "orbax" else 1,
        quantize="int8" if int8 else None,
        weights="orbax" if job.kind == "orbax" else "safetensors",
        window=description.spec.window,
        tensors={names[name]: info for name, info in listed.items()} if job.kind == "orbax" else {},
        merged=True if origin.adapted and not quantize and job.dtype in (None, "float32") else None,
        original=original,
    )
    if job.kind == "safetensors":
        weights = weights.mapped_as([], "The export", names)
    size = sum(math.prod(leaf.shape) * weights.dtype(leaf).itemsize for leaf in weights.leaves)
    write = write_orbax if job.kind == "orbax" else write_safetensors
    with _staged(job, target, size, files) as (folder, advance):
        write(weights, folder, advance)
        with origin.source.unchanged() if origin.source else nullcontext():
            write_side_files(folder, files, manifest, config)


def _version_for(description: Description) -> int:
    """Version 4 knows the publishers' own conventions, where just the usual matrices are quantized."""
    if not (quantization := description.quantization):
        return 1
    if any(scheme.convention not in ("gpt-oss", "deepseek") for _, scheme in quantization.schemes):
        return 5
    usual = forms_in(replace(description, quantization=replace(quantization, in_files=None)))
    return 4 if forms_in(description) == usual else 5


@contextmanager
def _staged(job: _Job, target: Path, size: int, files: list[Path]) -> Iterator[tuple[Path, Callable[..., None]]]:
    """Yields the folder to create, and a function to tell of each amount of the `size` bytes that is written."""
    with (
        staged(target, size + sum(path.stat().length for path in files), overwrite=job.overwrite) as folder,
        progress_bar(
            "Converting" if job.kind == "orbax" else "Exporting", size, "bytes", shown=job.progress
        ) as advance,
    ):
        yield folder, advance


def _stating_dtype(origin: Origin, dtype: str) -> Origin:
    config = _with_dtype(origin.description.portable_config, dtype)
    return replace(origin, description=replace(origin.description, portable_config=config))


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    return config | {key: dtype for key in ("dtype", "torch_dtype") if key in config or key == "dtype"}


def _sparing_namesakes(files: list[Path], target: Path) -> list[Path]:
    """The side files to copy. A README or a script that somebody else put in the target stays as it is."""
    theirs = names_in(target) - parts_of(target)
    for path in files:
        if path.name in theirs and checksum(path) != checksum(target / path.name):
            warnings.warn(f"{target / path.name} is kept, so the source's {path.name} is not copied.", stacklevel=2)
    return [path for path in files if path.name not in theirs]


def _expected_bytes(job: _Job, source: Source) -> int:
    """The size that the config alone implies, which is all there is before the weights are downloaded."""
    description, dtype = _as_written(job, source.origin, source.merged_forms).description, job.dtype
    if description.quantization or job.quantize:
        storage = Storage(forms=source.merged_forms) if description.quantization else Storage(job.quantize)
        return held_bytes(description.spec, ONE_DEVICE, Workload(1, 1, storage=storage))
    if any(form.exact_dtype == "F32" for form in source.forms.values()):
        dtype = dtype or "float32"
    config = description.portable_config
    stored = dtype or config.get("dtype") or config.get("torch_dtype")
    return parameter_count(description.spec) * (4 if stored == "float32" else 2)
