"""The work of a study's runs: their examples, FLOPs, loading time and disk space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, cast

from maskmill.core.plugins import resolve
from maskmill.core.settings import DualTraining, ImageSettings
from maskmill.models.flops import PassCosts, Shape
from maskmill.models.vilem.cost import Flops, parameters
from maskmill.planning.plan import Plan
from maskmill.planning.sizes import Size, size_of
from maskmill.study.experiments import Experiment
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.caches import StoreRecipe
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining

CLIP_FRAMES = 8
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


def seconds_to_load(images: ImageSettings, augment: bool) -> float:
    """Return the seconds that one core takes to load an image. They scale with its pixels."""
    if images.backbone:  # Stored features need no decoding.
        return 0.0
    usual = _FAST_LOADING_MS if images.fast_resize else _LOADING_MS
    return (usual + _AUGMENTING_MS * augment) / 1000 * (images.size / _MEASURED_SIDE) ** 2


class Cost:
    """Estimates the work and disk space of a plan's runs.

    With `counting`, a user's table that is not prepared yet is read to count its rows.
    """

    def __init__(self, plan: Plan, counting: bool = True) -> None:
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
        if self.experiment(run).family_name == "vilem":
            return _vilem_work(run, self)
        if isinstance(run, FinetuneRecipe):
            return _task_work(run, self)
        return _pretraining_work(run, self)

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


_WEIGHT_BYTES = 4  # per parameter
_CHECKPOINT_BYTES = 24  # per parameter: two checkpoints, each with AdamW's two moments
_TRAINING_PASSES = 3  # The backward pass costs about twice the forward pass.


def _pretraining_work(run: Pretraining, cost: Cost) -> Work:
    """Estimate a pretraining run. A user's objective counts as one more pass of each example."""
    experiment = cost.experiment(run)
    settings = run.settings
    weights = run.weights
    train_data = [(store, store.source.train_splits) for store in run.stores]
    texts, tokens, patches = cost.average(run, train_data)
    passes = cost.passes(run, tokens, min(patches, settings.max_patches))
    vocabulary = cost.vocabulary(run)
    patch_embedding = patches * passes.per_patch

    flops_per_example = patch_embedding
    images_per_example = 1.0
    if weights.keys() & {"itm", "alignment"}:  # Half of the captions get a wrong image too.
        flops_per_example += passes.pair + patch_embedding / 2
        if not settings.neighbour_negatives:
            images_per_example += 0.5
    if "mlm" in weights and (run.rate or settings.final_rate):
        flops_per_example += passes.pair if settings.mlm_image else passes.text
        masked_tokens = run.rate * (tokens - 2)  # [CLS] and [SEP] are never masked.
        flops_per_example += masked_tokens * 2 * passes.width * (passes.width + vocabulary)
    others = weights.keys() - {"mlm", "itm", "alignment"}
    extra_passes = sum("fuse" in experiment.needs(name).abilities for name in others)
    flops_per_example += passes.pair * extra_passes
    if experiment.trains_embeddings:
        flops_per_example += passes.text + passes.image + patch_embedding

    examples = settings.total_steps(texts) * settings.batch_size
    parameters = passes.parameters + (vocabulary * passes.width if "mlm" in weights else 0)
    seconds_per_image = seconds_to_load(run.images, augment=False)
    return Work(
        items=examples,
        training_flop=_TRAINING_PASSES * examples * flops_per_example,
        passes=0,
        scoring_flop=0,
        kept_bytes=5e6 + _WEIGHT_BYTES * parameters * (1 + len(run.snapshots)),
        checkpoint_bytes=_CHECKPOINT_BYTES * parameters,
        loading_seconds=examples * images_per_example * seconds_per_image,
    )


def _retrieval_pairs(run: FinetuneRecipe, size: Size) -> int:
    """Return how many image-text pairs the joint scorer scores on a retrieval task."""
    all_pairs = 0
    queries = 0
    for split in run.settings.splits:
        images, texts = size.splits.get(split, (0, 0))
        texts = min(texts, images * (run.settings.captions_per_image or texts))
        all_pairs += images * texts
        queries += images + texts
    if run.rerank and not run.rerank.compare:
        return min(all_pairs, run.rerank.k * queries)
    return all_pairs


