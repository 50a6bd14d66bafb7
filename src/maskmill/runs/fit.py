"""What pretraining and finetuning share: describing data, and training to a weights file."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

from maskmill.core import distributed
from maskmill.core.errors import InputError
from maskmill.core.files import TRAINED_FILE, WEIGHTS_FILE, checksum, read_json, write_text
from maskmill.core.result import DataFacts, Json, RunResult, Training, read_result, write_result
from maskmill.data.store.corpus import Corpus
from maskmill.data.store.reading import Store
from maskmill.masking import WORD_CLASSES
from maskmill.models.weights import save_model
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.paths import NAME_FILE, Paths
from maskmill.study.recipes.specs import SPEC_FILE
from maskmill.training.flops import step_flops
from maskmill.training.job import Job
from maskmill.training.loop import masking_shares, peak_seconds, speeds, train
from maskmill.training.resume import PREVIOUS_FILE, RESUME_FILE

_FLOPS_FILE = "step-flops.txt"  # in the run's scratch folder
# A logger may be a service, so it gets none of the user's code.
_UNLOGGED = {"code", "helpers", "plugins", "reader"}


def folder_of(paths: Paths, recipe: Recipe | None) -> Path | None:
    return paths.folder(recipe) if recipe else None


def describe_data(*stores: Store) -> dict[str, DataFacts]:
    """Return the facts that a run records about each store, by the store's name."""
    described = {}
    for store in stores:
        facts = {key: store.facts.get(key) for key in DataFacts.__annotations__}
        described[store.folder.name] = cast(DataFacts, facts)
    return described


def describe_edits(corpora: Sequence[Corpus]) -> dict[str, Json]:
    """Return the facts of each corpus's cache of edits, by the cache's name."""
    return {corpus.edits.folder.name: corpus.edits.facts for corpus in corpora if corpus.edits}


def _corruption_facts(counts: dict[str, int], examples: int) -> Json:
    """Summarise a run's token counts, which `Step.logged_counts` describes, for result.json."""
    if not counts:
        return {}
    facts: Json = {**masking_shares(counts, examples)}
    if "selected" not in counts:  # The run hid only patches.
        return facts
    if "synonyms" in counts:  # The run only edited.
        return facts | {"edits": counts["selected"], "synonyms": counts["synonyms"]}
    by_class = {
        name: {"all": counts.get(f"all {name}", 0), "selected": counts.get(f"selected {name}", 0)}
        for name in WORD_CLASSES
    }
    return facts | {"word_classes": by_class}


def priced(make_job: Callable[[], Job], scratch: Path, budget: float | None = None) -> Job:
    """Make a job that knows the FLOPs of its steps, and has as many as fit in `budget`, if given.

    The count is kept in `scratch`, so that a run resumes with the same steps after an upgrade too.
    """
    path = scratch / _FLOPS_FILE
    kept = distributed.broadcast_from_rank0(path.read_text() if path.exists() else "")
    flops = int(kept) if kept.isdigit() else round(step_flops(make_job(), budget))
    flops = distributed.broadcast_from_rank0(flops)
    if distributed.rank() == 0:
        write_text(path, str(flops))
    job = replace(make_job(), step_flops=flops)
    if budget:
        if not flops:
            raise InputError(
                "pretrain.flops: this model has no matrix product to count. Set pretrain.steps."
            )
        if flops > budget:
            raise InputError(
                f"pretrain.flops is {budget:.3g}, but one step of {job.folder.name} takes "
                f"{flops:.3g}. Raise it. `maskmill plan` shows the steps that it gives each arm."
            )
        job.batches.steps = int(budget // flops)
    return job


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str | float]]:
    for key, value in settings.items():
        if key in _UNLOGGED:
            continue
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = dict(enumerate(value))
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value if isinstance(value, int | float) else str(value)


def _described(folder: Path) -> dict[str, str | float]:
    path = folder / NAME_FILE
    name = path.read_text() if path.exists() else folder.name
    return {**dict(_flat(read_json(folder / SPEC_FILE, "spec"))), "name": name}


def fit(job: Job, folder: Path) -> RunResult:
    """Train, save the weights in `folder`, and return the facts of the training on every rank.

    If an earlier attempt finished the training, only its facts are read. The run's weights are
    those of the last step: no checkpoint is ever picked by a score.
    """
    is_trained = (folder / TRAINED_FILE).exists() and (folder / WEIGHTS_FILE).exists()
    if distributed.broadcast_from_rank0(is_trained):
        return read_result(folder, TRAINED_FILE)
    trained = RunResult()
    progress, tuning = train(replace(job, described=_described(job.folder)))
    if distributed.rank() == 0:
        save_model(folder / WEIGHTS_FILE, job.learner.model, job.batches.corpora[0].store.tokenizer)
        examples = progress.step * job.settings.batch_size
        at_peak = progress.step * peak_seconds(job)
        facts = {
            "steps": progress.step,
            "examples": examples,
            "seconds": progress.seconds,
            "flops": job.step_flops * progress.step,
            **tuning,
            **speeds(examples, at_peak, progress.waited, progress.seconds),
            **_corruption_facts(progress.counts, examples),
        }
        sha256 = checksum(folder / WEIGHTS_FILE)
        trained = RunResult(
            training=cast(Training, facts), inputs=job.inputs, weights_sha256=sha256
        )
        write_result(folder, trained, TRAINED_FILE)
        for name in (RESUME_FILE, PREVIOUS_FILE):
            (job.scratch / name).unlink(missing_ok=True)
    return distributed.broadcast_from_rank0(trained)
