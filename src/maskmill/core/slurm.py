"""Running Slurm's commands. A job's state comes from squeue alone, so accounting may be off."""

import getpass
import hashlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

# The states in which a job has ended.
ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
    *("OUT_OF_MEMORY", "DEADLINE", "REVOKED"),
)
# The states in which a job has ended through no fault of its own.
INFRASTRUCTURE_FAILURES = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")
# This is not one of Slurm's states. It stands for a job that squeue no longer lists.
FORGOTTEN = "FORGOTTEN"
# These errors of sbatch mean that the queue is full for now, or that Slurm is busy.
_TRANSIENT_ERRORS = re.compile(
    r"MaxSubmit|GrpSubmit|Socket timed out|Unable to contact slurm controller|timed out after"
    r"|temporarily un|Connection refused"
)


@dataclass(frozen=True)
class SlurmJob:
    """One row of squeue. The comment says which Snakemake job it runs, or is "doctor"."""

    id: str
    state: str
    name: str
    comment: str

    @property
    def alive(self) -> bool:
        """Return whether the job is still queued or running."""
        return self.state not in ENDED


def run_command(*command: str, stdin: str | None = None) -> subprocess.CompletedProcess[str]:
    """Run a command and capture its output. A missing program or a timeout gives exit code 1."""
    try:
        return subprocess.run(
            command, input=stdin, capture_output=True, text=True, timeout=120, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def clear_job_variables() -> None:
    """Remove from the environment the variables that describe the current Slurm job.

    Jobs that this process submits would otherwise inherit that job's layout. SLURM_CONF is kept,
    because on some sites Slurm's commands need it.
    """
    for name in list(os.environ):
        if name.startswith("SLURM_") and name != "SLURM_CONF":
            del os.environ[name]


def job_name_prefix(results: Path) -> str:
    """Return the prefix of the name of every job that writes to this results folder."""
    return f"maskmill-{hashlib.sha256(str(results.resolve()).encode()).hexdigest()[:8]}"


def submitted_job_id(sbatch: subprocess.CompletedProcess[str]) -> str:
    """Return the job id from the output of `sbatch --parsable`, which is ID or ID;CLUSTER."""
    return sbatch.stdout.strip().partition(";")[0]


def is_transient(refusal: str) -> bool:
    """Return whether a job that sbatch refused with this message may be accepted later."""
    return bool(_TRANSIENT_ERRORS.search(refusal))


def jobs(prefix: str = "maskmill-") -> list[SlurmJob] | None:
    """Return this user's jobs whose names start with `prefix`, or None if Slurm does not answer.

    Jobs that have ended are included for as long as Slurm remembers them.
    """
    options = ("--all", "--states=all", "--noheader", "--format=%i|%T|%j|%k")
    squeue = run_command("squeue", f"--user={getpass.getuser()}", *options)
    if squeue.returncode:
        return None
    rows = (line.split("|", 3) for line in squeue.stdout.splitlines())
    return [SlurmJob(*row) for row in rows if len(row) == 4 and row[2].startswith(prefix)]


def has_been_used(results: Path) -> bool:
    """Return whether a study in this folder of results was ever launched or submitted on Slurm."""
    return any(results.glob("logs/*/launch-*.json")) or any(results.glob("logs/*/snakemake.log"))


def jobs_for(results: Path) -> list[SlurmJob] | None:
    """Return the jobs for this results folder, or None if it has never used Slurm."""
    has_used_slurm = has_been_used(results)
    return jobs(job_name_prefix(results)) if has_used_slurm else None


def state_in(queue: list[SlurmJob], job_id: str) -> str:
    """Return a job's state according to `queue`, or FORGOTTEN if it is not listed there."""
    return next((job.state for job in queue if job.id == job_id), FORGOTTEN)


def _query_job(job_id: str, field: str) -> subprocess.CompletedProcess[str]:
    options = ("--all", "--states=all", "--noheader", f"--format={field}")
    return run_command("squeue", f"--jobs={job_id}", *options)


def state(job_id: str) -> str:
    """Ask Slurm for a job's state. The result is empty if Slurm gives none."""
    return _query_job(job_id, "%T").stdout.strip()


def may_be_running(job_id: str) -> bool:
    """Return whether a job may still be running. If Slurm does not answer, assume that it is."""
    squeue = _query_job(job_id, "%T")
    if squeue.returncode:
        # The job is surely over if this machine has no Slurm, or if Slurm has forgotten the job.
        return bool(shutil.which("squeue")) and "Invalid job id" not in squeue.stderr
    return squeue.stdout.strip() in ("RUNNING", "COMPLETING", "SUSPENDED")


def hosts(node_list: str) -> list[str]:
    """Expand a node list, such as "n[1-2]", to the names of its nodes."""
    if not node_list:
        return []
    return run_command("scontrol", "show", "hostnames", node_list).stdout.split()


def nodes_of(job_id: str) -> list[str]:
    return hosts(_query_job(job_id, "%N").stdout.strip())


def healthy_nodes(partition: str | None) -> set[str]:
    """Return the nodes that are up, busy or not, in `partition` or else the default partition."""
    options = [f"--partition={partition}"] if partition else []
    listing = run_command("sinfo", "--Node", "--noheader", "--format=%N %t %P", *options).stdout
    nodes = set()
    for line in listing.splitlines():
        node, node_state, node_partition = line.split()
        is_up = re.fullmatch(r"(idle|mix|alloc|comp)[-+~#]?", node_state)
        is_default = node_partition.endswith("*")
        if is_up and (partition or is_default):
            nodes.add(node)
    return nodes


def first_address(node_list: str) -> str:
    """Return the network address of the first node, which may differ from Slurm's name for it."""
    names = hosts(node_list)
    name = names[0] if names else ""
    match = re.search(r"NodeAddr=(\S+)", run_command("scontrol", "show", "node", name).stdout)
    return match[1] if match else name
