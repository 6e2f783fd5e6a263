"""Making a LanguageModel, from a checkpoint or with random weights."""

import warnings
from collections.abc import Mapping
from dataclasses import replace
from numbers import Integral
from typing import Any

from etils.epath import Path
from jax.sharding import Mesh

from checkpoints_convert.contents import ADAPTER_CONFIG
from checkpoints_convert.paths import as_path
from jaxllm.checkpoints.fill import fill_from
from jaxllm.checkpoints.opening import find_folder, open_config, open_source
from jaxllm.checkpoints.peft_folder import merged_side_files, named_base
from jaxllm.checkpoints.refusals import as_refusals
from jaxllm.checkpoints.side_files import READ_FOR_TEXT, side_files
from jaxllm.checkpoints.source import Location, Origin, forms_in
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh
from jaxllm.engine.compiler import enable_compile_cache
from jaxllm.engine.engines import EngineFactory
from jaxllm.engine.placement import Placement, Wanted, place
from jaxllm.engine.speculation import LOOKUP, checked_draft_tokens
from jaxllm.engine.vision import ImageEncoder
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.families.description import Description
from jaxllm.families.overrides import check_unread_keys, overridden
from jaxllm.families.presets import is_preset
from jaxllm.files import read_json
from jaxllm.language_model import LanguageModel
from jaxllm.model.initialisation import fill_randomly
from jaxllm.model.parameters import flat_arrays
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.spec.storage import Forms, Storage, checked_quantize
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer, read_tokenizer

_MERGED = "Loading in float32, since BF16 would round its merged adapters (their run or --adapter export loses nothing)"


def load(
    source: Location,
    *,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
    cache_gib: float | None = None,
    revision: str | None = None,
    base: Location | None = None,
    window: int | None = None,
    unstacked: bool | None = None,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    draft: Location | None = None,
    draft_tokens: int | None = None,
    prefix_cache_gib: float | None = None,
    image_tokens: int | None = None,
) -> LanguageModel:
    """Loads a hub id, a Hugging Face folder, a converted checkpoint, a run or a PEFT adapter onto the devices.

    `mesh` is like "dp=2,tp=4". `max_length` bounds a prompt plus its reply, and `max_batch_size` caps the
    requests that run at once. `cache_gib` is the KV cache on each device; by default memory decides all three.
    `window` is the keys that a local query sees, and overrides the checkpoint.
    `revision` of a run is a step. `base` is the model that adapters apply to, if not the one they name.
    `unstacked` gives each layer its own arrays instead of scanning; by default it is chosen where that is faster.
    `quantize` is "fp8" or "w8a8", for weights and matmuls in 8 bits, or "int8" or "int4" for the weights alone.
    A quantized checkpoint stays as it is. `kv_dtype` may be "int8", for the cache.
    `draft` is a smaller model, or "lookup", that guesses `draft_tokens` ahead.
    `prefix_cache_gib` is more memory for the cache, in which to keep prefixes. 0 switches their reuse off.
    `image_tokens` is the most that an image becomes.
    """
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        opened = open_source(source, revision, window, base)
        builder = RequestBuilder.of(opened.origin, image_tokens=image_tokens)
        guesses = checked_draft_tokens(draft, draft_tokens)
        with blaming("The draft"):
            sources = [opened] if draft is None or draft == LOOKUP else [opened, open_source(draft)]
        quantize = checked_quantize(quantize, opened.description.quantize)
        storage = Storage.of(quantize, kv_dtype, opened.forms)
        wanted = [_wanted(each.description, each.forms, storage, quantize) for each in sources]
    hosts.check_alike("the run's step or the hub's commit", [each.revision for each in sources])
    stays_wide = dtype is None and opened.description.merged and not quantize
    with blaming(_MERGED if stays_wide else None):
        placement = place(
            wanted,
            dtype="float32" if stays_wide else dtype,
            mesh=mesh,
            max_length=max_length,
            max_batch_size=max_batch_size,
            cache_gib=cache_gib,
            prefix_cache_gib=prefix_cache_gib,
            unstacked=unstacked,
            draft_tokens=guesses,
            prefers_bfloat16=opened.is_bfloat16 or bool(storage.matmuls),
        )
    with hosts.together():
        weights = [each.open_weights() for each in sources]
    with hosts.together():  # apart, so that a host that lacks a file is heard of before the others read theirs
        for model, own, each in zip(placement.models, weights, sources, strict=True):
            fill_from(model, own, each.description)
    return _assembled(placement, opened.origin, builder, guesses)


