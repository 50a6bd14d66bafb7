"""Adding outcomes to a finished run that has none. Its result.json and weights stay as they are."""

import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

from maskmill.core.errors import InputError
from maskmill.core.plugins import user_errors
from maskmill.core.result import read_result
from maskmill.core.settings import ComputeSettings
from maskmill.runs.attempt import Attempt
from maskmill.runs.execute import lock_run
from maskmill.runs.meter import Meter
from maskmill.runs.outcomes import largest_change
from maskmill.runs.steering import finetunes_of, no_such_run
from maskmill.scoring.outcomes import outcome_files, outcomes_path, write_outcomes
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.paths import RESULT_FILE, Paths
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import SPEC_FILE, read_spec


@dataclass(frozen=True)
class Rescored:
    """What rescoring did to one run. Printing it gives a line for the user."""

    run: str
    added: list[str]  # the splits that got outcomes
    largest_change: float = 0.0  # of a score, in points

    def __str__(self) -> str:
        if not self.added:
            return f"{self.run}: has its outcomes already."
        agreement = (
            f"differ from its recorded scores by up to {self.largest_change:.2f} points"
            if self.largest_change > 1e-6
            else "give its recorded scores"
        )
        return f"{self.run}: added the outcomes on {' and '.join(self.added)}, which {agreement}."


def _require_data(run: Path, recipe: FinetuneRecipe, paths: Paths) -> None:
    """Raise InputError, with the command that builds it, if any data of the run is missing."""
    needed = [part for part in recipe.parts() if part.cache_folder and part != recipe.audit]
    markers = [paths.folder(part) / part.marker for part in needed]
    absent = [shlex.quote(os.path.relpath(path)) for path in markers if not path.exists()]
    if absent:
        raise InputError(
            f"{run}: its data is not prepared. Give --cache if it is elsewhere, or build it with "
            f"`snakemake --cores all {' '.join(absent)} --config study=ITS_STUDY`."
        )


def _rescore_run(run: Path, paths: Paths, compute: ComputeSettings) -> Rescored:
    result = read_result(run)
    missing_splits = sorted(
        {score["split"] for score in result["scores"]} - set(outcome_files(run))
    )
    if not missing_splits:
        return Rescored(run.name, [])
    recipe = read_spec(run, FinetuneRecipe)
    _require_data(run, recipe, paths)
    from maskmill.runs.finetune import Finetuner
    from maskmill.training import hardware

    hardware.join_ranks(compute)
    # Partial scores are kept in this folder, so the same command resumes after a stop.
    scratch = paths.cache / "runs" / f"{run.name}.rescore"
    with lock_run(run), user_errors():
        attempt = Attempt(run, scratch, paths, compute, Meter(run, compute.devices))
        by_split = Finetuner(attempt, recipe).score_again(result)
        shutil.rmtree(scratch, ignore_errors=True)
        scored = {split: found for split in missing_splits if (found := by_split[split].outcomes)}
        try:
            changes = [largest_change(result, *each) for each in scored.items()]
        except ValueError as error:
            raise InputError(
                f"{run}: {error}, so no outcomes were added. Rescore it on the kind of device "
                "that scored it, or run `maskmill redo` on it."
            ) from None
        for split, outcomes in scored.items():
            write_outcomes(outcomes_path(run, split), outcomes)
    return Rescored(run.name, missing_splits, max(changes, default=0))


def rescore(run: Path, cache: Path | None, compute: ComputeSettings) -> list[Rescored]:
    """Add the missing outcomes to a run or, given a pretraining run, to its finished finetunes."""
    if not (run / SPEC_FILE).exists():
        raise no_such_run(run)
    if not (run / RESULT_FILE).exists():
        raise InputError(f"{run}: this run is not finished. The workflow gives it its outcomes.")
    recipe: Recipe = read_spec(run, Pretraining, FinetuneRecipe)
    runs = finetunes_of(run, recipe) if isinstance(recipe, Pretraining) else [run]
    paths = Paths.of(results=run.absolute().parent.parent, cache=cache)
    return [
        _rescore_run(folder, paths, compute) for folder in runs if (folder / RESULT_FILE).exists()
    ]
