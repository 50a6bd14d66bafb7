"""ViLT's RandAugment, with 2 operations at magnitude 9. timm's and torchvision's differ."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageEnhance, ImageOps

DRAWS_PER_IMAGE = 4  # Each of the two operations takes one draw for its kind and one for its sign.


def _affine(image: Image.Image, *matrix: float) -> Image.Image:
    return image.transform(image.size, Image.Transform.AFFINE, matrix)


def _solarize_add(image: Image.Image) -> Image.Image:
    brighter = [min(value + 33, 255) for value in range(256)]
    return image.point([value if value < 128 else 255 - value for value in brighter] * 3)


# Each operation takes an image and a sign, 1 or -1. The geometric ones sample the nearest
# neighbour, and fill with black.
OPERATIONS: dict[str, Callable[[Image.Image, int], Image.Image]] = {
    "autocontrast": lambda image, _: ImageOps.autocontrast(image),
    "equalize": lambda image, _: ImageOps.equalize(image),
    "rotate": lambda image, sign: image.rotate(9 * sign),
    "posterize": lambda image, _: ImageOps.posterize(image, 1),
    "solarize": lambda image, _: ImageOps.solarize(image, 77),
    "solarize_add": lambda image, _: _solarize_add(image),
    "colour": lambda image, _: ImageEnhance.Color(image).enhance(0.64),
    "contrast": lambda image, _: ImageEnhance.Contrast(image).enhance(0.64),
    "brightness": lambda image, _: ImageEnhance.Brightness(image).enhance(0.64),
    "sharpness": lambda image, _: ImageEnhance.Sharpness(image).enhance(0.64),
    "shear_x": lambda image, sign: _affine(image, 1, 0.09 * sign, 0, 0, 1, 0),
    "shear_y": lambda image, sign: _affine(image, 1, 0, 0, 0.09 * sign, 1, 0),
    "translate_x": lambda image, sign: _affine(image, 1, 0, 30 * sign, 0, 1, 0),
    "translate_y": lambda image, sign: _affine(image, 1, 0, 0, 0, 1, 30 * sign),
}


def rand_augment(image: Image.Image, draws: NDArray[np.float64]) -> Image.Image:
    """Apply two operations, chosen with replacement.

    draws: (DRAWS_PER_IMAGE,), uniform on [0, 1).
    """
    operations = list(OPERATIONS.values())
    for operation_draw, sign_draw in draws.reshape(2, 2):
        operation = operations[int(operation_draw * len(operations))]
        sign = 1 if sign_draw < 0.5 else -1
        image = operation(image, sign)
    return image
