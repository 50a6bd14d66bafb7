"""One attempt at a run: where it writes, and the user's code that it runs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from maskmill.files import read_json
from maskmill.planning.datasets import SOURCE_PATHS_FILE
from maskmill.planning.paths import Paths
from maskmill.planning.progress import LOG_FILE, Meter
from maskmill.planning.recipes import Imported, Pretraining
from maskmill.plugins import Plugin
from maskmill.settings import ComputeSettings


@dataclass(frozen=True)
class Attempt:
    folder: Path
    scratch: Path
    paths: Paths
    compute: ComputeSettings
    meter: Meter

    def note(self, message: str) -> None:
        """Snakemake deletes its own log before each attempt. The run's log keeps them all."""
        if self.meter.writes:
            with suppress(OSError), (self.folder / LOG_FILE).open("a") as log:
                print(datetime.now(UTC).isoformat(timespec="seconds"), message, file=log)

    def training_reporter(self) -> Callable[[int, int], None]:
        show, has_begun = self.meter.reporter("training"), False

        def report(step: int, steps: int) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                self.note(f"training from step {step - 1} of {steps}")
            show(step, steps)

        return report


def stored_plugins(recipe: Pretraining | Imported, folder: Path) -> dict[str, Plugin]:
    """Return the user's strategy, objectives and family by name, with the code that named the run.

    `folder` says where their files were, which matters for what they read and for line numbers.
    """
    if isinstance(recipe, Imported) or not (recipe.code or recipe.plugins):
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
    if recipe.code and (name := recipe.strategy):
        plugins[name] = Plugin(name, recipe.code, file_of(name, "module"), recipe.helpers or {})
    return plugins
