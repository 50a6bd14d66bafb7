"""Finetuning a pretrained model on one task with one seed, and scoring it."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from maskmill.data.answers import answer_classes
from maskmill.data.corpus import Corpus
from maskmill.data.finetune_batches import FinetuneBatches
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.evaluation.contrasts import joint_contrasts
from maskmill.evaluation.tasks import contrast_rows, evaluate
from maskmill.files import WEIGHTS_FILE
from maskmill.stages.examples import contrast_examples
from maskmill.stages.fit import Run, describe_data, fit, open_corpus, parent_weights
from maskmill.stages.rerank import rerank
from maskmill.study.places import Places
from maskmill.study.recipes import FinetuneRecipe
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.vilt.losses import finetuning_flops, finetuning_losses
from maskmill.vilt.model import Heads, Vilt
from maskmill.vilt.weights import load_model, save_model, with_heads


def _open_parent(recipe: FinetuneRecipe, places: Places, store: Store) -> tuple[Vilt, str]:
    path, expected = parent_weights(recipe, places, store)
    model, tokenizer = load_model(path)
    if tokenizer.pieces(range(tokenizer.size)) != store.tokenizer.pieces(
        range(store.tokenizer.size)
    ):
        raise InputError(
            f"{path.parent}: has another vocabulary than the study. Change text.tokenizer."
        )
    return model, expected


def _heads(recipe: FinetuneRecipe, training: Corpus) -> Heads:
    source = recipe.store.source
    if source.kind == "captions":
        return Heads(rank=True)
    if source.kind == "statements":
        return Heads(statement_images=source.pictures)
    least = recipe.settings.min_answer_count
    if not (answers := answer_classes(filter(None, training.each("consensus")), least)):
        raise InputError(
            f"{recipe.store.label}: no answer occurs {least} times in the training splits. "
            "Lower this task's min_answer_count."
        )
    return Heads(answers=answers)


def corpus_of(run: Run, recipe: FinetuneRecipe, splits: tuple[str, ...], **options: Any) -> Corpus:
    text_only = recipe.settings.text_only
    return open_corpus(
        run.places, recipe.store, splits, recipe.images, text_only=text_only, **options
    )


def job_of(run: Run, recipe: FinetuneRecipe, parent: Vilt, inputs: Any) -> tuple[Job, Corpus]:
    """The job, and the corpus that it trains on."""
    assert recipe.seed is not None
    settings = recipe.settings
    training = corpus_of(run, recipe, settings.train_splits, shuffled=recipe.shuffled)
    heads = replace(_heads(recipe, training), text_only=settings.text_only)
    model = with_heads(parent, heads, recipe.seed, recipe.dropout)
    kind = recipe.store.source.kind
    batches = FinetuneBatches(training, kind, settings, recipe.seed, heads.answers)
    return run.job(model, batches, finetuning_losses, settings, inputs, finetuning_flops), training


def _score(
    run: Run,
    recipe: FinetuneRecipe,
    model: Vilt,
    scored: dict[str, Corpus],
    training: Corpus | None,
    shards: Path,
) -> dict[str, Any]:
    result: dict[str, Any] = {"scores": []}
    for split, examples in scored.items():
        if recipe.store.source.kind == "contrasts":
            rows = contrast_rows(pairs := joint_contrasts(model, examples))
            result.setdefault("examples", {"contrasts": contrast_examples(examples, pairs)})
        elif recipe.rerank:
            rows, methods = rerank(run, recipe, model, examples, split, shards / split)
            result["methods"] = result.get("methods", []) + methods
        else:
            rows = evaluate(
                model,
                examples,
                training,
                recipe.settings.captions_per_image,
                shards / split,
                run.folder / f"predictions-{split}.json",
                (hardware.rank(), run.compute.devices),
                run.meter.reporter("scoring"),
            )
        result["scores"] += [{"split": split, **row} for row in rows]
    return result


def run(run: Run, recipe: FinetuneRecipe) -> dict[str, Any]:
    settings, store, compute = recipe.settings, Store(run.places.folder(recipe.store)), run.compute
    scored = {s: corpus_of(run, recipe, (s,)) for s in settings.splits}  # An empty one fails now.
    model, parent_sha256 = _open_parent(recipe, run.places, store)
    inputs = {"data": describe_data(store), "parent_sha256": parent_sha256}
    result: dict[str, Any] = {"inputs": inputs}
    training = None
    if recipe.seed is not None:
        job, training = job_of(run, recipe, model, inputs)
        home = run.folder if compute.keep_finetuned_weights else run.scratch
        result = fit(job, partial(save_model, model=job.model, tokenizer=store.tokenizer), home)
        model, _ = load_model(home / WEIGHTS_FILE)
    elif not (model.blueprint.heads.itm or model.blueprint.heads.rank):
        raise InputError(f"{recipe.parent.name} has no matching head. Set zero_shot to false.")

    # Shards are kept by the weights that made them, so none is ever used for other weights.
    shards = run.scratch / "scoring" / result.get("weights_sha256", parent_sha256)[:16]
    model.to(hardware.device(compute))
    with run.meter.scoring():
        result |= _score(run, recipe, model, scored, training, shards)
    hardware.barrier()  # The leader is about to remove the shards.
    return result
