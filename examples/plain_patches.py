"""An image strategy of your own: hide the plainest patches, such as sky and walls."""

import numpy as np


def plainest(patches, rate, draws):
    """Hide `rate` of the patches, those whose values vary least. Draws break the ties."""
    images, rows, columns, _ = patches.shape
    spread = patches.std(axis=3).reshape(images, -1)
    order = np.lexsort([draws.uniform("ties", rows * columns), spread])
    return (order.argsort(axis=1) < round(rate * rows * columns)).reshape(images, rows, columns)
