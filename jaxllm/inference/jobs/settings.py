"""What decides a batch job's results besides its prompts. One file holds only results of the same settings."""

import hashlib
import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from checkpoints_convert.contents import checksum
from jaxllm.checkpoints.side_files import READ_FOR_GENERATING, READ_FOR_TEXT, side_files
from jaxllm.checkpoints.source import Origin
from jaxllm.devices.sharding import on_mesh
from jaxllm.model.decoder import Decoder

FORMAT_VERSION = 3  # of a line's settings. Those of version 1 do not state it.
_DECIDING_OPTIONS = ("dtype", "window", "quantize", "kv_dtype", "image_tokens")


@dataclass(frozen=True)
class Settings:
    model: str
    origin: Origin
    max_length: int
    chat: bool
    token_ids: bool
    loading: dict[str, Any]
    sampling: dict[str, Any]
    held_weights: str | None = None  # a checksum, if the model is in memory, where it may differ from its files

    @cached_property
    def recorded(self) -> dict[str, Any]:
        source, description = self.origin.source, self.origin.description
        texts = map(checksum, side_files(source.files, READ_FOR_TEXT) if source else ())
        return self._given() | {
            "format_version": FORMAT_VERSION,
            "weights": self._weights(whole=True),
            "token_ids": self.token_ids,
            "max_length": self.max_length,
            "config": _digest(description.portable_config, description.spec.window),
            "generation_config": _digest(*map(self.origin.side_json, READ_FOR_GENERATING)),
            "tokenizer": _digest(*texts),
        }

    def fault_in(self, stored: dict[str, Any]) -> str | None:
        """Why a line with those settings does not belong with this run's."""
        version = stored.get("format_version", 1)
        if version not in range(1, FORMAT_VERSION + 1):
            return f"has format version {version}, and this jaxllm reads up to {FORMAT_VERSION} (upgrade it)"
        if version == 1 and self.origin.source and self.origin.source.stored:
            return "was made by a release that ignored this model's lm_head.weight"
        own = self.recorded | {"format_version": version} if version > 1 else self._as_first_recorded
        if keys := sorted(key for key in {*stored, *own} if stored.get(key) != own.get(key)):
            theirs, ours = (json.dumps({key: each.get(key) for key in keys}) for each in (stored, own))
            return f"was made with {theirs}, and this run has {ours}"
        return None

    @cached_property
    def _as_first_recorded(self) -> dict[str, Any]:
        return self._given() | {"weights": self._weights(whole=False)}

    def _weights(self, *, whole: bool) -> str | None:
        source = self.origin.source
        return self.held_weights or (source.short_fingerprint(whole=whole) if source else None)

    def _given(self) -> dict[str, Any]:
        """As they read back from JSON, and with a digest for a schema, which each line would otherwise repeat."""
        deciding = {name: self.loading[name] for name in _DECIDING_OPTIONS if name in self.loading}
        given = {"model": self.model, "chat": self.chat} | deciding | self.sampling
        if given.get("json_schema"):
            given["json_schema"] = _digest(json.dumps(given["json_schema"]))  # the order of its keys matters
        return json.loads(json.dumps(given, default=lambda dtype: jnp.dtype(dtype).name))


def checksum_of_weights(model: Decoder) -> str:
    """All hosts must call it. It does not depend on how the weights are sharded."""
    with on_mesh(model.backend.mesh):
        return f"{int(_summed_bits(jax.tree.leaves(model))):08x}"


@jax.jit
def _summed_bits(arrays: list[Array]) -> UInt32[Array, ""]:
    total = jnp.uint32(0)
    for array in arrays:
        bits = jax.lax.bitcast_convert_type(array.astype(jnp.float32), jnp.uint32)
        total += ((bits ^ bits >> 16) * (bits >> 15 | 1)).sum(dtype=jnp.uint32)  # mixed, so that changes do not cancel
    return total


def _digest(*parts: Any) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:8]
