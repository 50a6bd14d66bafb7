"""Three changes to Snakemake's Slurm executor, which has no hooks for them.

- A job that is still alive from an earlier Snakemake is adopted, not submitted again.
- A job that ends without success is submitted again for as long as it makes progress. Snakemake's
  own `retries` is a fixed count, which a 58-hour run under a 4-hour limit would use up.
- States come from squeue. The plugin waits for ever on a pre-empted job, on one that Slurm has
  forgotten, and on sacct where accounting is off.

They reach into the plugin, whose version is pinned. tests/cluster runs them against a real Slurm.
"""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskmill.cluster import slurm
from maskmill.study.site import Site

# These say nothing against the job, so it may end this way many more times without progress.
_BLAMELESS, _PATIENCE = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL"), 10


@dataclass
class Attempts:
    """One job's record of attempts that ended where they began."""

    mark: Any
    fruitless: float = 0.0

    def go_on(self, mark: Any, state: str, allowed: int) -> bool:
        blame = 1 / _PATIENCE if state in _BLAMELESS else 1
        self.fruitless = 0 if mark != self.mark else self.fruitless + blame
        self.mark = mark
        return round(self.fruitless, 6) < allowed


def comment_of(rule: str, wildcards: str) -> str:
    """How the plugin labels a job."""
    return f"rule_{rule}" + f"_wildcards_{wildcards}" * bool(wildcards)


class _Keeper:
    def __init__(self, tag: str, site: Site, mark_of: Callable[[Path], Any]) -> None:
        import snakemake_executor_plugin_slurm as plugin

        self._plugin, self._tag, self._site, self._mark_of = plugin, tag, site, mark_of
        self._attempts: dict[str, Attempts] = {}
        self._states: dict[str, str] = {}
        self._own_run_job = plugin.Executor.run_job
        self._own_report_error = plugin.Executor.report_job_error

    def run_job(self, executor: Any, job: Any) -> None:
        executor.run_uuid, output = self._tag, job.output[0]  # The plugin names its jobs by this.
        self._attempts.setdefault(output, Attempts(self._mark_of(Path(output))))
        wildcards = self._plugin.get_job_wildcards(job)
        while (known := slurm.jobs(self._tag)) is None:  # Submitting blind might repeat a job.
            executor.logger.warning("Slurm does not answer. Waiting for it.")
            time.sleep(self._site.poll_seconds)
        alive = [j.id for j in known if j.alive and j.comment == comment_of(job.name, wildcards)]
        if not alive:
            return self._own_run_job(executor, job)
        executor.logger.info(
            f"Job {job.jobid} is still alive as SLURM job {alive[0]}: adopting it."
        )
        log = executor.slurm_logdir / f"rule_{job.name}" / wildcards / f"{alive[0]}.log"
        info = self._plugin.SubmittedJobInfo(job, alive[0], {"slurm_logfile": log})
        executor._report_job_submission_threadsafe(info)

    async def check(self, executor: Any, active: list[Any]) -> AsyncIterator[Any]:
        executor.next_seconds_between_status_checks = self._site.poll_seconds
        known = await asyncio.to_thread(slurm.jobs, self._tag) if active else None
        states = {job.id: job.state for job in known or ()}
        for info in active:
            state = states.get(info.external_jobid, "FORGOTTEN")
            if known is None or state not in (*slurm.ENDED, "FORGOTTEN"):
                yield info
            # Outputs appear whole and last, so they count even if the job was killed just after.
            elif state == "COMPLETED" or all(Path(path).exists() for path in info.job.output):
                info.aux["slurm_logfile"].unlink(missing_ok=True)
                executor.report_job_success(info)
            else:
                self._states[info.job.output[0]] = state
                told = f"SLURM job {info.external_jobid} ended as {state}. "
                executor.report_job_error(info, told, aux_logs=[str(info.aux["slurm_logfile"])])

    def report_error(self, executor: Any, info: Any, msg: str | None = None, **more: Any) -> None:
        job, output = info.job, info.job.output[0]
        attempts, state = self._attempts[output], self._states.pop(output, "FAILED")
        if attempts.go_on(self._mark_of(Path(output)), state, self._site.attempts):
            progress = "without progress" if attempts.fruitless else "after making progress"
            executor.logger.warning(f"{output}: {msg}That was {progress}, and it goes on.")
            job.attempt = 0  # To the scheduler, it has a retry left.
            executor.workflow.scheduler.error_callback(job)
        else:
            told = f"{msg}It has made no progress in {self._site.attempts} attempts, and is left. "
            self._own_report_error(executor, info, told, **more)


def adapt(tag: str, site: Site, mark_of: Callable[[Path], Any]) -> None:
    """`mark_of` gives, for a job's output, a value that changes when the job makes progress."""
    keeper = _Keeper(tag, site, mark_of)
    executor: Any = keeper._plugin.Executor
    executor.run_job = lambda self, job: keeper.run_job(self, job)
    executor.check_active_jobs = lambda self, active: keeper.check(self, active)
    executor.report_job_error = lambda self, *a, **k: keeper.report_error(self, *a, **k)
