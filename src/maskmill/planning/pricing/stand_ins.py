"""Made-up data with the shapes of a data set, so that a run can be counted before it is fetched."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from maskmill.core.settings import ImageSettings
from maskmill.data.fetch.hub import load_tokenizer
from maskmill.data.store.corpus import Corpus
from maskmill.data.text.tokenizer import SPECIAL_TOKENS, TextTokenizer
from maskmill.masking.editing import Edited
from maskmill.models.api import ImageForm
from maskmill.planning.pricing.sizes import Size
from maskmill.study.recipes.caches import CachedImages, StatesRecipe, StoreRecipe

_EXAMPLES = 4096
_DISTINCT_TEXTS = 64
_SENTENCE = "a red dog chases two small cats behind the green car and "
_WORDS = _SENTENCE.split() * 12  # more than a text can have
# Assumed until the tokenizer is downloaded, and until the backbone has run.
_BERT_VOCABULARY = 30_522
_BACKBONE_WIDTH = 768


@cache
def _tokenizer(name: str, models: Path, is_here: bool) -> TextTokenizer:
    if is_here:
        return load_tokenizer(name, models)
    pieces = _BERT_VOCABULARY - len(SPECIAL_TOKENS)
    return TextTokenizer.from_pieces([f"w{number}" for number in range(pieces)])


class _Column:
    """A few texts' values, repeated for all rows. It is indexed as a store's columns are."""

    def __init__(self, values: NDArray, width: int, fill: int) -> None:
        self.width = width
        self._values = np.pad(values, ((0, 0), (0, width - values.shape[1])), constant_values=fill)

    def __getitem__(self, rows: NDArray) -> NDArray:
        return self._values[rows % len(self._values)]


class _Store:
    """What a corpus reads of a store: random words of the mean length, and blank images."""

    has_own_questions = False

    def __init__(self, recipe: StoreRecipe, size: Size, splits: tuple[str, ...], models: Path):
        source = recipe.source
        is_here = all((models / file).exists() for file in recipe.model_files())
        self.tokenizer = tokenizer = _tokenizer(recipe.text.tokenizer, models, is_here)
        self.folder = Path(recipe.name)
        self.facts = {"kind": "captions" if source.kind == "clips" else source.kind}
        self.layout = {"texts": _EXAMPLES}
        self._options = round(size.options)
        self._shape = (1, 1) if source.generated else (4, 3)  # the usual one

        width = recipe.text.max_tokens
        length = min(width, round(size.tokens))
        self._words = length - 2  # without [CLS] and [SEP]
        ids = np.random.default_rng(0).choice(tokenizer.ordinary_ids, (_DISTINCT_TEXTS, width))
        encoded = tokenizer.encode([" ".join(tokenizer.pieces(row)) for row in ids], length)
        self.token_ids = _Column(encoded.token_ids, width, tokenizer.pad_id)
        self.word_ids = _Column(encoded.word_ids, width, -1)
        self.classes = _Column(np.minimum(encoded.word_ids, 0), width, -1)

        rows = np.arange(_EXAMPLES)
        texts_per_image = max(1, size.texts(splits) // max(1, size.images(splits)))
        # Scoring reads the first rows. The others share no image, as in a batch from a large set.
        images = np.where(rows < _DISTINCT_TEXTS, rows // texts_per_image, rows)
        images = images[:, None] * source.pictures + np.arange(source.pictures)
        self.image_count = int(images.max()) + 1
        self._selection = SimpleNamespace(rows=rows, images=images, release=lambda: None)

    def select(self, splits: object) -> SimpleNamespace:
        return self._selection

    def each(self, column: str, rows: NDArray) -> Iterator[object]:
        wrong = [" ".join(_WORDS[-self._words :])] * (self._options - 1)
        answers = wrong if self.facts["kind"] == "choices" else ["yes"]
        if column != "text":
            value = {"answers": answers, "consensus": "yes", "label": 1}.get(column, "")
            return (value for _ in rows)
        if self.facts["kind"] == "classes":
            return (f"class {row % self._options}" for row in rows)
        return (" ".join(_WORDS[row % 8 :][: self._words]) for row in rows)

    def values(self, column: str, rows: NDArray) -> list[object]:
        return list(self.each(column, rows))

    def decoded(self, number: int) -> Image.Image:
        return Image.new("RGB", self._shape)


class _Edits:
    """An editor that replaces every word that is asked for, by itself."""

    def __init__(self, store: _Store) -> None:
        self._store = store

    def eligible(self, rows: NDArray, function_words: bool = True) -> NDArray[np.bool_]:
        return self._store.word_ids[rows] >= 0

    def replace(self, rows: NDArray, wanted: NDArray[np.bool_], *_: object) -> Edited:
        return Edited(self._store.token_ids[rows], wanted, np.zeros_like(wanted))


def _cached_shape(cached: CachedImages, images: ImageSettings) -> tuple[int, ...]:
    """Return the shape of a frozen network's output for one image."""
    if isinstance(cached, StatesRecipe):
        return 1 + cached.raw + len(cached.depths) * cached.image.grid**2, cached.image.width
    return images.grid, images.grid, _BACKBONE_WIDTH


class StandIn(Corpus):
    """A made-up corpus for these `splits` of a data set of this `size`.

    cached: the frozen network whose outputs take the place of the images, if there is one.
    models: the folder in which the tokenizer is, if it has been downloaded.
    """

    def __init__(
        self,
        recipe: StoreRecipe,
        size: Size,
        splits: tuple[str, ...],
        images: ImageSettings,
        form: ImageForm,
        cached: CachedImages | None,
        models: Path,
        text_only: bool = False,
    ) -> None:
        store = _Store(recipe, size, splits, models)
        super().__init__(cast(Any, store), splits, images, text_only=text_only, form=form)
        self.edits = cast(Any, _Edits(store))
        self._blank = np.zeros(_cached_shape(cached, images), np.float16) if cached else None
        if self._blank is not None:
            self.patch_width = self._blank.shape[-1]

    def images(self, image_rows: NDArray, augment: NDArray | None = None) -> list[NDArray]:
        use_blank = self._blank is not None and not self._text_only
        image = self._blank if use_blank else super().images(np.zeros(1, int))[0]
        return [cast(NDArray, image)] * len(image_rows)

    def token_blocks(self) -> Iterator[tuple[NDArray, NDArray]]:
        """Yield the whole vocabulary, since the real captions may use any of it."""
        ids = np.arange(self.store.tokenizer.size)[None]
        yield ids, np.zeros_like(ids)
