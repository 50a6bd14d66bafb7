"""Turn token ids and images into a model's inputs.

Pairs for fusing are packed, which means that they have no padding. Tokens and patches lie end to
end, and index arrays pair them. Texts and images that are embedded separately are padded. All
indices are computed here, in the loader, so the model never waits for a device to report a shape.
"""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from maskmill.data.images.decoding import PatchGrid
from maskmill.models.api import ImageForm, Images, Texts

Ints = NDArray[np.integer]
# For each image, (rows, columns) with True at the patches to keep. None keeps them all.
Kept = Sequence[NDArray[np.bool_]] | None


class PackedTexts(NamedTuple):
    """The tokens of several texts, end to end."""

    ids: Tensor  # (tokens,)
    positions: Tensor  # (tokens,): each token's position within its text


class PackedImages(NamedTuple):
    """The patches of several images, end to end."""

    patches: Tensor  # (patches, patch_width)
    grids: tuple[tuple[int, int], ...]  # the distinct (rows, columns) among the images
    cells: Tensor  # (patches,): each patch's index into the positions of all `grids`, end to end


class Pairs(NamedTuple):
    """The indices that form each pair's sequence: a text, the class token and an image's patches.

    Attention pads the sequences to a matrix with one row per pair. Texts fill the first
    `text_width` columns, and the class token is in the next. A slot is one entry of that matrix.
    All other layers work on the occupied slots alone.
    """

    sources: Tensor  # (tokens,): a row of [embedded texts; class token; embedded patches]
    modality: Tensor  # (tokens,): 0 for text, 1 or 2 for an image
    slots: Tensor  # (tokens,): each token's index in the flattened matrix
    occupied: Tensor  # (pairs, columns): the matrix's mask, False at padding
    starts: Tensor  # (pairs,): the token at which each sequence begins
    bounds: Tensor  # (pairs + 1,): `starts` and then the number of tokens, in int32
    text_width: int


class Layout(NamedTuple):
    """Where packed tokens go when their sequences are padded. `Pairs` describes both fields."""

    slots: Tensor  # (tokens,)
    occupied: Tensor  # (sequences, longest)


class Inputs(NamedTuple):
    """Everything that a model needs to fuse a batch of pairs."""

    texts: PackedTexts
    images: PackedImages
    pairs: Pairs


class Reads(NamedTuple):
    """The fused states that one view of an objective reads, and their targets."""

    rows: Tensor  # indices into the states that the model returns
    # Only for a view that reads whole sequences: the slots of `rows` in the view's own padded
    # matrix, and that matrix's mask.
    slots: Tensor | None
    occupied: Tensor | None
    targets: Tensor | None


class Batch(NamedTuple):
    """One micro-batch, with everything that the run's objectives asked for."""

    step: int
    first: int  # the index of its first example in the global batch
    size: int  # its number of examples
    # The pairs of every view, for one pass. None if no objective fuses.
    inputs: Inputs | None
    read: Tensor | None  # the tokens whose states are needed; None for each pair's first
    reads: dict[str, dict[str, Reads]]  # by objective, and then by view
    # Each example's clean caption, and the visible part of its own image. None if every objective
    # reads only pairs.
    texts: Texts | None
    images: Images | None
    arrays: dict[str, dict[str, Tensor]]  # by objective: the result of its `arrays` method
    # The next three fields describe the whole global batch.
    step_images: Tensor  # (examples,): image numbers, equal for the captions of one image
    counts: dict[str, int]  # by objective: what its summed loss is divided by
    token_counts: dict[str, int] | None = None  # for the log, from `Step.logged_counts`
    masked_inputs: Collection[str] = ()  # the objectives that read `corrupted` in place of `texts`
    corrupted: Texts | None = None
    hidden: Images | None = None  # the patches hidden from `images`, if an objective needs them
    # With image masking, (2,): how many patches this micro-batch's images hide, and have in all.
    patch_counts: Tensor | None = None

    def texts_for(self, objective: str) -> Texts:
        """Return the captions that this objective reads: the clean ones, or the corrupted."""
        texts = self.corrupted if objective in self.masked_inputs else self.texts
        assert texts is not None
        return texts


