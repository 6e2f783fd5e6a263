"""From prompts and options, as users give them, to checked requests. It needs no weights."""

import random
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jaxllm.checkpoints.source import Origin
from jaxllm.devices import hosts
from jaxllm.errors import JaxLLMError, blaming
from jaxllm.inference.options import GenerationDefaults, SamplingOptions, generation_defaults
from jaxllm.inference.request import Request
from jaxllm.inference.token_ids import checked_prompt
from jaxllm.media.layout import Shown, Sight
from jaxllm.media.parts import Media, listed_media, split_messages
from jaxllm.spec import ModelSpec
from jaxllm.text.streaming import TextStream
from jaxllm.text.tokenizer import NO_TOKENIZER, Tokenizer

NO_MEDIA = listed_media(None, None)


@dataclass(frozen=True)
class Intake:
    spec: ModelSpec
    tokenizer: Tokenizer | None
    defaults: GenerationDefaults
    max_length: int
    sight: Sight | None
    why_blind: str  # if it has no sight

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
        return cls(description.spec, tokenizer, defaults, length, sight, description.why_blind)

    def prepare(
        self, prompts: Sequence[Any], options: Sequence[Mapping[str, Any]], *, scored: bool = False
    ) -> list[Request]:
        """Checks every prompt with its options, its images and videos among them. All hosts must call it."""
        # Requests without a seed must still draw alike on every host.
        seeds, requests = random.Random(hosts.gather(secrets.randbits(64))[0]), []
        with hosts.together():
            rest = ({name: x for name, x in own.items() if name not in ("images", "videos")} for own in options)
            settings = list(map(self.defaults.options.updated, rest))
            for number, (prompt, given, own) in enumerate(zip(prompts, options, settings, strict=True), 1):
                seeded = own if own.seed is not None else own.model_copy(update={"seed": seeds.getrandbits(64)})
                with blaming(f"Prompt {number}" if len(prompts) > 1 else None):
                    media = listed_media(given.get("images"), given.get("videos"))
                    shown = self.plain(prompt, media, replies=not scored, scored=scored)
                    requests.append(self.request(shown, seeded, scored=scored))
        hosts.check_alike("the prompts or their options", [(r.prompt, r.pictures, r.options) for r in requests])
        return requests

    def request(self, shown: Shown, options: SamplingOptions, *, scored: bool) -> Request:
        if options.stop and not self.tokenizer:
            raise JaxLLMError(f"Stop strings need a tokenizer, and this model {NO_TOKENIZER}.")
        return Request(
            shown,
            options,
            limit=min(options.max_new_tokens, self.max_length - len(shown.ids)),
            stop_ids=frozenset() if options.ignore_eos else self.defaults.stop_ids,
            text=TextStream(self.tokenizer, shown.ids, options.stop) if self.tokenizer else None,
            scored=scored,
        )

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

    def chat_ids(
        self, messages: Any, media: Media = NO_MEDIA, *, data_only: bool = False, **for_template: Any
    ) -> tuple[list[int], Media]:
        """Gives what `plain` takes. `for_template` holds the options of `encode_chat`."""
        messages, media = split_messages(messages, media, data_only=data_only)
        if any(media.values()):
            self.need_sight()
        return self.need_tokenizer().encode_chat(messages, pictures=True, **for_template), media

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
