"""Checking the names in a study's contrasts, claims and labels, before anything is trained."""

import re
from collections.abc import Collection, Sequence

from maskmill.core.errors import suggest
from maskmill.masking.strategies import STRATEGIES
from maskmill.study.analysis import Claim, Contrast, Side
from maskmill.study.arms import split_arm, strategy_of
from maskmill.study.checks import ZERO_SHOT_SUFFIX
from maskmill.study.experiments import Experiment, baselines_of, experiments_of, grid_points
from maskmill.study.problems import Place, Problems, within
from maskmill.study.schema import LoadedStudy

FINDINGS = ("F1", "F2", "F3")
_BUILTIN_METRIC = re.compile(
    r"(image|text|video)_(r(1|5|10)(_1k)?|medr)|r_sum|accuracy|consistency"
    r"|(text|image|group)_score|detection_ap(_shuffled)?"
)


def scored_tasks(study: LoadedStudy) -> dict[str, str]:
    """Map each name under which scores are listed, such as coco_zero_shot, to its task."""
    studies = [study, *study.varied.values()]
    step_suffixes = ["", *(f"_step{step}" for each in studies for step in each.pretrain.snapshots)]
    derived: dict[str, str] = {}
    for each in studies:
        for name, task in each.tasks.items():
            # ViLEM is scored zero-shot on a task that has no settings for finetuning it.
            has_zero_shot = task.zero_shot or (each.vilem and not task.vilem)
            stems = [name, name + ZERO_SHOT_SUFFIX] if has_zero_shot else [name]
            derived |= {stem + suffix: name for stem in stems for suffix in step_suffixes}
    return derived | {name: name for name in study.tasks}


def _own_metrics(study: LoadedStudy) -> list[str]:
    studies = [study, *study.varied.values()]
    return [name for each in studies for task in each.tasks.values() for name in task.metrics]


def _measures(study: LoadedStudy, side: Side, other: Side) -> set[tuple[str, str]]:
    """Return each task and split on which a side of a contrast is sure to have final scores."""
    arms = {each.name: each for each in (*experiments_of(study), *baselines_of(study))}
    rates = side.rate or other.rate
    points = {(p[0], p[3]) for p in grid_points(study) if not rates or p[1] in rates}
    points |= {(name, task) for name in study.grid.baselines for task in study.tasks}

    def is_final(arm: Experiment, task: str) -> bool:
        is_as_asked = arm.is_finetuned(task) or not arm.study.tasks[task].finetune
        return arm.takes(task) and bool(arm.baseline or is_as_asked)

    return {
        (task, split)
        for name, task in points
        if name in (side.strategy or other.strategy or study.grid.names)
        and arms[name].family_name in (side.family or other.family or [arms[name].family_name])
        and is_final(arms[name], task)
        for split in arms[name].study.tasks[task].splits
    }


def _open_problems(study: LoadedStudy, contrast: Contrast) -> Problems:
    """Refuse a contrast that leaves a choice of tasks or splits, since those are not pooled."""
    a, b = contrast.a, contrast.b
    if a.task or b.task or (contrast.task and contrast.split):
        return
    shared = _measures(study, a, b) & _measures(study, b, a)
    tasks = sorted({task for task, _ in shared})
    splits = sorted({split for task, split in shared if task in (contrast.task or tasks)})
    for key, levels in (("task", tasks), ("split", splits)):
        if len(levels) > 1 and not getattr(contrast, key):
            fix = f"Add `{key}: {levels[0]}`, or a list of those to pool"
            yield (key,), f"its runs have several {key}s: {', '.join(levels)}. {fix}."
            return


def _contrast_problems(study: LoadedStudy, contrast: Contrast) -> Problems:
    grid = study.grid
    valid: dict[str, Sequence[object]] = {
        "strategy": [*grid.names, *grid.imported, *grid.baselines],
        "rate": [0.0, *grid.rates, *(rate for cells in grid.include for rate in cells.rate or ())],
        "family": [each.family_name for each in experiments_of(study)],
        "task": list(scored_tasks(study)),
    }
    given_at: dict[Place, dict[str, Sequence[object]]] = {
        (): {"task": contrast.task or ()},
        ("a",): contrast.a.model_dump(exclude_none=True),
        ("b",): contrast.b.model_dump(exclude_none=True),
    }
    if contrast.minus:
        given_at["minus",] = contrast.minus.model_dump(exclude_none=True)
    is_optional = isinstance(contrast, Claim) and contrast.optional
    for place, given in () if is_optional else given_at.items():
        for key, values in given.items():
            for value in values:
                if value in valid[key]:
                    continue
                hint = suggest(value, dict.fromkeys(map(str, valid[key])))
                yield (*place, key), f"{value} is not in this study. {hint}"
    if not is_optional:
        yield from _open_problems(study, contrast)
    if contrast.a == contrast.b:
        yield ("b",), "this is the same as `a`. Name what differs, as in {rate: 0.15}."
    elif contrast.minus:
        a, b = (given_at[side,] | given_at["minus",] for side in ("a", "b"))
        if a == b or a == given_at["a",] or b == given_at["b",]:
            fix = "Name what `a` and `b` share, with another value, as in {strategy: span}."
            yield ("minus",), f"this gives no second difference. {fix}"
    for metric in contrast.metric or ():
        if not _BUILTIN_METRIC.fullmatch(metric) and metric not in _own_metrics(study):
            fix = "Name one of ours, such as image_r1 or accuracy, or one in tasks.NAME.metrics."
            yield ("metric",), f"{metric} is not a metric. {fix}"


def label_problems(study: LoadedStudy, own: Collection[str]) -> Problems:
    """Check the labels. Only those of the study's `own` file must name something that it has."""
    parts = [part for name in study.grid.names for part in split_arm(name) if part]
    known = [*study.grid.names, *parts, *map(strategy_of, parts), *study.grid.imported]
    known += study.grid.baselines
    known += [*STRATEGIES, *study.variants, *scored_tasks(study), *_own_metrics(study)]
    first_with: dict[str, str] = {}
    for name, label in study.labels.items():
        if label and name not in known and name in own:
            hint = suggest(name, dict.fromkeys(known))
            yield ("labels", name), f"this is no strategy, variant or task of the study. {hint}"
        elif label and name in known and first_with.setdefault(label, name) != name:
            yield ("labels", name), f"{first_with[label]} has this label too. Choose another."


def question_problems(study: LoadedStudy) -> Problems:
    """Check that the study's contrasts and claims name only things that it has."""
    analysis = study.analysis
    names = list(FINDINGS)
    for key, section in (("contrasts", analysis.contrasts), ("claims", analysis.claims)):
        for name, contrast in section.items():
            if name in names:
                yield ("analysis", key, name), "this name is taken. Choose another."
            names.append(name)
            if contrast:
                yield from within(("analysis", key, name), _contrast_problems(study, contrast))
    for key, listed in (("headline", analysis.headline), ("exploratory", analysis.exploratory)):
        for n, name in enumerate(listed):
            if name not in names:
                hint = suggest(name, names)
                yield ("analysis", key, n), f"{name} is no finding, contrast or claim. {hint}"
