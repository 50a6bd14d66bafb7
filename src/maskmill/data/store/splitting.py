"""Splitting data that names no splits into train, dev and test.

The split depends only on the content of the images. So neither their names, the order of the rows
nor the machine changes it, and copies of an image stay together.
"""

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import InputError

TRAIN, DEV, TEST = range(3)
_MAX_HELD_OUT = 1000  # Caps a default split: all-pairs scoring grows with its square.


def split_images(
    hashes: NDArray[np.uint64],
    used: NDArray[np.bool_],
    pairs: NDArray[np.int32] | None,
    sizes: dict[str, int],
    where: object,
) -> NDArray[np.int8]:
    """Return each image's split: TRAIN, DEV or TEST.

    hashes: (images,), the hash of each image's file.
    used: (images,), True at the images that a usable example has. Only those count towards a size.
    pairs: (examples, 2), images that must be in the same split.
    sizes: how many distinct images "dev" and "test" should have. By default each gets a tenth,
        within limits.
    where: the data's name, for messages.
    """
    distinct, content_of = np.unique(hashes, return_inverse=True)
    weights = np.zeros(len(distinct), np.int64)
    weights[content_of[used]] = 1
    # A cluster is a set of distinct images that pairs link together. It goes to one split whole.
    cluster_of = np.arange(len(distinct))
    if pairs is not None:
        from scipy.sparse import coo_array, csgraph

        links = coo_array((np.ones(len(pairs)), tuple(content_of[pairs].T)), (len(distinct),) * 2)
        cluster_of = csgraph.connected_components(links, directed=False)[1]
    # Clusters are numbered in the order of their lowest hash.
    cluster_sizes = np.bincount(cluster_of, weights).astype(np.int64)
    total = int(weights.sum())
    default_size = min(_MAX_HELD_OUT, max(2, total // 10)) if total >= 6 else 0
    splits = np.full(len(cluster_sizes), TRAIN, np.int8)
    for split, name in ((TEST, "test"), (DEV, "dev")):
        wanted = sizes.get(name, default_size)
        room = wanted
        is_candidate = (splits == TRAIN) & (cluster_sizes > 0) & (cluster_sizes <= room)
        for cluster in np.flatnonzero(is_candidate):
            if cluster_sizes[cluster] <= room:
                splits[cluster] = split
                room -= cluster_sizes[cluster]
            if not room:
                break
        if not cluster_sizes[splits == TRAIN].any():
            raise InputError(
                f"{where}: a {name} split of {wanted} leaves none of its {total} images for "
                "training. Lower this data set's `sizes` in the study."
            )
        if wanted > 0 and room == wanted:
            raise InputError(
                f"{where}: the pairs link so many images that no {name} split of {wanted} images "
                "can be separated from the rest. Add a split column."
            )
    return splits[cluster_of][content_of]
