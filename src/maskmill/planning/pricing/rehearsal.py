"""Building a run's real model, losses and batches without training it, to count or time them."""

import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, replace
from pathlib import Path

from torch import nn

from maskmill.core.files import WEIGHTS_FILE
from maskmill.core.plugins import user_errors
from maskmill.core.result import RunInputs
from maskmill.core.settings import ComputeSettings
from maskmill.data.store.corpus import Corpus
from maskmill.models.adapter import seeded
from maskmill.models.base import Model, TaskSetup
from maskmill.models.weights import load_model
from maskmill.planning.plan import Plan, Run
from maskmill.planning.pricing.sizes import Size
from maskmill.planning.pricing.skipping import SkippingLargeOperators
from maskmill.planning.pricing.stand_ins import StandIn
from maskmill.planning.pricing.work import Count
from maskmill.planning.starting import write_inputs
from maskmill.runs.attempt import Attempt
from maskmill.runs.finetune import Finetuner
from maskmill.runs.meter import Meter
from maskmill.runs.pretrain import Pretrainer
from maskmill.scoring.timing import scoring_passes
from maskmill.study.recipes.caches import StoreRecipe
from maskmill.study.recipes.runs import Baseline, FinetuneRecipe, Pretraining
from maskmill.training import hardware
from maskmill.training.flops import count_flops, sampled_step_flops
from maskmill.training.job import Job

_COUNTED_EXAMPLES = 32
SizeOf = Callable[[StoreRecipe], Size]


@dataclass(frozen=True)
class Rehearsal:
    """Builds what a run of `plan` would, with random weights. It writes only in `folder`.

    size_of: if given, the data is made up, at these sizes. Otherwise it must be prepared.
    """

    plan: Plan
    run: Run
    compute: ComputeSettings
    folder: Path
    size_of: SizeOf | None = None

    def _attempt(self) -> Attempt:
        write_inputs(self.plan, self.run, self.folder)
        meter = Meter(self.folder, 1)
        return Attempt(self.folder, self.folder, self.plan.paths, self.compute, meter)

    def _stand_in(self, run: Run, store: StoreRecipe, splits: tuple[str, ...]) -> Corpus | None:
        if not self.size_of:
            return None
        parent = run.parent if isinstance(run, FinetuneRecipe) else run
        return StandIn(
            store,
            self.size_of(store),
            splits,
            run.images,
            self.plan.experiment_of(self.run).family.image_form,
            parent.cached_images(store, run.images),
            self.plan.paths.models,
            isinstance(run, FinetuneRecipe) and run.settings.text_only,
        )

    def pretraining(self, run: Pretraining) -> Job:
        made_up = (self._stand_in(run, store, store.source.train_splits) for store in run.stores)
        stand_ins = [corpus for corpus in made_up if corpus]
        return Pretrainer(self._attempt(), replace(run, snapshots=()), stand_ins).job(False)

    def parent(self, run: FinetuneRecipe) -> Model:
        if isinstance(run.parent, Pretraining):
            return self.pretraining(run.parent).learner.model.trained()
        if isinstance(run.parent, Baseline):
            return self._finetuner(run).baseline(run.parent, pretrained=False)
        return load_model(self.plan.paths.folder(run.parent) / WEIGHTS_FILE)[0]

    def _finetuner(self, run: FinetuneRecipe) -> Finetuner:
        return Finetuner(self._attempt(), run, self._stand_in(run, run.store, run.settings.splits))

    def finetuning(self, run: FinetuneRecipe, parent: Model) -> Job:
        return self._finetuner(run).job(parent, RunInputs(data={}))

    def scoring(self, run: FinetuneRecipe, model: Model, texts: int) -> Callable[[], int]:
        """Return a function that scores some of the task's `texts`, and returns its passes."""
        model = model.for_task(TaskSetup(run.images)).to(hardware.device(self.compute)).eval()
        corpus = self._finetuner(run).corpus(run.settings.splits[:1])
        half = hardware.scores_in_half(self.compute) and not run.rerank
        return scoring_passes(model, corpus, run.used_scorer, texts, half)


@contextmanager
def rehearsing(
    plan: Plan, run: Run, compute: ComputeSettings, size_of: SizeOf | None = None
) -> Iterator[Rehearsal]:
    """Rehearse in a temporary folder. What a user's code prints stays out of the command's JSON."""
    with tempfile.TemporaryDirectory() as folder, redirect_stdout(sys.stderr), user_errors():
        yield Rehearsal(plan, run, compute, Path(folder), size_of)


def _bytes(module: nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def _count_training(job: Job) -> Count:
    loaded = 0

    def counting(images: Callable) -> Callable:
        def load(rows: list[int], *options: object) -> object:
            nonlocal loaded
            loaded += len(rows)
            return images(rows, *options)

        return load

    for corpus in job.batches.corpora:
        corpus.images = counting(corpus.images)  # type: ignore[method-assign]
    flops = sampled_step_flops(job, _COUNTED_EXAMPLES)
    # AdamW keeps two moments of each weight that is trained.
    moments = 2 * sum(p.nbytes for p in job.learner.parameters() if p.requires_grad)
    return Count(
        step_flops=flops,
        images_per_example=loaded / min(_COUNTED_EXAMPLES, job.settings.batch_size),
        weights_bytes=_bytes(job.learner.model.trained()),
        checkpoint_bytes=_bytes(job.learner) + moments,
    )


def count(plan: Plan, run: Run, alike: Run, size_of: SizeOf | None) -> Count:
    """Count a step and a scoring pass of `alike`, which stands for `run`."""
    compute = ComputeSettings(accelerator="cpu")
    with rehearsing(plan, run, compute, size_of) as rehearsal, seeded(0), SkippingLargeOperators():
        if isinstance(alike, Pretraining):
            return _count_training(rehearsal.pretraining(alike))
        model = rehearsal.parent(alike)
        counted = Count()
        if alike.seed is not None:
            job = rehearsal.finetuning(alike, model)
            counted = _count_training(job)
            model = job.learner.model.trained()
        score = rehearsal.scoring(alike, model, _COUNTED_EXAMPLES // 2)
        passes: list[int] = []
        flops = count_flops(lambda: passes.append(score()))
        return replace(counted, pass_flops=flops / passes[0])
