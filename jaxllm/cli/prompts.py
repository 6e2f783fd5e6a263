"""Taking prompts and pictures from the arguments, a file or standard input."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING

from jaxllm.errors import JaxLLMError
from jaxllm.files import decode_text
from jaxllm.inference.jobs.prompts import Record, read_prompt_file

if TYPE_CHECKING:
    from jaxllm.inference.intake import Intake
    from jaxllm.media.parts import Media


def read_prompts(prompt: str | None, file: Path | None) -> dict[str, Record]:
    """Each record has for its key the place to name if it is at fault."""
    if file is not None:
        if prompt is not None:
            raise JaxLLMError("Give a PROMPT or --prompt-file, not both.")
        return read_prompt_file(file)
    if prompt is None and sys.stdin.isatty():
        raise JaxLLMError("No prompt. Give a PROMPT or --prompt-file, or pipe one in.")
    if prompt is None or prompt == "-":
        prompt = decode_text(sys.stdin.buffer.read(), "Standard input").removesuffix("\n")
    if not prompt:
        raise JaxLLMError("The prompt is empty.")
    return {"": {"prompt": prompt}}


def read_media(intake: "Intake", images: list[Path] | None, videos: list[Path] | None) -> "Media":
    from jaxllm.media.parts import listed_media

    media = listed_media(images, videos)
    return intake.need_sight().read(media) if images or videos else media
