"""The decisions of a study's rounds: its plan before the first score, its winners and its looks.

`workflow.py` calls these while it holds the study's lock. Each is written whole or not at all.
"""

import statistics
import tempfile
from datetime import UTC, datetime
from pathlib import Path

from maskmill.analysis.claims.looks import look_at, settle
from maskmill.analysis.claims.own import own_question
from maskmill.analysis.claims.verdicts import NOT_TESTABLE
from maskmill.analysis.measurements import Measurements
from maskmill.analysis.measures import main_metrics
from maskmill.analysis.scores import study_of
from maskmill.core.errors import InputError, MaskmillError
from maskmill.core.result import RESULT_FILE, read_result
from maskmill.planning import budget
from maskmill.planning.decisions import Family, Look, PlannedClaim, Trial
from maskmill.planning.hindsight import scored_so_far, was_seen
from maskmill.planning.manifests import gather_finished
from maskmill.planning.plan import Plan
from maskmill.planning.rounds import config_of
from maskmill.planning.tuning import arm_name, arm_of
from maskmill.runs.meter import hours_spent
from maskmill.study.recipes.base import present


def claims_as_planned(plan: Plan) -> list[PlannedClaim]:
    """Return the claims that looks judge, each with the configs that it will compare.

    A claim that could never be judged is refused here, before its runs are paid for.
    """
    rounds = plan.rounds
    measured = Measurements.of_plan(plan)
    found = []
    first_with: dict[object, str] = {}
    for name, claim in rounds.claims.items():
        asked = rounds.test_of(claim)
        question = own_question(measured, name, asked, claim.family)
        where = f"{plan.file}: analysis.claims.{name}"
        if not question.result:
            raise InputError(f"{where}: no look could judge this. {question.why_not}")
        if (first := first_with.setdefault(question.result.key, name)) != name:
            raise InputError(f"{where}: it makes the same test as {first}. Remove one.")
        configs = list(dict.fromkeys(each[:3] for each in question.result.compared))
        splits = sorted({split for *_, split in question.result.compared})
        digests = rounds.digests(configs, rounds.looks)
        found.append(
            PlannedClaim(name=name, asked=asked, configs=configs, splits=splits, runs=digests)
        )
    return found


def store_plan(plan: Plan) -> None:
    """Store the claims that are new, and mark those that come too late to count as planned."""
    rounds = plan.rounds
    families = rounds.decisions.families
    scored = scored_so_far(plan, plan.paths.runs, plan.record.runs)

    def has_scores(claim: PlannedClaim) -> bool:
        return was_seen(
            [(*each, split) for each in claim.configs for split in claim.splits], scored
        )

    # The manifest still lists the runs of the last start, before any edit of their settings.
    earlier = {
        (run["strategy"], run["rate"], run["task"])
        for run in (study_of(plan.table()).get("runs", ()) if families else ())
        if not run["control"] and (plan.paths.runs / run["run"] / RESULT_FILE).exists()
    }

    def has_begun(claim: PlannedClaim) -> bool:
        return bool(claim.looks or has_scores(claim) or earlier & set(claim.configs))

    for family in list(families):
        held = [claim for of, claim in rounds.planned.values() if of is family]
        asked = [claim for claim in rounds.claims.values() if claim.family == family.name]
        is_edited = not len(held) == len(asked) == len(family.claims)
        # A plan may be edited freely for as long as none of its runs has a score.
        if is_edited and not any(map(has_begun, family.claims)):
            families.remove(family)
    rounds.find_planned()
    stored = [claim for family in families for claim in family.claims]
    looked_at = {split for claim in filter(has_begun, stored) for split in claim.splits}
    new: dict[str, list[PlannedClaim]] = {}
    for claim in (each for each in claims_as_planned(plan) if each.name not in rounds.planned):
        name = rounds.claims[claim.name].family
        if has_scores(claim):
            claim.exploratory = "some of its runs were scored before it was planned"
        elif looked_at & set(claim.splits):
            claim.exploratory = "it was added or changed after this study's first score"
        elif any(family.name == name for family, _ in rounds.planned.values()):
            claim.exploratory = "it joined its family after that family's first score"
        new.setdefault(name, []).append(claim)
    now = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} UTC"
    configs = list(dict.fromkeys(map(config_of, rounds.grid.cells)))
    for name, claims in new.items():
        families.append(
            Family(name=name, stored=now, looks=rounds.looks, configs=configs, claims=claims)
        )
    rounds.find_planned()
    rounds.decisions.write(plan.rounds_file)


