"""Decoding, resizing and cutting images as ViLT does."""

import io
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from maskmill.settings import ImageSettings

# (rows, columns, values): uint8 pixels in channel, y, x order, or a backbone's float features.
PatchGrid: TypeAlias = NDArray[np.uint8] | NDArray[np.float16]
# What Pillow raises on a file that it cannot read.
UNREADABLE = (OSError, ValueError, SyntaxError, Image.DecompressionBombError)


def decode(content: bytes) -> Image.Image:
    return to_rgb(Image.open(io.BytesIO(content)))


def to_rgb(image: Image.Image) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):
        # Pillow's own conversion clips at 255, which would leave the picture white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    return image if image.mode == "RGB" else image.convert("RGB")


def resized_shape(width: int, height: int, size: int, patch: int) -> tuple[int, int]:
    """Short side to `size`, long side at most 1333/800 of it, each a multiple of `patch`."""
    scale, longest = size / min(width, height), size * 1333 // 800
    w, h = (size, scale * height) if width <= height else (scale * width, size)
    if max(w, h) > longest:
        scale = longest / max(w, h)
        w, h = w * scale, h * scale
    return max(patch, int(w + 0.5) // patch * patch), max(patch, int(h + 0.5) // patch * patch)


def to_patches(image: Image.Image, settings: ImageSettings) -> NDArray[np.uint8]:
    patch = settings.patch
    width, height = resized_shape(*image.size, settings.size, patch)
    pixels = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))
    rows, columns = height // patch, width // patch
    cut = pixels.reshape(rows, patch, columns, patch, 3).transpose(0, 2, 4, 1, 3)
    return cut.reshape(rows, columns, -1)
