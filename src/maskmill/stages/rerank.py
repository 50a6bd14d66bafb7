"""Scoring a ViLT on a dual encoder's shortlists, and comparing that with the other two ways."""

from pathlib import Path
from typing import Any

from maskmill.data.corpus import Corpus
from maskmill.errors import InputError
from maskmill.evaluation.all_pairs import Gallery
from maskmill.evaluation.recall import recalls, retrieval_ranks
from maskmill.evaluation.shortlists import DualScores, Shortlists
from maskmill.evaluation.tasks import Scores, retrieval_rows
from maskmill.files import WEIGHTS_FILE, checksum, read_json
from maskmill.stages.fit import Run
from maskmill.study.places import RESULT_FILE
from maskmill.study.recipes import FinetuneRecipe, Reranking
from maskmill.training import hardware
from maskmill.vilt.model import Vilt


def _shortlister(run: Run, reranking: Reranking, corpus: Corpus, split: str) -> DualScores:
    folder, store = run.places.folder(reranking.by), corpus.store
    seen = read_json(folder / RESULT_FILE, "result")["inputs"]["data"][store.folder.name]
    if seen["fingerprint"] != store.facts["fingerprint"]:
        raise InputError(
            f"{folder}: scored on other data than {store.folder} now holds. Restore the data, or "
            "raise this data set's `revision` in the study, which makes new runs."
        )
    return DualScores.load(folder, split)


def rerank(
    run: Run, recipe: FinetuneRecipe, model: Vilt, corpus: Corpus, split: str, shards: Path
) -> tuple[Scores, list[dict[str, Any]]]:
    """The scores, and if they were asked for, each method's recalls and time."""
    reranking = recipe.rerank
    assert reranking is not None
    dual = _shortlister(run, reranking, corpus, split)
    shortlists = Shortlists(dual, reranking.k)
    # A shortlister that is redone asks for other pairs than the shards so far hold.
    origin = checksum(dual.path(run.places.folder(reranking.by), split))
    shards = shards.with_name(f"{split}-{origin[:8]}")
    gallery = Gallery(corpus, shards, recipe.settings.captions_per_image)
    wanted = None if reranking.compare else shortlists.wanted
    gallery.score(
        model, hardware.rank(), run.compute.devices, run.meter.reporter("scoring"), wanted
    )
    hardware.barrier()
    ranks = {"rerank": shortlists.ranks(gallery.blocks, gallery.image_of)}
    scores = retrieval_rows(ranks["rerank"], gallery.image_of)
    if not reranking.compare or hardware.rank():
        return scores, []

    from maskmill.evaluation.timing import time_retrieval
    from maskmill.vilem.weights import load_dual

    ranks["dual"] = retrieval_ranks(dual.blocks, gallery.image_of)
    ranks["all_pairs"] = retrieval_ranks(gallery.blocks, gallery.image_of)
    # Its pretrained weights take the same time as its finetuned ones, and are always kept.
    encoder, _ = load_dual(run.places.folder(reranking.by.parent) / WEIGHTS_FILE)
    encoder = encoder.at_size(reranking.by.images.size).to(hardware.device(run.compute))
    times = time_retrieval(encoder, model, corpus, gallery, dual, reranking.k)
    shared = {"split": split, "k": reranking.k, "shortlister": reranking.by.name}
    shared |= {"images": len(gallery.images), "captions": len(gallery.captions)}
    shared["device"] = hardware.device_name(run.compute)
    return scores, [{"method": m, **shared, **times[m], **recalls(ranks[m])} for m in times]
