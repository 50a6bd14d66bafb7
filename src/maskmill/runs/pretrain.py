"""Pretraining one model: any family, with any objectives and any masking strategy."""

from pathlib import Path

import numpy as np

from maskmill import distributed
from maskmill.data.store.arrow import MappedTable
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.leaks import SCREEN_FILE
from maskmill.data.store.reading import Store
from maskmill.data.text.pmi_files import TABLE_FILE
from maskmill.errors import InputError
from maskmill.files import WEIGHTS_FILE, checksum, read_json, weights_file
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.strategies import NO_MLM
from maskmill.models.adapter import build_model
from maskmill.models.api import Family, Heads, Setup
from maskmill.models.families import load_family
from maskmill.models.weights import load_model, save_model
from maskmill.objectives.building import build_objective
from maskmill.objectives.registry import needs_of
from maskmill.planning.recipes import EditsRecipe, Pretraining, StoreRecipe
from maskmill.plugins import Plugin
from maskmill.runs.attempt import Attempt, stored_plugins
from maskmill.runs.fit import describe_data, describe_edits, fit, folder_of
from maskmill.runs.result import ImageUse, Inputs, RunResult
from maskmill.scoring.examples import edit_examples
from maskmill.scoring.image_use import masked_accuracy
from maskmill.training import hardware
from maskmill.training.batches import Batches, BatchOptions
from maskmill.training.corruption import Corruption, Masking
from maskmill.training.job import Job
from maskmill.training.learner import Learner

# Every model is also probed under these same masks, so that models can be compared.
_COMMON_MASKING = Masking("uniform", 0.15)


