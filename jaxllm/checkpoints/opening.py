"""From what the user typed to a folder, and from that to a `Source` or to a description alone."""

import os
import re
from collections.abc import Collection, Mapping
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from etils.epath import Path

from checkpoints_convert.contents import ADAPTER_CONFIG, ADAPTER_FILE, MARKER
from checkpoints_convert.errors import CheckpointError, some_of
from checkpoints_convert.paths import as_path
from checkpoints_convert.watch import Guard, watch
from jaxllm.checkpoints.layout import with_tensors
from jaxllm.checkpoints.manifest import Manifest, read_manifest, step_folder
from jaxllm.checkpoints.peft_config import read_peft_config
from jaxllm.checkpoints.peft_folder import holds_peft_adapter, merged_side_files, named_base
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import (
    READ_FOR_CONFIG,
    READ_FOR_MODEL,
    READ_FOR_TEXT,
    SIDE_FILES,
)
from jaxllm.checkpoints.source import NO_BASE, Location, Source
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.families.presets import config_path, is_preset, preset_names
from jaxllm.files import read_json

_WEIGHT_FILES = ("_METADATA", "model.safetensors", "model.safetensors.index.json")
_WRITTEN_WITH_WEIGHTS = (*_WEIGHT_FILES, "jaxllm.json")
_NO_GGUF = "GGUF is not read. Use the release in safetensors, unquantized or in compressed-tensors."
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


def open_source(
    source: Location | Source,
    revision: str | None = None,
    window: int | None = None,
    base: Location | Source | None = None,
    *,
    with_adapter: bool = True,
) -> Source:
    """Without `with_adapter`, a PEFT adapter beside the weights is left out."""
    if isinstance(source, Source):  # the command line opens it ahead of `load`, and a hub is slow to answer
        return source
    return as_its_files_say(open_by_config(source, revision, window, base, with_adapter=with_adapter))


def open_by_config(
    source: Location,
    revision: str | None,
    window: int | None,
    base: Location | Source | None,
    *,
    with_adapter: bool = True,
) -> Source:
    """The first half of `open_source`, which downloads no weights of a plain model."""
    folder, hub_id = find_folder(source, revision, READ_FOR_MODEL)
    with as_refusals(f"read {source}"):
        if with_adapter and holds_peft_adapter(folder, hub_id):
            return _open_peft(folder, hub_id, window, base)
    opened = _open(folder, hub_id, window)
    if edits := opened.manifest.edits:
        raise JaxLLMError(
            f"{source} is a run of an edited model ({some_of(edits)}), which no config can describe, so it cannot be "
            "loaded or exported. Make the same edits, and then use training.restore and lm.with_weights."
        )
    if base is not None and not opened.adapter:
        raise JaxLLMError(f"base is for adapters, and {source} holds none.")
    with as_refusals(f"read {source}"):
        step = step_folder(opened.folder, revision) if opened.manifest.weights == "run" else None
    given = None if base is None else open_source(base, with_adapter=opened.manifest.base_has_adapter)
    return replace(opened, step=step, base=given)


def as_its_files_say(source: Source) -> Source:
    """The second half of `open_source`. Some of what the config says is overruled by the tensors that are stored."""
    return _with_stored_head(_with_stored_quantization(source))


def _with_stored_quantization(source: Source) -> Source:
    description = source.description
    if source.manifest.weights == "run" or source.adapter or not description.quantization:
        return source
    with as_refusals(f"read {source.folder}"):
        if not (names := {*map(description.published_name, _tensor_names(source))}):
            return source
    return replace(source, description=replace(description, quantization=with_tensors(description.quantization, names)))


def _tensor_names(source: Source) -> Collection[str]:
    """It is empty if the files are missing or damaged. Whatever needs the weights will report that."""
    from checkpoints_convert.safetensors_io import SINGLE_FILE, SafetensorsWeights, read_index

    if source.manifest.tensors:
        return source.manifest.tensors
    if not (source.folder / SINGLE_FILE).exists() and (index := read_index(source.folder)):
        return index
    source.download()
    try:
        return SafetensorsWeights(source.folder, [], ".*", strict=False).tensors
    except CheckpointError:
        return ()


def _with_stored_head(source: Source) -> Source:
    """As transformers does: a head stored alone is the embedding too, and one that differs from it is not tied."""
    from jaxllm.checkpoints import tying

    tied, names = source.description, source.description.model_tensors
    if source.step or source.adapter or tied.spec.head_rows is not None or not tied.prefers_stored_head:
        return source
    with as_refusals(f"read {source.folder}"):
        quantized = tied.quantization.in_files if tied.quantization else None
        stored = _names_if_head_is_stored(source).union(quantized or ())
        if names["head"] not in stored:
            return source
        if names["embedding"] not in stored:
            return replace(source, stored=tying.head_as_embedding(tied))
        if tying.head_differs(source.open_weights(), tied):
            return replace(source, stored=tied, description=tying.untied(tied))
    return source


