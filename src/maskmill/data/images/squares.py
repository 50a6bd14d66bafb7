"""Resizing images to squares."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.core.settings import ImageSettings


def to_square(image: Image.Image, settings: ImageSettings) -> NDArray[np.uint8]:
    """Stretch or crop an RGB image, and return its pixels as (size, size, 3)."""
    size = settings.size
    short = min(image.size)
    width, height = (size * side // short if settings.crop else size for side in image.size)
    pixels = np.asarray(image.resize((width, height), Image.Resampling[settings.resample.upper()]))
    top, left = (height - size) // 2, (width - size) // 2
    return pixels[top : top + size, left : left + size]


def to_squares(images: Iterable[Image.Image], size: int) -> NDArray[np.uint8]:
    """Stretch RGB images, and return their pixels as (images, size, size, 3)."""
    return np.stack([to_square(image, ImageSettings(size)) for image in images])
