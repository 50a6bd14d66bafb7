"""Finetuning a pretrained model on one task with one seed, and scoring it."""

from dataclasses import replace
from typing import Any

from maskmill.data.answers import answer_classes
from maskmill.data.corpus import Corpus
from maskmill.data.finetune_batches import FinetuneBatches
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.evaluation.tasks import evaluate
from maskmill.files import WEIGHTS_FILE, checksum, read_json
from maskmill.stages.fit import Run, describe_data, fit, open_corpus
from maskmill.study.places import RESULT_FILE, Places
from maskmill.study.recipes import FinetuneRecipe, Imported
from maskmill.training import hardware
from maskmill.training.loop import Job
from maskmill.vilt.losses import finetuning_losses
from maskmill.vilt.model import Heads, Vilt
from maskmill.vilt.weights import load_model, with_heads


def _open_parent(recipe: FinetuneRecipe, places: Places, store: Store) -> tuple[Vilt, str]:
    folder = places.folder(recipe.parent)
    result, path = read_json(folder / RESULT_FILE, "result"), folder / WEIGHTS_FILE
    expected = (
        recipe.parent.weights_sha256
        if isinstance(recipe.parent, Imported)
        else result["weights_sha256"]
    )
    if not path.exists() or checksum(path) != expected:
        raise InputError(
            f"{path}: missing, or not the weights that this run ended with. Restore the file, or "
            "move the folder away to train it again."
        )
    seen = result.get("inputs", {}).get("data", {}).get(store.folder.name)
    if seen and seen["fingerprint"] != store.facts["fingerprint"]:
        raise InputError(
            f"{store.folder}: holds other data than {folder.name} was pretrained on. Restore the "
            "data, or raise this data set's `revision` in the study, which makes new runs."
        )
    model, tokenizer = load_model(path)
    if tokenizer.pieces(range(tokenizer.size)) != store.tokenizer.pieces(
        range(store.tokenizer.size)
    ):
        raise InputError(f"{folder}: has another vocabulary than the study. Change text.tokenizer.")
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
    return run.job(model, batches, finetuning_losses, settings, inputs), training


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
        result = fit(job, store.tokenizer, home)
        model, _ = load_model(home / WEIGHTS_FILE)
    elif not (model.blueprint.heads.itm or model.blueprint.heads.rank):
        raise InputError(f"{recipe.parent.name} has no matching head. Set zero_shot to false.")

    # Shards are kept by the weights that made them, so none is ever used for other weights.
    shards = run.scratch / "scoring" / result.get("weights_sha256", parent_sha256)[:16]
    model.to(hardware.device(compute))
    result["scores"] = [
        {"split": split, **score}
        for split, examples in scored.items()
        for score in evaluate(
            model,
            examples,
            training,
            settings.captions_per_image,
            shards / split,
            run.folder / f"predictions-{split}.json",
            (hardware.rank(), compute.devices),
            run.meter.reporter("scoring"),
        )
    ]
    hardware.barrier()  # The leader is about to remove the shards.
    return result
