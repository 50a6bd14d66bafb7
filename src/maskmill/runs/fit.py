"""What pretraining and finetuning share: describing data, and training to a weights file."""

from collections.abc import Sequence
from pathlib import Path
from typing import cast

from maskmill import distributed
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.files import TRAINED_FILE, WEIGHTS_FILE, checksum
from maskmill.masking import WORD_CLASSES
from maskmill.models.weights import save_model
from maskmill.planning.paths import Paths
from maskmill.planning.recipes import Recipe
from maskmill.runs.result import DataFacts, Json, RunResult, Training, read_result, write_result
from maskmill.training.job import Job
from maskmill.training.loop import masking_shares, speeds, train
from maskmill.training.resume import PREVIOUS_FILE, RESUME_FILE


def folder_of(paths: Paths, recipe: Recipe | None) -> Path | None:
    return paths.folder(recipe) if recipe else None


def describe_data(*stores: Store) -> dict[str, DataFacts]:
    return {
        store.folder.name: cast(
            DataFacts, {k: store.facts.get(k) for k in DataFacts.__annotations__}
        )
        for store in stores
    }


def describe_edits(corpora: Sequence[Corpus]) -> dict[str, Json]:
    return {corpus.edits.folder.name: corpus.edits.facts for corpus in corpora if corpus.edits}


def _corruption_facts(counts: dict[str, int], examples: int) -> Json:
    if not counts:
        return {}
    facts: Json = {**masking_shares(counts, examples)}
    if "synonyms" in counts:  # The run only edited.
        return facts | {"edits": counts["selected"], "synonyms": counts["synonyms"]}
    kinds = ("all", "selected")
    by_class = {name: {k: counts.get(f"{k} {name}", 0) for k in kinds} for name in WORD_CLASSES}
    return facts | {"word_classes": by_class}


def fit(job: Job, home: Path) -> RunResult:
    """Train, unless that is done, and return the facts of the training. The weights go in `home`.

    The last step's weights are the run's: no checkpoint is ever picked by a score.
    """
    if distributed.from_leader((home / TRAINED_FILE).exists() and (home / WEIGHTS_FILE).exists()):
        return read_result(home, TRAINED_FILE)
    trained = RunResult()
    progress, how = train(job)
    if distributed.rank() == 0:
        save_model(home / WEIGHTS_FILE, job.learner.model, job.batches.corpora[0].store.tokenizer)
        examples = progress.step * job.settings.batch_size
        facts = {
            "steps": progress.step,
            "examples": examples,
            "seconds": progress.seconds,
            **how,
            **speeds(examples, progress.peak_seconds, progress.waited, progress.seconds),
            **_corruption_facts(progress.counts, examples),
        }
        sha256 = checksum(home / WEIGHTS_FILE)
        trained = RunResult(
            training=cast(Training, facts), inputs=job.inputs, weights_sha256=sha256
        )
        write_result(home, trained, TRAINED_FILE)
        for name in (RESUME_FILE, PREVIOUS_FILE):
            (job.scratch / name).unlink(missing_ok=True)
    return distributed.from_leader(trained)
