"""Encoding a prompt, and making a checked `Request` of it. Python calls, jobs and the server all come through here."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxllm.checkpoints.opening import open_source
from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError, positive_int
from jaxllm.limits import MAX_BEAMS
from jaxllm.media.layout import Sight
from jaxllm.media.parts import Media, in_order, listed_media, split_messages
from jaxllm.model.token_ids import check_length, checked_prompt
from jaxllm.requests.generation_config import GenerationDefaults, generation_defaults
from jaxllm.requests.grammar import Constraint, Constraints
from jaxllm.requests.options import BEAM_CANDIDATES, MEDIA_KEYS, SamplingOptions
from jaxllm.requests.request import Prompt, Request, SharedSeed
from jaxllm.spec import ModelSpec
from jaxllm.text.chat_prompts import encode_for_reply
from jaxllm.text.chats import read_chat
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer
from jaxllm.text.tool_rounds import message_order

NO_MEDIA = listed_media(None, None)


@dataclass(frozen=True)
class RequestBuilder:
    spec: ModelSpec
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    max_length: int
    sight: Sight | None
    why_blind: str  # if it has no sight
    constraints: Constraints | None  # if it has a tokenizer
    slots: int = MAX_BEAMS  # that the engine has, once that is known

    @classmethod
    def of(cls, origin: Origin, max_length: int | None = None, image_tokens: int | None = None) -> "RequestBuilder":
        description, tokenizer = origin.description, origin.source.tokenizer if origin.source else None
        eos, sight = tokenizer.eos_id if tokenizer else None, None
        defaults = generation_defaults(origin.side_json("generation_config.json"), description.portable_config, eos)
        if description.tower:
            sight = Sight.of(description.tower.spec, origin.side_json("processor_config.json"), image_tokens)
        elif image_tokens is not None:
            raise JaxLLMError(f"image_tokens was given, but {description.why_blind}.")
        spec = description.spec
        length = spec.context_length if max_length is None else spec.checked_length(max_length)
        constraints = Constraints(tokenizer) if tokenizer else None
        return cls(spec, tokenizer, defaults, length, sight, description.why_blind, constraints)

    def prepare(
        self,
        prompt: Any,
        options: Mapping[str, Any] | SamplingOptions,
        seeds: SharedSeed,
        *,
        scored: bool = False,
        cache_scope: int = 0,
    ) -> Request:
        """Refuses whatever this model cannot do. `prompt` is text, ids, or a `Prompt` that is encoded already.

        A mapping of options goes on top of the checkpoint's defaults, and may hold the prompt's images and videos.
        `seeds` serves options that have no seed.
        """
        media = NO_MEDIA
        if not isinstance(options, SamplingOptions):
            media = listed_media(*map(options.get, MEDIA_KEYS))
            options = self.defaults.options.updated({k: x for k, x in options.items() if k not in MEDIA_KEYS})
        if not isinstance(prompt, Prompt):
            prompt = self.encode(prompt, media, replies=not scored, scored=scored)
        settled = {
            "seed": seeds.next_for(prompt, options) if options.seed is None else options.seed,
            "stop": self._stop_strings(prompt.form, options),
            "min_new_tokens": self._min_new_tokens(prompt, options),
        }
        request = Request(
            replace(prompt, form=_form_under(prompt.form, options)),
            options.model_copy(update=settled),
            self._stop_ids(prompt.form, options),
            scored,
            cache_scope,
        )
        self._check_options(options, request.stop_ids)
        self.check_fits(request)
        self.grammar_for(request)
        return request

    def check_fits(self, request: Request) -> None:
        """A job prepares its requests before the weights load, and the engine may then be smaller than it assumed."""
        options = request.options
        check_length(len(request.prompt.ids), self.spec, self.max_length, replies=options.max_new_tokens > 0)
        if (beams := options.num_beams) > self.slots:
            raise JaxLLMError(f"num_beams is {beams}, and max_batch_size is {self.slots}. Raise max_batch_size.")

    def grammar_for(self, request: Request) -> Constraint | None:
        """A request holds none, since grammars are large. `prepare` has compiled it, and the latest are cached."""
        form, options = request.prompt.form, request.options
        if not (options.is_constrained or form.tools):
            return None
        if self.constraints is None:
            raise JaxLLMError(f"A schema or a regex needs a tokenizer, and this model {NO_TOKENIZER}.")
        return self.constraints.start(form, options, request.cache_scope)

    def encode(self, prompt: Any, media: Media = NO_MEDIA, *, replies: bool = True, scored: bool = False) -> Prompt:
        """Checks a prompt of text or ids. Images open a text that has no placeholder for them.

        In a prompt that is to be `scored`, a placeholder is only a token.
        """
        has_media = any(media.values())
        sight = self.need_sight() if has_media else None if scored else self.sight
        if isinstance(prompt, str):
            if not prompt and not has_media:
                raise JaxLLMError("The prompt is empty.")
            encode = self.need_tokenizer().encode_prompt
            prompt = encode(prompt)
            if sight and not {*prompt} & {*sight.spec.markers}:
                start = len(encode(""))
                prompt[start:start] = sight.placeholders(media)
        ids = checked_prompt(prompt, self.spec, self.max_length, replies=replies)
        if not sight:
            return Prompt(ids)
        ids, images = sight.lay_out(ids, media, self._encode_text, self.max_length)
        return Prompt(checked_prompt(ids, self.spec, self.max_length, replies=replies), images)

    def encode_chat(self, messages: Any, media: Media = NO_MEDIA, **fields: Any) -> Prompt:
        return self.lay_out(*self.render_chat(messages, media, **fields))

    def render_chat(
        self, messages: Any, media: Media = NO_MEDIA, *, data_only: bool = False, **fields: Any
    ) -> tuple[Prompt, Media]:
        """The quick half of `encode_chat`, which decodes no image. `fields` are arguments of `encode_for_reply`."""
        messages, media = split_messages(messages, media, data_only=data_only)
        if any(media.values()):
            self.need_sight()
        ids, form = encode_for_reply(self.need_tokenizer(), messages, **fields)
        if any(len(sources) > 1 for sources in media.values()):  # results follow their calls, with their images
            media = in_order(media, messages, message_order(read_chat(messages, pictures=True).messages))
        return Prompt(ids, form=form), media

    def lay_out(self, rendered: Prompt, media: Media = NO_MEDIA, *, replies: bool = True) -> Prompt:
        """The other half, which puts each image in the place of its placeholder."""
        return replace(self.encode(rendered.ids, media, replies=replies), form=rendered.form)

    def read_media(self, images: Any, videos: Any) -> Media:
        """Decodes images and videos once, for several prompts to use."""
        media = listed_media(images, videos)
        return self.need_sight().read(media) if any(media.values()) else media

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise JaxLLMError(f"This model {NO_TOKENIZER}. Give token ids to generate or score.")
        return self.tokenizer

    def need_sight(self) -> Sight:
        if self.sight is None:
            raise JaxLLMError(f"An image or a video was given, but {self.why_blind}.")
        return self.sight

    def _encode_text(self, text: str) -> list[int]:
        return self.need_tokenizer().encode(text, add_special_tokens=False)

    def _stop_ids(self, form: ReplyForm, options: SamplingOptions) -> frozenset[int]:
        if options.ignore_eos:
            return frozenset(options.stop_token_ids)
        # A checkpoint's configs do not always list the tokens with which a model ends its turn or waits for its tools.
        ends = map(self.need_tokenizer().codec.whole_tokens.get, form.ends) if form.ends else ()
        return self.defaults.stop_ids.union(options.stop_token_ids, (id_ for id_ in ends if id_ is not None))

    def _stop_strings(self, form: ReplyForm, options: SamplingOptions) -> tuple[str, ...]:
        """JSON ends where it is whole, and a cut would leave it broken. A regex is cut only by the user's own."""
        if options.json_schema is not None or form.must_call:
            return ()
        if options.regex is not None:
            return tuple(x for x in options.stop if x not in self.defaults.options.stop)
        return (*options.stop, form.turn_end_text) if form.turn_end_text and not options.ignore_eos else options.stop

    def _min_new_tokens(self, prompt: Prompt, options: SamplingOptions) -> int:
        """A checkpoint's min_length counts the prompt too."""
        missing = min(self.defaults.min_length, self.max_length) - len(prompt.ids)
        return options.min_new_tokens or max(min(missing, options.max_new_tokens), 0)

    def _check_options(self, options: SamplingOptions, stop_ids: frozenset[int]) -> None:
        if options.max_new_tokens and (unmet := self.defaults.unmet):
            raise JaxLLMError(
                f"generation_config.json sets {unmet[0]}, which jaxllm cannot apply. Delete that key to go without it."
            )
        if options.stop and not self.tokenizer:
            raise JaxLLMError(f"Stop strings need a tokenizer, and this model {NO_TOKENIZER}.")
        size = min(self.spec.vocab_size, self.tokenizer.vocab_size if self.tokenizer else self.spec.vocab_size)
        for name, ids in (("logit_bias", options.logit_bias), ("stop_token_ids", options.stop_token_ids)):
            if max(ids, default=0) >= size:
                raise JaxLLMError(f"{name} has the id {max(ids)}, and the vocabulary has {size} ids, from 0.")
        if options.num_beams > 1 and options.num_beams + len(stop_ids) > BEAM_CANDIDATES:
            raise JaxLLMError(
                f"num_beams plus the number of stop ids, {len(stop_ids)}, must be at most {BEAM_CANDIDATES}."
            )


def _form_under(form: ReplyForm, options: SamplingOptions) -> ReplyForm:
    if options.json_schema is not None:
        form = replace(form, is_verbatim=True)
    # Given the choice, a model that does not usually think could put off a constrained answer for ever.
    if (options.is_constrained or form.must_call) and not (form.starts_in_thought or form.may_think):
        form = replace(form, thought_format=None)
    return form


def drawn_seed() -> int:
    """For requests without a seed, which must still draw alike on every host. All hosts must call it."""
    return hosts.gather(secrets.randbits(64))[0]


def check_alike(requests: Sequence[Request]) -> None:
    """All hosts must call it."""
    hosts.check_alike("the prompts or their options", [(x.prompt.ids, x.prompt.images, x.options) for x in requests])


def open_model(model: Any, loading: Mapping[str, Any]) -> tuple[Any, RequestBuilder]:
    """A source for `load`, and what checks its prompts. So a refusal comes before the weights load."""
    source = open_source(model, *map(loading.get, ("revision", "window", "base")))
    builder = RequestBuilder.of(source.origin, loading.get("max_length"), loading.get("image_tokens"))
    slots = loading.get("max_batch_size")
    return source, builder if slots is None else replace(builder, slots=positive_int("max_batch_size", slots))
