"""What a user can do to one run: stop it, bring it back, or have it made again."""

import difflib
from contextlib import ExitStack
from pathlib import Path

from maskmill.core import slurm
from maskmill.core.errors import InputError
from maskmill.core.files import write_text
from maskmill.runs.execute import lock_run
from maskmill.runs.ledger import save_all_ledgers
from maskmill.runs.meter import mark, read_or_empty
from maskmill.study.recipes.base import Recipe
from maskmill.study.recipes.paths import RESULT_FILE, STOP_FILE, Paths
from maskmill.study.recipes.runs import FinetuneRecipe, Pretraining
from maskmill.study.recipes.specs import SPEC_FILE, read_spec


def no_such_run(run: Path) -> InputError:
    """Return the error for a path that is not a run's folder, with a similar name if any."""
    names = sorted(path.parent.name for path in run.parent.glob(f"*/{SPEC_FILE}"))
    near = difflib.get_close_matches(run.name, names, n=1, cutoff=0.9)  # not another seed or arm
    hint = f"Did you mean {near[0]!r}?" if near else "`maskmill status` lists the runs."
    return InputError(f"{run}: not the folder of a run whose study has been started here. {hint}")


def _require_run(run: Path) -> None:
    if not (run / SPEC_FILE).exists():
        raise no_such_run(run)


def finetunes_of(run: Path, recipe: Pretraining) -> list[Path]:
    """Return the folders of the scored runs that start from this pretraining run."""
    folders = [spec.parent for spec in sorted(run.parent.glob(f"{recipe.label}-*-*/{SPEC_FILE}"))]
    return [
        folder for folder in folders if read_spec(folder, FinetuneRecipe).parent.name == recipe.name
    ]


def stop(run: Path) -> None:
    """Have an unfinished run save its work and end. Its studies then go on without it."""
    _require_run(run)
    if (run / RESULT_FILE).exists():
        raise InputError(f"{run}: it has finished, so there is nothing to stop.")
    write_text(run / STOP_FILE, "")
    # A job that runs finds that file. One that is queued for this run alone need not wait to.
    queue = slurm.jobs_for(run.absolute().parent.parent) or []
    for job in queue:
        is_alone = sum(other.id == job.id for other in queue) == 1
        if job.state == "PENDING" and job.comment.endswith(run.name) and is_alone:
            slurm.run_command("scancel", job.id)


def resume(run: Path) -> None:
    """Undo `stop`."""
    _require_run(run)
    if not (run / STOP_FILE).exists():
        raise InputError(f"{run}: it was not stopped. `maskmill status` names the runs that were.")
    (run / STOP_FILE).unlink()
    if read_or_empty(run).get("state") == "stopped":
        mark(run, "waiting")


def set_aside(run: Path) -> list[Path]:
    """Move a run, and any finetunes of its weights, to results/set-aside.

    Return the new folders, with that of `run` first.
    """
    _require_run(run)
    recipe: Recipe = read_spec(run, Pretraining, FinetuneRecipe)
    folders = finetunes_of(run, recipe) if isinstance(recipe, Pretraining) else []
    paths = Paths.of(results=run.absolute().parent.parent)
    aside = paths.set_aside()
    with ExitStack() as locks:
        for folder in (*folders, run):
            locks.enter_context(lock_run(folder))
        save_all_ledgers(paths)
        write_text(paths.redone(recipe.name), "")
        aside.mkdir(parents=True)
        # The finetunes go first: a crash between two moves then leaves no orphan.
        moved = [folder.rename(aside / folder.name) for folder in (*folders, run)]
    return moved[::-1]
