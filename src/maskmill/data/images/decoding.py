"""Decoding images, and the shape that ViLT gives them."""

import io
import struct
import warnings
from contextlib import suppress
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, PngImagePlugin

from maskmill import limits

# (rows, columns, values): uint8 pixels in channel, y, x order, or a backbone's float features.
PatchGrid: TypeAlias = NDArray[np.uint8] | NDArray[np.float16]
# Pillow would also hand PostScript to Ghostscript.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_DEPTHS = (8, 10, 12, 16)
_TURNS = {  # by EXIF's orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
# Pillow stops at 1 MB, and an editor's history or a colour profile can be larger.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY = limits.IMAGE_BYTES


class Unreadable(ValueError):
    """The message says why, as in "it is empty"."""


def decode(content: bytes) -> Image.Image:
    """The format is told from the content: many a .png on the web is a JPEG."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of sizes that we check, and of damaged metadata.
            image = Image.open(io.BytesIO(content), formats=_FORMATS)
            if image.width * image.height <= limits.PIXELS and max(image.size) <= limits.IMAGE_SIDE:
                image.load()
                return to_rgb(image)
    except Image.DecompressionBombError:
        pass
    except Exception:  # On a damaged file, Pillow's decoders raise nearly anything.
        raise Unreadable("it does not decode" if content else "it is empty") from None
    raise Unreadable(
        f"it is over the limit of {limits.PIXELS:,} pixels, or of {limits.IMAGE_SIDE:,} on a side"
    )


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags again, and fails on an odd one."""
    with suppress(SyntaxError, TypeError, ValueError, struct.error):  # Damaged EXIF data.
        orientation = int(image.getexif().get(ExifTags.Base.Orientation, 1))
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
            image.info = {key: image.info[key] for key in image.info.keys() & {"transparency"}}
    return image


def _in_8_bits(image: Image.Image) -> Image.Image:
    """A file does not say how many of its bits are used, so its largest value decides."""
    values = np.nan_to_num(np.asarray(image), posinf=0, neginf=0)
    low, high = float(values.min()), float(values.max())
    if image.mode == "F" and high <= 1 and low > -0.5:
        scaled = values * 255
    elif low < -0.1 * high or high >= 1 << 16:  # Signed, as in a CT scan, or of no usual depth.
        scaled = (values.astype(np.float32) - low) * (255 / (high - low or 1))
    else:
        bits = next(bits for bits in _DEPTHS if high < 1 << bits)
        scaled = values // (1 << bits - 8)
    return Image.fromarray(scaled.clip(0, 255).astype(np.uint8))


def to_rgb(image: Image.Image) -> Image.Image:
    """Upright, in 8 bits, and on white where it is transparent."""
    image = _upright(image)
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips at 255.
        image = _in_8_bits(image)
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
