"""`load`, and the object that it returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllm.checkpoints.fill import fill_from, fill_randomly
from jaxllm.checkpoints.source import Location, Origin, find_folder, open_config, open_source
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh, sharding_for, to_ambient_mesh
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.inference.compile_cache import enable_compile_cache
from jaxllm.inference.drafting import LOOKUP, checked_draft_tokens
from jaxllm.inference.engine import Engine
from jaxllm.inference.intake import Intake
from jaxllm.inference.placement import Placement, Wanted, place
from jaxllm.inference.request import Completion, Scores
from jaxllm.inference.seeing import Eyes
from jaxllm.inference.token_ids import check_vocabulary, integer_array
from jaxllm.media.parts import listed_media
from jaxllm.model.decoder import Decoder
from jaxllm.spec.storage import Storage
from jaxllm.text.chat_template import Messages
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer, read_tokenizer

Prompt = str | Sequence[int]

_logits = jax.jit(Decoder.__call__)
_block_outputs = jax.jit(lambda model, tokens, pictures: model.forward(tokens, pictures=pictures).block_outputs)


class LanguageModel:
    """A model on its devices, with its tokenizer and engine. `load` and `random_model` make one."""

    def __init__(self, placement: Placement, origin: Origin, intake: Intake, guesses: int) -> None:
        self._model, self.max_batch_size, self.max_length = placement.models[0], placement.slots, placement.max_length
        self.tokenizer, self._origin = intake.tokenizer, origin
        self._intake = replace(intake, max_length=self.max_length)
        self._eyes = Eyes(self._model, origin, placement.room)
        self._engine = Engine(placement, self._intake, self._eyes, guesses)

    @property
    def model(self) -> Decoder:
        """The NNX module, for `prefill` and `decode`."""
        return self._model

    @property
    def mesh(self) -> Mesh:
        return self._model.backend.mesh

    def logits(
        self, token_ids: Int[Any, "batch time"], *, images: Any = None, videos: Any = None
    ) -> Float[Array, "batch time vocab"]:
        """In float32, at every position, without a cache. Rows that pictures make unequal are padded on the right."""
        return self._run(_logits, token_ids, images, videos)

    def block_outputs(
        self, token_ids: Int[Any, "batch time"], *, images: Any = None, videos: Any = None
    ) -> Float[Array, "layers batch time dim"]:
        """The residual stream after each layer."""
        return self._run(_block_outputs, token_ids, images, videos)

    @overload
    def score(self, texts: Prompt) -> Scores: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, texts: Sequence[Prompt]) -> list[Scores]: ...

    def score(self, texts: Any) -> Scores | list[Scores]:
        """The log-probability of each token but the first, for one text or a list. The logits never exist whole."""
        single = _is_one_prompt(texts)
        listed = [texts] if single else list(texts)
        requests = self._intake.prepare(listed, [{"max_new_tokens": 0, "logprobs": 1}] * len(listed), scored=True)
        with self._engine.running(requests):
            for request in requests:
                self._engine.wait(request)
        return requests[0].scores() if single else [request.scores() for request in requests]

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[Completion]: ...

    def generate(self, prompts: Any, **options: Any) -> Completion | list[Completion]:
        """One completion for one prompt, as text or ids, and a list for a list. Every prompt is checked first.

        Besides the sampling options, it takes `images` and `videos`: for a list of prompts, a list with each one's own.
        """
        single = _is_one_prompt(prompts)
        listed = [prompts] if single else list(prompts)
        images, videos = (_for_each(len(listed), x, options.get(x), single=single) for x in ("images", "videos"))
        own = [options | {"images": x, "videos": y} for x, y in zip(images, videos, strict=True)]
        requests = self._intake.prepare(listed, own)
        with self._engine.running(requests):
            completions = [self._engine.wait(request) for request in requests]
        return completions[0] if single else completions

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of whole characters, which join to `generate`'s text. Dropping the iterator frees its slot."""
        self._intake.need_tokenizer()
        requests = self._intake.prepare([prompt], [options])  # here, so that a bad prompt fails at the call

        def pieces() -> Iterator[str]:
            with self._engine.running(requests):
                yield from self._engine.pieces(requests[0])

        return pieces()

    def chat(self, messages: Messages, *, images: Any = None, videos: Any = None, **options: Any) -> Completion:
        """The assistant's next turn, through the checkpoint's chat template."""
        ids, media = self._intake.chat_ids(messages, listed_media(images, videos))
        return self.generate(ids, images=media["image"], videos=media["video"], **options)

    def _run(self, program: Callable[..., Array], token_ids: Any, images: Any, videos: Any) -> Array:
        ids, spec = integer_array(token_ids, "token_ids", ("batch", "time")), self._model.spec
        check_vocabulary(ids, spec.vocab_size)
        if ids.shape[1] > spec.context_length:
            raise JaxLLMError(f"token_ids has {ids.shape[1]} tokens a row, and the context is {spec.context_length}.")
        given = (_for_each(len(ids), name, x, single=False) for name, x in (("images", images), ("videos", videos)))
        intake = replace(self._intake, max_length=spec.context_length)
        rows = [intake.plain(row, listed_media(*own), replies=False) for row, *own in zip(ids, *given, strict=True)]
        width = max(len(row.ids) for row in rows)
        placed = [(at, *picture) for at, row in enumerate(rows) for picture in row.pictures]
        with on_mesh(self.mesh):
            padded = np.array([row.ids + [0] * (width - len(row.ids)) for row in rows], np.int32)
            result = program(self._model, padded, self._eyes.see(placed, len(rows), width) if placed else None)
            if hosts.count() > 1:  # so that every host can read it
                result = jax.device_put(result, sharding_for(self.mesh))
        return to_ambient_mesh(result)


