"""Pretraining ViLT with one masking strategy at one rate."""

from functools import partial
from typing import Any

from maskmill.data.arrow import MappedTable
from maskmill.data.editing.cache import EDITS_FILE, Edits
from maskmill.data.pmi_files import TABLE_FILE
from maskmill.data.pretrain_batches import Masking, PretrainBatches
from maskmill.data.store import Store
from maskmill.evaluation.image_use import masked_accuracy
from maskmill.files import WEIGHTS_FILE, read_json
from maskmill.masking.own import OwnStrategy
from maskmill.masking.strategies import NO_MLM
from maskmill.stages.fit import Run, fit, open_corpus, pretraining_inputs
from maskmill.study.datasets import WHEREABOUTS_FILE
from maskmill.study.recipes import PretrainRecipe
from maskmill.training import hardware
from maskmill.training.job import Job
from maskmill.vilt.losses import pretraining_flops, pretraining_losses
from maskmill.vilt.model import Blueprint, Heads, Vilt
from maskmill.vilt.vit import load_vit
from maskmill.vilt.weights import load_model, save_model

# Every model is also probed under these same masks, so that models can be compared.
_COMMON_MASKING = Masking("uniform", 0.15)


def _own_strategy(run: Run, recipe: PretrainRecipe) -> OwnStrategy | None:
    if not recipe.code:
        return None
    file = read_json(run.folder / WHEREABOUTS_FILE, "manifest")["paths"]["module"]
    return OwnStrategy(recipe.strategy, recipe.code, file)


def _masking(recipe: PretrainRecipe, own: OwnStrategy | None) -> Masking:
    named = "uniform" if recipe.strategy == NO_MLM else recipe.strategy
    return Masking(own or named, recipe.rate, recipe.matched)


def job_of(run: Run, recipe: PretrainRecipe, own: OwnStrategy | None = None) -> Job:
    places, settings = run.places, recipe.settings
    groups, screen = (places.folder(part) if part else None for part in (recipe.pmi, recipe.screen))
    options = {"groups": groups, "shuffled": recipe.shuffled, "screen": screen}
    corpora = [
        open_corpus(places, store, store.source.train_splits, recipe.images, **options)
        for store in recipe.stores
    ]
    edits = [Edits(places.folder(e), c.store) for e, c in zip(recipe.edits, corpora, strict=False)]
    batches = PretrainBatches(corpora, _masking(recipe, own), settings, recipe.seed, edits)

    predicted = batches.corpus_tokens() if settings.mlm_vocabulary == "corpus" else ()
    blueprint = Blueprint(
        recipe.model,
        recipe.images,
        recipe.stores[0].text,
        corpora[0].store.tokenizer.size,
        corpora[0].patch_width,
        Heads(mlm=True, mlm_tokens=predicted, itm=True),
    )
    model = Vilt(blueprint).initialise(recipe.seed)
    if recipe.model.init:
        load_vit(model, places.models / recipe.model.init)

    losses = partial(pretraining_losses, alignment_weight=settings.alignment_weight)
    inputs = pretraining_inputs([corpus.store for corpus in corpora], screen)
    return run.job(model, batches, losses, settings, inputs, pretraining_flops)


def _image_use(run: Run, recipe: PretrainRecipe, own: Masking) -> list[dict[str, Any]]:
    """On the first development split among the corpora. A test split is never used for this."""
    places = run.places
    for store in recipe.stores:
        counts = Store(places.folder(store)).facts["texts"]
        if split := next((s for s in ("dev", "val") if counts.get(s)), None):
            groups = places.folder(recipe.pmi) if recipe.pmi else None
            corpus = open_corpus(places, store, (split,), recipe.images, groups=groups)
            model = load_model(run.folder / WEIGHTS_FILE)[0].to(hardware.device(run.compute))
            return [
                {"masks": name, "split": f"{store.label} {split}", **found}
                for name, masking in (("own", own), ("common", _COMMON_MASKING))
                if (found := masked_accuracy(model, corpus, masking))
            ]
    return []


def run(run: Run, recipe: PretrainRecipe) -> dict[str, Any]:
    tokenizer = Store(run.places.folder(recipe.stores[0])).tokenizer
    job = job_of(run, recipe, own := _own_strategy(run, recipe))
    result = fit(job, partial(save_model, model=job.model, tokenizer=tokenizer), run.folder)
    del job
    folders = map(run.places.folder, recipe.edits)
    result["edits"] = {folder.name: read_json(folder / EDITS_FILE, "edits") for folder in folders}
    if recipe.pmi:
        facts = MappedTable(run.places.folder(recipe.pmi) / TABLE_FILE, "pmi").facts
        result["pmi"] = {"coverage": facts["coverage"], "caveat": facts["caveat"]}
    probed = hardware.rank() == 0 and recipe.strategy != NO_MLM
    with run.meter.scoring():
        found = _image_use(run, recipe, _masking(recipe, own)) if probed else []
    return result | {"image_use": found}
