"""From what the user typed to a folder, its description and its weights."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.manifest import MANIFEST_FILE, Manifest, read_manifest
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.families.presets import config_path, preset_names
from jaxllm.files import read_json

if TYPE_CHECKING:
    from checkpoints_convert.mapping import Weights

Location = str | os.PathLike[str]

# Configs, tokenizers, templates and licences. Code is copied for other libraries' sake, and never run.
_SIDE_FILES = ("*.json", "*.jsonl", "*.jinja", "*.model", "*.py", "*.txt", "*.md", "LICENSE*", "NOTICE*")
_CONFIG_FILES = ("*config.json", "modeling_*.py", MANIFEST_FILE)
_OF_ONE_FORMAT = ("*.index.json", "commit_success.txt", MANIFEST_FILE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None
    manifest: Manifest
    description: Description

    def side_files(self) -> list[Path]:
        return [
            path
            for path in sorted(self.folder.iterdir())
            if path.is_file() and _matches(path.name, _SIDE_FILES) and not _matches(path.name, _OF_ONE_FORMAT)
        ]

    def open_weights(self) -> "Weights":
        """Checks every tensor's name, shape and dtype, and reads none. A hub model is downloaded only now."""
        from checkpoints_convert.safetensors_io import SafetensorsWeights  # slow to import, and `plan` needs none

        leaves, carried = tensor_mapping(self.description), self.description.carried
        with as_refusals(f"read {self.folder}"):
            if self.manifest.weights == "orbax":
                from checkpoints_convert.orbax_io import OrbaxWeights

                return OrbaxWeights(self.folder, leaves, carried, self.manifest.tensors)
            if self.hub_id:
                from jaxllm.checkpoints import hub

                hub.download_weights(self.hub_id, self.folder)
            return SafetensorsWeights(self.folder, leaves, carried)


def open_source(source: Location, revision: str | None = None, window: int | None = None) -> Source:
    return _open(*find_folder(source, revision), window)


def open_config(
    config: Location | Mapping[str, Any], revision: str | None = None, window: int | None = None
) -> Description:
    """A model without its weights: from a preset's name, a config, a config's path, or any source."""
    if isinstance(config, Mapping):
        return describe(dict(config), "The config", window=window)
    if revision is None and isinstance(config, str | os.PathLike):
        with as_refusals(f"read {config}"):
            path = as_path(config_path(config) if config in preset_names() else config)
            if path.is_file():
                return describe(read_json(path), str(path), path.parent, window)
            if "/" not in str(path) and not path.exists():
                raise JaxLLMError(f"{config!r} is neither a path nor a preset. Presets: {', '.join(preset_names())}.")
    return _open(*find_folder(config, revision, _CONFIG_FILES), window).description


def _open(folder: Path, hub_id: str | None, window: int | None) -> Source:
    config = folder / "config.json"
    if not config.is_file():
        raise JaxLLMError(f"{hub_id or folder} has no config.json, so it is not a checkpoint.")
    manifest = read_manifest(folder)
    if hub_id and manifest.weights == "orbax":
        raise JaxLLMError(f"{hub_id} is a converted checkpoint. Fetch it with `hf download`, and give its folder.")
    description = describe(read_json(config), str(config), folder, manifest.window if window is None else window)
    return Source(folder, hub_id, manifest, description)


def find_folder(
    source: Location, revision: str | None, files: tuple[str, ...] = _SIDE_FILES
) -> tuple[Path, str | None]:
    """The folder of a source, with its hub id if it has one. An existing path wins over a hub id."""
    if not isinstance(source, str | os.PathLike) or source == "":
        raise JaxLLMError(f"The source must be a folder or a hub id, not {source!r}.")
    with as_refusals(f"read {source}"):
        path = as_path(source)
        if path.is_dir():
            if revision is not None:
                raise JaxLLMError(f"revision={revision!r} applies to hub ids, but {path} is a folder.")
            return path, None
        if path.exists():
            raise JaxLLMError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise JaxLLMError(f"{path} is neither an existing folder nor a hub id of the form owner/name.")
    from jaxllm.checkpoints import hub

    return hub.download(source, revision, files, ignore="*/*"), source


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
