"""What goes to Slurm, and when: attempts, back-off, bad nodes, limits, the budget and the doctor.

A job is known by its output. Its `request` is its Snakemake resources.
"""

import os
import sys
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maskmill.cluster import slurm
from maskmill.cluster.attempts import SUCCESSOR_VARIABLE, AttemptFiles, Attempts
from maskmill.cluster.doctor import Checkup, Visit
from maskmill.cluster.findings import Verdict
from maskmill.cluster.requests import asks_for_gpus
from maskmill.planning import budget
from maskmill.planning.plan import Plan
from maskmill.planning.progress import progress_mark

Request = Mapping[str, Any]

_LONGEST_PAUSE_SECONDS = 1800
# A job that ends so, without progress, may have met a bad node that Slurm takes for healthy.
_SUSPICIOUS = ("FAILED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL")


class Steward:
    def __init__(self, plan: Plan) -> None:
        self._plan, self.site, self.tag = plan, plan.site, slurm.tag(plan.paths.results)
        self._files = AttemptFiles(plan.paths.results)
        self._attempts: dict[str, Attempts] = {}
        self._not_before: dict[str, float] = {}
        self._told: set[str] = set()
        self._visit: Visit | None = None
        self._verdict: Verdict | None = None
        self._budget_told: str | None = None
        self._next_budget_check = self._next_visit = 0.0

    def tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            print(message, file=sys.stderr, flush=True)

    def _mark(self, output: str) -> list[Any]:
        return progress_mark(self._plan, Path(output))

    def meet(self, output: str) -> None:
        """Take up the count where the last driver left it. A typed command starts a new one."""
        if output in self._attempts:
            return
        earlier = self._files.read(output) if SUCCESSOR_VARIABLE in os.environ else None
        self._attempts[output] = earlier or Attempts(self._mark(output))

    def submitted(self, output: str, job_id: str) -> None:
        self._attempts[output].job = job_id
        self._files.write(output, self._attempts[output])

    def succeeded(self, output: str) -> None:
        self._files.remove(output)

    def _goes_on(self, output: str, state: str) -> bool:
        attempts = self._attempts[output]
        goes_on = attempts.go_on(self._mark(output), state, self.site.attempts)
        pause = self.site.poll_seconds * 2 ** int(attempts.fruitless) if attempts.fruitless else 0
        self._not_before[output] = time.monotonic() + min(pause, _LONGEST_PAUSE_SECONDS)
        return goes_on

    def failed(self, output: str, job_id: str, state: str) -> tuple[bool, str]:
        """Return whether the job gets another attempt, and what to tell the user."""
        goes_on, attempts = self._goes_on(output, state), self._attempts[output]
        if attempts.fruitless and state in _SUSPICIOUS:
            attempts.suspects = sorted({*attempts.suspects, *slurm.nodes_of(job_id)})
        self._files.write(output, attempts)
        self._next_budget_check = 0
        progress = "without progress" if attempts.fruitless else "after making progress"
        then = f"That was {progress}, and it goes on." if goes_on else self._left
        return goes_on, f"SLURM job {job_id} ended as {state}. {then}"

    def refused(self, output: str) -> bool:
        """sbatch has refused the job itself. Return whether to try it again."""
        attempts = self._attempts[output]
        had_suspects, attempts.suspects = attempts.suspects, []  # Perhaps only they could run it.
        return bool(had_suspects) or self._goes_on(output, "FAILED")

    @property
    def _left(self) -> str:
        return f"It has made no progress in {self.site.attempts} attempts, and is left."

    def reason_to_leave(self, output: str, request: Request, known: list[slurm.Job]) -> str | None:
        """For a job that Slurm does not have alive."""
        attempts = self._attempts[output]
        if attempts.job:  # It ended between two drivers.
            state = next((job.state for job in known if job.id == attempts.job), slurm.FORGOTTEN)
            self.failed(output, attempts.job, state)
        if attempts.are_used_up(self.site.attempts):
            return self._left
        if self._plan.runs_of(Path(output)) and (told := self._budget_is_used_up()):
            return told
        verdict = self._checked(known) if asks_for_gpus(request) else None
        if verdict and not verdict.passed:
            return "The site has failed its check, as told above, so no GPU job is submitted."
        return None

    def may_submit(self, output: str, request: Request, known: list[slurm.Job]) -> bool:
        is_checked = self._verdict is not None or not asks_for_gpus(request)
        is_due = time.monotonic() >= self._not_before.get(output, 0)
        return is_checked and is_due and self._has_room(known)

    def _has_room(self, known: list[slurm.Job]) -> bool:
        return not self.site.max_jobs or sum(job.alive for job in known) < self.site.max_jobs

    def to_exclude(self, output: str, request: Request) -> set[str]:
        """The site's list, and the job's suspects if enough other nodes are up."""
        always = {self.site.exclude} if self.site.exclude else set()
        if not (suspects := set(self._attempts[output].suspects)):
            return always
        others = slurm.healthy_nodes(request.get("slurm_partition")) - suspects
        others -= set(slurm.hosts(self.site.exclude or ""))
        return always | suspects if len(others) >= (request.get("nodes") or 1) else always

    def _budget_is_used_up(self) -> str | None:
        if time.monotonic() >= self._next_budget_check:
            self._budget_told = budget.used_up(self._plan)
            self._next_budget_check = time.monotonic() + self.site.poll_seconds
        return self._budget_told

    def _checked(self, known: list[slurm.Job]) -> Verdict | None:
        """Return the site's verdict, or None while the doctor's job is yet to end."""
        if self._verdict or time.monotonic() < self._next_visit:
            return self._verdict
        if not self._visit:
            if (checkup := Checkup.for_study(self._plan)).has_passed():
                self._verdict = Verdict(())
                return self._verdict
            self._visit = Visit(checkup)
        self._verdict = self._visit.advance(known, self._has_room(known))
        self._next_visit = time.monotonic() + self.site.poll_seconds / 2
        if self._verdict:
            outcome = "passed" if self._verdict.passed else "failed"
            self.tell_once(f"The site has {outcome} its check:\n{self._verdict}")
        elif self._visit.job:
            self.tell_once(f"GPU jobs wait for SLURM job {self._visit.job}, which checks the site.")
        return self._verdict

    def cancel_checkup(self) -> None:
        if self._visit and self._visit.job and not self._verdict:
            slurm.ask("scancel", self._visit.job)
