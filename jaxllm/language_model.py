"""The object that `load` returns."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import replace
from functools import cached_property
from numbers import Integral
from typing import Any, Protocol, overload

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Int

from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.devices.sharding import on_mesh, sharding_for, to_ambient_mesh
from jaxllm.engine.engine import Engine
from jaxllm.engine.engines import CurrentEngine, EngineFactory
from jaxllm.engine.groups import SequenceGroup
from jaxllm.engine.sequence import Completion, Scores
from jaxllm.errors import JaxLLMError, blaming, brief
from jaxllm.media.parts import listed_media
from jaxllm.model.attachments import ORIGINS, attach_origin
from jaxllm.model.changes import jit_keeping_changes
from jaxllm.model.decoder import Decoder, Pictures
from jaxllm.model.handover import check_usable, held_like
from jaxllm.model.token_ids import integer_array
from jaxllm.requests.options import MEDIA_KEYS, on_top_of
from jaxllm.requests.prepare import RequestBuilder
from jaxllm.requests.records import (
    CHAT_FIELDS,
    Record,
    as_record,
    check_notes,
    check_record,
    encode_record,
    own_options,
    with_common_fields,
)
from jaxllm.requests.request import Prompt
from jaxllm.text.chats import NOT_A_CHAT, Messages
from jaxllm.text.reply_parser import Delta

TextOrIds = str | Sequence[int]


@jit_keeping_changes
def _logits(model: Decoder, tokens: Array, pictures: Pictures | None) -> Array:
    return model(tokens, pictures)


@jit_keeping_changes
def _block_outputs(model: Decoder, tokens: Array, pictures: Pictures | None) -> Array:
    return model.forward(tokens, pictures=pictures).block_outputs


class HasModel(Protocol):
    """A training state, or another LanguageModel."""

    @property
    def model(self) -> Decoder: ...


class LanguageModel:
    """A model on its devices, with its tokenizer and engine. `load` and `random_model` make one."""

    def __init__(self, model: Decoder, origin: Origin, factory: EngineFactory) -> None:
        attach_origin(model, origin)
        self.max_batch_size = factory.placement.cache.slots
        self.max_length = factory.placement.cache.max_length
        self.tokenizer = factory.builder.tokenizer
        self.stop_ids = tuple(sorted(factory.builder.defaults.stop_ids))
        self._model = model
        self._origin = origin
        self._factory = factory
        self._builder = factory.builder
        self._image_encoder = factory.image_encoder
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

    @cached_property
    def _adapted_origin(self) -> Origin:
        """There is only one, since a step compiles again for each origin."""
        return self._origin if self._origin.adapted else replace(self._origin, adapted=True)

    def with_weights(self, source: Decoder | HasModel) -> "LanguageModel":
        """A LanguageModel like this one, with the weights and the edits of a training state or of a model.

        The weights are copied in this model's dtype. Adapters are merged in only where that rounds nothing. Nothing is
        compiled again for a structure that has run before, and no prefix is reused. This model stays as it is.
        MXFP4 and FP8 weights that have changed are held wide.
        """
        model = source if isinstance(source, Decoder) else getattr(source, "model", None)
        if not isinstance(model, Decoder):
            raise JaxLLMError(f"with_weights takes a TrainState or a Decoder, not a {type(source).__name__}.")
        is_adapted = model.lora or (model in ORIGINS and ORIGINS[model].adapted)
        origin = self._adapted_origin if is_adapted else self._origin
        return LanguageModel(held_like(model, self._model), origin, self._factory)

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
        engine = self._engine
        rows, width = self._encoded_rows(engine.builder, token_ids, images, videos, lengths)
        groups = engine.groups_for(rows, [{"max_new_tokens": 0}] * len(rows), wants_hidden_states=True)
        states = np.zeros((len(rows), width, self._model.spec.dim), np.float32)
        with engine.running(groups):
            for row, group in zip(states, groups, strict=True):
                engine.wait(group.first)
                np.stack(group.first.hidden_states, out=row[: len(group.first.prompt)])
        return to_ambient_mesh(jax.make_array_from_callback(states.shape, sharding_for(self.mesh), states.__getitem__))

    @overload
    def score(self, texts: TextOrIds) -> Scores: ...  # type: ignore[overload-overlap]

    @overload
    def score(self, texts: Sequence[TextOrIds]) -> list[Scores]: ...

    def score(self, texts: Any) -> Scores | list[Scores]:
        """The log-probability of each token but the first, for one text or a list. The logits never exist whole."""
        single = _is_one_prompt(texts)
        listed = [texts] if single else list(texts)
        engine = self._engine
        groups = engine.groups_for(listed, [{"max_new_tokens": 0, "logprobs": 1}] * len(listed), scored=True)
        with engine.running(groups):
            for group in groups:
                engine.wait(group.first)
        scores = [group.first.scores() for group in groups]
        return scores[0] if single else scores

    @overload
    def generate(self, prompts: TextOrIds | Record, *, n: None = None, **options: Any) -> Completion: ...

    @overload
    def generate(self, prompts: TextOrIds | Record, *, n: int, **options: Any) -> list[Completion]: ...

    @overload
    def generate(self, prompts: Sequence[TextOrIds], *, n: None = None, **options: Any) -> list[Completion]: ...

    @overload
    def generate(self, prompts: Iterable[TextOrIds | Record], **options: Any) -> list[Any]: ...

    def generate(self, prompts: Any, **options: Any) -> Any:
        """One `Completion` for one prompt, and a list for a list. With `n`, each prompt gets a list of them.

        A prompt is text, ids, or a record such as {"prompt": "a", "temperature": 0} or {"messages": [...]}, whose own
        options win. Besides the sampling options, it takes `images` and `videos`: for a list of prompts, a list with
        each one's own. Every prompt is checked first.
        """
        single = _is_one_prompt(prompts)
        engine = self._engine
        groups = _groups_for(engine, [prompts] if single else list(prompts), options, single=single)
        results = []
        with engine.running(groups):
            for number, group in enumerate(groups, 1):
                with blaming(None if single else f"Prompt {number}"):
                    results.append(engine.result(group))
        return results[0] if single else results

    def stream(self, prompt: TextOrIds | Record, **options: Any) -> Iterator[str]:
        """Pieces of whole characters, which join to `generate`'s text. Dropping the iterator frees its pages."""
        if isinstance(prompt, Mapping) and any(x.get(key) for x in (prompt, options) for key in ("tools", "functions")):
            raise JaxLLMError("stream gives only text, so it would lose the calls to tools. Use stream_chat.")
        deltas = self._stream(prompt, options)

        def pieces() -> Iterator[str]:
            with closing(deltas):
                yield from (delta.text for delta in deltas if delta.text)

        return pieces()

    @overload
    def chat(self, messages: Messages, *, n: None = None, **options: Any) -> Completion: ...

    @overload
    def chat(self, messages: Messages, *, n: int, **options: Any) -> list[Completion]: ...

    def chat(self, messages: Messages, **options: Any) -> Any:
        """The assistant's next turn, with its `reasoning` and `tool_calls` taken out of its text.

        It takes the options of `generate`, and `tools`, `tool_choice`, `parallel_tool_calls`, `documents` and
        `chat_template_kwargs`.
        """
        return self.generate(_chat_record(messages), **options)

    def stream_chat(self, messages: Messages, **options: Any) -> Iterator[Delta]:
        """`chat` as it comes. Each `Delta` has new `text`, `reasoning` or `tool_calls`."""
        return self._stream(_chat_record(messages), options)

    def _stream(self, prompt: Any, options: dict[str, Any]) -> Generator[Delta, None, None]:
        self._builder.need_tokenizer()
        engine = self._engine
        groups = _groups_for(engine, [prompt], options, single=True)  # here, so that a bad prompt fails at the call
        if len(groups[0].choices) > 1:
            raise JaxLLMError("A stream has one reply, so n must be 1.")

        def deltas() -> Generator[Delta, None, None]:
            with engine.running(groups):
                yield from engine.deltas(groups[0].first)

        return deltas()

    def _run(self, program: Callable[..., Array], token_ids: Any, images: Any, videos: Any) -> Array:
        check_usable(self._model)
        builder = replace(self._builder, max_length=self._model.spec.context_length)
        rows, width = self._encoded_rows(builder, token_ids, images, videos)
        placed = [(at, *picture) for at, row in enumerate(rows) for picture in row.images]
        with on_mesh(self.mesh):
            padded = np.array([row.ids + [0] * (width - len(row.ids)) for row in rows], np.int32)
            result = program(self._model, padded, self._image_encoder.see(placed, len(rows), width) if placed else None)
            if hosts.count() > 1:  # so that every host can read it
                result = jax.device_put(result, sharding_for(self.mesh))
        return to_ambient_mesh(result)

    def _encoded_rows(
        self, builder: RequestBuilder, token_ids: Any, images: Any, videos: Any, lengths: Any = None
    ) -> tuple[list[Prompt], int]:
        """Each row with its images, and the width that holds them all."""
        ids, spec = integer_array(token_ids, "token_ids", ("batch", "time")), self._model.spec
        batch, time = ids.shape
        if time > spec.context_length:
            raise JaxLLMError(f"token_ids has {time} tokens a row, and the context is {spec.context_length}.")
        real = [row[:length] for row, length in zip(ids, _checked_lengths(lengths, batch, time), strict=True)]
        given = (_for_each(batch, name, x, single=False) for name, x in (("images", images), ("videos", videos)))
        rows = [builder.encode(row, listed_media(*own), replies=False) for row, *own in zip(real, *given, strict=True)]
        return rows, max(time, *(len(row.ids) for row in rows))


def _groups_for(engine: Engine, prompts: list[Any], options: dict[str, Any], *, single: bool) -> list[SequenceGroup]:
    seed = options.pop("seed", None)
    has_records = any(isinstance(prompt, Mapping) for prompt in prompts)
    for_chats = {key: options.pop(key) for key in CHAT_FIELDS if has_records and key in options}
    images, videos = (_for_each(len(prompts), key, options.pop(key, None), single=single) for key in MEDIA_KEYS)
    own = [options | {"images": x, "videos": y} for x, y in zip(images, videos, strict=True)]
    with hosts.together() if has_records else nullcontext():
        for at, prompt in enumerate(prompts if has_records else ()):
            with blaming(None if single else f"Prompt {at + 1}"):
                record = with_common_fields(as_record(prompt), for_chats)
                check_record(record)
                check_notes(record)
                prompts[at] = encode_record(record, engine.builder, listed_media(images[at], videos[at]))
                own[at] = on_top_of(own[at], own_options(record))
    return engine.groups_for(prompts, own, seed=seed)


def _chat_record(messages: Any) -> Record:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise JaxLLMError(NOT_A_CHAT)
    return {"messages": list(messages)}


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
