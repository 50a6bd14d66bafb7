"""The dual scorer's inputs: a model's embeddings of images, clips and texts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill.core import watchdog
from maskmill.models.base import Model
from maskmill.models.packing import pad_images, pad_texts, to_device

BATCH = 64  # as in the ViLEM supplement's timing
FRAMES = 8  # per video clip
Vectors = NDArray[np.float32]  # (items, embedding), each of unit length


def batches(items: NDArray) -> Iterator[NDArray]:
    """Yield consecutive slices of at most BATCH items."""
    for start in range(0, len(items), BATCH):
        watchdog.feed()
        yield items[start : start + BATCH]


def normalised(vectors: NDArray[np.float32]) -> Vectors:
    """Scale each row to unit length."""
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)


@torch.inference_mode()
def embed_images(model: Model, images: Iterable[Sequence[NDArray]]) -> Vectors:
    """Return (images, embedding). `images` yields batches, as `Corpus.images` returns them."""
    padded = (to_device(pad_images(batch, model.image_form), model.device) for batch in images)
    return torch.cat([model.eval().embed_images(batch) for batch in padded]).cpu().numpy()


def embed_clips(model: Model, clips: Iterable[Sequence[NDArray]]) -> Vectors:
    """Return (clips, embedding): the mean of each clip's frame embeddings, normalised again."""
    return normalised(np.stack([embed_images(model, [frames]).mean(axis=0) for frames in clips]))


@torch.inference_mode()
def embed_texts(model: Model, token_ids: NDArray, lengths: NDArray) -> Vectors:
    """Return (texts, embedding), for `token_ids` of shape (texts, tokens).

    Equal texts are embedded once, so that they tie exactly.
    """
    # With the length as column 0, np.unique also sorts by length, which saves padding.
    table = np.column_stack([lengths, token_ids])
    distinct, row_of = np.unique(table, axis=0, return_inverse=True)
    embedded = []
    for rows in batches(distinct):
        texts = to_device(pad_texts(rows[:, 1:], rows[:, 0]), model.device)
        embedded.append(model.eval().embed_texts(texts))
    return torch.cat(embedded).cpu().numpy()[row_of.ravel()]
