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
from maskmill.core.watchdog import PULSE_VARIABLE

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


def _request_of(job: Any) -> dict[str, Any]:
    return {"cpus_per_task": job.threads} | dict(job.resources.items())


class Executor(RemoteExecutor):
    """Holds each Snakemake job back until the policy allows it, then submits and follows it."""

    def __init__(self, workflow: Any, logger: Any) -> None:
        if id(workflow) not in _policies:
            raise WorkflowError("The executor maskmill needs a study: use `--profile slurm`.")
        self._policy = _policies[id(workflow)]
        self._settings: ExecutorSettings = workflow.executor_settings
        self._waiting: dict[str, Any] = {}  # by output, the jobs that are not in Slurm's queue
        self._submission_lock = threading.Lock()  # guards `_waiting` and the policy
        self._is_paused = False  # If True, nothing is submitted before the next poll.
        slurm.clear_job_variables()
        super().__init__(workflow, logger)

    def run_job(self, job: Any) -> None:
        with self._submission_lock:
            self._policy.register(job.output[0])
            self._waiting[job.output[0]] = job

    def run_jobs(self, jobs: list[Any]) -> None:
        super().run_jobs(jobs)
        self._submit_waiting()

    def _list_queue(self) -> list[slurm.SlurmJob] | None:
        queue = slurm.jobs(self._policy.job_name_prefix)
        if queue is None:  # Without the list, a job that is still alive could be repeated.
            self._is_paused = True
            self._policy.print_once("Slurm does not answer. Waiting for it.")
        else:
            self._policy.observe(queue)
        return queue

    def _submit_waiting(self) -> None:
        with self._submission_lock:
            if self._is_paused or not self._waiting or (queue := self._list_queue()) is None:
                return
            policy = self._policy
            requests = {output: _request_of(job) for output, job in self._waiting.items()}
            ready = []
            for output in sorted(requests, key=lambda output: -self._waiting[output].priority):
                if self._is_settled(self._waiting[output], requests[output], queue):
                    del self._waiting[output]
                elif policy.may_submit(output, requests[output]):
                    ready.append(output)
            while ready and not self._is_paused and policy.has_room(queue):
                pack = policy.pack(ready[0], ready)
                if pack:
                    self._submit(pack, requests[pack[0]], queue)
                ready = [output for output in ready[1:] if output not in pack]

    def _is_settled(self, job: Any, request: dict[str, Any], queue: list[slurm.SlurmJob]) -> bool:
        """Adopt the job or give it up, if it must not be submitted. Return whether it was."""
        for alive in (each for each in queue if each.alive and each.comment == comment_of(job)):
            self.logger.warning(
                f"Job {job.jobid} is still alive as SLURM job {alive.id}: adopting it."
            )
            self._follow(job, alive.id)
            return True
        if self._policy.is_finished(job.output[0]):
            Path(job.output[0]).touch()  # A job would queue for GPUs only to do this.
            self.report_job_success(SubmittedJobInfo(job))
            return True
        if reason := self._policy.reason_to_give_up(job.output[0], request, queue):
            self.report_job_error(SubmittedJobInfo(job), f"{reason} ")
        return bool(reason)

    def _log_folder(self, job: Any) -> Path:
        return Path(self._settings.logdir, f"rule_{job.name}").absolute()

    def _script(self, jobs: list[Any]) -> str:
        """Return the script of a Slurm job that runs these jobs side by side, on one GPU."""
        log = f"{shlex.quote(str(self._log_folder(jobs[0])))}/$SLURM_JOB_ID.log"
        lines = [f"export {PULSE_VARIABLE}={log} {slurm.RUNS_VARIABLE}={len(jobs)}"]
        if len(jobs) > 1:
            lines.append("export SLURM_OVERLAP=1")  # Otherwise each srun waits for the one before.
        lines += [f'( {self.format_job_exec(job)} ) & set -- "$@" $!' for job in jobs]
        return "\n".join([*lines, 'code=0; for job; do wait "$job" || code=$?; done; exit $code'])

    def _submit(
        self, pack: list[str], request: dict[str, Any], queue: list[slurm.SlurmJob]
    ) -> None:
        """Queue the waiting jobs with these outputs as one Slurm job, unless sbatch refuses it."""
        from maskmill.cluster.requests import sbatch_options

        policy = self._policy
        jobs = [self._waiting[output] for output in pack]
        logs = self._log_folder(jobs[0])
        logs.mkdir(parents=True, exist_ok=True)
        log = f"{str(logs).replace('%', '%%')}/%j.log"
        comment = slurm.join_comments([comment_of(job) for job in jobs], policy.results)
        options = [f"--job-name={policy.job_name}", f"--output={log}", f"--comment={comment}"]
        options += sbatch_options(request, policy.nodes_to_exclude(pack[0], request))
        if self._settings.no_requeue:
            options.append("--no-requeue")
        wrap = not self._settings.pass_command_as_script
        try:
            job_id = slurm.submit(options, self._script(jobs), wrap)
        except slurm.Refused as refusal:
            if refusal.is_transient:
                self._is_paused = True
                policy.print_once(f"Slurm takes no more jobs for now. {refusal}")
                return
            message = f"Slurm refused the job ({shlex.join(options)}): {refusal} "
            if policy.record_refusal(pack[0]):
                self.logger.warning(f"{pack[0]}: {message}")
            else:
                self.report_job_error(SubmittedJobInfo(self._waiting.pop(pack[0])), message)
            return
        queue.append(slurm.SlurmJob(job_id, "PENDING"))
        for output in pack:
            self._follow(self._waiting.pop(output), job_id)

    def _follow(self, job: Any, job_id: str) -> None:
        """Add a submitted job to those that `check_active_jobs` is given."""
        self._policy.record_submission(job.output[0], job_id)
        self.report_job_submission(SubmittedJobInfo(job, job_id))

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        """Yield the jobs that are still active, report the others, and submit waiting jobs."""
        self.next_seconds_between_status_checks = self._policy.site.poll_seconds
        self._is_paused = False
        if active_jobs:
            with self._submission_lock:
                queue = self._list_queue()
                # If Slurm did not answer, every job is assumed to be still active.
                if queue is not None:
                    active_jobs = [info for info in active_jobs if self._is_active(info, queue)]
        for info in active_jobs:
            yield info
        await asyncio.to_thread(self._submit_waiting)

    def _is_active(self, info: Any, queue: list[slurm.SlurmJob]) -> bool:
        """Return whether the job is still in Slurm's queue. If not, report it or retry it."""
        job = info.job
        output = job.output[0]
        listed = slurm.find(queue, info.external_jobid)
        log = self._log_folder(job) / f"{listed.id}.log"
        if listed.alive:
            if self._policy.is_hung(output, listed, log):
                self.logger.warning(f"SLURM job {listed.id} has hung for hang_minutes: ending it.")
                slurm.run_command("scancel", listed.id)
            return True
        if listed.state == "COMPLETED":
            log.unlink(missing_ok=True)
        # A job writes its outputs atomically and last, so they count even if it was then killed.
        if listed.state == "COMPLETED" or all(Path(path).exists() for path in job.output):
            self._policy.record_success(output)
            self.report_job_success(info)
            return False
        should_retry, message = self._policy.record_failure(output, listed)
        if should_retry:
            self.logger.warning(f"{output}: {message}")
            self._waiting[output] = job
        else:
            self.report_job_error(info, f"{message} ", aux_logs=[str(log)])
        return False

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        with self._submission_lock:
            self._waiting.clear()
            # A poll that is under way has taken its jobs out of `active_jobs`.
            job_ids = self._policy.submitted_jobs()
        if job_ids:
            slurm.run_command("scancel", *job_ids)
