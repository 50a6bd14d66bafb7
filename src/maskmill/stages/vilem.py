"""Pretraining and finetuning ViLEM or its baseline, and scoring it."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maskmill.data.corpus import Corpus
from maskmill.data.editing.cache import Edits
from maskmill.data.squares import Squares, to_squares
from maskmill.data.store import Store
from maskmill.data.vilem_batches import Paired, VilemBatch, VilemBatches
from maskmill.evaluation import embedding
from maskmill.evaluation.all_pairs import Gallery
from maskmill.evaluation.detection import detection_scores
from maskmill.evaluation.recall import retrieval_ranks
from maskmill.evaluation.shortlists import DualScores
from maskmill.evaluation.tasks import Scores, clip_rows, contrast_rows, dual_rows
from maskmill.files import WEIGHTS_FILE
from maskmill.settings import ImageSettings, VilemSettings
from maskmill.stages import examples
from maskmill.stages.fit import Run, describe_data, fit, parent_weights, pretraining_inputs
from maskmill.study.recipes import EditsRecipe, FinetuneRecipe, StoreRecipe, VilemRecipe, states_of
from maskmill.study.vilem_cost import Flops
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.vilem.learner import Learner
from maskmill.vilem.model import Blueprint, DualEncoder
from maskmill.vilem.pretrained import new_model
from maskmill.vilem.weights import load_dual, save_dual


def _paired(
    run: Run,
    arm: VilemRecipe,
    model: VilemSettings,
    recipe: StoreRecipe,
    splits: tuple[str, ...],
    screen: Path | None = None,
) -> Paired:
    places, store = run.places, Store(run.places.folder(recipe))
    states, edited = states_of(recipe, model), arm.editor and recipe.tagged
    return Paired(
        Corpus(store, splits, ImageSettings(), screen=screen),
        Squares(store, model.image.size, places.folder(states) if states else None),
        Edits(places.folder(EditsRecipe(recipe, str(arm.editor))), store) if edited else None,
    )


def _counter(arm: VilemRecipe, batches: VilemBatches) -> Any:
    def flops(learner: Learner, batch: VilemBatch) -> float:
        blueprint, examples = learner.online.blueprint, len(batch.ids)
        tokens = len(batch.words) / examples + 2
        each = Flops(arm, blueprint.model.image.size, tokens, blueprint.vocabulary)
        return examples * each.training(batches.stream.size)

    return flops


def pretraining_job(run: Run, recipe: VilemRecipe) -> tuple[Job, list[Paired]]:
    settings, screen = recipe.settings, run.places.folder(recipe.screen) if recipe.screen else None
    sources = [
        _paired(run, recipe, recipe.model, s, s.source.train_splits, screen) for s in recipe.stores
    ]
    batches = VilemBatches(
        sources, recipe.editing, settings.batch_size, recipe.seed, settings.augment
    )
    vocabulary = sources[0].corpus.store.tokenizer.size
    blueprint = Blueprint(recipe.model, recipe.stores[0].text, vocabulary, bool(recipe.editing))
    model = new_model(blueprint, recipe.seed, run.places.models)
    learner = Learner(model, batches.stream.size, settings.batch_size)
    inputs = pretraining_inputs([source.corpus.store for source in sources], screen)
    return run.job(
        learner, batches, Learner.losses, settings, inputs, _counter(recipe, batches)
    ), sources


def finetuning_job(
    run: Run, recipe: FinetuneRecipe, model: DualEncoder, inputs: Any
) -> tuple[Job, list[Paired]]:
    arm, settings, seed = recipe.parent, recipe.dual, recipe.seed
    assert isinstance(arm, VilemRecipe) and settings and seed is not None
    source = _paired(run, arm, model.blueprint.model, recipe.store, recipe.settings.train_splits)
    batches = VilemBatches([source], arm.editing, settings.batch_size, seed, settings.augment)
    learner = Learner(model, batches.stream.size, settings.batch_size, finetuning=True)
    return run.job(learner, batches, Learner.losses, settings, inputs, _counter(arm, batches)), [
        source
    ]


def _fit(job: Job, sources: list[Paired], home: Path) -> dict[str, Any]:
    learner, tokenizer = job.model, sources[0].corpus.store.tokenizer
    assert isinstance(learner, Learner)
    result = fit(job, lambda path: save_dual(path, learner.trained(), tokenizer), home)
    return result | {"edits": {s.edits.folder.name: s.edits.facts for s in sources if s.edits}}


def pretrain(run: Run, recipe: VilemRecipe) -> dict[str, Any]:
    job, sources = pretraining_job(run, recipe)
    result, first = _fit(job, sources, run.folder), sources[0]
    shown = {"edits": examples.edit_examples(first.corpus, first.edits)} if first.edits else {}
    return result | {"dual": True, "examples": shown}


def _embed(run: Run, model: DualEncoder, source: Paired, numbers: np.ndarray) -> embedding.Vectors:
    store, report = source.corpus.store, run.meter.reporter("scoring")

    def counted(items: list[Any]) -> Any:
        return (report(done, len(items)) or item for done, item in enumerate(items))

    if store.facts["kind"] != "clips":
        parts = counted(list(embedding.batches(numbers)))
        return embedding.embed_images(model, map(source.squares.take, parts))
    from maskmill.data.video import frames

    clips = (frames(store.image(number), embedding.FRAMES) for number in counted(numbers.tolist()))
    size = model.blueprint.model.image.size
    return embedding.embed_clips(model, (to_squares(clip, size) for clip in clips))


def _contrasts(run: Run, model: DualEncoder, source: Paired) -> tuple[Scores, dict[str, Any]]:
    corpus = source.corpus
    numbers, place = np.unique(corpus.image_rows, return_inverse=True)
    images = _embed(run, model, source, numbers)[place.reshape(-1, 2)]
    texts = embedding.embed_texts(model, *corpus.texts(np.arange(len(corpus))))
    scores = (images * texts[:, None]).sum(axis=2)
    return contrast_rows(scores), {"contrasts": examples.contrast_examples(corpus, scores)}


def _score(
    run: Run, recipe: FinetuneRecipe, model: DualEncoder, source: Paired, split: str
) -> tuple[Scores, dict[str, Any]]:
    """The scores, and the examples for the figures."""
    corpus, kind = source.corpus, recipe.store.source.kind
    if kind == "contrasts":
        return _contrasts(run, model, source)
    gallery = Gallery(corpus, run.scratch, recipe.settings.captions_per_image)
    texts = embedding.embed_texts(model, *corpus.texts(gallery.captions))
    scores = DualScores(_embed(run, model, source, gallery.images), texts)
    ranks = retrieval_ranks(scores.blocks, gallery.image_of)
    if kind == "clips":
        return clip_rows(ranks, gallery.image_of), {}
    scores.save(run.folder, split)
    rows = dual_rows(ranks, gallery.image_of)
    rows += detection_scores(model, source) if source.edits else []
    return rows, {"retrieval": examples.retrieval_examples(corpus, gallery, scores)}


def finetune(run: Run, recipe: FinetuneRecipe) -> dict[str, Any]:
    arm, store = recipe.parent, Store(run.places.folder(recipe.store))
    assert isinstance(arm, VilemRecipe)
    settings = replace(arm.model, image=replace(arm.model.image, size=recipe.images.size))
    scored = {s: _paired(run, arm, settings, recipe.store, (s,)) for s in recipe.settings.splits}
    path, parent_sha256 = parent_weights(recipe, run.places, store)
    model = load_dual(path)[0].at_size(recipe.images.size)
    result: dict[str, Any] = {
        "inputs": {"data": describe_data(store), "parent_sha256": parent_sha256}
    }
    if recipe.seed is not None:
        home = run.folder if run.compute.keep_finetuned_weights else run.scratch
        result = _fit(*finetuning_job(run, recipe, model, result["inputs"]), home)
        model, _ = load_dual(home / WEIGHTS_FILE)
    result |= {"scores": [], "examples": {}}
    # A gallery takes a dual encoder minutes, so one rank scores it.
    for split, source in scored.items() if hardware.rank() == 0 else ():
        with run.meter.scoring():
            rows, shown = _score(run, recipe, model.to(hardware.device(run.compute)), source, split)
        result["scores"] += [{"split": split, **row} for row in rows]
        result["examples"] = shown | result["examples"]
    hardware.barrier()
    return result
