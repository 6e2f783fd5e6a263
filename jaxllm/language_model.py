"""The object that `load` returns."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, Protocol, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh, sharding_for, to_ambient_mesh
from jaxllm.errors import JaxLLMError, brief
from jaxllm.inference.engine import Engine
from jaxllm.inference.engines import CurrentEngine, EngineFactory
from jaxllm.inference.request import Completion, Scores
from jaxllm.inference.token_ids import integer_array
from jaxllm.media.parts import listed_media
from jaxllm.model.attachments import attach_origin
from jaxllm.model.changes import jit_keeping_changes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.handover import check_usable, held_like
from jaxllm.text.chats import Messages

Prompt = str | Sequence[int]


@jit_keeping_changes
def _logits(model: Decoder, tokens: Array, pictures: Pictures | None, _: Array) -> Array:
    return model(tokens, pictures)


@jit_keeping_changes
def _block_outputs(model: Decoder, tokens: Array, pictures: Pictures | None, _: Array) -> Array:
    return model.forward(tokens, pictures=pictures).block_outputs


@jit_keeping_changes
def _hidden_states(model: Decoder, tokens: Array, pictures: Pictures | None, lengths: Array) -> Array:
    hidden = model.final_norm(model.forward(tokens, pictures=pictures).hidden)
    is_real = jnp.arange(tokens.shape[1]) < lengths[:, None]
    return jnp.where(is_real[..., None], hidden.astype(jnp.float32), 0)


class HasModel(Protocol):
    """A training state, or another LanguageModel."""

    @property
    def model(self) -> Decoder: ...


class LanguageModel:
    """A model on its devices, with its tokenizer and engine. `load` and `random_model` make one."""

    def __init__(self, model: Decoder, origin: Origin, factory: EngineFactory) -> None:
        attach_origin(model, origin)
        self.max_batch_size = factory.placement.slots
        self.max_length = factory.placement.max_length
        self.tokenizer = factory.intake.tokenizer
        self._model = model
        self._origin = origin
        self._factory = factory
        self._intake = factory.intake
        self._eyes = factory.eyes
        self._current = CurrentEngine(model, factory)

    @property
    def model(self) -> Decoder:
        """The NNX module. Every call uses it as it then stands, so you can edit it or train it in place."""
        return self._model

    @model.setter
    def model(self, _: object) -> None:
        raise JaxLLMError("lm.model cannot be replaced. Edit it in place, or call lm.with_weights(model).")

    @property
    def mesh(self) -> Mesh:
        return self._model.backend.mesh

    @property
    def _engine(self) -> Engine:
        return self._current.get()

    def with_weights(self, source: Decoder | HasModel) -> "LanguageModel":
        """A LanguageModel like this one, with the weights and the edits of a training state or of a model.

        The weights are copied in this model's dtype, with any adapters merged in. Nothing is compiled again for a
        structure that has run before, and no prefix is reused. This model stays as it is.
        """
        model = source if isinstance(source, Decoder) else getattr(source, "model", None)
        if not isinstance(model, Decoder):
            raise JaxLLMError(f"with_weights takes a TrainState or a Decoder, not a {type(source).__name__}.")
        return LanguageModel(held_like(model, self._model), self._origin, self._factory)

    def logits(
        self, token_ids: Int[Any, "batch time"], *, images: Any = None, videos: Any = None
    ) -> Float[Array, "batch time vocab"]:
        """Gives float32 logits at every position, without a cache.

        Rows that pictures make unequal are padded on the right.
        """
        return self._run(_logits, token_ids, images, videos)

    def block_outputs(
        self, token_ids: Int[Any, "batch time"], *, images: Any = None, videos: Any = None
    ) -> Float[Array, "layers batch time dim"]:
        """Gives the residual stream after each layer."""
        return self._run(_block_outputs, token_ids, images, videos)

    def hidden_states(
        self,
        token_ids: Int[Any, "batch time"],
        lengths: Int[Any, " batch"] | None = None,
        *,
        images: Any = None,
        videos: Any = None,
    ) -> Float[Array, "batch time dim"]:
        """Gives the residual stream after the final norm, in float32.

        Rows are padded on the right, and `lengths` holds their real tokens. Padding may be any id, and gets zeros.
        """
        return self._run(_hidden_states, token_ids, images, videos, lengths)

    @overload
    def score(self, texts: Prompt) -> Scores: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, texts: Sequence[Prompt]) -> list[Scores]: ...

    def score(self, texts: Any) -> Scores | list[Scores]:
        """The log-probability of each token but the first, for one text or a list. The logits never exist whole."""
        single = _is_one_prompt(texts)
        listed = [texts] if single else list(texts)
        requests = self._intake.prepare(listed, [{"max_new_tokens": 0, "logprobs": 1}] * len(listed), scored=True)
        engine = self._engine
        with engine.running(requests):
            for request in requests:
                engine.wait(request)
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
        engine = self._engine
        with engine.running(requests):
            completions = [engine.wait(request) for request in requests]
        return completions[0] if single else completions

    def stream(self, prompt: Prompt, **options: Any) -> Iterator[str]:
        """Pieces of whole characters, which join to `generate`'s text. Dropping the iterator frees its slot."""
        self._intake.need_tokenizer()
        requests = self._intake.prepare([prompt], [options])  # here, so that a bad prompt fails at the call
        engine = self._engine

        def pieces() -> Iterator[str]:
            with engine.running(requests):
                yield from engine.pieces(requests[0])

        return pieces()

    def chat(
        self,
        messages: Messages,
        *,
        tools: Any = None,
        documents: Any = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        images: Any = None,
        videos: Any = None,
        **options: Any,
    ) -> Completion:
        """The assistant's next turn. `tools`, `documents` and the kwargs go to the checkpoint's chat template."""
        given = {"tools": tools, "documents": documents, "chat_template_kwargs": chat_template_kwargs}
        ids, media = self._intake.chat_ids(messages, listed_media(images, videos), data_only=False, **given)
        return self.generate(ids, images=media["image"], videos=media["video"], **options)

    def _run(
        self, program: Callable[..., Array], token_ids: Any, images: Any, videos: Any, lengths: Any = None
    ) -> Array:
        check_usable(self._model)
        ids, spec = integer_array(token_ids, "token_ids", ("batch", "time")), self._model.spec
        batch, time = ids.shape
        if time > spec.context_length:
            raise JaxLLMError(f"token_ids has {time} tokens a row, and the context is {spec.context_length}.")
        real = [row[:length] for row, length in zip(ids, _checked_lengths(lengths, batch, time), strict=True)]
        given = (_for_each(batch, name, x, single=False) for name, x in (("images", images), ("videos", videos)))
        intake = replace(self._intake, max_length=spec.context_length)
        rows = [intake.plain(row, listed_media(*own), replies=False) for row, *own in zip(real, *given, strict=True)]
        ends = np.array([len(row.ids) for row in rows], np.int32)
        width = max(time, int(ends.max()))
        placed = [(at, *picture) for at, row in enumerate(rows) for picture in row.pictures]
        with on_mesh(self.mesh):
            padded = np.array([row.ids + [0] * (width - len(row.ids)) for row in rows], np.int32)
            result = program(self._model, padded, self._eyes.see(placed, batch, width) if placed else None, ends)
            if hosts.count() > 1:  # so that every host can read it
                result = jax.device_put(result, sharding_for(self.mesh))
        return to_ambient_mesh(result)


def _checked_lengths(lengths: Any, batch: int, time: int) -> list[int]:
    if lengths is None:
        return [time] * batch
    listed = integer_array(lengths, "lengths", ("batch",)).tolist()
    if len(listed) != batch or not all(1 <= length <= time for length in listed):
        raise JaxLLMError(f"lengths must be {batch} numbers from 1 to {time}, not {brief(listed)}.")
    return listed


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
