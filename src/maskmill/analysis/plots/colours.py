"""Choosing colours that a reader can tell apart."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np
from matplotlib.colors import to_hex
from numpy.typing import NDArray
from PIL import Image, ImageColor

# From Okabe and Ito's and Paul Tol's palettes, which suit colour-blind readers.
_PREFERRED = ("#0072B2", "#009E73", "#000000", "#CC79A7", "#332288", "#999933", "#882255")
_ANY = [to_hex(rgb) for rgb in itertools.product(np.linspace(0, 0.9, 7), repeat=3)]
_FAR_ENOUGH = 40  # in CIELAB
_RIVALS_FACTOR = 2  # Rivals should be this many times as far apart as other arms.
_LIGHTEST = 72  # A lighter line is hard to see on white.


def _lab(colours: Sequence[str]) -> NDArray[np.float64]:
    pixels = np.array([[ImageColor.getrgb(colour) for colour in colours]], np.uint8)
    bands = Image.fromarray(pixels).convert("LAB").split()
    return np.stack([np.array(band)[0] for band in bands], axis=1) * [100 / 255, 1, 1]


def distances(colours: Sequence[str], others: Sequence[str]) -> NDArray[np.float64]:
    """Return the distance in CIELAB from each of `colours` to the nearest of `others`."""
    return np.linalg.norm(_lab(colours)[:, None] - _lab(others), axis=2).min(axis=1)


def next_colour(taken: Collection[str], rivals: Collection[str] | None = None) -> str:
    """Return the first preferred colour that is far from all those `taken`, or the farthest.

    rivals: those of the taken colours that it will most often be drawn beside.
    """
    others = [*taken, "#FFFFFF"]
    for colour, distance in zip(_PREFERRED, distances(_PREFERRED, others), strict=True):
        if distance >= _FAR_ENOUGH:
            return colour
    from_rivals = distances(_ANY, others if rivals is None else [*rivals, "#FFFFFF"])
    apart = np.minimum(_RIVALS_FACTOR * distances(_ANY, others), from_rivals)
    return _ANY[np.argmax(apart * (_lab(_ANY)[:, 0] <= _LIGHTEST))]
