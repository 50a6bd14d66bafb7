"""The joint scorer: every image is fused with every caption, in shards that outlast the job."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from maskmill import distributed
from maskmill.data.images.decoding import PatchGrid
from maskmill.data.store.corpus import Corpus
from maskmill.errors import Stopped
from maskmill.files import atomic
from maskmill.models.base import Model
from maskmill.models.packing import pack_images, pack_pairs, pack_texts, patch_counts, to_device
from maskmill.training import stopping, watchdog

_PAIRS_PER_SHARD = 500_000
_PAIRS_BETWEEN_CHECKS = 50_000  # under 3 minutes of an A100, so within Slurm's warning


def pairs_per_batch(model: Model) -> int:
    """About what a CPU's cache holds. A GPU wants far more at once."""
    tokens = model.text.max_tokens + model.images.grid**2
    budget = 2**26 if model.device.type == "cuda" else 2**20
    return max(8, budget // (tokens * model.width))


class PairScorer:
    """Scores images against a fixed list of captions.

    half: the transformer's products are in fp16. Embeddings, sums and the head stay in fp32.
    """

    def __init__(
        self,
        model: Model,
        token_ids: NDArray,
        lengths: NDArray,
        batch: int | None = None,
        half: bool = False,
    ) -> None:
        self._model, self._device, self._half = model.eval(), model.device, half
        # Equal captions are scored once, so they tie exactly. Sorting by length saves padding.
        table = np.column_stack([lengths, token_ids])
        distinct, self._column_of = np.unique(table, axis=0, return_inverse=True)
        size = batch or pairs_per_batch(model)
        self._chunks = [
            (to_device(pack_texts(chunk[:, 1:], chunk[:, 0]), self._device), chunk[:, 0])
            for chunk in np.split(distinct, range(size, len(distinct), size))
        ]

    @torch.inference_mode()
    def scores(self, images: Sequence[PatchGrid]) -> NDArray[np.float32]:
        """(images, captions). Each image is embedded once."""
        model = self._model
        embedded = [
            model.image_tokens(to_device(pack_images([image]), self._device)) for image in images
        ]
        counts, blocks = patch_counts(images), []
        for texts, lengths in self._chunks:
            text, each = model.text_tokens(texts), np.arange(len(lengths))
            layouts = {
                n: to_device(pack_pairs(lengths, np.array([n]), each, 0 * each), self._device)
                for n in set(counts.tolist())
            }
            with torch.autocast(self._device.type, torch.float16, enabled=self._half):
                firsts = [
                    model.fuse(text, image, layouts[n], layouts[n].starts)
                    for image, n in zip(embedded, counts.tolist(), strict=True)
                ]
            blocks.append(torch.stack([model.match_scores(model.pool(f.float())) for f in firsts]))
        return torch.cat(blocks, dim=1).float().cpu().numpy()[:, self._column_of.ravel()]


def sparse_scores(
    model: Model,
    token_ids: NDArray,
    lengths: NDArray,
    images: Sequence[PatchGrid],
    wanted: NDArray[np.bool_],
) -> NDArray[np.float32]:
    """(images, captions), with NaN for the pairs that are not `wanted`."""
    scores = np.full(wanted.shape, np.nan, np.float32)
    for row, image, some in zip(scores, images, wanted, strict=True):
        if some.any():
            row[some] = PairScorer(model, token_ids[some], lengths[some]).scores([image])[0]
    return scores


def _save(path: Path, blocks: list[NDArray[np.float32]]) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.save(file, np.concatenate(blocks))


class Gallery:
    """A split's images and captions, and the folder that holds their scores so far."""

    def __init__(
        self,
        corpus: Corpus,
        folder: Path,
        captions_per_image: int | None = None,
        images_per_shard: int | None = None,
        half: bool = False,
    ) -> None:
        self._corpus, self._folder, self._half = corpus, folder, half
        self.images, image_of = np.unique(corpus.image_rows[:, 0], return_inverse=True)
        by_image = np.argsort(image_of, kind="stable")
        place = np.arange(len(by_image)) - np.searchsorted(image_of[by_image], image_of[by_image])
        self.captions = by_image[place < (captions_per_image or len(place))]
        self.image_of = image_of[self.captions].astype(np.int64)
        size = images_per_shard or min(64, max(1, _PAIRS_PER_SHARD // len(self.captions)))
        self._shards = {
            folder / f"images-{start}-{start + size}.npy": slice(start, start + size)
            for start in range(0, len(self.images), size)
        }

    def score(
        self,
        model: Model,
        rank: int = 0,
        ranks: int = 1,
        report: Callable[[int, int], None] | None = None,
        wanted: Callable[[slice], NDArray[np.bool_]] | None = None,
    ) -> bool:
        """Write those of this rank's shards that are missing. `wanted` picks some images' pairs.

        Return False if the job was told to stop first. The shard so far is then kept.
        """
        scorer = PairScorer(model, *(texts := self._corpus.texts(self.captions)), half=self._half)

        def scores_of(rows: slice) -> NDArray[np.float32]:
            if wanted and not (some := wanted(rows)).any():
                return np.full(some.shape, np.nan, np.float32)
            images = self._corpus.images(self.images[rows])
            if wanted:
                return sparse_scores(model, *texts, images, some)
            return scorer.scores(images)

        mine = list(self._shards.items())[rank::ranks]
        for done, (path, rows) in enumerate(mine):
            if report:
                report(done, len(mine))
            if not path.exists() and not self._write_shard(path, rows, scores_of):
                return False
        return True

    def _write_shard(
        self, path: Path, rows: slice, scores_of: Callable[[slice], NDArray[np.float32]]
    ) -> bool:
        begun = path.with_name(f"begun-{path.name}")
        found = [np.load(begun)] if begun.exists() else []
        size = max(1, _PAIRS_BETWEEN_CHECKS // len(self.captions))
        end = min(rows.stop, len(self.images))
        for start in range(rows.start + sum(map(len, found)), end, size):
            if stopping.requested.is_set():
                if found:
                    _save(begun, found)
                return False
            found.append(scores_of(slice(start, min(start + size, end))))
            watchdog.feed()
        _save(path, found)
        begun.unlink(missing_ok=True)
        return True

    def score_together(
        self,
        model: Model,
        report: Callable[[int, int], None],
        wanted: Callable[[slice], NDArray[np.bool_]] | None = None,
    ) -> None:
        """Every rank must call this. It returns once all shards are written."""
        with watchdog.watching():
            whole = self.score(model, distributed.rank(), distributed.world_size(), report, wanted)
        # The first rank to exit ends the others, so each waits until all have saved.
        if not all(distributed.all_gather_objects(whole)):
            raise Stopped(f"{self._folder}: stopped while scoring. {stopping.way_on()}")

    def blocks(self) -> Iterator[NDArray[np.float32]]:
        return (np.load(path) for path in self._shards)
