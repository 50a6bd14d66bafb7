"""The dual scorer's inputs: a model's embeddings of images, clips and texts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from maskmill.models.base import Model
from maskmill.models.packing import pad_images, pad_texts, to_device

BATCH = 64  # as in the ViLEM supplement's timing
FRAMES = 8
Vectors = NDArray[np.float32]


def batches(items: NDArray) -> Iterator[NDArray]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


@torch.inference_mode()
def embed_images(model: Model, images: Iterable[Sequence[NDArray]]) -> Vectors:
    """`images` yields batches, as `Corpus.images` gives them."""
    padded = (to_device(pad_images(some, model.image_form), model.device) for some in images)
    return torch.cat([model.eval().embed_images(some) for some in padded]).cpu().numpy()


def embed_clips(model: Model, clips: Iterable[Sequence[NDArray]]) -> Vectors:
    """Return the mean of each clip's frames, normalised again."""
    means = np.stack([embed_images(model, [frames]).mean(axis=0) for frames in clips])
    return F.normalize(torch.from_numpy(means), dim=1).numpy()


@torch.inference_mode()
def embed_texts(model: Model, token_ids: NDArray, lengths: NDArray) -> Vectors:
    """Equal texts are embedded once, so they tie exactly. Sorting by length saves padding."""
    distinct, row_of = np.unique(np.column_stack([lengths, token_ids]), axis=0, return_inverse=True)
    padded = (to_device(pad_texts(s[:, 1:], s[:, 0]), model.device) for s in batches(distinct))
    embedded = torch.cat([model.eval().embed_texts(some) for some in padded])
    return embedded.cpu().numpy()[row_of.ravel()]
