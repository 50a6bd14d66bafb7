"""Decoding images to RGB, and computing the size to which ViLT resizes them."""

import io
import struct
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from maskmill.core import limits

# (rows, columns, values): uint8 pixels in channel, y, x order, or a backbone's float features.
PatchGrid: TypeAlias = NDArray[np.uint8] | NDArray[np.float16]
# Only these formats are opened. Left to itself, Pillow would hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_BIT_DEPTHS = (8, 10, 12, 16)
# The transposition that turns an image upright, for each value of EXIF's orientation tag.
_TRANSPOSITIONS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow refuses a PNG with over 1 MB of metadata, but an editing history or a colour profile can
# be larger.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = limits.IMAGE_BYTES


class Unreadable(ValueError):
    """An image or a video cannot be used. The message is a clause, such as "it is empty"."""


def load(content: bytes) -> Image.Image:
    """Decode an image file to the pixels that it holds, or raise `Unreadable`.

    The format is detected from the content, because many .png files on the web are JPEGs.
    """
    try:
        with warnings.catch_warnings():
            # Pillow warns of damaged metadata, and of large sizes, which are checked below.
            warnings.simplefilter("ignore")
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height <= limits.PIXELS and max(image.size) <= limits.IMAGE_SIDE:
                image.load()
                return _turn_upright(image)
    except Image.DecompressionBombError:
        pass
    except Exception:  # On a damaged file, Pillow's decoders raise nearly anything.
        raise Unreadable("it does not decode" if content else "it is empty") from None
    raise Unreadable(
        f"it is over the limit of {limits.PIXELS:,} pixels, or of {limits.IMAGE_SIDE:,} on a side"
    )


def decode(content: bytes, value_range: Sequence[float] | None = None) -> Image.Image:
    """Decode an image file to upright RGB, as `to_rgb` does, or raise `Unreadable`."""
    return to_rgb(load(content), value_range)


def _turn_upright(image: Image.Image) -> Image.Image:
    """Turn an image upright by its EXIF orientation, and drop the tag so that it applies once.

    Pillow's `exif_transpose` is not used, as it rewrites the other tags and fails on a damaged one.
    """
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # Damaged EXIF data.
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        if orientation in _TRANSPOSITIONS:
            image = image.transpose(_TRANSPOSITIONS[orientation])
            image.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    return image


def is_deep(image: Image.Image) -> bool:
    """Return whether an image holds wide integers or floats, and so must be scaled to 8 bits."""
    return image.mode.startswith(("I", "F"))


def _values(image: Image.Image) -> NDArray:
    return np.nan_to_num(np.asarray(image), posinf=0, neginf=0)


def extremes(image: Image.Image) -> tuple[float, float]:
    """Return the smallest and the largest value of a deep image."""
    values = _values(image)
    return float(values.min()), float(values.max())


def scale_for(low: float, high: float) -> tuple[float, float]:
    """Return the (offset, factor) that bring values from `low` to `high` into 8 bits.

    A file does not say how many of its bits are used, so that is inferred from the largest value.
    """
    if high <= 1 and low > -0.5:
        return 0, 255
    if low < -0.1 * high or high >= 1 << 16:  # Signed, as in a CT scan, or of no usual depth.
        return low, 255 / (high - low or 1)
    bits = next(bits for bits in _BIT_DEPTHS if high < 1 << bits)
    return 0, 1 / (1 << (bits - 8))


def to_rgb(image: Image.Image, value_range: Sequence[float] | None = None) -> Image.Image:
    """Return the image upright and in 8-bit RGB, with white behind any transparent parts.

    value_range: the extremes of all the deep images that must be scaled alike. By default a deep
        image is scaled by its own.
    """
    image = _turn_upright(image)
    if is_deep(image):  # Pillow's own conversion clips at 255.
        offset, factor = scale_for(*(value_range or extremes(image)))
        scaled = (_values(image).astype(np.float32) - offset) * factor
        image = Image.fromarray(scaled.clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        white.alpha_composite(image.convert("RGBA"))
        image = white
    return image if image.mode == "RGB" else image.convert("RGB")


def resized_shape(width: int, height: int, size: int, patch: int) -> tuple[int, int]:
    """Return the (width, height) in pixels to which ViLT resizes an image.

    The short side becomes `size`, unless the long side would then exceed 1333/800 of `size`. Each
    side is then rounded down to a multiple of `patch`, but never to less than one patch.
    """
    scale = size / min(width, height)
    new_width: float = size if width <= height else scale * width
    new_height: float = scale * height if width <= height else size
    max_side = size * 1333 // 800
    if max(new_width, new_height) > max_side:
        shrink = max_side / max(new_width, new_height)
        new_width *= shrink
        new_height *= shrink

    def to_whole_patches(side: float) -> int:
        return max(patch, int(side + 0.5) // patch * patch)

    return to_whole_patches(new_width), to_whole_patches(new_height)