def _packed_indices(lengths: Ints) -> Ints:
    """Return (items, longest): each element's index when items of these lengths lie end to end.

    Columns past an item's end hold -1.
    """
    columns = np.arange(lengths.max(initial=0))
    starts = lengths.cumsum() - lengths
    return np.where(columns < lengths[:, None], starts[:, None] + columns, -1)


def layout_of(lengths: Ints) -> Layout:
    """Return the layout of packed sequences of these lengths."""
    occupied = _packed_indices(lengths) >= 0
    return Layout(torch.from_numpy(np.flatnonzero(occupied)), torch.from_numpy(occupied))


def pad_packed(tokens: Tensor, slots: Tensor, occupied: Tensor) -> Tensor:
    """Pad packed (tokens, width) to (pairs, longest, width), with zeros in the free slots."""
    if len(tokens) != occupied.numel():
        tokens = tokens.new_zeros(occupied.numel(), tokens.shape[1]).index_copy_(0, slots, tokens)
    return tokens.view(*occupied.shape, -1)


def patch_counts(images: Sequence[PatchGrid], kept: Kept = None) -> Ints:
    """Return (images,): the number of patches that each image keeps."""
    if kept is not None:
        return np.array([np.count_nonzero(each) for each in kept])
    return np.array([image.shape[0] * image.shape[1] for image in images])


def _end_to_end(images: Sequence[NDArray], kept: Kept) -> NDArray:
    """Return (patches, values): the kept patches of images of shape (rows, columns, values)."""
    if kept is None:
        return np.concatenate([image.reshape(-1, image.shape[2]) for image in images])
    return np.concatenate([image[keep] for image, keep in zip(images, kept, strict=True)])


def pack_texts(token_ids: Ints, lengths: Ints) -> PackedTexts:
    """Drop the padding from `token_ids` (texts, tokens), given each text's length."""
    rows, positions = np.nonzero(np.arange(token_ids.shape[1]) < lengths[:, None])
    ids = token_ids[rows, positions].astype(np.int64)
    return PackedTexts(torch.from_numpy(ids), torch.from_numpy(np.ascontiguousarray(positions)))