def _names_if_head_is_stored(source: Source) -> set[str]:
    if source.hub_id:
        from jaxllm.checkpoints import hub

        head = source.description.model_tensors["head"]
        spellings = {
            name + ending for name in (head, source.description.module_name(head)) for ending in ("", "_packed")
        }
        if not hub.may_hold(source.hub_id, source.folder, spellings):
            return set()
        source.download()
    try:
        names = source.manifest.tensors or source.open_weights(strict=False).tensors
        return set(map(source.description.published_name, names))
    except JaxLLMError:  # whatever needs the weights will report it
        return set()


def open_config(
    config: Location | Mapping[str, Any], revision: str | None = None, window: int | None = None
) -> Description:
    """A model without its weights: from a preset's name, a config, a config's path, or any source."""
    if isinstance(config, Mapping):
        return describe(dict(config), "The config", window=window)
    if revision is not None and is_preset(config):
        raise JaxLLMError(f"revision={revision!r} applies to hub ids and to runs, but {config} is a preset.")
    if revision is None and isinstance(config, str | os.PathLike):
        with as_refusals(f"read {config}"):
            path = as_path(config_path(config) if is_preset(config) else config)
            if path.is_file() and path.suffix != ".gguf":
                return describe(read_json(path), str(path), path.parent, window)
            if "/" not in str(path) and not path.exists():
                raise JaxLLMError(f"{config!r} is neither a path nor a preset. Presets: {', '.join(preset_names())}.")
    folder, hub_id = find_folder(config, revision, READ_FOR_CONFIG, ())
    with as_refusals(f"read {config}"):
        if (folder / ADAPTER_CONFIG).exists() and not (folder / MARKER).exists():  # an adapter costs what its base does
            with blaming(f"{config} holds adapters, and their base does not open"):
                folder, hub_id = find_folder(*named_base(folder), READ_FOR_CONFIG, ())
    opened = _open(folder, hub_id, window)
    return (opened if hub_id else _with_stored_quantization(opened)).description


def _open_peft(folder: Path, hub_id: str | None, window: int | None, given_base: Location | Source | None) -> Source:
    from jaxllm.checkpoints.peft_import import read_peft

    config, manifest = read_peft_config(folder), read_manifest(folder)
    window = manifest.window if window is None else window
    has_weights = (folder / MARKER).exists() and (hub_id or any((folder / name).exists() for name in _WEIGHT_FILES))
    with blaming(NO_BASE.format(hub_id or folder)):
        if given_base is not None:
            base = open_source(given_base, None, window, with_adapter=False)
        elif has_weights and not (hub_id and config.base_model_name_or_path):  # on the hub, those are often merged
            base = as_its_files_say(_open(folder, hub_id, window))
        else:
            base = open_source(*named_base(folder), window, with_adapter=False)
    unchanged: Guard = nullcontext if hub_id else watch(folder / ADAPTER_FILE)
    with blaming(str(hub_id or folder)), unchanged():
        description, changes = read_peft(folder, config, base)
    description = replace(description, merged=base.description.merged)
    files = merged_side_files(base.files, folder, description.portable_config)
    own = Manifest(weights="safetensors", window=description.spec.window, quantize=base.manifest.quantize)
    return Source(folder, hub_id, own, description, unchanged, base=base, changes=changes, side_folder=files)


def _open(folder: Path, hub_id: str | None, window: int | None) -> Source:
    config = folder / "config.json"
    if not config.is_file():
        is_gguf = "gguf" in (hub_id or "").lower() or any(path.suffix == ".gguf" for path in folder.iterdir())
        advice = f" {_NO_GGUF}" if is_gguf else ""
        raise JaxLLMError(f"{hub_id or folder} has no config.json, so it is not a checkpoint.{advice}")
    telltale = next((folder / name for name in _WRITTEN_WITH_WEIGHTS if (folder / name).exists()), config)
    unchanged: Guard = nullcontext if hub_id else watch(telltale)  # a commit never changes
    manifest = read_manifest(folder)
    if hub_id and manifest.weights != "safetensors":
        raise JaxLLMError(f"{hub_id} is in jaxllm's own format. Fetch it with `hf download`, and give its folder.")
    description = describe(read_json(config), str(config), folder, manifest.window if window is None else window)
    description = replace(description, quantize=manifest.quantize, merged=bool(manifest.merged))
    return Source(folder, hub_id, manifest, description, unchanged)


def find_folder(
    source: Location,
    revision: str | None,
    needed: tuple[str, ...] = READ_FOR_TEXT,
    wanted: tuple[str, ...] = SIDE_FILES,
) -> tuple[Path, str | None]:
    """The folder of a source, with its hub id if it has one. An existing path wins over a hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise JaxLLMError(f"The source must be a folder or a hub id, not {source!r}.")
    with as_refusals(f"read {source}"):
        path = as_path(source)
        if path.is_dir():
            if revision is not None and read_manifest(path).weights != "run":
                raise JaxLLMError(f"revision={revision!r} applies to hub ids and to runs, but {path} is neither.")
            return path, None
        if path.exists():
            advice = _NO_GGUF if path.suffix == ".gguf" else "Give the folder that holds config.json and the weights."
            raise JaxLLMError(f"{path} is a file. {advice}")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise JaxLLMError(f"{path} is neither an existing folder nor a hub id of the form owner/name.")
    from jaxllm.checkpoints import hub

    return hub.download(source, revision, needed, wanted), source
