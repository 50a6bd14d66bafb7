"""Reusing the runs of a user's strategy that an earlier release named.

That release did not hash the modules that a strategy imports (its helpers) into a run's name.
"""

import hashlib
import json
from dataclasses import replace
from pathlib import Path

from maskmill.files import read_json, write_json
from maskmill.planning.paths import Paths
from maskmill.planning.recipes import Pretraining
from maskmill.runs.result import RESULT_FILE

# In such a run's folder: a digest of the helpers as they were when it was first reused.
_HELPERS_FILE = "helpers.json"


class EarlierRuns:
    """Finds runs under their earlier names.

    Nothing records which helpers such a run used, so it is reused until a helper is edited.
    """

    def __init__(self, paths: Paths, record: str | None) -> None:
        self._paths = paths
        self._record = Path(record, "runs") if record else None
        self._digests: dict[Path, str] = {}
        self._helpers: dict[str, list[str]] = {}  # by strategy

    def _exists(self, recipe: Pretraining) -> bool:
        recorded = self._record and (self._record / recipe.name / RESULT_FILE).exists()
        return bool(recorded) or self._paths.started(recipe)

    def reuse(self, recipe: Pretraining) -> Pretraining:
        """Return the same run under its earlier name if that exists, and else `recipe`."""
        if not recipe.helpers or self._exists(recipe):
            return recipe
        earlier = replace(recipe, helpers=None)
        digest = hashlib.sha256(json.dumps(recipe.helpers, sort_keys=True).encode()).hexdigest()
        path = self._paths.folder(earlier) / _HELPERS_FILE
        is_edited = path.exists() and read_json(path, "manifest")["sha256"] != digest
        if is_edited or not self._exists(earlier):
            return recipe
        self._digests[path] = digest
        self._helpers[str(recipe.strategy)] = list(recipe.helpers)
        return earlier

    def notes(self) -> list[str]:
        """Return a caveat for each strategy whose runs were reused."""
        return [
            f"Runs of {strategy} are reused from a release that did not record its helper modules "
            f"({', '.join(helpers)}). If those changed after the runs began, set the runs aside "
            "with `maskmill redo`."
            for strategy, helpers in self._helpers.items()
        ]

    def remember(self) -> None:
        """Save the helpers' digest in each reused run, so that a later edit is noticed."""
        for path, digest in self._digests.items():
            write_json(path, "manifest", {"sha256": digest})
