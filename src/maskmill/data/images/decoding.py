"""Decoding images, and the shape that ViLT gives them."""

import io
import struct
import warnings
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps

from maskmill.data import limits

# (rows, columns, values): uint8 pixels in channel, y, x order, or a backbone's float features.
PatchGrid: TypeAlias = NDArray[np.uint8] | NDArray[np.float16]
# Pillow would also hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")


class Unreadable(ValueError):
    """The message says why, as in "it is empty"."""


def decode(content: bytes) -> Image.Image:
    """The format is told from the content: many a .png on the web is a JPEG."""
    too_large = Unreadable(f"it has over {limits.PIXELS:,} pixels, which is the limit")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of sizes that we check, and of damaged metadata.
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height <= limits.PIXELS:
                image.load()
                return to_rgb(image)
    except Image.DecompressionBombError:
        pass
    except Exception:  # On a damaged file, Pillow's decoders raise nearly anything.
        raise Unreadable("it does not decode" if content else "it is empty") from None
    raise too_large


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8 bits, and on white where it is transparent."""
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # Damaged EXIF data.
        if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
            image = ImageOps.exif_transpose(image)
    # Pillow's own conversion clips at 255, which would leave these white, and floats black.
    if image.mode.startswith("I"):
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    elif image.mode == "F" and np.asarray(image).max() <= 1:
        image = Image.fromarray(np.asarray(image) * 255)
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        white.alpha_composite(image.convert("RGBA"))
        image = white
    return image if image.mode == "RGB" else image.convert("RGB")


def resized_shape(width: int, height: int, size: int, patch: int) -> tuple[int, int]:
    """Short side to `size`, long side at most 1333/800 of it, each a multiple of `patch`."""
    scale, longest = size / min(width, height), size * 1333 // 800
    w, h = (size, scale * height) if width <= height else (scale * width, size)
    if max(w, h) > longest:
        scale = longest / max(w, h)
        w, h = w * scale, h * scale
    return max(patch, int(w + 0.5) // patch * patch), max(patch, int(h + 0.5) // patch * patch)
