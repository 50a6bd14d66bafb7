"""Deciding which jobs go to Slurm, and when.

That covers retries and their back-off, bad nodes, hangs, the limit on jobs, shared GPUs, the budget
and the check of the site. These arguments mean the same throughout:

output: the path of a job's first output, which identifies the job.
request: the job's Snakemake resources.
queue: the jobs that Slurm lists now for this results folder.
"""

import os
import sys
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskmill.cluster.attempts import SUCCESSOR_VARIABLE, AttemptFiles, Attempts
from maskmill.cluster.doctor import SiteCheck, Verdict
from maskmill.cluster.requests import asks_for_gpus
from maskmill.core import slurm, watchdog
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.status import progress_mark
from maskmill.runs.sharing import Sharing

Request = Mapping[str, Any]

_STOPPED = "The user has stopped its run."
_MAX_BACKOFF_SECONDS = 1800
_GATHERING_SECONDS = 3  # Snakemake hands over jobs that became ready together in several calls.
# A job that ends in one of these states without progress may have run on a bad node that Slurm
# believes to be healthy.
_BAD_NODE_STATES = ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")


class SubmissionPolicy:
    """Keeps the history of one workflow's jobs, and tells the executor what to do with each."""

    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self.site = plan.site
        self.results = plan.paths.results
        self.job_name_prefix = slurm.job_name_prefix(plan.paths.results)
        self.job_name = f"{self.job_name_prefix}:{plan.name}"
        self._files = AttemptFiles(plan.paths.results)
        self._attempts: dict[str, Attempts] = {}
        self._sharing: dict[str, Sharing] = {}  # for the training jobs
        self._printed: set[str] = set()
        self._site_check: SiteCheck | None = None
        self._checked_queue: list[slurm.SlurmJob] | None = None
        self._verdict: Verdict | None = None
        self._charged: dict[str, int] = {}
        self._budget_message: str | None = None
        # These are times on the clock of `time.monotonic`.
        self._retry_at: dict[str, float] = {}
        self._last_arrival = 0.0
        self._pulses: dict[str, tuple[object, float]] = {}  # each job's last, and when it was seen

    def print_once(self, message: str) -> None:
        if message not in self._printed:
            self._printed.add(message)
            print(message, file=sys.stderr, flush=True)

    def register(self, output: str) -> None:
        """Start counting a job's attempts. Call this before any other method on that job.

        A successor continues the last driver's count. A command that the user typed starts at zero.
        """
        if output in self._attempts:
            return
        saved = self._files.read(output) if SUCCESSOR_VARIABLE in os.environ else None
        self._attempts[output] = saved or Attempts(progress_mark(self._plan, Path(output)))
        self._last_arrival = time.monotonic()
        plan = self._plan
        if runs := plan.runs_of(Path(output)):
            host = (self.site.cpus_per_gpu, self.site.memory_gb_per_gpu)
            compute = plan.compute(Path(output))
            self._sharing[output] = Sharing(plan.paths.results, runs, compute, *host)

    def observe(self, queue: list[slurm.SlurmJob]) -> None:
        """Say why the study's jobs wait, and put in its ledger what Slurm has charged for them."""
        check_id = self._site_check and self._site_check.job_id
        own = [job for job in queue if job.name == self.job_name or job.id == check_id]
        for reason in (job.reason for job in own if job.reason):
            self.print_once(f"A job waits in Slurm's queue. Slurm's reason is: {reason}")
        charged = {job.id: job.gpu_seconds for job in own if job.gpu_seconds}
        if charged != self._charged:
            with suppress(OSError):  # A full disk must not end the Snakemake that keeps the count.
                budget.keep_account(self._plan, charged)
                self._charged = charged
        self._budget_message = budget.used_up(self._plan)

    def is_hung(self, output: str, job: slurm.SlurmJob, pulse_file: Path) -> bool:
        """Return whether a training job has run for `hang_minutes` without touching that file.

        The job's own watchdog comes first, as it can print where the job is stuck.
        """
        minutes = self.site.hang_minutes or (watchdog.GPU_MINUTES if job.gpu_seconds else None)
        if minutes and output in self._sharing and job.name == self.job_name:
            with suppress(OSError):
                pulse = (job.state, pulse_file.stat().st_mtime)
                if self._pulses.get(job.id, [None])[0] != pulse:
                    self._pulses[job.id] = (pulse, time.monotonic())
                silence = time.monotonic() - self._pulses[job.id][1]
                allowed = 60 * minutes + 2 * self.site.poll_seconds
                return job.state == "RUNNING" and silence > allowed
        return False

    def record_submission(self, output: str, job_id: str) -> None:
        self._attempts[output].job = job_id
        self._files.write(output, self._attempts[output])

    def record_success(self, output: str) -> None:
        self._attempts[output].job = None
        self._files.remove(output)

    def submitted_jobs(self) -> set[str]:
        """Return the ids of the Slurm jobs that are not known to have ended."""
        check = self._site_check.job_id if self._site_check and not self._verdict else None
        return set(filter(None, [check, *(each.job for each in self._attempts.values())]))

    def _count_failure(self, output: str, state: str) -> bool:
        """Count a failed attempt, set the back-off, and return whether to retry the job."""
        attempts = self._attempts[output]
        mark = progress_mark(self._plan, Path(output))
        should_retry = attempts.count_failure(mark, state, self.site.attempts)
        backoff = self.site.poll_seconds * 2 ** int(attempts.fruitless) if attempts.fruitless else 0
        self._retry_at[output] = time.monotonic() + min(backoff, _MAX_BACKOFF_SECONDS)
        return should_retry

    def record_failure(self, output: str, job: slurm.SlurmJob) -> tuple[bool, str]:
        """Record that a job ended without success. Return whether to retry it, and a message."""
        if self._is_stopped(output):
            self._attempts[output].job = None
            return False, _STOPPED
        should_retry = self._count_failure(output, job.state)
        attempts = self._attempts[output]
        if attempts.fruitless and job.state in _BAD_NODE_STATES:
            attempts.suspects = sorted({*attempts.suspects, *slurm.hosts(job.nodes)})
        self._files.write(output, attempts)
        if not should_retry:
            outcome = self._no_progress_message
        elif attempts.fruitless:
            outcome = "It made no progress, and will be submitted again."
        else:
            outcome = "It made progress, and will be submitted again."
        return should_retry, f"SLURM job {job.id} ended as {job.state}. {outcome}"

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

    def is_finished(self, output: str) -> bool:
        """Return whether a job's runs are done, by another study or by a job that died late."""
        runs = self._plan.runs_of(Path(output))
        return bool(runs) and all(map(self._plan.done, runs))

    def _is_stopped(self, output: str) -> bool:
        """Return whether the user has stopped all that is left of a job."""
        left = [run for run in self._plan.runs_of(Path(output)) if not self._plan.done(run)]
        return bool(left) and all(map(self._plan.paths.stopped, left))

    def reason_to_give_up(
        self, output: str, request: Request, queue: list[slurm.SlurmJob]
    ) -> str | None:
        """Return why a job must not be submitted at all, or None if it may be.

        The job must not be queued or running. A GPU job also advances the check of the site.
        """
        attempts = self._attempts[output]
        if attempts.job:  # It ended between two drivers, so neither has counted it.
            self.record_failure(output, slurm.find(queue, attempts.job))
        if self._is_stopped(output):
            return _STOPPED
        if attempts.are_used_up(self.site.attempts):
            return self._no_progress_message
        if output in self._sharing and self._budget_message:
            return self._budget_message
        if asks_for_gpus(request):
            verdict = self._advance_site_check(queue)
            if verdict and not verdict.passed:
                return "The site has failed its check, as shown above, so no GPU job is submitted."
        return None

    def may_submit(self, output: str, request: Request) -> bool:
        """Return False while the job must wait for the site's check, or for a back-off."""
        waits_for_site_check = self._verdict is None and asks_for_gpus(request)
        is_due = time.monotonic() >= self._retry_at.get(output, 0)
        return not waits_for_site_check and is_due

    def has_room(self, queue: list[slurm.SlurmJob]) -> bool:
        alive = {job.id for job in queue if job.alive}
        return not self.site.max_jobs or len(alive) < self.site.max_jobs

    def pack(self, output: str, ready: list[str]) -> list[str]:
        """Return the jobs among `ready` that go on one GPU, with `output` first, or [] to wait."""
        sharing = self._sharing.get(output)
        # A job that has failed runs alone, as its neighbours may have been the cause.
        if not sharing or self._attempts[output].fruitless >= 1:
            return [output]
        alike = {each for each, other in self._sharing.items() if other.kind == sharing.kind}
        runs = sharing.runs()
        if runs is None:
            if not any(self._attempts[each].job for each in alike):
                return [output]
            self.print_once("Jobs wait until the first of their kind has measured its GPU memory.")
            return []
        others = (each for each in ready if each in alike and self._attempts[each].fruitless < 1)
        pack = list(dict.fromkeys([output, *others]))[:runs]
        more_may_come = time.monotonic() < self._last_arrival + _GATHERING_SECONDS
        return [] if len(pack) < runs and more_may_come else pack

    def nodes_to_exclude(self, output: str, request: Request) -> str | None:
        """Return the site's `exclude`, plus the job's suspect nodes if enough others are up."""
        if suspects := self._attempts[output].suspects:
            others = slurm.healthy_nodes(request.get("slurm_partition")).difference(suspects)
            others -= set(slurm.hosts(self.site.exclude or ""))
            if len(others) >= (request.get("nodes") or 1):
                return ",".join(filter(None, [self.site.exclude, *suspects]))
        return self.site.exclude

    def _advance_site_check(self, queue: list[slurm.SlurmJob]) -> Verdict | None:
        """Return the site's verdict, or None until the job that checks the site has ended."""
        if not self._site_check:
            self._site_check = SiteCheck.for_study(self._plan)
            self._verdict = Verdict(()) if self._site_check.has_passed() else None
        # The check is advanced once for each listing, however many jobs wait for it.
        if self._verdict or queue is self._checked_queue:
            return self._verdict
        self._checked_queue = queue
        self._verdict = self._site_check.advance(queue, self.has_room(queue))
        if self._verdict:
            outcome = "passed" if self._verdict.passed else "failed"
            self.print_once(f"The site has {outcome} its check:\n{self._verdict}")
        elif job_id := self._site_check.job_id:
            self.print_once(f"GPU jobs wait for SLURM job {job_id}, which checks the site.")
        return self._verdict
