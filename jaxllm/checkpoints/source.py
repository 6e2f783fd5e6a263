"""From what the user typed to a folder, its description and its weights."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from etils.epath import Path

from checkpoints_convert.contents import ADAPTER_CONFIG, ADAPTER_FILE, MARKER
from checkpoints_convert.errors import some_of
from checkpoints_convert.leaves import Leaf
from checkpoints_convert.paths import as_path, resolved
from checkpoints_convert.watch import Guard, watch
from jaxllm.checkpoints.manifest import CARRIED_FOLDER, Base, Manifest, read_manifest, step_folder
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.peft_config import read_peft_config
from jaxllm.checkpoints.peft_folder import holds_peft_adapter, merged_side_files, named_base
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import (
    READ_FOR_CONFIG,
    READ_FOR_MODEL,
    READ_FOR_TEXT,
    SIDE_FILES,
    side_files,
)
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.families.presets import config_path, is_preset, preset_names
from jaxllm.files import read_json

if TYPE_CHECKING:
    from checkpoints_convert.mapping import Weights
    from jaxllm.checkpoints.changes import Changes
    from jaxllm.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

_WEIGHT_FILES = ("_METADATA", "model.safetensors", "model.safetensors.index.json")
_WRITTEN_WITH_WEIGHTS = (*_WEIGHT_FILES, "jaxllm.json")
_NO_BASE = "{} holds adapters, and their base does not open (name another with `base`)"
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class Source:
    folder: Path
    hub_id: str | None
    manifest: Manifest
    description: Description
    unchanged: Guard  # refuses once the checkpoint has been replaced
    stored: Description | None = None  # how its files are laid out, if a stored head makes the model differ from that
    step: Path | None = None  # of a run: the saved state to read
    base: "Source | None" = None  # of `changes`; or of a run's adapters, if given in place of the one that they name
    changes: "Changes | None" = None  # to the weights of `base`, such as those of a PEFT adapter
    side_folder: Path | None = None  # if its tokenizer and other side files are not all in `folder`

    @property
    def files(self) -> Path:
        """The folder of its side files."""
        return self.side_folder or self.folder

    @property
    def adapter(self) -> bool:
        return self.manifest.lora is not None or self.changes is not None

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

        with as_refusals(f"read {self.folder}"), self.unchanged():
            return read_tokenizer(self.files)

    @property
    def origin(self) -> "Origin":
        return Origin(self.description, self, self.files)

    @cached_property
    def fingerprint(self) -> str:
        """Differs if any weight does. It reads them all."""
        from jaxllm.checkpoints.fingerprint import fingerprint

        with as_refusals(f"read {self.folder}"):
            return fingerprint(self.open_weights())

    @cached_property
    def first_rows_fingerprint(self) -> str:
        from jaxllm.checkpoints.fingerprint import first_rows_fingerprint

        with as_refusals(f"read {self.folder}"):
            return first_rows_fingerprint(self.open_weights())

    def short_fingerprint(self, *, whole: bool = True) -> str:
        """On the hub, the commit stands for the weights."""
        if self.hub_id and not self.adapter:
            return self.folder.name
        return (self.fingerprint if whole else self.first_rows_fingerprint)[:16]

    def is_base(self, named: Base) -> bool:
        """Whether these are the weights that some adapters were trained on."""
        if self.hub_id and (self.name, self.revision) == (named.source, named.revision):
            return True
        if self.first_rows_fingerprint != named.fingerprint:
            return False
        return named.whole_fingerprint is None or self.fingerprint == named.whole_fingerprint

    def as_trained(self, run: Description) -> "Source":
        """The first release ignored a stored head that the config ties, and the runs that it began keep to that."""
        if self.stored and run.spec.head_rows is None and self.description.spec.head_rows is not None:
            return replace(self, description=self.stored, stored=None)
        return self

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Goes around each read of the weights."""
        with self.unchanged():
            if not self.step:
                yield
                return
            from jaxllm.checkpoints.damage import naming_earlier_step

            with naming_earlier_step(self.step):
                yield

    def open_weights(self, *, with_tower: bool = False, strict: bool = True) -> "Weights":
        """Checks every tensor's name, shape and dtype, and reads none. A hub model is downloaded only now."""
        with as_refusals(f"read {self.folder}"):
            weights = self._merged_weights() if self.adapter else self._weights(strict=strict)
            if self.stored:
                embedding = {self.stored.model_tensors["embedding"]: self.description.model_tensors["embedding"]}
                weights = weights.mapped_as(tensor_mapping(self.description), self.folder, embedding)
            if with_tower and self.description.tower:
                weights.check(tensor_mapping(self.description.tower), self.folder)
        return weights

    def download(self, written: dict[Path, int] | None = None) -> None:
        """Fetches a hub model's weights, if the disks have room for them and for what will be `written`."""
        if self.base:
            self.base.download(written)
        elif self.hub_id:
            from jaxllm.checkpoints import hub

            with as_refusals(f"download {self.hub_id}"):
                hub.download_weights(self.hub_id, self.folder, written)

    def _weights(self, *, strict: bool) -> "Weights":
        description = self.stored or self.description
        leaves = tensor_mapping(description)
        options: dict[str, Any] = {"carried": description.carried, "strict": strict, "guard": self.reading}
        if self.manifest.weights == "safetensors":
            from checkpoints_convert.safetensors_io import SafetensorsWeights

            self.download()
            return SafetensorsWeights(self.folder, leaves, **options)
        from checkpoints_convert.orbax_io import OrbaxWeights  # slow to import, as are the others
        from jaxllm.checkpoints.quantized import Widened

        options |= {"tensors": self.manifest.tensors, "carried_folder": self.step and self.folder / CARRIED_FOLDER}

        def stored(leaves: list[Leaf]) -> "Weights":
            return OrbaxWeights(self.step or self.folder, leaves, **options)

        return Widened(stored, description) if self.manifest.quantize else stored(leaves)

    def with_changes(self, description: Description, changes: "Changes") -> "Source":
        """These weights, changed so that they are those of `description`."""
        return replace(self, description=description, stored=None, base=self, changes=changes)

    def base_and_changes(self) -> tuple["Source", "Changes"]:
        """Of a source that holds adapters."""
        if self.base and self.changes is not None:
            return self.base, self.changes
        from jaxllm.checkpoints.runs import read_adapters

        named, lora = self.manifest.base, self.manifest.lora
        assert named and lora and self.step
        with blaming(_NO_BASE.format(self.folder)):
            base = self.base or open_source(named.source, named.revision, with_adapter=self.manifest.base_has_adapter)
            if named.whole_fingerprint is None:  # as in a run of the first release
                base = base.as_trained(self.description)
            base.open_weights()
        own, theirs = (dict(x.description.spec.parameters) for x in (self, base))
        for table in ("embedding", "head") if lora.tokens else ():  # whose new rows are checked as they are merged
            own[table] = theirs[table] = own["embedding"]
        if own != theirs:
            raise JaxLLMError(f"{base.name} has other shapes than {self.folder} adapts, or ties lm_head otherwise.")
        if not self.base and not base.is_base(named):
            raise JaxLLMError(
                f"{base.name} has changed since {self.folder} was trained on it. To use it, name it with `base`."
            )
        with self.reading():
            return base, read_adapters(self.step, lora, self.description)

    def _merged_weights(self) -> "Weights":
        from jaxllm.checkpoints.changes import MergedWeights

        base, changes = self.base_and_changes()
        with blaming(_NO_BASE.format(self.folder) if self.folder != base.folder else None):
            weights = base.open_weights()
        with blaming(str(self.folder)):
            return MergedWeights(weights, base.description, self.description, changes)


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a model came from, which is what saving it needs besides its weights."""

    description: Description
    source: Source | None = None  # None for random weights
    folder: Path | None = None  # of its tokenizer and other side files
    seed: int = 0  # of random weights
    # The arrays as they were loaded, for as long as a model holds them. They show which weights are still the source's.
    loaded: WeakValueDictionary[str, Any] = field(default_factory=WeakValueDictionary)

    def side_files(self) -> list[Path]:
        return side_files(self.folder) if self.folder else []

    def carried_weights(self) -> "Weights | None":
        """The source's tensors that are no part of the text model, such as a vision tower's."""
        from checkpoints_convert.mapping import tensor_shapes

        if not self.source:
            return None
        weights, mapped = self.source.open_weights(), tensor_shapes(tensor_mapping(self.description))
        # A spare copy of a tied head would no longer equal the embedding.
        return weights.only(weights.tensors.keys() - mapped.keys() - {self.description.model_tensors["head"]})

    def side_json(self, name: str) -> dict[str, Any]:
        return read_json(self.folder / name, optional=True) if self.folder else {}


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
    return with_stored_head(open_by_config(source, revision, window, base, with_adapter=with_adapter))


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


def with_stored_head(source: Source) -> Source:
    """As transformers does: a head stored alone is the embedding too, and one that differs from it is not tied."""
    from jaxllm.checkpoints import tying

    tied, names = source.description, source.description.model_tensors
    if source.step or source.adapter or tied.spec.head_rows is not None or not tied.prefers_stored_head:
        return source
    with as_refusals(f"read {source.folder}"):
        stored = _names_if_head_is_stored(source)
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

        if not hub.may_hold(source.hub_id, source.folder, source.description.model_tensors["head"]):
            return set()
        source.download()
    try:
        return set(source.manifest.tensors or source.open_weights(strict=False).tensors)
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
            if path.is_file():
                return describe(read_json(path), str(path), path.parent, window)
            if "/" not in str(path) and not path.exists():
                raise JaxLLMError(f"{config!r} is neither a path nor a preset. Presets: {', '.join(preset_names())}.")
    folder, hub_id = find_folder(config, revision, READ_FOR_CONFIG, ())
    with as_refusals(f"read {config}"):
        if not (folder / MARKER).exists() and (folder / ADAPTER_CONFIG).exists():  # an adapter costs what its base does
            with blaming(f"{config} holds adapters, and their base does not open"):
                folder, hub_id = find_folder(*named_base(folder), READ_FOR_CONFIG, ())
    return _open(folder, hub_id, window).description


def _open_peft(folder: Path, hub_id: str | None, window: int | None, given_base: Location | Source | None) -> Source:
    from jaxllm.checkpoints.peft_import import read_peft

    config, manifest = read_peft_config(folder), read_manifest(folder)
    window = manifest.window if window is None else window
    has_weights = (folder / MARKER).exists() and (hub_id or any((folder / name).exists() for name in _WEIGHT_FILES))
    with blaming(_NO_BASE.format(hub_id or folder)):
        if given_base is not None:
            base = open_source(given_base, None, window, with_adapter=False)
        elif has_weights and not (hub_id and config.base_model_name_or_path):  # on the hub, those are often merged
            base = with_stored_head(_open(folder, hub_id, window))
        else:
            base = open_source(*named_base(folder), window, with_adapter=False)
    unchanged: Guard = nullcontext if hub_id else watch(folder / ADAPTER_FILE)
    with blaming(str(hub_id or folder)), unchanged():
        description, changes = read_peft(folder, config, base.description)
    files = merged_side_files(base.files, folder, description.portable_config)
    own = Manifest(weights="safetensors", window=description.spec.window, quantize=base.manifest.quantize)
    return Source(folder, hub_id, own, description, unchanged, base=base, changes=changes, side_folder=files)


def _open(folder: Path, hub_id: str | None, window: int | None) -> Source:
    config = folder / "config.json"
    if not config.is_file():
        raise JaxLLMError(f"{hub_id or folder} has no config.json, so it is not a checkpoint.")
    telltale = next((folder / name for name in _WRITTEN_WITH_WEIGHTS if (folder / name).exists()), config)
    unchanged: Guard = nullcontext if hub_id else watch(telltale)  # a commit never changes
    manifest = read_manifest(folder)
    if hub_id and manifest.weights != "safetensors":
        raise JaxLLMError(f"{hub_id} is in jaxllm's own format. Fetch it with `hf download`, and give its folder.")
    description = describe(read_json(config), str(config), folder, manifest.window if window is None else window)
    return Source(folder, hub_id, manifest, replace(description, quantize=manifest.quantize), unchanged)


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
            raise JaxLLMError(f"{path} is a file. Give the folder that holds config.json and the weights.")
    if not isinstance(source, str) or not _HUB_ID.fullmatch(source):
        raise JaxLLMError(f"{path} is neither an existing folder nor a hub id of the form owner/name.")
    from jaxllm.checkpoints import hub

    return hub.download(source, revision, needed, wanted), source
