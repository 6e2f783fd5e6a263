"""What decoding one request's images and videos may take. A server sets it, and a user's own files have none."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from jaxllm.errors import JaxLLMError

MAX_CPU_SECONDS = 30
MAX_TOKENS = 2**14  # of all its images and frames, whose pixels are kept until the prompt is read
MAX_IMAGE_BYTES = 2**29  # that decoding one image takes, going by its header
MAX_DECODING_BYTES = 3 * 2**28  # that decoding one file takes, whatever its header says
MAX_OPENING_BYTES = 2**28  # that opening a video and listing its frames take
MAX_VIDEO_PIXELS = 2**33  # of the frames that are decoded, in all its videos


@dataclass
class Spent:
    seconds: float = 0
    tokens: int = 0
    image_bytes: int = 0  # of the largest image
    video_pixels: int = 0


_BUDGET = ContextVar[Spent | None]("media budget", default=None)


@contextmanager
def media_budget() -> Iterator[Spent]:
    """Bounds what this thread decodes within."""
    token = _BUDGET.set(spent := Spent())
    try:
        yield spent
    finally:
        _BUDGET.reset(token)


def is_bounded() -> bool:
    return _BUDGET.get() is not None


def seconds_left() -> float:
    return MAX_CPU_SECONDS - (spent.seconds if (spent := _BUDGET.get()) else 0)


def spend(*, seconds: float = 0, tokens: int = 0, image_bytes: int = 0, video_pixels: int = 0) -> None:
    """Refuses what is over the budget."""
    if (spent := _BUDGET.get()) is None:
        return
    spent.seconds += seconds
    spent.tokens += tokens
    spent.image_bytes = max(spent.image_bytes, image_bytes)
    spent.video_pixels += video_pixels
    if spent.seconds > MAX_CPU_SECONDS:
        raise JaxLLMError(f"Decoding the request's images and videos takes over {MAX_CPU_SECONDS} s. Send less.")
    if spent.tokens > MAX_TOKENS:
        raise JaxLLMError(f"The request's images and videos make over {MAX_TOKENS:,} tokens. Send fewer.")
    if image_bytes > MAX_IMAGE_BYTES:
        raise JaxLLMError(
            f"Decoding the image takes about {image_bytes >> 20} MiB, and the limit is {MAX_IMAGE_BYTES >> 20}. "
            "Scale it down."
        )
    if spent.video_pixels > MAX_VIDEO_PIXELS:
        raise JaxLLMError(
            f"The request's videos need {spent.video_pixels:,} pixels decoded, and the limit is "
            f"{MAX_VIDEO_PIXELS:,}. Cut them shorter, or scale them down."
        )
