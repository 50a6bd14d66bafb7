"""A filter on Snakemake's log that leaves a few lines: progress, warnings, failures and findings.

Snakemake's own file in .snakemake/log keeps everything. With `--verbose`, `--printshellcmds` or
`--dry-run`, so does the terminal.
"""

import atexit
import logging
import sys
from collections import Counter
from pathlib import Path
from typing import Any

from maskmill.api.console.messages import cause_in, findings
from maskmill.api.console.progress import ProgressDisplay
from maskmill.planning import budget
from maskmill.planning.plan import Plan

# `Study.run` turns what follows this line into its exception.
FAILURE_PREFIX = "Error: "
_CAUSES_SHOWN = 2
_ROUTINE_EVENTS = ("workflow_started", "run_info", "resources_info")
_ROUTINE_STARTS = (
    *("Config file ", "Assuming unrestricted", "Building DAG", "Using shell", "host: ", "None"),
    *("Conda environments", "SLURM run ID", "MinJobAge", "Provided ", "Rules claiming"),
)
# Snakemake says these of every failed job, and `_report_failure` says it more briefly.
_REPEATED_STARTS = (
    "RuleException:\nCalledProcessError",
    "Exiting because a job",
    "Removing output",
    *("Cannot restore", "Restored previous version"),
)
_REPEATED_END = "At least one job did not complete successfully."
_ACTIVITIES = {
    "downloading": ("download", "download_model", "link_list", "crawl", "shards", "fetch"),
    "preparing data": ("index", "store_parts", "store", "screen", "edits", "pmi"),
    "computing image features": ("features",),
    "training": ("pretrain", "finetune", "finetune_group", "round", "all"),
    "gathering scores": ("scores", "slice_scores"),
    "writing the report": ("report",),
}
_COUNTED = ("downloading", "preparing data", "running notebooks")


def _activity(rule: str) -> str:
    if rule.startswith("notebook_"):
        return "running notebooks"
    return next((name for name, rules in _ACTIVITIES.items() if rule in rules), rule)


def _say(text: str) -> None:
    # `sys.stderr` is looked up each time, since the live display replaces it.
    print(text, file=sys.stderr, flush=True)


class Narrator:
    """Follows a study's jobs through the records that `LogHandler` shows it."""

    def __init__(self, plan: Plan, is_report_outdated: bool) -> None:
        self._plan = plan
        self._is_report_outdated = is_report_outdated  # before any job has run
        self._running: dict[int, str] = {}  # each job's rule, by its id
        self._wildcards: dict[int, dict[str, str]] = {}
        self._due: Counter[str] = Counter()  # the jobs of each activity
        self._done: Counter[str] = Counter()
        self._are_stops: set[bool] = set()  # of the jobs that did not succeed
        self._failed: set[int] = set()
        self._causes: Counter[str] = Counter()
        self._display: ProgressDisplay | None = None
        self._is_brief = False  # The first record tells.

    def start(self) -> None:
        if outlook := self._plan.rounds.outlook():
            _say(outlook)
        self._display = ProgressDisplay(self._plan, self._describe_jobs, self._is_brief)
        self._display.start()
        atexit.register(self.stop)  # After Ctrl-C, Snakemake calls no hook of ours.

    def stop(self) -> None:
        if self._display:
            self._display.stop()

    def succeed(self, has_only_read: bool) -> None:
        is_outdated = has_only_read and self._is_report_outdated
        print("\n".join(findings(self._plan, is_outdated)), flush=True)

    def sum_up_failures(self) -> None:
        if self._failed:
            logs = self._plan.paths.results / "logs"
            _say(
                f"{len(self._failed)} job(s) failed. The logs are in {logs}. Finished work is "
                "kept, so run the study again once the cause is fixed."
            )
            self._failed.clear()

    @property
    def has_only_stops(self) -> bool:
        """Whether the jobs that did not succeed were all ended by `maskmill stop`."""
        return self._are_stops == {True}

    def _describe_jobs(self) -> str:
        """Name what is under way, besides the runs, as in "running notebooks (3 of 8 done)"."""
        activities = dict.fromkeys(map(_activity, list(self._running.values())))
        return ", ".join(
            name + f" ({self._done[name]} of {self._due[name]} done)" * (name in _COUNTED)
            for name in activities
            if name != "training"
        )

    def shows(self, record: logging.LogRecord, is_brief: bool, is_dry_run: bool) -> bool:
        """Note what `record` says, and return whether Snakemake should print it itself."""
        self._is_brief = is_brief
        facts = vars(record)
        event = str(facts.get("event"))
        message = record.getMessage()
        if event == "job_info":
            self._running[facts["jobid"]] = facts["rule_name"]
            self._wildcards[facts["jobid"]] = facts["wildcards"]
        elif event in ("job_finished", "job_error"):
            rule = self._running.pop(facts.get("job_id", facts.get("jobid", -1)), "")
            self._done[_activity(rule)] += 1
        elif event == "run_info":
            for rule, count in facts["stats"].items():
                self._due[_activity(rule)] += count

        if message.startswith("Nothing to be done") and not is_dry_run:
            _say(message)
            print("\n".join(findings(self._plan, self._is_report_outdated)), flush=True)
            return False
        if is_dry_run and message.startswith("This was a dry-run") and self._plan.rounds.outlook():
            _say(self._plan.rounds.outlook())
        is_stop = event == "job_error" and self._was_stopped(facts["jobid"])
        if event == "job_error":
            self._are_stops.add(is_stop)
        elif message.startswith("Will exit after"):  # Snakemake itself has been told to end.
            self._are_stops.add(False)
        if not is_brief:
            return True
        if not self._display:  # No job has started. This may be `--report` or `--lint`.
            return event not in _ROUTINE_EVENTS and not message.startswith(_ROUTINE_STARTS)
        is_repeated = message.startswith(_REPEATED_STARTS) or _REPEATED_END in message
        if event == "job_error":
            if not is_stop:
                self._report_failure(facts)
        elif record.levelno >= logging.WARNING and not is_repeated:
            _say(message)
        return False

    def _was_stopped(self, job: int) -> bool:
        """Return whether the user has stopped one of this job's runs since the plan was made."""
        plan = self._plan
        runs = plan.runs_of(plan.receipt_of(self._wildcards.get(job, {})))
        return any(plan.paths.stopped(run) and run.name not in plan.stopped for run in runs)

    def _report_failure(self, facts: dict[str, Any]) -> None:
        """Print each of the first few causes once, however many jobs have failed of it."""
        if facts["jobid"] in self._failed:
            return
        if self._plan.rounds.could_stop and budget.used_up(self._plan):
            return  # The study ends at its newest look, which is no failure.
        self._failed.add(facts["jobid"])
        logs = [Path(log) for log in facts["log"]]
        cause = cause_in(logs)
        self._causes[cause] += 1
        if self._causes[cause] > 1 or len(self._causes) > _CAUSES_SHOWN:
            return
        remark = (facts["rule_msg"] or "").partition("For further error details")[0].strip()
        if remark and not any(map(Path.is_file, logs)):  # Slurm never started the job.
            cause = ""
        opening = f"{FAILURE_PREFIX}a job of the rule {facts['rule_name']} failed."
        _say(" ".join(filter(None, (opening, remark, cause))))
        if cause and logs:
            _say(f"Its log is {logs[0]}")
