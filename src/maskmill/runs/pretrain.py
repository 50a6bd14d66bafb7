"""Pretraining one model: any family, with any objectives and any masking strategy."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from maskmill.core import distributed
from maskmill.core.errors import InputError
from maskmill.core.files import WEIGHTS_FILE, checksum, read_json, weights_file
from maskmill.core.plugin_inputs import only_named_files
from maskmill.core.plugins import Plugin
from maskmill.core.result import ImageUse, RunInputs, RunResult
from maskmill.core.settings import CorruptionSettings
from maskmill.data.store.arrow import MappedTable
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.leaks import SCREEN_FILE
from maskmill.data.store.reading import Store
from maskmill.data.text.pmi_files import TABLE_FILE
from maskmill.masking.corpus import CorpusCounts
from maskmill.masking.strategies import NO_MLM
from maskmill.models.adapter import build_model, for_training
from maskmill.models.api import Family, Heads, Setup
from maskmill.models.base import Model
from maskmill.models.families import load_family
from maskmill.models.weights import load_model, save_model
from maskmill.objectives.building import build_objectives
from maskmill.objectives.registry import needs_of
from maskmill.runs.attempt import Attempt, stored_plugins
from maskmill.runs.fit import describe_data, describe_edits, fit, folder_of, priced
from maskmill.scoring.examples import edit_examples
from maskmill.scoring.image_use import masked_accuracy
from maskmill.study.recipes.caches import EditsRecipe, StoreRecipe
from maskmill.study.recipes.runs import Pretraining
from maskmill.training import hardware
from maskmill.training.batches import Batches
from maskmill.training.corruption import Masking
from maskmill.training.job import Job
from maskmill.training.learner import Learner

# Every model is also probed under these same masks, so that models can be compared.
_COMMON_MASKING = Masking("uniform", 0.15)


def _require_no_mask_token(recipe: Pretraining) -> None:
    """Refuse the settings that a tokenizer without a mask token cannot carry out."""
    has_mlm = "mlm" in recipe.weights and recipe.strategy != NO_MLM
    if has_mlm or recipe.settings.corruption != CorruptionSettings():
        raise InputError(
            f"text.tokenizer: {recipe.stores[0].text.tokenizer} has no mask token, so the selected "
            "tokens can only be dropped, for `masked_inputs`. Use another tokenizer, or do without "
            "`mlm`, `pretrain.corruption` and an _edited arm."
        )


class Pretrainer:
    """Carries out a pretraining recipe. Creating it opens the training corpora.

    stand_ins: made-up corpora in their place, with which planning builds the job.
    """

    def __init__(
        self, attempt: Attempt, recipe: Pretraining, stand_ins: Sequence[Corpus] = ()
    ) -> None:
        self._attempt = attempt
        self._recipe = recipe
        self._paths = attempt.paths
        self._plugins = stored_plugins(recipe, attempt.folder)
        self._source: str | Plugin = self._plugins.get(recipe.family_name, recipe.family_name)
        self._family: Family = load_family(self._source)
        self._screen = None if stand_ins else folder_of(self._paths, recipe.screen)
        self._corpora = stand_ins or [self._training_corpus(store) for store in recipe.stores]
        self._tokenizer = self._corpora[0].store.tokenizer
        if self._tokenizer.mask_id is None:
            _require_no_mask_token(recipe)
        self._counts = None
        if recipe.settings.mlm_vocabulary == "corpus" or "corpus" in recipe.keywords:
            blocks = (block for corpus in self._corpora for block in corpus.token_blocks())
            self._counts = CorpusCounts.of(blocks, self._tokenizer.size)

    def _corpus(
        self,
        store: StoreRecipe,
        splits: tuple[str, ...],
        screen: Path | None = None,
        shuffled: bool = False,
    ) -> Corpus:
        recipe = self._recipe
        paths = self._paths
        images = self._recipe.images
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
        recipe = self._recipe
        strategy = "uniform" if recipe.strategy == NO_MLM else recipe.strategy  # Its rate is 0.
        if strategy is None:
            return None
        return Masking(
            self._plugins.get(strategy, strategy),
            recipe.rate,
            recipe.matched,
            recipe.settings.final_rate,
            recipe.keywords,
            recipe.strategy_options or {},
            self._counts,
        )

    def _heads(self) -> Heads:
        """Return the heads that the recipe's objectives need."""
        weights = self._recipe.weights
        mlm_tokens: tuple[int, ...] = ()  # Empty stands for the whole vocabulary.
        if self._counts and self._recipe.settings.mlm_vocabulary == "corpus":
            mlm_tokens = tuple(np.flatnonzero(self._counts.token_counts).tolist())
        needed = {
            ability for name in weights for ability in needs_of(name, self._plugins).abilities
        }
        embeds = "embed" in needed or "fuse" not in self._family.abilities
        return Heads("mlm" in weights, mlm_tokens, "itm" in weights, embed=embeds)

    def job(self, pretrained: bool = True) -> Job:
        """Build the model, its objectives and its batches, and return the job that trains them.

        If `pretrained` is False, the parts that would load pretrained weights stay random.
        """
        recipe = self._recipe
        attempt = self._attempt
        weights = recipe.weights
        heads = self._heads()
        settings = recipe.settings
        setup = Setup(
            recipe.model_settings(self._family),
            self._tokenizer.size,
            self._corpora[0].patch_width,
            recipe.stores[0].text,
            recipe.images,
            heads,
            tuple(weights),
            recipe.seed,
            self._paths.models if pretrained else None,
        )
        model = build_model(self._source, setup)
        objectives = build_objectives(
            weights,
            self._family,
            self._plugins,
            model,
            setup.vocabulary,
            recipe.seed,
            mlm_image=settings.mlm_image,
            mask_id=self._tokenizer.mask_id,
        )
        batches = Batches(
            self._corpora,
            objectives,
            settings,
            recipe.seed,
            self._masking(),
            recipe.editing,
            self._plugins.get(settings.image_masking.strategy) if settings.image_masking else None,
            recipe.caps_embedded,
        )
        inputs = RunInputs(data=describe_data(*(corpus.store for corpus in self._corpora)))
        screen = self._screen
        if screen:
            inputs["screen"] = {screen.name: read_json(screen / SCREEN_FILE, "screen")["stores"]}
        trainable = for_training(model, self._family, batches.stream.size, settings.batch_size)

        def keep_snapshot(step: int) -> None:
            if step in recipe.snapshots:
                save_model(attempt.folder / weights_file(step), trainable, self._tokenizer)

        return Job(
            attempt.folder,
            attempt.scratch,
            Learner(trainable, objectives, weights),
            batches,
            settings,
            attempt.compute,
            inputs,
            attempt.training_reporter(),
            self._family.schedule,
            keep_snapshot,
            is_custom=bool(recipe.objectives),
        )

    def _trained_model(self) -> Model:
        path = self._attempt.folder / WEIGHTS_FILE
        model = load_model(path, self._plugins.get(self._recipe.family_name))[0]
        return model.to(hardware.device(self._attempt.compute))

    def _image_use(self, steps: int) -> list[ImageUse]:
        """Measure how much the trained model uses the image to predict masked tokens.

        The probe runs on the first development split among the corpora, and never on a test split.
        """
        recipe = self._recipe
        masking = self._masking()
        if masking is None or "mlm" not in recipe.weights or recipe.strategy == NO_MLM:
            return []
        if "fuse" not in self._family.abilities:
            return []
        for store, training in zip(recipe.stores, self._corpora, strict=True):
            for split in ("dev", "val"):
                if training.store.facts["texts"].get(split):
                    return self._probe_image_use(store, split, masking, steps)
        return []

    def _probe_image_use(
        self, store: StoreRecipe, split: str, own_masking: Masking, steps: int
    ) -> list[ImageUse]:
        """Probe the saved weights under the run's own masks, and under the common ones."""
        corpus = self._corpus(store, (split,))
        model = self._trained_model()
        probes = []
        for name, masking in (("own", own_masking), ("common", _COMMON_MASKING)):
            accuracies = masked_accuracy(model, corpus, masking, steps)
            if accuracies:
                true_image, other_image, tokens = accuracies
                probes.append(
                    ImageUse(
                        masks=name,
                        split=f"{store.label} {split}",
                        true_image=true_image,
                        other_image=other_image,
                        tokens=tokens,
                    )
                )
        return probes

    def run(self) -> RunResult:
        """Pretrain, and return the content of result.json. Only rank 0's is complete."""
        with only_named_files(self._plugins.values(), self._paths.models):
            return self._run()

    def _run(self) -> RunResult:
        recipe = self._recipe
        attempt = self._attempt
        job = priced(self.job, attempt.scratch, recipe.settings.flops)
        late = [step for step in recipe.snapshots if step > job.steps]
        if late:
            raise InputError(
                f"pretrain.snapshots: pretraining ends at step {job.steps}, before {late[0]}. "
                "Remove that step."
            )
        # A strategy that looks at the model may select nothing until that has learned something.
        needs_training = "model" in recipe.keywords
        if not needs_training:
            job.batches.check_own_strategy(job.learner.model)
        job.batches.check_own_image_strategy()
        result = fit(job, attempt.folder)
        if needs_training:
            job.batches.check_own_strategy(self._trained_model())
        steps = job.steps
        corpus = self._corpora[0]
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
        if recipe.editing:
            result["dual"] = True
            result["examples"] = {}
            if corpus.edits:
                result["examples"]["edits"] = edit_examples(corpus, corpus.edits)
        with attempt.meter.scoring():
            result["image_use"] = self._image_use(steps)
        return result
