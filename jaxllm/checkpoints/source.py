"""An opened checkpoint, which reads its weights, and the origin of a model that was made from one."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from etils.epath import Path

from checkpoints_convert.leaves import Leaf
from checkpoints_convert.paths import resolved
from checkpoints_convert.watch import Guard
from jaxllm.checkpoints.layout import Layout
from jaxllm.checkpoints.manifest import CARRIED_FOLDER, Base, Manifest
from jaxllm.checkpoints.mapping import leaves_by_path, tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import (
    side_files,
)
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.families.description import Description
from jaxllm.files import read_json
from jaxllm.spec.models import Place
from jaxllm.spec.storage import Forms, places_in

if TYPE_CHECKING:
    from checkpoints_convert.mapping import Weights
    from jaxllm.checkpoints.changes import Changes
    from jaxllm.text.tokenizer import Tokenizer

Location = str | os.PathLike[str]

NO_BASE = "{} holds adapters, and their base does not open (name another with `base`)"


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

    @cached_property
    def forms(self) -> Forms:
        """Those of the matrices that were published quantized, in a model that holds its adapters apart."""
        return self._forms(merged=False)

    @cached_property
    def merged_forms(self) -> Forms:
        """Those that are left once the adapters are merged in, as they are to write a checkpoint."""
        return self._forms(merged=True)

    def _forms(self, *, merged: bool) -> Forms:
        """A matrix that has changed no longer has its codes. Quantizing it again would round the change away."""
        if not self.adapter:
            return forms_in(self.description)
        if not self.base and not self.description.quantization:  # a run has its base's config, so that need not open
            return Forms()
        changed = {*self._changed_places(merged=merged)}
        return Forms(item for item in self._opened_base._forms(merged=merged).items() if item[0] not in changed)

    def _changed_places(self, *, merged: bool) -> Iterator[Place]:
        spec, lora = self.description.spec, self.manifest.lora
        if self.changes is not None:
            tensors = {name for name, change in self.changes.items() if merged or change.replaces}
            for path, leaf in leaves_by_path(self.description).items():
                layers = zip(places_in(spec, path), leaf.layers, strict=True)
                yield from (place for place, layer in layers if not tensors.isdisjoint(layer.tensors))
            return
        assert lora
        if lora.tokens:
            yield from ((None, path) for path in spec.token_tables)
        if merged:
            for path, adapted in lora.adapted(spec).items():
                yield from (places_in(spec, path)[entry] for entry in adapted.entries)

    @property
    def is_bfloat16(self) -> bool:
        """Whether BF16 holds these weights without loss. A run of all weights has its base's config, and float32."""
        config = self.description.portable_config
        is_trained = self.step is not None and not self.adapter
        return bool(self.forms) or (not is_trained and (config.get("dtype") or config.get("torch_dtype")) == "bfloat16")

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
        description = self.description
        if self.step and self.adapter and description.quantization:
            base = self._opened_base.origin.description  # whose files say which matrices are quantized
            if base.portable_config.get("quantization_config") == description.portable_config["quantization_config"]:
                description = replace(description, quantization=base.quantization)
        return Origin(description, self, self.files, adapted=self.adapter or description.merged)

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

    def stored_name(self, published: str) -> str:
        """The name that a tensor has in these files, or had in those that they were converted from."""
        return self.description.module_name(published) if self._has_module_names else published

    @cached_property
    def _has_module_names(self) -> bool:
        from checkpoints_convert.safetensors_io import SafetensorsWeights

        if self.adapter or not self.description.modules:
            return False
        self.download()
        names = self.manifest.tensors or SafetensorsWeights(self.folder, [], ".*", strict=False).tensors
        return all(name == self.description.module_name(name) for name in names)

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
        if not description.stored_as:
            return self._stored_weights(tensor_mapping(description), description.carried, strict=strict)
        from jaxllm.checkpoints.quantized import Dequantized

        layout = Layout(description)
        stored = self._stored_weights(layout.leaves, layout.carried, layout, strict=strict)
        return Dequantized(stored, layout, description, self.folder, strict=strict)

    def _stored_weights(
        self, leaves: list[Leaf], carried: str, layout: Layout | None = None, *, strict: bool
    ) -> "Weights":
        description = self.description
        options: dict[str, Any] = {"carried": carried, "strict": strict, "guard": self.reading}
        if self.manifest.weights == "safetensors":
            from checkpoints_convert.safetensors_io import SafetensorsWeights

            self.download()
            return SafetensorsWeights(self.folder, leaves, rename=description.published_name, **options)
        from checkpoints_convert.orbax_io import OrbaxWeights  # slow to import, as are the others
        from jaxllm.checkpoints.quantized import int8_tensors

        tensors = {description.published_name(name): info for name, info in self.manifest.tensors.items()}
        if layout and description.quantize:
            tensors = int8_tensors(tensors, layout)
        options |= {"tensors": tensors, "carried_folder": self.step and self.folder / CARRIED_FOLDER}
        return OrbaxWeights(self.step or self.folder, leaves, **options)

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
        base = self._opened_base
        with blaming(NO_BASE.format(self.folder)):
            if named.whole_fingerprint is None:  # as in a run of the first release
                base = base.as_trained(self.description)
            base.open_weights()
        own, theirs = (dict(x.description.spec.parameters) for x in (self, base))
        for table in (*self.description.spec.token_tables, "head") if lora.tokens else ():
            # Their new rows are checked as they are merged.
            own[table] = theirs[table] = own["embedding"]
        if own != theirs:
            raise JaxLLMError(f"{base.name} has other shapes than {self.folder} adapts, or ties lm_head otherwise.")
        if not self.base and not base.is_base(named):
            raise JaxLLMError(
                f"{base.name} has changed since {self.folder} was trained on it. To use it, name it with `base`."
            )
        with self.reading():
            return base, read_adapters(self.step, lora, self.description)

    @cached_property
    def _opened_base(self) -> "Source":
        from jaxllm.checkpoints.opening import open_source  # which imports this module

        if self.base:
            return self.base
        assert self.manifest.base
        with blaming(NO_BASE.format(self.folder)):
            named = self.manifest.base
            return open_source(named.source, named.revision, with_adapter=self.manifest.base_has_adapter)

    def _merged_weights(self) -> "Weights":
        from jaxllm.checkpoints.changes import MergedWeights

        base, changes = self.base_and_changes()
        with blaming(NO_BASE.format(self.folder) if self.folder != base.folder else None):
            weights = base.open_weights()
        with blaming(str(self.folder)):
            return MergedWeights(weights, base.description, self.description, changes)


def forms_in(description: Description) -> Forms:
    """Those of the matrices that its config quantizes."""
    return Layout(description).forms if description.quantization else Forms()


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a model came from, which is what saving it needs besides its weights."""

    description: Description
    source: Source | None = None  # None for random weights
    folder: Path | None = None  # of its tokenizer and other side files
    seed: int = 0  # of random weights
    adapted: bool = False  # whether the model has adapters, merged or not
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
