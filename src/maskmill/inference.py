"""Using a trained model on your own images and text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from maskmill.data.images.backbone import Backbone
from maskmill.data.images.decoding import Unreadable, decode, to_rgb
from maskmill.data.images.patches import to_patches
from maskmill.data.images.squares import to_square
from maskmill.data.text.tokenizer import Encoded
from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE
from maskmill.models.packing import Inputs, pack_examples, to_device
from maskmill.models.weights import load_model
from maskmill.plugins import Plugin, find_plugin
from maskmill.scoring import dual
from maskmill.scoring.joint import PairScorer, pairs_per_batch
from maskmill.tensors import stored_format

Picture = str | Path | Image.Image


def _listed(items: Picture | Sequence[Picture]) -> list:
    return [items] if isinstance(items, str | Path | Image.Image) else list(items)


def _open(image: Picture) -> Image.Image:
    try:
        return to_rgb(image) if isinstance(image, Image.Image) else decode(Path(image).read_bytes())
    except (OSError, Unreadable) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{image}: not a readable image ({reason}). Check the file.") from None


def _family_plugin(weights: Path, trust_code: bool) -> Plugin | None:
    """Return the user's family, if the run is of one.

    Its code is run only if it is also what an import here would run, or if the caller trusts it.
    """
    if stored_format(weights) != "family_weights":
        return None
    from maskmill.planning.recipes import FinetuneRecipe, Pretraining
    from maskmill.planning.specs import read_spec
    from maskmill.runs.attempt import stored_plugins

    run = weights.parent
    recipe = read_spec(run, Pretraining, FinetuneRecipe)
    parent = recipe.parent if isinstance(recipe, FinetuneRecipe) else recipe
    assert isinstance(parent, Pretraining)
    stored = stored_plugins(parent, run)[parent.family_name]
    with suppress(InputError):
        if (here := find_plugin(stored.name, [Path(), Path("..")])).hashed == stored.hashed:
            return here
    if not trust_code:
        raise InputError(
            f"{run}: its model is {stored.name}, and that code is not in this folder as it was. "
            "To run the copy in the run's spec.json, call maskmill.load(run, trust_code=True)."
        )
    return stored


class Predictor:
    """What `maskmill.load` returns. An image is a path or a PIL image.

    Where a method pairs images with texts, a single image goes with every text.
    """

    def __init__(self, run: Path, device: str = "cpu", trust_code: bool = False) -> None:
        weights = run if run.is_file() else run / WEIGHTS_FILE
        if not weights.is_file():
            raise InputError(
                f"{run}: has no {WEIGHTS_FILE}. Name a finished run's folder under results/runs. "
                "For a zero-shot run, name its pretraining run."
            )
        run = weights.parent
        self._run, self._device = run, torch.device(device)
        model, self._tokenizer = load_model(weights, _family_plugin(weights, trust_code))
        self._model, self._heads = model.to(self._device), model.heads
        backbone = model.images.backbone
        self._backbone = backbone and Backbone(backbone, run.parent.parent / "cache" / "models")

    def _require(self, present: object, head: str, kind: str) -> None:
        if not present:
            raise InputError(f"{self._run}: this model has no {head} head. Load {kind}.")

    def _patches(self, images: Sequence[Picture]) -> list[NDArray]:
        opened, settings = [_open(image) for image in images], self._model.images
        if self._heads.text_only:
            return [np.zeros((0, 0, self._model.patch_width), np.uint8)] * len(opened)
        if self._backbone:
            return list(self._backbone.features(opened))
        if self._model.image_form == "squares":
            return [to_square(image, settings.size) for image in opened]
        return [to_patches(image, settings) for image in opened]

    def _encode(self, texts: Sequence[str], keep_masks: bool = False) -> Encoded:
        return self._tokenizer.encode(texts, self._model.text.max_tokens, keep_masks)

    def _batches(
        self, sides: Sequence[Picture | Sequence[Picture]], encoded: Encoded
    ) -> Iterator[Inputs]:
        """Each text with its image from each of `sides`."""
        count, size = len(encoded.lengths), pairs_per_batch(self._model)
        columns = [side * count if len(side) == 1 else side for side in map(_listed, sides)]
        if wrong := [len(column) for column in columns if len(column) != count]:
            raise InputError(f"{wrong[0]} images for {count} texts. Give one each, or one for all.")
        for part in (slice(start, start + size) for start in range(0, count, size)):
            images = [i for row in zip(*(c[part] for c in columns), strict=True) for i in row]
            patches = self._patches(images)
            inputs = pack_examples(encoded.token_ids[part], encoded.lengths[part], patches)
            yield to_device(inputs, self._device)

    def score(
        self, images: Picture | Sequence[Picture], texts: str | Sequence[str]
    ) -> NDArray[np.float32]:
        """An images x texts array: the higher, the better the match.

        It holds the logits of the retrieval or matching head, or cosines if the model's embeddings
        were trained, as the workflow's default scorer has it.
        """
        heads = self._heads
        self._require(
            heads.rank or heads.itm or heads.embed, "matching", "a pretraining or retrieval run"
        )
        images, encoded = _listed(images), self._encode(_listed(texts))
        scores = np.empty((len(images), len(encoded.lengths)), np.float32)
        if scores.size and heads.embed:
            parts = (
                self._patches(images[n : n + dual.BATCH]) for n in range(0, len(images), dual.BATCH)
            )
            embedded = dual.embed_texts(self._model, encoded.token_ids, encoded.lengths)
            return dual.embed_images(self._model, parts) @ embedded.T
        if scores.size:
            scorer = PairScorer(self._model, encoded.token_ids, encoded.lengths)
            for start in range(0, len(images), 32):
                scores[start : start + 32] = scorer.scores(
                    self._patches(images[start : start + 32])
                )
        return scores

    @torch.inference_mode()
    def answer(
        self, images: Picture | Sequence[Picture], questions: str | Sequence[str]
    ) -> list[str]:
        """The best answer to each question about its image."""
        self._require(self._heads.answers, "question", "a run finetuned on questions")
        batches = self._batches([images], self._encode(_listed(questions)))
        best = (self._model.class_logits(inputs).argmax(dim=1).tolist() for inputs in batches)
        return [self._heads.answers[number] for numbers in best for number in numbers]

    @torch.inference_mode()
    def judge(
        self,
        images: Picture | Sequence[Picture],
        statements: str | Sequence[str],
        right_images: Picture | Sequence[Picture] | None = None,
    ) -> list[float]:
        """The probability that each statement is true of its image, or of its pair of images."""
        wanted = self._heads.statement_images
        self._require(wanted, "statement", "a run finetuned on statements")
        sides = [images] if right_images is None else [images, right_images]
        if len(sides) != wanted:
            fix = "Give right_images too" if wanted == 2 else "Leave out right_images"
            raise InputError(f"{self._run}: this model takes {wanted} image(s) at a time. {fix}.")
        batches = self._batches(sides, self._encode(_listed(statements)))
        true = (self._model.class_logits(inputs).softmax(dim=1)[:, 1] for inputs in batches)
        return [probability for batch in true for probability in batch.tolist()]

    @torch.inference_mode()
    def fill_mask(self, image: Picture, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """For each [MASK] in `text`, the `top` likeliest tokens with their probabilities."""
        self._require(self._heads.mlm, "MLM", "a pretraining run")
        encoded, head = self._encode([text], keep_masks=True), self._model.mlm_score
        places = np.flatnonzero(encoded.token_ids[0] == self._tokenizer.mask_id)
        if not 0 < len(places) == text.count("[MASK]"):
            raise InputError(
                f"{text!r}: write [MASK] for each token to fill, within the first "
                f"{self._model.text.max_tokens - 2} tokens."
            )
        (inputs,) = self._batches([image], encoded)
        logits = head(self._model(inputs, torch.from_numpy(places).to(self._device)))
        probabilities, classes = logits.softmax(dim=1).topk(min(top, logits.shape[1]))
        return [
            list(zip(self._tokenizer.pieces(ids), row, strict=True))
            for ids, row in zip(head.tokens[classes].tolist(), probabilities.tolist(), strict=True)
        ]
