"""Turning token ids and images into a model's inputs.

Pairs come without padding: tokens and patches lie end to end, and index arrays pair them. Texts and
images that are embedded apart are padded. All indices are worked out here, in the loader, so the
model never waits for a shape.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from maskmill.data.images.decoding import PatchGrid
from maskmill.models.api import ImageForm, Images, Texts

Ints = NDArray[np.integer]


class PackedTexts(NamedTuple):
    ids: Tensor  # (tokens,)
    positions: Tensor  # (tokens,)


class PackedImages(NamedTuple):
    patches: Tensor  # (patches, values)
    grids: tuple[tuple[int, int], ...]  # the distinct (rows, columns) among the images
    cells: Tensor  # (patches,): each patch's place among the cells of `grids`, end to end


class Pairs(NamedTuple):
    """Sequences of a text, the class token and an image's patches.

    Attention pads them to a matrix of one row per pair, with texts in the first `text_width`
    columns and the class token in the next. Everything else works on the occupied slots alone.
    """

    sources: Tensor  # (tokens,): a row of [embedded texts; class token; embedded patches]
    modality: Tensor  # (tokens,): 0 for text, 1 or 2 for an image
    slots: Tensor  # (tokens,): the place on the flattened matrix
    occupied: Tensor  # (pairs, its width)
    starts: Tensor  # (pairs,): the token at which each sequence begins
    bounds: Tensor  # (pairs + 1,): the same in int32, and then the number of tokens
    text_width: int


class Inputs(NamedTuple):
    texts: PackedTexts
    images: PackedImages
    pairs: Pairs


class Reads(NamedTuple):
    """Which of the fused states one view of an objective gets."""

    rows: Tensor  # among the states that the model returns
    # If it reads whole sequences: where `rows` go in its own padded matrix, and what is occupied.
    slots: Tensor | None
    occupied: Tensor | None
    targets: Tensor | None


class Batch(NamedTuple):
    """One micro-batch, with all that its objectives asked for."""

    step: int
    first: int  # its place in the global batch
    size: int
    # The pairs of every view, for one pass. None if no objective fuses.
    inputs: Inputs | None
    read: Tensor | None  # the tokens whose states are needed; None for each pair's first
    reads: dict[str, dict[str, Reads]]  # by objective, and then by view
    # Each example's clean caption and its own image. None if no objective embeds.
    texts: Texts | None
    images: Images | None
    arrays: dict[str, dict[str, Tensor]]  # by objective: whatever else it prepared
    # Of the whole global batch.
    step_images: Tensor  # (examples,): equal for the captions of one image
    counts: dict[str, int]  # by objective: what its summed loss is divided by


def _rows_of(lengths: Ints) -> Ints:
    """For items laid end to end: (items, longest), each element's row, or -1."""
    columns = np.arange(lengths.max(initial=0))
    return np.where(columns < lengths[:, None], (lengths.cumsum() - lengths)[:, None] + columns, -1)


def pad_packed(tokens: Tensor, slots: Tensor, occupied: Tensor) -> Tensor:
    """Pad packed (tokens, width) to (pairs, longest, width), with zeros in the free slots."""
    if len(tokens) != occupied.numel():
        tokens = tokens.new_zeros(occupied.numel(), tokens.shape[1]).index_copy_(0, slots, tokens)
    return tokens.view(*occupied.shape, -1)


def patch_counts(images: Sequence[PatchGrid]) -> Ints:
    return np.array([image.shape[0] * image.shape[1] for image in images])


def pack_texts(token_ids: Ints, lengths: Ints) -> PackedTexts:
    rows, positions = np.nonzero(np.arange(token_ids.shape[1]) < lengths[:, None])
    ids = token_ids[rows, positions].astype(np.int64)
    return PackedTexts(torch.from_numpy(ids), torch.from_numpy(np.ascontiguousarray(positions)))


def pack_images(images: Sequence[PatchGrid]) -> PackedImages:
    cells_of, total = {}, 0
    for rows, columns in dict.fromkeys(image.shape[:2] for image in images):
        cells_of[rows, columns] = np.arange(total, total + rows * columns)
        total += rows * columns
    patches = np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
    cells = np.concatenate([cells_of[image.shape[:2]] for image in images])
    grids = tuple(grid for grid in cells_of if grid[0])
    return PackedImages(torch.from_numpy(patches), grids, torch.from_numpy(cells))


def pack_pairs(
    lengths: Ints,
    counts: Ints,
    text_of: Ints,
    image_of: Ints,
    modality: ArrayLike = 1,
    sample: tuple[int, NDArray[np.float64]] | None = None,
    class_token: bool = True,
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
    between = np.full((len(tokens), int(class_token)), class_row)
    padded = np.hstack([tokens, between, np.where(patches >= 0, patches + class_row + 1, -1)])
    occupied = padded >= 0
    is_image = np.arange(padded.shape[1]) >= tokens.shape[1]
    kinds = np.broadcast_to(is_image * np.reshape(modality, (-1, 1)), padded.shape)
    sizes = occupied.sum(axis=1)
    arrays = padded[occupied], kinds[occupied], np.flatnonzero(occupied), occupied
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


def pad_texts(token_ids: Ints, lengths: Ints) -> Texts:
    longest = lengths.max()
    mask = np.arange(longest) < lengths[:, None]
    return Texts(torch.from_numpy(token_ids[:, :longest].astype(np.int64)), torch.from_numpy(mask))


def cell_positions(rows: int, columns: int) -> NDArray[np.float32]:
    """Return (cells, 2): each cell's row and column, from 0 at the first to 1 at the last."""
    axes = np.meshgrid(np.linspace(0, 1, rows), np.linspace(0, 1, columns), indexing="ij")
    return np.stack(axes, axis=2).reshape(-1, 2).astype(np.float32)


def pad_images(images: Sequence[NDArray], form: ImageForm) -> Images:
    if form == "squares":
        none = torch.zeros(len(images), 0, 2)
        return Images(torch.from_numpy(np.stack(images)), none[:, :, 0].bool(), none)
    counts = patch_counts(images)
    mask = np.arange(counts.max()) < counts[:, None]
    values = np.zeros((*mask.shape, images[0].shape[2]), images[0].dtype)
    values[mask] = np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
    by_grid = {grid: cell_positions(*grid) for grid in {image.shape[:2] for image in images}}
    positions = np.zeros((*mask.shape, 2), np.float32)
    positions[mask] = np.concatenate([by_grid[image.shape[:2]] for image in images])
    return Images(*map(torch.from_numpy, (values, mask, positions)))


T = TypeVar("T")


def to_device(batch: T, device: torch.device | str) -> T:
    """Move the tensors in any nesting of named tuples, lists and dicts."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value.to(device)
        if hasattr(value, "_fields"):
            return type(value)(*map(move, value))
        if isinstance(value, dict):
            return {key: move(item) for key, item in value.items()}
        return [move(item) for item in value] if isinstance(value, list) else value

    return move(batch)
