"""A few examples for the figures. They include thumbnails, so that results need no data set.

The examples are evenly spaced through their split. No model's output affects which are taken.
"""

import base64
import io

import numpy as np
from numpy.typing import NDArray

from maskmill.data.edits.cache import Edits
from maskmill.data.store.corpus import Corpus
from maskmill.scoring.joint import Gallery
from maskmill.scoring.shortlists import DualScores

_THUMBNAIL_SIDE = 192  # pixels, at most
_EXAMPLES = 3
_RETRIEVED = 5  # items shown per query
_CANDIDATES = 15  # replacements shown per editable word
ShownExample = dict[str, object]


def _evenly_spaced(total: int) -> list[int]:
    return sorted({(2 * n + 1) * total // (2 * _EXAMPLES) for n in range(_EXAMPLES)})


def _thumbnail(corpus: Corpus, number: int) -> str:
    """Return a small copy of the image with this number, as base64."""
    image = corpus.store.decoded(int(number))
    content = io.BytesIO()
    image.thumbnail((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE))
    image.save(content, "PNG" if max(image.size) <= 64 else "JPEG")
    return base64.b64encode(content.getvalue()).decode()


def contrast_examples(corpus: Corpus, scores: NDArray[np.floating]) -> list[ShownExample]:
    """Return some cases, each with its two texts, its two images and their four scores.

    scores: (captions, 2), with each caption's own image first.
    In an example the scores are indexed [caption][image], and caption n belongs to image n.
    """
    examples: list[ShownExample] = []
    for case in _evenly_spaced(len(corpus) // 2):
        row = 2 * case
        examples.append(
            {
                "texts": corpus.values("text", np.array([row, row + 1])),
                "images": [_thumbnail(corpus, number) for number in corpus.image_rows[row]],
                "scores": [scores[row].tolist(), scores[row + 1, ::-1].tolist()],
            }
        )
    return examples


def edit_examples(corpus: Corpus, edits: Edits) -> list[ShownExample]:
    """Return some captions, with their editable positions and the editor's candidates for each."""
    examples: list[ShownExample] = []
    pieces = edits.editable.pieces
    for example in _evenly_spaced(len(corpus)):
        row = corpus.rows[[example]]
        token_ids, lengths = corpus.texts(np.array([example]))
        eligible = edits.eligible(row)
        candidates = edits.candidates(row, eligible)
        replacements = []
        for ids, logits in zip(candidates.ids, candidates.logits, strict=True):
            best = ids[np.isfinite(logits)][:_CANDIDATES]
            replacements.append([pieces[n] for n in best])
        examples.append(
            {
                "image": _thumbnail(corpus, corpus.image_rows[example, 0]),
                "tokens": [pieces[n] for n in token_ids[0, 1 : lengths[0] - 1]],
                "places": (np.flatnonzero(eligible) - 1).tolist(),
                "candidates": replacements,
            }
        )
    return examples


def retrieval_examples(
    corpus: Corpus, gallery: Gallery, scores: DualScores
) -> dict[str, list[ShownExample]]:
    """Return some queries, each with its top items and whether each of those is right.

    The keys say what is retrieved: "text" has images as queries, and "image" has captions.
    """

    def top_items(values: NDArray, right: NDArray[np.bool_]) -> list[tuple[int, bool]]:
        # As in the recalls, a right item comes after any wrong item that it ties with.
        order = np.lexsort((right, -values))[:_RETRIEVED]
        return [(n, bool(right[n])) for n in order.tolist()]

    def text(column: int) -> str:
        return corpus.values("text", gallery.captions[[column]])[0]

    def image(row: int) -> str:
        return _thumbnail(corpus, gallery.images[row])

    examples: dict[str, list[ShownExample]] = {"text": [], "image": []}
    for row in _evenly_spaced(len(gallery.images)):
        is_own_caption = gallery.image_of == row
        texts = top_items(scores.rows(np.array([row]))[0], is_own_caption)
        examples["text"].append(
            {"query": image(row), "found": [(text(n), is_right) for n, is_right in texts]}
        )
        column = int(is_own_caption.argmax())  # the image's first caption
        is_own_image = np.arange(len(scores.images)) == row
        images = top_items(scores.images @ scores.texts[column], is_own_image)
        examples["image"].append(
            {"query": text(column), "found": [(image(n), is_right) for n, is_right in images]}
        )
    return examples
