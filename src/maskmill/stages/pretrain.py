"""Pretraining ViLT with one masking strategy at one rate."""

from functools import partial
from pathlib import Path
from typing import Any

from maskmill.data.arrow import MappedTable
from maskmill.data.leaks import SCREEN_FILE
from maskmill.data.pmi_files import TABLE_FILE
from maskmill.data.pretrain_batches import Masking, PretrainBatches
from maskmill.files import read_json
from maskmill.settings import ComputeSettings
from maskmill.stages.fit import describe_data, fit, open_corpus
from maskmill.study.places import Places
from maskmill.study.progress import Reporter
from maskmill.study.recipes import PretrainRecipe
from maskmill.training.loop import Job
from maskmill.vilt.losses import pretraining_losses
from maskmill.vilt.model import Blueprint, Heads, Vilt
from maskmill.vilt.vit import load_vit


def run(
    folder: Path, recipe: PretrainRecipe, places: Places, compute: ComputeSettings
) -> dict[str, Any]:
    settings, groups = recipe.settings, places.folder(recipe.pmi) if recipe.pmi else None
    screen = places.folder(recipe.screen) if recipe.screen else None
    corpora = [
        open_corpus(
            places,
            store,
            store.source.train_splits,
            recipe.images,
            groups=groups,
            shuffled=recipe.shuffled,
            screen=screen,
        )
        for store in recipe.stores
    ]
    masking = Masking(recipe.strategy, recipe.rate, recipe.matched)
    batches = PretrainBatches(corpora, masking, settings, recipe.seed)

    tokenizer = corpora[0].store.tokenizer
    predicted = batches.corpus_tokens() if settings.mlm_vocabulary == "corpus" else ()
    blueprint = Blueprint(
        recipe.model,
        recipe.images,
        recipe.stores[0].text,
        tokenizer.size,
        corpora[0].patch_width,
        Heads(mlm=True, mlm_tokens=predicted, itm=True),
    )
    model = Vilt(blueprint).initialise(recipe.seed)
    if recipe.model.init:
        load_vit(model, places.models / recipe.model.init)

    losses = partial(pretraining_losses, alignment_weight=settings.alignment_weight)
    inputs = {"data": describe_data(*(corpus.store for corpus in corpora))}
    if screen:
        inputs["screen"] = {screen.name: read_json(screen / SCREEN_FILE, "screen")["stores"]}
    report = Reporter(folder, "training")
    result = fit(Job(folder, model, batches, losses, settings, compute, inputs, report), tokenizer)
    if groups:
        facts = MappedTable(groups / TABLE_FILE, "pmi").facts
        result["pmi"] = {"coverage": facts["coverage"], "caveat": facts["caveat"]}
    return result
