"""Snakemake's executor for Slurm: for runs that outlast their jobs, and queues with limits.

`SubmissionPolicy` decides what is submitted and when, and the executor carries that out. A job that
must be repeated is submitted again from here, so Snakemake sees one long job.
"""

import asyncio
import shlex
import threading
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.executors.remote import RemoteExecutor
from snakemake_interface_executor_plugins.settings import ExecutorSettingsBase

from maskmill.core import slurm

if TYPE_CHECKING:  # Every `snakemake` command imports this module, so its imports must be quick.
    from maskmill.cluster.policy import SubmissionPolicy

# The key is the id of a workflow, because workflows are not hashable.
_policies: "dict[int, SubmissionPolicy]" = {}


@dataclass
class ExecutorSettings(ExecutorSettingsBase):
    """The options that start with `--maskmill-`."""

    logdir: Path = field(
        default=Path(".snakemake/slurm_logs"),
        metadata={"help": "The folder for Slurm's own logs. Those of failed jobs are kept."},
    )
    no_requeue: bool = field(
        default=False, metadata={"help": "Have a pre-empted job end, and submit it again."}
    )
    pass_command_as_script: bool = field(
        default=False, metadata={"help": "Give sbatch a script, which may be longer than --wrap."}
    )


def install(workflow: Any, policy: "SubmissionPolicy") -> None:
    """Make `workflow` submit its jobs by `policy`."""
    _policies[id(workflow)] = policy


def comment_of(job: Any) -> str:
    """Return the Slurm comment by which a later Snakemake, and `status`, know this job."""
    wildcards = "_".join(job.wildcards or ()).replace("/", "_")
    return f"rule_{job.name}_wildcards_{wildcards}" if wildcards else f"rule_{job.name}"


class Executor(RemoteExecutor):
    """Holds each Snakemake job back until the policy allows it, then submits and follows it."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        if id(workflow) not in _policies:
            raise WorkflowError("The executor maskmill needs a study: use `--profile slurm`.")
        self._policy = _policies[id(workflow)]
        self._settings: ExecutorSettings = workflow.executor_settings
        self._waiting: list[Any] = []  # Snakemake jobs that are not in Slurm's queue
        self._submission_lock = threading.Lock()  # guards `_waiting` and the policy
        self._is_paused = False  # If True, nothing is submitted before the next poll.
        slurm.clear_job_variables()
        super().__init__(workflow, logger)

    def run_job(self, job: Any) -> None:
        with self._submission_lock:
            self._policy.register(job.output[0])
            self._waiting.append(job)

    def run_jobs(self, jobs: list[Any]) -> None:
        super().run_jobs(jobs)
        self._submit_waiting()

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
        for alive in (each for each in queue if each.alive and each.comment == comment_of(job)):
            self.logger.warning(
                f"Job {job.jobid} is still alive as SLURM job {alive.id}: adopting it."
            )
            self._follow(job, alive.id)
            return True
        output = job.output[0]
        request = {"cpus_per_task": job.threads} | dict(job.resources.items())
        if reason := self._policy.reason_to_give_up(output, request, queue):
            self.report_job_error(SubmittedJobInfo(job), f"{reason} ")
            return True
        if self._is_paused or not self._policy.may_submit(output, request, queue):
            return False
        return self._submit(job, request, queue)

    def _log(self, job: Any, job_id: str) -> Path:
        return Path(self._settings.logdir, f"rule_{job.name}", f"{job_id}.log").absolute()

    def _submit(self, job: Any, request: dict[str, Any], queue: list[slurm.SlurmJob]) -> bool:
        """Run sbatch. Return False if the job was refused and is to be retried."""
        from maskmill.cluster.requests import sbatch_options

        output = job.output[0]
        name = self._policy.job_name_prefix
        logs = self._log(job, "").parent
        logs.mkdir(parents=True, exist_ok=True)
        log = f"{str(logs).replace('%', '%%')}/%j.log"
        excluded = ",".join(sorted(self._policy.nodes_to_exclude(output, request)))
        options = ["--parsable", "--export=ALL", f"--job-name={name}", f"--output={log}"]
        options += [f"--comment={comment_of(job)}", *sbatch_options(request, excluded)]
        if self._settings.no_requeue:
            options.append("--no-requeue")
        command = self.format_job_exec(job)
        if self._settings.pass_command_as_script:
            sbatch = slurm.run_command("sbatch", *options, stdin=f"#!/bin/sh\n{command}\n")
        else:
            sbatch = slurm.run_command("sbatch", *options, f"--wrap={command}")
        if not sbatch.returncode:
            job_id = slurm.submitted_job_id(sbatch)
            queue.append(slurm.SlurmJob(job_id, "PENDING", name, comment_of(job)))
            self._follow(job, job_id)
            return True
        reason = " ".join(sbatch.stderr.split())
        if slurm.is_transient(reason):
            self._is_paused = True
            self._policy.print_once(f"Slurm takes no more jobs for now. {reason}")
            return False
        refusal = f"Slurm refused the job ({shlex.join(options)}): {reason} "
        if self._policy.record_refusal(output):
            self.logger.warning(f"{output}: {refusal}")
            return False
        self.report_job_error(SubmittedJobInfo(job), refusal)
        return True

    def _follow(self, job: Any, job_id: str) -> None:
        """Add a submitted job to those that `check_active_jobs` is given."""
        self._policy.record_submission(job.output[0], job_id)
        self.report_job_submission(SubmittedJobInfo(job, job_id))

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
        log = self._log(job, info.external_jobid)
        # A job writes its outputs atomically and last, so they count even if it was then killed.
        if state == "COMPLETED" or all(Path(path).exists() for path in job.output):
            log.unlink(missing_ok=True)
            self._policy.record_success(output)
            self.report_job_success(info)
            return
        should_retry, message = self._policy.record_failure(output, info.external_jobid, state)
        if should_retry:
            self.logger.warning(f"{output}: {message}")
            self._waiting.append(job)
        else:
            self.report_job_error(info, f"{message} ", aux_logs=[str(log)])

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        with self._submission_lock:
            self._waiting.clear()
            self._policy.cancel_site_check()
            # A poll that is under way has taken its jobs out of `active_jobs`.
            job_ids = self._policy.submitted_jobs()
        if job_ids:
            slurm.run_command("scancel", *job_ids)
