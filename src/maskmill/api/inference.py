"""Using a trained model on your own images and text."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image

from maskmill.core.errors import InputError, warn
from maskmill.core.files import WEIGHTS_FILE
from maskmill.core.plugins import Plugin, find_plugin
from maskmill.core.result import RESULT_FILE, read_result
from maskmill.core.tensors import stored_format
from maskmill.data.images.backbone import Backbone
from maskmill.data.images.decoding import Unreadable, decode, to_rgb
from maskmill.data.images.patches import to_patches
from maskmill.data.images.squares import to_square
from maskmill.data.text.tokenizer import Encoded
from maskmill.models.packing import Inputs, pack_examples, to_device
from maskmill.models.weights import load_model
from maskmill.scoring import dual
from maskmill.scoring.joint import PairScorer, pairs_per_batch

if TYPE_CHECKING:
    import pandas as pd

Picture = str | Path | Image.Image


def _as_list(items: Picture | Sequence[Picture]) -> list:
    return [items] if isinstance(items, str | Path | Image.Image) else list(items)


def _value_range(run: Path) -> list[float] | None:
    """Return the scale of the run's images, if they had over 8 bits. New ones must share it."""
    inputs = read_result(run).get("inputs") if (run / RESULT_FILE).exists() else None
    ranges = (facts.get("value_range") for facts in inputs["data"].values()) if inputs else ()
    return next(filter(None, ranges), None)


def open_image(image: Picture, value_range: list[float] | None = None) -> Image.Image:
    """Return an image as a model sees it: upright, and in RGB."""
    try:
        if isinstance(image, Image.Image):
            return to_rgb(image, value_range)
        return decode(Path(image).expanduser().read_bytes(), value_range)
    except (OSError, Unreadable) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"{image}: not a readable image ({reason}). Check the file.") from None


def _family_plugin(weights: Path, trust_code: bool) -> Plugin | None:
    """Return the plug-in that defines the run's model, or None for a built-in family.

    The run stores a copy of the plug-in's code. That code is allowed to run only if an import from
    the current folder or its parent finds the same code, or if the caller sets `trust_code`.
    """
    if stored_format(weights) != "family_weights":
        return None
    from maskmill.runs.attempt import stored_plugins
    from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
    from maskmill.study.recipes.specs import read_spec

    run = weights.parent
    recipe = read_spec(run, Pretraining, FinetuneRecipe)
    assert isinstance(recipe, Pretraining | FinetuneRecipe)
    parent = recipe.parent if isinstance(recipe, FinetuneRecipe) else recipe
    stored = stored_plugins(parent, run).get(parent.family_name)
    if stored is None:
        return None
    with suppress(InputError):
        local = find_plugin(stored.name, [Path(), Path("..")])
        if (local.code, local.modules) == (stored.code, stored.modules):
            return local
    if not trust_code:
        raise InputError(
            f"{run}: the model is {stored.name}, whose code is missing here or has changed. "
            "To run the copy in the run's spec.json, call maskmill.load(run, trust_code=True)."
        )
    return stored


