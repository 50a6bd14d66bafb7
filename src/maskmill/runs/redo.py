"""WorkflowConfig a finished run aside, so that the workflow makes it again."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from maskmill.errors import InputError, suggest
from maskmill.planning.recipes import FinetuneRecipe, Pretraining, Recipe
from maskmill.planning.specs import SPEC_FILE, read_spec
from maskmill.runs.execute import lock_run


def set_aside(run: Path) -> list[Path]:
    """Move a run, and the finetunes of its weights, to results/set-aside. Return where they are."""
    if not (run / SPEC_FILE).exists():
        names = sorted(path.parent.name for path in run.parent.glob(f"*/{SPEC_FILE}"))
        near = suggest(run.name, names).partition(" Valid:")[0] if names else ""
        hint = near if near.startswith("Did") else "`maskmill status` lists the runs."
        raise InputError(f"{run}: not the folder of a run that was trained here. {hint}")
    recipe: Recipe = read_spec(run, Pretraining, FinetuneRecipe)
    folders = [
        spec.parent
        for spec in sorted(run.parent.glob(f"{recipe.label}-*-*/{SPEC_FILE}"))
        if isinstance(recipe, Pretraining)
        and read_spec(spec.parent, FinetuneRecipe).parent.name == recipe.name
    ]
    aside = run.absolute().parent.parent / "set-aside" / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"
    with ExitStack() as held:
        for folder in (*folders, run):
            held.enter_context(lock_run(folder))
        aside.mkdir(parents=True)
        # The finetunes go first: a crash between two moves then leaves no orphan.
        return [folder.rename(aside / folder.name) for folder in (*folders, run)][::-1]
