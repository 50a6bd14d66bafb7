"""Finetuning a pretrained model on one task with one seed, and scoring it."""

import shutil
from dataclasses import replace
from pathlib import Path
from typing import Any

from maskmill.data.answers import answer_classes
from maskmill.data.corpus import Corpus
from maskmill.data.finetune_batches import FinetuneBatches
from maskmill.data.store import Store
from maskmill.errors import InputError
from maskmill.evaluation.tasks import evaluate
from maskmill.files import WEIGHTS_FILE, checksum, read_json
from maskmill.settings import ComputeSettings
from maskmill.stages.fit import describe_data, fit, open_corpus
from maskmill.study.places import RESULT_FILE, Places
from maskmill.study.progress import Reporter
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


def run(
    folder: Path, recipe: FinetuneRecipe, places: Places, compute: ComputeSettings
) -> dict[str, Any]:
    settings, store = recipe.settings, Store(places.folder(recipe.store))

    def corpus(splits: tuple[str, ...], shuffled: bool = False) -> Corpus:
        options = {"shuffled": shuffled, "text_only": settings.text_only}
        return open_corpus(places, recipe.store, splits, recipe.images, **options)

    scored = {split: corpus((split,)) for split in settings.splits}  # An empty one fails now.
    model, parent_sha256 = _open_parent(recipe, places, store)
    inputs = {"data": describe_data(store), "parent_sha256": parent_sha256}
    result: dict[str, Any] = {"inputs": inputs}
    training = None
    if recipe.seed is not None:
        training = corpus(settings.train_splits, recipe.shuffled)
        heads = replace(_heads(recipe, training), text_only=settings.text_only)
        model = with_heads(model, heads, recipe.seed, recipe.dropout)
        kind, report = recipe.store.source.kind, Reporter(folder, "training")
        batches = FinetuneBatches(training, kind, settings, recipe.seed, heads.answers)
        job = Job(folder, model, batches, finetuning_losses, settings, compute, inputs, report)
        result = fit(job, store.tokenizer)
        model, _ = load_model(folder / WEIGHTS_FILE)
    elif not (model.blueprint.heads.itm or model.blueprint.heads.rank):
        raise InputError(f"{recipe.parent.name} has no matching head. Set zero_shot to false.")

    # Shards are kept by the weights that made them, so none is ever used for other weights.
    shards = folder / "scoring" / result.get("weights_sha256", parent_sha256)[:16]
    ranks = hardware.rank(), compute.devices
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
            folder / f"predictions-{split}.json",
            ranks,
            Reporter(folder, "scoring"),
        )
    ]
    hardware.barrier()
    if hardware.rank() == 0:
        shutil.rmtree(shards.parent, ignore_errors=True)
    return result
