"""From a video to evenly spaced frames, each with its time."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

import numpy as np

from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.media.images import Picture, read_image
from jaxllm.media.sources import is_file, opened
from jaxllm.spec import VisionSpec

MAX_FRAMES = 20_000  # of a file, all of which are decoded
MAX_FRAME_PIXELS = 4096 * 2304
_FRAME_RATE = 24  # of frames given without a file, as transformers assumes
# Other containers, such as playlists, can name files and addresses for FFmpeg to open.
_OPENING = {
    "format_whitelist": "mov,matroska,avi,gif",
    "protocol_whitelist": "none",
    "max_pixels": str(4 * MAX_FRAME_PIXELS),
}


@dataclass(frozen=True)
class Clip:
    frames: list[Picture]
    seconds: list[float]


def read_video(source: Any, spec: VisionSpec, budget: int, count: int) -> Clip:
    """`count` frames, or all of a shorter video: a path, bytes, a data URL, or a sequence or array of frames."""
    if isinstance(source, Clip):
        return source
    if is_file(source):
        av = optional_import("av", "vision")
        with opened(source) as file:
            try:
                return _decoded(av, file, spec, budget, count)
            except (av.FFmpegError, OSError) as error:
                reason = getattr(error, "strerror", error)
                raise JaxLLMError(
                    f"The video is corrupt, or is not MP4, MOV, WebM, MKV, AVI or GIF: {reason}."
                ) from None
    if not (isinstance(source, Sequence) or getattr(source, "ndim", 0) == 4) or not len(source):
        raise JaxLLMError("A video is a path, bytes, or its frames, as in videos=[[frame, frame, ...]].")
    chosen = _spread(len(source), count)
    return Clip([read_image(source[at], spec, budget) for at in chosen], [at / _FRAME_RATE for at in chosen])


def _decoded(av: Any, file: BinaryIO, spec: VisionSpec, budget: int, count: int) -> Clip:
    # Before PyAV 19, a tag that is not UTF-8 is an error unless it is told otherwise.
    lenient = {"metadata_errors": "replace"} if int(av.__version__.split(".")[0]) < 19 else {}
    open_file = partial(av.open, file, "r", options=_OPENING, **lenient)
    with open_file() as container:
        total, rate = _survey(container)
    file.seek(0)
    chosen, frames = _spread(total, count), []
    with open_file() as container:
        stream = container.streams.video[0]
        stream.codec_context.options = {"max_pixels": _OPENING["max_pixels"]}
        packets = itertools.dropwhile(lambda packet: not packet.is_keyframe, container.demux(stream))
        for at, frame in enumerate(frame for packet in packets for frame in packet.decode()):
            if frame.is_corrupt:
                raise JaxLLMError(f"The video is corrupt at frame {at}.")
            if at in chosen:
                upright = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
                frames.append(read_image(upright, spec, budget))
            if at == chosen[-1]:
                return Clip(frames, [at / rate for at in chosen])
    raise JaxLLMError(f"The video is corrupt: fewer than its {total} frames can be decoded.")


def _survey(container: Any) -> tuple[int, float]:
    """The frames and their rate. They are counted, since some containers do not say, and others count cut ones."""
    if not container.streams.video or container.streams.video[0].codec_context is None:
        raise JaxLLMError("The file holds no video that can be decoded.")
    stream = container.streams.video[0]
    width, height = stream.codec_context.width, stream.codec_context.height
    if width * height > MAX_FRAME_PIXELS:
        raise JaxLLMError(f"Its frames have {width} x {height} pixels, and the limit is {MAX_FRAME_PIXELS:,}.")
    rate, total, reached, keyed = float(stream.average_rate or stream.guessed_rate or _FRAME_RATE), 0, 0.0, False
    for packet in (packet for packet in container.demux() if packet.size):
        if packet.is_corrupt:
            raise JaxLLMError("The video is truncated or corrupt.")
        reached = max(reached, float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base))
        if packet.stream is stream:
            keyed |= packet.is_keyframe  # frames before the first have nothing to be decoded from
            total += keyed and not packet.is_discard
    if total > MAX_FRAMES:
        raise JaxLLMError(f"The video has {total:,} frames, and the limit is {MAX_FRAMES:,}. Cut it shorter.")
    # Of a cut AVI, FFmpeg scales the duration down to fit, but not the count of frames.
    declared = stream.frames / rate if container.format.name == "avi" else (container.duration or 0) / 1e6
    if not total or reached < declared - max(0.5, 2 / rate):
        raise JaxLLMError(f"The video is truncated or empty: it ends after {reached:.1f} of {declared:.1f} s.")
    return total, rate


def _spread(total: int, count: int) -> list[int]:
    return [at * total // min(count, total) for at in range(min(count, total))]
