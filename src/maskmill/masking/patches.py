"""Which patches of an image to hide.

A strategy is a function of (patches, rate, draws). `patches` is (images, rows, columns, values),
and the result is (images, rows, columns), True at the patches to hide.
"""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from maskmill.core.errors import InputError
from maskmill.core.plugins import Plugin, user_errors
from maskmill.masking.draws import Draws

Hidden = NDArray[np.bool_]
# A block's area and its shape are BEiT's: 16 to 75 of 196 patches, and up to 1 : 3.3.
_BLOCK_AREAS = (0.08, 0.38)
_BLOCK_ASPECT = 3.3
_BLOCKS = 24  # enough to cover nearly all of an image


def _lowest(keys: NDArray[np.float64], rate: float, draws: Draws) -> Hidden:
    """Pick `rate` of each image's patches, those with the lowest `keys` (images, rows, columns).

    A count that is not whole is rounded up or down at random, so that its mean is exact.
    """
    flat = keys.reshape(len(keys), -1)
    counts = np.floor(rate * flat.shape[1] + draws.uniform("patch budget", 1))
    ranks = flat.argsort(axis=1, kind="stable").argsort(axis=1)
    return (ranks < counts).reshape(keys.shape)


def random(patches: NDArray, rate: float, draws: Draws) -> Hidden:
    """Hide a uniform sample of the patches, as MAE and FLIP do."""
    images, rows, columns = patches.shape[:3]
    keys = draws.uniform("hidden patches", rows * columns).reshape(images, rows, columns)
    return _lowest(keys, rate, draws)


def block(patches: NDArray, rate: float, draws: Draws) -> Hidden:
    """Hide random rectangles until the rate is met, as BEiT does. The last one shrinks to fit."""
    rows, columns = patches.shape[1:3]

    def uniform(name: str, low: float, high: float) -> NDArray[np.float64]:
        """Return (images, blocks, 1, 1) numbers from `low` to `high`."""
        return low + (high - low) * draws.uniform(f"block {name}", _BLOCKS)[:, :, None, None]

    area = rows * columns * uniform("area", *_BLOCK_AREAS)
    aspect = _BLOCK_ASPECT ** uniform("aspect", -1, 1)
    # How far each patch is from each block's centre: 0 at the centre, and 1 at the block's edge.
    down = (np.arange(rows)[:, None] + 0.5 - uniform("row", 0, rows)) / np.sqrt(area * aspect)
    across = (np.arange(columns) + 0.5 - uniform("column", 0, columns)) / np.sqrt(area / aspect)
    distance = 2 * np.maximum(np.abs(down), np.abs(across))
    # The blocks take their turns, each from its centre outwards. Patches in no block come last.
    turn = np.where(distance < 1, np.arange(_BLOCKS)[:, None, None], _BLOCKS)
    return _lowest((turn + distance).min(axis=1), rate, draws)


IMAGE_STRATEGIES: dict[str, Callable[[NDArray, float, Draws], Hidden]] = {
    "random": random,
    "block": block,
}


def cut(square: NDArray, patch: int) -> NDArray:
    """Cut (size, size, 3) pixels to (rows, columns, 3 * patch * patch), in channel, y, x order."""
    side = len(square) // patch
    pixels = square[: side * patch, : side * patch].reshape(side, patch, side, patch, 3)
    return pixels.transpose(0, 2, 4, 1, 3).reshape(side, side, -1)


def _own_selection(strategy: Plugin, patches: NDArray, rate: float, draws: Draws) -> Hidden:
    """Call a user's strategy, and check what it returns."""
    function = strategy.load()
    try:
        with user_errors(strategy.name):
            hidden = np.array(function(patches, rate, draws))  # type: ignore[operator]
    except TypeError as error:  # The call itself failed, before any of the user's code ran.
        raise InputError(
            f"{strategy.file}: {strategy} cannot be called ({error}). It is called as "
            "function(patches, rate, draws)."
        ) from None
    if hidden.dtype != np.bool_ or hidden.shape != patches.shape[:3]:
        raise InputError(
            f"{strategy.file}: {strategy} returned {hidden.dtype} of shape {hidden.shape}. Return "
            f"booleans of the shape (images, rows, columns), which here is {patches.shape[:3]}."
        )
    return hidden


def select_patches(
    images: Sequence[NDArray],
    strategy: str | Plugin,
    rate: float,
    draws: Draws,
    patch: int | None = None,
) -> list[Hidden]:
    """Return (rows, columns) for each image, True at the patches to hide. One always stays visible.

    images: each as (rows, columns, values) or, if `patch` is given, as a square of pixels.
    draws: a row for each image.

    A user's strategy gets one image at a time, so that no mask can depend on the rest of the batch.
    """
    selected: dict[int, Hidden] = {}
    if isinstance(strategy, Plugin):
        for n, image in enumerate(images):
            patches = (cut(image, patch) if patch else image)[None].copy()
            selected[n] = _own_selection(strategy, patches, rate, draws[n : n + 1])[0]
    else:
        grids = np.array([image.shape[:2] for image in images]).reshape(-1, 2) // (patch or 1)
        for grid in np.unique(grids, axis=0):
            numbers = np.flatnonzero((grids == grid).all(axis=1))
            unread = np.empty((len(numbers), *grid, 0))  # These strategies need only the shape.
            masks = IMAGE_STRATEGIES[strategy](unread, rate, draws[numbers])
            selected |= zip(numbers.tolist(), masks, strict=True)
    for n, hidden in selected.items():
        if hidden.all():
            hidden.flat[draws[n : n + 1].below("visible patch", hidden.size)[0]] = False
    return [selected[n] for n in range(len(images))]
