"""What a study costs in arithmetic, device time and disk."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, cast

from maskmill.errors import InputError, suggest, warn
from maskmill.planning.cache_recipes import StoreRecipe
from maskmill.planning.flops import PassCosts, Shape
from maskmill.planning.hardware import cluster_workers
from maskmill.planning.planner import planner_of
from maskmill.planning.recipe_base import Recipe
from maskmill.planning.recipes import FinetuneRecipe, Pretraining
from maskmill.planning.sizes import Size, size_of
from maskmill.plugins import resolve
from maskmill.settings import GPUS, ImageSettings
from maskmill.study.experiments import Experiment

if TYPE_CHECKING:
    from maskmill.planning.plan import Plan

TRAINING_SHARE = 0.4  # of the half-precision peak; assumed
SCORING_SHARE = 0.7  # of the fp32 peak; assumed
CLIP_FRAMES = 8
RECHECKED_SHARE = 0.002  # of the pairs that are scored in half precision; assumed
# The milliseconds that one core takes for an image of 384 pixels, and more for RandAugment.
# docs/performance.md has their method.
_LOADING_MS = 7.7
_FAST_LOADING_MS = 3.3
_AUGMENTING_MS = 3.0
_MEASURED_SIDE = 384
_BERT_VOCABULARY = 30_522
_SCENE_VOCABULARY = 100
_BACKBONE_WIDTH = 768  # assumed: planning does not load the backbone
_BYTES_PER_EDITABLE_WORD = 132
_MEASURE = "maskmill.models.measuring:measure_pass_costs"


@dataclass(frozen=True)
class Work:
    """The work of one run.

    An item is a training example. A pass scores one text with one image or, for the dual scorer,
    embeds one image and its texts.
    """

    items: float
    training_flop: float
    passes: float
    scoring_flop: float
    kept_bytes: float  # what it leaves in the results
    checkpoint_bytes: float  # what it takes in the cache until it is finished
    loading_seconds: float = 0.0  # of one core, for all its training
    may_halve: bool = False  # Its scoring can be in half precision.


Timer = Callable[[Recipe, Work], float]  # (recipe, its work) -> device-seconds


def by_data_sheet(gpu: str, half_scoring: bool = True) -> Timer:
    """Return a timer that prices a run's FLOPs at an assumed share of this GPU's peak."""
    if gpu not in GPUS:
        raise InputError(f"--gpu {gpu}: not known. {suggest(gpu, GPUS)} Or use --calibrate.")
    half_tflops, full_tflops = GPUS[gpu][:2]
    half = 1e12 * half_tflops * TRAINING_SHARE  # FLOP/s
    full = 1e12 * full_tflops * SCORING_SHARE

    def seconds(_: Recipe, work: Work) -> float:
        scoring = work.scoring_flop / full
        if half_scoring and work.may_halve:
            scoring = min(scoring, work.scoring_flop / half + RECHECKED_SHARE * scoring)
        return work.training_flop / half + scoring

    return seconds


def seconds_to_load(images: ImageSettings, augment: bool) -> float:
    """Return the seconds that one core takes to load an image. They scale with its pixels."""
    if images.backbone:  # Stored features need no decoding.
        return 0.0
    usual = _FAST_LOADING_MS if images.fast_resize else _LOADING_MS
    return (usual + _AUGMENTING_MS * augment) / 1000 * (images.size / _MEASURED_SIDE) ** 2


def gpu_of(plan: "Plan") -> str:
    """Return the known GPU that the site's `gpu_type` names, or else a100."""
    return _known_gpu(plan.site.gpu_type or "a100")


@cache  # so that it warns once
def _known_gpu(gpu_type: str) -> str:
    named = re.sub(r"[^a-z0-9]", "", gpu_type.lower())
    matches = [gpu for gpu in GPUS if gpu in named]
    if not matches:
        warn(
            f"The site's gpu_type, {gpu_type}, is none of {', '.join(GPUS)}, so estimates and the "
            "budget's check assume an A100. `maskmill plan --calibrate` times your own GPU."
        )
    return max(matches, key=len, default="a100")


def loader_workers(plan: "Plan") -> int:
    compute = plan.study.compute
    return cluster_workers(compute.workers, plan.site, compute.accelerator != "cpu")


def _training_seconds(timer: Timer, run: Recipe, work: Work) -> float:
    return timer(run, replace(work, scoring_flop=0))


