"""For workspaces that `maskmill init` made in the first release, with their own copy of the rules.

Those rules take manifests as inputs and go by dates alone, so for them the files are written, and
the repairs made, each time that the Snakefile is read.
"""

import uuid
from pathlib import Path

from maskmill.files import write_text
from maskmill.planning.inventory import Outdated
from maskmill.planning.paths import Paths
from maskmill.planning.plan import Plan
from maskmill.runs import starting


def _outdated_file(table: Path) -> Path:
    return table.with_name(f".{table.stem}.outdated")


class FirstReleasePlan(Plan):
    @property
    def places(self) -> Paths:
        return self.paths

    def rank(self, receipt: Path) -> int:
        return self.queue_position(receipt)

    def score_inputs(self, name: str | None = None) -> list[str]:
        outdated = _outdated_file(self.table(name))
        return super().score_inputs(name) + ([str(outdated)] if outdated.exists() else [])


def write_at_parse(plan: Plan, found: Outdated) -> None:
    starting.repair(plan)
    for table in map(plan.table, (None, *plan.slices)):
        # A changed input makes Snakemake gather the table again, and redo all that follows from it.
        is_stale = table in found.outputs or (table == plan.table() and bool(found.files))
        if is_stale and (table.exists() or (table == plan.table() and found.files)):
            write_text(_outdated_file(table), uuid.uuid4().hex)
        else:
            _outdated_file(table).unlink(missing_ok=True)
    starting.write_manifests(plan)
