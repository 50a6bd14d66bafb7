"""The joint scorer, which fuses every image with every caption.

Scores are saved in shards of a few images each, so that a stopped job can resume.
"""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from maskmill.core import distributed, watchdog
from maskmill.core.errors import Stopped
from maskmill.core.files import atomic
from maskmill.data.images.decoding import PatchGrid
from maskmill.data.store.corpus import Corpus
from maskmill.models import onednn
from maskmill.models.base import Model
from maskmill.models.packing import (
    Layout,
    layout_of,
    pack_images,
    pack_pairs,
    pack_texts,
    patch_counts,
    to_device,
)
from maskmill.training import stopping

_PAIRS_PER_SHARD = 500_000
# A request to stop is noticed after this many pairs. They take an A100 under 3 minutes, which is
# less than the notice that Slurm gives.
_PAIRS_BETWEEN_CHECKS = 50_000


def pairs_per_batch(model: Model) -> int:
    """Return how many pairs to fuse at once: about what a CPU's cache holds, far more on a GPU."""
    tokens = model.text.max_tokens + model.images.grid**2
    budget = 2**26 if model.device.type == "cuda" else 2**20
    return max(8, budget // (tokens * model.width))


class PairScorer:
    """Scores images against a fixed list of captions.

    token_ids, lengths: (captions, tokens) and (captions,).
    batch: the captions fused with an image at once. None uses `pairs_per_batch`.
    half: run the transformer's matrix products in fp16. Embeddings, sums and the head stay in fp32.
    """

    def __init__(
        self,
        model: Model,
        token_ids: NDArray,
        lengths: NDArray,
        batch: int | None = None,
        half: bool = False,
    ) -> None:
        self._model = model.eval()
        self._device = model.device
        self._half = half
        # Equal captions are scored once, so they tie exactly. Sorting by length saves padding.
        table = np.column_stack([lengths, token_ids])
        distinct, self._column_of = np.unique(table, axis=0, return_inverse=True)
        size = batch or pairs_per_batch(model)
        self._chunks = [
            (to_device(pack_texts(chunk[:, 1:], chunk[:, 0]), self._device), chunk[:, 0])
            for chunk in np.split(distinct, range(size, len(distinct), size))
        ]

    def _layout(self, lengths: ArrayLike) -> Layout:
        return to_device(layout_of(np.asarray(lengths)), self._device)

    @torch.inference_mode()
    def scores(self, images: Sequence[PatchGrid]) -> NDArray[np.float32]:
        """Return the (images, captions) scores. Each image is embedded once."""
        model = self._model
        autocast = torch.autocast(self._device.type, torch.float16, enabled=self._half)
        embedded = [
            model.image_tokens(to_device(pack_images([image]), self._device)) for image in images
        ]
        with autocast:
            prepared = [
                model.before_pairing(tokens, self._layout([len(tokens)]), is_image=True)
                for tokens in embedded
            ]
        counts = patch_counts(images)
        blocks = []
        for texts, lengths in self._chunks:
            text_tokens = model.text_tokens(texts)
            text_of = np.arange(len(lengths))
            image_of = np.zeros_like(text_of)
            # The layout of the pairs depends only on an image's number of patches.
            layouts = {
                n: to_device(pack_pairs(lengths, np.array([n]), text_of, image_of), self._device)
                for n in set(counts.tolist())
            }
            with autocast, onednn.linear_layers(self._device, model.width):
                text = model.before_pairing(text_tokens, self._layout(lengths), is_image=False)
                cls_states = [
                    model.first_states(text, image, layouts[n])
                    for image, n in zip(prepared, counts.tolist(), strict=True)
                ]
            rows = [model.match_scores(model.pool(states.float())) for states in cls_states]
            blocks.append(torch.stack(rows))
        return torch.cat(blocks, dim=1).float().cpu().numpy()[:, self._column_of.ravel()]


def sparse_scores(
    model: Model,
    token_ids: NDArray,
    lengths: NDArray,
    images: Sequence[PatchGrid],
    wanted: NDArray[np.bool_],
) -> NDArray[np.float32]:
    """Return (images, captions) scores, with NaN wherever the mask `wanted` is False."""
    scores = np.full(wanted.shape, np.nan, np.float32)
    for row, image, columns in zip(scores, images, wanted, strict=True):
        if columns.any():
            scorer = PairScorer(model, token_ids[columns], lengths[columns])
            row[columns] = scorer.scores([image])[0]
    return scores


def _save(path: Path, blocks: list[NDArray[np.float32]]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.save(file, np.concatenate(blocks))


class Gallery:
    """A split's images and captions for retrieval, and the folder of their shards of scores.

    images: (images,) the distinct image numbers. They are the rows of the score matrix.
    captions: (captions,) examples of the corpus, ordered by image. They are the columns.
    image_of: (captions,) each caption's row in `images`.
    """

    def __init__(
        self,
        corpus: Corpus,
        folder: Path,
        captions_per_image: int | None = None,
        images_per_shard: int | None = None,
        half: bool = False,
    ) -> None:
        self._corpus = corpus
        self._folder = folder
        self._half = half
        self.images, image_of = np.unique(corpus.image_rows[:, 0], return_inverse=True)
        self.captions = corpus.first_captions(captions_per_image)
        self.image_of = image_of[self.captions].astype(np.int64)
        size = images_per_shard or min(64, max(1, _PAIRS_PER_SHARD // len(self.captions)))
        self._shards = {
            folder / f"images-{start}-{start + size}.npy": slice(start, start + size)
            for start in range(0, len(self.images), size)
        }

    def score(
        self,
        model: Model,
        process_rank: int = 0,
        world_size: int = 1,
        report: Callable[[int, int], None] | None = None,
        wanted: Callable[[slice], NDArray[np.bool_]] | None = None,
    ) -> bool:
        """Write this process's shards, except those that exist already.

        wanted: given a slice of the images, it returns an (images, captions) mask of the pairs to
            score. The other pairs get NaN. None scores all pairs.
        Return False if the job was asked to stop first. The partial shard is then saved.
        """
        texts = self._corpus.texts(self.captions)
        scorer = PairScorer(model, *texts, half=self._half)

        def scores_of(rows: slice) -> NDArray[np.float32]:
            if not wanted:
                return scorer.scores(self._corpus.images(self.images[rows]))
            mask = wanted(rows)
            if not mask.any():
                return np.full(mask.shape, np.nan, np.float32)
            return sparse_scores(model, *texts, self._corpus.images(self.images[rows]), mask)

        local_shards = list(self._shards.items())[process_rank::world_size]
        for done, (path, rows) in enumerate(local_shards):
            if report:
                report(done, len(local_shards))
            if not path.exists() and not self._write_shard(path, rows, scores_of):
                return False
        return True

    def _write_shard(
        self, path: Path, rows: slice, scores_of: Callable[[slice], NDArray[np.float32]]
    ) -> bool:
        """Score one shard, resuming any partial file. Return False if asked to stop first."""
        partial_path = path.with_name(f"begun-{path.name}")
        blocks = [np.load(partial_path)] if partial_path.exists() else []
        images_between_checks = max(1, _PAIRS_BETWEEN_CHECKS // len(self.captions))
        end = min(rows.stop, len(self.images))
        for start in range(rows.start + sum(map(len, blocks)), end, images_between_checks):
            if stopping.requested.is_set():
                if blocks:
                    _save(partial_path, blocks)
                return False
            blocks.append(scores_of(slice(start, min(start + images_between_checks, end))))
            watchdog.feed()
        _save(path, blocks)
        partial_path.unlink(missing_ok=True)
        return True

    def score_together(
        self,
        model: Model,
        report: Callable[[int, int], None],
        wanted: Callable[[slice], NDArray[np.bool_]] | None = None,
    ) -> None:
        """Divide the shards among the processes, and return once all shards are written.

        Every process must call this. It raises Stopped if any of them was asked to stop.
        """
        finished = self.score(model, distributed.rank(), distributed.world_size(), report, wanted)
        # The first process to exit ends the others, so each waits until all have saved.
        if not all(distributed.all_gather_objects(finished)):
            raise Stopped(f"{self._folder}: stopped while scoring. {stopping.resume_advice()}")

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        """Yield the saved scores in order, as blocks of shape (some images, captions)."""
        return (np.load(path) for path in self._shards)
