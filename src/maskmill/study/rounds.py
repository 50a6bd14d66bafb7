"""Checking `tune` and `analysis.looks`, the two keys that make a study run in rounds."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

from maskmill.core import limits
from maskmill.core.errors import suggest
from maskmill.data.sources import SOURCES
from maskmill.study.experiments import experiments_of
from maskmill.study.problems import Place, Problems, repeats
from maskmill.study.schema import LoadedStudy, Study
from maskmill.study.variants import Variant, flattened

_DEV_SPLITS = ("dev", "val", "holdout")
_TUNABLE = ("images", "model", "vilem", "editor", "pmi", "pretrain", "tasks")
# Other values of these keys give scores of something else, so none of them is better.
_SCORING_KEYS = (
    *("data", "splits", "metrics", "captions_per_image"),
    *("zero_shot", "snapshots", "wrong_captions", "text_only"),
)


def looked_at_seeds(study: Study) -> tuple[int, ...]:
    """Return the pretraining seeds of the last look, or the grid's for a study without looks."""
    listed = study.grid.pretrain_seeds
    most = max(study.analysis.looks, default=len(listed))
    return listed[:most] if len(listed) >= most else tuple(range(most))


def tuned_task(study: Study) -> str:
    """Return the task on which the search is scored."""
    assert study.tune
    return study.tune.task or next(iter(study.tasks))


def dev_split(study: Study, task: str) -> str | None:
    """Return the split on which a task can be tuned, or None if it has none."""
    section = study.tasks[task]
    dataset = study.datasets[section.data]
    held_out = SOURCES[dataset.source].held_out_splits
    unusable = (*section.train_splits, *dataset.leave_out)
    return next((name for name in _DEV_SPLITS if name in held_out and name not in unusable), None)


def combinations(study: Study) -> list[dict[str, Any]]:
    """Return each combination of the values in `tune.over`, by dotted key."""
    over = study.tune.over if study.tune else {}
    return [dict(zip(over, row, strict=True)) for row in itertools.product(*over.values()) if row]


def _tuned_keys(study: Study) -> Iterator[tuple[Place, str, tuple]]:
    """Yield the place of each key that is searched or given, the key, and its values."""
    assert study.tune
    for key, values in study.tune.over.items():
        yield ("tune", "over", key), key, values
    for n, winner in enumerate(study.tune.winners):
        for key, value in winner.settings.items():
            yield ("tune", "winners", n, "settings", key), key, (value,)


def _key_problems(study: Study, variants: list[Variant]) -> Problems:
    for place, key, values in _tuned_keys(study):
        section, last = key.partition(".")[0], key.rpartition(".")[2]
        if section not in _TUNABLE:
            yield place, f"{section!r} cannot be tuned. {suggest(section, _TUNABLE)}"
        elif last in _SCORING_KEYS:
            yield place, "this changes what is scored, so it cannot be tuned. Use grid.sweep."
        elif any(isinstance(value, dict | list) for value in values):
            yield place, "a search takes single values, under a key such as pretrain.lr."
        yield from repeats(place, values)
        for variant in variants:
            if any(key in dict(flattened(change)) for change in variant.changes):
                yield place, f"the variant {variant.name} sets this too. Remove one of the two."
                break


def _search_problems(study: Study) -> Problems:
    tune = study.tune
    assert tune
    task = tuned_task(study)
    if math.prod(map(len, tune.over.values())) > limits.SWEEP:
        yield (
            ("tune", "over"),
            f"it has over {limits.SWEEP:,} combinations. Search fewer at a time.",
        )
    if not tune.task and len(study.tasks) > 1:
        yield ("tune", "task"), f"name the task that the search scores. {suggest('', study.tasks)}"
    elif task not in study.tasks:
        yield ("tune", "task"), f"{task!r} is not in tasks. {suggest(task, study.tasks)}"
    elif not dev_split(study, task):
        fix = "Name a task that has one, since a test split must not choose the settings"
        yield ("tune", "task"), f"{task} has no dev split that is held out of training. {fix}."


def _seed_problems(study: Study) -> Problems:
    assert study.tune
    grid = study.grid
    used = {*looked_at_seeds(study), *(s for c in grid.include for s in c.pretrain_seed or ())}
    used.update(grid.finetune_seeds if grid.imported else ())
    yield from repeats(("tune", "seeds"), study.tune.seeds)
    for n, seed in enumerate(study.tune.seeds):
        if seed in used:
            message = (
                f"the winners would be scored on the seed {seed} too, whose luck helped them win. "
                f"Search on other seeds than {', '.join(map(str, sorted(used)))}, such as "
                f"{max(used) + 1000}."
            )
            yield ("tune", "seeds", n), message


def _look_problems(study: Study) -> Problems:
    looks = study.analysis.looks
    if list(looks) != sorted(set(looks)):
        yield ("analysis", "looks"), f"each look needs more seeds. Write {sorted(set(looks))}."
    if not any(claim and not claim.optional for claim in study.analysis.claims.values()):
        yield ("analysis", "looks"), "there is nothing to judge. Add a claim to analysis.claims."
    for key in ("exclude", "include"):
        for n, cells in enumerate(getattr(study.grid, key)):
            if cells.pretrain_seed:
                message = "analysis.looks chooses the pretraining seeds. Remove this."
                yield ("grid", key, n, "pretrain_seed"), message


def round_problems(study: Study, variants: list[Variant]) -> Problems:
    """Check the search and the looks of a study whose other keys have passed."""
    if study.analysis.looks:
        yield from _look_problems(study)
    if study.tune:
        if study.tune.over:
            yield from _search_problems(study)
        elif not study.tune.winners:
            yield ("tune",), "there is nothing to search. Add `over`, as {pretrain.lr: [1, 2]}."
        yield from _key_problems(study, variants)
        yield from _seed_problems(study)


def tuned_arm_problems(study: LoadedStudy) -> Problems:
    """Check that every arm can have the search, and that the given winners are of its arms."""
    if not study.tune:
        return
    arms = [*study.grid.names, *study.grid.imported]
    for n, winner in enumerate(study.tune.winners):
        if winner.strategy not in arms:
            hint = suggest(winner.strategy, arms)
            yield ("tune", "winners", n, "strategy"), f"{winner.strategy} is not run. {hint}"
    task = tuned_task(study)
    for arm in experiments_of(study) if study.tune.over else ():
        if arm.study.kind_of(task) not in arm.kinds:
            yield ("tune", "task"), f"{arm.name} cannot do {task}. Name a task that all arms can."
        elif not dev_split(arm.study, task):
            yield ("tune", "task"), f"{arm.name} has no dev split on {task}. Name another task."
