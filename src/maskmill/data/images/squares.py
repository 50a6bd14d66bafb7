"""Resizing images to squares, without keeping their aspect ratio."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def to_square(image: Image.Image, size: int) -> NDArray[np.uint8]:
    """Resize an RGB image, and return its pixels as (size, size, 3)."""
    return np.asarray(image.resize((size, size), Image.Resampling.BICUBIC))


def to_squares(images: Iterable[Image.Image], size: int) -> NDArray[np.uint8]:
    """Resize RGB images, and return their pixels as (images, size, size, 3)."""
    return np.stack([to_square(image, size) for image in images])
