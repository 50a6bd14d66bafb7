"""Snakemake's Slurm executor, extended for runs that outlast their jobs and queues with limits.

`SubmissionPolicy` decides what is submitted and when, and the executor carries that out. It reads
the jobs' states from squeue alone. The Slurm plugin would wait for ever on a pre-empted job, on one
that Slurm has forgotten, and on sacct where accounting is off.

The executor uses private members of the plugin, so pyproject.toml caps the plugin's version.
"""

import asyncio
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo

from maskmill.cluster import slurm

if TYPE_CHECKING:  # Every `snakemake` command imports this module, so its imports must be quick.
    from maskmill.cluster.policy import SubmissionPolicy

# The key is the id of a workflow, because workflows are not hashable.
_policies: "dict[int, SubmissionPolicy]" = {}


@dataclass
class ExecutorSettings(plugin.ExecutorSettings):
    """The Slurm plugin's options. This class tells the workflow which executor it has."""


def install(workflow: Any, policy: "SubmissionPolicy") -> None:
    """Make `workflow` submit its jobs by `policy`."""
    _policies[id(workflow)] = policy


def comment_of(job: Any) -> str:
    """Return the Slurm comment that the plugin gives a Snakemake job."""
    wildcards = plugin.get_job_wildcards(job)
    if wildcards:
        return f"rule_{job.name}_wildcards_{wildcards}"
    return f"rule_{job.name}"


