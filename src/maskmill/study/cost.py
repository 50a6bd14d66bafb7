"""What a study costs in arithmetic, device time and disk."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from maskmill.errors import InputError, suggest
from maskmill.settings import GPUS
from maskmill.study import vilem_cost
from maskmill.study.flops import block_flops
from maskmill.study.plan import Plan
from maskmill.study.recipes import FinetuneRecipe, PretrainRecipe, Recipe, StoreRecipe, VilemRecipe
from maskmill.study.schema import Study
from maskmill.study.sizes import Size, size_of

TRAINING_SHARE, SCORING_SHARE = 0.4, 0.7  # of the peak; assumed
_BERT_VOCABULARY, _SCENE_VOCABULARY = 30_522, 100
_BYTES_PER_EDITABLE_WORD = 132


@dataclass(frozen=True)
class Work:
    """One run's. An item is a training example; a pass is one text with one image, scored."""

    items: float
    training_flop: float
    passes: float
    scoring_flop: float


Timer = Callable[[Any, Work], float]  # (recipe, its work) -> device-seconds


def by_data_sheet(gpu: str) -> Timer:
    if gpu not in GPUS:
        raise InputError(f"--gpu {gpu}: not known. {suggest(gpu, GPUS)} Or use --calibrate.")
    training, scoring = GPUS[gpu][0] * TRAINING_SHARE, GPUS[gpu][1] * SCORING_SHARE
    return lambda _, work: (work.training_flop / training + work.scoring_flop / scoring) / 1e12


