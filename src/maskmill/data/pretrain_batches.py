"""Pretraining batches: each caption once corrupted, and once clean with a true or wrong image."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from maskmill.data.corpus import Corpus
from maskmill.data.editing.cache import Edits
from maskmill.data.packing import Inputs, pack, patch_counts
from maskmill.data.stream import Stream, other_examples, require_two_images
from maskmill.data.text import WordPieces
from maskmill.masking import WORD_CLASSES, Captions, Draws, corrupt, select
from maskmill.masking.draws import permutation
from maskmill.masking.strategies import Function
from maskmill.settings import PretrainSettings


class PretrainBatch(NamedTuple):
    """The pairs for MLM, if there is any, and then those for matching and alignment."""

    inputs: Inputs
    # The tokens that a loss reads: the selected ones, then each matching pair's [CLS], or with
    # alignment all of its tokens.
    read: Tensor
    labels: Tensor  # (selected,): the true token ids
    matches: Tensor  # (examples,): 1 where the image is the caption's own
    # Of the whole optimiser step, so that the micro-batches' losses add up.
    step_examples: int
    step_selected: int


@dataclass(frozen=True)
class Masking:
    strategy: str | Function
    rate: float
    matched: bool = False

    def select(self, captions: Captions, ids: NDArray, pieces: WordPieces, draws: Draws) -> NDArray:
        if not isinstance(self.strategy, str):
            captions = replace(captions, tokens=pieces.spelling[ids])
        return select(captions, self.strategy, self.rate, draws, self.matched)


@dataclass(frozen=True)
class Drawn:
    """A global batch before its images are read. Images are (corpus, row in its store)."""

    clean: NDArray
    corrupted: NDArray
    selected: NDArray[np.bool_]
    lengths: NDArray[np.int64]
    true_images: NDArray[np.int64]
    shown_images: NDArray[np.int64]
    matches: NDArray[np.bool_]
    draws: Draws
    classes: NDArray


class PretrainBatches:
    """The corpora end to end, shuffled together. `edits` has each one's, if tokens are edited."""

    def __init__(
        self,
        corpora: Sequence[Corpus],
        masking: Masking,
        settings: PretrainSettings,
        seed: int,
        edits: Sequence[Edits] = (),
    ) -> None:
        self._edits = edits
        for corpus in corpora:
            require_two_images(corpus.image_rows[:, 0], corpus.store.folder)
        self._corpora, self._masking, self._settings = corpora, masking, settings
        self._starts = np.cumsum([0] + [len(corpus) for corpus in corpora])
        self.stream = Stream(int(self._starts[-1]), settings.batch_size, seed)
        self._has_mlm = bool(masking.rate or settings.final_rate)

    def _masking_at(self, step: int) -> Masking:
        first, last = self._masking.rate, self._settings.final_rate
        if last is None:
            return self._masking
        done = step / max(1, self._settings.total_steps(self.stream.size) - 1)
        return replace(self._masking, rate=round(first + done * (last - first), 9))

    def corpus_tokens(self) -> tuple[int, ...]:
        """The ids of the tokens that the training captions use."""
        seen: set[int] = set()
        for corpus in self._corpora:
            for rows in np.array_split(corpus.rows, len(corpus) // 100_000 + 1):
                words = corpus.store.word_ids[rows] >= 0
                seen.update(np.unique(corpus.store.token_ids[rows][words]).tolist())
        return tuple(sorted(seen))

    def _edited(self, examples: NDArray[np.int64], selected: NDArray, draws: Draws) -> NDArray:
        """The captions with a wrong word for each selected token that has one."""
        spare = self._corpora[0].store.token_ids.width - selected.shape[1]
        wanted = np.pad(selected, ((0, 0), (0, spare)))
        edited = np.empty(wanted.shape, np.int64)
        for corpus, edits, start in zip(self._corpora, self._edits, self._starts, strict=False):
            here = (start <= examples) & (examples < start + len(corpus))
            rows = corpus.rows[examples[here] - start]
            edited[here] = edits.replace(rows, wanted[here], draws[here]).token_ids
        return edited[:, : selected.shape[1]]

    def draw(self, step: int) -> Drawn:
        examples, draws = self.stream.step(step)
        size, pieces = len(examples), self._corpora[0].store.tokenizer
        matches = permutation(size, self.stream.seed, step, "matches") < size // 2
        corpus_of = np.searchsorted(self._starts, examples, side="right") - 1
        shape = (size, self._corpora[0].store.token_ids.width)
        clean, words, classes, groups = (np.full(shape, -1) for _ in range(4))
        true, wrong = (np.stack([corpus_of, corpus_of], axis=1) for _ in range(2))
        for number, corpus in enumerate(self._corpora):
            here = corpus_of == number
            own, store = examples[here] - self._starts[number], corpus.store
            rows, image_of = corpus.rows[own], corpus.image_rows[:, 0]
            clean[here], words[here] = store.token_ids[rows], store.word_ids[rows]
            classes[here] = store.classes[rows]
            if corpus.groups is not None:
                groups[here] = corpus.groups[rows]
            true[here, 1] = image_of[own]
            wrong[here, 1] = image_of[other_examples(image_of, own, draws[here], 1)[:, 0]]
            corpus.selection.release()
        if self._settings.neighbour_negatives:  # The stream is shuffled, so they are random too.
            beside = true[np.minimum(np.arange(size) ^ 1, size - 1)]
            wrong = np.where((beside != true).any(axis=1, keepdims=True), beside, wrong)
        lengths = (words >= 0).sum(axis=1) + 2
        clean, words, classes, groups = (
            matrix[:, : lengths.max()] for matrix in (clean, words, classes, groups)
        )
        captions = Captions(words, classes, None if self._corpora[0].groups is None else groups)
        selected = self._masking_at(step).select(captions, clean, pieces, draws)
        shares = self._settings.corruption
        edited = self._edited(examples, selected, draws) if shares.edit else None
        corrupted = corrupt(
            clean, selected, draws, pieces.mask_id, pieces.ordinary_ids, shares, edited
        )
        shown = np.where(matches[:, None], true, wrong)
        return Drawn(clean, corrupted, selected, lengths, true, shown, matches, draws, classes)

    def _micro_batch(self, drawn: Drawn, part: slice) -> PretrainBatch:
        passes = [("mlm", drawn.corrupted)] * self._has_mlm + [("itm", drawn.clean)]
        shown, blind = drawn.shown_images[part], self._has_mlm and not self._settings.mlm_image
        wanted = np.concatenate([drawn.true_images[part]] * (len(passes) - 1 - blind) + [shown])
        distinct, image_of = np.unique(wanted, axis=0, return_inverse=True)
        images = [
            image
            for number, corpus in enumerate(self._corpora)
            for image in corpus.patches(distinct[distinct[:, 0] == number, 1])
        ]
        if blind:
            image_of = np.append(np.full(len(shown), len(images)), image_of)
            images.append(images[0][:0, :0])
        most, draws = int(patch_counts(images).max()), drawn.draws[part]
        order = np.concatenate([draws.uniform(f"{use} patches", most) for use, _ in passes])
        inputs = pack(
            np.concatenate([ids[part] for _, ids in passes]),
            np.tile(drawn.lengths[part], len(passes)),
            images,
            text_of=np.arange(len(order)),
            image_of=image_of.ravel(),
            sample=(self._settings.max_patches, order),
        )
        starts = inputs.pairs.starts.numpy()
        rows, columns = np.nonzero(drawn.selected[part])
        matching = starts[-len(shown) :]
        if self._settings.alignment_weight:
            matching = np.arange(matching[0], len(inputs.pairs.slots))
        return PretrainBatch(
            inputs,
            read=torch.from_numpy(np.concatenate([starts[rows] + columns, matching])),
            labels=torch.from_numpy(drawn.clean[part][rows, columns]),
            matches=torch.from_numpy(drawn.matches[part].astype(np.int64)),
            step_examples=len(drawn.lengths),
            step_selected=int(drawn.selected.sum()),
        )

    def step(self, step: int, parts: list[slice]) -> tuple[list[PretrainBatch], dict[str, int]]:
        """This rank's micro-batches, and the masking counts of the whole global batch.

        Every rank masks the whole batch, which is cheap and saves exchanging the counts.
        """
        drawn = self.draw(step)
        counts = {
            "selected": int(drawn.selected.sum()),
            "maskable": int((drawn.lengths - 2).sum()),
            "unmasked_captions": int((~drawn.selected.any(axis=1)).sum()),
        }
        tagged = drawn.classes >= 0
        for what, tokens in (("all", tagged), ("selected", drawn.selected & tagged)):
            by_class = np.bincount(drawn.classes[tokens], minlength=len(WORD_CLASSES)).tolist()
            counts |= {f"{what} {name}": n for name, n in zip(WORD_CLASSES, by_class, strict=True)}
        return [self._micro_batch(drawn, part) for part in parts], counts
