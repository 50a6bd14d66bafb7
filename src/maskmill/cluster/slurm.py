"""Asking Slurm. Only squeue is needed for a job's state, so accounting may be off."""

import getpass
import hashlib
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

ENDED = (
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "PREEMPTED", "NODE_FAIL", "BOOT_FAIL"),
    *("OUT_OF_MEMORY", "DEADLINE", "REVOKED"),
)
BLAMELESS = ("PREEMPTED", "NODE_FAIL", "BOOT_FAIL")  # endings that say nothing against the job
FORGOTTEN = "FORGOTTEN"  # our word for a job that squeue no longer lists
# Refusals that say nothing against the job: the queue is full for now, or Slurm is busy.
_PASSING = re.compile(
    r"MaxSubmit|GrpSubmit|Socket timed out|Unable to contact slurm controller|timed out after"
    r"|temporarily un|Connection refused"
)


@dataclass(frozen=True)
class Job:
    id: str
    state: str
    name: str
    comment: str

    @property
    def alive(self) -> bool:
        return self.state not in ENDED


def ask(*command: str) -> subprocess.CompletedProcess[str]:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    except (OSError, subprocess.TimeoutExpired) as error:
        return subprocess.CompletedProcess(command, 1, "", str(error))


def tag(results: Path) -> str:
    """The start of the name of every job that works for this results folder."""
    return f"maskmill-{hashlib.sha256(str(results.resolve()).encode()).hexdigest()[:8]}"


def is_passing(refusal: str) -> bool:
    """Return whether the same sbatch may well be accepted later."""
    return bool(_PASSING.search(refusal))


def jobs(prefix: str = "maskmill-") -> list[Job] | None:
    """This user's jobs that Slurm still remembers, or None if it does not answer."""
    whose, fields = f"--user={getpass.getuser()}", "--format=%i|%T|%j|%k"
    done = ask("squeue", whose, "--all", "--states=all", "--noheader", fields)
    if done.returncode:
        return None
    rows = (line.split("|", 3) for line in done.stdout.splitlines())
    return [Job(*row) for row in rows if len(row) == 4 and row[2].startswith(prefix)]


def jobs_for(results: Path) -> list[Job] | None:
    """Return the jobs for this folder of results, or None if it has never used Slurm."""
    return jobs(tag(results)) if any(results.glob("logs/*/launch-*.json")) else None


def _about(job_id: str, field: str) -> subprocess.CompletedProcess[str]:
    options = ("--all", "--states=all", "--noheader", f"--format={field}")
    return ask("squeue", f"--jobs={job_id}", *options)


def state(job_id: str) -> str:
    return _about(job_id, "%T").stdout.strip()


def may_be_running(job_id: str) -> bool:
    """A Slurm that does not answer has not said that the job is over."""
    if (done := _about(job_id, "%T")).returncode:
        return bool(shutil.which("squeue")) and "Invalid job id" not in done.stderr
    return done.stdout.strip() in ("RUNNING", "COMPLETING", "SUSPENDED")


def hosts(node_list: str) -> list[str]:
    return ask("scontrol", "show", "hostnames", node_list).stdout.split() if node_list else []


def nodes_of(job_id: str) -> list[str]:
    return hosts(_about(job_id, "%N").stdout.strip())


def healthy_nodes(partition: str | None) -> set[str]:
    """The nodes that are up, free or not. With no `partition`, those of the default one."""
    where = [f"--partition={partition}"] if partition else []
    listed = ask("sinfo", "--Node", "--noheader", "--format=%N %t %P", *where).stdout
    rows = (line.split() for line in listed.splitlines())
    return {
        node
        for node, condition, name in rows
        if re.fullmatch(r"(idle|mix|alloc|comp)[-+~#]?", condition)
        and (partition or name.endswith("*"))
    }


def first_address(node_list: str) -> str:
    """Slurm's name for a node need not be one that the network knows."""
    name = "".join(hosts(node_list)[:1])
    found = re.search(r"NodeAddr=(\S+)", ask("scontrol", "show", "node", name).stdout)
    return found[1] if found else name
