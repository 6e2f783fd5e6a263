"""From prompts and options, as users give them, to checked requests. It needs no weights."""

import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jaxllm.checkpoints.opening import open_source
from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError, blaming, positive_int
from jaxllm.inference.constraints import Constraints
from jaxllm.inference.options import MAX_BEAMS, GenerationDefaults, SamplingOptions, generation_defaults
from jaxllm.inference.records import MEDIA_KEYS
from jaxllm.inference.replies import Encoded, requests_for
from jaxllm.inference.request import Request
from jaxllm.inference.seeds import SharedSeed
from jaxllm.media.layout import Shown, Sight
from jaxllm.media.parts import Media, in_order, listed_media, split_messages
from jaxllm.model.token_ids import checked_prompt
from jaxllm.spec import ModelSpec
from jaxllm.text.chat_prompts import encode_for_reply
from jaxllm.text.chats import read_chat
from jaxllm.text.reply_form import ReplyForm
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer
from jaxllm.text.tool_rounds import message_order

NO_MEDIA = listed_media(None, None)


class ChatPrompt(NamedTuple):
    """A chat whose pictures are not laid out yet."""

    ids: list[int]
    media: Media
    form: ReplyForm


@dataclass(frozen=True)
class Intake:
    spec: ModelSpec
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    max_length: int
    sight: Sight | None
    why_blind: str  # if it has no sight
    constraints: Constraints | None  # if it has a tokenizer
    slots: int = MAX_BEAMS  # that the engine has, once that is known

    @classmethod
    def of(cls, origin: Origin, max_length: int | None = None, image_tokens: int | None = None) -> "Intake":
        description, tokenizer = origin.description, origin.source.tokenizer if origin.source else None
        eos, sight = tokenizer.eos_id if tokenizer else None, None
        defaults = generation_defaults(origin.side_json("generation_config.json"), description.portable_config, eos)
        if description.tower:
            sight = Sight.of(description.tower.spec, origin.side_json("processor_config.json"), image_tokens)
        elif image_tokens is not None:
            raise JaxLLMError(f"image_tokens was given, but {description.why_blind}.")
        length = description.spec.checked_length(max_length)
        constraints = Constraints(tokenizer) if tokenizer else None
        return cls(description.spec, tokenizer, defaults, length, sight, description.why_blind, constraints)

    def prepare(
        self, prompts: Sequence[Any], options: Sequence[Mapping[str, Any]], *, scored: bool = False, seed: Any = None
    ) -> list[Request]:
        """Checks every prompt with its options, its images and videos among them. All hosts must call it.

        `seed` serves the prompts whose options have none.
        """
        # Requests without a seed must still draw alike on every host.
        drawn = hosts.gather(secrets.randbits(64))[0]
        requests = []
        with hosts.together():
            seed = SamplingOptions().merged({"seed": seed}).seed
            shared = SharedSeed(drawn if seed is None else seed)
            for number, (prompt, given) in enumerate(zip(prompts, options, strict=True), 1):
                with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
                    own = self.defaults.options.updated({k: x for k, x in given.items() if k not in MEDIA_KEYS})
                    if not isinstance(prompt, Encoded):
                        media = listed_media(*map(given.get, MEDIA_KEYS))
                        prompt = Encoded(self.plain(prompt, media, replies=not scored, scored=scored))
                    if own.seed is None:
                        # With other options it is no repeat, and gets the reply that this seed gives it alone.
                        variant = "" if seed is None else repr(own)
                        own = own.model_copy(update={"seed": shared.next_for(prompt.shown, variant)})
                    requests.append(self.request(prompt, own, scored=scored))
        hosts.check_alike("the prompts or their options", [(r.prompt, r.pictures, r.options) for r in requests])
        return requests

    def request(self, prompt: Encoded, options: SamplingOptions, *, scored: bool = False) -> Request:
        """The prompt's first request, which holds any others."""
        return requests_for(self, prompt, options, scored=scored)

    def plain(self, prompt: Any, media: Media = NO_MEDIA, *, replies: bool = True, scored: bool = False) -> Shown:
        """Checks a prompt of text or ids. Pictures open a text that has no placeholder for them.

        In a prompt that is to be `scored`, a placeholder is only a token.
        """
        if isinstance(prompt, Shown):
            return replace(prompt, ids=checked_prompt(prompt.ids, self.spec, self.max_length, replies=replies))
        sight = self.need_sight() if any(media.values()) else None if scored else self.sight
        if isinstance(prompt, str):
            if not prompt and not any(media.values()):
                raise JaxLLMError("The prompt is empty.")
            encode = self.need_tokenizer().encode_prompt
            prompt = encode(prompt)
            if sight and not {*prompt} & {*sight.spec.markers}:
                start = len(encode(""))
                prompt[start:start] = sight.placeholders(media)
        shown = Shown(checked_prompt(prompt, self.spec, self.max_length, replies=replies))
        if not sight:
            return shown
        return self.plain(sight.lay_out(shown.ids, media, self._encode, self.max_length), replies=replies)

    def chat_ids(self, messages: Any, media: Media = NO_MEDIA, *, data_only: bool = False, **fields: Any) -> ChatPrompt:
        """`fields` are the other arguments of `encode_for_reply`."""
        messages, media = split_messages(messages, media, data_only=data_only)
        if any(media.values()):
            self.need_sight()
        ids, form = encode_for_reply(self.need_tokenizer(), messages, **fields)
        if any(len(sources) > 1 for sources in media.values()):  # results follow their calls, with their pictures
            media = in_order(media, messages, message_order(read_chat(messages, pictures=True).messages))
        return ChatPrompt(ids, media, form)

    def chat(self, messages: Any, media: Media = NO_MEDIA, **fields: Any) -> Encoded:
        ids, media, form = self.chat_ids(messages, media, **fields)
        return Encoded(self.plain(ids, media), form)

    def read_media(self, images: Any, videos: Any) -> Media:
        """Decodes pictures once, for several prompts to use."""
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

    def _encode(self, text: str) -> list[int]:
        return self.need_tokenizer().encode(text, add_special_tokens=False)


def open_model(model: Any, loading: Mapping[str, Any]) -> tuple[Any, Intake]:
    """A source for `load`, and what checks its prompts. So a refusal comes before the weights load."""
    source = open_source(model, *map(loading.get, ("revision", "window", "base")))
    intake = Intake.of(source.origin, loading.get("max_length"), loading.get("image_tokens"))
    slots = loading.get("max_batch_size")
    return source, intake if slots is None else replace(intake, slots=positive_int("max_batch_size", slots))
