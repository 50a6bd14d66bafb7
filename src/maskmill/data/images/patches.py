"""Resizing an image as ViLT does, and cutting it into patches."""

import warnings

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional as F

from maskmill.core.settings import ImageSettings
from maskmill.data.images.decoding import resized_shape


def _planes(image: Image.Image) -> NDArray[np.uint8]:
    """Return the pixels as (3, height, width)."""
    content = np.frombuffer(image.tobytes("raw", "RGB;L"), np.uint8)
    return content.reshape(image.height, 3, image.width).transpose(1, 0, 2)


def _padded_pixels(image: Image.Image) -> NDArray[np.uint8]:
    """Return the pixels as (height, width, 4), as Pillow stores RGB and torch resizes it."""
    try:
        values = pa.array(image).values.to_numpy()
    except (TypeError, ValueError):  # A large image lies in several blocks, and cannot be shared.
        values = np.frombuffer(image.tobytes("raw", "RGBX"), np.uint8)
    return values.reshape(image.height, image.width, 4)


def _resize_with_torch(image: Image.Image, width: int, height: int) -> NDArray[np.uint8]:
    """Resize an image, and return its pixels as `_planes` does."""
    with warnings.catch_warnings(action="ignore"):  # torch warns that the array is read-only.
        pixels = torch.from_numpy(_padded_pixels(image))[None].permute(0, 3, 1, 2)
    pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
    # Shifting a pixel as one number is several times faster than copying every fourth byte.
    words = pixels[0].permute(1, 2, 0).contiguous().numpy().view("<u4")[:, :, 0]
    planes = np.empty((3, height, width), np.uint8)
    for channel, plane in enumerate(planes):
        np.right_shift(words, 8 * channel, out=plane, casting="unsafe")
    return planes


def to_patches(image: Image.Image, settings: ImageSettings) -> NDArray[np.uint8]:
    """Resize an image and cut it into patches.

    Returns (rows, columns, 3 * patch * patch), with each patch's pixels in channel, y, x order.
    """
    patch = settings.patch
    width, height = resized_shape(*image.size, settings.size, settings.divisor or patch)
    if settings.fast_resize and image.size != (width, height):
        planes = _resize_with_torch(image, width, height)
    else:
        planes = _planes(image.resize((width, height), Image.Resampling.BICUBIC))
    rows = height // patch
    columns = width // patch
    # Viewing a patch's line of pixels as one item makes the copy many times faster than by bytes.
    lines = planes.view(f"V{patch}").reshape(3, rows, patch, columns)
    patches = lines.transpose(1, 3, 0, 2).copy()
    return patches.view(np.uint8).reshape(rows, columns, -1)
