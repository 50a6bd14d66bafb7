"""Snakemake's Slurm executor, for runs that outlast their jobs and for queues with limits.

`Steward` decides what is submitted, and when. This class carries that out. It also reads jobs'
states from squeue alone: the Slurm plugin would wait for ever on a pre-empted job, on one that
Slurm has forgotten, and on sacct where accounting is off.

It uses private members of the plugin, so pyproject.toml caps that version.
"""

import asyncio
import os
import threading
from collections.abc import AsyncIterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import snakemake_executor_plugin_slurm as plugin
from snakemake_interface_common.exceptions import WorkflowError
from snakemake_interface_executor_plugins.executors.base import SubmittedJobInfo
from snakemake_interface_executor_plugins.registry import ExecutorPluginRegistry

from maskmill.cluster import slurm

if TYPE_CHECKING:  # Every `snakemake` imports this module, so it stays light.
    from maskmill.cluster.steward import Steward

_stewards: "dict[int, Steward]" = {}  # by the id of the workflow, which is not hashable


def serve(workflow: Any, steward: "Steward") -> None:
    """Give `workflow` this executor, even if its profile says `executor: slurm`."""
    _stewards[id(workflow)] = steward
    ExecutorPluginRegistry().get_plugin("slurm").executor = Executor


def comment_of(job: Any) -> str:
    """How the plugin labels a job."""
    wildcards = plugin.get_job_wildcards(job)
    return f"rule_{job.name}" + f"_wildcards_{wildcards}" * bool(wildcards)


class Executor(plugin.Executor):
    def __init__(self, workflow: Any, logger: Any) -> None:
        if id(workflow) not in _stewards:
            raise WorkflowError("The executor maskmill needs a study: use `--profile slurm`.")
        self._steward = _stewards[id(workflow)]
        self._waiting: list[Any] = []  # jobs that Slurm does not have yet
        self._turn = threading.Lock()  # for those, and for the steward
        self._is_held_up = False  # Nothing more can be submitted before the next poll.
        self._answer: SubmittedJobInfo | str = ""
        # Inside an allocation the plugin deletes all of Slurm's variables, SLURM_CONF too.
        for name in [n for n in os.environ if n.startswith("SLURM_") and n != "SLURM_CONF"]:
            del os.environ[name]
        super().__init__(workflow, logger)

    def __post_init__(self) -> None:
        super().__post_init__()
        self.run_uuid = self._steward.tag  # The plugin names its jobs by this.
        self._excluded_by_flag: set[str] = set(self._failed_nodes)

    def run_job(self, job: Any) -> None:
        try:
            with self._turn:
                self._steward.meet(job.output[0])
                self._waiting.append(job)
            self._submit_waiting()
        except Exception as error:  # The plugin's thread pool would swallow it.
            self.workflow.scheduler.executor_error_callback(error)

    def _submit_waiting(self) -> None:
        with self._turn:
            if self._is_held_up or not self._waiting:
                return
            if (known := slurm.jobs(self._steward.tag)) is None:  # Going on might repeat a job.
                self._is_held_up = True
                self._steward.tell_once("Slurm does not answer. Waiting for it.")
                return
            for job in sorted(self._waiting, key=lambda job: -job.priority):
                if self._settle(job, known):
                    self._waiting.remove(job)

    def _settle(self, job: Any, known: list[slurm.Job]) -> bool:
        """Adopt the job, submit it or give it up. Return False if it must wait."""
        steward, output, comment = self._steward, job.output[0], comment_of(job)
        if alive := [each.id for each in known if each.alive and each.comment == comment]:
            self.logger.warning(
                f"Job {job.jobid} is still alive as SLURM job {alive[0]}: adopting it."
            )
            logs = self.slurm_logdir / f"rule_{job.name}" / plugin.get_job_wildcards(job)
            self._follow(
                SubmittedJobInfo(job, alive[0], {"slurm_logfile": logs / f"{alive[0]}.log"})
            )
            return True
        request = dict(job.resources.items())
        if reason := steward.reason_to_leave(output, request, known):
            self.report_job_error(SubmittedJobInfo(job), f"{reason} ")
            return True
        if self._is_held_up or not steward.may_submit(output, request, known):
            return False
        self._failed_nodes: set[str] = self._excluded_by_flag | steward.to_exclude(output, request)
        super().run_job(job)
        if isinstance(answer := self._answer, SubmittedJobInfo):
            known.append(slurm.Job(str(answer.external_jobid), "PENDING", steward.tag, comment))
            self._follow(answer)
            return True
        if slurm.is_passing(answer):
            self._is_held_up = True
            steward.tell_once(
                f"Slurm takes no more jobs for now. {answer.partition('    sbatch')[0].strip()}"
            )
            return False
        if steward.refused(output):
            self.logger.warning(f"{output}: {answer}")
            return False
        self.report_job_error(SubmittedJobInfo(job), answer)
        return True

    # The plugin's `run_job` gives its outcome through these two.
    def _report_job_submission_threadsafe(self, job_info: SubmittedJobInfo) -> None:
        self._answer = job_info

    def _report_job_error_threadsafe(self, job_info: SubmittedJobInfo, msg: str) -> None:
        self._answer = msg

    def _follow(self, info: Any) -> None:
        self._steward.submitted(info.job.output[0], info.external_jobid)
        super()._report_job_submission_threadsafe(info)

    async def check_active_jobs(self, active_jobs: list[Any]) -> AsyncIterator[Any]:
        self.next_seconds_between_status_checks = self._steward.site.poll_seconds
        known = await asyncio.to_thread(slurm.jobs, self._steward.tag) if active_jobs else None
        states = {job.id: job.state for job in known or ()}
        for info in active_jobs:
            state = states.get(info.external_jobid, slurm.FORGOTTEN)
            if known is None or state not in (*slurm.ENDED, slurm.FORGOTTEN):
                yield info
            else:
                with self._turn:
                    self._ended(info, state)
        self._is_held_up = False
        await asyncio.to_thread(self._submit_waiting)

    def _ended(self, info: Any, state: str) -> None:
        job, log = info.job, info.aux["slurm_logfile"]
        # Outputs appear whole and last, so they count even if the job was killed just after.
        if state == "COMPLETED" or all(Path(path).exists() for path in job.output):
            log.unlink(missing_ok=True)
            self._steward.succeeded(job.output[0])
            self.report_job_success(info)
            return
        goes_on, told = self._steward.failed(job.output[0], info.external_jobid, state)
        if goes_on:
            self.logger.warning(f"{job.output[0]}: {told}")
            job.attempt = 0  # To the scheduler, it has a retry left.
            self.workflow.scheduler.error_callback(job)
        else:
            self.report_job_error(info, f"{told} ", aux_logs=[str(log)])

    def cancel_jobs(self, active_jobs: list[Any]) -> None:
        with self._turn:
            self._waiting.clear()
            self._steward.cancel_checkup()
        super().cancel_jobs(active_jobs)