class Executor(plugin.Executor):
    """Holds each Snakemake job back until the policy allows it, then submits and follows it."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        if id(workflow) not in _policies:
            raise WorkflowError("The executor maskmill needs a study: use `--profile slurm`.")
        self._policy = _policies[id(workflow)]
        self._waiting: list[Any] = []  # Snakemake jobs that have not been submitted yet
        self._submission_lock = threading.Lock()  # guards `_waiting` and the policy
        self._is_paused = False  # If True, nothing is submitted before the next poll.
        self._sbatch_outcome: SubmittedJobInfo | str = ""  # the job, or the error message
        # Inside an allocation the plugin would delete all of Slurm's variables, SLURM_CONF too.
        slurm.clear_job_variables()
        super().__init__(workflow, logger)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.run_uuid = self._policy.job_name_prefix  # The plugin uses this as its jobs' name.
        # These are the nodes that the user excluded with the plugin's own flag.
        self._excluded_by_flag: set[str] = set(self._failed_nodes)

    def run_job(self, job: Any) -> None:
        try:
            with self._submission_lock:
                self._policy.register(job.output[0])
                self._waiting.append(job)
            self._submit_waiting()
        except Exception as error:  # The plugin's thread pool would swallow it.
            self.workflow.scheduler.executor_error_callback(error)

    def _submit_waiting(self) -> None:
        with self._submission_lock:
            if self._is_paused or not self._waiting:
                return
            queue = slurm.jobs(self._policy.job_name_prefix)
            if queue is None:  # Without the list, a job that is still alive could be repeated.
                self._is_paused = True
                self._policy.print_once("Slurm does not answer. Waiting for it.")
                return
            for job in sorted(self._waiting, key=lambda job: -job.priority):
                if self._dispatch(job, queue):
                    self._waiting.remove(job)

    def _dispatch(self, job: Any, queue: list[slurm.SlurmJob]) -> bool:
        """Adopt the job, give it up or submit it. Return False if it must go on waiting."""
        comment = comment_of(job)
        for slurm_job in queue:
            if slurm_job.alive and slurm_job.comment == comment:
                self._adopt(job, slurm_job.id)
                return True
        output = job.output[0]
        request = dict(job.resources.items())
        if reason := self._policy.reason_to_give_up(output, request, queue):
            self.report_job_error(SubmittedJobInfo(job), f"{reason} ")
            return True
        if self._is_paused or not self._policy.may_submit(output, request, queue):
            return False
        return self._submit(job, request, queue)

    def _adopt(self, job: Any, job_id: str) -> None:
        """Follow the Slurm job that an earlier Snakemake submitted for `job`."""
        self.logger.warning(f"Job {job.jobid} is still alive as SLURM job {job_id}: adopting it.")
        logs = self.slurm_logdir / f"rule_{job.name}" / plugin.get_job_wildcards(job)
        self._follow(SubmittedJobInfo(job, job_id, {"slurm_logfile": logs / f"{job_id}.log"}))

    def _submit(self, job: Any, request: dict[str, Any], queue: list[slurm.SlurmJob]) -> bool:
        """Have the plugin run sbatch. Return False if the job was refused and is to be retried."""
        output = job.output[0]
        # The plugin passes `_failed_nodes` to sbatch as --exclude.
        excluded = self._policy.nodes_to_exclude(output, request)
        self._failed_nodes: set[str] = self._excluded_by_flag | excluded
        super().run_job(job)
        outcome = self._sbatch_outcome
        if isinstance(outcome, SubmittedJobInfo):
            job_id = str(outcome.external_jobid)
            name = self._policy.job_name_prefix
            queue.append(slurm.SlurmJob(job_id, "PENDING", name, comment_of(job)))
            self._follow(outcome)
            return True
        if slurm.is_transient(outcome):
            self._is_paused = True
            reason = outcome.partition("    sbatch")[0].strip()  # The rest is the command line.
            self._policy.print_once(f"Slurm takes no more jobs for now. {reason}")
            return False
        should_retry = self._policy.record_refusal(output)
        if should_retry:
            self.logger.warning(f"{output}: {outcome}")
            return False
        self.report_job_error(SubmittedJobInfo(job), outcome)
        return True

    # The plugin's `run_job` reports its outcome through these two methods. They are overridden so
    # that `_submit` sees the outcome before Snakemake does.
    def _report_job_submission_threadsafe(self, job_info: SubmittedJobInfo) -> None:
        self._sbatch_outcome = job_info

    def _report_job_error_threadsafe(self, job_info: SubmittedJobInfo, msg: str) -> None:
        self._sbatch_outcome = msg

    def _follow(self, info: Any) -> None:
        """Add a submitted job to those that `check_active_jobs` is given."""
        self._policy.record_submission(info.job.output[0], info.external_jobid)
        super()._report_job_submission_threadsafe(info)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that are still active, report the others, and submit waiting jobs."""
        self.next_seconds_between_status_checks = self._policy.site.poll_seconds
        queue = None
        if active_jobs:
            queue = await asyncio.to_thread(slurm.jobs, self._policy.job_name_prefix)
        states = {job.id: job.state for job in queue or ()}
        for info in active_jobs:
            state = states.get(info.external_jobid, slurm.FORGOTTEN)
            # If Slurm did not answer, every job is assumed to be still active.
            if queue is None or state not in (*slurm.ENDED, slurm.FORGOTTEN):
                yield info
            else:
                with self._submission_lock:
                    self._handle_ended_job(info, state)
        self._is_paused = False
        await asyncio.to_thread(self._submit_waiting)

    def _handle_ended_job(self, info: Any, state: str) -> None:
        job = info.job
        output = job.output[0]
        log = info.aux["slurm_logfile"]
        # A job writes its outputs atomically and last, so they count even if it was then killed.
        if state == "COMPLETED" or all(Path(path).exists() for path in job.output):
            log.unlink(missing_ok=True)
            self._policy.record_success(output)
            self.report_job_success(info)
            return
        should_retry, message = self._policy.record_failure(output, info.external_jobid, state)
        if should_retry:
            self.logger.warning(f"{output}: {message}")
            job.attempt = 0  # This makes Snakemake's scheduler see that the job has a retry left.
            self.workflow.scheduler.error_callback(job)
        else:
            self.report_job_error(info, f"{message} ", aux_logs=[str(log)])

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        with self._submission_lock:
            self._waiting.clear()
            self._policy.cancel_site_check()
        super().cancel_jobs(active_jobs)
