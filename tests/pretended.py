"""A study's rounds without Snakemake or torch: each run gets the score that a function gives it."""

import json
import zlib

import numpy as np
from outcomes import outcomes_of
from runs import plan_of

from maskmill.analysis import Answers, deciding
from maskmill.core.result import write_result
from maskmill.planning import starting
from maskmill.runs.scores import gather
from maskmill.scoring.metrics import scores_of
from maskmill.scoring.outcomes import outcomes_path, write_outcomes
from maskmill.study.recipes.runs import Pretraining

IMAGES = 400


def _score(folder, run, value):
    """Write outcomes whose mean is `value`, give or take 0.3 points."""
    scores = []
    for split in run.settings.splits:
        random = np.random.default_rng(zlib.crc32(run.name.encode()))
        credit = (value + random.normal(0, 6, IMAGES)) / 100
        rows = np.arange(IMAGES)
        columns = {"credit": credit, "baseline": 0 * credit, "row": rows, "words": 3 + rows % 2}
        outcomes = outcomes_of("questions", question=columns)
        write_outcomes(outcomes_path(folder, split), outcomes)
        scores += [score | {"split": split} for score in scores_of(outcomes)]
    inputs = {"data": {}, "parent_sha256": "any"}
    result = {"inputs": inputs, "weights_sha256": "any", "outcomes": run.settings.splits}
    write_result(folder, result | {"scores": scores})


def train(plan, truth, runs=None):
    """Finish the due runs, each in an hour. `truth(arm, run)` is a score, or None to diverge."""
    starting.write_manifests(plan)
    starting.write_specs(plan)
    for run in [run for run in runs or plan.runs if not plan.done(run)]:
        folder = plan.paths.folder(run)
        (folder / "device-seconds.json").write_text(json.dumps({"attempt": 3600}))
        if isinstance(run, Pretraining):
            write_result(folder, {"inputs": {"data": {}}, "weights_sha256": "any"})
        elif (value := truth(plan.experiment_of(run).name, run)) is None:
            (folder / "diverged.txt").write_text("")
        else:
            _score(folder, run, value)


def one_round(folder, text, truth):
    """Plan the study from its files, as a new process would, and run one round of it."""
    plan = plan_of(folder, text)
    if plan.rounds.looks and not plan.is_searching:
        deciding.store_plan(plan)
    train(plan, truth)
    deciding.decide(plan)


def finished(folder, text, truth):
    """Run the study to its scores, and return its last plan."""
    while (plan := plan_of(folder, text)).rounds.is_pending:
        one_round(folder, text, truth)
    train(plan, truth)
    gather(plan.out / "study.json", plan.paths.runs, plan.table(), True, plan.record.runs)
    return plan


def claims_of(plan):
    return {row["id"]: row for row in Answers(plan.table()).claims}


def seeds_of(plan):
    """Return the pretraining seeds of each arm's scored runs."""
    seeds = {}
    for cell in plan.cells:
        seeds.setdefault(cell.strategy, set()).add(cell.recipe.parent.seed)
    return seeds
