"""ViLT's batches and losses for benchmarks and tests, built without a study or pydantic."""

from collections.abc import Sequence

from torch import Tensor, nn

from maskmill.core.settings import FinetuneSettings, PretrainSettings
from maskmill.data.store.corpus import Corpus
from maskmill.models.base import Model
from maskmill.models.packing import Batch
from maskmill.objectives.alignment import Alignment
from maskmill.objectives.itm import Matching
from maskmill.objectives.mlm import MaskedTokens
from maskmill.objectives.tasks import Ranking
from maskmill.training.batches import Batches
from maskmill.training.corruption import Masking
from maskmill.training.learner import Learner


def _objectives(alignment_weight: float, mlm_image: bool = True) -> dict[str, nn.Module]:
    objectives: dict[str, nn.Module] = {"mlm": MaskedTokens(mlm_image), "itm": Matching()}
    if alignment_weight:
        objectives["alignment"] = Alignment()
    return objectives


def pretraining_batches(
    corpora: Sequence[Corpus], strategy: str, rate: float, settings: PretrainSettings
) -> Batches:
    """Return the batch builder of a pretraining run with seed 0."""
    masking = Masking(strategy, rate, final_rate=settings.final_rate)
    objectives = _objectives(settings.alignment_weight, settings.mlm_image)
    return Batches(corpora, objectives, settings, 0, masking)


def pretraining_learner(model: Model, alignment_weight: float = 0.1) -> Learner:
    """Return a learner with ViLT's losses: MLM, image-text matching and word-patch alignment."""
    objectives = _objectives(alignment_weight)
    weights = {name: alignment_weight if name == "alignment" else 1.0 for name in objectives}
    return Learner(model, objectives, weights)


def pretraining_losses(
    model: Model, batch: Batch, alignment_weight: float = 0.1
) -> dict[str, Tensor]:
    return pretraining_learner(model, alignment_weight).losses(batch)


def ranking_batches(corpus: Corpus, settings: FinetuneSettings) -> Batches:
    """Return the batch builder of a retrieval finetuning run with seed 0."""
    objectives = {"task": Ranking(settings.negatives)}
    return Batches([corpus], objectives, settings, 0)


def ranking_losses(model: Model, batch: Batch) -> dict[str, Tensor]:
    return Learner(model, {"task": Ranking(0)}, {"task": 1.0}).losses(batch)
