"""Deciding which jobs go to Slurm, and when.

That covers retries and their back-off, bad nodes, the limit on jobs, the budget and the check of
the site. These arguments mean the same throughout:

output: the path of a job's first output, which identifies the job.
request: the job's Snakemake resources.
queue: the jobs that Slurm lists now for this results folder.
"""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maskmill.cluster.attempts import SUCCESSOR_VARIABLE, AttemptFiles, Attempts
from maskmill.cluster.doctor import SiteCheck, SiteCheckRunner
from maskmill.cluster.findings import Verdict
from maskmill.cluster.requests import asks_for_gpus
from maskmill.core import slurm
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.status import progress_mark

Request = Mapping[str, Any]

_MAX_BACKOFF_SECONDS = 1800
# A job that ends in one of these states without progress may have run on a bad node that Slurm
# believes to be healthy.
_BAD_NODE_STATES = ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")


class SubmissionPolicy:
    """Keeps the history of one workflow's jobs, and tells the executor what to do with each."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.site = plan.site
        self.job_name_prefix = slurm.job_name_prefix(plan.paths.results)
        self._files = AttemptFiles(plan.paths.results)
        self._attempts: dict[str, Attempts] = {}
        self._printed: set[str] = set()
        self._site_check: SiteCheckRunner | None = None
        self._verdict: Verdict | None = None
        self._budget_message: str | None = None
        # These are times on the clock of `time.monotonic`.
        self._retry_at: dict[str, float] = {}
        self._next_budget_check = 0.0
        self._next_site_check_poll = 0.0

    def print_once(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            print(message, file=sys.stderr, flush=True)

    def _progress_mark(self, output: str) -> list[Any]:
        return progress_mark(self._plan, Path(output))

    def register(self, output: str) -> None:
        """Start counting a job's attempts. Call this before any other method on that job.

        A successor continues the last driver's count. A command that the user typed starts at zero.
        """
        if output in self._attempts:
            return
        saved = self._files.read(output) if SUCCESSOR_VARIABLE in os.environ else None
        self._attempts[output] = saved or Attempts(self._progress_mark(output))

    def record_submission(self, output: str, job_id: str) -> None:
        self._attempts[output].job = job_id
        self._files.write(output, self._attempts[output])

    def record_success(self, output: str) -> None:
        self._attempts[output].job = None
        self._files.remove(output)

    def submitted_jobs(self) -> list[str]:
        """Return the ids of the Slurm jobs that are not known to have ended."""
        return [attempts.job for attempts in self._attempts.values() if attempts.job]

    def _count_failure(self, output: str, state: str) -> bool:
        """Count a failed attempt, set the back-off, and return whether to retry the job."""
        attempts = self._attempts[output]
        should_retry = attempts.count_failure(
            self._progress_mark(output), state, self.site.attempts
        )
        backoff = self.site.poll_seconds * 2 ** int(attempts.fruitless) if attempts.fruitless else 0
        self._retry_at[output] = time.monotonic() + min(backoff, _MAX_BACKOFF_SECONDS)
        return should_retry

    def record_failure(self, output: str, job_id: str, state: str) -> tuple[bool, str]:
        """Record that a job ended without success. Return whether to retry it, and a message."""
        should_retry = self._count_failure(output, state)
        attempts = self._attempts[output]
        if attempts.fruitless and state in _BAD_NODE_STATES:
            attempts.suspects = sorted({*attempts.suspects, *slurm.nodes_of(job_id)})
        self._files.write(output, attempts)
        self._next_budget_check = 0  # The job may have stopped because the budget is used up.
        if not should_retry:
            outcome = self._no_progress_message
        elif attempts.fruitless:
            outcome = "It made no progress, and will be submitted again."
        else:
            outcome = "It made progress, and will be submitted again."
        return should_retry, f"SLURM job {job_id} ended as {state}. {outcome}"

    def record_refusal(self, output: str) -> bool:
        """Record that sbatch refused the job as it was requested. Return whether to retry it."""
        attempts = self._attempts[output]
        had_suspects = bool(attempts.suspects)
        attempts.suspects = []
        # The excluded nodes may be the only ones that can run the job, so that retry is free.
        return had_suspects or self._count_failure(output, "FAILED")

    @property
    def _no_progress_message(self) -> str:
        return f"It has made no progress in {self.site.attempts} attempts, and is not retried."

    def reason_to_give_up(
        self, output: str, request: Request, queue: list[slurm.SlurmJob]
    ) -> str | None:
        """Return why a job must not be submitted at all, or None if it may be.

        The job must not be queued or running. A GPU job also advances the check of the site.
        """
        attempts = self._attempts[output]
        if attempts.job:  # It ended between two drivers, so neither has counted it.
            self.record_failure(output, attempts.job, slurm.state_in(queue, attempts.job))
        if attempts.are_used_up(self.site.attempts):
            return self._no_progress_message
        is_training_job = bool(self._plan.runs_of(Path(output)))
        if is_training_job and (message := self._budget_problem()):
            return message
        if asks_for_gpus(request):
            verdict = self._advance_site_check(queue)
            if verdict and not verdict.passed:
                return "The site has failed its check, as shown above, so no GPU job is submitted."
        return None

    def may_submit(self, output: str, request: Request, queue: list[slurm.SlurmJob]) -> bool:
        """Return False while the job must wait for the site's check, a back-off or `max_jobs`."""
        waits_for_site_check = self._verdict is None and asks_for_gpus(request)
        is_due = time.monotonic() >= self._retry_at.get(output, 0)
        return not waits_for_site_check and is_due and self._has_room(queue)

    def _has_room(self, queue: list[slurm.SlurmJob]) -> bool:
        return not self.site.max_jobs or sum(job.alive for job in queue) < self.site.max_jobs

    def nodes_to_exclude(self, output: str, request: Request) -> set[str]:
        """Return the site's `exclude`, plus the job's suspect nodes if enough others are up."""
        excluded = {self.site.exclude} if self.site.exclude else set()
        suspects = set(self._attempts[output].suspects)
        if not suspects:
            return excluded
        others = slurm.healthy_nodes(request.get("slurm_partition")) - suspects
        others -= set(slurm.hosts(self.site.exclude or ""))
        if len(others) >= (request.get("nodes") or 1):
            return excluded | suspects
        return excluded

    def _budget_problem(self) -> str | None:
        """Return a message if the budget is used up. The spending is added up once per poll."""
        if time.monotonic() >= self._next_budget_check:
            self._budget_message = budget.used_up(self._plan)
            self._next_budget_check = time.monotonic() + self.site.poll_seconds
        return self._budget_message

    def _advance_site_check(self, queue: list[slurm.SlurmJob]) -> Verdict | None:
        """Return the site's verdict, or None until the job that checks the site has ended."""
        if self._verdict or time.monotonic() < self._next_site_check_poll:
            return self._verdict
        if not self._site_check:
            check = SiteCheck.for_study(self._plan)
            if check.has_passed():
                self._verdict = Verdict(())
                return self._verdict
            self._site_check = SiteCheckRunner(check)
        self._verdict = self._site_check.advance(queue, self._has_room(queue))
        self._next_site_check_poll = time.monotonic() + self.site.poll_seconds / 2
        if self._verdict:
            outcome = "passed" if self._verdict.passed else "failed"
            self.print_once(f"The site has {outcome} its check:\n{self._verdict}")
        elif job_id := self._site_check.job_id:
            self.print_once(f"GPU jobs wait for SLURM job {job_id}, which checks the site.")
        return self._verdict

    def cancel_site_check(self) -> None:
        if self._site_check and self._site_check.job_id and not self._verdict:
            slurm.run_command("scancel", self._site_check.job_id)
