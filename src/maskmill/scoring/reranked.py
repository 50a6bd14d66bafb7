"""The reranked scorer: a model that fuses reorders a dual encoder's best items."""

from collections.abc import Callable
from dataclasses import dataclass

from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.scoring.joint import Gallery
from maskmill.scoring.queries import wordings
from maskmill.scoring.recall import SIDES, Blocks, pairs_by_wording, recalls
from maskmill.scoring.shortlists import DualScores, Shortlists
from maskmill.scoring.timing import time_retrieval


@dataclass(frozen=True)
class Shortlister:
    """A dual encoder's finished run on one split, whose top `k` items per query are reranked."""

    name: str  # of that run
    scores: DualScores
    checksum: str  # of the file that holds those scores' embeddings
    k: int
    # Loads the dual encoder, to time it. It is set only to compare the three ways of retrieving.
    load: Callable[[], Model] | None = None


def reranked_scores(
    model: Model, gallery: Gallery, shortlister: Shortlister, report: Callable[[int, int], None]
) -> dict[str, Blocks]:
    """Score the shortlisted pairs with `model`, and return the reranked scores by side.

    If the methods are to be compared, all pairs are scored. Every process must call this.
    """
    shortlists = Shortlists(shortlister.scores, shortlister.k)
    wanted = None if shortlister.load else shortlists.wanted
    gallery.score_together(model, report, wanted)
    return shortlists.reordered(gallery.blocks)


def compare_methods(
    model: Model,
    corpus: Corpus,
    gallery: Gallery,
    shortlister: Shortlister,
    reranked: dict[str, Blocks],
) -> list[dict[str, object]]:
    """Return the recalls and the time of the dual encoder, of reranking, and of all pairs."""
    assert shortlister.load is not None
    right = pairs_by_wording(gallery.image_of, wordings(corpus.values("text", gallery.captions)))
    by_method = {
        "dual": recalls(dict.fromkeys(SIDES, shortlister.scores.blocks), right),
        "rerank": recalls(reranked, right),
        "all_pairs": recalls(dict.fromkeys(SIDES, gallery.blocks), right),
    }
    dual = shortlister.load().to(model.device)
    times = time_retrieval(dual, model, corpus, gallery, shortlister.scores, shortlister.k)
    shared = {"k": shortlister.k, "shortlister": shortlister.name}
    shared |= {"images": len(gallery.images), "captions": len(gallery.captions)}
    return [{"method": name, **shared, **times[name], **by_method[name]} for name in times]