def load(
    source: Location,
    *,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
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
    """Loads a hub id, a Hugging Face folder, a converted checkpoint or a training run onto the devices.

    `mesh` is like "dp=2,tp=4". `max_length` bounds a prompt plus its reply, and `max_batch_size` is how
    many requests run at once. `window` is the keys that a local query sees, and overrides the checkpoint.
    `revision` of a run is a step. `base` is the model to merge a run's adapters into, if not the one they name.
    `unstacked` gives each layer its own arrays instead of scanning; by default it is chosen where that is faster.
    `quantize` and `kv_dtype` may be "int8", for the weights and the cache. `draft` is a smaller model, or "lookup",
    that guesses `draft_tokens` ahead. `prefix_cache_gib` is memory in which to keep prefixes for reuse.
    `image_tokens` is the most that an image becomes.
    """
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        opened = open_source(source, revision, window, base)
        intake, config = Intake.of(opened.origin, image_tokens=image_tokens), opened.description.portable_config
        guesses = checked_draft_tokens(draft, draft_tokens)
        with blaming("The draft"):
            sources = [opened] if draft is None or draft == LOOKUP else [opened, open_source(draft)]
        quantize = opened.description.quantize if quantize is None else quantize
        storage = Storage.of(quantize, kv_dtype, guesses)
        wanted = [
            Wanted(x.description.spec, replace(storage, int8_weights=bool(quantize or x.description.quantize)))
            for x in sources
        ]
    placement = place(
        wanted,
        dtype=dtype,
        mesh=mesh,
        max_length=max_length,
        max_batch_size=max_batch_size,
        unstacked=unstacked,
        prefix_cache_gib=prefix_cache_gib,
        stored_as_bfloat16=(config.get("dtype") or config.get("torch_dtype")) == "bfloat16",
    )
    with hosts.together():
        weights = [each.open_weights() for each in sources]
    with hosts.together():  # apart, so that a host that lacks a file is heard of before the others read theirs
        for model, own, each in zip(placement.models, weights, sources, strict=True):
            fill_from(model, own, each.description)
    return LanguageModel(placement, opened.origin, intake, guesses)


def random_model(
    config: Location | Mapping[str, Any],
    *,
    seed: int = 0,
    dtype: Any = None,
    mesh: Mesh | str | None = None,
    max_length: int | None = None,
    max_batch_size: int | None = None,
    window: int | None = None,
    unstacked: bool | None = None,
    quantize: str | None = None,
    kv_dtype: str | None = None,
    draft: Location | Mapping[str, Any] | None = None,
    draft_tokens: int | None = None,
    prefix_cache_gib: float | None = None,
    image_tokens: int | None = None,
) -> LanguageModel:
    """A model with random weights and no tokenizer, from a preset's name, a config, or a path or hub id of one."""
    if not isinstance(seed, Integral) or not 0 <= seed < 2**32:
        raise JaxLLMError(f"seed must be an integer from 0 to 2**32 - 1, not {seed!r}.")
    hosts.init_hosts()
    enable_compile_cache()
    with hosts.together():
        description = open_config(config, window=window)
        origin = Origin(description, seed=int(seed))
        intake = Intake.of(origin, image_tokens=image_tokens)
        guesses = checked_draft_tokens(draft, draft_tokens)
        with blaming("The draft"):
            specs = [description.spec, *([] if draft is None or draft == LOOKUP else [open_config(draft).spec])]
        wanted = [Wanted(spec, Storage.of(quantize, kv_dtype, guesses)) for spec in specs]
    placement = place(
        wanted,
        dtype=dtype,
        mesh=mesh,
        max_length=max_length,
        max_batch_size=max_batch_size,
        unstacked=unstacked,
        prefix_cache_gib=prefix_cache_gib,
        stored_as_bfloat16=True,
    )
    for model in placement.models:
        with on_mesh(model.backend.mesh):
            fill_randomly(model, seed)
    return LanguageModel(placement, origin, intake, guesses)


def load_tokenizer(source: Location, *, revision: str | None = None) -> Tokenizer:
    """The tokenizer alone. No weights are downloaded, and the folder needs no config.json."""
    if (tokenizer := read_tokenizer(find_folder(source, revision)[0])) is None:
        raise JaxLLMError(f"{source} {NO_TOKENIZER}.")
    return tokenizer


def _for_each(prompts: int, name: str, given: Any, *, single: bool) -> list[Any]:
    """Each prompt's images or videos. Those of a lone prompt need no list around them."""
    if given is None:
        return [None] * prompts
    listed = isinstance(given, list | tuple)
    if single or (prompts == 1 and not (listed and len(given) == 1)):
        return [given]
    if not listed or len(given) != prompts:
        raise JaxLLMError(
            f"{name} must be a list with an entry for each of the {prompts} prompts: one, a list or None."
        )
    return list(given)


def _is_one_prompt(prompts: Any) -> bool:
    if isinstance(prompts, str | bytes | Mapping):
        return True
    if hasattr(prompts, "ndim"):
        return prompts.ndim < 2 and prompts.dtype.kind not in "OU"
    if isinstance(prompts, Sequence):
        return bool(prompts) and isinstance(prompts[0], Integral)
    return not isinstance(prompts, Iterable)
