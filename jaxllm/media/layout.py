"""Laying pictures out in a prompt, as transformers' processor does."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import BaseModel, Field

from jaxllm.errors import JaxLLMError, blaming, validated
from jaxllm.media.images import BUDGETS, MAX_PIXELS, Picture, read_image
from jaxllm.media.parts import KINDS, Media
from jaxllm.media.videos import MAX_FRAMES, Clip, read_video
from jaxllm.spec import VisionSpec

PlacedImages = tuple[tuple[int, Picture], ...]  # each with the position of its first token in the prompt


class _Processor(BaseModel):
    max_soft_tokens: Annotated[int, Field(gt=0, le=2**16)] | None = None
    num_frames: Annotated[int, Field(gt=0, le=MAX_FRAMES)] = 32


@dataclass(frozen=True)
class Sight:
    spec: VisionSpec
    image_tokens: int
    frame_tokens: int
    frames: int

    @classmethod
    def of(cls, spec: VisionSpec, processor: Mapping[str, Any], image_tokens: int | None) -> "Sight":
        """`processor` is the checkpoint's processor_config.json."""
        if image_tokens is not None and (type(image_tokens) is not int or image_tokens not in BUDGETS):
            raise JaxLLMError(f"image_tokens must be one of {', '.join(map(str, BUDGETS))}, not {image_tokens!r}.")
        image, video = (
            validated(_Processor, processor.get(f"{x}_processor") or {}, "processor_config.json") for x in KINDS
        )
        sight = cls(spec, image_tokens or image.max_soft_tokens or 280, video.max_soft_tokens or 70, video.num_frames)
        pixels = max(sight.image_tokens, sight.frame_tokens) * (spec.patch * spec.pool) ** 2
        if pixels > MAX_PIXELS:
            raise JaxLLMError(
                f"max_soft_tokens, patch_size and pooling_kernel_size resize a picture to {pixels:,} pixels, "
                f"and the limit is {MAX_PIXELS:,}."
            )
        return sight

    def read(self, media: Media) -> Media:
        """Sources that are quick to use again."""
        return {kind: list(self._each(kind, media)) for kind in KINDS}

    def placeholders(self, media: Media) -> list[int]:
        return [getattr(self.spec.markers, kind) for kind in KINDS for _ in media[kind]]

    def lay_out(
        self, ids: list[int], media: Media, encode: Callable[[str], list[int]], max_length: int
    ) -> tuple[list[int], PlacedImages]:
        """A placeholder grows into its picture's tokens. Those already between their markers are only checked."""
        marks, laid, pictures = self.spec.markers, list[int](), []
        sources, frames = {kind: self._each(kind, media) for kind in KINDS}, deque[Picture]()

        def take(kind: str) -> Any:
            if (source := next(sources[kind], None)) is None:
                raise JaxLLMError(f"The prompt has more {kind} placeholders than the {len(media[kind])} {kind}s given.")
            return source

        def add(picture: Picture, id_: int, *, marked: bool = False) -> None:
            pictures.append((len(laid) + (not marked), picture))
            laid.extend([id_] * picture.tokens if marked else [marks.begin, *[id_] * picture.tokens, marks.end])
            if len(laid) > max_length:  # here, so that no more are decoded
                raise JaxLLMError(f"With its pictures, the prompt has over {max_length} tokens. Raise max_length.")

        for id_, run in itertools.groupby(ids):
            count = len(list(run))
            if id_ not in (marks.image, marks.video):
                laid += [id_] * count
            elif laid[-1:] == [marks.begin]:
                if id_ == marks.video and not frames:
                    frames += take("video").frames
                picture = take("image") if id_ == marks.image else frames.popleft()
                if picture.tokens != count:
                    raise JaxLLMError(f"The prompt has {count} placeholders for a picture of {picture.tokens} tokens.")
                add(picture, id_, marked=True)
            elif id_ == marks.image:
                for _ in range(count):
                    add(take("image"), id_)
            else:
                for clip in (take("video") for _ in range(count)):
                    for at, (frame, seconds) in enumerate(zip(clip.frames, clip.seconds, strict=True)):
                        laid += encode(" " * bool(at) + "{:02}:{:02} ".format(*divmod(int(seconds), 60)))
                        add(frame, id_)
        for kind in KINDS:
            if next(sources[kind], None) or (frames and kind == "video"):
                raise JaxLLMError(
                    f"The prompt has too few {kind} placeholders for the {len(media[kind])} {kind}s given."
                )
        return laid, tuple(pictures)

    def _each(self, kind: str, media: Media) -> Iterator[Picture | Clip]:
        for number, source in enumerate(media[kind], 1):
            with blaming(f"{kind.title()} {number}" if len(media[kind]) > 1 else None):
                read = (
                    read_image(source, self.spec, self.image_tokens)
                    if kind == "image"
                    else read_video(source, self.spec, self.frame_tokens, self.frames)
                )
            yield read