def random_model(
    config: Location | Mapping[str, Any],
    *,
    seed: int = 0,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
    cache_gib: float | None = None,
    window: int | None = None,
    unstacked: bool | None = None,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    draft: Location | Mapping[str, Any] | None = None,
    draft_tokens: int | None = None,
    prefix_cache_gib: float | None = None,
    image_tokens: int | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> LanguageModel:
    """A model with random weights and no tokenizer, from a preset's name, a config, or a path or hub id of one.

    `overrides` changes the architecture. Each name is a key of the config, or a switch such as `qk_norm`.
    """
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise JaxLLMError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        description = _described(config, overrides, window)
        origin = Origin(description, seed=int(seed))
        builder = RequestBuilder.of(origin, image_tokens=image_tokens)
        guesses = checked_draft_tokens(draft, draft_tokens)
        with blaming("The draft"):
            described = [description] if draft is None or draft == LOOKUP else [description, open_config(draft)]
        storage = Storage.of(quantize, kv_dtype, forms_in(description))
        wanted = [_wanted(replace(each, quantize=None), forms_in(each), storage, quantize) for each in described]
    placement = place(
        wanted,
        dtype=dtype,
        mesh=mesh,
        max_length=max_length,
        max_batch_size=max_batch_size,
        cache_gib=cache_gib,
        prefix_cache_gib=prefix_cache_gib,
        unstacked=unstacked,
        draft_tokens=guesses,
        prefers_bfloat16=True,
    )
    for model in placement.models:
        with on_mesh(model.backend.mesh):
            fill_randomly(model, seed)
    return _assembled(placement, origin, builder, guesses)


def load_tokenizer(source: Location, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer alone. No weights are downloaded, and the folder needs no config.json."""
    folder, _ = find_folder(source, revision, (*READ_FOR_TEXT, ADAPTER_CONFIG))
    with as_refusals(f"read {source}"):
        is_whole = side_files(folder, ("tokenizer.json*",)) and (folder / "config.json").exists()
        if (folder / ADAPTER_CONFIG).exists() and not is_whole:
            folder = _with_base_files(folder)
    if (tokenizer := read_tokenizer(folder)) is None:
        raise JaxLLMError(f"{source} {NO_TOKENIZER}.")
    return tokenizer


def _with_base_files(adapter: Path) -> Path:
    """An adapter may use its base's tokenizer or template, and only the base's config says if text needs a BOS."""
    try:
        base, _ = find_folder(*named_base(adapter))
    except JaxLLMError as error:
        if not side_files(adapter, ("tokenizer.json*",)):
            raise
        warnings.warn(f"Without its base, {adapter} gets only a BOS that its own files ask for: {error}", stacklevel=3)
        return adapter
    return merged_side_files(base, adapter, read_json(base / "config.json", optional=True))


def _described(
    config: Location | Mapping[str, Any], overrides: Mapping[str, Any] | None, window: int | None
) -> Description:
    description = open_config(config, window=window)
    if isinstance(config, Mapping):
        check_unread_keys(config, refuse_switches=True)
    elif not is_preset(config) and as_path(config).is_file():
        # A file gets only a warning, since a run that an earlier release began from it must still resume.
        check_unread_keys(read_json(as_path(config)), refuse_switches=False)
    return description if overrides is None else overridden(description, overrides, window)


def _wanted(description: Description, forms: Forms, storage: Storage, asked: str | None) -> Wanted:
    """A model and its draft are both held as was asked, except that one which is stored quantized stays as it is."""
    quantize = None if forms else description.quantize or asked
    storage = replace(storage, quantize=quantize, forms=forms)
    return Wanted(description.spec, storage, description.tower.spec if description.tower else None)


def _assembled(placement: Placement, origin: Origin, builder: RequestBuilder, guesses: int) -> LanguageModel:
    model, *drafts = placement.models
    origin.loaded.update(flat_arrays(model.values()))
    builder = replace(builder, max_length=placement.cache.max_length, slots=placement.cache.slots)
    image_encoder = ImageEncoder(model, origin, placement.room)
    return LanguageModel(
        model, origin, EngineFactory(placement._replace(models=drafts), builder, image_encoder, guesses)
    )
