"""One attempt at a run: where it writes, and the user's code that it runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from maskmill.core.files import read_json
from maskmill.core.plugins import Plugin
from maskmill.core.settings import ComputeSettings
from maskmill.runs.meter import LOG_FILE, Meter
from maskmill.study.recipes.datasets import SOURCE_PATHS_FILE
from maskmill.study.recipes.paths import Paths
from maskmill.study.recipes.runs import AnyParent, Pretraining


@dataclass(frozen=True)
class Attempt:
    """One try at carrying out a run. A run that is stopped or fails takes several."""

    folder: Path  # the run's own, in the results
    scratch: Path  # for checkpoints and partial scores; it is removed when the run finishes
    paths: Paths
    compute: ComputeSettings
    meter: Meter  # records device time and progress

    def note(self, message: str) -> None:
        """Append a line to the run's own log, on rank 0 only.

        That log covers all attempts, whereas Snakemake deletes its log before each one.
        """
        if self.meter.writes:
            with suppress(OSError), (self.folder / LOG_FILE).open("a") as log:
                print(datetime.now(UTC).isoformat(timespec="seconds"), message, file=log)

    def training_reporter(self) -> Callable[[int, int], None]:
        """Return a progress callback for the loop. It also logs the step that training began at."""
        write_progress = self.meter.reporter("training")
        has_begun = False

        def report(step: int, steps: int) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                self.note(f"training from step {step - 1} of {steps}")
            write_progress(step, steps)

        return report


def stored_plugins(recipe: AnyParent, folder: Path) -> dict[str, Plugin]:
    """Return the user's strategy, objectives and family by name, with the recipe's stored code.

    The run's `folder` records where their files were. That matters for the files that the code
    reads, and for the line numbers in error messages.
    """
    if not isinstance(recipe, Pretraining) or not (recipe.code or recipe.plugins):
        return {}
    path = folder / SOURCE_PATHS_FILE
    files = read_json(path, "manifest")["paths"] if path.exists() else {}

    def file_of(name: str, key: str) -> str:
        module = name.partition(":")[0].replace(".", "/")
        return files.get(key) or str(Path(f"{module}.py").absolute())

    plugins = {
        name: Plugin(name, stored.code, file_of(name, name), stored.helpers)
        for name, stored in (recipe.plugins or {}).items()
    }
    strategy = recipe.strategy
    if recipe.code and strategy:
        file = file_of(strategy, "module")
        plugins[strategy] = Plugin(strategy, recipe.code, file, recipe.helpers or {})
    return plugins
