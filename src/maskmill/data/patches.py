"""Resizing an image as ViLT does, and cutting it into patches."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from torch.nn import functional as F

from maskmill.data.images import resized_shape
from maskmill.settings import ImageSettings


def to_patches(image: Image.Image, settings: ImageSettings) -> NDArray[np.uint8]:
    patch = settings.patch
    width, height = resized_shape(*image.size, settings.size, patch)
    if not settings.fast_resize:
        image = image.resize((width, height), Image.Resampling.BICUBIC)
    pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    if image.size != (width, height):
        pixels = F.interpolate(pixels[None], (height, width), mode="bicubic", antialias=True)[0]
    # torch moves these bytes many times as fast as NumPy.
    cut = pixels.contiguous().view(3, height // patch, patch, width // patch, patch)
    return cut.permute(1, 3, 0, 2, 4).flatten(2).numpy()
