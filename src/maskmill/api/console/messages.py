"""The texts that end a run: why a job failed, or what the study found."""

import re
import tempfile
from collections.abc import Sequence
from pathlib import Path

from maskmill.core.files import DISK_FULL, nearest_existing, read_json
from maskmill.planning.manifests import GENERATED_CAVEAT
from maskmill.planning.plan import Plan
from maskmill.planning.replaced import inline_yaml

_CAUSE_LINES = 14
_MOST_FINDINGS = 8
_TAIL_BYTES = 1 << 16
_SRUN_EPILOGUE = re.compile(r"srun: .*(Exited with exit code|Terminating StepId)")


def _tail(log: Path) -> list[str]:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _TAIL_BYTES))
        lines = file.read().decode(errors="replace").strip().splitlines()
    # Once a task has failed, srun adds only that it has.
    return [line for line in lines if not _SRUN_EPILOGUE.match(line)]


def _full_disk(log: Path) -> Path | None:
    """Return the log's folder if nothing can be written there, be it for space or for a quota."""
    folder = nearest_existing(log.parent)
    try:
        with tempfile.TemporaryFile(dir=folder) as trial:
            trial.write(bytes(_TAIL_BYTES))
    except OSError as error:
        return folder if error.errno in DISK_FULL else None
    return None


def cause_in(logs: Sequence[Path]) -> str:
    """Return maskmill's own error in a failed job's logs, or else the end of a traceback."""
    for log in filter(Path.is_file, logs):
        lines = _tail(log)
        errors = [n for n, line in enumerate(lines) if line.startswith("Error: ")]
        if errors:
            # The first one is the cause. Other ranks only repeat it, or say that a rank failed.
            end = errors[1] if len(errors) > 1 else len(lines)
            return "\n".join(lines[errors[0] : end][:_CAUSE_LINES]).removeprefix("Error: ")
        if lines:
            return "\n".join(["Its log ends:", *lines[-_CAUSE_LINES:]])
    if logs and (full := _full_disk(logs[0])):
        return f"It left no message, because the disk of {full} is full. Free some space."
    return "It left no message. The system may have killed it, for example for lack of memory."


def winners(plan: Plan) -> list[str]:
    """Return the search's winners as lines of YAML, which another study can use as they are."""
    chosen = [
        {"strategy": search.strategy, "rate": search.rate, "settings": search.winner.settings}
        for search in plan.rounds.tuning.searches.values()
        if search.winner
    ]
    if not (chosen and plan.study.tune):
        return []
    chosen += [winner.model_dump() for winner in plan.study.tune.winners]
    lines = [
        "# The winners on dev. A study with these lines uses them, and does not search.",
        "tune:",
    ]
    lines += [f"  seeds: {list(plan.study.tune.seeds)}", "  winners:"]
    lines += [f"    - {inline_yaml(winner)}" for winner in chosen]
    return lines + [f"# {edge}" for edge in plan.rounds.tuning.edges()]


def looked(plan: Plan) -> list[str]:
    """Return a sentence on each claim's newest look."""
    lines = []
    for name, (_, claim) in plan.rounds.planned.items():
        if claim.looks:
            look = claim.looks[-1]
            verdict = "open" if plan.rounds.next_look(name) else look.verdict
            estimate = "" if look.estimate is None else f" ({look.estimate:+.2f} points)"
            is_late = claim.exploratory or name in plan.study.analysis.exploratory
            late = ", but this test was chosen after the fact" if is_late else ""
            lines.append(f"At {look.seeds} seeds, {name} is {verdict}{estimate}{late}.")
    return lines


def findings(plan: Plan, is_report_outdated: bool = False) -> list[str]:
    """Return the sentences on the first screen of the study's report, and the report's path."""
    report = plan.out / "report.html"
    listed = plan.out / "findings.json"
    opening = list(filter(None, (*winners(plan), plan.stop_notice())))
    if is_report_outdated or not (report.exists() and listed.exists()):
        return [*opening, f"The results are in {plan.out}"]
    sentences = read_json(listed, "manifest")["sentences"]
    lines = [f"- {sentence}" for sentence in sentences[:_MOST_FINDINGS]]
    if lines:
        lines.insert(0, "Findings:")
        if any(cell.recipe.store.source.generated for cell in plan.cells):
            lines.append(GENERATED_CAVEAT)
    return [*opening, *lines, f"The report is {report}"]
