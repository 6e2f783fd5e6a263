"""From an image to the pixels that the tower sees."""

import hashlib
import math
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from jaxtyping import Int, UInt8

from jaxllm.errors import JaxLLMError, optional_import
from jaxllm.media.sources import is_file, opened
from jaxllm.spec import VisionSpec

BUDGETS = (70, 140, 280, 560, 1120)  # of tokens, which the tower was trained with
MAX_PIXELS = 2**26
_FORMATS = ("PNG", "JPEG", "WEBP")
_ORIENTATION = 0x0112
_TURNS = dict(
    enumerate(
        ("FLIP_LEFT_RIGHT", "ROTATE_180", "FLIP_TOP_BOTTOM", "TRANSPOSE", "ROTATE_270", "TRANSVERSE", "ROTATE_90"), 2
    )
)


@dataclass(frozen=True, eq=False)
class Picture:
    """An image or a frame, resized to a whole number of tokens, and at most `budget` of them."""

    pixels: UInt8[np.ndarray, "height width 3"]
    budget: int
    tokens: int

    @cached_property
    def digest(self) -> int:
        """62 bits that tell it from other pictures."""
        data = repr((self.pixels.shape, self.budget)).encode() + self.pixels.tobytes()
        return int.from_bytes(hashlib.sha256(data).digest()[:8]) >> 2

    def __repr__(self) -> str:
        return f"Picture({self.digest:x})"

    def patches(self, spec: VisionSpec) -> tuple[UInt8[np.ndarray, "patches values"], Int[np.ndarray, "patches 2"]]:
        """With the column and row of each, token by token, and padded to the budget."""
        rows, columns = (side // spec.patch for side in self.pixels.shape[:2])
        squares = self.pixels.reshape(rows, spec.patch, columns, -1).swapaxes(1, 2).reshape(rows, columns, -1)

        def by_token(grid: np.ndarray) -> np.ndarray:
            cells = grid.reshape(rows // spec.pool, spec.pool, columns // spec.pool, -1).swapaxes(1, 2)
            return np.pad(cells.reshape(rows * columns, -1), ((0, (self.budget - self.tokens) * spec.pool**2), (0, 0)))

        return by_token(squares), by_token(np.indices((rows, columns), np.int32)[::-1].transpose(1, 2, 0))


def read_image(source: Any, spec: VisionSpec, budget: int) -> Picture:
    """From a path, bytes, a data URL, a PIL image or an array of uint8."""
    if isinstance(source, Picture):
        return source
    pil = optional_import("PIL.Image", "vision")
    if is_file(source):
        with opened(source) as file:
            return _picture(lambda: pil.open(file, formats=_FORMATS), spec, budget)
    if isinstance(source, pil.Image):
        return _picture(lambda: source, spec, budget)
    array = np.asarray(source) if hasattr(source, "shape") else None
    if array is None or array.dtype != np.uint8 or array.ndim < 2 or array.shape[2:] not in ((), (3,), (4,)):
        found = type(source).__name__ if array is None else f"{array.dtype} of shape {list(array.shape)}"
        raise JaxLLMError(f"An image is a path, bytes, a PIL image or uint8 of shape [height, width, 3], not {found}.")
    return _picture(lambda: pil.fromarray(array), spec, budget)


def _picture(open_it: Any, spec: VisionSpec, budget: int) -> Picture:
    from PIL import Image, UnidentifiedImageError

    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = open_it()
        if not 0 < image.width * image.height <= MAX_PIXELS:
            raise JaxLLMError(f"The image has {image.width} x {image.height} pixels, and the limit is {MAX_PIXELS:,}.")
        if getattr(image, "is_animated", False) and image.format in _FORMATS:
            raise JaxLLMError("The image is animated. Give one frame of it, or give its frames as a video.")
        upright = _as_rgb(image)
    except JaxLLMError:
        raise
    except Image.DecompressionBombError:
        raise JaxLLMError(f"The image has far more pixels than the limit of {MAX_PIXELS:,}.") from None
    except UnidentifiedImageError:
        raise JaxLLMError("The image is corrupt, or is not a PNG, JPEG or WebP.") from None
    except Exception as error:  # each decoder has errors of its own
        raise JaxLLMError(f"The image is corrupt: {error}.") from None
    side, (rows, columns) = spec.patch * spec.pool, token_grid(upright.height, upright.width, spec, budget)
    if max(rows, columns) * spec.pool > spec.positions:
        raise JaxLLMError(f"The image is too long for the tower, which knows {spec.positions} patches a side.")
    return Picture(
        np.asarray(upright.resize((columns * side, rows * side), Image.Resampling.BICUBIC)), budget, rows * columns
    )


def _as_rgb(image: Any) -> Any:
    """Upright, and on white where it is transparent."""
    from PIL import Image

    image.load()
    with suppress(Exception):  # Pillow's own helper rewrites every tag, and fails on any that is odd
        if turn := _TURNS.get(image.getexif().get(_ORIENTATION)):
            image = image.transpose(Image.Transpose[turn])
    if image.mode.startswith("I;16"):  # which Pillow would clip rather than scale
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        raise JaxLLMError(f"The image has mode {image.mode}, whose range is unknown. Convert it to RGB or L.")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def token_grid(height: int, width: int, spec: VisionSpec, budget: int) -> tuple[int, int]:
    """The rows and columns of tokens: the largest grid of about that shape within the budget."""
    side = spec.patch * spec.pool
    # In pixels and in this order, as in transformers, so that both round alike.
    factor = math.sqrt(budget * side**2 / (height * width))
    rows, columns = (math.floor(factor * length / side) for length in (height, width))
    if not rows:
        return 1, min(width // height, budget)
    return (rows, columns) if columns else (min(height // width, budget), 1)
