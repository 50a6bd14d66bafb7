"""Batches without padding: tokens and patches end to end, and index arrays that pair them.

All indices are worked out here, in the loader, so the model never waits for a shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from maskmill.data.images import PatchGrid

Ints = NDArray[np.integer]


class Texts(NamedTuple):
    ids: Tensor  # (tokens,)
    positions: Tensor  # (tokens,)


class Images(NamedTuple):
    patches: Tensor  # (patches, values)
    grids: tuple[tuple[int, int], ...]  # the distinct (rows, columns) among the images
    cells: Tensor  # (patches,): each patch's place among the cells of `grids`, end to end


class Pairs(NamedTuple):
    """Sequences of a text, the class token and an image's patches.

    Attention lays them on a board of one row per pair, with texts in the first `text_width`
    columns and the class token in the next. Everything else works on the occupied slots alone.
    """

    sources: Tensor  # (tokens,): a row of [embedded texts; class token; embedded patches]
    modality: Tensor  # (tokens,): 0 for text, 1 or 2 for an image
    slots: Tensor  # (tokens,): the place on the flattened board
    occupied: Tensor  # (pairs, board width)
    starts: Tensor  # (pairs,): the token at which each sequence begins
    bounds: Tensor  # (pairs + 1,): the same in int32, and then the number of tokens
    text_width: int


class Inputs(NamedTuple):
    texts: Texts
    images: Images
    pairs: Pairs


def _rows_of(lengths: Ints) -> Ints:
    """For items laid end to end: (items, longest), each element's row, or -1."""
    columns = np.arange(lengths.max(initial=0))
    return np.where(columns < lengths[:, None], (lengths.cumsum() - lengths)[:, None] + columns, -1)


def patch_counts(images: Sequence[PatchGrid]) -> Ints:
    return np.array([image.shape[0] * image.shape[1] for image in images])


def pack_texts(token_ids: Ints, lengths: Ints) -> Texts:
    rows, positions = np.nonzero(np.arange(token_ids.shape[1]) < lengths[:, None])
    ids = token_ids[rows, positions].astype(np.int64)
    return Texts(torch.from_numpy(ids), torch.from_numpy(np.ascontiguousarray(positions)))


def pack_images(images: Sequence[PatchGrid]) -> Images:
    cells_of, total = {}, 0
    for rows, columns in dict.fromkeys(image.shape[:2] for image in images):
        cells_of[rows, columns] = np.arange(total, total + rows * columns)
        total += rows * columns
    patches = np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
    cells = np.concatenate([cells_of[image.shape[:2]] for image in images])
    grids = tuple(grid for grid in cells_of if grid[0])
    return Images(torch.from_numpy(patches), grids, torch.from_numpy(cells))


def pack_pairs(
    lengths: Ints,
    counts: Ints,
    text_of: Ints,
    image_of: Ints,
    modality: ArrayLike = 1,
    sample: tuple[int, NDArray[np.float64]] | None = None,
) -> Pairs:
    """Pair text `text_of[i]` with image `image_of[i]`.

    lengths, counts: the tokens of each packed text, and the patches of each packed image.
    sample: keep at most this many patches per pair, those with the lowest of these draws.
    """
    tokens, patches = _rows_of(lengths)[text_of], _rows_of(counts)[image_of]
    if sample and patches.shape[1] > sample[0]:
        order = np.where(patches >= 0, sample[1][:, : patches.shape[1]], np.inf)
        patches = np.take_along_axis(patches, np.sort(order.argsort()[:, : sample[0]]), axis=1)
    class_row = lengths.sum()
    class_token = np.full((len(tokens), 1), class_row)
    board = np.hstack([tokens, class_token, np.where(patches >= 0, patches + class_row + 1, -1)])
    occupied = board >= 0
    is_image = np.arange(board.shape[1]) >= tokens.shape[1]
    kinds = np.broadcast_to(is_image * np.reshape(modality, (-1, 1)), board.shape)
    sizes = occupied.sum(axis=1)
    arrays = board[occupied], kinds[occupied], np.flatnonzero(occupied), occupied
    sources, kinds_, slots, mask = map(torch.from_numpy, arrays)
    starts = torch.from_numpy(sizes.cumsum() - sizes)
    bounds = torch.from_numpy(np.append(0, sizes.cumsum()).astype(np.int32))
    return Pairs(sources, kinds_, slots, mask, starts, bounds, tokens.shape[1])


def pack(
    token_ids: Ints,
    lengths: Ints,
    images: Sequence[PatchGrid],
    text_of: Ints,
    image_of: Ints,
    modality: ArrayLike = 1,
    sample: tuple[int, NDArray[np.float64]] | None = None,
) -> Inputs:
    pairs = pack_pairs(lengths, patch_counts(images), text_of, image_of, modality, sample)
    return Inputs(pack_texts(token_ids, lengths), pack_images(images), pairs)


def pack_examples(token_ids: Ints, lengths: Ints, images: Sequence[PatchGrid]) -> Inputs:
    """Each text with each of its own images, which come in equal numbers and in order.

    A text's second image gets a modality of its own (ViLT's pair method).
    """
    place = np.arange(len(images))
    each = len(images) // len(lengths)
    return pack(token_ids, lengths, images, place // each, place, modality=1 + place % each)


Packed = TypeVar("Packed", Texts, Images, Pairs, Inputs)


def to_device(batch: Packed, device: torch.device) -> Packed:
    def move(field: Any) -> Any:
        if isinstance(field, Texts | Images | Pairs):
            return to_device(field, device)  # type: ignore[type-var]
        return field.to(device) if isinstance(field, Tensor) else field

    return type(batch)(*map(move, batch))
