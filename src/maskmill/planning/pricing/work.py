"""The work of a study's runs: their examples, FLOPs, loading time and disk space."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import cast

from maskmill.core.errors import InputError
from maskmill.core.plugins import resolve
from maskmill.core.settings import DualTraining, FinetuneSettings, ImageSettings, PretrainSettings
from maskmill.data.sources.base import CHOOSING
from maskmill.models.families import load_family
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.sizes import Size, size_of
from maskmill.study.recipes.caches import StoreRecipe
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining

_CLIP_FRAMES = 8
# The milliseconds that one core takes for an image of 384 pixels, and more for RandAugment.
# docs/performance.md has their method.
_LOADING_MS = 7.7
_FAST_LOADING_MS = 3.3
_AUGMENTING_MS = 3.0
_MEASURED_SIDE = 384
_BYTES_PER_EDITABLE_WORD = 132
_OTHER_RESULT_BYTES = 1e6  # a run's curves, outcomes and logs
# This loads torch, which a dry run must not wait for.
_COUNT = "maskmill.planning.pricing.rehearsal:count"


@dataclass(frozen=True)
class Count:
    """What was counted on a run's real model and losses."""

    step_flops: float = 0
    pass_flops: float = 0
    images_per_example: float = 0  # that training loads
    weights_bytes: int = 0
    checkpoint_bytes: int = 0
    problem: str = ""  # why nothing could be counted


# A count takes a second, and plans that differ only in their seeds share theirs.
_COUNTS: dict[tuple[str, frozenset[Path]], Count] = {}


@dataclass(frozen=True)
class Work:
    """The work of one run.

    An item is a training example. A pass scores one text with one image or, for the dual scorer,
    embeds one image and its texts.
    """

    steps: int
    items: float
    training_flop: float
    passes: float
    scoring_flop: float
    kept_bytes: float  # what it leaves in the results
    checkpoint_bytes: float  # what it takes in the cache until it is finished
    loading_seconds: float  # of one core, for all its training
    may_halve: bool  # Its scoring can be in half precision.


Timer = Callable[[Run, Work], float]  # (run, its work) -> device-seconds


def _seconds_to_load(images: ImageSettings, augment: bool) -> float:
    """Return the seconds that one core takes to load an image. They scale with its pixels."""
    usual = _FAST_LOADING_MS if images.fast_resize else _LOADING_MS
    return (usual + _AUGMENTING_MS * augment) / 1000 * (images.size / _MEASURED_SIDE) ** 2


def _plain_pretraining(run: Pretraining, rate: float) -> Pretraining:
    """Return the run with uniform masking at `rate`, and without what leaves its cost the same."""
    edits_words = run.variant and run.editor
    hiding = run.settings.image_masking and replace(run.settings.image_masking, strategy="random")
    return replace(
        run,
        seed=0,
        rate=rate if run.rate else 0,
        strategy=run.strategy and "uniform",
        variant=next(iter(load_family(run.family).arms)) if edits_words else run.variant,
        matched=False,
        pmi=None,
        code=None,
        helpers=None,
        keywords=(),
        strategy_options=None,
        shuffled=False,
        snapshots=(),
        settings=replace(run.settings, lr=1, image_masking=hiding),
    )


def _alike(run: Run, mean_rate: float) -> Run:
    """Return a run that stands for all whose steps cost about the same, so one count serves all.

    The cost is linear in the masking rate, so the study's mean rate gives the right total. Only a
    run whose steps follow from its cost needs its own rate.
    """
    if isinstance(run, Pretraining):
        return _plain_pretraining(run, run.rate if run.settings.flops else mean_rate)
    parent = run.parent
    if isinstance(parent, Pretraining):
        parent = _plain_pretraining(parent, mean_rate)
        parent = replace(parent, stores=parent.stores[:1], more_data=False)
    seed = None if run.seed is None else 0
    settings = replace(run.settings, lr=1)
    return replace(run, parent=parent, seed=seed, snapshot=None, rerank=None, settings=settings)


def _scoring_passes(run: FinetuneRecipe, size: Size) -> int:
    source = run.store.source
    settings = run.settings
    if run.used_scorer == "dual":
        return size.images(settings.splits) * (_CLIP_FRAMES if source.kind == "clips" else 1)
    if run.kind in CHOOSING:
        forms = max(1, len(settings.prompts), len(settings.wrong_captions))
        return round(size.texts(settings.splits) * size.options * forms)
    if source.kind != "captions":
        return size.texts(settings.splits) * source.pictures
    all_pairs = 0
    queries = 0
    for split in settings.splits:
        images, texts = size.splits.get(split, (0, 0))
        texts = min(texts, images * (settings.captions_per_image or texts))
        all_pairs += images * texts
        queries += images + texts
    if run.rerank and not run.rerank.compare:
        return min(all_pairs, run.rerank.k * queries)
    return all_pairs


