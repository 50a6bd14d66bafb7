"""Resizing an image as ViLT does, and cutting it into patches."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional as F

from maskmill.data.images.decoding import resized_shape
from maskmill.settings import ImageSettings


def _planes(image: Image.Image) -> NDArray[np.uint8]:
    """(height, 3, width)"""
    content = np.frombuffer(image.tobytes("raw", "RGB;L"), np.uint8)
    return content.reshape(image.height, 3, image.width)


def to_patches(image: Image.Image, settings: ImageSettings) -> NDArray[np.uint8]:
    patch = settings.patch
    width, height = resized_shape(*image.size, settings.size, patch)
    if settings.fast_resize and image.size != (width, height):
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)[None]
        pixels = F.interpolate(pixels, (height, width), mode="bicubic", antialias=True)
        planes = pixels[0].contiguous().numpy().swapaxes(0, 1)
    else:
        planes = _planes(image.resize((width, height), Image.Resampling.BICUBIC))
    # Each row of a patch moves as one item, which is many times as fast as byte by byte.
    runs = planes.view(f"V{patch}").reshape(height // patch, patch, 3, width // patch)
    cut = runs.transpose(0, 3, 2, 1).copy()
    return cut.view(np.uint8).reshape(height // patch, width // patch, -1)