class Cost:
    """counting: read a user's unprepared table to count it."""

    def __init__(self, plan: Plan, counting: bool = True, study: Study | None = None) -> None:
        study = study or plan.study
        self.plan, self._model, self._images = plan, study.model, study.images
        self._counting, self._by_study = counting, {id(study): self}
        scenes = study.text.tokenizer == "scenes"
        self._vocabulary = _SCENE_VOCABULARY if scenes else _BERT_VOCABULARY
        self._size_named = cache(self._measure)

    def of(self, run: Recipe) -> "Cost":
        """At the sizes of this run's variant."""
        if id(study := self.plan.study_of(run)) not in self._by_study:
            self._by_study[id(study)] = Cost(self.plan, self._counting, study)
        return self._by_study[id(study)]

    def _measure(self, name: str) -> Size:
        data = self.plan.data.sets[name]
        folder = self.plan.places.folder(data.store)
        return size_of(data, folder, self._images, self._counting)

    def size(self, store: StoreRecipe) -> Size:
        return self._size_named(self.plan.data.of(store).name)

    def forward(self, tokens: float) -> float:
        return self._model.layers * block_flops(self._model, tokens)

    def _embedding(self, patches: float) -> float:
        return 2 * patches * 3 * self._images.patch**2 * self._model.width

    def work(self, run: Recipe) -> Work:
        if isinstance(run, PretrainRecipe):
            return self._pretraining(run)
        if isinstance(run, VilemRecipe):
            return self._dual(run, run, [(s, s.source.train_splits) for s in run.stores])
        assert isinstance(run, FinetuneRecipe)
        if isinstance(run.parent, VilemRecipe):
            return self._dual(run, run.parent, [(run.store, run.settings.train_splits)])
        settings, size, source = run.settings, self.size(run.store), run.store.source
        patches = 0 if settings.text_only else size.patches
        each, embedding = self.forward(size.tokens + patches + 1), self._embedding(patches)
        items, passes = 0, size.texts(settings.splits) * source.pictures
        if run.seed is not None:
            items = settings.total_steps(size.texts(settings.train_splits)) * settings.batch_size
        per_item = source.pictures * (each + embedding)
        if source.kind == "captions":
            per_item, most = per_item + settings.negatives * each, settings.captions_per_image
            galleries = [size.splits.get(split, (0, 0)) for split in settings.splits]
            passes = sum(n * min(texts, n * (most or texts)) for n, texts in galleries)
            if run.rerank and not run.rerank.compare:
                queries = sum(n + min(texts, n * (most or texts)) for n, texts in galleries)
                passes = min(passes, run.rerank.k * queries)
        return Work(items, 3 * items * per_item, passes, passes * each)

    def _dual(self, run: Any, arm: VilemRecipe, data: list[tuple[StoreRecipe, Any]]) -> Work:
        """Here a pass is one image or frame, embedded with its texts."""
        scored = isinstance(run, FinetuneRecipe)
        sizes = [(self.size(store), self.size(store).texts(splits)) for store, splits in data]
        texts, side = sum(n for _, n in sizes), run.images.size if scored else arm.model.image.size
        tokens = sum(size.tokens * n for size, n in sizes) / texts if texts else sizes[0][0].tokens
        flops = vilem_cost.Flops(arm, side, tokens, self._vocabulary)
        settings = run.dual if scored else run.settings
        items = settings.total_steps(texts) * settings.batch_size if settings else 0
        splits, size = run.settings.splits if scored else (), sizes[0][0]
        passes = size.images(splits) * (8 if data[0][0].source.kind == "clips" else 1)
        scoring = passes * flops.image + size.texts(splits) * flops.text
        return Work(items, items * flops.training(texts), passes, scoring)

    def _pretraining(self, run: PretrainRecipe) -> Work:
        sizes = [(self.size(s), self.size(s).texts(s.source.train_splits)) for s in run.stores]
        texts, settings, width = sum(n for _, n in sizes), run.settings, self._model.width
        tokens = sum(size.tokens * n for size, n in sizes) / max(1, texts)
        patches = sum(size.patches * n for size, n in sizes) / max(1, texts)
        head = run.rate * (tokens - 2) * 2 * width * (width + self._vocabulary)
        matching = self.forward(tokens + min(patches, settings.max_patches) + 1)
        masked = matching if settings.mlm_image else self.forward(tokens + 1)
        both_passes = matching + masked * bool(run.rate or settings.final_rate)
        items = settings.total_steps(texts) * settings.batch_size
        # Half of the captions are also shown with a wrong image.
        return Work(items, 3 * items * (both_passes + head + 1.5 * self._embedding(patches)), 0, 0)

    @property
    def weight_bytes(self) -> float:
        width, ratio = self._model.width, self._model.mlp_ratio
        blocks = self._model.layers * (4 + 2 * ratio) * width**2
        return 4 * (blocks + self._vocabulary * width + self._embedding(1) / 2 + 2 * width**2)

    def lasting_bytes(self, run: Recipe) -> float:
        """What a run leaves in the results."""
        if isinstance(arm := getattr(run, "parent", run), VilemRecipe):
            kept = arm is run or (
                bool(getattr(run, "dual", None)) and self.plan.site.keep_finetuned_weights
            )
            return 1e7 + kept * 4 * vilem_cost.parameters(arm, self._vocabulary)
        if isinstance(run, FinetuneRecipe):
            kept = run.seed is not None and self.plan.site.keep_finetuned_weights
            return 1e6 + kept * self.weight_bytes
        return 5e6 + self.weight_bytes + 4 * self._vocabulary * self._model.width

    def store_bytes(self, store: StoreRecipe) -> float:
        size = self.size(store)
        return size.image_bytes + size.texts(store.source.splits) * (
            7 * store.text.max_tokens + 120
        )

    @property
    def checkpoint_bytes(self) -> float:
        """Of one unfinished run: two checkpoints, each with AdamW's two moments."""
        duals = (run for run in self.plan.runs if isinstance(run, VilemRecipe))
        with_momentum = [32 * vilem_cost.parameters(run, self._vocabulary) for run in duals]
        return max(
            [6 * (self.weight_bytes + 4 * self._vocabulary * self._model.width), *with_momentum]
        )

    def edits_bytes(self, store: StoreRecipe) -> float:
        size = self.size(store)
        return size.texts(store.source.splits) * (size.tokens - 2) * _BYTES_PER_EDITABLE_WORD

    def stages(self, timer: Timer) -> list[dict[str, Any]]:
        """A row per stage, each with its total and what is left."""
        plan = self.plan
        rows: dict[str, dict[str, Any]] = {}
        for run in plan.runs:
            work, left = self.of(run).work(run), not plan.done(run)
            stage = plan.task_of(run)
            costs = {
                "runs": 1,
                "eflop": (work.training_flop + work.scoring_flop) / 1e18,
                "gpu_hours": timer(run, work) / 3600,
                "disk_gb": self.of(run).lasting_bytes(run) / 1e9,
            }
            row = rows.setdefault(stage, {"stage": stage})
            for key, value in costs.items():
                row[key] = row.get(key, 0) + value
                row[f"{key}_left"] = row.get(f"{key}_left", 0) + left * value
        return list(rows.values())
