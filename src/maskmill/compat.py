"""For workspaces that `maskmill init` made in the first release, with their own copy of the rules.

Those rules take manifests as inputs and go by dates alone, so for them the files are written, and
the repairs made, each time that the Snakefile is read.
"""

from pathlib import Path

from maskmill.files import write_text
from maskmill.planning.inventory import outdated_tables
from maskmill.planning.paths import Paths
from maskmill.planning.plan import Plan
from maskmill.runs import starting


def _outdated_file(table: Path) -> Path:
    return table.with_name(f".{table.stem}.outdated")


class FirstReleasePlan(Plan):
    @property
    def places(self) -> Paths:
        return self.paths

    def score_inputs(self, name: str | None = None) -> list[str]:
        outdated = _outdated_file(self.table(name))
        return super().score_inputs(name) + ([str(outdated)] if outdated.exists() else [])


def write_at_parse(plan: Plan) -> None:
    starting.repair(plan)
    outdated = outdated_tables(plan)
    for table in map(plan.table, (None, *plan.slices)):
        if table in outdated:  # A changed input makes Snakemake gather the table again.
            write_text(_outdated_file(table), str(table.stat().st_mtime_ns))
        else:
            _outdated_file(table).unlink(missing_ok=True)
    starting.write_manifests(plan)
