"""A few examples for the figures, with small copies of their images, so results need no data.

They are evenly spaced through their split. No model's output has a say in which are taken.
"""

import base64
import io

import numpy as np
from numpy.typing import NDArray

from maskmill.data.edits.cache import Edits
from maskmill.data.images.decoding import decode
from maskmill.data.store.corpus import Corpus
from maskmill.scoring.joint import Gallery
from maskmill.scoring.shortlists import DualScores

_SIDE, _EXAMPLES, _RETRIEVED, _CANDIDATES = 192, 3, 5, 15
Example = dict[str, object]


def _spaced(total: int) -> list[int]:
    return sorted({(2 * n + 1) * total // (2 * _EXAMPLES) for n in range(_EXAMPLES)})


def _thumbnail(corpus: Corpus, number: int) -> str:
    image, content = decode(corpus.store.image(int(number))), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(content, "PNG" if max(image.size) <= 64 else "JPEG")
    return base64.b64encode(content.getvalue()).decode()


def contrast_examples(corpus: Corpus, scores: NDArray[np.floating]) -> list[Example]:
    """`scores[caption][image]`, where each caption belongs to the image of its number."""
    return [
        {
            "texts": corpus.values("text", np.array([row, row + 1])),
            "images": [_thumbnail(corpus, number) for number in corpus.image_rows[row]],
            "scores": [scores[row].tolist(), scores[row + 1, ::-1].tolist()],
        }
        for row in (2 * case for case in _spaced(len(corpus) // 2))
    ]


def edit_examples(corpus: Corpus, edits: Edits) -> list[Example]:
    found, pieces = list[Example](), edits.editable.pieces
    for example in _spaced(len(corpus)):
        row, (ids, lengths) = corpus.rows[[example]], corpus.texts(np.array([example]))
        candidates = edits.candidates(row, eligible := edits.eligible(row))
        best = (
            each[np.isfinite(x)] for each, x in zip(candidates.ids, candidates.logits, strict=True)
        )
        found.append(
            {
                "image": _thumbnail(corpus, corpus.image_rows[example, 0]),
                "tokens": [pieces[n] for n in ids[0, 1 : lengths[0] - 1]],
                "places": (np.flatnonzero(eligible) - 1).tolist(),
                "candidates": [[pieces[n] for n in each[:_CANDIDATES]] for each in best],
            }
        )
    return found


def retrieval_examples(
    corpus: Corpus, gallery: Gallery, scores: DualScores
) -> dict[str, list[Example]]:
    """By what is retrieved: a query, and its best items with whether each is right."""

    def best(values: NDArray, right: NDArray[np.bool_]) -> list[tuple[int, bool]]:
        order = np.lexsort((right, -values))[:_RETRIEVED]  # A tie loses here too.
        return [(n, bool(right[n])) for n in order.tolist()]

    def text(column: int) -> str:
        return corpus.values("text", gallery.captions[[column]])[0]

    def image(row: int) -> str:
        return _thumbnail(corpus, gallery.images[row])

    found: dict[str, list[Example]] = {"text": [], "image": []}
    for row in _spaced(len(gallery.images)):
        texts = best(scores.rows(np.array([row]))[0], own := gallery.image_of == row)
        found["text"].append({"query": image(row), "found": [(text(n), ok) for n, ok in texts]})
        column = int(own.argmax())
        images = best(scores.images @ scores.texts[column], np.arange(len(scores.images)) == row)
        found["image"].append(
            {"query": text(column), "found": [(image(n), ok) for n, ok in images]}
        )
    return found
