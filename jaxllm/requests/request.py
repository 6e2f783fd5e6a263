"""A request, which is all that any host needs to compute a prompt's replies, and the seeds of those replies."""

import base64
import hashlib
from collections import Counter
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from jaxllm.media.images import Picture
from jaxllm.media.layout import PlacedImages
from jaxllm.requests.options import SamplingOptions
from jaxllm.text.reply_form import ReplyForm

PLAIN_TEXT = ReplyForm()


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: PlacedImages = ()
    form: ReplyForm = PLAIN_TEXT  # what its reply may hold besides text


@dataclass(frozen=True)
class Request:
    """`RequestBuilder.prepare` makes one. The checkpoint's defaults have been applied, and the seed is set."""

    prompt: Prompt
    options: SamplingOptions
    stop_ids: frozenset[int]
    scored: bool = False  # whether the prompt's own tokens get log-probabilities
    cache_scope: int = 0  # 63 bits. Prefixes and compiled grammars are shared only within one scope.
    wants_hidden_states: bool = False  # of the prompt's tokens, in place of a reply

    def as_json(self) -> dict[str, Any]:
        """For the other hosts."""
        return {
            "ids": self.prompt.ids,
            "images": [(start, _image_as_json(image)) for start, image in self.prompt.images],
            "form": asdict(self.prompt.form),
            "options": self.options.model_dump(),
            "stop_ids": sorted(self.stop_ids),
            "scored": self.scored,
            "cache_scope": self.cache_scope,
            "wants_hidden_states": self.wants_hidden_states,
        }

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Request":
        images = tuple((start, _image_from_json(*image)) for start, image in values["images"])
        prompt = Prompt(values["ids"], images, ReplyForm(**values["form"]))
        options = SamplingOptions(**values["options"])
        plain = (values[name] for name in ("scored", "cache_scope", "wants_hidden_states"))
        return cls(prompt, options, frozenset(values["stop_ids"]), *plain)


def _image_as_json(image: Picture) -> list[Any]:
    return [base64.b64encode(image.pixels.tobytes()).decode(), image.pixels.shape, image.budget, image.tokens]


def _image_from_json(pixels: str, shape: list[int], budget: int, tokens: int) -> Picture:
    return Picture(np.frombuffer(base64.b64decode(pixels), np.uint8).reshape(shape), budget, tokens)


def noise_seed(seed: int, prompt: Prompt) -> int:
    """The sampler's seed. Each prompt gets another, since replies that share noise tend to choose the same tokens."""
    digest = hashlib.sha256(np.array(prompt.ids, "<i8").tobytes())
    digest.update(repr([seed, *(image.digest for _, image in prompt.images)]).encode())
    return int.from_bytes(digest.digest()[:8])


class SharedSeed:
    """One seed for several prompts. A prompt's first occurrence keeps it, and each repeat gets a new one."""

    def __init__(self, seed: int, *, by_options: bool = False) -> None:
        """With `by_options`, a prompt that comes again with other options is no repeat."""
        self._seed = seed
        self._by_options = by_options
        self._seen = Counter[tuple[int, str]]()

    def next_for(self, prompt: Prompt, options: SamplingOptions | None = None) -> int:
        key = noise_seed(self._seed, prompt)
        variant = repr(options) if self._by_options else ""
        repeats = self._seen[key, variant]
        self._seen[key, variant] += 1
        return noise_seed(key + repeats, prompt) if repeats else self._seed