class Cost:
    """Estimates the work and disk space of a plan's runs.

    With `counting`, a user's table that is not prepared yet is read to count its rows.
    """

    def __init__(self, plan: Plan, counting: bool = True) -> None:
        self.plan = plan
        self._counting = counting
        self._sizes: dict[str, Size] = {}
        self.problems: set[str] = set()  # of the runs that count as free
        rates = [run.rate for run in plan.runs if isinstance(run, Pretraining) and run.rate]
        self._mean_rate = sum(rates) / max(1, len(rates))

    @cached_property
    def is_prepared(self) -> bool:
        """Whether runs are counted on their own data. Until all of it is there, it is made up."""
        return all(self.plan.done(recipe) for recipe in self.plan.used() if recipe.cache_folder)

    @cached_property
    def _data_state(self) -> frozenset[Path]:
        """What decides a count besides its run: which data and tokenizers are there so far."""
        used = self.plan.used()
        built = (each for each in used if each.cache_folder and self.plan.done(each))
        files = {path for recipe in used for path in self.plan.model_files(recipe)}
        return frozenset([*map(self.plan.paths.folder, built), *filter(Path.exists, files)])

    def size(self, store: StoreRecipe) -> Size:
        if store.name not in self._sizes:
            folder = self.plan.paths.folder(store) if self.plan.done(store) else None
            self._sizes[store.name] = size_of(self.plan.data.of(store), folder, self._counting)
        return self._sizes[store.name]

    def _count(self, run: Run) -> Count:
        alike = _alike(run, self._mean_rate)
        key = alike.name, self._data_state
        if key not in _COUNTS:
            count = cast(Callable[..., Count], resolve(_COUNT))
            try:
                _COUNTS[key] = count(self.plan, run, alike, None if self.is_prepared else self.size)
            except InputError as error:  # A user's code may need the real data, or its own files.
                data = "" if self.is_prepared else " on made-up data"
                problem = f"Runs like {run.label} count as free, as they fail{data}: {error}"
                _COUNTS[key] = Count(problem=problem)
        self.problems.update(filter(None, [_COUNTS[key].problem]))
        return _COUNTS[key]

    def work(self, run: Run) -> Work:
        counted = self._count(run)
        if isinstance(run, Pretraining):
            settings: PretrainSettings | FinetuneSettings | DualTraining = run.settings
            store = run.stores[0]
            texts = sum(self.size(each).texts(each.source.train_splits) for each in run.stores)
            steps = settings.total_steps(texts)
            if run.settings.flops and counted.step_flops:
                steps = int(run.settings.flops // counted.step_flops)
            passes = 0
            weights_files = 1 + len(run.snapshots)
            is_cached = bool(run.cached_images(store, run.images))
            may_halve = False
        else:
            settings, store = run.training, run.store
            texts = self.size(store).texts(run.settings.train_splits)
            steps = 0 if run.seed is None else settings.total_steps(texts)
            passes = _scoring_passes(run, self.size(store))
            weights_files = self.plan.site.keep_finetuned_weights
            is_cached = bool(run.settings.text_only or run.parent.cached_images(store, run.images))
            is_joint_retrieval = run.used_scorer == "joint" and run.kind == "captions"
            may_halve = is_joint_retrieval and not run.rerank
        examples = steps * settings.batch_size
        decoded = 0 if is_cached else examples * counted.images_per_example
        return Work(
            steps=steps,
            items=examples,
            training_flop=steps * counted.step_flops,
            passes=passes,
            scoring_flop=passes * counted.pass_flops,
            kept_bytes=_OTHER_RESULT_BYTES + weights_files * counted.weights_bytes,
            checkpoint_bytes=2 * counted.checkpoint_bytes,  # The one before the last is kept too.
            loading_seconds=decoded * _seconds_to_load(run.images, settings.augment),
            may_halve=may_halve,
        )

    def store_bytes(self, store: StoreRecipe) -> float:
        size = self.size(store)
        per_text = 7 * store.text.max_tokens + 120
        return size.image_bytes + size.texts(store.source.splits) * per_text

    def edits_bytes(self, store: StoreRecipe) -> float:
        size = self.size(store)
        return size.texts(store.source.splits) * (size.tokens - 2) * _BYTES_PER_EDITABLE_WORD

    @property
    def checkpoint_bytes(self) -> float:
        """The disk space that the largest run's checkpoints take."""
        return max(self.work(run).checkpoint_bytes for run in self.plan.runs)

    def stages(self, timer: Timer) -> dict[str, dict[str, float]]:
        """Return each stage's totals, and under `KEY_left` what is left of them."""
        rows: dict[str, dict[str, float]] = {}
        for run in self.plan.runs:
            work = self.work(run)
            costs = {
                "runs": 1,
                "eflop": (work.training_flop + work.scoring_flop) / 1e18,
                "gpu_hours": timer(run, work) / 3600,
                "disk_gb": work.kept_bytes / 1e9,
            }
            row = rows.setdefault(self.plan.task_of(run), {})
            for key, value in costs.items():
                row[key] = row.get(key, 0) + value
                left = 0 if self.plan.done(run) else value
                row[f"{key}_left"] = row.get(f"{key}_left", 0) + left
        return rows