def pack_images(images: Sequence[PatchGrid], kept: Kept = None) -> PackedImages:
    """Lay the patches of these images end to end. Each image is (rows, columns, patch_width)."""
    # Images of one shape share their positions, so a model resizes its embeddings once per shape.
    indices_by_grid = {}
    total = 0
    for rows, columns in dict.fromkeys(image.shape[:2] for image in images):
        indices_by_grid[rows, columns] = np.arange(total, total + rows * columns).reshape(
            rows, columns, 1
        )
        total += rows * columns
    patches = _end_to_end(images, kept)
    indices = _end_to_end([indices_by_grid[image.shape[:2]] for image in images], kept)[:, 0]
    grids = tuple(grid for grid in indices_by_grid if grid[0])
    return PackedImages(torch.from_numpy(patches), grids, torch.from_numpy(indices))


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

    lengths: (texts,), the number of tokens in each packed text.
    counts: (images,), the number of patches in each packed image.
    modality: the modality id of the image's tokens, for all pairs or for each pair.
    sample: a limit on the patches per pair, and random draws of shape (pairs, patches). A pair
        keeps the patches with the lowest draws.
    class_token: whether the image's class token goes between the text and the patches.
    """
    tokens = _packed_indices(lengths)[text_of]
    patches = _packed_indices(counts)[image_of]
    if sample and patches.shape[1] > sample[0]:
        max_patches, draws = sample
        sort_keys = np.where(patches >= 0, draws[:, : patches.shape[1]], np.inf)
        kept_columns = np.sort(sort_keys.argsort()[:, :max_patches])
        patches = np.take_along_axis(patches, kept_columns, axis=1)

    # Each entry of `padded` is a row of [embedded texts; class token; embedded patches], or -1.
    class_row = lengths.sum()
    class_column = np.full((len(tokens), 1 if class_token else 0), class_row)
    patch_rows = np.where(patches >= 0, patches + class_row + 1, -1)
    padded = np.hstack([tokens, class_column, patch_rows])
    occupied = padded >= 0

    text_width = tokens.shape[1]
    is_image = np.arange(padded.shape[1]) >= text_width
    modalities = np.broadcast_to(is_image * np.reshape(modality, (-1, 1)), padded.shape)
    sizes = occupied.sum(axis=1)
    return Pairs(
        sources=torch.from_numpy(padded[occupied]),
        modality=torch.from_numpy(modalities[occupied]),
        slots=torch.from_numpy(np.flatnonzero(occupied)),
        occupied=torch.from_numpy(occupied),
        starts=torch.from_numpy(sizes.cumsum() - sizes),
        bounds=torch.from_numpy(np.append(0, sizes.cumsum()).astype(np.int32)),
        text_width=text_width,
    )


def pack(
    token_ids: Ints,
    lengths: Ints,
    images: Sequence[PatchGrid],
    text_of: Ints,
    image_of: Ints,
    modality: ArrayLike = 1,
    sample: tuple[int, NDArray[np.float64]] | None = None,
    kept: Kept = None,
) -> Inputs:
    """Pack the texts and the images, and pair them as `pack_pairs` does."""
    pairs = pack_pairs(lengths, patch_counts(images, kept), text_of, image_of, modality, sample)
    return Inputs(pack_texts(token_ids, lengths), pack_images(images, kept), pairs)


def pack_examples(token_ids: Ints, lengths: Ints, images: Sequence[PatchGrid]) -> Inputs:
    """Pair each text with each of its own images.

    Every text has the same number of images, and `images` lists them text by text. A text's
    second image gets a modality of its own (ViLT's pair method).
    """
    image_of = np.arange(len(images))
    images_per_text = len(images) // len(lengths)
    text_of = image_of // images_per_text
    modality = 1 + image_of % images_per_text
    return pack(token_ids, lengths, images, text_of, image_of, modality)


def pad_texts(token_ids: Ints, lengths: Ints) -> Texts:
    """Cut `token_ids` (texts, tokens) to the longest text, and add the padding mask."""
    longest = lengths.max()
    mask = np.arange(longest) < lengths[:, None]
    return Texts(torch.from_numpy(token_ids[:, :longest].astype(np.int64)), torch.from_numpy(mask))


def grid_positions(rows: int, columns: int) -> NDArray[np.float32]:
    """Return (rows * columns, 2): each patch's row and column, scaled to run from 0 to 1."""
    axes = np.meshgrid(np.linspace(0, 1, rows), np.linspace(0, 1, columns), indexing="ij")
    return np.stack(axes, axis=2).reshape(-1, 2).astype(np.float32)


def pad_images(images: Sequence[NDArray], form: ImageForm, kept: Kept = None) -> Images:
    """Stack squares of pixels, or pad the kept patches to the largest number, as `form` says."""
    if form == "squares" and kept is None:
        empty = torch.zeros(len(images), 0, 2)
        return Images(torch.from_numpy(np.stack(images)), empty[:, :, 0].bool(), empty)
    counts = patch_counts(images, kept)
    mask = np.arange(counts.max()) < counts[:, None]
    grids = [each.shape[:2] for each in kept or images]
    by_grid = {grid: grid_positions(*grid).reshape(*grid, 2) for grid in set(grids)}
    positions = np.zeros((*mask.shape, 2), np.float32)
    positions[mask] = _end_to_end([by_grid[grid] for grid in grids], kept)
    if form == "squares":
        values = np.stack(images)
    else:
        values = np.zeros((*mask.shape, images[0].shape[2]), images[0].dtype)
        values[mask] = _end_to_end(images, kept)
    return Images(*map(torch.from_numpy, (values, mask, positions)))


def sample_patches(images: Images, most: int, draws: NDArray[np.float64]) -> Images:
    """Keep of each image the `most` patches with the lowest `draws` (images, patches)."""
    lowest = np.where(images.mask.numpy(), draws, np.inf).argsort()[:, :most]
    rows = torch.arange(len(lowest))[:, None]
    return Images(*(part[rows, torch.from_numpy(np.sort(lowest))] for part in images))


T = TypeVar("T")


def to_device(batch: T, device: torch.device | str) -> T:
    """Move the tensors in any nesting of named tuples, lists and dicts."""

    def move(value: Any) -> Any:
        if isinstance(value, Tensor):
            # From pinned memory, the host then need not wait for the device's earlier work.
            return value.to(device, non_blocking=value.is_cpu)
        if hasattr(value, "_fields"):
            return type(value)(*map(move, value))
        if isinstance(value, dict):
            return {key: move(item) for key, item in value.items()}
        return [move(item) for item in value] if isinstance(value, list) else value

    return move(batch)
