"""What decides a batch job's results besides its prompts. One file holds only results of the same settings."""

import json
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import jax.numpy as jnp

from checkpoints_convert.contents import checksum
from jaxllm.batch.checksums import checksum_of_structure, checksum_of_weights, digest
from jaxllm.checkpoints.fingerprint import fingerprint
from jaxllm.checkpoints.mapping import tensor_mapping
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import READ_FOR_GENERATING, READ_FOR_TEXT, side_files
from jaxllm.checkpoints.source import Origin
from jaxllm.model.decoder import Decoder
from jaxllm.requests.prepare import RequestBuilder

FORMAT_VERSION = 4  # of a line's settings. Those of version 1 do not state it.
_OLD_DEFAULT_LENGTH = 4096  # max_length, before version 4
_DECIDING_OPTIONS = ("dtype", "window", "quantize", "kv_dtype", "image_tokens")
_PROBE = "A  b\n1234 é野"  # its ids show how a tokenizer opens and divides a text


@dataclass(frozen=True)
class Settings:
    model: str
    origin: Origin
    max_length: int
    chat: bool
    token_ids: bool
    loading: dict[str, Any]
    sampling: dict[str, Any]
    has_images: bool
    held: dict[str, str | None]  # `held_checksums`, if the model is in memory
    old_weights: str | None  # `old_checksum`, if the model is in memory and the file has lines that need it

    @cached_property
    def recorded(self) -> dict[str, Any]:
        vision = {"vision_weights": self._vision_weights()} if self.has_images else {}
        weights = self.held or {"weights": self._stored_weights(whole=True)}
        return self._common | {"format_version": FORMAT_VERSION} | weights | vision

    def fault_in(self, stored: dict[str, Any]) -> str | None:
        """Why a line with those settings does not belong with this run's."""
        version = stored.get("format_version", 1)
        if version not in range(1, FORMAT_VERSION + 1):
            return f"has format version {version}, and this jaxllm reads up to {FORMAT_VERSION} (upgrade it)"
        if version == 1 and self.origin.source and self.origin.source.stored:
            return "was made by a release that ignored this model's lm_head.weight"
        own = self._as_recorded_by(version)
        if version < 4 and stored.get("max_length") == _OLD_DEFAULT_LENGTH < self.max_length:
            own = own | {"max_length": _OLD_DEFAULT_LENGTH}
        keys = {*stored, *own}
        if not ("vision_weights" in stored and self.has_images):  # prompts with images may have been added since
            keys.discard("vision_weights")
        if differing := sorted(key for key in keys if stored.get(key) != own.get(key)):
            theirs, ours = (json.dumps({key: each.get(key) for key in differing}) for each in (stored, own))
            return f"was made with {theirs}, and this run has {ours}"
        return None

    def _as_recorded_by(self, version: int) -> dict[str, Any]:
        if version == FORMAT_VERSION:
            return self.recorded
        weights = self.old_weights if self.held else self._stored_weights(whole=version > 1)
        return (self._common | {"format_version": version} if version > 1 else self._given) | {"weights": weights}

    def _stored_weights(self, *, whole: bool) -> str | None:
        return self.origin.source.short_fingerprint(whole=whole) if self.origin.source else None

    def _vision_weights(self) -> str | None:
        """The model's own fingerprint leaves out the vision tower. On the hub, the commit stands for both."""
        source, tower = self.origin.source, self.origin.description.tower
        if not (source and tower) or (source.hub_id and not source.adapter):
            return None
        with as_refusals(f"read {source.folder}"):
            weights = source.open_weights(with_tower=True)
            return fingerprint(weights.mapped_as(tensor_mapping(tower), source.folder, {}))[:16]

    @cached_property
    def _common(self) -> dict[str, Any]:
        """What every version since 2 has."""
        source, description = self.origin.source, self.origin.description
        texts = map(checksum, side_files(source.files, READ_FOR_TEXT) if source else ())
        return self._given | {
            "token_ids": self.token_ids,
            "max_length": self.max_length,
            "config": digest(description.portable_config, description.spec.window),
            "generation_config": digest(*map(self.origin.side_json, READ_FOR_GENERATING)),
            "tokenizer": digest(*texts),
        }

    @cached_property
    def _given(self) -> dict[str, Any]:
        """As they read back from JSON, and with a digest for a schema, which each line would otherwise repeat."""
        deciding = {name: self.loading[name] for name in _DECIDING_OPTIONS if name in self.loading}
        given = {"model": self.model, "chat": self.chat} | deciding | self.sampling
        if given.get("json_schema"):
            given["json_schema"] = digest(json.dumps(given["json_schema"]))  # the order of its keys matters
        return json.loads(json.dumps(given, default=lambda dtype: jnp.dtype(dtype).name))


def held_checksums(model: Decoder, origin: Origin, builder: RequestBuilder) -> dict[str, str | None]:
    """A model in memory may be edited, and its files may have changed since it loaded. All hosts must call it."""
    tokenizer, defaults = builder.tokenizer, builder.defaults
    text: list[Any] = [defaults.options.model_dump(mode="json", exclude_defaults=True), asdict(defaults.rules)]
    text += [sorted(defaults.stop_ids), sorted(defaults.suppressed_ids)]
    if tokenizer:
        text += [tokenizer.decode(range(tokenizer.vocab_size)), tokenizer.encode(_PROBE), tokenizer.chat_template]
    return {
        "weights": checksum_of_weights(model),
        "structure": checksum_of_structure(model, origin),
        "loaded_text_settings": digest(text),
    }
