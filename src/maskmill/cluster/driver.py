"""Snakemake as a small Slurm job, for login nodes that kill long processes.

Each driver first queues its successor, which starts only if this one ends without having
cancelled it: at its time limit, when pre-empted, or when its node dies.
"""

import os
import shlex
import signal
import subprocess
import sys
from collections.abc import Sequence

from maskmill.cluster import slurm
from maskmill.cluster.attempts import SUCCESSOR_VARIABLE
from maskmill.cluster.limits import queue_limits
from maskmill.cluster.requests import cpu_request, sbatch_options
from maskmill.errors import InputError, MaskmillError, warn
from maskmill.planning.plan import Plan

# Set, it makes the workflow send its own command line to the queue, once the preflight has passed.
SUBMIT_VARIABLE = "MASKMILL_SUBMIT"
_MOST_DRIVERS = 500
_LEAST_JOBS = 3  # a driver, its successor, and one job that works
_RETRY_SECONDS = 30


def _name(plan: Plan) -> str:
    return f"{slurm.tag(plan.paths.results)}-driver-{plan.name}"


def _sbatch(options: Sequence[str], generation: int, arguments: Sequence[str], *more: str) -> str:
    given = [f"--generation={generation}", *(f"--sbatch={option}" for option in options)]
    command = shlex.join([sys.executable, "-m", "maskmill", "drive", *given, "--", *arguments])
    done = slurm.ask("sbatch", "--parsable", *options, *more, f"--wrap=exec {command}")
    if done.returncode:
        raise MaskmillError(f"Slurm refused the job that runs Snakemake: {done.stderr.strip()}")
    return done.stdout.strip().partition(";")[0]


def submit(plan: Plan, arguments: Sequence[str]) -> str:
    if alive := [j.id for j in slurm.jobs(_name(plan)) or () if j.alive and j.name == _name(plan)]:
        raise InputError(
            f"Snakemake already runs {plan.name} as job {alive[0]}. To change it, first run "
            f"`scancel --name {_name(plan)}`, which leaves the training jobs alive."
        )
    most = min(filter(None, (plan.site.max_jobs, queue_limits(plan.site).jobs)), default=None)
    if most and most < _LEAST_JOBS:
        raise InputError(
            f"You may have {most} job(s) in the queue, and `maskmill submit` needs {_LEAST_JOBS}: "
            "its own, its successor and one that works. Run `snakemake --profile slurm` on the "
            "login node, in tmux for example."
        )
    (log := plan.paths.results / "logs" / plan.name / "snakemake.log").parent.mkdir(
        parents=True, exist_ok=True
    )
    options = [
        *sbatch_options(
            cpu_request(plan.site, 4) | {"tasks": 1, "cpus_per_task": 2}, plan.site.exclude
        ),
        *(f"--job-name={_name(plan)}", f"--output={log.absolute()}", "--open-mode=append"),
        *("--no-requeue", "--export=ALL"),
    ]
    del os.environ[SUBMIT_VARIABLE]
    return f"Snakemake runs as job {_sbatch(options, 1, arguments)}. Its log is {log}."


def drive(options: Sequence[str], generation: int, arguments: Sequence[str]) -> int:
    own = os.environ["SLURM_JOB_ID"]
    for name in [name for name in os.environ if name.startswith("SLURM_") and name != "SLURM_CONF"]:
        del os.environ[name]  # Or the jobs that we submit would inherit this one's layout.
    if generation > 1:
        os.environ[SUCCESSOR_VARIABLE] = "1"

    def queue_successor() -> str | None:
        if generation >= _MOST_DRIVERS:
            return None
        try:
            return _sbatch(options, generation + 1, arguments, f"--dependency=afterany:{own}")
        except MaskmillError as error:
            warn(f"this job has no successor yet, and asks again in {_RETRY_SECONDS} s. {error}")
            return None

    successor = queue_successor()
    with subprocess.Popen([sys.executable, "-m", "snakemake", *arguments]) as snakemake:
        # On SIGTERM it would wait for its jobs, and keep the study from its successor meanwhile.
        signal.signal(signal.SIGTERM, lambda *_: snakemake.kill())
        while snakemake.poll() is None:
            try:
                snakemake.wait(_RETRY_SECONDS)
            except subprocess.TimeoutExpired:
                successor = successor or queue_successor()
    code = snakemake.returncode
    # Killed by a signal, or ending because Slurm has told it to: the successor takes over.
    if successor and (code == 0 or (code > 0 and slurm.state(own) == "RUNNING")):
        slurm.ask("scancel", successor)
    return code


def cancel(plan: Plan, labels: set[str]) -> int:
    """End the drivers, then the jobs whose comment has one of `labels`. Return how many."""
    if (known := slurm.jobs(slurm.tag(plan.paths.results))) is None:
        raise MaskmillError("Slurm does not answer. Run this on a login node.")
    alive = [job for job in known if job.alive]
    drivers = [job for job in alive if job.name == _name(plan)]
    workers = [job for job in alive if any(label in job.comment for label in labels)]
    if not any(job not in (*drivers, *workers) and job.comment != "doctor" for job in alive):
        workers += [job for job in alive if job.comment == "doctor"]  # No other study waits for it.
    for job in [*sorted(drivers, key=lambda job: job.state != "PENDING"), *workers]:
        slurm.ask("scancel", job.id)
    return len(drivers) + len(workers)
