"""Splitting data that names no splits. Images decide, by their content, so neither their names,
the rows' order nor the machine changes the outcome, and copies of an image stay together."""

import numpy as np
from numpy.typing import NDArray

from maskmill.errors import InputError

TRAIN, DEV, TEST = range(3)
_MOST_HELD_OUT = 1000  # All-pairs scoring grows with the square of this.


def split_images(
    hashes: NDArray[np.uint64],
    used: NDArray[np.bool_],
    pairs: NDArray[np.int32] | None,
    sizes: dict[str, int],
    where: object,
) -> NDArray[np.int8]:
    """Each image's split. `pairs`, (examples, 2), are images that must share one."""
    distinct, content_of = np.unique(hashes, return_inverse=True)
    weights = np.zeros(len(distinct), np.int64)
    weights[content_of[used]] = 1
    cluster_of = np.arange(len(distinct))
    if pairs is not None:
        from scipy.sparse import coo_array, csgraph

        links = coo_array((np.ones(len(pairs)), tuple(content_of[pairs].T)), (len(distinct),) * 2)
        cluster_of = csgraph.connected_components(links, directed=False)[1]
    # Clusters are numbered in the order of their lowest hash.
    members, total = np.bincount(cluster_of, weights).astype(np.int64), int(weights.sum())
    usual = min(_MOST_HELD_OUT, max(2, total // 10)) if total >= 6 else 0
    splits = np.full(len(members), TRAIN, np.int8)
    for split, name in ((TEST, "test"), (DEV, "dev")):
        room = wanted = sizes.get(name, usual)
        for cluster in np.flatnonzero((splits == TRAIN) & (members > 0) & (members <= room)):
            if members[cluster] <= room:
                splits[cluster], room = split, room - members[cluster]
            if not room:
                break
        if not members[splits == TRAIN].any():
            raise InputError(
                f"{where}: a {name} split of {wanted} leaves none of its {total} images for "
                "training. Lower this data set's `sizes` in the study."
            )
        if room == wanted > 0:
            raise InputError(
                f"{where}: its pairs link so many images that no {name} split of {wanted} can be "
                "cut off. Add a split column."
            )
    return splits[cluster_of][content_of]