class Pretrainer:
    def __init__(self, attempt: Attempt, recipe: Pretraining) -> None:
        self._attempt, self._recipe, self._paths = attempt, recipe, attempt.paths
        self._plugins = stored_plugins(recipe, attempt.folder)
        self._source: str | Plugin = self._plugins.get(recipe.family_name, recipe.family_name)
        self._family: Family = load_family(self._source)
        self._screen = folder_of(self._paths, recipe.screen)
        self._corpora = [self._training_corpus(store) for store in recipe.stores]
        self._tokenizer = self._corpora[0].store.tokenizer
        self._counts = None
        if recipe.feeding.corpus_vocabulary or "corpus" in recipe.keywords:
            blocks = (block for corpus in self._corpora for block in corpus.token_blocks())
            self._counts = CorpusCounts.of(blocks, self._tokenizer.size)

    def _corpus(
        self,
        store: StoreRecipe,
        splits: tuple[str, ...],
        screen: Path | None = None,
        shuffled: bool = False,
    ) -> Corpus:
        recipe, paths, images = self._recipe, self._paths, self._recipe.image_settings
        return Corpus(
            Store(paths.folder(store)),
            splits,
            images,
            features=folder_of(paths, recipe.cached_images(store, images)),
            groups=folder_of(paths, recipe.pmi),
            shuffled=shuffled,
            screen=screen,
            edits=paths.folder(EditsRecipe(store, recipe.editor)) if recipe.editor else None,
            form=self._family.image_form,
        )

    def _training_corpus(self, store: StoreRecipe) -> Corpus:
        return self._corpus(store, store.source.train_splits, self._screen, self._recipe.shuffled)

    def _masking(self) -> Masking | None:
        recipe, strategy = self._recipe, self._recipe.feeding.strategy
        if strategy is None:
            return None
        return Masking(
            self._plugins.get(strategy, strategy),
            recipe.rate,
            recipe.matched,
            recipe.feeding.final_rate,
            recipe.keywords,
            recipe.strategy_options or {},
            self._counts,
        )

    def _heads(self) -> Heads:
        weights, predicted = self._recipe.weights, tuple[int, ...]()
        if self._counts and self._recipe.feeding.corpus_vocabulary:
            predicted = tuple(np.flatnonzero(self._counts.token_counts).tolist())
        abilities = {a for name in weights for a in needs_of(name, self._plugins).abilities}
        embeds = "embed" in abilities or "fuse" not in self._family.abilities
        return Heads("mlm" in weights, predicted, "itm" in weights, embed=embeds)

    def job(self, pretrained: bool = True) -> Job:
        """Without `pretrained`, the model's pretrained parts stay random."""
        recipe, attempt, feeding = self._recipe, self._attempt, self._recipe.feeding
        weights, heads, settings = recipe.weights, self._heads(), recipe.settings
        setup = Setup(
            recipe.model_settings(self._family),
            self._tokenizer.size,
            self._corpora[0].patch_width,
            recipe.stores[0].text,
            recipe.image_settings,
            heads,
            tuple(weights),
            recipe.seed,
            self._paths.models if pretrained else None,
        )
        model = build_model(self._source, setup)
        given = {
            "width": model.width,
            "vocabulary": setup.vocabulary,
            "mlm_image": feeding.mlm_image,
        }
        objectives = {
            name: build_objective(name, self._family, self._plugins, given, recipe.seed)
            for name in weights
        }
        options = BatchOptions(
            Corruption(self._masking(), feeding.shares, feeding.editing),
            heads.embed,
            feeding.augment,
            feeding.max_patches,
            feeding.neighbour_negatives,
        )
        batches = Batches(self._corpora, objectives, settings, recipe.seed, options)
        inputs = Inputs(data=describe_data(*(corpus.store for corpus in self._corpora)))
        if screen := self._screen:
            inputs["screen"] = {screen.name: read_json(screen / SCREEN_FILE, "screen")["stores"]}
        trained = model.for_training(batches.stream.size, settings.batch_size, finetuning=False)

        def keep_snapshot(step: int) -> None:
            if step in recipe.snapshots:
                save_model(attempt.folder / weights_file(step), trained, self._tokenizer)

        return Job(
            attempt.folder,
            attempt.scratch,
            Learner(trained, objectives, weights),
            batches,
            settings,
            attempt.compute,
            inputs,
            attempt.training_reporter(),
            self._family.schedule,
            keep_snapshot,
            is_custom=bool(recipe.objectives),
        )

    def _image_use(self, steps: int) -> list[ImageUse]:
        """Probe on the first development split among the corpora, and never on a test split."""
        recipe, masking = self._recipe, self._masking()
        if masking is None or "mlm" not in recipe.weights or recipe.strategy == NO_MLM:
            return []
        for store, trained in zip(recipe.stores, self._corpora, strict=True):
            if split := next(
                (s for s in ("dev", "val") if trained.store.facts["texts"].get(s)), None
            ):
                corpus, path = self._corpus(store, (split,)), self._attempt.folder / WEIGHTS_FILE
                model = load_model(path, self._plugins.get(recipe.family_name))[0]
                model.to(hardware.device(self._attempt.compute))
                return [
                    ImageUse(
                        masks=name,
                        split=f"{store.label} {split}",
                        true_image=found[0],
                        other_image=found[1],
                        tokens=found[2],
                    )
                    for name, probe in (("own", masking), ("common", _COMMON_MASKING))
                    if (found := masked_accuracy(model, corpus, probe, steps))
                ]
        return []

    def run(self) -> RunResult:
        recipe, attempt, job = self._recipe, self._attempt, self.job()
        if late := [step for step in recipe.snapshots if step > job.steps]:
            raise InputError(
                f"pretrain.snapshots: pretraining ends at step {job.steps}, before {late[0]}. "
                "Remove that step."
            )
        result, steps, first = fit(job, attempt.folder), job.steps, self._corpora[0]
        del job
        if distributed.rank():
            return result
        result["edits"] = describe_edits(self._corpora)
        if recipe.snapshots:
            paths = {str(step): attempt.folder / weights_file(step) for step in recipe.snapshots}
            result["snapshots"] = {step: checksum(path) for step, path in paths.items()}
        if recipe.pmi:
            facts = MappedTable(self._paths.folder(recipe.pmi) / TABLE_FILE, "pmi").facts
            result["pmi"] = {"coverage": facts["coverage"], "caveat": facts["caveat"]}
        if recipe.feeding.shares is None:
            result["dual"] = True
            result["examples"] = {"edits": edit_examples(first, first.edits)} if first.edits else {}
        with attempt.meter.scoring():
            result["image_use"] = self._image_use(steps)
        return result