def _task_work(run: FinetuneRecipe, cost: Cost) -> Work:
    """Estimate a scored run: its finetuning, if it has any, and its scoring."""
    settings = run.settings
    source = run.store.source
    size = cost.size(run, run.store)
    patches = 0 if settings.text_only else size.patches
    passes = cost.passes(run, size.tokens, patches)
    patch_embedding = patches * passes.per_patch

    examples = 0
    kept_bytes = 1e6
    if run.seed is not None:
        examples = settings.total_steps(size.texts(settings.train_splits)) * settings.batch_size
        if cost.plan.site.keep_finetuned_weights:
            kept_bytes += _WEIGHT_BYTES * passes.parameters
    images_loaded = 0 if settings.text_only else examples * source.pictures

    is_joint_retrieval = run.used_scorer == "joint" and source.kind == "captions"
    scored_texts = size.texts(settings.splits)
    if run.used_scorer == "dual":
        flops_per_example = passes.text + passes.image + patch_embedding
        scored = size.images(settings.splits) * (CLIP_FRAMES if source.kind == "clips" else 1)
        scoring_flop = scored * (passes.image + patch_embedding) + scored_texts * passes.text
    else:
        flops_per_example = source.pictures * (passes.pair + patch_embedding)
        scored = scored_texts * source.pictures
        if is_joint_retrieval:
            flops_per_example += settings.negatives * passes.pair
            scored = _retrieval_pairs(run, size)
        scoring_flop = scored * (passes.scored_pair or passes.pair)
    return Work(
        items=examples,
        training_flop=_TRAINING_PASSES * examples * flops_per_example,
        passes=scored,
        scoring_flop=scoring_flop,
        kept_bytes=kept_bytes,
        checkpoint_bytes=_CHECKPOINT_BYTES * passes.parameters,
        loading_seconds=images_loaded * seconds_to_load(run.images, settings.augment),
        may_halve=is_joint_retrieval and not run.rerank,
    )


# Per parameter: two checkpoints, each with the weight, its momentum copy and AdamW's two moments.
_VILEM_CHECKPOINT_BYTES = 32


def _vilem_work(run: Pretraining | FinetuneRecipe, cost: Cost) -> Work:
    """Estimate the examples, FLOPs, disk space and loading time of a run of ViLEM."""
    settings: DualTraining | None  # None for a run that only scores
    if isinstance(run, FinetuneRecipe):
        pretraining = cast(Pretraining, run.parent)
        data = [(run.store, run.settings.train_splits)]
        side = run.images.size
        settings: Any = run.dual
        weights_files = 1 if run.dual and cost.plan.site.keep_finetuned_weights else 0
    else:
        pretraining = run
        data = [(store, store.source.train_splits) for store in pretraining.stores]
        side = run.images.size
        settings = pretraining.settings
        weights_files = 1 + len(pretraining.snapshots)

    model = pretraining.model_settings(cost.experiment(run).family)
    texts, tokens, _ = cost.average(run, data)
    vocabulary = cost.vocabulary(run)
    edits = bool(pretraining.editor)
    flops = Flops(model, side, tokens, vocabulary, pretraining.rate, edits)
    examples = settings.total_steps(texts) * settings.batch_size if settings else 0

    scored_images = scoring_flop = 0.0
    if isinstance(run, FinetuneRecipe):
        size = cost.size(run, run.store)
        splits = run.settings.splits
        frames = CLIP_FRAMES if run.store.source.kind == "clips" else 1
        scored_images = size.images(splits) * frames
        scoring_flop = scored_images * flops.image + size.texts(splits) * flops.text

    parameter_count = parameters(model, vocabulary, edits)
    kept_bytes = 1e7 + 4 * parameter_count * weights_files
    checkpoint_bytes = _VILEM_CHECKPOINT_BYTES * parameter_count
    seconds_per_image = seconds_to_load(ImageSettings(side), bool(settings and settings.augment))
    training_flop = examples * flops.training(texts)
    # A frozen encoder's states come from the cache, so no image is decoded.
    loading_seconds = 0.0 if model.image.frozen else examples * seconds_per_image
    return Work(
        examples,
        training_flop,
        scored_images,
        scoring_flop,
        kept_bytes,
        checkpoint_bytes,
        loading_seconds,
    )