class Predictor:
    """A trained model with its tokenizer and image preprocessing. `maskmill.load` returns one.

    An image is a path or a PIL image. Where a method pairs images with texts, a single image goes
    with every text.
    """

    def __init__(self, run: Path, device: str = "cpu", trust_code: bool = False) -> None:
        weights = run if run.is_file() else run / WEIGHTS_FILE
        if not weights.is_file():
            raise InputError(
                f"{run}: has no {WEIGHTS_FILE}. Name a finished run's folder under results/runs. "
                "For a zero-shot run, name its pretraining run."
            )
        run = weights.parent
        self._run = run
        self._value_range = _value_range(run)
        self._device = torch.device(device)
        model, self._tokenizer = load_model(weights, _family_plugin(weights, trust_code))
        self._model = model.to(self._device)
        self._heads = model.heads
        backbone = model.images.backbone
        self._backbone = backbone and Backbone(backbone, run.parent.parent / "cache" / "models")

    @property
    def statement_images(self) -> int:
        """The number of images that `judge` takes for a statement, or 0 if it cannot judge."""
        return self._heads.statement_images or 0

    def _require_head(self, present: object, head: str, run_with_head: str) -> None:
        if not present:
            raise InputError(f"{self._run}: this model has no {head} head. Load {run_with_head}.")

    def _patches(self, images: Sequence[Picture]) -> list[NDArray]:
        """Return each image in the form that the model takes: patches, features or a square."""
        opened = [open_image(image, self._value_range) for image in images]
        settings = self._model.images
        if self._heads.text_only:
            return [np.zeros((0, 0, self._model.patch_width), np.uint8)] * len(opened)
        if self._backbone:
            return list(self._backbone.features(opened))
        if self._model.image_form == "squares":
            return [to_square(image, settings) for image in opened]
        return [to_patches(image, settings) for image in opened]

    def _encode(self, texts: Sequence[str], keep_masks: bool = False) -> Encoded:
        encoded = self._tokenizer.encode(texts, self._model.text.max_tokens, keep_masks)
        is_unknown = (encoded.token_ids == self._tokenizer.unknown_id) & (encoded.word_ids >= 0)
        if len(affected := np.flatnonzero(is_unknown.any(axis=1))):
            warn(
                f"{len(affected)} text(s) have words that this model does not know, and reads all "
                f"alike, such as {texts[affected[0]]!r}."
            )
        limit = self._model.text.max_tokens
        longer = self._tokenizer.encode(texts, limit + 1, keep_masks).lengths
        if len(cut := np.flatnonzero(longer > limit)):
            warn(f"{len(cut)} text(s) are cut to {limit} tokens, such as {texts[cut[0]][:60]!r}.")
        return encoded

    def _batches(
        self, sides: Sequence[Picture | Sequence[Picture]], encoded: Encoded
    ) -> Iterator[Inputs]:
        """Yield batches in which each text is paired with its image from each of `sides`.

        There are two sides (left and right) for statements about pairs of images, and else one.
        """
        count = len(encoded.lengths)
        batch_size = pairs_per_batch(self._model)
        columns = [side * count if len(side) == 1 else side for side in map(_as_list, sides)]
        for column in columns:
            if len(column) != count:
                raise InputError(
                    f"{len(column)} images for {count} texts. Give one each, or one for all."
                )
        for start in range(0, count, batch_size):
            batch = slice(start, start + batch_size)
            images_by_text = zip(*(column[batch] for column in columns), strict=True)
            patches = self._patches([image for images in images_by_text for image in images])
            inputs = pack_examples(encoded.token_ids[batch], encoded.lengths[batch], patches)
            yield to_device(inputs, self._device)

    def score(
        self, images: Picture | Sequence[Picture], texts: str | Sequence[str]
    ) -> NDArray[np.float32]:
        """Return scores of shape (images, texts): the higher, the better the match.

        The scores are the logits of the retrieval or matching head, or cosines if the model's
        embeddings were trained. The workflow's default scorer makes the same choice.
        """
        heads = self._heads
        self._require_head(
            heads.rank or heads.itm or heads.embed, "matching", "a pretraining or retrieval run"
        )
        images = _as_list(images)
        encoded = self._encode(_as_list(texts))
        scores = np.empty((len(images), len(encoded.lengths)), np.float32)
        if scores.size and heads.embed:
            image_batches = (
                self._patches(images[first : first + dual.BATCH])
                for first in range(0, len(images), dual.BATCH)
            )
            text_embeddings = dual.embed_texts(self._model, encoded.token_ids, encoded.lengths)
            return dual.embed_images(self._model, image_batches) @ text_embeddings.T
        if scores.size:
            scorer = PairScorer(self._model, encoded.token_ids, encoded.lengths)
            for start in range(0, len(images), 32):
                scores[start : start + 32] = scorer.scores(
                    self._patches(images[start : start + 32])
                )
        return scores

    def rank(
        self, images: Picture | Sequence[Picture], texts: str | Sequence[str]
    ) -> "pd.DataFrame":
        """Return a row for each image and text, with their `score`, and each image's best first.

        `text_rank` is the text's place among the texts for this image, from 1. `image_rank` is the
        image's place among the images for this text. An image is named by its path, or its number.
        """
        import pandas as pd

        images, texts = _as_list(images), _as_list(texts)
        scores = pd.DataFrame(self.score(images, texts))
        names = [n if isinstance(each, Image.Image) else str(each) for n, each in enumerate(images)]
        table = pd.MultiIndex.from_product([names, texts], names=["image", "text"]).to_frame(False)
        table["score"] = scores.to_numpy().ravel()
        table["text_rank"] = (-scores).rank(axis=1, method="min").to_numpy(int).ravel()
        table["image_rank"] = (-scores).rank(axis=0, method="min").to_numpy(int).ravel()
        table["number"] = np.arange(len(images)).repeat(len(texts))
        return table.sort_values(["number", "text_rank"], ignore_index=True).drop(columns="number")

    @torch.inference_mode()
    def answer(
        self, images: Picture | Sequence[Picture], questions: str | Sequence[str]
    ) -> list[str]:
        """Return the best answer to each question about its image."""
        self._require_head(self._heads.answers, "question", "a run finetuned on questions")
        batches = self._batches([images], self._encode(_as_list(questions)))
        answers: list[str] = []
        for inputs in batches:
            best_classes = self._model.class_logits(inputs).argmax(dim=1).tolist()
            answers += [self._heads.answers[number] for number in best_classes]
        return answers

    @torch.inference_mode()
    def judge(
        self,
        images: Picture | Sequence[Picture],
        statements: str | Sequence[str],
        right_images: Picture | Sequence[Picture] | None = None,
    ) -> list[float]:
        """Return the probability that each statement is true of its image, or pair of images."""
        needed = self._heads.statement_images
        self._require_head(needed, "statement", "a run finetuned on statements")
        sides = [images] if right_images is None else [images, right_images]
        if len(sides) != needed:
            fix = "Give right_images too" if needed == 2 else "Leave out right_images"
            raise InputError(f"{self._run}: this model takes {needed} image(s) at a time. {fix}.")
        batches = self._batches(sides, self._encode(_as_list(statements)))
        probabilities: list[float] = []
        for inputs in batches:
            probabilities += self._model.class_logits(inputs).softmax(dim=1)[:, 1].tolist()
        return probabilities

    @torch.inference_mode()
    def fill_mask(self, image: Picture, text: str, top: int = 5) -> list[list[tuple[str, float]]]:
        """Return the `top` likeliest tokens, with their probabilities, for each [MASK]."""
        self._require_head(self._heads.mlm, "MLM", "a pretraining run")
        encoded = self._encode([text], keep_masks=True)
        head = self._model.mlm_score
        positions = np.flatnonzero(encoded.token_ids[0] == self._tokenizer.mask_id)
        if len(positions) == 0 or len(positions) != text.count("[MASK]"):
            raise InputError(
                f"{text!r}: write [MASK] for each token to fill, within the first "
                f"{self._model.text.max_tokens - 2} tokens."
            )
        (inputs,) = self._batches([image], encoded)
        logits = head(self._model(inputs, torch.from_numpy(positions).to(self._device)))
        probabilities, classes = logits.softmax(dim=1).topk(min(top, logits.shape[1]))
        return [
            list(zip(self._tokenizer.pieces(ids), row, strict=True))
            for ids, row in zip(head.tokens[classes].tolist(), probabilities.tolist(), strict=True)
        ]