def _dev_score(plan: Plan, trial: Trial) -> float | None:
    """Return the mean of a trial's main metrics over its seeds, or None if any seed diverged."""
    values = []
    for name in trial.runs:
        if plan.paths.diverged(plan.rounds.tuning.cells[name].recipe):
            return None
        scores = {s["metric"]: s["value"] for s in read_result(plan.paths.runs / name)["scores"]}
        values += [scores[metric] for metric in main_metrics(scores)]
    return round(statistics.fmean(values), 6)


def _choose_winners(plan: Plan) -> list[str]:
    """Decide each search, and return the arms whose every trial diverged. The first wins a tie."""
    lost = []
    for search in plan.rounds.tuning.undecided:
        for trial in search.trials:
            trial.value = _dev_score(plan, trial)
        if finite := [trial for trial in search.trials if trial.value is not None]:
            max(finite, key=lambda trial: trial.value or 0).chosen = True
            plan.rounds.decisions.searches.append(search)
        else:
            lost.append(arm_name(search.strategy, search.rate))
    return lost


def _take_looks(plan: Plan) -> None:
    rounds = plan.rounds
    with tempfile.TemporaryDirectory() as scratch:
        measured = Measurements.read(gather_finished(plan, Path(scratch)))
    judged = []
    for name in rounds.open:
        family, claim = rounds.planned[name]
        seeds = family.looks[len(claim.looks)]
        at_look = measured.only(rounds.study.grid.pretrain_seeds[:seeds], family.configs)
        question = own_question(at_look, name, claim.asked, family.name)
        if question.result:
            claim.looks.append(look_at(question.result, claim.asked, seeds, family.looks))
        else:
            claim.looks.append(Look(seeds=seeds, verdict=NOT_TESTABLE, notes=[question.why_not]))
        judged.append(claim)
    for family in rounds.decisions.families:
        settle(family, judged)


def falls_short(plan: Plan) -> bool:
    """Return whether this look would pass the budget, going by what earlier seeds have taken."""
    taken: dict[tuple, list[float]] = {}
    unfinished = []
    for cell in plan.unstopped(plan.cells):
        for run in present(cell.recipe.parent, cell.recipe):
            kind = (*arm_of(cell), cell.task if run is cell.recipe else "")
            hours = hours_spent(plan.paths.folder(run))
            if plan.paths.finished(run):
                taken.setdefault(kind, []).append(hours)
            elif run.name not in plan.record.names:
                unfinished.append((run.name, kind, hours))
    # The quickest seed is the measure, so that a look which may fit is tried.
    needed = sum(max(0, min(taken.get(kind, [0])) - hours) for _, kind, hours in set(unfinished))
    cap = plan.study.budget.gpu_hours
    return bool(cap and unfinished and budget.spent(plan) + needed >= cap)


def stop_for_budget(plan: Plan) -> None:
    """End the open claims at their newest look, for as long as the budget is not raised."""
    plan.rounds.decisions.stopped_at = plan.study.budget.gpu_hours
    plan.rounds.decisions.write(plan.rounds_file)


def decide(plan: Plan) -> None:
    """Make and store the decision that ends this round."""
    if plan.is_searching and plan.unstopped(plan.searching) != plan.searching:
        raise MaskmillError(
            f"{plan.name}: every arm must get the same search, so it is not decided. "
            f"{plan.stop_notice()} Or take that run's value out of tune.over."
        )
    due = (cell.recipe for cell in plan.unstopped(plan.searching or plan.cells))
    if unfinished := [run.name for run in due if not plan.done(run)]:
        raise MaskmillError(
            f"{plan.name}: {unfinished[0]} is not finished, so this round cannot be decided. Run "
            "the study again, without options that leave jobs out."
        )
    lost = []
    if plan.rounds.tuning.undecided:
        lost = _choose_winners(plan)
    elif plan.rounds.open:
        _take_looks(plan)
    plan.rounds.decisions.write(plan.rounds_file)
    if lost:
        raise MaskmillError(
            f"{plan.file}: tune.over: every combination diverged for {', '.join(lost)}. Add "
            "gentler values, such as a lower learning rate. The finished runs are kept."
        )
