"""Which outputs a Snakemake command asks for, and how Snakemake learns that one is stale.

Both go through input functions, which Snakemake calls once for each job that its targets need.
"""

import atexit
import os
import time
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from maskmill.core.files import write_text
from maskmill.planning.plan import Plan

_YEAR = 365 * 24 * 3600


class Demand:
    """Gives each rule its input function. `stale` has the outputs that must be made again."""

    def __init__(self, plan: Plan, stale: set[Path]) -> None:
        self._plan = plan
        self._stale = stale
        self._by_name = {recipe.name: recipe for recipe in plan.recipes.values()}
        self.asked: set[Path] = set()
        # Snakemake goes by dates, so a stale job gets this file, which is newer than any output.
        self._newer = Path(".snakemake", f"outdated-{uuid.uuid4().hex[:8]}")

    def _inputs(self, *outputs: Path) -> list[str]:
        self.asked.update(outputs)
        if self._stale.isdisjoint(outputs):
            return []
        if not self._newer.exists():
            write_text(self._newer, "")
            atexit.register(self._newer.absolute().unlink, missing_ok=True)
            latest = max((path.stat().st_mtime for path in self._stale if path.exists()), default=0)
            os.utime(self._newer, (0, max(latest, time.time()) + _YEAR))
        return [str(self._newer)]

    def of(self, output: Path) -> Callable[[Any], list[str]]:
        """Return the input function of the rule with this first output, wildcards and all."""
        return lambda wildcards: self._inputs(Path(str(output).format_map(dict(wildcards.items()))))

    def of_recipe(self, wildcards: Any) -> list[str]:
        """The input function of each rule whose wildcard `name` is a run or a cache folder."""
        if (receipt := self._plan.receipt_of(wildcards)) in self._plan.jobs:
            return self._inputs(receipt)
        recipe = self._by_name.get(wildcards.name)
        return self._inputs(self._plan.output(recipe)) if recipe else []

    def start(self) -> set[Path]:
        """Return the outputs that are about to be made. Call this before the first job."""
        if self._newer.exists():  # Snakemake fails a job whose output is older than an input.
            os.utime(self._newer, (0, _YEAR))
        return {path for path in self.asked if path in self._stale or not path.exists()}