def cpus_needed(timer: Timer, run: Recipe, work: Work) -> int:
    """Return the CPUs that keep one device busy: its loader's workers, and one for the rank."""
    training = _training_seconds(timer, run, work)
    return 1 + (math.ceil(work.loading_seconds / training) if training else 0)


def data_sheet_timer(plan: "Plan", gpu: str | None = None) -> Timer:
    """Return the study's timer for a GPU that never waits for its loader."""
    compute = plan.study.compute
    is_auto = compute.half_scoring == "auto" and compute.precision != "32-true"
    return by_data_sheet(gpu or gpu_of(plan), is_auto or compute.half_scoring == "on")


def with_loading(plan: "Plan", timer: Timer) -> Timer:
    """Have training take as long as the slower of the device and its loader."""

    def seconds(run: Recipe, work: Work) -> float:
        waiting = work.loading_seconds
        workers = loader_workers(plan)
        if workers:
            waiting = max(0, waiting / workers - _training_seconds(timer, run, work))
        return timer(run, work) + waiting

    return seconds


class Cost:
    """Estimates the work and disk space of a plan's runs.

    With `counting`, a user's table that is not prepared yet is read to count its rows.
    """

    def __init__(self, plan: "Plan", counting: bool = True) -> None:
        self.plan = plan
        self._counting = counting
        self._sizes: dict[tuple[str, ImageSettings], Size] = {}
        self._passes: dict[tuple[str, str, Shape], PassCosts] = {}
        self.measured: set[str] = set()  # the families whose passes were measured

    def experiment(self, run: Recipe) -> Experiment:
        return self.plan.experiment_of(run)

    def vocabulary(self, run: Recipe) -> int:
        is_scenes = self.experiment(run).study.text.tokenizer == "scenes"
        return _SCENE_VOCABULARY if is_scenes else _BERT_VOCABULARY

    def size(self, run: Recipe | None, store: StoreRecipe) -> Size:
        """Return the store's size, with its images cut as `run` cuts them."""
        images = (self.experiment(run).study if run else self.plan.study).images
        key = (store.name, images)
        if key not in self._sizes:
            folder = self.plan.paths.folder(store) if self.plan.done(store) else None
            self._sizes[key] = size_of(self.plan.data.of(store), folder, images, self._counting)
        return self._sizes[key]

    def average(
        self, run: Recipe, data: Sequence[tuple[StoreRecipe, tuple[str, ...]]]
    ) -> tuple[int, float, float]:
        """Return the texts in these splits, and the mean tokens and patches of one."""
        sizes = [self.size(run, store) for store, _ in data]
        counts = [size.texts(splits) for size, (_, splits) in zip(sizes, data, strict=True)]
        texts = sum(counts)
        if not texts:
            return 0, sizes[0].tokens, sizes[0].patches
        shares = [(size, count / texts) for size, count in zip(sizes, counts, strict=True)]
        tokens = sum(size.tokens * share for size, share in shares)
        return texts, tokens, sum(size.patches * share for size, share in shares)

    def passes(self, run: Recipe, tokens: float, patches: float) -> PassCosts:
        """Return the family's own figures, or measure them on its model if it has none."""
        experiment = self.experiment(run)
        study = experiment.study
        settings = experiment.model_settings
        width = _BACKBONE_WIDTH if study.images.backbone else 3 * study.images.patch**2
        shape = Shape(tokens, patches, width, self.vocabulary(run), study.text, study.images)
        key = (experiment.family_name, repr(settings), shape)
        if key not in self._passes:
            if experiment.family.cost:
                count = cast(Callable[..., PassCosts], resolve(experiment.family.cost))
                self._passes[key] = count(settings, shape)
            else:
                measure = cast(Callable[..., PassCosts], resolve(_MEASURE))
                self._passes[key] = measure(experiment.family_source, settings, shape)
                self.measured.add(experiment.family_name)
        return self._passes[key]

    def work(self, run: Pretraining | FinetuneRecipe) -> Work:
        return planner_of(self.experiment(run)).work(run, self)

    def store_bytes(self, store: StoreRecipe) -> float:
        size = self.size(None, store)
        per_text = 7 * store.text.max_tokens + 120
        return size.image_bytes + size.texts(store.source.splits) * per_text

    def edits_bytes(self, store: StoreRecipe) -> float:
        size = self.size(None, store)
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
