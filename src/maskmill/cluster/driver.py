"""Running Snakemake itself as a small Slurm job, for login nodes that kill long processes.

That job is called the driver. Each driver first queues its successor, which starts only if this
one ends without having cancelled it: at its time limit, when pre-empted, or when its node dies.
"""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from maskmill.cluster.attempts import SUCCESSOR_VARIABLE
from maskmill.cluster.limits import queue_limits
from maskmill.cluster.requests import cpu_request, sbatch_options
from maskmill.core import slurm
from maskmill.core.errors import InputError, MaskmillError, warn
from maskmill.planning.budget import UNDER_WAY_VARIABLE
from maskmill.planning.plan import Plan

# With this variable set, the workflow checks the study and then queues its own command line as a
# driver, instead of running the jobs.
SUBMIT_VARIABLE = "MASKMILL_SUBMIT"
_MAX_GENERATIONS = 500
_MIN_QUEUE_SLOTS = 3  # a driver, its successor, and one job that does the work
_RETRY_SECONDS = 30


def _driver_name(plan: Plan) -> str:
    return f"{slurm.job_name_prefix(plan.paths.results)}-driver-{plan.name}"


def _queue_driver(
    options: Sequence[str], generation: int, arguments: Sequence[str], *own_options: str
) -> str:
    """Queue a job that calls `drive` with the first three arguments, and return its id.

    own_options: options of sbatch that, unlike `options`, are not passed on to its successors.
    """
    flags = [f"--generation={generation}", *(f"--sbatch={option}" for option in options)]
    command = shlex.join([sys.executable, "-m", "maskmill", "drive", *flags, "--", *arguments])
    try:
        return slurm.submit([*options, *own_options], f"exec {command}")
    except slurm.Refused as refusal:
        raise MaskmillError(f"Slurm refused the job that runs Snakemake: {refusal}") from None


def submit(plan: Plan, arguments: Sequence[str]) -> str:
    """Queue the study's first driver with Snakemake's `arguments`. Return a message to print."""
    name = _driver_name(plan)
    for job in slurm.jobs(name) or ():
        if job.alive and job.name == name:
            raise InputError(
                f"Snakemake already runs {plan.name} as job {job.id}. To change it, first run "
                f"`scancel --name {name}`, which leaves the training jobs alive."
            )
    max_jobs = min(filter(None, (plan.site.max_jobs, queue_limits(plan.site).jobs)), default=None)
    if max_jobs and max_jobs < _MIN_QUEUE_SLOTS:
        raise InputError(
            f"You may have {max_jobs} job(s) in the queue, and `maskmill submit` needs "
            f"{_MIN_QUEUE_SLOTS}: its own, its successor and one that works. Run "
            "`snakemake --profile slurm` on the login node, in tmux for example."
        )
    log = plan.paths.results / "logs" / plan.name / "snakemake.log"
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()  # It tells `maskmill clean` to look in the queue.
    request = cpu_request(plan.site) | {"tasks": 1, "cpus_per_task": 2}
    options = [
        *sbatch_options(request, plan.site.exclude),
        f"--job-name={name}",
        f"--output={log.absolute()}",
        "--open-mode=append",
        "--no-requeue",
    ]
    del os.environ[SUBMIT_VARIABLE]  # Otherwise the driver would inherit it and submit again.
    job_id = _queue_driver(options, 1, arguments)
    return f"Snakemake runs as job {job_id}. Its log is {log}."


def drive(options: Sequence[str], generation: int, arguments: Sequence[str]) -> int:
    """Inside a driver job, queue the successor and run Snakemake. Return Snakemake's exit code.

    options: the options of sbatch for the successor.
    generation: this driver's number in the chain, counting from 1.
    arguments: Snakemake's command-line arguments.
    """
    own_id = os.environ["SLURM_JOB_ID"]
    slurm.clear_job_variables()
    os.environ[UNDER_WAY_VARIABLE] = "1"
    if generation > 1:
        os.environ[SUCCESSOR_VARIABLE] = "1"

    def queue_successor() -> str | None:
        if generation >= _MAX_GENERATIONS:
            return None
        try:
            dependency = f"--dependency=afterany:{own_id}"
            return _queue_driver(options, generation + 1, arguments, dependency)
        except MaskmillError as error:
            warn(f"this job has no successor yet, and asks again in {_RETRY_SECONDS} s. {error}")
            return None

    successor = queue_successor()
    with subprocess.Popen([sys.executable, "-m", "snakemake", *arguments]) as snakemake:
        # On SIGTERM Snakemake would wait for its jobs, and keep the study locked against the
        # successor in the meantime.
        signal.signal(signal.SIGTERM, lambda *_: snakemake.kill())
        while snakemake.poll() is None:
            try:
                snakemake.wait(_RETRY_SECONDS)
            except subprocess.TimeoutExpired:
                successor = successor or queue_successor()
    code = snakemake.returncode
    # The successor is cancelled only if Snakemake ended by itself. It takes over if Snakemake was
    # killed by a signal (a negative code), or failed while Slurm was ending this job.
    if successor and (code == 0 or (code > 0 and slurm.state(own_id) == "RUNNING")):
        slurm.run_command("scancel", successor)
    return code


def cancel(plan: Plan, labels: set[str]) -> int:
    """Cancel the study's drivers and the jobs whose comment contains one of `labels`.

    Returns the number of jobs that were cancelled.
    """
    queue = slurm.jobs(slurm.job_name_prefix(plan.paths.results))
    if queue is None:
        raise MaskmillError(
            "Slurm does not answer. Run this on a login node. Without Slurm, Ctrl-C ends a study, "
            "and `maskmill stop RUN` ends one run."
        )
    alive = [job for job in queue if job.alive]
    drivers = [job for job in alive if job.name == _driver_name(plan)]
    workers = [job for job in alive if any(label in job.comment for label in labels)]
    site_checks = [job for job in alive if job.comment == "doctor"]
    # The check of the site is left running if another study may be waiting for it.
    if all(job in (*drivers, *workers, *site_checks) for job in alive):
        workers += site_checks
    # A pending successor goes first, or it would start as soon as the running driver ends.
    drivers.sort(key=lambda job: job.state != "PENDING")
    job_ids = dict.fromkeys(job.id for job in (*drivers, *workers))
    for job_id in job_ids:
        slurm.run_command("scancel", job_id)
    return len(job_ids)
