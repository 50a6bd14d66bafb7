"""A dual encoder's embeddings of images, clips and texts."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional as F

from maskmill.vilem.model import DualEncoder

BATCH = 64  # as in the supplement's timing
FRAMES = 8
Vectors = NDArray[np.float32]


def batches(items: NDArray) -> Iterator[NDArray]:
    return (items[start : start + BATCH] for start in range(0, len(items), BATCH))


def on_device(model: DualEncoder, array: NDArray) -> torch.Tensor:
    return torch.from_numpy(array).to(model.temperature.device)


def text_inputs(model: DualEncoder, ids: NDArray, lengths: NDArray) -> Sequence[torch.Tensor]:
    present = np.arange(lengths.max()) < lengths[:, None]
    return on_device(model, ids[:, : lengths.max()].astype(np.int64)), on_device(model, present)


@torch.inference_mode()
def embed_images(model: DualEncoder, images: Iterable[NDArray]) -> Vectors:
    """`images` yields batches, as `Squares` gives them."""
    seen = (model.eval().see(on_device(model, some), patches=False) for some in images)
    return torch.cat([model.embed_images(states) for states in seen]).cpu().numpy()


def embed_clips(model: DualEncoder, clips: Iterable[NDArray]) -> Vectors:
    """The mean of each clip's frames, normalised again."""
    means = np.stack([embed_images(model, [frames]).mean(axis=0) for frames in clips])
    return F.normalize(torch.from_numpy(means), dim=1).numpy()


@torch.inference_mode()
def embed_texts(model: DualEncoder, token_ids: NDArray, lengths: NDArray) -> Vectors:
    """Equal texts are embedded once, so they tie exactly. Sorting by length saves padding."""
    distinct, row_of = np.unique(np.column_stack([lengths, token_ids]), axis=0, return_inverse=True)
    inputs = (text_inputs(model, some[:, 1:], some[:, 0]) for some in batches(distinct))
    embedded = torch.cat([model.eval().embed_texts(*each) for each in inputs])
    return embedded.cpu().numpy()[row_of.ravel()]
