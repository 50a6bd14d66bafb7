"""Support for workspaces that the first release's `maskmill init` made.

They have their own copy of the rules, which take manifests as inputs and go by dates alone. So
for them the manifests are written, and the repairs made, each time that the Snakefile is read.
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
    """A plan that also has the names which the first release's rules use."""

    @property
    def places(self) -> Paths:
        return self.paths

    def rank(self, receipt: Path) -> int:
        return self.queue_position(receipt)

    def score_inputs(self, name: str | None = None) -> list[str]:
        outdated = _outdated_file(self.table(name))
        return super().score_inputs(name) + ([str(outdated)] if outdated.exists() else [])


def write_at_parse(plan: Plan, found: Outdated) -> None:
    """Make the repairs and write the manifests, and make each stale table look out of date."""
    starting.repair(plan)
    for table in map(plan.table, (None, *plan.slices)):
        has_stale_products = table == plan.table() and bool(found.files)
        if has_stale_products or (table in found.outputs and table.exists()):
            # A changed input makes Snakemake gather the table again, and redo all that follows.
            write_text(_outdated_file(table), uuid.uuid4().hex)
        else:
            _outdated_file(table).unlink(missing_ok=True)
    starting.write_manifests(plan)
