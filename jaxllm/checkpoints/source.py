"""From what the user typed to a folder, its description and its weights."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from etils.epath import Path

from checkpoints_convert.paths import as_path, resolved
from jaxllm.checkpoints.manifest import CARRIED_FOLDER, MANIFEST_FILE, Manifest, read_manifest, step_folder
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.families.presets import config_path, is_preset, preset_names
from jaxllm.files import read_json
from jaxllm.shapes import parameter_layouts

if TYPE_CHECKING:
    from checkpoints_convert.mapping import Weights
    from jaxllm.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

_TOKENIZER_FILES = ("token*.json*", "*.model", "*_tokens*.json", "chat_template.*", "vocab.*", "merges.txt")
# Only files with such names travel into an export, so that data kept beside a model stays behind. Code is copied for
# other libraries' sake, and never run.
_SIDE_FILES = (*_TOKENIZER_FILES, "*config.json", "*.py", "README*", "*LICEN[CS]E*", "NOTICE*", "USE_POLICY*")
_OPENING_FILES = (*_SIDE_FILES, "*.index.json", MANIFEST_FILE)
_CONFIG_FILES = ("*config.json", "modeling_*.py", MANIFEST_FILE)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None
    manifest: Manifest
    description: Description
    step: Path | None = None  # of a run: the saved state to read
    base: "Source | None" = None  # of adapters: given in place of the one that they name

    @property
    def adapter(self) -> bool:
        return self.manifest.lora is not None

    @property
    def name(self) -> str:
        """With `revision`, it finds these same weights later and from any working folder."""
        return self.hub_id or str(resolved(self.folder))

    @property
    def revision(self) -> str | None:
        return self.folder.name if self.hub_id else self.step.parent.name if self.step else None

    @cached_property
    def tokenizer(self) -> "Tokenizer | None":
        from jaxllm.text.tokenizer import read_tokenizer  # which `plan` need not wait for

        return read_tokenizer(self.folder)

    @property
    def origin(self) -> "Origin":
        return Origin(self.description, self, self.folder)

    def fingerprint(self) -> str:
        """Differs if the weights do."""
        from jaxllm.checkpoints.runs import fingerprint

        return self.revision if self.hub_id and self.revision else fingerprint(self.open_weights())[:16]

    def open_weights(self, *, with_tower: bool = False, strict: bool = True) -> "Weights":
        """Checks every tensor's name, shape and dtype, and reads none. A hub model is downloaded only now."""
        weights = self._weights(strict=strict)
        if with_tower and self.description.tower:
            with as_refusals(f"read {self.folder}"):
                weights.check(tensor_mapping(self.description.tower), self.folder)
        return weights

    def _weights(self, *, strict: bool) -> "Weights":
        leaves, carried = tensor_mapping(self.description), self.description.carried
        with as_refusals(f"read {self.folder}"):
            if self.adapter:
                return self._merged_weights()
            if self.manifest.weights != "safetensors":
                from checkpoints_convert.orbax_io import OrbaxWeights  # slow to import, as are the others
                from jaxllm.checkpoints.quantized import Widened

                apart = self.folder / CARRIED_FOLDER if self.step else None
                stored = partial(
                    OrbaxWeights,
                    self.step or self.folder,
                    carried=carried,
                    tensors=self.manifest.tensors,
                    carried_folder=apart,
                    strict=strict,
                )
                return Widened(stored, self.description) if self.manifest.quantize else stored(leaves)
            from checkpoints_convert.safetensors_io import SafetensorsWeights

            if self.hub_id:
                from jaxllm.checkpoints import hub

                hub.download_weights(self.hub_id, self.folder)
            return SafetensorsWeights(self.folder, leaves, carried, strict=strict)

    def _merged_weights(self) -> "Weights":
        from jaxllm.checkpoints.runs import MergedWeights, fingerprint

        named, lora = self.manifest.base, self.manifest.lora
        assert named and lora and self.step
        with blaming(f"{self.folder} holds adapters, and their base does not open (name another with `base`)"):
            base = self.base or open_source(named.source, named.revision)
            weights = base.open_weights()
        if parameter_layouts(base.description.spec) != parameter_layouts(self.description.spec):
            raise JaxLLMError(f"{base.name} has other shapes than the model that {self.folder} adapts.")
        if not self.base and fingerprint(weights) != named.fingerprint:
            raise JaxLLMError(
                f"{base.name} has changed since {self.folder} was trained on it. To use it, name it with `base`."
            )
        return MergedWeights(weights, base.description, lora, self.step)


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a model came from, which is what saving it needs besides its weights."""

    description: Description
    source: Source | None = None  # None for random weights
    folder: Path | None = None  # of its tokenizer
    seed: int = 0  # of random weights

    def side_files(self) -> list[Path]:
        files = side_files(self.folder) if self.folder else []
        return files if self.source else [path for path in files if _matches(path.name, _TOKENIZER_FILES)]

    def side_json(self, name: str) -> dict[str, Any]:
        return read_json(self.source.folder / name, optional=True) if self.source else {}


def side_files(folder: Path) -> list[Path]:
    return [path for path in sorted(folder.iterdir()) if _matches(path.name, _SIDE_FILES) and path.is_file()]


def open_source(
    source: Location | Source, revision: str | None = None, window: int | None = None, base: Location | None = None
) -> Source:
    if isinstance(source, Source):  # the command line opens it ahead of `load`, and a hub is slow to answer
        return source
    opened = _open(*find_folder(source, revision), window)
    if base is not None and not opened.adapter:
        raise JaxLLMError(f"base is for adapters, and {source} holds none.")
    with as_refusals(f"read {source}"):
        step = step_folder(opened.folder, revision) if opened.manifest.weights == "run" else None
    return replace(opened, step=step, base=None if base is None else open_source(base))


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
    if hub_id and manifest.weights != "safetensors":
        raise JaxLLMError(f"{hub_id} is in jaxllm's own format. Fetch it with `hf download`, and give its folder.")
    description = describe(read_json(config), str(config), folder, manifest.window if window is None else window)
    return Source(folder, hub_id, manifest, replace(description, quantize=manifest.quantize))


def find_folder(
    source: Location, revision: str | None, files: tuple[str, ...] = _OPENING_FILES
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
            raise JaxLLMError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise JaxLLMError(f"{path} is neither an existing folder nor a hub id of the form owner/name.")
    from jaxllm.checkpoints import hub

    return hub.download(source, revision, files, ignore="*/*"), source


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
