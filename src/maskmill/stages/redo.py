"""Setting a finished run aside, so that the workflow makes it again."""

from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

from maskmill.errors import InputError, suggest
from maskmill.stages.runs import sole_writer
from maskmill.study.recipes import (
    RUN_RECIPES,
    SPEC_FILE,
    FinetuneRecipe,
    Pretraining,
    Recipe,
    read_spec,
)


def set_aside(run: Path) -> list[Path]:
    """Move a run, and the finetunes of its weights, to results/set-aside. Return where they are."""
    if not (run / SPEC_FILE).exists():
        names = sorted(path.parent.name for path in run.parent.glob(f"*/{SPEC_FILE}"))
        near = suggest(run.name, names).partition(" Valid:")[0] if names else ""
        hint = near if near.startswith("Did") else "`maskmill status` lists the runs."
        raise InputError(f"{run}: not the folder of a run that was trained here. {hint}")
    recipe: Recipe = read_spec(run, *RUN_RECIPES)
    folders = [
        spec.parent
        for spec in sorted(run.parent.glob(f"{recipe.label}-*-*/{SPEC_FILE}"))
        if isinstance(recipe, Pretraining)
        and read_spec(spec.parent, FinetuneRecipe).parent.name == recipe.name
    ]
    aside = run.absolute().parent.parent / "set-aside" / f"{datetime.now(UTC):%Y-%m-%dT%H%M%S.%f}"
    with ExitStack() as held:
        for folder in (*folders, run):
            held.enter_context(sole_writer(folder))
        aside.mkdir(parents=True)
        # The finetunes go first: a crash between two moves then leaves no orphan.
        return [folder.rename(aside / folder.name) for folder in (*folders, run)][::-1]
