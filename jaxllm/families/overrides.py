"""Changing a described model for an ablation, so that no name that a user gives is ignored."""

import re
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from jaxllm.errors import JaxLLMError, brief, validated
from jaxllm.families import describe
from jaxllm.families.description import Description
from jaxllm.spec import ModelSpec
from jaxllm.spec.switches import Switches

# Published configs hold these keys, which say nothing of the text model's arithmetic.
_INERT = re.compile(
    r"_.*|architectures|auto_map|.*_token_(id|index)|.*dtype|transformers_version|use_cache|initializer_range|"
    r".*dropout|tokenizer_class|linear_type|pretraining_tp|.*_config|.*(image|vision|audio|video).*"
)
# These shape no layer, but set where replies stop, and how texts begin and are padded.
_TOKEN_KEYS = ("eos_token_id", "bos_token_id", "pad_token_id")


def overridden(description: Description, overrides: Mapping[str, Any], window: int | None) -> Description:
    """Each name is a switch, or else a key of the config. `window` is the one that the user gave, if any."""
    if not isinstance(overrides, Mapping):
        raise JaxLLMError(f"overrides must be a dict of names and values, not {brief(overrides)}.")
    switches = {name: value for name, value in overrides.items() if name in Switches.model_fields}
    keys = {name: value for name, value in overrides.items() if name not in switches}
    if keys:
        description = _with_keys(description, keys, window)
    spec = validated(Switches, switches, "overrides").applied_to(description.spec)
    if spec == description.spec:
        return description
    named = tuple(f"overrides has {name}={value!r}" for name, value in sorted(switches.items()))
    return replace(description, spec=spec, switched=named)


def check_unread_keys(config: Mapping[str, Any], *, refuse_switches: bool) -> None:
    """Warns of keys that the family does not read. One that spells a switch can be refused, since it was meant."""
    spec = _spec_of(config)
    unread = [
        key
        for key in _text_part(config)
        if not _INERT.fullmatch(str(key)) and _spec_of(_merged(config, {key: object()})) == spec
    ]
    for key in unread:
        name, value = str(key).removeprefix("use_"), _text_part(config)[key]
        if refuse_switches and name in Switches.model_fields:
            raise JaxLLMError(f"This family's config has no key {key}. Give overrides={{{name!r}: {brief(value)}}}.")
    if unread:
        warnings.warn(
            f"This family does not read these keys of the config: {', '.join(map(str, unread))}.", stacklevel=4
        )


def _with_keys(description: Description, keys: Mapping[str, Any], window: int | None) -> Description:
    config = description.portable_config
    changed = describe(_merged(config, keys), "The config with overrides", window=window)
    for key, value in keys.items():
        others = {name: other for name, other in keys.items() if name != key}
        is_as_stated = key in _text_part(config) and _text_part(config)[key] == value
        changes_forms = key == "quantization_config" and changed.quantization != description.quantization
        is_fine = is_as_stated or changes_forms or key in _TOKEN_KEYS
        if not is_fine and _spec_of(_merged(config, others), window) == changed.spec:
            raise JaxLLMError(
                f"overrides: {key}={brief(value)} changes nothing. Give a key of the config that does, "
                f"or one of {', '.join(Switches.model_fields)}."
            )
    # Files beside the config may have settled the window, and that stands unless a key has changed it.
    unchanged = _spec_of(config, window)
    if changed.spec.window and unchanged and description.spec.window and changed.spec.window == unchanged.window:
        return replace(changed, spec=changed.spec.with_window(description.spec.window))
    return changed


def _text_part(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config["text_config"] if isinstance(config.get("text_config"), Mapping) else config


def _merged(config: Mapping[str, Any], keys: Mapping[str, Any]) -> dict[str, Any]:
    text = {**_text_part(config), **keys}
    if _text_part(config) is config:
        return text
    outer = {key: value for key, value in keys.items() if key in ("tie_word_embeddings", *_TOKEN_KEYS)}  # read there
    return {**config, **outer, "text_config": text}


def _spec_of(config: Mapping[str, Any], window: int | None = None) -> ModelSpec | None:
    try:
        return describe(dict(config), "The config", window=window).spec
    except JaxLLMError:
        return None
